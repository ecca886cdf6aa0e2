"""The stored runs that some filters leave, in groups that differ only in their seed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from common.config import as_typed
from common.errors import InputError, listing
from common.store.results import SCORED, Result
from study.analysis.conditions import Condition, settings_of, sortable, split
from study.analysis.differences import refusal_to_average
from study.analysis.filters import alternatives, matching
from study.analysis.run_frame import ABSENT, ATTACKERS, PLACE, frame_of, require_key


@dataclass(frozen=True)
class Selection:
    runs: pd.DataFrame
    store: pd.DataFrame
    """The same before any filter."""
    asked: Mapping[str, list[Any]]
    """The stored values that each filter matched, in the filter's order."""

    @classmethod
    def of(cls, results: Iterable[Result], filters: Mapping[str, Any]) -> Self:
        """A filter leaves a run that has no such setting, so FL stays under topology=torus."""
        store = frame_of(results)
        filters = as_typed(filters)
        if "eval.split" not in filters and (store["eval.split"] == "test").any():
            filters["eval.split"] = "test"  # the others are trials, by which options were chosen
        kept, asked = np.ones(len(store), bool), {}
        for key, wanted in filters.items():
            require_key(store, key)
            matches = [matching(store, key, it) for it in alternatives(store[key], wanted)]
            asked[key] = [value for it in matches for value in store[key][it].unique()]
            exempt = store[key] == ABSENT
            if key == "attack":  # with no attacker, any attack is none
                exempt |= store["adversary.count"] == 0
            kept &= np.any([exempt, *matches], axis=0)
        if not kept.any():
            raise InputError(f"No stored run has all of {listing(filters)} as given.")
        return cls(store[kept], store, asked)

    def only(self, runs: pd.DataFrame) -> Self:
        return type(self)(runs, self.store, self.asked)

    def along(self, keys: Sequence[str]) -> Self:
        """For those axes. A run without attackers stands for every attack at a count of zero."""
        for key in keys:
            require_key(self.store, key)
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"{twice[0]} is on two axes. Name each axis, or choose another key.")
        is_alone = self.runs["adversary.count"] == 0
        alone, others = self.runs[is_alone], self.runs[~is_alone]
        if alone.empty or others.empty:
            return self
        if not set(keys) & set(ATTACKERS):
            by_name = "none" in self.asked.get("attack", ["none"])
            return self if by_name or self.asked.keys() & set(ATTACKERS) else self.only(others)
        threats = [key for key in keys if key.split(".")[0] in ("attack", "epsilon")]
        each = others[threats].drop_duplicates().to_dict("records") if threats else [{}]
        return self.only(pd.concat([*(alone.assign(**threat) for threat in each), others]))

    def groups(self, keys: Sequence[str]) -> dict[tuple, Condition]:
        """By their values of the keys, in the order of the filters or else by size or name."""
        results, conditions = self.runs["result"].to_numpy(), self.runs["condition"].to_numpy()
        grouped = self.runs.groupby(list(keys), sort=False).ngroup().to_numpy()
        values, groups = self.runs[list(keys)].to_numpy(), {}
        for positions in pd.Series(grouped).groupby(grouped).indices.values():
            if len(set(conditions[positions])) > 1:
                raise refusal_to_average(self.runs.iloc[positions], keys)
            runs = sorted(results[positions], key=lambda result: result.settings["seed"])
            groups[tuple(values[positions[0]])] = Condition(settings_of(runs[0]), runs)
        return {key: groups[key] for key in self.ordered(groups, keys)}

    def ordered(self, combinations: Iterable[tuple], keys: Sequence[str]) -> list[tuple]:
        """The distinct ones among those values of the keys."""

        def rank(key: str, value: Any) -> tuple[bool, int, Any]:
            asked = self.asked.get(key, [])
            if key == PLACE:
                asked = [f"DL {topology}" for topology in self.asked.get("topology", [])]
            position = asked.index(value) if value in asked else -1
            return value not in (ABSENT, "FL", "fl"), position, sortable(value)

        return sorted(set(combinations), key=lambda it: list(map(rank, keys, it, strict=True)))

    def control_of(self, result: Result) -> Result | None:
        """The same run with the Byzantine nodes absent, whether or not the filters leave it."""
        return self._controls.get(_without_the_attack(result))

    @cached_property
    def _controls(self) -> dict[str, Result]:
        is_a_control = (self.store["attack"] == "none") & self.store["status"].isin(SCORED)
        controls = self.store["result"][is_a_control]
        return {_without_the_attack(result): result for result in controls}


def place_among(keys: Sequence[str]) -> list[str]:
    """FL stands beside DL, unless the keys already tell them apart."""
    return [] if {PLACE, "setting", "topology"} & set(keys) else [PLACE]


def _without_the_attack(result: Result) -> str:
    settings = settings_of(result)
    attack_only = ("attack", "epsilon", "adversary")
    kept = [f"adversary.{key}" for key in ("nodes", "seats", "sampled")]
    keeps_its_seats = settings.get("adversary.links", "graph") in ("graph", "all")
    rest = split(settings, attack_only)[1] | split(settings, kept)[0]
    return repr([sorted(rest.items()), keeps_its_seats])
