"""From a gradient to the next weights. The state is explicit, with one row a node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from common.config import Train
from common.learning.layout import Layout

OptimizerState = dict[str, Tensor]
Parts = Sequence[Tensor]
"""One for each trained tensor. Joining them into a row would cost a pass over memory."""


class Optimizer(Protocol):
    def init(self, weights: Tensor) -> OptimizerState: ...

    def step(
        self, weights: Tensor, gradients: Parts, state: OptimizerState, rate: float, out: Tensor
    ) -> None:
        """Writes the next weights to `out`, and the next state over the last."""


@dataclass(frozen=True)
class SGD:
    """As torch.optim.SGD."""

    momentum: float
    weight_decay: float
    layout: Layout

    def init(self, weights: Tensor) -> OptimizerState:
        return {"momentum": weights.new_zeros(weights.shape)}

    def step(
        self, weights: Tensor, gradients: Parts, state: OptimizerState, rate: float, out: Tensor
    ) -> None:
        velocity = state["momentum"]
        for gradient, part in zip(gradients, self.layout.unpack(velocity), strict=True):
            torch.add(gradient, part, alpha=self.momentum, out=part)
        if self.weight_decay:
            velocity.add_(weights, alpha=self.weight_decay)
        torch.add(weights, velocity, alpha=-rate, out=out)


@dataclass(frozen=True)
class Adam:
    """As torch.optim.Adam, or if `decoupled` as AdamW."""

    momentum: float
    weight_decay: float
    decoupled: bool
    layout: Layout
    second_momentum: float = 0.999
    eps: float = 1e-8

    def init(self, weights: Tensor) -> OptimizerState:
        # Each tensor counts its own steps, as one may go without a gradient.
        steps = weights.new_zeros(*weights.shape[:-1], self.layout.trained_tensors)
        first, second = weights.new_zeros(2, *weights.shape)
        return {"momentum": first, "squares": second, "steps": steps}

    def step(
        self, weights: Tensor, gradients: Parts, state: OptimizerState, rate: float, out: Tensor
    ) -> None:
        gradient, sizes = self.layout.join(gradients), self.layout.sizes
        if self.decoupled:
            weights = weights * (1 - rate * self.weight_decay)
        elif self.weight_decay:
            gradient = gradient.add(weights, alpha=self.weight_decay)
        first = state["momentum"].lerp_(gradient, 1 - self.momentum)
        second = state["squares"].lerp_(gradient.square(), 1 - self.second_momentum)
        steps = state["steps"].add_(1).double()
        first_bias = (1 - self.momentum**steps).float().split(1, -1)
        second_bias = (1 - self.second_momentum**steps).sqrt().float().split(1, -1)
        scale = second.sqrt()
        for part, bias, root in zip(
            scale.split(sizes[: len(gradients)], -1), first_bias, second_bias, strict=True
        ):
            part.div_(root).add_(self.eps).mul_(bias)
        torch.addcdiv(weights, first, scale, value=-rate, out=out)


def optimizer_of(train: Train, layout: Layout) -> Optimizer:
    if train.optimizer == "sgd":
        return SGD(train.momentum, train.weight_decay, layout)
    return Adam(train.momentum, train.weight_decay, train.optimizer == "adamw", layout)


def learning_rate(train: Train, round: int, rounds: int) -> float:
    progress = round / rounds
    factors = {
        "constant": 1.0,
        "inverse_sqrt": 1 / math.sqrt(round + 1),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "step": 0.1 ** ((progress >= 0.5) + (progress >= 0.75)),
    }
    return train.lr * factors[train.schedule]
