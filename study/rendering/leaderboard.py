"""Rules ranked by their worst case, from stress studies that share all other settings."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common.cli.display import size
from common.config import flatten
from common.errors import listing
from common.intervals import Estimate
from common.learning.metrics import NAMES
from study.analysis.ladder import FL
from study.analysis.verdicts import standing
from study.rendering.findings import Finding, Panel, Series, Table

HEADER = [
    *("", "tuned to", "worst attack", "on one node"),
    *("no attack", "worst mean", "worst node", "backdoor", "breaks at"),
]
TEXT_COLUMNS = 4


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
    metric: str = "accuracy"
    tuned: str = ""
    """The options that tuning chose."""
    worst_by_fold: list[list[float]] = field(default_factory=list)
    broken: bool = False
    backdoor: list[float] = field(default_factory=list)
    """The worst one's success."""
    backdoor_attack: str = ""
    undefended: list[float] = field(default_factory=list)
    """The score of FL with the mean and no attacker."""
    bytes_a_round: float | None = None

    @property
    def sample(self) -> np.ndarray:
        return np.array(self.worst_by_fold or [[score] for score in self.worst], float)

    @property
    def estimate(self) -> Estimate:
        return Estimate.of_score(self.sample, self.metric)

    def below(self, other: Entry) -> Estimate:
        """Paired on the seeds that both have."""
        seeds = min(len(self.worst), len(other.worst))
        return Estimate.of_gap(other.sample[:seeds] - self.sample[:seeds], self.metric)

    def against(self, other: Entry, name: str) -> str:
        if self.broken and other.broken:
            return f"is broken, as {name} is"
        return standing(self.below(other), name)

    def cells(self, name: str) -> list[str]:
        """Its row under HEADER."""
        if self.refusal:
            return [name, "", "not applicable", *("-" for _ in HEADER[3:])]
        control, node, backdoor = (
            f"{100 * np.mean(each):.1f}" if each else "-"
            for each in (self.control, self.worst_node, self.backdoor)
        )
        flags = ["broken"] if self.broken else []
        flags += [f"{self.diverged} diverged"] if self.diverged else []
        worst = self.estimate.percent + (f" ({listing(flags)})" if flags else "")
        text = [name, self.tuned, self.attack, self.worst_node_attack]
        return [*text, control, worst, node, backdoor, self.breaks]


def recommendation(entries: Sequence[Entry]) -> str:
    """The best worst case, and what it costs."""
    unbroken = sorted((it for it in entries if it.worst and not it.broken), key=_worst_first)[::-1]
    if not unbroken:
        return "No recommendation: every rule is broken in every setting."
    best, *others = unbroken
    tuned = f" with {best.tuned}" if best.tuned else ""
    text = (
        f"Recommended: {best.rule}{tuned} in {best.place}. Its worst case is "
        f"{best.estimate.percent}%, and with no attacker it scores {np.mean(best.control):.1%}"
    )
    if best.undefended and best.bytes_a_round is not None:
        cost = 100 * (np.mean(best.undefended) - np.mean(best.control))
        text += (
            f": a cost of {cost:z.1f} points against FL with the mean. All nodes together send "
            f"{size(best.bytes_a_round)} a round"
        )
    if ties := [f"{it.rule} in {it.place}" for it in others if it.below(best).sign < 1]:
        text += f". These cannot be told from it: {listing(ties)}"
    return f"{text}."


def leaderboards(studies: Sequence[dict[str, Any]]) -> list[Finding]:
    """From the data of stress studies. A later entry replaces an earlier one."""
    boards: dict[str, dict[tuple[str, str], Entry]] = {}
    for data in studies:
        board = boards.setdefault(json.dumps(data["context"], sort_keys=True), {})
        source = data["settings"].get("aggregator", {}).get("source")
        metric = {"metric": data["context"].get("metric", "accuracy")}
        for fields in data["entries"]:
            entry = Entry(**metric | fields)
            if "broken" not in fields and entry.worst:  # studies of 0.1.0 did not say
                entry.broken = bool(np.mean(entry.worst) < np.mean(entry.control) / 2)
            if source:  # an edited plug-in is another rule
                entry.rule += f" @{source[:6]}"
            board[entry.rule, entry.place] = entry
    contexts = {key: flatten(json.loads(key)) for key in boards}
    return [
        _board(boards[key], _title(it, list(contexts.values()))) for key, it in contexts.items()
    ]


def _title(context: dict[str, Any], contexts: list[dict[str, Any]]) -> str:
    always = ["dataset.name", "partition.name", "model.name"]
    words = [context[key] for key in always]
    for key, value in context.items():
        varies = any(other.get(key, value) != value for other in contexts)
        if varies and key not in [*always, "dataset.checksum"]:
            words.append(f"{key}={value}")
    return f"Leaderboard: {', '.join(words)}"


def _worst_first(entry: Entry) -> tuple[bool, float]:
    """What a diverged run scores must not lift a broken rule above one that stands."""
    return bool(entry.worst) and not entry.broken, float(np.mean(entry.worst or [-np.inf]))


def _board(board: dict[tuple[str, str], Entry], title: str) -> Finding:
    entries = sorted(board.values(), key=_worst_first, reverse=True)
    places = list(dict.fromkeys(place for _, place in board))  # FL comes first
    rules = list(dict.fromkeys(it.rule for at in places for it in entries if it.place == at))
    metric, tables = NAMES[entries[0].metric], []
    for place in places:
        rows = [entry.cells(entry.rule) for entry in entries if entry.place == place]
        caption = f"{place}: {metric} in percent, best worst case first."
        tables.append(Table(caption, HEADER, rows, TEXT_COLUMNS))

    def gap(rule: str, place: str) -> str:
        fl, dl = board.get((rule, FL)), board.get((rule, place))
        if not (fl and dl and fl.worst and dl.worst):
            return "-"
        return "both broken" if fl.broken and dl.broken else dl.below(fl).points

    rows = [[rule, *(gap(rule, place) for place in places[1:])] for rule in rules]
    caption = "How far DL's worst case is below FL's, in points, paired by seed."
    tables.append(Table(caption, ["", *places[1:]], rows))

    leaders = {it.place: it for it in entries[::-1] if it.worst}
    verdict = recommendation(entries)
    for place in places[1:]:
        if {FL, place} <= leaders.keys():
            against = leaders[place].against(leaders[FL], "the best in FL")
            verdict += f" The best in {place}, {leaders[place].rule}, {against}."

    def bars(place: str) -> Series:
        found = [board.get((rule, place)) for rule in rules]
        estimates = [it.estimate if it and it.worst else Estimate(np.nan, np.nan) for it in found]
        return Series.of(place, dict(zip(rules, estimates, strict=True)))

    panel = Panel("", "", f"worst-case {metric}", [bars(place) for place in places])
    return Finding(title, verdict, [], tables, [panel])
