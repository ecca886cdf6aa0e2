"""The report's tables and curves: those of study.table and study.plot, on axes that it chooses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from common.learning.metrics import NAMES
from common.store.results import SCORED
from study.analysis.conditions import ATTACK_KEYS, PLACE_KEYS, Condition, facets, split
from study.analysis.curves import Curves
from study.analysis.differences import keys_to_tell_apart
from study.analysis.grid import WORST, Grid
from study.analysis.run_frame import PLACE
from study.analysis.selection import Selection
from study.rendering.findings import Finding, Panel
from study.rendering.names import Names
from study.rendering.plots import panels_of
from study.rendering.tables import table_of

_DEFENCE_KEYS = ("aggregator", "pre", "strategy")


@dataclass(frozen=True)
class Experiment:
    """Runs that agree in all but their seed, defence, place and attack."""

    title: str
    selection: Selection
    rows: list[str]
    columns: list[str]
    names: Names

    @property
    def metric(self) -> str:
        return NAMES[self.selection.runs["result"].iloc[0].metric]

    def finding(self) -> Finding:
        runs, rows = self.selection.runs, self.rows
        if rows == ["aggregator"] and runs["aggregator"].nunique() == 1:
            rows = [*rows, PLACE]
        grid = Grid(self.selection, rows, self.columns, "score")
        numbers = grid.means()
        table = table_of(grid, numbers, self.names)
        return Finding(f"Runs with {self.title}", self._verdict(grid, numbers), tables=[table])

    def curves(self, most: int) -> list[Panel]:
        """A panel for each defence and place, with a line for each attack."""
        runs, keys = self.selection.runs, [*self.rows, PLACE]
        runs = runs[runs["eval.every"] < runs["rounds"]]
        runs = runs[runs["status"].isin(SCORED)]
        panels = self.selection.ordered(runs[keys].itertuples(index=False, name=None), keys)[:most]
        if not panels:
            return []
        shown = self.selection.only(runs[pd.MultiIndex.from_frame(runs[keys]).isin(panels)])
        curves = Curves(shown, "rounds", self.columns, self.rows, "score")
        return panels_of(curves, curves.points(), self.names)

    def _verdict(self, grid: Grid, numbers: pd.DataFrame) -> str:
        worst = numbers[(numbers["attack"] == WORST) & (numbers["seeds"] > 2 * numbers["diverged"])]
        if len(grid.rows) < 2 or worst.empty:
            return ""
        places = worst.groupby(PLACE, sort=False) if grid.axes.place else [("", worst)]
        clauses = []
        for place, cells in sorted(places, key=lambda it: it[0] != "FL"):
            best, keys = cells.loc[cells["mean"].idxmax()], list(grid.axes.row)
            clause = f"{best['mean']:.1%} with {self.names.label(keys, best[keys])}"
            clause = f"in {place}, {clause}" if place else clause
            ties = cells["best"].sum() - 1
            clauses.append(f"{clause} ({ties} more cannot be told from it)" if ties > 0 else clause)
        return f"The best worst case under these attacks: {'; '.join(clauses)}."


def experiments(conditions: Sequence[Condition]) -> Iterator[Experiment]:
    """Those with a score, the largest first."""
    found = facets(conditions, [*_DEFENCE_KEYS, *PLACE_KEYS, *ATTACK_KEYS])
    for title, members in sorted(found, key=lambda facet: -len(facet[1])):
        if any(condition.scored.results for condition in members):
            results = [result for condition in members for result in condition.results]
            selection = Selection.of(results, {})
            keys = keys_to_tell_apart(selection.runs, ["aggregator", PLACE, "attack"])
            columns, rows = split(dict.fromkeys(key for key in keys if key != PLACE), ATTACK_KEYS)
            yield Experiment(title, selection, list(rows), list(columns), Names.of({}, selection))
