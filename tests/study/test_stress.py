import csv
import shlex

import numpy as np

from study import load_results
from study.report import report
from study.stress import stress


def test_stress_chooses_on_validation_data_and_its_commands_replay(cli, tiny):
    config = tiny.config(
        aggregator="trimmed_mean", topology="torus", rounds=20, dataset__validation=0.1
    )
    (study,) = stress([config], seeds=2, budget=15)
    runs = load_results(tiny.out)
    assert set(runs[runs["eval.split"] == "validation"].seed) == {0, 1000, 2000}
    assert set(runs[runs["eval.split"] == "test"].seed) == {1, 2}
    searched = runs.query("setting == 'dl' and `eval.split` == 'validation' and attack != 'none'")
    assert (
        searched["adversary.nodes"] == "[8]"
    ).sum() <= 15 + 1  # one more to find the breaking point

    finalists = runs.query("setting == 'fl' and seed >= 1000").attack.unique()
    whole = runs.query("setting == 'fl' and rounds == 20 and `eval.split` == 'validation'")
    scores = whole[whole["adversary.nodes"] == "[8]"].groupby("attack").accuracy_mean.mean()
    assert len(finalists) == 2
    assert study.data["entries"][0]["attack"] == scores[finalists].idxmin()

    for entry in study.data["entries"]:
        assert np.mean(entry["worst"]) < np.mean(entry["control"])
        line = next(
            text for text in study.findings[0].text if text.startswith(f"Replay {entry['place']}:")
        )
        replayed = cli(*shlex.split(line.partition("python -m ")[2])).out
        assert "2 runs, 2 reused" in replayed
        assert all(f"{accuracy:.1%}" in replayed for accuracy in entry["worst"])


def breaking_points(tiny, rule, graphs):
    """In FL, and then on each graph."""
    settings = {"aggregator": rule, "partition": "iid", "rounds": 12, "dataset__validation": 0.1}
    configs = [tiny.config(topology=graph, **settings) for graph in graphs]
    (study,) = stress(configs, seeds=1, budget=8)
    return [entry["breaks"] for entry in study.data["entries"]]


def test_one_node_breaks_the_mean(tiny):
    assert breaking_points(tiny, "mean", ["complete"]) == ["1", "1"]


def test_the_trimmed_mean_lasts_to_nearly_half_or_until_it_runs_out_of_inputs(tiny):
    points = breaking_points(tiny, "trimmed_mean", ["complete", "ring"])
    assert points == ["4", "4", "2 (too few inputs)"]


def test_one_command_adds_a_rule_to_the_leaderboard(cli, tiny):
    for rule in ("mean", "examples/rules.py:nearest_to_median"):
        assert (
            cli(
                "study.stress",
                *tiny.overrides,
                f"aggregator={rule}",
                "rounds=8",
                "topology=torus",
                "budget=8",
                "seeds=1",
            ).code
            == 0
        )
    report(tiny.out, most_panels=1)
    (board,) = (tiny.out / "report" / "tables").glob("*leaderboard*-1.csv")
    assert [row[0].split()[0] for row in list(csv.reader(board.read_text().splitlines()))[1:]] == [
        "examples/rules.py:nearest_to_median",
        "mean",
    ]
