"""What a model is trained for, and how its outputs are scored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor], Tensor]
"""Of predictions and labels, summed over the examples."""


class Objective(Protocol):
    @property
    def width(self) -> int:
        """How many numbers a prediction has."""

    def predictions(self, outputs: Tensor) -> Tensor:
        """From a module's [..., k] outputs."""

    def loss(self, predictions: Tensor, labels: Tensor) -> Tensor: ...

    def scores(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        """Columns of metrics.csv. The loss is NaN for a model that has diverged."""


@dataclass(frozen=True)
class Classification:
    width: int

    def predictions(self, outputs: Tensor) -> Tensor:
        """One logit z stands for the two (0, z)."""
        return functional.pad(outputs, (1, 0)) if outputs.shape[-1] == 1 else outputs

    def loss(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(predictions, labels, reduction="sum")

    def scores(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        """A diverged model scores chance."""
        loss = functional.cross_entropy(predictions.double(), labels).item()
        hits = (predictions.argmax(1) == labels).double()
        if not math.isfinite(loss):
            hits, loss = torch.full_like(hits, 1 / self.width), math.nan
        recalls = labels.bincount(hits) / labels.bincount()
        return {
            "accuracy": round(hits.mean().item(), 12),
            "loss": loss,
            "balanced_accuracy": round(recalls.nanmean().item(), 12),
        }
