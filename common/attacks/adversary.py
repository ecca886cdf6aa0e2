"""The threat model: what the adversary may know is all that an attack is handed."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from common.aggregators.defence import Defence
from common.aggregators.inbox import Pool
from common.attacks.base import Attack, View
from common.attacks.knowledge import GossipBeliefs, Imitator, with_room
from common.attacks.plugin import forge_with_subclass
from common.attacks.probe import Box
from common.learning.task import Task
from common.network.wiring import Group, Wiring
from common.plugins.calling import is_built_in, with_attributes

Forged = dict[Group, Tensor]


class Adversary:
    """All Byzantine nodes together. It knows the graph, the weights, the rule and the pooled data.

    It is called in every round, also before it joins, so that it can watch.
    """

    def __init__(
        self,
        attack: Attack,
        task: Task,
        wirings: tuple[Wiring, Wiring],
        copy_of_defence: Callable[[bool], Defence],
        servers: tuple[Wiring, Wiring] | None = None,
    ) -> None:
        """`wirings` are with and without it. A consistent one in DL pretends to face `servers`."""
        self._attack, self._task, self._threat = attack, task, task.config.adversary
        self._real, self._faced = wirings, servers or wirings
        self._local = self._threat.knowledge == "local"
        self._imitator = Imitator(task)
        self._beliefs = None
        if self._local and not wirings[0].server:
            self._beliefs = GossipBeliefs(task, wirings[0], self._imitator, copy_of_defence(False))
        self._box = copy_of_defence(self._faced[0].server) if attack.queries_rule else None
        self.state: dict[str, Any] = {
            "memory": {},
            "attributes": {},
            "momentum": self._imitator.momentum,
            "beliefs": self._beliefs and self._beliefs.state,
            "box": self._box and self._box.state,
        }

    def attack(self) -> contextlib.AbstractContextManager[Attack]:
        """With its attributes as they are now."""
        if is_built_in(self._attack):
            return contextlib.nullcontext(self._attack)
        return with_attributes(self._attack, self.state["attributes"])

    def forge(
        self, round: int, starts: Tensor, updates: Tensor | None, room: Tensor | None = None
    ) -> Forged:
        """The messages for each exposed group. A local FL adversary is given no `updates`.

        `room` has a row for each exposed receiver, which the attack may write its messages to.
        """
        watching = round < self._threat.start
        real, faced = self._real[watching], self._faced[watching]
        if self._beliefs is None:
            return _addressed(self._against(faced, round, starts, updates, room), real)

        assert updates is not None
        starts, updates = self._beliefs.observe(round, updates[self._beliefs.seen])
        known_starts = starts[self._beliefs.seen] if faced.server else starts
        forged = _addressed(self._against(faced, round, known_starts, updates, room), real)
        self._beliefs.replay(real, starts, updates, forged, round)
        return forged

    def _against(
        self,
        wiring: Wiring,
        round: int,
        starts: Tensor,
        updates: Tensor | None,
        room: Tensor | None,
    ) -> Forged:
        if wiring.server:
            agreed = len(starts) == 1 or starts.stride(0) == 0
            starts = starts[:1] if agreed else starts.mean(0, keepdim=True)
            if self._local:
                everyone = range(len(self._task.shards))
                updates = self._imitator.estimate("everyone", everyone, starts, round)
        assert updates is not None
        pool, forged = Pool(updates), {}
        for group in wiring.groups:
            if group.byzantine_count:
                forged[group] = self._forge_for(group, pool, starts, round, room)
                room = None if room is None else room[len(forged[group]) :]
        if self._box and self._box.stateful:  # its copy must keep up with the real one
            self._box.exchange(wiring, with_room(updates, wiring), starts, forged, round)
        return forged

    def _forge_for(
        self, group: Group, pool: Pool, starts: Tensor, round: int, room: Tensor | None
    ) -> Tensor:
        attack = self._attack
        if group.alike and not attack.personal and not (self._box and self._box.personal):
            group = group.first
        if (attack.pairwise or attack.queries_rule) and len(group.parts) > 1:
            parts = [
                (part, self._forge_for(part, pool, starts, round, None)) for part in group.parts
            ]
            return torch.cat([messages.expand(len(part.ids), -1) for part, messages in parts])
        view = self._view(group, pool, starts, round, room)
        if is_built_in(attack):
            return attack.forge(view)
        return forge_with_subclass(attack, view, self.state["attributes"])

    def _view(
        self, group: Group, pool: Pool, starts: Tensor, round: int, room: Tensor | None
    ) -> View:
        key, calls = str(group.ids[0]), itertools.count()

        def train(models: Tensor, **how: Any) -> Tensor:
            return self._imitator.train_on_pooled(f"{key} {next(calls)}", round, models, **how)

        if self._box:
            honest = self._box.inbox(group.honest_part, pool, starts, round)
        else:
            honest = group.honest_part.inbox(pool, starts, seed=self._task.config.seed, round=round)
        return View(
            honest,
            group.byzantine_weight,
            group.byzantine_count,
            memory=self.state["memory"].setdefault(key, {}),
            train=train,
            box=Box(self._box, group) if self._box else None,
            out=None if room is None else room[: len(group.ids)],
        )


def _addressed(forged: Forged, real: Wiring) -> Forged:
    """A message forged for an imagined server goes to every real neighbour."""
    if real.server or not any(group.server for group in forged):
        return forged
    (message,) = forged.values()
    return {group: message for group in real.groups if group.byzantine_count}
