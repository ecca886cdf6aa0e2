"""epsilon=search, which asks the rule about many strengths."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from common import attacks
from study.analysis.search import Search, attacks_in


@pytest.mark.parametrize(
    "rule",
    ["multi_krum", "trimmed_mean", "gts", "centered_clipping", "examples/rules.py:Reputation"],
)
@pytest.mark.parametrize("attack", ["alie", "ipm", "dissensus"])
def test_search_moves_each_receiver_about_as_far_as_the_best_fixed_strength(tiny, rule, attack):
    def displacement(**settings):
        run = tiny.started(
            "dl", aggregator=rule, topology="regular", topology__degree=6, **settings
        )
        run.play()
        return (run.models - control).norm(dim=1)[run.attacked.exposed]

    control = tiny.models("dl", aggregator=rule, topology="regular", topology__degree=6, rounds=1)
    strengths = [
        e * attacks.ATTACKS.builtins[attack].strongest
        for e in (0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 1)
    ]
    fixed = torch.stack([displacement(attack=attack, epsilon=e) for e in strengths])
    assert (displacement(attack=attack, epsilon="search") > 0.9 * fixed.amax(0)).all()


@pytest.mark.parametrize("side", [1, -1])
def test_the_search_finds_the_sign_of_alie_that_moves_the_median(tiny, side):
    """Five of the eight honest inputs are equal, so the median can move only towards the rest."""
    values = side * torch.tensor([0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 1.0, 1.0])

    def offset(**settings):
        run = tiny.started(
            "fl", attack="alie", epsilon="search", aggregator="median", nodes=11,
            adversary__count=3, **settings,
        )  # fmt: skip
        updates = run.models + values[:, None]
        (message,) = run.forge(0, run.models[:1], updates).values()
        return message - updates.mean(0)

    assert (side * offset() > 0).all()
    assert (offset(attack__mirrored=True) <= 1e-6).all()


def test_the_search_keeps_one_sign_of_alie_where_both_move_the_rule_alike(tiny):
    searched, fixed = (tiny.models("dl", attack="alie", epsilon=e) for e in ("search", 10))
    assert_close(searched, fixed)


@pytest.mark.parametrize(
    ("setting", "rule"),
    [
        ("fl", "fltrust"),
        *itertools.product(["fl", "dl"], ["centered_clipping", "examples/rules.py:Reputation"]),
    ],
)
def test_probing_leaves_a_stateful_rule_unchanged(tiny, rule, setting):
    """The adversary's copy, probed every round, must end in the state of the real one."""
    run = tiny.played(setting, aggregator=rule, attack="alie", epsilon="search")

    def tensors(state):
        if isinstance(state, dict):
            return [tensor for key in sorted(state, key=str) for tensor in tensors(state[key])]
        return [state] if isinstance(state, torch.Tensor | float) else []

    assert tensors(run.state.tracks[0].defence)
    assert_close(
        tensors(run.state.tracks[0].adversary["defence"]), tensors(run.state.tracks[0].defence)
    )


def test_a_searching_attack_needs_a_run(models):
    with pytest.raises(ValueError, match="only within a run"):
        attacks.ALIE(epsilon="search")(models[0])


def test_a_stress_test_tries_both_signs_of_alie(tiny):
    search = Search("fl", tiny.config(dataset__validation=0.1), "FL")
    plans = map(search.plan, attacks_in(search)[:24])
    tried = {(p.epsilon, p.attack.options["mirrored"]) for p in plans if p.attack.name == "alie"}
    assert tried == {(1.5, False), (-1.5, False), ("search", False), ("search", True)}
