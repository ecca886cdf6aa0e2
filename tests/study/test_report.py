import csv
import html
import itertools
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from study import load_results
from study.analysis.conditions import conditions_of, swept_keys
from study.audit import audit
from study.compare import compare
from study.rendering import overview
from study.rendering.experiments import experiments
from study.rendering.leaderboard import leaderboards
from study.report import report
from study.store.results import read_store
from tests.conftest import ROOT


def test_runs_that_differ_in_more_than_the_seed_are_never_averaged(tiny):
    for seed, lr, epsilon, topology in np.ndindex(2, 2, 2, 2):
        tiny.run(
            "dl",
            seed=seed,
            train__lr=0.01 * (1 + lr),
            attack="noisy",
            epsilon=epsilon,
            topology=("ring", "torus")[topology],
            rounds=1,
        )
    conditions = conditions_of(read_store(tiny.out).results)
    assert [len(condition.results) for condition in conditions] == [2] * 8
    assert overview.runs_table(conditions).header[:3] == ["topology", "epsilon", "train.lr"]
    found = {each.title: each.finding().tables[0] for each in experiments(conditions)}
    runs = load_results(tiny.out).query(
        "`train.lr` == 0.02 and epsilon == 1 and topology == 'ring'"
    )
    table = found["train.lr=0.02"]
    assert len(found) == 2 and table.header[2:4] == ["noisy, epsilon=0", "noisy, epsilon=1"]
    assert table.rows[0][1] == "DL ring"
    assert table.rows[0][3].mean == pytest.approx(100 * runs.accuracy_mean.mean())


def test_a_key_that_changed_along_with_another_is_still_shown():
    first = {"topology": "ring", "train.lr": 0.1, "aggregator": "scclip", "aggregator.tau": 1}
    second = {"topology": "torus", "train.lr": 0.2, "aggregator": "mean"}
    assert swept_keys([first, second]) == ["topology", "aggregator", "train.lr"]


def test_the_report_flags_odd_runs_and_keeps_names_as_text(cli, tiny, tmp_path):
    names = ["<script>alert(1)</script>", r"$\input{x}_&%", "=1+1", "[b]", "Zürich"]
    tiny.base |= {"rounds": 2}
    settings = {"nodes": names, "adversary__nodes": names[:1]}
    tiny.run("dl", attack="non_finite", **settings)
    tiny.run("dl", aggregator="scclip", aggregator__tau="ideal", **settings)
    with pytest.raises(ZeroDivisionError):
        tiny.run("dl", aggregator=lambda updates: 1 / 0, **settings)
    audit(tiny.config(**settings)).store(str(tiny.out), "")
    assert cli("study.report", f"out={tiny.out}").code == 0

    folder = tiny.out / "report"
    page = (folder / "index.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("1 diverged", "1 failed", "oracle", "&lt;script&gt;"))
    assert page.count("<script") == 1 and not re.search('(src|href)="(?!data:|#)', page)
    assert (
        {file.stem for file in folder.glob("figures/*.pdf")}
        == {file.stem for file in folder.glob("figures/*.png")}
        != set()
    )
    cells = [
        cell
        for file in folder.glob("tables/*.csv")
        for row in csv.reader(file.read_text(encoding="utf-8").splitlines())
        for cell in row
    ]
    assert "'=1+1" in cells and not any(cell.startswith("=") for cell in cells)
    tables = "\n\n".join(file.read_text(encoding="utf-8") for file in folder.glob("tables/*.tex"))
    assert r"\$\textbackslash{}input\{x\}\_\&\%" in tables
    if shutil.which("pdflatex"):
        (tmp_path / "all.tex").write_text(
            rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}\end{{document}}",
            encoding="utf-8",
        )
        subprocess.run(
            ["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, check=True, capture_output=True
        )


def test_the_leaderboard_ranks_by_the_worst_case_and_pairs_the_gap():
    def stressed(rule, fl, dl):
        context = {"dataset.name": "digits", "partition.name": "iid", "model.name": "linear"}
        scores = {"FL": fl, "DL ring": dl}
        entries = [
            {"rule": rule, "place": place, "control": [1, 1], "worst": worst, "worst_node": worst}
            for place, worst in scores.items()
        ]
        return {"context": context, "settings": {}, "entries": entries}

    (board,) = leaderboards(
        [stressed("median", [0.5, 0.7], [0.4, 0.6]), stressed("krum", [0.7, 0.9], [0.2, 0.4])]
    )
    fl, dl, gaps = board.tables
    assert [row[0] for row in fl.rows + dl.rows] == ["krum", "median", "median", "krum"]
    assert gaps.rows == [["krum", "+50.0 [+50.0, +50.0]"], ["median", "+10.0 [+10.0, +10.0]"]]
    assert board.verdict.startswith("Recommended: krum in FL. Its worst case is 80.0 [0.0, 100.0]%")
    assert board.verdict.endswith(
        "The best in DL ring, median, is behind the best in FL (+30.0 [+30.0, +30.0] points)."
    )


def test_studies_of_format_1_open(tiny):
    """tests/format_1 was written by the first release. Never regenerate it."""
    shutil.copytree(ROOT / "tests" / "format_1" / "studies", tiny.out / "studies")
    page = report(tiny.out).read_text(encoding="utf-8")
    stored = [json.loads(file.read_bytes()) for file in tiny.out.glob("studies/*/*.json")]
    assert sorted(study["kind"] for study in stored) == ["audit", "compare", "stress"]
    assert all(study["findings"][0]["verdict"] in html.unescape(page) for study in stored)
    assert "every rule is broken" in page and page.count("<img") == 3


def test_studies_of_format_2_open_without_their_runs(tiny):
    """tests/format_2 has one of each kind. Never regenerate it."""
    studies = read_store(ROOT / "tests" / "format_2").studies
    kinds = ["audit", "compare", "published", "reproduce", "stress", "tune"]
    assert sorted(study.kind for study in studies) == kinds
    assert all(it.verdict and it.tables for study in studies for it in study.findings)
    (compared,) = (study for study in studies if study.kind == "compare")
    gap = compared.data["seats"][""]["in damage"]
    assert [
        "in damage",
        "{:+.1f} [{:+.1f}, {:+.1f}]".format(*(100 * gap[it] for it in ("mean", "low", "high"))),
    ] in compared.findings[0].tables[-1].rows


def test_a_study_stores_numbers_and_shows_the_same_again(tiny):
    study = compare(tiny.config(attack="non_finite", topology="ring"), seeds=2)
    (file,) = study.store(str(tiny.out), "").iterdir()
    assert "%" not in file.read_text() and "points" not in file.read_text()
    assert repr(read_store(tiny.out).studies[0].findings) == repr(study.findings)

    file.write_text(file.read_text().replace('"rungs"', '"rings"'))
    assert "is damaged" in read_store(tiny.out).skipped[0]
    file.write_text('{"format": 3}')
    assert "newer fldl-bench" in read_store(tiny.out).skipped[0]


def test_the_report_opens_with_what_was_found(tiny):
    for setting, rule, attack in itertools.product(
        ("fl", "dl"), ("mean", "median"), ("none", "gaussian")
    ):
        tiny.run(setting, aggregator=rule, attack=attack, partition="iid", train__lr=0.1)
    page = report(tiny.out, most_panels=1).read_text(encoding="utf-8")
    opening = page[page.index("<body>") : page.index("<table")].partition('<h2 id="')[0]
    assert "Of 4 matched pairs" in opening and re.search(
        r"attacks: in FL, [\d.]+% with median;", opening
    )
