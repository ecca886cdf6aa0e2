"""Graphs as people write them: an edge list or a matrix, in a text file or a workbook."""

import ast
import itertools
from collections import Counter
from pathlib import Path

from common.data import delimited
from common.data.delimited import Row, folded, is_number
from common.errors import InputError, listing, unknown
from common.network.written_links import NO_LINKS, Link, Written, as_heard, weight_values

_HEADERS = (("source", "target"), ("from", "to"))


def rows_in_text(text: str) -> list[Row]:
    text = "\n".join(
        "" if line.lstrip().startswith("#") else line.split(" #")[0] for line in text.splitlines()
    )
    separator = delimited.separators_of(text)[0]
    return list(delimited.rows_of(text, separator, "data"))


def rows_in_workbook(file: Path) -> list[Row]:
    from common.data.sheets import read_workbook  # pandas is slow to import

    sheets = {name: rows for name, rows in read_workbook(file).items() if rows}
    if len(sheets) > 1:
        raise InputError(f"it has the sheets {listing(sheets)}. Save the links in their own file.")
    return [
        (line, [f"{it:.16e}" if isinstance(it, float) else str(it) for it in cells])
        for rows in sheets.values()
        for line, cells in rows
    ]


def links_in(rows: list[Row], directed: bool, weight: str | None) -> Written:
    rows = [(line, delimited.trimmed(cells)) for line, cells in rows]
    if all(len(cells) < 2 for _, cells in rows):
        raise InputError(NO_LINKS)
    for position, (_, cells) in enumerate(rows):
        header = [folded(cell) for cell in cells]
        for ends in _HEADERS:
            if set(ends) <= set(header):
                columns = [header.index(name) for name in ends]
                return _under_header(rows[position:], columns, directed, weight)

    rows, notes = _without_title(rows)
    if matrix := _matrix(rows):
        return Written(_matrix_links(*matrix), directed, matrix[0], notes)
    if _has_other_header(rows):
        return _under_header(rows, [0, 1], directed, weight)
    edges = [_edge(line, cells[:2] if weight == "none" else cells) for line, cells in rows]
    return Written(as_heard(edges, directed), directed, (), notes)


def _has_other_header(rows: list[Row]) -> bool:
    """Such as node1,node2,trust: words above a column of numbers, and no node's names."""
    (_, first), *rest = rows
    nodes = {folded(cell) for _, cells in rest for cell in cells[:2]}
    weighted = all(len(cells) > 2 and is_number(cells[2]) for _, cells in rest)
    names = len(first) > 2 and not any(map(is_number, first)) and "{" not in first[2]
    return names and weighted and bool(nodes) and nodes.isdisjoint(map(folded, first))


def _under_header(rows: list[Row], ends: list[int], directed: bool, weight: str | None) -> Written:
    header, body = [folded(cell) for cell in rows[0][1]], []
    for line, cells in rows[1:]:
        if len(cells) > len(header):
            raise InputError(
                f"line {line} has {len(cells)} cells under a header of {len(header)}. "
                "Quote names and numbers that contain the separator."
            )
        if [folded(cell) for cell in cells] != header:
            body.append((line, cells + [""] * (len(header) - len(cells))))
    others = {
        name: [cells[column] for _, cells in body]
        for column, name in enumerate(header)
        if column not in ends and name not in ("", "id", "key")
    }
    name = _weight_column(others, weight)
    columns = [*ends, header.index(name)] if name else ends
    edges = [_edge(line, [cells[column] for column in columns]) for line, cells in body]
    notes = []
    if others and not weight and name != "weight":
        found = f"The column '{name}'" if name else f"None of the columns {listing(others)}"
        notes.append(f"{found} was read as the links' weight.")
    return Written(as_heard(edges, directed), directed, (), notes)


def _weight_column(others: dict[str, list[str]], asked: str | None) -> str | None:
    """The one asked for, else the one named weight, else the only one that is mostly numbers."""
    if asked == "none":
        return None
    if folded(asked or "weight") in others:
        return folded(asked or "weight")
    if asked:
        raise unknown("column in topology.weight:", asked, others)
    numeric = [
        name for name, cells in others.items() if 2 * sum(map(is_number, cells)) >= len(cells)
    ]
    if len(numeric) > 1:
        raise InputError(
            f"the columns {listing(numeric)} hold numbers. Say which is the weight with "
            "topology.weight=NAME, or set topology.weight=none."
        )
    return next(iter(numeric), None)


def _matrix_links(names: list[str], rows: list[Row]) -> list[Link]:
    links = [
        Link(source, target, cell, f"line {line}")
        for source, (line, cells) in zip(names, rows, strict=True)
        for target, cell in zip(names, cells, strict=False)
        if cell not in ("", "0")
    ]
    values, rank = weight_values(links), {name: index for index, name in enumerate(names)}
    links = [link for link in links if values[link.weight]]
    sides = {rank[source] < rank[target] for source, target, *_ in links if source != target}
    if len(sides) == 2:  # else one triangle is empty, and stands for the other's mirror image
        given = {link[:2] for link in links}
        links += [Link(b, a, "0", where) for a, b, _, where in links if (b, a) not in given]
    return links


def _without_title(rows: list[Row]) -> tuple[list[Row], list[str]]:
    """Leading lines of words that fit neither the rows' width nor their names."""
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    names = {folded(cell) for _, cells in rows if len(cells) == width for cell in cells}

    def is_title(row: Row) -> bool:
        words = [folded(cell) for cell in row[1] if not is_number(cell)]
        heads_matrix = len(row[1]) in (width - 1, width) and len(row[1]) > 1
        return bool(words) and not heads_matrix and names.isdisjoint(words)

    title = list(itertools.takewhile(is_title, rows))
    notes = [
        f"Line {line} of the graph file was read as a title: {' '.join(cells)}"
        for line, cells in title
    ]
    return rows[len(title) :], notes


def _edge(line: int, cells: list[str]) -> Link:
    where = f"line {line}"
    if len(cells) < 2 or not all(cells[:2]):
        raise InputError(f"{where} names only one node ({''.join(cells[:2])}). A link needs two.")
    source, target, *rest = cells
    weight = ", ".join(rest) if rest else "1"  # joined by a space, 1 and 500 would be a number
    if weight.startswith("{"):  # as networkx writes them
        attributes = " ".join(rest)
        try:
            weight = str(ast.literal_eval(attributes).get("weight", 1))
        except ValueError, SyntaxError, AttributeError:
            raise InputError(f"{where} ends in {attributes}, which cannot be read.") from None
    return Link(source, target, weight, where)


def _matrix(rows: list[Row]) -> tuple[list[str], list[Row]] | None:
    """The names and the rows of numbers, if the rows form a square table."""
    head, body = rows[0][1], rows[1:]

    def numeric(table: list[Row]) -> bool:
        return all(map(is_number, {cell for _, cells in table for cell in cells if cell}))

    names = head[-len(body) :]
    labelled = {folded(cells[0]): (line, cells[1:]) for line, cells in body}
    has_header = len(body) > 1 and (not head[0] or not numeric(rows[:1]))
    if has_header and len(head) - len(body) <= 1 and set(map(folded, names)) == set(labelled):
        ordered = [labelled[folded(name)] for name in names]
        if numeric(ordered) and max(len(cells) for _, cells in ordered) == len(names):
            return names, ordered
    widths = {len(cells) for _, cells in rows}
    if widths == {len(body)} and numeric(body) and (len(body) > 3 or not numeric(rows[:1])):
        return head, body
    if widths != {len(rows)} or not numeric(rows):
        if min(widths) > 3 and numeric(body):
            raise InputError(
                f"it looks like a matrix, but has {len(rows)} rows of {min(widths)} to "
                f"{max(widths)} cells. A matrix must be square."
            )
        return None
    ends = {cell for _, cells in rows for cell in cells[:2]}
    if len(rows) <= 3 and all(map(str.isdecimal, ends)) and not ends <= {"0", "1"}:
        table = [cells for _, cells in rows]
        if len(rows) == 3 and table == [list(column) for column in zip(*table, strict=True)]:
            raise InputError(
                "it could be a matrix or three weighted links. Add a first line with the "
                "nodes' names, or with source,target,weight."
            )
        return None
    return [str(node) for node in range(len(rows))], rows
