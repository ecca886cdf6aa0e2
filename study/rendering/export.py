"""Tables as LaTeX and CSV. Whatever a cell holds stays text."""

import re
from typing import Any

import pandas as pd

from common.data.delimited import as_text, csv_text
from study.rendering.findings import Number, Table

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\ or a rule, a bracket would open an argument
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
}
_NUMBER = re.compile(r"[+-]?[\d.]+(e[+-]?\d+)?%?")


def latex(table: Table) -> str:
    """A tabular for the booktabs package, under a comment that can serve as its caption."""

    def row(cells: list[Any]) -> str:
        return " & ".join(map(_typeset, cells)) + r" \\"

    columns = "l" * table.left + "r" * (len(table.header) - table.left)
    head = [r"\toprule", *_group_headings(table.spans), row(table.header), r"\midrule"]
    lines = [rf"\begin{{tabular}}{{{columns}}}", *head, *map(row, table.rows), r"\bottomrule"]
    return "\n".join([f"% {' '.join(table.caption.split())}", *lines, r"\end{tabular}", ""])


def as_csv(table: Table) -> str:
    """Its unrounded numbers, or else its text."""
    if table.numbers is not None:
        return frame_as_csv(table.numbers)

    def guard(cell: str) -> object:
        """A signed number is no formula."""
        return cell if _NUMBER.fullmatch(cell) else as_text(cell.strip())

    return csv_text([table.header, *table.rows], guard)


def frame_as_csv(frame: pd.DataFrame) -> str:
    cells = frame.astype(object).where(frame.notna(), "")
    return csv_text([frame.columns, *cells.itertuples(index=False)])


def _typeset(cell: str | Number) -> str:
    if isinstance(cell, str):
        escaped = cell.translate(str.maketrans(_LATEX))
        return "--" if cell == "-" else re.sub("^  ", r"\\quad ", escaped)
    mean = rf"\mathbf{{{cell.digits}}}" if cell.bold else cell.digits
    forms = ("", r"{{\scriptstyle\,\pm{}}}", r"^{{\,+{}}}_{{\,-{}}}")
    dagger = r"{}^\dagger" if cell.diverged else ""
    return f"${mean}{forms[len(cell.margins)].format(*cell.margins)}{dagger}$"


def _group_headings(spans: list[tuple[str, int]]) -> list[str]:
    cells, rules, first = [], [], 1
    for name, count in spans:
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{{_typeset(name)}}}")
        rules += [rf"\cmidrule(lr){{{first}-{first + count - 1}}}"] if name else []
        first += count
    return [" & ".join(cells) + r" \\", " ".join(rules)] if spans else []
