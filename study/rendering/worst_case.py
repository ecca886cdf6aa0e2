"""What study.stress found for one rule."""

from typing import Any

from common.cli import display
from common.learning.metrics import NAMES
from study.analysis.runs import Runs
from study.analysis.verdicts import BROKEN_MEANS
from study.rendering.findings import Finding, Table
from study.rendering.leaderboard import HEADER, TEXT_COLUMNS, Entry, recommendation


def findings(data: dict[str, Any]) -> list[Finding]:
    entries, context = [Entry(**fields) for fields in data["entries"]], data["context"]
    text = [f"{entry.place}: {entry.refusal}" for entry in entries if entry.refusal]
    text += [
        f"Replay {place}: {it}" for place, commands in data["replay"].items() for it in commands
    ]
    if controls := Runs.recalled(data["control"]).results:
        text.append(
            f"Chosen on validation data, in at most {context['budget']} runs a setting. The "
            f"figures are on test data, with 95% intervals over {len(controls)} fresh seeds and "
            f"the test sample. {BROKEN_MEANS} {display.against_constant(controls)}"
        )
    caption = f"The {NAMES[context['metric']]}, and the worst backdoor's success, in percent."
    table = Table(caption, HEADER, [it.cells(it.place) for it in entries], TEXT_COLUMNS)
    task = f"{context['dataset']['name']}, {context['partition']['name']}"
    return [Finding(f"Worst case of {entries[0].rule}, {task}", _verdict(entries), text, [table])]


def _verdict(entries: list[Entry]) -> str:
    federated, *others = entries
    scored = [entry for entry in entries if entry.worst]
    if scored and all(entry.broken for entry in scored):
        return "The rule is broken in every setting, so none is better."
    clauses = [
        f"{it.place} {it.against(federated, 'FL')}" for it in others if it.worst and federated.worst
    ]
    if not clauses:
        return f"The rule does not apply in both settings. {recommendation(entries)}"
    return f"In the worst case found, {'; '.join(clauses)}. {recommendation(entries)}"
