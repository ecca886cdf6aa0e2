"""The order of classes, sites and nodes."""

from collections.abc import Iterable


def in_natural_order(names: Iterable[str]) -> tuple[str, ...]:
    """Numbers by value, then text, so that the order of a file's lines never matters."""
    return tuple(
        sorted(names, key=lambda n: (0, int(n), n) if n.isdecimal() else (1, n.casefold(), n))
    )
