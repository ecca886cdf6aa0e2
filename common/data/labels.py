"""From labels as read to classes, or to the numbers that a regression predicts."""

import itertools
from collections.abc import Sequence

import numpy as np

from common.data.delimited import folded
from common.data.names import in_natural_order
from common.errors import InputError, listing, unknown

MAX_CLASSES = 1000
_MOST_UNUSUAL_CODES = 20  # more numbers than this are classes only if they are numbered as such
_REGRESSION_STRATA = 10


def as_classes(labels: np.ndarray, positive: Sequence[str]) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes' names, and each label's position among them."""
    if positive:
        return ("negative", "positive"), _is_positive(labels, positive).astype(np.int64)
    if labels.dtype.kind in "iuf":
        _refuse_a_quantity(labels)
    classes, codes = coded(labels)
    if not 2 <= len(classes) <= min(MAX_CLASSES, len(labels) / 2):
        raise InputError(
            f"The labels of {len(labels):,} examples take {len(classes):,} different values. "
            f"Classification needs 2 to {MAX_CLASSES:,} classes with several examples each: "
            "check that the label is the right column, or bin it."
        )
    return classes, codes


def as_numbers(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind not in "biuf":
        found = listing(coded(labels)[0])
        raise InputError(f"objective=regression needs numbers as labels, but they are {found}.")
    return labels.astype(float)


def coded(values: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """The distinct values as names in natural order, and each value's position among them."""
    distinct, codes = np.unique(values, return_inverse=True)
    spelt = [f"{it + 0:.15g}" if isinstance(it, float) else str(it) for it in distinct.tolist()]
    names = tuple(spelt) if values.dtype.kind in "iuf" else in_natural_order(spelt)
    position = {name: index for index, name in enumerate(names)}
    return names, np.array([position[name] for name in spelt], dtype=np.int64)[codes]


def strata_of(labels: np.ndarray) -> np.ndarray:
    """Classes as they are. Numbers fall into deciles."""
    if labels.dtype.kind != "f":
        return labels
    return labels.argsort(kind="stable").argsort() * _REGRESSION_STRATA // max(1, len(labels))


def notes_on(classes: Sequence[str], codes: np.ndarray, is_training: np.ndarray) -> list[str]:
    faults = {
        "Classes with one example, which may be typos": np.bincount(codes) == 1,
        "Classes without training examples, which no model can learn": (
            np.bincount(codes[is_training], minlength=len(classes)) == 0
        ),
    }
    return [
        f"{fault}: {listing(itertools.compress(classes, found))}."
        for fault, found in faults.items()
        if found.any()
    ]


def _is_positive(labels: np.ndarray, positive: Sequence[str]) -> np.ndarray:
    names, codes = coded(labels)
    keys, chosen = [folded(name).removesuffix(".0") for name in names], []
    for name in positive:
        if (key := folded(name).removesuffix(".0")) not in keys:
            raise unknown("label in dataset.positive:", name, names)
        chosen.append(key)
    if set(chosen) == set(keys):
        raise InputError("dataset.positive names every label, and so leaves no negative class.")
    return np.isin(keys, chosen)[codes]


def _refuse_a_quantity(labels: np.ndarray) -> None:
    values, counts = np.unique(labels, return_counts=True)
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    many = len(values) > _MOST_UNUSUAL_CODES and not (numbered and counts.min() > 2)
    if many or (values % 1).any():
        raise InputError(
            f"The label is not a class but a quantity: it takes {len(values):,} different values, "
            f"from {values[0]:g} to {values[-1]:g}. Set objective=regression. If they are classes, "
            "list a table's label in dataset.text=[...], or save an array's as text."
        )
