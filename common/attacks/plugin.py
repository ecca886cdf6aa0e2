"""The user's attacks: one written for one receiver, run for all of them, or a subclass."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from common.attacks.base import Attack, ScaledAttack, View, strength_grid
from common.attacks.probe import Probe
from common.errors import InputError, NotApplicable
from common.network.node_memory import SHARED, NodeMemory
from common.plugins.calling import PerReceiver, checked, with_attributes
from common.streams import seeded_globals

OFFERED = frozenset(
    {"own", "start", "weights", "byzantine_weight", "count", "round", "epsilon", "receiver"}
)


class PluginAttack(Attack):
    def __init__(self, attack: Callable[..., Any], epsilon: float | str | None) -> None:
        self._attack = PerReceiver(attack)
        self.has_fl_form = getattr(self._attack.declared, "has_fl_form", True)
        self.epsilon = None
        if parameter := self._attack.parameters.get("epsilon"):
            self.epsilon = parameter.default if epsilon is None else epsilon
            if self.epsilon is inspect.Parameter.empty:
                raise InputError(f"{self._attack.name} has no default strength. Set epsilon=...")

    @property
    def queries_rule(self) -> bool:
        return self.epsilon == "search"

    def forge(self, view: View) -> Tensor:
        receivers = len(view.honest.ids)
        if not self.queries_rule:
            return self._messages(view, [self.epsilon] * receivers, view.memory)
        strongest = getattr(self._attack.declared, "strongest", ScaledAttack.strongest)
        strengths = strength_grid(strongest, torch.device("cpu"))[1::2].tolist()
        scratch = NodeMemory(view.memory.entries, read_only=True)
        trials = [self._messages(view, [strength] * receivers, scratch) for strength in strengths]
        if trials[0].dim() == 3:
            raise NotApplicable(
                "epsilon=search tries one message for all attackers, but "
                f"{self._attack.name} returns one each. Give epsilon a number."
            )
        probe = Probe(view.honest, view.replica, [], trials)
        found = probe.displacements(torch.stack(probe.points, 1)).argmax(1).tolist()
        return self._messages(view, [strengths[place] for place in found], view.memory)

    def _messages(self, view: View, strengths: list[Any], memory: NodeMemory) -> Tensor:
        with seeded_globals(view.honest.seed, "attack", view.honest.round):
            rows = [self._message(view, *pair, memory) for pair in enumerate(strengths)]
        return torch.stack(torch.broadcast_tensors(*rows))

    def _message(self, view: View, row: int, epsilon: float | None, memory: NodeMemory) -> Tensor:
        honest = view.honest
        updates = honest.pool.vectors.index_select(0, honest.index[row])  # a copy, safe to edit
        offered: dict[str, Callable[[], Any]] = {
            "own": lambda: view.update[row].clone(),
            "start": lambda: honest.start[row].clone(),
            "weights": lambda: honest.weights[row].to(updates.dtype, copy=True),
            "byzantine_weight": lambda: view.byzantine_weight[row].item(),
            "count": lambda: view.byzantine_count,
            "receiver": lambda: None if honest.own_column is None else honest.ids[row],
            "round": lambda: honest.round,
            "epsilon": lambda: epsilon,
        }
        message = self._attack(updates, offered, memory.of(honest.ids[row]))
        one_each = (view.byzantine_count, updates.shape[1])
        return checked(message, honest.pool.vectors[0], self._attack.name, "a vector", one_each)


def forge_with_subclass(attack: Attack, view: View) -> Tensor:
    """Hands the user's subclass copies and seeded generators, and keeps its attributes."""
    honest = view.honest
    copies = dataclasses.replace(
        view,
        honest=honest.copy(whole_pool=True),
        byzantine_weight=view.byzantine_weight.clone(),
        out=None,
    )
    with (
        seeded_globals(honest.seed, "attack", honest.round),
        with_attributes(attack, view.memory.of(SHARED)) as instance,
    ):
        messages = instance.forge(copies)
    like = honest.pool.vectors[:1].expand(len(honest.ids), -1)
    (receivers, size), count = like.shape, view.byzantine_count
    others = [(size,), (1, size), (1, count, size), (receivers, count, size)]
    return torch.atleast_2d(checked(messages, like, type(attack).__name__, "messages", *others))
