import json
import re
import shlex

from tests.conftest import ROOT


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
    assert [each.code for each in shown] == [0, 0, 0, 0]
    assert "Verdict" in shown[1].out and "The mean AUC" in shown[1].out
    facts = json.loads(
        next(tmp_path.glob("outputs/studies/audit-*/audit.json")).read_text(encoding="utf-8")
    )
    assert [node["node"] for node in facts["data"]["nodes"] if node["can_be_overridden"]] == [
        "Chur"
    ]
    assert "Zürich" in (tmp_path / "outputs" / "report" / "index.html").read_text(encoding="utf-8")
