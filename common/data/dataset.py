"""A dataset as a run uses it: split, coded and scaled."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.data.labels import strata_of
from common.data.scaling import Scaling


@dataclasses.dataclass(frozen=True)
class Split:
    inputs: Tensor
    labels: Tensor
    """Positions among the classes, or for a regression standardised numbers."""
    sites: Tensor
    """Positions among the sites, and -1 for a test example from none."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray | Tensor) -> Split:
        return Split(self.inputs[indices], self.labels[indices], self.sites[indices])

    def to(self, device: torch.device) -> Split:
        return Split(self.inputs.to(device), self.labels.to(device), self.sites.to(device))

    def strata(self) -> np.ndarray:
        return strata_of(self.labels.cpu().numpy())


@dataclasses.dataclass(frozen=True)
class Dataset:
    train: Split
    validation: Split
    test: Split
    classes: tuple[str, ...]
    """Empty for a regression."""
    sites: tuple[str, ...]
    """Empty unless the data says where each example comes from."""
    checksum: str
    notes: tuple[str, ...]
    source: Any
    """The `Source` that loaded it."""
    label_moments: tuple[float, float]
    """The mean and standard deviation by which a regression's labels were standardised."""
    coding: dict[str, Any] | None
    """For a table, how its columns became features."""
    scaling: Scaling | None = None
    """None if the inputs are integers."""
    standardised: Dataset | None = None
    """If the inputs are integers: the same as scaled floats, for a model that takes none."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.train.inputs.shape[1:])

    @property
    def outputs(self) -> int:
        """How many numbers a model must give for an example."""
        return len(self.classes) or 1

    @property
    def skewed(self) -> bool:
        if not self.classes:
            return False
        counts = self.train.labels.bincount(minlength=len(self.classes))
        return bool(counts.max() > 1.5 * counts.min())

    def to(self, device: torch.device) -> Dataset:
        splits: dict[str, Any] = {
            name: getattr(self, name).to(device) for name in ("train", "validation", "test")
        }
        return dataclasses.replace(self, **splits)


@dataclasses.dataclass(frozen=True)
class Outline:
    """What planning a run needs to know of a dataset."""

    shape: tuple[int, ...]
    outputs: int
    checksum: str
    sites: tuple[str, ...] = ()
    training_sites: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Dataset) -> Outline:
        trained = tuple(data.sites[site] for site in data.train.sites.unique() if data.sites)
        return cls(data.shape, data.outputs, data.checksum, data.sites, trained, data.notes)
