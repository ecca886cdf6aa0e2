"""The stored runs that some filters leave, in groups that differ only in their seed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from common.cli.overrides import as_overrides
from common.config import flatten
from common.errors import InputError, listing, unknown
from common.store.results import Result
from study.analysis.conditions import Condition, settings_of, single_valued, sortable, split

ABSENT = ""
"""The value of a setting that a run does not have, such as the topology in FL."""
PLACE = "place"
"""FL, or DL and its topology."""
ATTACKERS = ("adversary.count", "adversary.fraction")
_NOT_SETTINGS = ("result", "condition", "status")
# What may change along with a key, without being a further difference.
_FOLLOWERS = {
    "attack": ("epsilon", "adversary.links"),
    "epsilon": ("adversary.links",),
    "aggregator": ("strategy",),
    "adversary.count": ("adversary.fraction", "adversary.nodes", "aggregator.f", "attack"),
    "adversary.fraction": ("adversary.count", "adversary.nodes", "aggregator.f", "attack"),
    "adversary.nodes": (*ATTACKERS, "adversary.seats", "aggregator.f"),
    "adversary.seats": ("adversary.nodes",),
    "nodes": ("adversary.fraction", "adversary.nodes"),
    "rounds": ("eval.every",),
    PLACE: ("setting", "topology", "mixing"),
    "topology": (PLACE, "setting", "mixing"),
    "setting": (PLACE, "mixing"),
}


@dataclass(frozen=True)
class Selection:
    runs: pd.DataFrame
    """One row a run: its settings, its `result` and `status`, and the number of its `condition`."""
    store: pd.DataFrame
    """The same before any filter."""
    asked: Mapping[str, list[Any]]
    """The stored values that each filter matched, in the filter's order."""

    @classmethod
    def of(cls, results: Iterable[Result], filters: Mapping[str, Any]) -> Self:
        """A filter leaves a run that has no such setting, so FL stays under topology=torus."""
        store = _frame_of(results)
        filters = {key.removesuffix(".name"): it for key, it in flatten(filters).items()}
        if "eval.split" not in filters and (store["eval.split"] == "test").any():
            filters["eval.split"] = "test"  # the others are trials, by which options were chosen
        kept, asked = np.ones(len(store), bool), {}
        for key, wanted in filters.items():
            _require_key(store, key)
            matches = [_matching(store, key, it) for it in _alternatives(store[key], wanted)]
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
            _require_key(self.store, key)
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"{twice[0]} is on two axes. Name each axis, or choose another key.")
        is_alone = self.runs["adversary.count"] == 0
        alone, others = self.runs[is_alone], self.runs[~is_alone]
        if alone.empty or others.empty:
            return self
        if not set(keys) & set(ATTACKERS):
            asks_for_them = set(self.asked) & set(ATTACKERS) or "none" in self.asked.get(
                "attack", ["none"]
            )
            return self if asks_for_them else self.only(others)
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
                raise _mixed(self.runs.iloc[positions], keys)
            runs = sorted(results[positions], key=lambda result: result.settings["seed"])
            groups[tuple(values[positions[0]])] = Condition(settings_of(runs[0]), runs)
        return {key: groups[key] for key in self.ordered(groups, keys)}

    def keys_to_tell_apart(self, keys: Sequence[str]) -> list[str]:
        """Those keys, and as many more as leave no group that differs in more than the seed."""
        firsts = self.runs.drop_duplicates("condition")
        mixed = next(
            (runs for _, runs in firsts.groupby(list(keys), sort=False) if len(runs) > 1), None
        )
        if mixed is None:
            return list(keys)
        return self.keys_to_tell_apart([*keys, *_causes(_varying(mixed))])

    def ordered(self, combinations: Iterable[tuple], keys: Sequence[str]) -> list[tuple]:
        """The distinct ones among those values of the keys."""

        def rank(key: str, value: Any) -> tuple[bool, int, Any]:
            asked = self.asked.get(key, [])
            if key == PLACE:
                asked = [f"DL {topology}" for topology in self.asked.get("topology", [])]
            position = asked.index(value) if value in asked else -1
            return value not in (ABSENT, "FL", "fl"), position, sortable(value)

        return sorted(set(combinations), key=lambda values: list(map(rank, keys, values)))

    def control_of(self, result: Result) -> Result | None:
        """The same run with the Byzantine nodes absent, whether or not the filters leave it."""
        return self._controls.get(_without_the_attack(result))

    def further_differences(self, keys: Sequence[str]) -> list[str]:
        """The settings in which groups differ beyond those keys, with their values."""
        expected = [*keys, *(it for key in keys for it in _FOLLOWERS.get(key, ()))]
        owners = tuple(f"{key}." for key in expected)
        held = {
            key: [it for it in each if it != ABSENT] for key, each in _varying(self.runs).items()
        }
        further = {
            key: values
            for key, values in held.items()
            if len(values) > 1 and not f"{key}.".startswith(owners)
        }
        return [f"{key} ({listing(values)})" for key, values in _causes(further).items()]

    @cached_property
    def _controls(self) -> dict[str, Result]:
        controls = self.store["result"][self.store["attack"] == "none"]
        return {_without_the_attack(result): result for result in controls}


def place_among(keys: Sequence[str]) -> list[str]:
    """FL stands beside DL, unless the keys already tell them apart."""
    return [] if {PLACE, "setting", "topology"} & set(keys) else [PLACE]


def _frame_of(results: Iterable[Result]) -> pd.DataFrame:
    rows = []
    numbers: dict[str, int] = {}
    for result in results:
        settings = {key: "null" if it is None else it for key, it in settings_of(result).items()}
        identity = repr(sorted(item for item in settings.items() if item[0] != "seed"))
        number = numbers.setdefault(identity, len(numbers))
        own = {"result": result, "condition": number, "status": result.status}
        rows.append(_implied(result) | settings | own)
    if not rows:
        raise InputError("The store holds studies, but no runs.")
    return pd.DataFrame(rows, dtype=object).fillna(ABSENT)


def _implied(result: Result) -> dict[str, Any]:
    """The keys of the command line that a run's identity leaves unsaid."""
    settings, names = result.settings, result.run["names"]
    seats = settings["adversary"]["nodes"]
    count = seats if isinstance(seats, int) else len(seats)
    implied: dict[str, Any] = {"adversary.count": count, "adversary.fraction": count / len(names)}
    if count:
        implied["adversary.seats"] = "last" if seats == names[-count:] else "named"
    if settings["attack"]["name"] != "none":
        implied["adversary.server"] = False
    if settings["setting"] == "dl":
        return implied | {PLACE: f"DL {settings['topology']['name']}"}
    strategy = settings.get("strategy", {"name": "shared"})["name"]
    return implied | {PLACE: "FL", "strategy": "shared", "aggregator": f"Flower's {strategy}"}


def _require_key(store: pd.DataFrame, key: str) -> None:
    known = [it for it in store.columns if it not in _NOT_SETTINGS]
    if key not in known:
        raise unknown("setting", key, known)


def _alternatives(stored: pd.Series, wanted: Any) -> Sequence[Any]:
    """A flat list is one value where the setting itself is a list."""
    if not isinstance(wanted, list | tuple | range):
        return [wanted]
    holds_lists = any(str(it).startswith("[") for it in stored.unique())
    is_flat = isinstance(wanted, list) and not any(isinstance(it, list) for it in wanted)
    return [wanted] if holds_lists and is_flat else wanted


def _matching(store: pd.DataFrame, key: str, wanted: Any) -> pd.Series:
    if key == "adversary.fraction" and isinstance(wanted, int | float):  # to the nearest node
        nodes = store["result"].map(lambda result: len(result.run["names"]))
        found = store["adversary.count"] == (wanted * nodes + 0.5) // 1
    else:
        found = store[key].isin([it for it in store[key].unique() if is_called(it, wanted)])
    if not found.any():
        stored = sorted((it for it in store[key].unique() if it != ABSENT), key=sortable)
        raise InputError(f"No stored run has {key}={wanted}. There are: {listing(stored)}.")
    return found


def is_called(stored: Any, wanted: Any) -> bool:
    """A plug-in also goes by its own name, and a list of stages by their names."""
    wanted = "null" if wanted is None else single_valued(wanted)
    if not isinstance(stored, str):
        return stored == wanted
    names = [stored, short_name(stored)]
    if stored.startswith("["):
        stages = [stage.split(" ")[0] for stage in stored[1:-1].split(", ")]
        names += [", ".join(stages) or "none", f"[{', '.join(stages)}]"]
    return str(wanted) in names


def short_name(value: str) -> str:
    """That of a plug-in, without its file."""
    name = value.rpartition(":")[2]
    return name if name.isidentifier() else value


def _without_the_attack(result: Result) -> str:
    settings = settings_of(result)
    attack_only = ("attack", "epsilon", "adversary")
    kept = [f"adversary.{key}" for key in ("nodes", "seats", "sampled")]
    keeps_its_seats = settings.get("adversary.links", "graph") in ("graph", "all")
    rest = split(settings, attack_only)[1] | split(settings, kept)[0]
    return repr([sorted(rest.items()), keeps_its_seats])


def _varying(runs: pd.DataFrame) -> dict[str, list[Any]]:
    firsts = runs.drop_duplicates("condition").drop(columns=[*_NOT_SETTINGS, "seed"])
    values = {key: list(firsts[key].unique()) for key in firsts}
    return {key: each for key, each in values.items() if len(each) > 1}


def _causes(varying: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Without the keys that only follow another: tau differs anyway where the rule does."""
    causes: dict[str, list[Any]] = {}
    for key in sorted(varying, key=lambda key: (key == PLACE, key != "attack", "." in key)):
        follows = [*causes, *(it for cause in causes for it in _FOLLOWERS.get(cause, ()))]
        only_absent = len([it for it in varying[key] if it != ABSENT]) < 2
        if not (
            f"{key}.".startswith(tuple(f"{it}." for it in follows)) or (causes and only_absent)
        ):
            causes[key] = varying[key]
    return causes


def _mixed(runs: pd.DataFrame, keys: Sequence[str]) -> InputError:
    causes = _causes(_varying(runs))
    where = ", ".join(f"{key}={runs[key].iloc[0]}" for key in keys if runs[key].iloc[0] != ABSENT)
    differences = "; ".join(
        f"{key} ({listing(it if it != ABSENT else 'not set' for it in values)})"
        for key, values in causes.items()
    )
    newest = max(runs.to_dict("records"), key=lambda run: run["result"].folder.stat().st_mtime)
    choice = as_overrides({key: newest[key] for key in causes if newest[key] != ABSENT})
    hint = f" The newest run has {choice}." if choice else ""
    if any(key.endswith("source") for key in causes):
        hint += " A source is a version of the code."
    return InputError(
        f"The runs with {where} differ in more than the seed, and so cannot be averaged: "
        f"{differences}. Filter on that, or put it on an axis.{hint}"
    )
