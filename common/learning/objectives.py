"""What a model is trained for, and how its outputs are scored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from common.config import Config
from common.data import Dataset
from common.learning import metrics

Loss = Callable[[Tensor, Tensor], Tensor]
"""Of predictions and labels, summed over the examples."""


class Objective(Protocol):
    @property
    def width(self) -> int:
        """How many numbers a prediction has."""

    def predictions(self, outputs: Tensor) -> Tensor:
        """From a module's [..., k] outputs."""

    def loss(self, predictions: Tensor, labels: Tensor) -> Tensor: ...

    def gradient(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Of the loss, at a module's [nodes, k, examples] outputs."""

    def smooth_score(self, predictions: Tensor, labels: Tensor, sharpness: float = 1) -> Tensor:
        """A sum that rises with the metric, and has a gradient. A sharper one is nearer to it."""

    def scores(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        """Columns of metrics.csv, with the metric as `score`. A diverged model's loss is NaN."""

    def scores_on(self, predictions: Tensor, labels: Tensor, subsets: Tensor) -> list[float]:
        """The score on each of the [k, examples] masks."""

    def baseline(self, labels: Tensor) -> float:
        """The score of the best constant prediction."""


@dataclass(frozen=True)
class OutputLoss:
    """A loss of a module's outputs, from one of predictions: the objective's, unless given."""

    objective: Objective
    given: Loss | None = None

    def __call__(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (self.given or self.objective.loss)(self.objective.predictions(outputs), labels)

    def gradient(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """At [nodes, k, examples] outputs."""
        if self.given is None:
            return self.objective.gradient(outputs, labels)
        outputs = outputs.detach().requires_grad_()
        with torch.enable_grad():
            loss = self(outputs.mT.flatten(0, 1), labels.flatten())
        return torch.autograd.grad(loss, outputs)[0]


def objective_for(data: Dataset, config: Config, device: torch.device) -> Objective:
    if not data.classes:
        return Regression(data.label_moments[1])
    counts = data.train.labels.bincount(minlength=len(data.classes))
    balanced = config.train.class_weights is not None
    balancing = len(data.train) / (counts.count_nonzero() * counts.clamp_min(1))
    return Classification(len(data.classes), config.judged_by, balancing.to(device), balanced)


@dataclass(frozen=True)
class Classification:
    width: int
    metric: str
    balancing: Tensor
    """By class, the weights under which all count alike in the pooled data."""
    balances_loss: bool

    def predictions(self, outputs: Tensor) -> Tensor:
        return as_logits(outputs)

    def loss(self, predictions: Tensor, labels: Tensor) -> Tensor:
        weights = self.balancing if self.balances_loss else None
        return functional.cross_entropy(predictions, labels, weights, reduction="sum")

    def gradient(self, outputs: Tensor, labels: Tensor) -> Tensor:
        labels = labels.unsqueeze(1)
        if outputs.shape[1] == 1:
            errors = outputs.sigmoid() - labels
        else:
            errors = outputs.softmax(1).scatter_add_(1, labels, outputs.new_full(labels.shape, -1))
        return errors * self.balancing[labels] if self.balances_loss else errors

    def smooth_score(self, predictions: Tensor, labels: Tensor, sharpness: float = 1) -> Tensor:
        """The expected right answers. Unlike the loss, it ignores errors made worse."""
        hits = (sharpness * predictions).softmax(1).gather(1, labels[:, None])[:, 0]
        return hits.sum() if self.metric == "accuracy" else hits @ self.balancing[labels]

    def scores(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        loss = functional.cross_entropy(predictions.double(), labels).item()
        hits = (predictions.argmax(1) == labels).double()
        if not math.isfinite(loss):
            hits, loss = torch.full_like(hits, 1 / self.width), math.nan
        recalls = labels.bincount(hits) / labels.bincount()
        scores = {
            "accuracy": round(hits.mean().item(), 12),
            "loss": loss,
            "balanced_accuracy": round(recalls.nanmean().item(), 12),
        }
        if self.metric in scores:
            score = scores[self.metric]
        elif math.isnan(loss):
            score = metrics.chance(self.metric, self.width)
        elif self.metric == "auc":
            score = metrics.auc(_array(labels), _array(predictions.double()))
        else:
            score = metrics.recall_or_f1(self.metric, _array(labels), _array(predictions))
        return scores | {"score": round(score, 12)}

    def scores_on(self, predictions: Tensor, labels: Tensor, subsets: Tensor) -> list[float]:
        if self.metric == "accuracy" and predictions.isfinite().all():  # the usual case, quickly
            return ((subsets & (predictions.argmax(1) == labels)).sum(1) / subsets.sum(1)).tolist()
        return [self.scores(predictions[it], labels[it])["score"] for it in subsets]

    def baseline(self, labels: Tensor) -> float:
        """The commonest class is best, but for the recall and F1 of the second of two."""
        logits = torch.eye(self.width, device=labels.device)
        constants = logits[labels.bincount().argmax()], logits[-1]
        return max(self.scores(it.expand(len(labels), -1), labels)["score"] for it in constants)


@dataclass(frozen=True)
class Regression:
    """Least squares on standardised labels."""

    label_std: float
    width = 1

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    def loss(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return (predictions[:, 0] - labels).square().sum()

    def gradient(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return 2 * (outputs - labels.unsqueeze(1))

    def smooth_score(self, predictions: Tensor, labels: Tensor, sharpness: float = 1) -> Tensor:
        return -self.loss(predictions, labels)

    def scores(self, predictions: Tensor, labels: Tensor) -> dict[str, float]:
        """R^2 has no lower limit. The score stops at chance, or one run could decide any mean."""
        predictions, labels, chance = predictions.double(), labels.double(), metrics.chance("r2", 1)
        loss = self.loss(predictions, labels).item() / len(labels)
        if not math.isfinite(loss):
            return {"r2": math.nan, "loss": math.nan, "rmse": math.nan, "score": chance}
        r2 = round(metrics.r2(_array(labels), _array(predictions)), 12)
        rmse = self.label_std * math.sqrt(loss)
        return {"r2": r2, "loss": loss, "rmse": rmse, "score": max(r2, chance)}

    def scores_on(self, predictions: Tensor, labels: Tensor, subsets: Tensor) -> list[float]:
        return [self.scores(predictions[it], labels[it])["score"] for it in subsets]

    def baseline(self, labels: Tensor) -> float:
        return 0.0  # their mean, by the definition of R^2


def as_logits(outputs: Tensor) -> Tensor:
    """One logit z stands for the two (0, z)."""
    return functional.pad(outputs, (1, 0)) if outputs.shape[-1] == 1 else outputs


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
