"""Runs that differ only in their seed, and the keys that tell such groups apart."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from common.cli.display import futility_of
from common.config import Threat, as_typed
from common.store.results import SCORED, Result
from study.analysis.runs import Runs

Settings = Mapping[str, Any]

ATTACK_KEYS = (
    "attack", "epsilon", "adversary.knowledge", "adversary.start", "adversary.claimed_examples",
    "adversary.links", "adversary.consistent", "adversary.before", "adversary.server",
)  # fmt: skip
PLACE_KEYS = (
    "setting", "topology", "runtime", "mixing", "adversary.links", "adversary.consistent",
    "network.gossip_steps",
)  # fmt: skip
_LEADING_KEYS = ("setting", "topology", "aggregator", "strategy", "pre", "attack", "epsilon")
_USUAL_THREAT = {(f"adversary.{key}", value) for key, value in Threat()}


@dataclass
class Condition:
    settings: Settings
    results: list[Result]

    @property
    def scored(self) -> Runs:
        return Runs([result for result in self.results if result.status in SCORED])

    @property
    def metric(self) -> str:
        return Runs(self.results).metric

    @property
    def gossips(self) -> bool:
        return self.settings.get("topology", "alone") != "alone"

    @property
    def flags(self) -> list[str]:
        statuses = [result.status for result in self.results]
        flags = [f"{statuses.count(s)} {s}" for s in ("diverged", "failed") if s in statuses]
        if "not_applicable" in statuses:
            flags.append("n/a")
        if any(result.summary["oracle"] for result in self.results):
            flags.append("oracle")
        if self.scored.results and (futility := futility_of(self.scored.results)):
            flags.append(f"{futility} than a constant")
        return flags


def settings_of(result: Result) -> dict[str, Any]:
    return plain_values(result.settings)


def plain_values(settings: Settings) -> dict[str, Any]:
    """Under the command line's keys, each with one plain value."""
    return {key: single_valued(value) for key, value in as_typed(settings).items()}


def single_valued(value: Any) -> Any:
    if isinstance(value, list):
        return "[" + ", ".join(map(str, map(single_valued, value))) + "]"
    if isinstance(value, dict):
        return " ".join(str(v) if k == "name" else f"{k}={v}" for k, v in value.items())
    return value


def conditions_of(results: Iterable[Result]) -> list[Condition]:
    """In the order of their swept keys."""
    groups: dict[str, Condition] = {}
    for result in sorted(results, key=lambda result: result.settings["seed"]):
        settings = {key: value for key, value in settings_of(result).items() if key != "seed"}
        identity = json.dumps(settings, sort_keys=True)
        groups.setdefault(identity, Condition(settings, [])).results.append(result)
    keys = swept_keys(condition.settings for condition in groups.values())
    return sorted(groups.values(), key=lambda c: [sortable(c.settings.get(key)) for key in keys])


def swept_keys(settings: Iterable[Settings]) -> list[str]:
    """Those that vary. An option that only follows its choice, as tau follows scclip, does not."""
    table = list(settings)
    keys: list[str] = []

    def combinations(chosen: Sequence[str], rows: Sequence[Settings]) -> int:
        return len({tuple(map(row.get, chosen)) for row in rows})

    for key in dict.fromkeys([*_LEADING_KEYS, *(key for row in table for key in row)]):
        if combinations([key], table) < 2:
            continue
        holders = [row for row in table if key in row]
        choice = [key.partition(".")[0]] if "." in key else []
        varies = combinations([*choice, key], holders) > max(1, combinations(choice, holders))
        if varies or combinations([*keys, key], table) > combinations(keys, table):
            keys.append(key)
    return keys


def facets(
    conditions: Sequence[Condition], free: Sequence[str]
) -> list[tuple[str, list[Condition]]]:
    """Titled groups that agree in all but the free keys."""
    groups: dict[str, list[Condition]] = defaultdict(list)
    for condition in conditions:
        groups[json.dumps(split(condition.settings, free)[1])].append(condition)
    fixed = [json.loads(key) for key in groups]
    keys = swept_keys(fixed) or ["dataset", "partition", "model"]
    return [(label(each, keys), group) for each, group in zip(fixed, groups.values(), strict=True)]


def split(settings: Settings, keys: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those keys with their options, and the rest."""
    prefixes = tuple(f"{key}." for key in keys)
    under = {key: value for key, value in settings.items() if f"{key}.".startswith(prefixes)}
    return under, {key: value for key, value in settings.items() if key not in under}


def label(settings: Settings, keys: Sequence[str], bare: Sequence[str] = ()) -> str:
    """key=value for each key, or just the value if bare. The adversary's defaults go unsaid."""

    def word(key: str) -> str:
        if key == "setting":
            return settings[key].upper()
        return str(settings[key]) if key in bare else f"{key}={settings[key]}"

    present = [key for key in keys if key in settings]
    telling = [key for key in present if (key, settings[key]) not in _USUAL_THREAT]
    return ", ".join(word(key) for key in telling or present)


def sortable(value: Any) -> tuple[int, Any]:
    """Nothing first, then numbers, then text."""
    if value in (None, "none"):
        return 0, ""
    return (1, value) if isinstance(value, int | float) else (2, str(value))
