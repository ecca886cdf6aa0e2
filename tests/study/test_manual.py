"""The manual's two walk-throughs, run from their own text."""

import json
import re
import shlex
import string

import pandas as pd

from tests.conftest import ROOT


def follow(page, cli, folder, smaller=lambda words: words):
    """Saves each file that the page names, and gives the outcomes of its commands."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    outcomes, variables = [], {}
    for name, language, code in re.findall(r"(?:`(\S+)`:\s+)?```(\w+)\n(.*?)```", text, re.S):
        if name:
            (folder / name).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                words = shlex.split(string.Template(line).substitute(variables))
                if words[0] == "python":
                    outcomes.append(cli(*smaller(words[2:])))
                else:
                    variables.update([words[0].split("=", 1)])
    assert [it.err for it in outcomes if it.code] == []
    return outcomes


def test_the_tutorial_runs_as_written(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, compared, *_ = follow("tutorial.md", cli, tmp_path)
    assert "Verdict" in compared.out and "The mean AUC" in compared.out
    facts = json.loads(next(tmp_path.glob("outputs/studies/audit-*/audit.json")).read_bytes())
    assert [it["node"] for it in facts["data"]["nodes"] if it["can_be_overridden"]] == ["Chur"]
    assert "Zürich" in (tmp_path / "outputs" / "report" / "index.html").read_text(encoding="utf-8")


def test_a_small_form_of_the_way_to_a_paper_runs(cli, tiny, tmp_path, monkeypatch):
    def smaller(words):
        if words[0] in ("study.table", "study.plot"):
            return words
        data = [it for it in tiny.overrides if it.startswith("dataset")]
        fewer = ["seeds=1", "most_seeds=1"] if words[0].startswith("study") else ["seed=1,2"]
        words = [it for it in words if not it.startswith(("seed=", "most_seeds="))]
        return [it.replace("budget=20", "budget=8") for it in words] + data + fewer + ["rounds=2"]

    monkeypatch.chdir(tmp_path)
    follow("paper.md", cli, tmp_path, smaller)
    main, tests, ablation = (
        pd.read_csv(f"outputs/tables/{name}.csv") for name in ("main", "tests", "ablation")
    )
    assert set(main.aggregator) == {"Ours", "SCClip", "TrMean"} and len(main) == 3 * 2 * 4
    assert tests.p.count() == 2 * 2 * 4 and ablation["mean"].count() == 4 * 4
    assert pd.read_csv("fraction/figures/fraction.csv")["mean"].count() == 2 * 2 * 4

    assert "aggregator.trim (" in cli("study.table").err
    chosen = ["aggregator.trim=1", "aggregator.tau=0.12,0.125,0.25", "file=again"]
    assert cli("study.table", *chosen).code == 0
    assert sorted(pd.read_csv("outputs/tables/again.csv")["mean"]) == sorted(main["mean"])
