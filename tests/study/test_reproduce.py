from pathlib import Path

import numpy as np
import pytest

from common.store.results import Result
from study.analysis import claims
from study.analysis.claims import Difference
from study.analysis.runs import Runs
from study.rendering.evidence import EVIDENCE
from study.rendering.reproduction import verdict
from study.reproduce import reproduce


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([[2, 2.1], [3, 3.1]], "holds"),
        ([[2, 2.1], [-1, 3]], "inconclusive"),
        ([[2, 2.1], [-3, -3.1]], "fails"),
    ],
)
def test_a_claim_s_verdict_follows_its_differences(differences, expected):
    assert verdict([Difference("", np.array(each)) for each in differences]).startswith(expected)


def as_the_paper_says(run):
    """Made-up measures of a run, in line with all seven claims."""
    fl, nodes = run["setting"] == "fl", run.get("nodes", 9)
    damage = 0.1 if fl else 0.3
    if run.get("attack") == "none":
        damage = 0
    return {
        "score_mean": 0.9 - damage,
        "at_victim": 0.9 - 2 * damage,
        "elsewhere": 0.9 - damage,
        "model_norm": 1 - damage,
        "consensus_distance": {"ring": 3, "regular": 2}.get(run.get("topology"), 1),
        "target_distance": 1 if fl and run.get("adversary.knowledge") == "local" else 0,
        "bytes_total": nodes if fl else nodes**2,
    }


def verdict_if(claim, where, instead):
    """With other measures in the runs that have the settings in `where`."""
    runs = {}
    for key, (setting, changes) in claim.runs.items():
        run = {"setting": setting, **changes}
        summary = as_the_paper_says(run) | (instead if where.items() <= run.items() else {})
        by_node = {"0": summary["at_victim"], "1": summary["elsewhere"]}
        result = Result(Path(), summary | {"victim": "0", "score_by_node": by_node}, {})
        runs[key] = Runs([result, result])
    return verdict(list(claim.judge(runs)))


@pytest.mark.parametrize("claim", EVIDENCE, ids=lambda claim: claim.title)
def test_a_claim_holds_on_results_that_bear_it_out(claim):
    assert verdict_if(claim, {}, {}).startswith("holds")


DL_CONTROL = {"setting": "dl", "attack": "none"}
LOCAL = {"adversary.knowledge": "local"}


@pytest.mark.parametrize(
    ("claim", "where", "instead"),
    [
        (claims.NOISY, {"setting": "fl", "epsilon": 0.05}, {"score_mean": 0.5}),
        (claims.NOISY, DL_CONTROL, {"score_mean": 0.6}),  # DL is behind, but not from damage
        (claims.ROBUST_AGGREGATORS, DL_CONTROL, {"score_mean": 0.6}),
        (claims.ROBUST_AGGREGATORS, {"attack": "noisy", "setting": "fl"}, {"score_mean": 0.5}),
        (claims.STATE_OVERRIDE, {"attack": "state_override"}, {"score_mean": 0.95}),
        (claims.STATE_OVERRIDE, {"attack": "state_override"}, {"model_norm": 2}),
        (claims.SANDTRAP, {"attack": "sandtrap"}, {"at_victim": 0.92, "elsewhere": 0.99}),
        (claims.SANDTRAP, {"attack": "sandtrap", "topology": "dumbbell"}, {"elsewhere": 0.1}),
        (claims.CONNECTIVITY, {"topology": "ring"}, {"consensus_distance": 1.5}),
        (claims.CONNECTIVITY, {"topology": "complete"}, {"consensus_distance": 2.5}),
        (claims.KNOWLEDGE, LOCAL | {"setting": "dl"}, {"target_distance": 2}),
        (claims.KNOWLEDGE, {"adversary.knowledge": "omniscient"}, {"target_distance": 2}),
        (claims.COMMUNICATION, {"setting": "dl", "nodes": 25}, {"bytes_total": 9 * 25}),
        (claims.COMMUNICATION, {"setting": "fl", "nodes": 25}, {"bytes_total": 25**2 / 9}),
    ],
)
def test_a_claim_fails_on_results_that_contradict_a_part_of_it(claim, where, instead):
    assert verdict_if(claim, where, instead).startswith("fails")


def test_short_real_runs_point_the_way_of_every_claim(tiny):
    study = reproduce(tiny.config(rounds=20, train__lr=0.1, eval__every=10), seeds=3)
    verdicts = {finding.title: finding.verdict.split()[0] for finding in study.findings}
    assert len(verdicts) == 7 and all(finding.panels for finding in study.findings)
    assert "fails" not in verdicts.values()
    clear = (claims.ROBUST_AGGREGATORS, claims.CONNECTIVITY, claims.KNOWLEDGE, claims.COMMUNICATION)
    assert {verdicts[claim.title] for claim in clear} == {"holds"}
    stored = study.data["claims"]
    assert all(d["mean"] > 0 for each in stored.values() for d in each["differences"].values())

    traffic = stored[claims.COMMUNICATION.title]
    exponent = np.log(25 * 24 / (9 * 8)) / np.log(25 / 9)
    margins = [difference["mean"] for difference in traffic["differences"].values()]
    assert margins == pytest.approx([exponent - 1.5, 0.5])
    assert traffic["measured"][0]["bytes_total"] == [2 * 9 * 650 * 4] * 3  # FL, 650 parameters
