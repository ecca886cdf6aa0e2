"""From examples as read to the splits that a run uses: held out, then scaled."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.config import Finite, Fraction, Positive
from common.data.names import in_natural_order
from common.errors import InputError, listing
from common.streams import stratified, stream

MAX_CLASSES = 1000
_VALUES_AT_ONCE = 2**21


@dataclasses.dataclass(frozen=True)
class Split:
    inputs: Tensor
    labels: Tensor
    sites: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray | Tensor) -> "Split":
        return Split(self.inputs[indices], self.labels[indices], self.sites[indices])

    def to(self, device: torch.device) -> "Split":
        return Split(self.inputs.to(device), self.labels.to(device), self.sites.to(device))


@dataclasses.dataclass(frozen=True)
class Scaling:
    """From inputs as read to those that a model gets."""

    shift: np.ndarray
    factor: np.ndarray
    of_pixels: bool

    def __call__(self, inputs: np.ndarray) -> Tensor:
        scaled = (inputs.astype(self.shift.dtype) - self.shift) * self.factor
        return torch.from_numpy(scaled).nan_to_num_(0)


@dataclasses.dataclass(frozen=True)
class Dataset:
    train: Split
    validation: Split
    test: Split
    classes: tuple[str, ...]
    sites: tuple[str, ...]
    """Empty unless the data says where each example comes from."""
    checksum: str
    notes: tuple[str, ...] = ()
    standardised: "Dataset | None" = None
    """If the inputs are integers: the same as scaled floats, for a model that takes none."""
    source: "Source | None" = None
    scaling: Scaling | None = None
    """None if the inputs are integers."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.train.inputs.shape[1:])

    @property
    def skewed(self) -> bool:
        counts = self.train.labels.bincount(minlength=len(self.classes))
        return bool(counts.max() > 1.5 * counts.min())

    def to(self, device: torch.device) -> "Dataset":
        splits: dict[str, Any] = {
            name: getattr(self, name).to(device) for name in ("train", "validation", "test")
        }
        return dataclasses.replace(self, **splits)


@dataclasses.dataclass(frozen=True)
class Outline:
    """What planning a run needs to know of a dataset."""

    shape: tuple[int, ...]
    classes: int
    checksum: str
    sites: tuple[str, ...] = ()
    training_sites: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Dataset) -> "Outline":
        trained = tuple(data.sites[site] for site in data.train.sites.unique() if data.sites)
        return cls(data.shape, len(data.classes), data.checksum, data.sites, trained, data.notes)


@dataclasses.dataclass(frozen=True)
class Examples:
    """As read: bytes for pixels, and NaN for a missing value."""

    inputs: np.ndarray
    labels: np.ndarray
    is_test: np.ndarray | None = None
    sites: np.ndarray | None = None
    notes: Sequence[str] = ()


@dataclass(kw_only=True, frozen=True)
class Source:
    validation: Fraction = 0.0
    """The share of the training data to hold out before partitioning."""
    mean: Finite | tuple[Finite, ...] | None = None
    std: Positive | tuple[Positive, ...] | None = None

    def read(self) -> Examples:
        raise NotImplementedError

    def files(self) -> list[Path]:
        """What `read` depends on and the user may edit."""
        return []

    def outline(self) -> Outline | None:
        """If that can be had without loading the examples."""
        return None

    def load(self) -> Dataset:
        examples = self.read()
        classes, labels = _coded(examples.labels)
        site_names, sites = ((), 0 * labels) if examples.sites is None else _coded(examples.sites)
        if not 2 <= len(classes) <= min(MAX_CLASSES, len(labels) / 2):
            raise InputError(
                f"The labels of {len(labels):,} examples take {len(classes):,} different values. "
                f"Classification needs 2 to {MAX_CLASSES:,} classes with several examples each: "
                "check that the label is the right column, or bin it."
            )
        lonely = [classes[label] for label in np.flatnonzero(np.bincount(labels) == 1)]
        notes = [f"Classes with one example, which may be typos: {listing(lonely)}."] * bool(lonely)
        strata = sites * len(classes) + labels
        is_test = examples.is_test
        if is_test is None:
            is_test = held_out(
                strata, np.ones(len(labels), bool), getattr(self, "test_fraction", 0.2), "test"
            )
        is_validation = held_out(strata, ~is_test, self.validation, "validation")
        masks = ~is_test & ~is_validation, is_validation, is_test
        if not masks[0].any() or not is_test.any():
            raise InputError("The data leaves no training or no test examples. Add more.")

        digest = hashlib.sha256(
            repr((examples.inputs.shape, examples.inputs.dtype.str, classes, site_names)).encode()
        )
        for array in (examples.inputs, labels, sites, is_test):
            digest.update(np.ascontiguousarray(array).data)

        def dataset(parts: Iterable[Tensor], **more: Any) -> Dataset:
            train, validation, test = (
                Split(inputs, torch.from_numpy(labels[mask]), torch.from_numpy(sites[mask]))
                for inputs, mask in zip(parts, masks, strict=True)
            )
            checksum, all_notes = digest.hexdigest()[:16], (*examples.notes, *notes)
            return Dataset(
                train,
                validation,
                test,
                classes,
                site_names,
                checksum,
                all_notes,
                source=self,
                **more,
            )

        inputs = examples.inputs
        scaling = self._scaling(inputs, masks[0])
        scaled = dataset((_scaled(inputs, mask, scaling) for mask in masks), scaling=scaling)
        if (
            inputs.dtype.kind not in "iu"
            or are_pixels(inputs)
            or (self.mean, self.std) != (None, None)
        ):
            return scaled
        integers = inputs if inputs.itemsize == 1 else inputs.astype(np.int64, copy=False)
        return dataset((torch.from_numpy(integers[mask]) for mask in masks), standardised=scaled)

    def _scaling(self, inputs: np.ndarray, is_training: np.ndarray) -> Scaling:
        """Standardise each feature, or each channel, by the training data."""
        unit = 255 if are_pixels(inputs) else 1
        mean, std = _moments(inputs, is_training)
        mean = mean if self.mean is None else unit * self._per_channel("mean", len(mean))
        std = std if self.std is None else unit * self._per_channel("std", len(std))
        # What never varies in training is unknown to the model, and must not move it at test time.
        scale = np.divide(1, std, out=np.zeros_like(std), where=std > 0)
        exact: Any = np.float32 if inputs.itemsize == 1 else np.float64
        shift, factor = (
            v.astype(exact).reshape(-1, *[1] * (inputs.ndim - 2)) for v in (mean, scale)
        )
        return Scaling(shift, factor, are_pixels(inputs))

    def _per_channel(self, key: str, channels: int) -> np.ndarray:
        values = np.atleast_1d(getattr(self, key))
        if len(values) not in (1, channels):
            raise InputError(
                f"dataset.{key} has {len(values)} values, but the data has {channels} channels."
            )
        return values * np.ones(channels)


def _scaled(inputs: np.ndarray, mask: np.ndarray, scaling: Scaling) -> Tensor:
    scaled = torch.empty(mask.sum(), *inputs.shape[1:], dtype=torch.float32)
    blocks = _in_blocks(inputs, mask)
    for target, block in zip(scaled.split(_block_rows(inputs)), blocks, strict=False):
        target.copy_(scaling(block))
    return scaled


def _coded(values: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """The distinct values as names in natural order, and each value's position among them."""
    distinct, codes = np.unique(values, return_inverse=True)
    spelt = [str(value) for value in distinct.tolist()]
    names = in_natural_order(spelt)
    position = {name: index for index, name in enumerate(names)}
    return names, np.array([position[name] for name in spelt], dtype=np.int64)[codes]


def held_out(strata: np.ndarray, among: np.ndarray, fraction: float, purpose: str) -> np.ndarray:
    """A stratified share, the same for every seed so that runs are scored on the same data."""
    candidates = np.flatnonzero(among)
    chosen = stratified(strata[candidates], round(fraction * len(candidates)), stream(0, purpose))
    mask = np.zeros(len(strata), bool)
    mask[candidates[chosen]] = True
    return mask


def are_pixels(inputs: np.ndarray) -> bool:
    return inputs.dtype == np.uint8 and inputs.ndim == 4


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
