"""Adam, epochs, FedProx and gradient tracking, each against an independent statement."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

from common.errors import NotApplicable
from common.learning.models import build_module

ONE = {"nodes": 1, "adversary__count": 0}
TRACKING = {"algorithm": "gradient_tracking"}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(64, 10) for _ in range(2))

    def forward(self, x):
        return self.experts[int(x[0, 0, 3, 3] > x[1, 0, 3, 3])](x.flatten(1))


def gradient(run, weights, node, step):
    module, batches = build_module(run.plan.model, (1, 8, 8), 10, 0), run.simulation.trainer.batches
    vector_to_parameters(weights.clone(), module.parameters())
    inputs, labels = batches.examples(batches.indices(step)[node])
    loss = functional.cross_entropy(module(inputs), labels)
    return parameters_to_vector(torch.autograd.grad(loss, list(module.parameters())))


@pytest.mark.parametrize("setting", ["fl", "dl"])
@pytest.mark.parametrize("model", ["mlp", Branching])
@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_one_client_s_optimizer_is_torch_s(tiny, setting, model, name):
    train = {"optimizer": name, "lr": 0.003, "weight_decay": 0.1, "local_steps": 3}
    run = tiny.played(setting, model=model, train=train, rounds=4, **ONE)
    module, batches = build_module(run.plan.model, (1, 8, 8), 10, 0), run.simulation.trainer.batches
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name]
    optimizer = kind(module.parameters(), lr=0.003, weight_decay=0.1)
    for step in range(12):
        inputs, labels = batches.examples(batches.indices(step)[0])
        optimizer.zero_grad()
        functional.cross_entropy(module(inputs), labels).backward()
        optimizer.step()
    assert_close(run.models[0], parameters_to_vector(module.parameters()), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"train__optimizer": "adam"},
        {"train__optimizer": "adamw", "train__weight_decay": 0.1},
        {"train__local_epochs": 1, "partition": "quantity"},
        {"train__proximal": 5, "train__local_steps": 3},
        TRACKING,
        TRACKING | {"aggregator": "trimmed_mean", "train__local_steps": 2, "channel": "top_k"},
    ],
)
@pytest.mark.parametrize("attack", ["none", "noisy", "label_flip"])
def test_consistent_gossip_on_the_complete_graph_is_fl(tiny, settings, attack):
    shared = {"attack": attack, "adversary__consistent": True, "rounds": 3}
    federated = tiny.models("fl", **shared, **settings)
    assert_close(tiny.models("dl", **shared, **settings), federated, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("model", ["linear", "cnn"])
def test_an_epoch_visits_each_of_the_node_s_examples(tiny, model, monkeypatch):
    run = tiny.started("dl", model=model, train__local_epochs=2, partition="quantity", nodes=4)
    batches, seen = run.simulation.trainer.batches, []
    examples = batches.examples
    monkeypatch.setattr(batches, "examples", lambda it: seen.append(it.flatten()) or examples(it))
    run.play()
    counts = torch.cat(seen).bincount()
    assert counts.min() == 2 and len(counts) == 1438
    assert counts.sum() == sum(2 * 32 * -(-len(shard) // 32) for shard in run.task.shards)
    assert not torch.equal(batches.epochs(0, 0), batches.epochs(0, 1))


def test_fedprox_minimises_the_loss_plus_its_pull(tiny):
    run = tiny.played("fl", train={"proximal": 3, "local_steps": 4, "momentum": 0}, rounds=2, **ONE)
    weights = run.task.model.initial
    for round in range(2):
        start = weights
        for step in range(4 * round, 4 * round + 4):
            weights = weights - 0.01 * (gradient(run, weights, 0, step) + 3 * (weights - start))
    assert_close(run.models[0], weights)


@pytest.mark.parametrize("participation", [1, 0.5])
def test_gradient_tracking_in_fl_is_scaffold(tiny, participation):
    """Algorithm 1 of Karimireddy et al. (2020), with its second option."""
    train = {"local_steps": 3, "momentum": 0, "lr": 0.05}
    run = tiny.played("fl", train=train, network__participation=participation, **TRACKING)
    x = run.task.model.initial
    c, own = torch.zeros(650), torch.zeros(8, 650)
    for round in range(5):
        trains = run.simulation.schedule[round].trains
        models, changes = [], []
        for node in range(8) if trains is None else trains:
            y = x
            for step in range(3 * round, 3 * round + 3):
                y = y - 0.05 * (gradient(run, y, node, step) - own[node] + c)
            new = own[node] - c + (x - y) / (3 * 0.05)
            changes.append(new - own[node])
            own[node] = new
            models.append(y)
        x, c = torch.stack(models).mean(0), c + torch.stack(changes).sum(0) / 8
    assert_close(run.models[0], x)


def test_gradient_tracking_reaches_the_pooled_optimum_on_a_ring_and_gossip_does_not(tiny, tmp_path):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(3), 40)
    np.savez(tmp_path / "blobs.npz", x=rng.normal(size=(120, 4)) + np.eye(3, 4)[labels], y=labels)
    # A shard is one batch, so an epoch is one step on the exact gradient.
    train = {"local_epochs": 1, "batch_size": 16, "momentum": 0, "lr": 0.3, "weight_decay": 0.1}
    settings = {"dataset__path": str(tmp_path / "blobs.npz"), "topology": "ring", "train": train}
    settings |= {"nodes": 6, "adversary__count": 0, "rounds": 300}
    tracked, plain = (tiny.played("dl", **settings, **it) for it in (TRACKING, {}))

    pooled = tracked.task.data.train
    with_ones = np.column_stack([pooled.inputs, np.ones(96)])
    fit = LogisticRegression(C=1 / (0.1 * 96), fit_intercept=False, tol=1e-10).fit(
        with_ones, pooled.labels
    )
    optimum = torch.tensor([*fit.coef_[:, :4].flatten(), *fit.coef_[:, 4]]).float()
    assert (tracked.models - optimum).abs().max() < 1e-3
    assert (plain.models - optimum).abs().max() > 0.1


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_the_attack_and_the_rule_meet_both_vectors(tiny, setting):
    def finite(rule):
        state = tiny.played(
            setting, attack="non_finite", aggregator=rule, rounds=1, **TRACKING
        ).state
        return [bool(track.values.isfinite().all()) for track in state.tracks]

    assert (finite("mean"), finite("median")) == ([False, False], [True, True])


@pytest.mark.parametrize("rule", ["zeno", "fltrust", "centered_clipping"])
@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_rules_with_data_or_state_learn_under_tracking(tiny, setting, rule):
    settings = {
        "partition": "iid",
        "rounds": 30,
        "eval__every": 30,
        "adversary__knowledge": "local",
    }
    result = tiny.run(setting, aggregator=rule, attack="alie", **TRACKING, **settings)
    assert result.summary["accuracy_mean"] > 0.7


def test_a_server_optimizer_follows_a_robust_rule(tiny):
    """FedAdam's first step moves each weight by about eta, in the direction of the aggregate."""
    settings = {"attack": "gaussian", "epsilon": 100, "aggregator": "median", "rounds": 1}
    start, strategy = tiny.started("fl").models, {"name": "fedadam", "eta": 0.1, "tau": 1e-12}
    robust = tiny.models("fl", **settings) - start
    step = tiny.models("fl", strategy=strategy, **settings) - start
    moved = robust.abs() > 1e-6
    assert torch.equal(step[moved].sign(), robust[moved].sign())
    assert step[moved].abs().min() > 0.05 > robust.abs().max()
    learning = settings | {"rounds": 60, "partition": "iid", "strategy": "fedadam"}
    assert tiny.run("fl", **learning).summary["accuracy_mean"] > 0.7
    assert tiny.run("fl", **learning | {"aggregator": "mean"}).summary["accuracy_mean"] < 0.3


def test_a_model_that_counts_its_steps_is_refused_where_nodes_take_different_numbers(tiny):
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64, momentum=None), nn.Linear(64, 10))
    with pytest.raises(NotApplicable, match="counts its steps"):
        tiny.run("dl", model=model, network__participation=0.5)
