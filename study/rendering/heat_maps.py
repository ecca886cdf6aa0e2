"""Scores by strength and topology, and by attack and aggregator."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from study.analysis.conditions import (
    ATTACK_KEYS,
    PLACE_KEYS,
    Condition,
    facets,
    label,
    sortable,
    split,
    swept_keys,
)


@dataclass
class HeatMap:
    title: str
    metric: str
    axes: tuple[str, str]
    rows: list[str]
    columns: list[str]
    cells: list[list[tuple[float, str]]]
    """A score, NaN if there is none, and its text."""


def heat_maps(conditions: Sequence[Condition]) -> list[HeatMap]:
    with_strength = [condition for condition in conditions if "epsilon" in condition.settings]
    with_strength.sort(key=lambda condition: sortable(condition.settings["epsilon"]))
    defence_keys = ("aggregator", "pre", "strategy")
    return [
        *_maps(with_strength, ("epsilon", "topology"), ("epsilon",), PLACE_KEYS),
        *_maps(conditions, ("attack", "aggregator"), ATTACK_KEYS, defence_keys),
    ]


def _maps(
    conditions: Sequence[Condition],
    axes: tuple[str, str],
    down: Sequence[str],
    across: Sequence[str],
) -> Iterator[HeatMap]:
    """A cell is one condition: every key is in the row, in the column, or the same for the map."""
    for title, members in facets(conditions, [*down, *across]):
        rows, columns = _labels(members, down, axes), _labels(members, across, axes)
        at = dict(zip(zip(rows, columns, strict=True), members, strict=True))
        rows, columns = list(dict.fromkeys(rows)), list(dict.fromkeys(columns))
        if len(rows) > 1 and len(columns) > 1:
            cells = [[_cell(at.get((row, column))) for column in columns] for row in rows]
            yield HeatMap(title, members[0].metric, axes, rows, columns, cells)


def _labels(members: Sequence[Condition], keys: Sequence[str], bare: Sequence[str]) -> list[str]:
    parts = [split(condition.settings, keys)[0] for condition in members]
    varying = swept_keys(parts)
    return [label(part, varying, bare) for part in parts]


def _cell(condition: Condition | None) -> tuple[float, str]:
    if condition is None or not condition.scored.results:
        return math.nan, "\n".join(condition.flags if condition else [])
    score = condition.scored.score.mean()
    return score, "\n".join([f"{score:.0%}", *condition.flags])
