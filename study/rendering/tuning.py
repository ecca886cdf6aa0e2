"""What study.tune found."""

from typing import Any

from study.analysis.runs import Runs
from study.analysis.tuning import worst_by_seed, worst_of
from study.analysis.verdicts import is_broken
from study.rendering.findings import Finding, Table, percent


def findings(data: dict[str, Any]) -> list[Finding]:
    title = f"Tuning {data['problem']}"
    if "refusal" in data:
        return [Finding(title, data["refusal"])]
    fresh = [Runs.recalled(runs) for runs in data["confirmed"]]
    worst = worst_of(fresh)
    verdict = f"Use {data['best_name']}. Its worst case is {worst.estimate.percent}%."
    if is_broken(fresh[0], worst):
        verdict += " Even so, the rule is broken."
    text = [f"Replay: {command}" for command in data["replay"]]
    text.append("Other attacks may do worse against these options: study.stress searches afresh.")
    return [Finding(title, verdict, text, [_tried(data, worst.metric), _confirmed(data, fresh)])]


def _tried(data: dict[str, Any], metric: str) -> Table:
    rows = []
    for name, stored in data["tried"].items():
        runs = [Runs.recalled(each) for each in stored]
        scores = [*(percent(each.score) for each in runs), percent(worst_by_seed(runs))]
        rows.append([name, *scores, str(len(runs[0].results))])
    header = ["options", *data["conditions"], "worst", "seeds"]
    return Table(f"The {metric} on validation data.", header, rows)


def _confirmed(data: dict[str, Any], fresh: list[Runs]) -> Table:
    rows = [
        [name, runs.estimate.percent, percent(runs["score_worst"])]
        for name, runs in zip(data["conditions"], fresh, strict=True)
    ]
    seeds = len(fresh[0].results)
    caption = f"The best, on test data: 95% intervals over {seeds} fresh seeds and the test sample."
    return Table(caption, ["", f"mean {fresh[0].metric}, %", "worst node"], rows)
