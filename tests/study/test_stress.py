import csv
import shlex

import numpy as np
import pytest

from common.run.sweep import Sweep
from study import load_results
from study.analysis.breaking import find_breaking_point
from study.analysis.candidates import without_planning
from study.analysis.search import Search, find_worst_case, worst_seat
from study.analysis.tasks import perform
from study.report import report
from study.stress import stress


def test_stress_chooses_on_validation_data_and_its_commands_replay(cli, tiny):
    config = tiny.config(
        aggregator="trimmed_mean", topology="torus", rounds=20, dataset__validation=0.1
    )
    (study,) = stress([config], seeds=2, most_seeds=2, budget=15)
    runs = load_results(tiny.out)
    assert not any(runs[runs["eval.split"] == "validation"].seed % 1000)
    assert set(runs[runs["eval.split"] == "test"].seed) == {1, 2}

    for entry in study.data["entries"]:
        assert np.mean(entry["worst"]) < np.mean(entry["control"])
        assert len(entry["backdoor"]) == 2 and entry["backdoor_attack"]
        line = next(
            text for text in study.findings[0].text if text.startswith(f"Replay {entry['place']}:")
        )
        replayed = cli(*shlex.split(line.partition("python -m ")[2])).out
        assert "2 runs, 2 reused" in replayed
        assert f" {100 * np.mean(entry['worst']):.1f} [" in replayed


def searched(tiny, budget, **settings):
    config = tiny.config(**{"rounds": 6, "dataset__validation": 0.1} | settings)
    search = Search("dl", config, "DL")
    perform([find_worst_case(search, budget)], Sweep(), "")
    return search, load_results(tiny.out)


@pytest.mark.parametrize("budget", [8, 30])
def test_a_search_keeps_to_its_budget_and_ends_on_the_worst_that_it_raced(tiny, budget):
    search, runs = searched(tiny, budget, aggregator="median", topology="torus")
    assert budget / 2 <= len(runs) <= budget
    by_seed = runs.groupby("seed").score_mean
    first = Sweep().run([search.trial(search.worst["score_mean"])])[0].summary["score_mean"]
    assert first <= by_seed.min()[0] + 0.08
    assert len(by_seed) == 1 or by_seed.size().iloc[-1] < by_seed.size()[0]


def test_every_seat_of_a_torus_is_tried_where_they_border_different_data(tiny):
    _, runs = searched(tiny, 40, aggregator="median", topology="torus")
    assert runs["adversary.nodes"].nunique() == 9


def test_the_search_waits_for_a_late_adversary(tiny):
    search, _ = searched(tiny, 8, aggregator="mean", adversary__start=5)
    perform([find_breaking_point(search)], Sweep(), "")
    assert search.breaks == "1"


def test_on_random_graphs_each_seed_gets_its_own_worst_seat(tiny):
    search, _ = searched(tiny, 8, aggregator="median", topology="erdos_renyi", topology__p=0.6)
    for offset in (1, 2):
        (seat,) = perform([worst_seat(search, offset, most=9)], Sweep(), "")
        attack = without_planning(search.worst["score_mean"])
        plans = [search.trial(attack | it, offset) for it in (seat, *search.seats(9, offset))]
        chosen, *every = (it.summary["score_mean"] for it in Sweep().run(plans))
        assert len(set(every)) > 5 and chosen == min(every)


def test_only_open_options_are_tuned_and_the_tuned_rule_is_attacked(tiny):
    settings = {"aggregator": "scclip", "partition": "iid", "rounds": 7, "dataset__validation": 0.1}
    configs = [tiny.config(**settings), tiny.config(**settings, aggregator__tau=5)]
    left_open, given = (it.data["entries"][0] for it in stress(configs, seeds=1, budget=8))
    assert given["tuned"] == "" and left_open["tuned"].startswith("tau=")
    assert left_open["worst"][0] > given["worst"][0] + 0.1
    tested = load_results(tiny.out).query("`eval.split` == 'test' and setting == 'fl'")
    assert set(tested["aggregator.tau"].dropna()) == {5, float(left_open["tuned"][4:])}


def test_a_rule_that_is_broken_everywhere_has_no_winner(tiny):
    config = tiny.config(topology="ring", rounds=30, dataset__validation=0.1)
    (study,) = stress([config], seeds=1, budget=8)
    assert study.findings[0].verdict == "The rule is broken in every setting, so none is better."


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
