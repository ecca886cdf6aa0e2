"""The adaptive attack's planning."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from common.store import checkpoint

PLANS = {"attack": "adaptive", "aggregator": "scclip", "rounds": 16}


def policies_in(run):
    return run.state.tracks[0].adversary["policies"]


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_the_lasting_aim_does_far_more_harm_than_the_immediate_one(tiny, setting):
    settings = {"dataset": "mnist5k", "rounds": 100, "eval__every": 100, "aggregator": "ios"}
    lasting, immediate = (
        tiny.run(setting, attack={"name": "adaptive", "horizon": 1, "aim": aim}, **settings)
        for aim in ("lasting", "immediate")
    )
    assert lasting.summary["score_mean"] < immediate.summary["score_mean"] - 0.1


def test_it_follows_a_fixed_attack_where_that_ends_worse(tiny):
    """With IID data on a torus, ipm slowly drives GTS apart, and no one round shows that."""
    settings = {"dataset": "mnist5k", "partition": "iid", "topology": "torus", "aggregator": "gts"}
    settings |= {"rounds": 200, "eval__every": 200, "attack": "adaptive"}
    planned, greedy = (tiny.run("dl", attack__horizon=it, **settings) for it in (None, 1))
    assert planned.summary["score_mean"] < 0.5 < greedy.summary["score_mean"]
    assert "policies" in planned.summary and "policies" not in greedy.summary


def test_it_plans_at_its_start_and_after_each_horizon(tiny):
    run = tiny.played("fl", **PLANS, adversary__start=3, attack__horizon=4)
    assert {3, 7, 11} <= policies_in(run).keys() and min(policies_in(run)) == 3


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_planning_touches_nothing_but_the_plan(tiny, setting):
    run = tiny.started(setting, **PLANS | {"aggregator": "centered_clipping"}, attack__horizon=4)
    run.play(4)
    before = run.state.fork()
    run.simulation.plan_ahead(run.state)
    assert 4 in policies_in(run)
    for key in ("policies", "forecast"):
        before.tracks[0].adversary[key] = run.state.tracks[0].adversary[key]
    assert checkpoint.dumps(before.as_dict()) == checkpoint.dumps(run.state.as_dict())


def test_its_copy_has_other_minibatches_and_absences(tiny):
    real = tiny.started("dl", **PLANS, network__participation=0.5).simulation
    imagined = real.plan_ahead.imagined
    assert not torch.equal(*(it.trainer.batches.indices(0) for it in (real, imagined)))
    assert any((real.schedule[it].active != imagined.schedule[it].active).any() for it in range(5))


@pytest.mark.parametrize(("knowledge", "leaks"), [("local", False), ("omniscient", True)])
def test_a_local_adversary_plans_without_the_nodes_models_and_momentum(tiny, knowledge, leaks):
    settings = {"topology": "torus", "adversary__knowledge": knowledge, "attack__horizon": 4}
    run = tiny.started("dl", **PLANS, **settings)
    run.play(4)
    other = run.state.fork()
    other.optimizer["momentum"].neg_()
    other.tracks[0] = dataclasses.replace(other.tracks[0], values=-other.models)
    for state in (run.state, other):
        run.simulation.plan_ahead(state)
    forecasts = [state.tracks[0].adversary["forecast"] for state in (run.state, other)]
    assert (forecasts[0] != forecasts[1]) == leaks


def test_a_run_resumed_from_a_checkpoint_keeps_its_plan(tiny):
    run = tiny.started("dl", **PLANS)
    run.play(3)
    saved = checkpoint.dumps(run.state.as_dict())
    run.state = run.state.from_dict(checkpoint.loads(saved, torch.device("cpu")))
    run.play(13)
    assert_close(run.models, tiny.models("dl", **PLANS), rtol=0, atol=0)


@pytest.mark.parametrize("setting", ["fl", "dl"])
@pytest.mark.parametrize(
    "settings",
    [
        {"network": {"participation": 0.7, "loss": 0.2, "delay": 1}, "topology": "random_peers"},
        {"algorithm": "gradient_tracking", "channel": "top_k", "adversary__knowledge": "local"},
        {"aggregator": "fltrust", "adversary": {"count": 2, "consistent": True}},
        {"strategy": "fedmedian", "aggregator": "median", "attack__horizon": 2, "rounds": 2},
        {"objective": "regression", "train__optimizer": "adam", "network__gossip_steps": 2},
    ],
    ids=str,
)
def test_it_plans_in_any_setting(tiny, setting, settings):
    run = tiny.played(setting, **PLANS | {"rounds": 8} | settings)
    assert 0 in policies_in(run) and run.models.isfinite().all()
