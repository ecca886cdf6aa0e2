"""Tables as LaTeX and CSV. Whatever a cell holds stays text."""

import re

from common.data.delimited import as_text, csv_text
from study.rendering.findings import Table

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
        escaped = (cell.translate(str.maketrans(_LATEX)) for cell in cells)
        return " & ".join(re.sub("^  ", r"\\quad ", cell) for cell in escaped) + r" \\"

    columns = "l" * table.left + "r" * (len(table.header) - table.left)
    body = [r"\toprule", row(table.header), r"\midrule", *map(row, table.rows), r"\bottomrule"]
    lines = [rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}"]
    return "\n".join([f"% {' '.join(table.caption.split())}", *lines, ""])


def as_csv(table: Table) -> str:
    def guard(cell: str) -> object:
        """A signed number is no formula."""
        return cell if _NUMBER.fullmatch(cell) else as_text(cell.strip())

    return csv_text([table.header, *table.rows], guard)
