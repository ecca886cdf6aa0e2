"""Links as a graph file writes them, whatever its format."""

from collections.abc import Sequence
from typing import NamedTuple

from common.data import delimited
from common.errors import InputError

NO_LINKS = "it has no links. Write one link a line, such as: Bern,Basel"


class Link(NamedTuple):
    """Its source hears its target."""

    source: str
    target: str
    weight: str
    """As written, since the other weights may settle its decimal mark."""
    where: str


class Written(NamedTuple):
    links: list[Link]
    directed: bool
    nodes: Sequence[str] = ()
    """Those that the file lists apart from its links."""
    notes: Sequence[str] = ()


def as_heard(edges: list[Link], directed: bool) -> list[Link]:
    """A directed edge points to the node that hears."""
    return [Link(it.target, it.source, it.weight, it.where) for it in edges] if directed else edges


def weight_values(links: list[Link]) -> dict[str, float]:
    """Each weight as written, with its value. Together they are read as a table's column is."""
    cells = list(dict.fromkeys(link.weight for link in links))

    def where(cell: str) -> str:
        return next(link.where for link in links if link.weight == cell)

    if strays := delimited.misfits(cells):
        stray, fix = strays[0], "Correct it, or if names contain spaces, separate them with commas"
        if delimited.is_number(stray):
            fix = "Write all weights with the same decimal mark"
        raise InputError(f"{where(stray)} has '{stray}' where a weight should be. {fix}.")
    try:
        values = delimited.read_numbers(cells, delimited.marks_that_fit(cells))
    except delimited.AmbiguousNumber as cell:
        raise InputError(
            f"{where(str(cell))} has the weight '{cell}', which can be read in two ways. "
            "Write weights with a decimal point and no thousands mark, as 1500 or 1.5."
        ) from None
    return dict(zip(cells, values, strict=True))
