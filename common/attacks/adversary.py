"""The threat model: what the adversary may know is all that an attack is handed."""

import contextlib
import dataclasses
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
from common.network.channels import Channel
from common.network.exchange import Exchange
from common.network.messages import Forged, Messages
from common.network.node_memory import SHARED, NodeMemory
from common.network.schedule import Round, Schedule
from common.network.wiring import Group, Wiring
from common.plugins.calling import is_built_in, with_attributes
from common.streams import upload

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
    channel: Channel

    @staticmethod
    def init() -> AdversaryMemory:
        return {
            part: {}
            for part in ("attack", "defence", "estimates", "beliefs", "policies", "forecast")
        }

    def forge(
        self,
        memory: AdversaryMemory,
        exchange: Exchange,
        updates: Tensor | None,
        out: Tensor | None = None,
    ) -> list[Forged]:
        """For this exchange's Byzantine links. A local FL adversary is given no `updates`.

        The attack may write its messages to `out`, one after another.
        """
        now, believed = self.schedule.exchange(exchange.round, exchange.number), exchange
        faced = self._faced_wiring(exchange)
        if self.beliefs:
            assert updates is not None
            believed, updates = self.beliefs.observe(memory["beliefs"], exchange, now, updates)
        elif not self.omniscient and not now.active[list(now.wiring.roster.byzantine)].any():
            return []  # it was not sent the global model
        shown = self._as_a_server_s(believed, now) if faced.has_server else believed
        known = updates
        if faced.has_server and not self.omniscient:
            known = self._estimates(memory["estimates"], shown, now)
        assert known is not None
        forged = self._forge(memory, faced, shown, known, out)
        if self.beliefs and updates is not None:
            planned = self.schedule.as_planned[exchange.round].wiring
            messages = Messages.of_updates(planned, updates)
            messages.add(self._in_format(_addressed(forged, faced, planned), planned, believed))
            self.beliefs.replay(memory["beliefs"], believed, messages)
        return self._in_format(_addressed(forged, faced, now.wiring), now.wiring, exchange)

    def as_known(self, exchange: Exchange, of_models: AdversaryMemory) -> Exchange:
        """A local adversary takes trackers for steps from the models that it believes in."""
        if self.beliefs is None or exchange.models is None:
            return exchange
        return dataclasses.replace(exchange, models=of_models["beliefs"]["starts"])

    def attack_with(self, memory: AdversaryMemory) -> contextlib.AbstractContextManager[Attack]:
        """With a subclass's attributes as they are now."""
        if is_built_in(self.attack):
            return contextlib.nullcontext(self.attack)
        return with_attributes(self.attack, NodeMemory(memory["attack"]).of(SHARED))

    def _faced_wiring(self, exchange: Exchange) -> Wiring:
        """Only an omniscient adversary learns which of the others' messages are lost or late."""
        wiring = self.faced.exchange(exchange.round, exchange.number).wiring
        if self.omniscient and not (wiring.has_server and wiring.from_byzantine.all()):
            return wiring
        return self.faced.as_planned[exchange.round].wiring  # which has an honest input to go by

    def _as_a_server_s(self, exchange: Exchange, now: Round) -> Exchange:
        """In DL, the mean of the starts that it knows stands in for the global model."""
        starts = exchange.starts
        if self.beliefs and len(now.overheard):
            starts = starts[upload(now.overheard, starts.device)]
        all_agree = len(starts) == 1 or starts.stride(0) == 0
        models = None if exchange.models is None else exchange.models.mean(0, keepdim=True)
        starts = starts[:1] if all_agree else starts.mean(0, keepdim=True)
        return dataclasses.replace(exchange, starts=starts, models=models)

    def _estimates(self, memory: dict, exchange: Exchange, now: Round) -> Tensor:
        if not exchange.number:
            optimizer = memory.setdefault("optimizer", {})
            memory["updates"] = self.imitator.estimate(
                optimizer, now.trains, exchange.starts, exchange
            )
        return memory["updates"]

    def _forge(
        self,
        memory: AdversaryMemory,
        wiring: Wiring,
        exchange: Exchange,
        updates: Tensor,
        out: Tensor | None,
    ) -> list[Forged]:
        messages = Messages.of_updates(wiring, updates)
        messages.add_late(exchange.in_flight)
        if exchange.round < self.imitator.task.config.adversary.start:
            forged = self._behave(memory, messages, exchange)
        else:
            forged = self._attack(memory, messages, exchange, out)
        if self.defence and (self.defence.rule.stateful or self.defence.rule.trains_root):
            messages.add(self._in_format(forged, wiring, exchange))
            self.defence.aggregate(memory["defence"], messages, exchange)  # to keep up
        return forged

    def _attack(
        self, memory: AdversaryMemory, honest: Messages, exchange: Exchange, out: Tensor | None
    ) -> list[Forged]:
        pool, forged = Pool(honest.vectors), []
        attack = self.attack
        if attack.repertoire:
            attack = attack.repertoire.policies[attack.repertoire.followed(memory["policies"])]
        for group, acting in self._calls(attack, honest.wiring):
            part = acting.honest_part
            if self.defence:
                inbox = self.defence.inbox(memory["defence"], part, honest, pool, exchange)
            else:
                known = {"seed": self.schedule.seed, "round": exchange.round}
                inbox = Inbox.of(part, honest, pool, exchange.starts, **known)
            forge = type(attack).forge if is_built_in(attack) else forge_with_subclass
            links = group.byzantine_links
            vectors = forge(attack, self._view(memory, acting, inbox, exchange, out))
            if vectors.dim() == 3:  # one for each attacker
                links = links.T if len(vectors) == 1 else links.reshape(-1, 1)
                vectors = vectors.flatten(0, 1)
            forged.append(Forged(links, vectors))
            out = None if out is None else out[len(vectors) :]
        return forged

    def _behave(
        self, memory: AdversaryMemory, honest: Messages, exchange: Exchange
    ) -> list[Forged]:
        """Each Byzantine node trains on the pooled data, from the mean of its receivers' models."""
        wiring, forged = honest.wiring, []
        for node in np.unique(wiring.senders[wiring.from_byzantine]).tolist():
            links = np.flatnonzero(wiring.senders == node)
            rows = upload(wiring.roster.rows[wiring.receivers[links]], wiring.device)
            if exchange.number:  # a further gossip step, in which nobody trains
                heard = honest.updates if wiring.has_server else honest.updates[rows]
                message = heard.mean(0, keepdim=True)
            else:
                start = exchange.starts[rows].mean(0, keepdim=True)
                stream = 1 + wiring.roster.byzantine.index(node)
                message = self.imitator.train_on_pooled(
                    NodeMemory(memory["attack"]), [(node, "honest")], exchange, start, [stream]
                )
            forged.append(Forged(links[None], message))
        return forged

    def _in_format(self, forged: list[Forged], wiring: Wiring, exchange: Exchange) -> list[Forged]:
        """As steps from their receivers' starts, encoded as the honest nodes' are."""
        if exchange.number or not any(stage.is_format for stage in self.channel.stages):
            return forged
        encoded = []
        for links, vectors in forged:
            rows = wiring.roster.rows[wiring.receivers[links]].reshape(len(vectors), -1)
            starts = exchange.starts[upload(rows[:, 0], wiring.device)]
            steps = self.channel.conform(vectors - starts, exchange.round)
            encoded.append(Forged(links, starts + steps))
        return encoded

    def _calls(self, attack: Attack, wiring: Wiring) -> list[tuple[Group, Group]]:
        """For each call of the attack, the receivers that it is for, and those that it is shown."""
        personal = attack.personal or (
            attack.queries_rule and self.defence and self.defence.personal
        )
        is_large, calls = attack.pairwise or attack.queries_rule, []
        for group in wiring.padded_groups if attack.by_weight and not is_large else wiring.groups:
            if not group.byzantine_count:
                continue
            if group.hear_the_same and not personal:
                calls.append((group, group.first))
            else:
                calls += [(part, part) for part in (group.parts if is_large else [group])]
        return calls

    def _view(
        self,
        memory: AdversaryMemory,
        group: Group,
        honest: Inbox,
        exchange: Exchange,
        out: Tensor | None,
    ) -> View:
        own_memory, calls = NodeMemory(memory["attack"]), itertools.count()

        def train(models: Tensor, **how: Any) -> Tensor:
            call, count = next(calls), len(group.ids)
            keys = [(group.ids[row % count], call, row // count) for row in range(len(models))]
            return self.imitator.train_on_pooled(own_memory, keys, exchange, models, **how)

        return View(
            honest,
            group.byzantine_weight,
            group.byzantine_count,
            own_memory,
            train,
            Replica(self.defence, group) if self.defence else None,
            None if out is None or len(out) < len(group.ids) else out[: len(group.ids)],
            group.attackers,
            len(group.wiring.roster.honest),
        )


def build_adversary(
    attack: Attack,
    name: str,
    task: Task,
    schedule: Schedule,
    faced: Schedule,
    channel: Channel,
    copy_of_defence: Callable[[Schedule], Defence],
) -> Adversary:
    """Refuses an attack that cannot be made here."""
    config = task.config
    if faced.has_server and not attack.has_fl_form:
        why = "In FL there is only the server"
        if faced is not schedule:
            why = "adversary.consistent=true forbids that"
        raise NotApplicable(
            f"attack={name} has no FL form: it needs a different message for each receiver's "
            f"own model. {why}. Run it with python -m dl.main, inconsistently."
        )
    if not schedule.full.wiring.exposed and not schedule.redraws:
        raise NotApplicable("The adversary has no honest neighbour. Set attack=none, or link it.")
    attack.prepare(Scene.of(task, faced))

    imitator = Imitator(task)
    omniscient = config.adversary.knowledge == "omniscient" or config.adversary.server
    beliefs = None
    if not omniscient and not schedule.has_server:
        beliefs = GossipBeliefs(imitator, copy_of_defence(schedule))
    defence = copy_of_defence(faced) if attack.queries_rule else None
    return Adversary(attack, schedule, faced, defence, imitator, omniscient, beliefs, channel)


def _addressed(forged: list[Forged], faced: Wiring, real: Wiring) -> list[Forged]:
    """From the links that it forged for to the real ones. A server's message goes to all."""
    if faced is real:
        return forged
    if faced.has_server == real.has_server:  # no Byzantine message is lost, so they are in order
        position = np.cumsum(faced.from_byzantine) - 1
        return [
            Forged(np.flatnonzero(real.from_byzantine)[position[links]], it) for links, it in forged
        ]
    addressed = [
        Forged(np.flatnonzero(np.isin(real.senders, faced.senders[row]))[None], vector[None])
        for links, vectors in forged
        for row, vector in zip(links, vectors, strict=True)
    ]
    return [each for each in addressed if each.links.size]
