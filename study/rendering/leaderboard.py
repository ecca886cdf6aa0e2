"""Rules ranked by their worst case, from stress studies that share all other settings."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common.config import flatten
from common.learning.metrics import NAMES
from study.analysis.intervals import Estimate
from study.rendering.findings import Finding, Panel, Series, Table

FL = "FL"
HEADER = ["", "worst attack", "on one node", "no attack", "worst mean", "worst node", "breaks at"]


@dataclass
class Entry:
    """One rule in one setting. The lists hold one score a seed."""

    rule: str
    place: str
    control: list[float] = field(default_factory=list)
    worst: list[float] = field(default_factory=list)
    worst_node: list[float] = field(default_factory=list)
    attack: str = ""
    worst_node_attack: str = ""
    breaks: str = ""
    diverged: int = 0
    refusal: str = ""

    def cells(self, name: str) -> list[str]:
        """Its row under HEADER."""
        if self.refusal:
            return [name, "not applicable", *("-" for _ in HEADER[2:])]
        control = f"{100 * Estimate.of(self.control).mean:.1f}"
        node = f"{100 * Estimate.of(self.worst_node).mean:.1f}"
        worst = Estimate.of(self.worst).percent
        if self.diverged:
            worst += f" ({self.diverged} diverged)"
        return [name, self.attack, self.worst_node_attack, control, worst, node, self.breaks]


def leaderboards(studies: Sequence[dict[str, Any]]) -> list[Finding]:
    """From the data of stress studies. A later entry replaces an earlier one."""
    boards: dict[str, dict[tuple[str, str], Entry]] = {}
    for data in studies:
        board = boards.setdefault(json.dumps(data["context"], sort_keys=True), {})
        source = data["settings"].get("aggregator", {}).get("source")
        for entry in (Entry(**fields) for fields in data["entries"]):
            if source:  # an edited plug-in is another rule
                entry.rule += f" @{source[:6]}"
            board[entry.rule, entry.place] = entry
    contexts = {key: flatten(json.loads(key)) for key in boards}
    return [
        _board(
            boards[key], _title(it, list(contexts.values())), NAMES[it.get("metric", "accuracy")]
        )
        for key, it in contexts.items()
    ]


def _title(context: dict[str, Any], contexts: list[dict[str, Any]]) -> str:
    always = ["dataset.name", "partition.name", "model.name"]
    words = [context[key] for key in always]
    for key, value in context.items():
        varies = any(other.get(key, value) != value for other in contexts)
        if varies and key not in [*always, "dataset.checksum"]:
            words.append(f"{key}={value}")
    return f"Leaderboard: {', '.join(words)}"


def _ranking(entries: list[Entry], place: str, metric: str) -> Table:
    ranked = sorted(entries, key=lambda entry: -np.mean(entry.worst or [-np.inf]))
    rows = [entry.cells(entry.rule) for entry in ranked if entry.place == place]
    return Table(f"{place}: {metric} in percent, best worst case first.", HEADER, rows, left=3)


def _board(board: dict[tuple[str, str], Entry], title: str, metric: str) -> Finding:
    places = list(dict.fromkeys(place for _, place in board))  # FL comes first
    tables = [_ranking(list(board.values()), place, metric) for place in places]
    rules = list(dict.fromkeys(row[0] for table in tables for row in table.rows))
    missing = np.full(max(len(entry.worst) for entry in board.values()), np.nan)
    worst = {place: dict.fromkeys(rules, missing) for place in places}
    for entry in board.values():
        if entry.worst:
            worst[entry.place][entry.rule] = np.array(entry.worst, float)

    rows = [
        [rule, *(Estimate.of(worst[FL][rule] - worst[place][rule]).points for place in places[1:])]
        for rule in rules
    ]
    caption = "How far DL's worst case is below FL's, in points, paired by seed."
    tables.append(Table(caption, ["", *places[1:]], rows))

    def leader(place: str) -> str:
        return max(rules, key=lambda rule: np.nan_to_num(worst[place][rule].mean(), nan=-np.inf))

    best = worst[FL][leader(FL)]
    verdict = f"The best rule in FL is {leader(FL)}, at {best.mean():.1%}."
    for place in places[1:]:
        gap = Estimate.of(best - worst[place][leader(place)])
        verdict += f" The best in {place}, {leader(place)}, is {gap.points} points below that."
    bars = [Series.over_seeds(place, worst[place]) for place in places]
    return Finding(title, verdict, [], tables, [Panel(title, "", f"worst-case {metric}", bars)])
