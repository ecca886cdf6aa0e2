"""From a gradient to the next weights. The state is explicit, with one row a node."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from common.config import Train

OptimizerState = dict[str, Tensor]


class Optimizer(Protocol):
    def init(self, weights: Tensor) -> OptimizerState: ...

    def step(
        self, weights: Tensor, gradient: Tensor, state: OptimizerState, rate: float, out: Tensor
    ) -> None:
        """Writes the next weights to `out`, and the next state over the last."""


@dataclass(frozen=True)
class SGD:
    """As torch.optim.SGD."""

    momentum: float
    weight_decay: float

    def init(self, weights: Tensor) -> OptimizerState:
        return {"momentum": weights.new_zeros(weights.shape)}

    def step(
        self, weights: Tensor, gradient: Tensor, state: OptimizerState, rate: float, out: Tensor
    ) -> None:
        velocity = state["momentum"]
        torch.add(gradient, velocity, alpha=self.momentum, out=velocity)
        if self.weight_decay:
            velocity.add_(weights, alpha=self.weight_decay)
        torch.add(weights, velocity, alpha=-rate, out=out)


def optimizer_of(train: Train) -> Optimizer:
    return SGD(train.momentum, train.weight_decay)


def learning_rate(train: Train, round: int, rounds: int) -> float:
    progress = round / rounds
    factors = {
        "constant": 1.0,
        "inverse_sqrt": 1 / math.sqrt(round + 1),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "step": 0.1 ** ((progress >= 0.5) + (progress >= 0.75)),
    }
    return train.lr * factors[train.schedule]
