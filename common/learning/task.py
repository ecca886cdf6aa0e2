"""The learning problem of a run: data, shards and model. It is the same in FL and DL."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.catalog import Chosen
from common.compute.memory import require_memory
from common.config import Config
from common.data import Dataset
from common.errors import InputError, NotApplicable
from common.learning.flat import SURVEYED_EXAMPLES, FlatModel, survey
from common.learning.minibatches import Minibatches, steps_in_epochs
from common.learning.models import build_module
from common.learning.objectives import objective_for
from common.learning.training import Trainer
from common.streams import seed_for, stratified, stream

ROOT_SET_SIZE = 100
# Copies of each node's model alive at a round's peak: model, momentum, gradient, update, forged
# message, result and the attack's temporaries.
_COPIES_PER_NODE = 8


@dataclass(frozen=True)
class Task:
    config: Config
    data: Dataset
    model: FlatModel
    shards: Sequence[np.ndarray]
    architecture: Chosen

    def initial_models(self) -> Tensor:
        """One row an honest node. With `init_std`, each draws its own trained parameters."""
        models = self.model.initial.expand(len(self.shards), -1)
        std, size = self.config.train.init_std, self.model.trained_size
        if std is not None:
            models = models.clone()
            for rank, row in enumerate(models):
                row[:size] = torch.from_numpy(
                    stream(self.config.seed, "start", rank).normal(0, std, size)
                )
        return models

    @cached_property
    def steps_per_round(self) -> int:
        """Under local_epochs, an average node's."""
        train = self.config.train
        if train.local_epochs is None:
            return train.local_steps
        return round(statistics.fmean(steps_in_epochs(train, len(shard)) for shard in self.shards))

    @property
    def bytes_needed(self) -> int:
        model, nodes = self.model, len(self.shards)
        return _bytes_needed(
            self.config, nodes, model.trained_size, model.activations, model.device
        )

    def fresh_model(self) -> Tensor:
        """Another draw of the initial model."""
        seed = seed_for(self.config.seed, "target")
        module = build_module(self.architecture, self.data.shape, self.data.outputs, seed)
        survey(module, self.data, self.model.objective, seed)
        return self.model.row_of(module.state_dict())

    def trainer(
        self,
        purpose: str,
        shards: Sequence[np.ndarray],
        nodes: Sequence[int] | None = None,
        batches_a_step: int = 1,
    ) -> Trainer:
        batches = Minibatches(self.data.train, shards, self.config, purpose, nodes, batches_a_step)
        return Trainer(self.model, batches, self.config, self.steps_per_round)

    def honest_trainer(self, ranks: Sequence[int] | None = None) -> Trainer:
        shards = self.shards if ranks is None else [self.shards[rank] for rank in ranks]
        batches = Minibatches(self.data.train, shards, self.config, "minibatch", ranks)
        in_epochs = self.config.train.local_epochs is not None
        return Trainer(
            self.model, batches, self.config, None if in_epochs else self.steps_per_round
        )

    @cached_property
    def pooled(self) -> np.ndarray:
        return np.arange(len(self.data.train))

    @cached_property
    def stand_in_shards(self) -> list[np.ndarray]:
        """What a local adversary trains on in place of each node's data: a sample of equal size."""
        return [
            stream(self.config.seed, "stand-in", rank).choice(
                self.pooled, len(shard), replace=False
            )
            for rank, shard in enumerate(self.shards)
        ]

    def root_set(self, purpose: str) -> np.ndarray:
        return stratified(
            self.data.train.strata(), ROOT_SET_SIZE, stream(self.config.seed, purpose)
        )


def build_task(
    config: Config,
    model: Chosen,
    data: Dataset,
    shards: Sequence[np.ndarray],
    device: torch.device,
    stand_in: Task | None = None,
) -> Task:
    """Refuses a model that does not fit the data, or the memory.

    A task that is only checked can borrow the model of one with the same `Plan.model_key`.
    """
    if stand_in:
        data, flat = stand_in.data, stand_in.model
        _require_memory(config, len(shards), flat.trained_size, flat.activations, device)
    else:
        data, flat = _tried_model(config, model, data, len(shards), device)
    uneven = config.network.participation < 1 or config.train.local_epochs
    counted = [name for name, counter in flat.layout.counters.items() if counter.matters]
    if uneven and counted:
        raise NotApplicable(
            f"The model counts its steps in '{counted[0]}', but under network.participation or "
            "train.local_epochs nodes take different numbers. Keep it in a floating-point buffer."
        )
    return Task(config, data, flat, shards, model)


def _tried_model(
    config: Config, model: Chosen, data: Dataset, nodes: int, device: torch.device
) -> tuple[Dataset, FlatModel]:
    """With the data on the device, in the form that the model takes."""
    on_device, objective = data.to(device), objective_for(data, config, device)
    module = build_module(model, data.shape, data.outputs, config.seed)
    try:
        seen = survey(module, on_device, objective, config.seed)
    except InputError as misfit:
        if data.standardised is None:
            raise
        try:
            return _tried_model(config, model, data.standardised, nodes, device)
        except InputError as also:
            raise InputError(f"With integers: {misfit} With floats: {also}") from None

    batch_size, bf16 = config.train.batch_size, config.precision == "bf16"
    size = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    _require_memory(config, nodes, size, seen.activations * batch_size // SURVEYED_EXAMPLES, device)
    return on_device, FlatModel(module, seen, on_device, objective, batch_size, bf16)


def _require_memory(
    config: Config, nodes: int, size: int, activations: int, device: torch.device
) -> None:
    require_memory(
        _bytes_needed(config, nodes, size, activations, device),
        device,
        f"A run of {nodes:,} honest nodes with {size:,} parameters and batches of "
        f"{config.train.batch_size:,}",
        "Use fewer nodes, a smaller model or a smaller train.batch_size.",
    )


def _bytes_needed(
    config: Config, nodes: int, size: int, activations: int, device: torch.device
) -> int:
    at_once = min(nodes, torch.get_num_threads()) if device.type == "cpu" else nodes
    # A second moment, a residual, and the updates in flight; and all of it again for a tracker.
    copies = _COPIES_PER_NODE + (config.train.optimizer != "sgd") + 3 * bool(config.channel)
    copies = (copies + 3 * config.network.delay) * (1 if config.algorithm == "plain" else 2)
    floats = copies * nodes * size + 2 * at_once * activations
    return 4 * floats + 512 * nodes * config.train.batch_size


class OwnData:
    """What rules such as Zeno and FLTrust may ask of the receivers' own training data."""

    def __init__(self, task: Task, ranks: Mapping[int, int] | None, guessed: bool) -> None:
        """`ranks` has each receiver's, by node. Without them the receiver is a server.

        `guessed` gives the version of a local adversary, who has only samples like that data.
        """
        purpose = "guessed own data" if guessed else "own data"
        shards = task.stand_in_shards if guessed else task.shards
        self.trainer = task.trainer(purpose, shards if ranks else [task.root_set(purpose)])
        self._ranks, self._steps = ranks or {}, task.steps_per_round

    def losses(
        self, round: int, ids: Sequence[int], models: Tensor, origins: Tensor | None = None
    ) -> Tensor:
        """[r, k] of [r, k, d] models, or of steps from `origins`, on one minibatch a receiver."""
        batches, model = self.trainer.batches, self.trainer.model
        rows = [self._ranks.get(node, 0) for node in ids]
        models = models if origins is None else models + origins[rows, None]
        indices = batches.indices(round * self._steps)[rows]
        inputs, labels = batches.examples(indices.repeat_interleave(models.shape[1], dim=0))
        predictions = model.predict(models.flatten(0, 1), inputs, (round + 1) * self._steps)
        losses = torch.vmap(model.objective.loss)(predictions, labels) / labels.shape[1]
        return losses.view(models.shape[:2]).double().nan_to_num(torch.inf, torch.inf)

    def root_update(self, memory: dict[str, Any], round: int, start: Tensor) -> Tensor:
        """The server's own update, trained once a round."""
        if memory.get("round") != round:
            optimizer = memory.get("optimizer") or self.trainer.init()
            update = self.trainer.train(start, optimizer, round)
            memory |= {"round": round, "optimizer": optimizer, "update": update}
        return memory["update"]
