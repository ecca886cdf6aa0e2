import shlex

import pytest

from common.errors import InputError
from study import load_results
from study.analysis.tuning import open_choices, typical_step
from study.tune import tune

IID = {"partition": "iid", "rounds": 7, "dataset__validation": 0.1}


def test_it_chooses_the_best_worst_score_on_validation_data_and_confirms_it(cli, tiny):
    configs = [
        tiny.config(aggregator={"name": "scclip", "tau": tau}, attack=attack, **IID)
        for tau in (0.001, 0.05, 50)
        for attack in ("sign_flip", "gaussian")
    ]
    (study,) = tune(configs, "fl", seeds=2, most_seeds=2)
    runs = load_results(tiny.out)
    first = runs.query("`eval.split` == 'validation' and seed == 0")
    worst = first.groupby("aggregator.tau").score_mean.min()
    assert len(first) == 9 and study.data["best"]["aggregator"]["tau"] == worst.idxmax() == 0.05
    tested = runs.query("`eval.split` == 'test'")
    assert set(tested.seed) == {1, 2} and set(tested["aggregator.tau"]) == {0.05}
    replay = study.findings[0].text[0].partition("python -m ")[2]
    assert "2 runs, 2 reused" in cli(*shlex.split(replay)).out


def test_one_command_tunes_the_learning_rate_and_a_pre_aggregator_for_each_rule(cli, tiny):
    swept = ["aggregator=median,multi_krum", "train.lr=0.0001,0.05", "pre=[],[nnm]", "attack=ipm"]
    outcome = cli("study.tune", *tiny.overrides, *swept, "setting=dl", "seeds=1")
    verdicts = [line for line in outcome.out.splitlines() if line.startswith("Verdict")]
    assert len(verdicts) == 2 and all("train.lr=0.05" in it and "pre=" in it for it in verdicts)


def test_seeds_are_added_until_the_interval_is_narrow(tiny):
    def seeds_for(width):
        configs = [tiny.config(train__lr=lr, attack="noisy", **IID) for lr in (0.01, 0.02)]
        (study,) = tune(configs, "fl", seeds=3, most_seeds=7, width=width)
        return len(study.data["test"]["no attack"])

    assert (seeds_for(100), seeds_for(0.01)) == (3, 7)


def test_a_radius_s_range_follows_the_length_of_a_step(tiny):
    def radii(lr):
        plan = tiny.plan("dl", aggregator="scclip", train__lr=lr, rounds=1)
        first = (tiny.models("dl", topology="alone", train__lr=lr, rounds=1), tiny.started("dl"))
        step = (first[0] - first[1].models).norm(dim=1).median().item()
        assert step / 1.42 < typical_step(plan) < step * 1.42
        return [choice["aggregator"]["tau"] for choice in open_choices(plan)]

    assert radii(0.08) == pytest.approx([8 * tau for tau in radii(0.01)], rel=0.1)  # of two digits


def test_a_plug_in_declares_its_ranges(tiny):
    def rule(updates, start, cap=1.0, gain=1.0):
        return start + gain * (updates - start).clamp(-cap, cap).mean(0)

    rule.ranges = {"cap": [0.1, 1.0], "gain": [0.5, 1, 2]}
    assert len(open_choices(tiny.plan("dl", aggregator=rule))) == 6
    given = open_choices(tiny.plan("dl", aggregator=rule, aggregator__gain=3))
    assert [(it["aggregator"]["cap"], it["aggregator"]["gain"]) for it in given] == [
        (0.1, 3),
        (1, 3),
    ]
    rule.ranges = lambda step: {"cup": [step]}
    with pytest.raises(InputError, match="cup"):
        open_choices(tiny.plan("dl", aggregator=rule))


def test_with_nothing_to_tune_it_says_so(tiny):
    with pytest.raises(InputError, match="nothing to tune"):
        tune([tiny.config(aggregator="median", **IID)])
