"""The threat model: what the adversary may know is all that an attack is handed."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from common.aggregators.defence import Defence
from common.aggregators.geometry import Pool
from common.aggregators.inbox import Inbox
from common.attacks.base import Attack, Scene, View
from common.attacks.knowledge import GossipBeliefs, Imitator
from common.attacks.plugin import forge_with_subclass
from common.attacks.probe import Replica
from common.errors import NotApplicable
from common.learning.task import Task
from common.network.messages import Forged, Messages
from common.network.node_memory import SHARED, NodeMemory
from common.network.schedule import Schedule
from common.network.wiring import Group, Wiring
from common.plugins.calling import is_built_in, with_attributes

AdversaryMemory = dict[str, dict]


@dataclass(frozen=True)
class Adversary:
    """All Byzantine nodes together. It knows the graph, the weights, the rule and the pooled data.

    It is called in every round, also before it joins, so that it can watch.
    """

    attack: Attack
    schedule: Schedule
    faced: Schedule
    """The one that it forges for. A consistent adversary in DL pretends to face a server."""
    defence: Defence | None
    """Its own copy of the one that it faces, if the attack queries it."""
    imitator: Imitator
    omniscient: bool
    beliefs: GossipBeliefs | None
    """In DL, unless it is omniscient."""

    def init(self) -> AdversaryMemory:
        return {"attack": {}, "defence": {}, "estimates": {}, "beliefs": {}}

    def forge(
        self,
        memory: AdversaryMemory,
        round: int,
        starts: Tensor,
        updates: Tensor | None,
        out: Tensor | None = None,
    ) -> list[Forged]:
        """For this round's Byzantine links. A local FL adversary is given no `updates`.

        The attack may write its messages to `out`, one after another.
        """
        real, faced = self.schedule[round].wiring, self.faced[round].wiring
        if self.beliefs is None:
            return _addressed(self._forge(memory, faced, round, starts, updates, out), faced, real)

        assert updates is not None
        starts, updates = self.beliefs.observe(memory["beliefs"], round, updates)
        known_starts = starts[self.beliefs.seen] if faced.has_server else starts
        forged = _addressed(
            self._forge(memory, faced, round, known_starts, updates, out), faced, real
        )
        messages = Messages.of_updates(real, updates, forged)
        self.beliefs.replay(memory["beliefs"], round, starts, messages)
        return forged

    def attack_with(self, memory: AdversaryMemory) -> contextlib.AbstractContextManager[Attack]:
        """With a subclass's attributes as they are now."""
        if is_built_in(self.attack):
            return contextlib.nullcontext(self.attack)
        return with_attributes(self.attack, NodeMemory(memory["attack"]).of(SHARED))

    def _forge(
        self,
        memory: AdversaryMemory,
        wiring: Wiring,
        round: int,
        starts: Tensor,
        updates: Tensor | None,
        out: Tensor | None,
    ) -> list[Forged]:
        if wiring.has_server:
            all_agree = len(starts) == 1 or starts.stride(0) == 0
            starts = starts[:1] if all_agree else starts.mean(0, keepdim=True)
            if not self.omniscient:
                updates = self.imitator.estimate(memory["estimates"], None, starts, round)
        assert updates is not None
        honest, pool, forged = Messages.of_updates(wiring, updates, []), Pool(updates), []
        for group, acting in self._calls(wiring):
            if self.defence:
                part = acting.honest_part
                inbox = self.defence.inbox(memory["defence"], part, honest, pool, starts, round)
            else:
                known = {"seed": self.imitator.task.config.seed, "round": round}
                inbox = Inbox.of(acting.honest_part, honest, pool, starts, **known)
            view = self._view(memory, acting, inbox, out)
            forge = type(self.attack).forge if is_built_in(self.attack) else forge_with_subclass
            links, vectors = group.byzantine_links, forge(self.attack, view)
            if vectors.dim() == 3:  # one for each attacker
                links = links.T if len(vectors) == 1 else links.reshape(-1, 1)
                vectors = vectors.flatten(0, 1)
            forged.append(Forged(links, vectors))
            out = None if out is None else out[len(vectors) :]
        if self.defence and (self.defence.rule.stateful or self.defence.rule.trains_root):
            messages = Messages.of_updates(wiring, updates, forged)
            self.defence.aggregate(memory["defence"], messages, starts, round)  # to keep up
        return forged

    def _calls(self, wiring: Wiring) -> list[tuple[Group, Group]]:
        """For each call of the attack, the receivers that it is for, and those that it is shown."""
        personal = self.attack.personal or (self.defence and self.defence.personal)
        calls = []
        for group in wiring.groups:
            if not group.byzantine_count:
                continue
            if group.hear_the_same and not personal:
                calls.append((group, group.first))
            else:
                is_large = self.attack.pairwise or self.attack.queries_rule
                calls += [(part, part) for part in (group.parts if is_large else [group])]
        return calls

    def _view(
        self, memory: AdversaryMemory, group: Group, honest: Inbox, out: Tensor | None
    ) -> View:
        own_memory, calls = NodeMemory(memory["attack"]), itertools.count()

        def train(models: Tensor, **how: Any) -> Tensor:
            call, count = next(calls), len(group.ids)
            keys = [(group.ids[row % count], call, row // count) for row in range(len(models))]
            return self.imitator.train_on_pooled(own_memory, keys, honest.round, models, **how)

        return View(
            honest,
            group.byzantine_weight,
            group.byzantine_count,
            own_memory,
            train,
            Replica(self.defence, group) if self.defence else None,
            None if out is None or len(out) < len(group.ids) else out[: len(group.ids)],
            np.searchsorted(
                group.wiring.roster.byzantine, group.wiring.senders[group.byzantine_links]
            ),
        )


def build_adversary(
    attack: Attack,
    name: str,
    task: Task,
    schedule: Schedule,
    faced: Schedule,
    copy_of_defence: Callable[[Schedule], Defence],
) -> Adversary:
    """Refuses an attack that cannot be made here."""
    config, wiring = task.config, schedule.full.wiring
    if faced.has_server and not attack.has_fl_form:
        why = (
            "In FL there is only the server"
            if faced is schedule
            else "adversary.consistent=true forbids that"
        )
        raise NotApplicable(
            f"attack={name} has no FL form: it needs a different message for each receiver's "
            f"own model. {why}. Run it with python -m dl.main, inconsistently."
        )
    if not wiring.exposed:
        raise NotApplicable("The adversary has no honest neighbour. Set attack=none, or link it.")
    rounds, classes = range(config.adversary.start, config.rounds), len(task.data.classes)
    attack.prepare(
        Scene(faced.full.wiring, task.model, task.data.train, classes, task.fresh_model, rounds)
    )

    imitator, omniscient = Imitator(task), config.adversary.knowledge == "omniscient"
    beliefs = None
    if not omniscient and not schedule.has_server:
        beliefs = GossipBeliefs(imitator, wiring, copy_of_defence(schedule))
    defence = copy_of_defence(faced) if attack.queries_rule else None
    return Adversary(attack, schedule, faced, defence, imitator, omniscient, beliefs)


def _addressed(forged: list[Forged], faced: Wiring, real: Wiring) -> list[Forged]:
    """A message forged for an imagined server goes down every real link."""
    if faced is real:
        return forged
    return [
        Forged(np.flatnonzero(np.isin(real.senders, faced.senders[row]))[None], vector[None])
        for links, vectors in forged
        for row, vector in zip(links, vectors, strict=True)
    ]
