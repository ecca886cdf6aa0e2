"""From examples as read to the splits that a run uses: held out, then scaled."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.config import Finite, Fraction, Positive, Values
from common.data.dataset import Dataset, Outline, Split
from common.data.labels import as_classes, as_numbers, coded, notes_on, strata_of
from common.data.scaling import Scaling, are_pixels
from common.errors import InputError
from common.streams import stratified, stream


@dataclasses.dataclass(frozen=True)
class Examples:
    """As read: bytes for pixels, and NaN for a missing value."""

    inputs: np.ndarray
    labels: np.ndarray
    is_test: np.ndarray | None = None
    sites: np.ndarray | None = None
    """Names. That of a test example from no site is empty."""
    notes: Sequence[str] = ()
    coding: dict[str, Any] | None = None


@dataclass(kw_only=True, frozen=True)
class Source:
    validation: Fraction = 0.0
    """The share of the training data to hold out before partitioning."""
    mean: Finite | tuple[Finite, ...] | None = None
    std: Positive | tuple[Positive, ...] | None = None
    positive: Values = ()
    """The labels that form the positive class of two."""
    regression: bool = False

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
        inputs, (classes, labels) = examples.inputs, self._classes_and_labels(examples.labels)
        site_names, sites = _sites_of(examples)
        masks = self._masks(strata_within(sites, strata_of(labels)), examples.is_test)
        digest = hashlib.sha256(
            repr((inputs.shape, inputs.dtype.str, classes, site_names)).encode()
        )
        for array in (inputs, labels, sites, masks[2]):
            digest.update(np.ascontiguousarray(array).data)

        notes, moments = tuple(examples.notes), (0.0, 1.0)
        if classes:
            notes += tuple(notes_on(classes, labels, masks[0]))
        else:
            moments = float(labels[masks[0]].mean()), float(labels[masks[0]].std())
            if not np.ptp(labels[masks[0]]):
                raise InputError(f"Every training label is {moments[0]:g}: nothing can be learnt.")
            labels = ((labels - moments[0]) / moments[1]).astype(np.float32)

        def dataset(inputs_in: Callable[[np.ndarray], Tensor], **more: Any) -> Dataset:
            train, validation, test = (
                Split(
                    inputs_in(mask), torch.from_numpy(labels[mask]), torch.from_numpy(sites[mask])
                )
                for mask in masks
            )
            facts = digest.hexdigest()[:16], notes, self, moments, examples.coding
            return Dataset(train, validation, test, classes, site_names, *facts, **more)

        scaling = Scaling.of(inputs, masks[0], self.mean, self.std)
        scaled = dataset(lambda mask: scaling(inputs, mask), scaling=scaling)
        rescaled = (self.mean, self.std) != (None, None)
        if inputs.dtype.kind not in "iu" or are_pixels(inputs) or rescaled:
            return scaled
        integers = inputs if inputs.itemsize == 1 else inputs.astype(np.int64, copy=False)
        return dataset(lambda mask: torch.from_numpy(integers[mask]), standardised=scaled)

    def _classes_and_labels(self, labels: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
        if self.regression and self.positive:
            raise InputError(
                "dataset.positive makes two classes, which a regression has no use for."
            )
        return ((), as_numbers(labels)) if self.regression else as_classes(labels, self.positive)

    def _masks(self, strata: np.ndarray, is_test: np.ndarray | None) -> list[np.ndarray]:
        """Of the training, validation and test examples."""
        if is_test is None:
            everything = np.ones(len(strata), bool)
            is_test = held_out(strata, everything, getattr(self, "test_fraction", 0.2), "test")
        is_validation = held_out(strata, ~is_test, self.validation, "validation")
        if (is_test | is_validation).all() or not is_test.any():
            raise InputError("The data leaves no training or no test examples. Add more.")
        return [~is_test & ~is_validation, is_validation, is_test]


def strata_within(sites: np.ndarray, strata: np.ndarray) -> np.ndarray:
    return sites * (strata.max() + 1) + strata


def held_out(strata: np.ndarray, among: np.ndarray, fraction: float, purpose: str) -> np.ndarray:
    """A stratified share, the same for every seed so that runs are scored on the same data."""
    candidates = np.flatnonzero(among)
    chosen = stratified(strata[candidates], round(fraction * len(candidates)), stream(0, purpose))
    mask = np.zeros(len(strata), bool)
    mask[candidates[chosen]] = True
    return mask


def _sites_of(examples: Examples) -> tuple[tuple[str, ...], np.ndarray]:
    sites = np.zeros(len(examples.labels), np.int64)
    if examples.sites is None:
        return (), sites
    is_named = examples.sites != ""
    names, sites[is_named] = coded(examples.sites[is_named])
    return names, np.where(is_named, sites, -1)
