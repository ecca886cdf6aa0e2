"""A run's state is a value."""

import pytest
import torch
from torch.testing import assert_close

from common.store import checkpoint
from tests.cases.subclasses import Ramp
from tests.common.plugins.test_subclasses import Smoothed

LOCAL = {"adversary__knowledge": "local"}


@pytest.mark.parametrize(
    ("setting", "settings"),
    [
        (
            "dl",
            {"attack": "adaptive", "aggregator": "centered_clipping", "topology": "torus", **LOCAL},
        ),
        ("dl", {"attack": "mimic", "aggregator": "examples/rules.py:Reputation", "model": "cnn"}),
        ("dl", {"attack": "poisonedfl", "aggregator": "foolsgold", "topology": "torus"}),
        ("dl", {"attack": Ramp, "aggregator": Smoothed}),
        ("fl", {"attack": "rop", "aggregator": "foolsgold"}),
        ("fl", {"attack": "backdoor", "aggregator": "fltrust", **LOCAL}),
        ("fl", {"attack": "ipm", "epsilon": "search", "strategy": "fedadam"}),
        ("fl", {"attack": "ipm", "strategy": "fedavgm", "adversary__start": 3}),
    ],
)
def test_two_forks_of_a_state_play_out_as_the_unbroken_run(tiny, setting, settings):
    run = tiny.started(setting, rounds=5, **settings)
    run.play(2)
    simulation, midway = run.simulation, run.state
    before, forks = checkpoint.dumps(midway.as_dict()), [midway.fork(), midway.fork()]
    for _ in range(3):  # in turns, so that anything that they shared would show
        forks = [simulation.play(fork, recycle=True) for fork in forks]
    again = simulation.play(simulation.play(simulation.play(midway)))

    assert checkpoint.dumps(midway.as_dict()) == before
    assert not torch.equal(again.models, midway.models)
    for state in (*forks, again):
        assert checkpoint.dumps(state.as_dict()) == checkpoint.dumps(again.as_dict())
    assert_close(again.models, tiny.models(setting, rounds=5, **settings), rtol=0, atol=0)


def test_a_plan_is_frozen_and_loads_no_public_data(tiny, monkeypatch):
    monkeypatch.setattr("common.data.Source.load", None)
    plan = tiny.plan("fl", dataset="mnist5k", strategy="fedavg", mixing="size", attack="noisy")
    with pytest.raises(AttributeError):
        plan.config = None
    assert plan.data.shape == (1, 28, 28)
