"""`train.init_std` starts each gossip node from weights of its own."""

import pytest
import scipy.stats
import torch
from torch import nn

from common.errors import NotApplicable


def starts(tiny, **settings):
    return tiny.started("dl", train__init_std=6, **settings).models


def test_each_node_draws_its_own_normal_weights(tiny):
    models = starts(tiny)
    assert scipy.stats.kstest(models.flatten() / 6, "norm").pvalue > 0.01
    assert (torch.corrcoef(models) - torch.eye(8)).abs().max() < 0.2


def test_the_starts_depend_on_the_seed_and_not_on_the_graph_or_the_adversary(tiny):
    models = starts(tiny)
    assert torch.equal(starts(tiny, topology="ring", attack="ipm", adversary__nodes=[2]), models)
    assert not torch.equal(starts(tiny, seed=1), models)


def test_training_begins_from_them(tiny):
    models = tiny.models("dl", train__init_std=6, topology="alone", train__lr=1e-6, rounds=1)
    assert torch.allclose(models, starts(tiny), atol=1e-3)


def test_a_running_variance_is_not_drawn(tiny):
    def normalised():
        return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))

    run = tiny.started("dl", model=normalised, train__init_std=6)
    state = run.task.model.state_dict(run.models[0])
    assert torch.equal(state["1.running_var"], torch.ones(64))
    assert state["1.weight"].std() > 3


def test_fl_refuses_them(tiny):
    with pytest.raises(NotApplicable, match="all start from the server's model"):
        tiny.run("fl", train__init_std=6)
