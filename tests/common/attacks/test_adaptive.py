import contextlib

import pytest
import torch
from torch.testing import assert_close

from common.aggregators import AGGREGATORS
from common.attacks import ATTACKS
from common.attacks.probe import Probe
from tests.conftest import Run


@pytest.mark.parametrize("rule", AGGREGATORS.builtins)
@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_a_query_in_the_small_space_predicts_the_real_rule(tiny, rule, setting):
    predictions, first_inputs = [], []

    class Pushing(ATTACKS.builtins["adaptive"]):
        def forge(self, view):
            probe = Probe(view.honest, view.replica, [view.deviation])
            mix = probe.inputs.mean(0) - 0.7 * probe.directions[0]
            predictions.append(
                (probe.outputs(mix[:, None])[:, 0] - probe.honest_inputs[:, 0]).norm(dim=1)
            )
            first_inputs.append(view.honest.stack()[:, 0].clone())
            return probe.message(mix)

    models = tiny.models(setting, aggregator=rule, attack=Pushing, rounds=3)
    real = (models[: len(first_inputs[-1])] - first_inputs[-1]).norm(dim=1)
    assert_close(predictions[-1].float(), real, rtol=0.01, atol=1e-5)


@pytest.mark.parametrize("rule", ["foolsgold", "dnc"])
def test_a_search_in_the_small_space_finds_the_strength_that_full_vectors_give(tiny, rule):
    class OnFullVectors(AGGREGATORS.builtins[rule]):
        sees = "vectors"

    settings = {"attack": "ipm", "epsilon": "search", "topology": "torus", "rounds": 3}
    small, full = (tiny.models("dl", aggregator=it, **settings) for it in (rule, OnFullVectors))
    assert_close(small, full, rtol=0, atol=1e-4)


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_under_the_mean_it_reaches_its_goal_at_once(tiny, setting):
    settings = {"attack": "adaptive", "rounds": 1}
    assert tiny.models(setting, attack__goal="override", **settings).norm(dim=1).max() < 1e-4
    alone = (
        tiny.models("dl", topology="alone", rounds=1)
        if setting == "dl"
        else tiny.started("fl").models
    )
    assert_close(tiny.models(setting, attack__goal="isolate", **settings), alone)


@pytest.mark.parametrize("rule", ["multi_krum", "trimmed_mean", "gts"])
def test_it_gets_nearer_the_target_than_state_override(tiny, rule):
    settings = {"aggregator": rule, "rounds": 30, "attack__goal": "override"}
    adaptive, fixed = (
        tiny.run("dl", attack=attack, **settings) for attack in ("adaptive", "state_override")
    )
    assert adaptive.summary["target_distance"] < fixed.summary["target_distance"]


@pytest.mark.parametrize("rule", ["ios", "examples/rules.py:nearest_to_median"])
def test_it_degrades_a_rule_more_than_the_usual_attacks(tiny, rule):
    scores = {
        attack: tiny.run(
            "fl", aggregator=rule, attack=attack, dataset="mnist5k", rounds=100, eval__every=100
        ).summary["accuracy_mean"]
        for attack in ("adaptive", "alie", "ipm", "min_sum", "sign_flip")
    }
    assert min(scores, key=scores.get) == "adaptive"


@pytest.mark.parametrize(
    "settings",
    [
        {"attack": "noisy", "aggregator": "scclip", "model": "cnn"},
        {"attack": "alie", "aggregator": "trimmed_mean", "pre": "nnm", "topology": "torus"},
        {
            "attack": "adaptive",
            "aggregator": "multi_krum",
            "adversary__knowledge": "local",
            "topology": "torus",
        },
        {"attack": "alie", "epsilon": "search", "aggregator": "gts", "mixing": "size"},
        {"attack": {"name": "mimic", "victim": 2}},
        {"attack": {"name": "backdoor", "replacement": True, "local_steps": 2, "rounds": 1}},
        *({"attack": attack} for attack in ATTACKS.builtins),
        *(
            {"aggregator": rule}
            for rule in AGGREGATORS.builtins
            if rule not in ("geometric_median", "caf", "signguard")
        ),
    ],
    ids=str,
)
def test_a_gossip_round_never_reads_a_value_on_the_host(tiny, digits, settings, monkeypatch):
    """The meta device has shapes but no values, so reading one, which would stall a GPU, fails."""
    if settings == {"attack": "edge_case"}:  # its default inputs are chosen by label, beforehand
        settings = {"attack": {"name": "edge_case", "inputs": str(digits), "radius": 1}}
    plan = tiny.plan("dl", **{"attack": "ipm"} | settings)
    monkeypatch.setitem(vars(plan), "device", torch.device("meta"))
    monkeypatch.setattr("common.compute.hardware.computing_on", contextlib.nullcontext)
    for name in (
        "learning.task.require_memory",
        "run.lookahead.require_memory",
        "learning.module_state.bytes_of",
    ):
        monkeypatch.setattr(f"common.{name}", lambda *_: b"")
    monkeypatch.setattr("common.learning.trial._agree", lambda *_, **__: True)
    monkeypatch.setattr("common.learning.trial.Trial._matches", lambda *_: True)
    run = Run(plan)
    assert run.task.model.batches
    run.play(2)
    assert run.models.is_meta
