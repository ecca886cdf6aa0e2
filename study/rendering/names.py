"""What tables and plots call a setting and its values."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd

from study.analysis.filters import is_called, short_name
from study.analysis.grid import WORST
from study.analysis.run_frame import ABSENT, NOT_SETTINGS, PLACE
from study.analysis.selection import Selection

log = logging.getLogger("fldl")

_SPEAK_FOR_THEMSELVES = (
    *("aggregator", "attack", "dataset", "model", "partition"),
    *("setting", "strategy", "topology", "algorithm", "metric", PLACE),
)
_KEYS = {
    "adversary.count": "Byzantine nodes",
    "adversary.fraction": "Byzantine fraction",
    "bytes": "traffic (MB)",
    "seconds": "seconds of training",
    PLACE: "",
}


@dataclass(frozen=True)
class Names:
    given: Mapping[str, str] = field(default_factory=dict)
    """The user's, for a value or a key."""
    ambiguous: frozenset[str] = frozenset()
    """The names that several plug-ins share. Those keep their files."""

    @classmethod
    def of(cls, given: Mapping[str, str], selection: Selection) -> Self:
        columns = selection.store.drop(columns=list(NOT_SETTINGS))
        values = {it for key in columns for it in columns[key].unique() if isinstance(it, str)}
        for name in given.keys() - {*columns, *_KEYS, WORST}:
            if not any(is_called(it, name) for it in values):  # one list may serve several stores
                log.warning("Not used: names.%s, as no stored run has such a value.", name)
        counts = Counter(map(short_name, values))
        return cls(given, frozenset(name for name, count in counts.items() if count > 1))

    def applied_to(self, numbers: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
        """With the user's names in those columns, and all other values as they are stored."""
        renamed = {key: numbers[key].map(lambda it: self._own(it) or it) for key in keys}
        return numbers.assign(**renamed) if self.given else numbers

    def key(self, key: str) -> str:
        """A rule's option goes by its own name."""
        return self.given.get(key, _KEYS.get(key, key.removeprefix("aggregator.")))

    def value(self, key: str, value: Any) -> str:
        if value == ABSENT:
            return "FL" if key == "topology" else "-"
        if not isinstance(value, str):
            if key == "adversary.fraction":
                return f"{value:.1%}"
            return str(value).lower() if isinstance(value, bool) else f"{value:.12g}"
        if own := self._own(value):
            return own
        if key == "setting":
            return value.upper()
        if (key, value) == ("attack", "none"):
            return "no attack"
        if value.startswith("["):
            return value[1:-1] or "none"
        return value if short_name(value) in self.ambiguous else short_name(value)

    def label(self, keys: Sequence[str], values: Iterable[Any]) -> str:
        """One phrase for the values of several keys."""
        words = []
        for key, value in zip(keys, values, strict=True):
            if key in _SPEAK_FOR_THEMSELVES or value == WORST:
                words += [self.value(key, value)] if value != ABSENT or key == "topology" else []
            elif value != ABSENT:
                is_an_option = key.partition(".")[0] in keys and key not in self.given
                name = key.partition(".")[2] or key if is_an_option else self.key(key)
                words.append(f"{name}={self.value(key, value)}")
        return ", ".join(words) or ("-" if keys else "")

    def _own(self, value: Any) -> str | None:
        return next((it for name, it in self.given.items() if is_called(value, name)), None)
