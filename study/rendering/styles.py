"""One colour and marker for each line's name, the same in all the figures of a store."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import pydantic
from matplotlib.colors import is_color_like
from matplotlib.markers import MarkerStyle

from common.errors import InputError
from common.files import StorageError, write_json

# Okabe and Ito's palette for colour-blind readers. Its yellow is too faint on white.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^DvPX*<>hpd"  # 13 beside 7 colours, so that each pair comes once in a cycle
_FILE = "figures/styles.json"


class Style(NamedTuple):
    colour: str
    marker: str


_ALL = [Style(COLOURS[i % 7], _MARKERS[i % 13]) for i in range(len(COLOURS) * len(_MARKERS))]


@dataclass
class Styles:
    known: dict[str, Style] = field(default_factory=dict)

    @classmethod
    def of(cls, out: str | Path) -> Self:
        file = Path(out).expanduser() / _FILE
        if not file.exists():
            return cls()
        try:
            known = pydantic.TypeAdapter(dict[str, Style]).validate_json(file.read_bytes())
        except pydantic.ValidationError:
            known = None
        if known is None or not all(map(_is_valid, known.values())):
            raise InputError(
                f'{file} must give each name a colour and a marker, as in "median": ["red", "o"]. '
                "Mend it, or delete it to start afresh."
            )
        return cls(known)

    def save(self, out: str | Path) -> None:
        with contextlib.suppress(StorageError):  # a store that is read-only can still be plotted
            write_json(Path(out).expanduser() / _FILE, self.known)

    def for_figure(self, names: Iterable[str]) -> dict[str, Style]:
        """A new name gets a pair that is still free, in a colour that this figure uses least."""
        names = list(dict.fromkeys(names))
        for name in itertools.filterfalse(self.known.__contains__, names):
            taken = Counter(self.known.values())
            beside = [self.known[it] for it in names if it in self.known]
            colours, markers = Counter(it.colour for it in beside), {it.marker for it in beside}
            self.known[name] = min(
                _ALL, key=lambda it: (taken[it], colours[it.colour], it.marker in markers)
            )
        return {name: self.known[name] for name in names}


def _is_valid(style: Style) -> bool:
    return is_color_like(style.colour) and style.marker in MarkerStyle.markers
