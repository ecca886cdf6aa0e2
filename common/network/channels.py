"""What happens to an honest node's step on its way out, and what it costs to send."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.catalog import Catalog, Chosen
from common.config import Positive
from common.errors import InputError
from common.network.node_memory import NodeMemory
from common.plugins.calling import PerReceiver, checked
from common.streams import seeded_globals, stream, upload


class Packet(NamedTuple):
    """Several nodes' steps, and how each is encoded."""

    steps: Tensor
    values: int
    bits: Any = 32
    """A value. From a plug-in, one number a node."""
    overhead: int = 0
    """Bytes of positions and scales."""

    @property
    def bytes(self) -> np.ndarray:
        return np.ceil(np.round(self.values * self.bits / 8, 6)).astype(np.int64) + self.overhead


class Senders(NamedTuple):
    ranks: Sequence[int]
    memory: NodeMemory
    seed: int
    purpose: str
    round: int

    def draw(self, like: Tensor, sample: Callable[..., np.ndarray]) -> Tensor:
        """One row each, from its own stream. `sample` is a method of numpy's Generator."""
        streams = (stream(self.seed, self.purpose, rank, self.round) for rank in self.ranks)
        rows = [sample(each, like.shape[1], dtype=np.float32) for each in streams]
        return upload(np.stack(rows), like.device)


@dataclass(kw_only=True, config={"extra": "forbid"})
class Stage:
    is_format = False
    """Whether it changes how a message is encoded, so that a Byzantine node must follow it too."""

    def step(self, packet: Packet, senders: Senders) -> Packet:
        raise NotImplementedError


@dataclass(kw_only=True)
class Clip(Stage):
    """Shortens the step to at most tau."""

    tau: Positive = 1.0

    def step(self, packet: Packet, senders: Senders) -> Packet:
        return packet._replace(steps=packet.steps.renorm(2, 0, self.tau))


@dataclass(kw_only=True)
class Gaussian(Stage):
    """Adds N(0, std^2) to every coordinate."""

    std: Positive = 0.001

    def step(self, packet: Packet, senders: Senders) -> Packet:
        noise = senders.draw(packet.steps, np.random.Generator.standard_normal)
        return packet._replace(steps=packet.steps.add(noise, alpha=self.std))


@dataclass(kw_only=True)
class TopK(Stage):
    """Sends the largest coordinates, and adds the rest to the next step (Stich et al., 2018)."""

    fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    error_feedback: bool = True
    is_format = True

    def step(self, packet: Packet, senders: Senders) -> Packet:
        steps, count = packet.steps, max(1, math.ceil(round(self.fraction * packet.values, 6)))
        if self.error_feedback:
            steps = steps + senders.memory.recall(
                senders.purpose, senders.ranks, torch.zeros_like(steps[:1])
            )
        largest = steps.abs().topk(count, sorted=False).indices
        sent = torch.zeros_like(steps).scatter_(1, largest, steps.gather(1, largest))
        if self.error_feedback:
            senders.memory.remember(senders.purpose, senders.ranks, steps - sent)
        return Packet(sent, count, packet.bits, packet.overhead + 4 * count)


@dataclass(kw_only=True)
class Quantize(Stage):
    """Rounds at random, without bias, to even levels between plus and minus the largest value."""

    bits: Annotated[int, Field(ge=2, le=16)] = 8
    is_format = True

    def step(self, packet: Packet, senders: Senders) -> Packet:
        steps, levels = packet.steps, 2 ** (self.bits - 1) - 1
        unit = steps.abs().amax(1, keepdim=True).clamp_min(1e-30) / levels
        scaled = (steps / unit).clamp_(-levels, levels)
        low = scaled.floor()
        rounded = low + (senders.draw(steps, np.random.Generator.random) < scaled - low)
        return Packet(rounded * unit, packet.values, self.bits, packet.overhead + 4)


class PluginStage(Stage):
    """A function of one node's step. It is a format if it also returns the message's bytes."""

    is_format = True

    def __init__(self, stage: Callable[..., Any]) -> None:
        self._call = PerReceiver(stage)

    def step(self, packet: Packet, senders: Senders) -> Packet:
        steps, sizes = [], []
        for rank, step in zip(senders.ranks, packet.steps, strict=True):
            attributes = senders.memory.of(rank).setdefault(senders.purpose, {})
            with seeded_globals(senders.seed, senders.purpose, rank, senders.round):
                result = self._call(step.clone(), {"round": lambda: senders.round}, attributes)
            sent, *size = result if isinstance(result, tuple) else (result,)
            steps.append(checked(sent, step, self._call.name, "a step"))
            sizes += size
        if sizes:
            return Packet(
                torch.stack(steps), packet.values, 8 * np.array(sizes, float) / packet.values
            )
        return packet if senders.memory.read_only else packet._replace(steps=torch.stack(steps))


CHANNELS = Catalog(
    "channel",
    {"top_k": TopK, "quantize": Quantize, "clip": Clip, "gaussian": Gaussian},
    supplied=frozenset({"round"}),
    takes_plugins=True,
    supplies_first=True,
)


@dataclasses.dataclass(frozen=True)
class Channel:
    stages: Sequence[Stage] = ()
    seed: int = 0

    @classmethod
    def of(cls, choices: Sequence[Chosen], seed: int) -> Channel:
        built = (chosen.instance() for chosen in choices)
        stages = [stage if isinstance(stage, Stage) else PluginStage(stage) for stage in built]
        for position, stage in enumerate(stages):
            encoded = any(isinstance(earlier, TopK | Quantize) for earlier in stages[:position])
            if encoded and not stage.is_format:
                raise InputError(
                    f"In channel, {choices[position].name} would undo the encoding before it. "
                    "Put clip and gaussian first."
                )
        return cls(stages, seed)

    def send(
        self, steps: Tensor, ranks: Sequence[int], memory: dict, name: str, round: int
    ) -> Packet:
        """Those honest nodes' steps of the vector with that name, as their receivers get them."""
        return self._apply(steps, Senders(ranks, NodeMemory(memory), self.seed, name, round), False)

    def conform(self, steps: Tensor, round: int) -> Tensor:
        """Byzantine steps in the same format. An attacker need not clip, or add noise."""
        senders = Senders([0] * len(steps), NodeMemory(read_only=True), self.seed, "forged", round)
        return self._apply(steps, senders, only_formats=True).steps

    def _apply(self, steps: Tensor, senders: Senders, only_formats: bool) -> Packet:
        packet = Packet(steps, steps.shape[1])
        for position, stage in enumerate(self.stages):
            if stage.is_format or not only_formats:
                purpose = f"channel {senders.purpose} {type(stage).__name__}"
                repeats = sum(type(earlier) is type(stage) for earlier in self.stages[:position])
                packet = stage.step(packet, senders._replace(purpose=f"{purpose} {repeats}"))
        return packet
