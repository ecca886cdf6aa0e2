"""The features that a table's columns give, the same in training and for a saved model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from common.data import dates
from common.data.cells import Values
from common.data.delimited import folded
from common.data.table_format import TableFormat
from common.errors import InputError, listing

MAX_CATEGORIES = 200


class Column(NamedTuple):
    name: str
    kind: str
    categories: Sequence[str] = ()

    @classmethod
    def of(cls, name: str, column: Values, form: TableFormat) -> Column:
        if column.kind != "text" or name == form.document:
            return cls(name, column.kind)
        categories = sorted(set(_categories_in(name, column.values, form)[1]) - {""})
        if len(categories) > min(MAX_CATEGORIES, max(len(column.values) / 2, 10)):
            raise InputError(
                f"Column '{name}' has {len(categories):,} different texts in "
                f"{len(column.values):,} rows, like an identifier. Leave it out with "
                f"\"dataset.drop=['{name}']\". For running text, see dataset.document."
            )
        return cls(name, "text", categories)

    def features(self, form: TableFormat) -> list[str]:
        if self.name == form.document:
            return [f"{self.name}: token {place}" for place in range(form.max_tokens)]
        parts = {"date": dates.FEATURES, "text": self.categories}
        return (
            [f"{self.name}: {it}" for it in parts[self.kind]] if self.kind in parts else [self.name]
        )


def coding_of(columns: Sequence[Column], form: TableFormat) -> dict[str, Any]:
    """As plain data, with the features' names in their order."""
    return {
        "format": dataclasses.asdict(form),
        "columns": [column._asdict() for column in columns],
        "features": [name for column in columns for name in column.features(form)],
    }


def encode(
    columns: Sequence[Column], table: Mapping[str, Values], form: TableFormat, notes: list[str]
) -> np.ndarray:
    """[rows, features], with NaN for a missing number. A missing text is in no category."""
    if form.document:
        return _tokens_of(table[form.document].values.tolist(), form)
    widths = [len(column.features(form)) for column in columns]
    features = np.zeros((len(table[columns[0].name].values), sum(widths)))
    for column, block in zip(columns, np.hsplit(features, np.cumsum(widths)[:-1]), strict=True):
        values = table[column.name].values
        if column.kind == "text":
            positions = _positions_in(column, values, form, notes)
            block[np.flatnonzero(positions >= 0), positions[positions >= 0]] = 1
        else:
            block[:] = dates.features_of(values) if column.kind == "date" else values[:, None]
    return features


def _positions_in(
    column: Column, texts: np.ndarray, form: TableFormat, notes: list[str]
) -> np.ndarray:
    codes, found = _categories_in(column.name, texts, form)
    known = {category: position for position, category in enumerate(column.categories)}
    if new := sorted(set(found) - known.keys() - {""}):
        notes.append(f"'{column.name}' has a category that training lacked: {listing(new)}.")
    return np.array([known.get(category, -1) for category in found], int)[codes]


def _categories_in(name: str, texts: np.ndarray, form: TableFormat) -> tuple[np.ndarray, list[str]]:
    """Each text's position among the distinct ones, and the category of each of those."""
    codes, distinct = pd.factorize(texts)
    return codes, list(distinct if name in form.text else map(folded, distinct))


def _tokens_of(texts: list[str], form: TableFormat) -> np.ndarray:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InputError(
            "dataset.document needs an extra. In the checkout: pip install '.[finetune]'"
        ) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(str(form.tokenizer))
        tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=form.max_tokens)
    except (OSError, ValueError) as error:
        raise InputError(f"dataset.tokenizer={form.tokenizer} cannot be used: {error}") from None
    return np.array(tokens["input_ids"], np.int64)
