"""The comparison with published results. The real cells take an hour, so these stand in for it."""

import dataclasses

import networkx as nx
import pytest

from study.published import KARIMIREDDY, PAPERS, WU, Cell, Paper, published


def shortened(paper, digits):
    """The paper's own cells, for two rounds on the small digits."""
    small = {"dataset.name": "arrays", "dataset.path": str(digits), "model": "linear", "rounds": 2}
    cells = [dataclasses.replace(cell, averaged_from=None) for cell in paper.cells]
    return dataclasses.replace(paper, settings=paper.settings | small, cells=cells)


@pytest.mark.parametrize("name", PAPERS)
def test_every_cell_runs_and_differs_from_the_others(tiny, digits, name):
    paper = shortened(PAPERS[name], digits)
    study = published(tiny.config(), [paper], seeds=1)
    assert len(set(study.data["runs"])) == len(paper.cells)
    assert [row[0] for row in study.findings[0].tables[0].rows] == [c.label for c in paper.cells]


def test_the_two_castles_lack_only_the_links_between_twins(tiny, digits):
    paper = shortened(WU, digits)
    graph = paper.plans(paper.cells[0], tiny.config())[0].graph()
    assert sorted(map(sorted, nx.complement(graph).edges)) == [[n, n + 6] for n in range(6)]


def test_each_cell_gets_as_many_seeds_as_its_authors_ran(tiny, digits):
    paper = shortened(KARIMIREDDY, digits)
    plans = paper.plans(paper.cells[0], tiny.config(seed=4))
    assert [plan.config.seed for plan in plans] == [4, 5, 6]


def test_a_cell_agrees_within_two_points_or_two_deviations(tiny):
    ours = 50 * sum(tiny.run("dl", seed=seed).summary["accuracy_mean"] for seed in (0, 1))
    cells = [
        Cell("near", {}, ours + 1.9),
        Cell("far", {}, ours - 2.1, deviation=0.5),
        Cell("noisy", {}, ours + 5.9, deviation=3),
        Cell("far and noisy", {}, ours + 6.1, deviation=3),
    ]
    (finding,) = published(tiny.config(), [Paper("A paper", "dl", 2, {}, cells)]).findings
    assert [row[1] for row in finding.tables[0].rows] == ["agrees", "differs"] * 2
    assert finding.verdict == "2 of 4 cells agree (not far; far and noisy)"


def test_an_averaged_cell_is_the_mean_of_the_late_evaluations(tiny):
    result = tiny.run("fl", eval__every=1)
    by_round = result.metrics.groupby("round").score.mean()
    measured = Cell("late", {}, 0, averaged_from=4).measure(result)
    assert measured == pytest.approx(50 * (by_round[4] + by_round[5]))


def test_a_setting_that_would_change_the_experiment_is_refused(cli):
    outcome = cli("study.published", "paper=wu", "train.lr=0.1")
    assert outcome.code == 2 and "leave out train.lr" in outcome.err
