"""Small tables on which a verdict could mislead."""

from study.compare import compare
from study.stress import stress
from tests.conftest import ROOT

CASES = ROOT / "tests" / "cases"


def test_divergence_at_chance_does_not_win_over_a_model_that_is_worse_than_chance(tiny):
    data = {"name": "table", "path": str(CASES / "four.csv"), "label": "y", "site": "site"}
    graph = {"name": "file", "path": str(CASES / "ring4.csv")}
    config = tiny.config(dataset=data | {"validation": 0.1}, topology=graph, rounds=30)
    (study,) = stress([config], seeds=2, most_seeds=2, budget=8)
    assert study.findings[0].verdict == "The rule is broken in every setting, so none is better."


def test_a_backdoor_in_a_model_that_only_predicts_the_majority_is_called_what_it_is(tiny):
    data = {"name": "table", "path": str(CASES / "rare.csv"), "label": "y"}
    config = tiny.config(dataset=data, attack="backdoor", topology="torus", rounds=30)
    verdict = compare(config, seeds=2).findings[0].verdict
    assert verdict.startswith("The backdoor succeeds") and "better than a constant" in verdict
