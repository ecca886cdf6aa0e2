import csv
import json
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from common.errors import InputError
from study import load_results
from study.table import table
from tests.conftest import ROOT, Tiny

RULES, ATTACKS, SEEDS = ("mean", "median", "trimmed_mean"), ("none", "ipm", "gaussian"), (0, 1, 2)


@pytest.fixture(scope="module")
def grid(digits, tmp_path_factory):
    """A store that is only read."""
    base = {"dataset": "arrays", "dataset.path": str(digits), "model": "linear", "rounds": 6}
    tiny = Tiny(
        base | {"partition": "iid", "train.lr": 0.1, "out": str(tmp_path_factory.mktemp("grid"))}
    )
    for setting in ("fl", "dl"):
        for rule, attack, seed in np.ndindex(3, 3, 3):
            choices = {"aggregator": RULES[rule], "attack": ATTACKS[attack], "topology": "torus"}
            tiny.run(setting, seed=seed, **choices)
    return tiny.out


def by_seed(out, entry, setting, rule, attack):
    runs = load_results(out).sort_values("seed")
    chosen = (runs.setting == setting) & (runs.aggregator == rule) & (runs.attack == attack)
    return runs[entry][chosen].to_numpy()


def cells(frame):
    return frame.set_index(list(frame.columns[: list(frame.columns).index("mean")]))


@pytest.mark.parametrize(("value", "entry"), [("worst_node", "score_worst"), ("loss", "loss")])
def test_a_cell_is_the_mean_with_student_s_interval(grid, value, entry):
    cell = cells(table(grid, value=value)).loc["median", "DL torus", "ipm"]
    values = by_seed(grid, entry, "dl", "median", "ipm")
    low, high = stats.t.interval(0.95, 2, values.mean(), stats.sem(values))
    assert [cell["mean"], cell.low, cell.high] == pytest.approx([values.mean(), low, high])


def test_fl_stands_beside_dl_and_each_has_its_worst_case(grid):
    frame = table(grid, topology="torus")
    assert list(frame.place.unique()) == ["FL", "DL torus"]
    assert list(frame.attack.unique()) == ["none", "gaussian", "ipm", "worst case"]
    for setting, place in (("fl", "FL"), ("dl", "DL torus")):
        means = [by_seed(grid, "score_mean", setting, "median", it).mean() for it in ATTACKS]
        assert cells(frame).loc["median", place, "worst case"]["mean"] == pytest.approx(min(means))


def test_damage_is_paired_with_the_control_that_the_filter_leaves_out(grid):
    frame = table(grid, value="damage", attack=["ipm", "gaussian"], setting="dl")
    control, *attacked = (by_seed(grid, "score_mean", "dl", "mean", it) for it in ATTACKS)
    damages = [(control - each).mean() for each in attacked]
    assert list(frame["mean"][:3]) == pytest.approx([*damages, max(damages)])


def test_differences_are_paired_t_tests_corrected_for_their_number(grid):
    frame = table(grid, value="worst_node", against="median", setting="dl", attack="ipm")
    assert list(frame.aggregator) == ["mean", "trimmed_mean"]
    for cell in frame.itertuples():
        ours, theirs = (
            by_seed(grid, "score_worst", "dl", it, "ipm") for it in (cell.aggregator, "median")
        )
        test = stats.ttest_rel(ours, theirs)
        assert cell.p == pytest.approx(min(1, 2 * test.pvalue))
        low, high = np.clip(test.confidence_interval(1 - 0.05 / 2), -1, 1)
        assert [cell.low, cell.high] == pytest.approx([low, high])
        assert cell.significant == (cell.p < 0.05)


def test_against_may_name_a_place(grid):
    gap = cells(table(grid, against="FL")).loc["median", "DL torus", "ipm"]["mean"]
    fl, dl = (by_seed(grid, "score_mean", it, "median", "ipm") for it in ("fl", "dl"))
    assert gap == pytest.approx((dl - fl).mean())
    by_graph = table(grid, rows="topology", aggregator="median", attack="ipm", against="FL")
    assert list(by_graph["mean"]) == [gap]


def test_the_best_is_marked_with_those_that_cannot_be_told_from_it(grid):
    column = table(grid, setting="fl", attack="gaussian").set_index("aggregator")
    assert column["mean"]["mean"] + 0.3 < column["mean"]["median"]
    assert column.best.to_dict() == {"mean": False, "median": True, "trimmed_mean": True}
    assert not table(grid, seed=0).best.any()


def test_runs_without_a_seed_in_common_get_welch_s_test(tiny):
    for seed in range(7):
        tiny.run("dl", seed=seed, aggregator="mean" if seed < 3 else "median")
    ours, theirs = (by_seed(tiny.out, "loss", "dl", it, "none") for it in ("mean", "median"))
    (p,) = table(tiny.out, value="loss", against="median").p
    assert p == pytest.approx(stats.ttest_ind(ours, theirs, equal_var=False).pvalue)


def test_what_a_diverged_run_scores_is_never_the_best(tiny, tmp_path):
    file = tmp_path / "rule.py"
    file.write_text("def exploding(updates):\n    return updates.mean(0) / 0")
    for seed in SEEDS:
        for rule in ("mean", f"{file}:exploding"):
            tiny.run("fl", seed=seed, attack="adaptive", aggregator=rule)
    frame = table(tiny.out).set_index("diverged")
    assert frame.best.to_dict() == {3: False, 0: True}
    assert frame["mean"][3] > frame["mean"][0]


def test_a_loss_is_not_averaged_over_only_the_seeds_that_did_not_diverge(tiny, tmp_path):
    file = tmp_path / "rule.py"
    file.write_text("import random\ndef fickle(x):\n    return x.mean(0) / (random.random() < 0.5)")
    runs = [tiny.run("fl", seed=seed, rounds=1, aggregator=f"{file}:fickle") for seed in range(6)]
    assert {run.status for run in runs} == {"finished", "diverged"}
    assert list(table(tiny.out, value="loss").absence) == ["diverged"]


@pytest.mark.parametrize(
    ("other", "named", "choice"),
    [
        ({"train__lr": 0.5}, r"train\.lr \(", {"train.lr": 0.5}),
        ({"aggregator__tau": 2}, r"aggregator\.tau \(", {"aggregator": {"tau": 2}}),
        ({"pre": ["bucketing"]}, r"pre \(", {"pre": ["bucketing"]}),
        ({"adversary__count": 2}, r"adversary\.count \(", {"adversary.fraction": 0.2}),
        ({"train__local_epochs": 1}, r"train\.local_epochs \(", {"train.local_epochs": 1}),
    ],
)
def test_runs_that_differ_in_more_than_the_seed_are_refused(tiny, other, named, choice):
    tiny.run("dl", aggregator="scclip")
    chosen = tiny.run("dl", aggregator="scclip", seed=1, **other)
    with pytest.raises(InputError, match=named):
        table(tiny.out)
    assert list(table(tiny.out, **choice)["mean"]) == [pytest.approx(chosen.summary["score_mean"])]


def test_a_filter_on_an_option_keeps_the_rules_without_it_and_trials_stay_out(tiny):
    for rule in ("median", {"name": "scclip", "tau": 1}, {"name": "scclip", "tau": 2}):
        tiny.run("dl", aggregator=rule)
    tiny.run("dl", aggregator="median", dataset__validation=0.1, eval__split="validation")
    assert list(table(tiny.out, **{"aggregator.tau": 2}).aggregator) == ["median", "scclip"]
    assert len(table(tiny.out, rows=["aggregator", "aggregator.tau"])) == 3


def test_a_missing_cell_is_missing_and_so_is_its_worst_case(cli, tiny):
    swept = ["aggregator=median,krum", "attack=none,ipm", "topology=ring"]
    cli("dl.main", "-m", *tiny.overrides, *swept)
    tiny.run("dl", aggregator="mean", topology="ring", train__lr=0.1)
    frame = cells(table(tiny.out)).droplevel("place")
    assert list(frame.absence["mean"]) == ["", "missing", "missing"]
    assert list(frame.absence["krum"]) == ["not applicable"] * 3
    assert frame["mean"].isna().tolist() == [bool(it) for it in frame.absence]
    assert "also differ in train.lr (" in cli("study.table", f"out={tiny.out}").out


def test_the_command_prints_and_writes_the_same_numbers(cli, grid, tmp_path):
    out = shutil.copytree(grid, tmp_path / "copy")
    name = r"=Ours & $\co_%"
    arguments = ["aggregator=median,mean", f"names.median='{name}'", "names.medain=M", "file=main"]
    outcome = cli("study.table", f"out={out}", *arguments)
    written = pd.read_csv(out / "tables" / "main.csv")
    expected = table(grid, aggregator=["median", "mean"])
    assert list(written.aggregator.unique()) == [f"'{name}", "mean"]
    assert list(written["mean"]) == pytest.approx(list(expected["mean"]))
    latex = (out / "tables" / "main.tex").read_text(encoding="utf-8")
    assert r"=Ours \& \$\textbackslash{}co\_\%" in latex and name in outcome.out
    assert "Not used: names.medain" in outcome.err
    assert latex.count(r"\mathbf") == outcome.out.count("*") == expected.best.sum()
    assert all(
        f"{100 * it:.1f}" in text for it in expected["mean"] for text in (latex, outcome.out)
    )
    if shutil.which("pdflatex"):
        page = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        page += latex + r"\end{document}"
        (tmp_path / "page.tex").write_text(page, encoding="utf-8")
        command = ["pdflatex", "-halt-on-error", "page.tex"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)


def test_a_wide_table_is_printed_in_blocks(cli, grid, tmp_path):
    names = [f"names.{attack}={30 * attack[0]}" for attack in ATTACKS]
    shown = cli("study.table", f"out={shutil.copytree(grid, tmp_path / 'copy')}", *names).out
    rows = [line for line in shown.splitlines() if line.startswith(" median")]
    assert len(rows) == 2 and all(
        len(row) <= 160 and row.count("\N{PLUS-MINUS SIGN}") == 4 for row in rows
    )


def test_another_question_gets_other_files(cli, tiny):
    tiny.run("dl", aggregator="examples/rules.py:nearest_to_median")
    for question in ([], ["value=traffic"], ["aggregator=nearest_to_median"], []):
        assert "nearest_to_median" in cli("study.table", f"out={tiny.out}", *question).out
    files = sorted((tiny.out / "tables").glob("*.csv"))
    (traffic,) = csv.DictReader(files[-1].read_text(encoding="utf-8").splitlines())
    assert len(files) == 3 and float(traffic["mean"]) == 5 * 8 * 7 * 650 * 4


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("rows=agregator", "Did you mean 'aggregator'"),
        ("topology=ring", "There are: torus"),
        ("topolgy=torus", "Did you mean 'topology'"),
        ("value=damge", "Did you mean 'damage'"),
        ("value=backdoor", "has a backdoor success"),
        ("against=medain", "Did you mean 'median'"),
        ("rows=attack", "two axes"),
        ("columns=null", "attack ("),
        ("file=../x", "not valid"),
    ],
)
def test_a_bad_question_gets_a_message(cli, grid, word, message):
    outcome = cli("study.table", f"out={grid}", word)
    assert outcome.code == 2 and message in outcome.err and not (grid / "tables").exists()


def test_runs_of_format_1_make_a_table():
    (summary,) = (ROOT / "tests" / "format_1").glob("*/summary.json")
    (mean,) = table(summary.parent.parent)["mean"]
    assert mean == pytest.approx(json.loads(summary.read_bytes())["accuracy_mean"])


def test_a_sweep_ends_with_one_row_for_all_the_seeds_of_a_cell(cli, tiny):
    shown = cli("dl.main", "-m", *tiny.overrides, "seed=0,1,2", "aggregator=mean,median").out
    rows = [line.split() for line in shown.splitlines() if " finished " in line]
    for row, cell in zip(rows, table(tiny.out).itertuples(), strict=True):
        interval = [f"{100 * cell.mean:.1f}", f"[{100 * cell.low:.1f},", f"{100 * cell.high:.1f}]"]
        assert row[:2] + row[-5:-2] == [cell.aggregator, "3", *interval]
