"""Tables as LaTeX and CSV. Whatever a cell holds stays text."""

import csv
import io
import re

from common.data.delimited import as_text
from study.findings import Table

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
    """A tabular for the booktabs package."""

    def row(cells: list[str]) -> str:
        indented = (
            re.sub("^  ", r"\\quad ", cell.translate(str.maketrans(_LATEX))) for cell in cells
        )
        return " & ".join(indented) + r" \\"

    columns = "l" * table.left + "r" * (len(table.header) - table.left)
    lines = [
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        row(table.header),
        r"\midrule",
        *map(row, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join([f"% {' '.join(table.caption.split())}", *lines, ""])


def as_csv(table: Table) -> str:
    text = io.StringIO()
    rows = (
        [cell if _NUMBER.fullmatch(cell) else as_text(cell.strip()) for cell in row]
        for row in (table.header, *table.rows)
    )
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
