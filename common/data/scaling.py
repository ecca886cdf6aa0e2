"""Standardising inputs by the training data, without a temporary as large as the data."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from common.errors import InputError

_VALUES_AT_ONCE = 2**21


@dataclasses.dataclass(frozen=True)
class Scaling:
    """From inputs as read to those that a model gets: (x - shift) factor, and 0 if missing."""

    shift: np.ndarray
    factor: np.ndarray
    of_pixels: bool

    @classmethod
    def of(cls, inputs: np.ndarray, is_training: np.ndarray, mean: Any, std: Any) -> Self:
        """Of each feature, or each channel. `mean` and `std` replace the data's, unless None."""
        unit, (means, stds) = 255 if are_pixels(inputs) else 1, _moments(inputs, is_training)
        means = means if mean is None else unit * _per_channel("mean", mean, len(means))
        stds = stds if std is None else unit * _per_channel("std", std, len(stds))
        # What never varies in training is unknown to the model, and must not move it at test time.
        factors = np.divide(1, stds, out=np.zeros_like(stds), where=stds > 0)
        exact: Any = np.float32 if inputs.itemsize == 1 else np.float64
        shape = (-1, *[1] * (inputs.ndim - 2))
        shift, factor = (each.astype(exact).reshape(shape) for each in (means, factors))
        return cls(shift, factor, are_pixels(inputs))

    def __call__(self, inputs: np.ndarray, chosen: np.ndarray | None = None) -> Tensor:
        """In float32: all examples, or those that a mask chooses."""
        chosen = np.ones(len(inputs), bool) if chosen is None else chosen
        scaled = torch.empty(chosen.sum(), *inputs.shape[1:], dtype=torch.float32)
        blocks = _in_blocks(inputs, chosen)
        for target, block in zip(scaled.split(_block_rows(inputs)), blocks, strict=False):
            exact = (block.astype(self.shift.dtype) - self.shift) * self.factor
            target.copy_(torch.from_numpy(exact).nan_to_num_(0))
        return scaled


def are_pixels(inputs: np.ndarray) -> bool:
    return inputs.dtype == np.uint8 and inputs.ndim == 4


def _per_channel(key: str, given: Any, channels: int) -> np.ndarray:
    if len(values := np.atleast_1d(given)) not in (1, channels):
        raise InputError(
            f"dataset.{key} has {len(values)} values, but the data has {channels} channels."
        )
    return values * np.ones(channels)


def _block_rows(inputs: np.ndarray) -> int:
    return max(1, _VALUES_AT_ONCE // max(1, inputs[0].size))


def _in_blocks(inputs: np.ndarray, mask: np.ndarray) -> Iterator[np.ndarray]:
    """The chosen examples, a few at a time, so that no temporary is as large as the data."""
    chosen, rows = np.flatnonzero(mask), _block_rows(inputs)
    return (inputs[chosen[first : first + rows]] for first in range(0, len(chosen), rows))


def _moments(inputs: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation along the second axis, without the missing values."""
    if are_pixels(inputs):  # counting is exact, and needs no floating-point copy
        channels = torch.from_numpy(inputs[mask]).unbind(1)
        counts = np.array([each.flatten().bincount(minlength=256).numpy() for each in channels])
        mean = counts @ np.arange(256) / counts.sum(1)
        squares = counts * (np.arange(256) - mean[:, None]) ** 2
        return mean, np.sqrt(squares.sum(1) / counts.sum(1))

    def total(measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Of [values, channels] blocks."""
        blocks = (np.moveaxis(block, 1, -1) for block in _in_blocks(inputs, mask))
        tables = (block.reshape(-1, inputs.shape[1]).astype(float) for block in blocks)
        return np.sum([np.nansum(measure(table), axis=0) for table in tables], axis=0)

    count = total(np.isfinite).clip(min=1)
    mean = total(lambda values: values) / count
    std = np.sqrt(total(lambda values: (values - mean) ** 2) / count)
    std[std < 1e-12 * np.abs(mean)] = 0  # a constant, but for the mean's rounding
    if inputs.ndim == 2:  # a rare yes/no feature would otherwise become a huge one
        std[(total(lambda values: np.abs(values * (values - 1)) > 0) == 0) & (std > 0)] = 1
    return mean, std
