import csv
import json
import re
import shlex
import shutil
import subprocess

import networkx as nx
import numpy as np
import pytest
import scipy.stats

from study import exposure, load_results, overview
from study.audit import audit
from study.claims import Evidence
from study.compare import compare
from study.conditions import conditions_of, swept_keys
from study.heat_maps import heat_maps
from study.intervals import Estimate
from study.report import report
from study.reproduce import _judged, reproduce
from study.results import read_store
from study.stress import stress
from tests.conftest import ROOT


@pytest.mark.parametrize("count", [2, 3, 5, 30])
def test_intervals_agree_with_scipy(count):
    first, second = np.random.default_rng(count).normal(size=(2, count))
    estimate = Estimate.of(first - second)
    assert (estimate.low, estimate.high) == pytest.approx(
        tuple(scipy.stats.ttest_rel(first, second).confidence_interval())
    )


def test_one_seed_concludes_nothing():
    assert (Estimate.of([5]).sign, Estimate.of([5]).text()) == (0, "+5")


def test_the_ladder_s_terms_sum_to_the_gap_of_real_runs(tiny):
    settings = {"attack": "sign_flip", "aggregator": "scclip", "topology": "torus", "rounds": 20}
    study = compare(tiny.config(**settings), seeds=2)
    gaps = {name: np.array(gap["by_seed"]) for name, gap in study.data["seats"][""].items()}

    def damage(setting, seed):
        control, attacked = (
            tiny.run(setting, seed=seed, **settings | change) for change in ({"attack": "none"}, {})
        )
        assert control.reused and attacked.reused
        return control.summary["accuracy_mean"] - attacked.summary["accuracy_mean"]

    assert gaps["in damage"] == pytest.approx(
        [damage("dl", seed) - damage("fl", seed) for seed in (0, 1)]
    )
    assert sum(gap for name, gap in gaps.items() if name.startswith("from")) == pytest.approx(
        gaps["in damage"]
    )


def test_an_attack_without_an_fl_form_gets_its_dl_rungs_in_both_seats(tiny):
    study = compare(tiny.config(attack="isolation", topology="star"), seeds=1)
    assert all("no FL form" in finding.verdict for finding in study.findings)
    stars = load_results(tiny.out).query("topology == 'star' and attack == 'isolation'")
    assert sorted(stars["adversary.nodes"]) == ["[0]", "[8]"]


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        ([[2, 2.1], [3, 3.1]], "holds"),
        ([[2, 2.1], [-1, 3]], "inconclusive"),
        ([[2, 2.1], [-3, -3.1]], "fails"),
    ],
)
def test_a_claim_s_verdict_follows_its_runs(differences, verdict):
    evidence = Evidence([("", np.array(values), True) for values in differences])
    assert _judged("Title\n\nClaim", evidence, "").verdict.startswith(verdict)


def test_the_reproduction_judges_every_claim(tiny):
    findings = {
        f.title: f for f in reproduce(tiny.config(rounds=10, eval__every=5), seeds=2).findings
    }
    assert len(findings) == 7 and all(finding.panels for finding in findings.values())
    assert findings["Communication cost"].verdict.startswith("holds")


@pytest.mark.parametrize("seed", range(8))
def test_can_be_overridden_agrees_with_real_runs(tiny, seed):
    settings = {
        "topology": "erdos_renyi",
        "topology__p": 0.3,
        "nodes": 12,
        "adversary__count": 3,
        "seed": seed,
    }
    predicted = [node["can_be_overridden"] for node in audit(tiny.config(**settings)).data["nodes"]]
    models = tiny.models(
        "dl", attack="state_override", adversary__knowledge="local", rounds=1, **settings
    )
    assert predicted == (models.norm(dim=1) < 1e-5).tolist()


def test_the_audit_s_figures_for_a_ring_and_a_star(tiny):
    ring = audit(tiny.config(topology="ring")).data
    assert ring["spectral_gap"] == pytest.approx(1 - (1 + 2 * np.cos(2 * np.pi / 9)) / 3)
    assert (ring["doubly_stochastic"], ring["honest_components"]) == (True, 1)
    assert [node["adversary_weight"] for node in ring["nodes"]] == [1 / 3, 0, 0, 0, 0, 0, 0, 1 / 3]
    assert (
        "trimmed_mean" in ring["nodes"][0]["rules_that_apply"]
        and "krum" in ring["nodes"][0]["rules_that_do_not"]
    )
    assert ring["protection"]["after"]["adversary_weight"] == 1 / 6
    star = audit(tiny.config(topology="star", adversary__nodes=[0])).data
    assert (star["doubly_stochastic"], star["honest_components"]) == (False, 8)
    assert star["most_dangerous_seat"] == {"node": "0", "mean_weight": 0.5, "can_override": 8}
    assert star["models_sent"] == {
        "dl": {"total": 16, "busiest": 8},
        "fl": {"total": 18, "busiest": 9},
    }


def test_the_spectral_gap_of_a_large_graph():
    graph = nx.cycle_graph(2500)
    matrix = exposure.as_matrix(
        {node: dict.fromkeys([node, *graph[node]], 1 / 3) for node in graph}
    )
    assert exposure.spectral_gap(matrix) == pytest.approx(
        2 * (1 - np.cos(2 * np.pi / 2500)) / 3, rel=1e-4
    )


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

    for entry in study.data["entries"]:
        assert np.mean(entry["worst"]) < np.mean(entry["control"])
        line = next(
            text for text in study.findings[0].text if text.startswith(f"Replay {entry['place']}:")
        )
        replayed = cli(*shlex.split(line.partition("python -m ")[2])).out
        assert "2 runs, 2 reused" in replayed
        assert all(f"{accuracy:.1%}" in replayed for accuracy in entry["worst"])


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
    maps = {each.title: each for each in heat_maps(conditions)}
    expected = (
        load_results(tiny.out)
        .query("`train.lr` == 0.02 and epsilon == 1 and topology == 'ring'")
        .accuracy_mean.mean()
    )
    assert len(maps) == 2 and maps["train.lr=0.02"].rows == ["0.0", "1.0"]
    assert maps["train.lr=0.02"].cells[1][maps["train.lr=0.02"].columns.index("ring")][
        0
    ] == pytest.approx(expected)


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
    assert "<script" not in page and not re.search('(src|href)="(?!data:|#)', page)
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


def test_the_tutorial_runs_as_written(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    shown = []
    for name, language, code in re.findall(r"(?:`(\S+)`:\s+)?```(\w+)\n(.*?)```", text, re.S):
        if name:
            (tmp_path / name).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            shown.append(cli(*shlex.split(code)[2:]))
    assert [each.code for each in shown] == [0, 0, 0]
    assert "Verdict" in shown[1].out
    facts = json.loads(
        next(tmp_path.glob("outputs/studies/audit-*/audit.json")).read_text(encoding="utf-8")
    )
    assert [node["node"] for node in facts["data"]["nodes"] if node["can_be_overridden"]] == [
        "Chur"
    ]
    assert "Zürich" in (tmp_path / "outputs" / "report" / "index.html").read_text(encoding="utf-8")
