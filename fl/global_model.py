"""The model that a server sent: it decides which replies are well-formed, and flattens them."""

from collections.abc import Sequence

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, RecordDict
from torch import Tensor

from fl.records import from_array, to_array

Arrays = dict[str, np.ndarray]

_VARIANCE_ROUNDING = 1e-6  # a variance no further below zero than this is zero


class GlobalModel:
    def __init__(self, record: ArrayRecord) -> None:
        self.record = record
        self.arrays: Arrays = {}
        for key, array in record.items():
            try:
                self.arrays[key] = from_array(array)
            except ValueError as error:
                raise ValueError(
                    f"Cannot aggregate the model's array {key!r} ({array.dtype}): {error}. "
                    "Send it as floats, integers or booleans."
                ) from None

        self._columns: dict[str, slice] = {}
        self.width = 0
        self._dtype = np.dtype(np.float32)
        for key, values in self.arrays.items():
            if values.dtype.kind == "f":
                self._columns[key] = slice(self.width, self.width + values.size)
                self.width += values.size
                self._dtype = np.promote_types(self._dtype, values.dtype)

    def read(self, content: RecordDict, usual_name: str) -> Arrays:
        """This model's arrays in a reply, whose others are ignored. ValueError if malformed."""
        records = {
            name: record
            for name, record in content.items()
            if isinstance(record, ArrayRecord) and all(key in record for key in self.arrays)
        }
        if not records:
            raise ValueError("no ArrayRecord has all of the model's arrays")
        return self.read_record(records[usual_name if usual_name in records else min(records)])

    def read_record(self, record: ArrayRecord) -> Arrays:
        arrays = {}
        for key, sent in self.arrays.items():
            try:
                arrays[key] = _read_like(sent, record[key])
            except ValueError as error:
                raise ValueError(f"array {key!r}: {error}") from None
        return arrays

    def flatten(self, models: Sequence[Arrays]) -> Tensor:
        """[n, d] each model's floating-point arrays, in float64 if this model has any."""
        rows = np.empty((len(models), self.width), self._dtype)
        with np.errstate(all="ignore"):  # a value too large for the row becomes infinite
            for row, model in zip(rows, models, strict=True):
                for key, columns in self._columns.items():
                    row[columns] = model[key].ravel()
        return torch.from_numpy(rows)

    def unflatten(self, row: Tensor) -> Arrays:
        """This model with its floating-point arrays taken from the row."""
        values, arrays = row.cpu().numpy(), dict(self.arrays)
        with np.errstate(all="ignore"):
            for key, columns in self._columns.items():
                sent = self.arrays[key]
                arrays[key] = values[columns].reshape(sent.shape).astype(sent.dtype, copy=False)
        return arrays

    def updated(self, row: Tensor, models: Sequence[Arrays]) -> ArrayRecord:
        """The next model: floats from the aggregate row, and integers from the clients' models."""
        arrays = self.unflatten(row)
        for key, last in self.arrays.items():
            if key not in self._columns:
                arrays[key] = _exact_median([model[key] for model in models], last)
            elif key.endswith("running_var"):
                arrays[key] = _valid_variance(arrays[key], last)
        return record_of(arrays)


def record_of(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({key: to_array(values) for key, values in arrays.items()})


def _read_like(sent: np.ndarray, array: Array) -> np.ndarray:
    if tuple(array.shape) != sent.shape:
        raise ValueError(f"its shape is not {sent.shape}")
    values = from_array(array)
    if sent.dtype.kind == "f" or values.dtype == sent.dtype:
        return values
    if sent.dtype.kind == "b":
        low, high = 0, 1
    else:
        low, high = np.iinfo(sent.dtype).min, np.iinfo(sent.dtype).max
    # As Python numbers, which compare exactly across types. NaN fails too.
    if not low <= values.min(initial=0).item() <= values.max(initial=0).item() <= high:
        raise ValueError(f"its values do not fit {sent.dtype}")
    return values.astype(sent.dtype)


def _exact_median(offered: list[np.ndarray], last: np.ndarray) -> np.ndarray:
    """The last value breaks the tie of an even count, so that nothing is averaged."""
    if len(offered) % 2 == 0:
        offered = [*offered, last]
    return np.asarray(np.sort(offered, axis=0)[len(offered) // 2], last.dtype)


def _valid_variance(variance: np.ndarray, last: np.ndarray) -> np.ndarray:
    valid = np.isfinite(variance) & (variance >= -_VARIANCE_ROUNDING)
    return np.where(valid, variance.clip(min=0), last).astype(last.dtype)
