"""Gossip: every honest node trains, hears its neighbours, and aggregates for itself.

Around a server it is FL without Flower, which is how an adversary imagines that.
"""

import dataclasses

from common.aggregators.defence import Aggregate
from common.network.exchange import Exchange
from common.network.messages import Messages
from common.run.simulation import Simulation
from common.run.state import State, Track


class Gossip(Simulation):
    def _train_and_aggregate(self, state: State) -> list[Aggregate]:
        round, starts = self.schedule[state.round], [track.values for track in state.tracks]
        first = Messages.blank(round.wiring, like=state.models)
        updates = self.local_update(state, starts, self.trainer, round.trains, out=first.updates)
        outboxes = [first, *(Messages.of_updates(round.wiring, it) for it in updates[1:])]
        return [self._gossip(state, *each) for each in zip(state.tracks, outboxes, strict=True)]

    def _gossip(self, state: State, track: Track, messages: Messages) -> Aggregate:
        receivers = slice(1 if messages.wiring.has_server else None)
        starts, models = track.values[receivers], state.models[receivers]
        exchange = self.exchange_of(track, state.round, starts, models)
        messages.add_late(track.in_flight)
        self.keep_in_flight(track, messages.updates)
        result = self._exchange(state, track, messages, exchange)
        for number in range(1, self.schedule.network.gossip_steps):
            wiring = self.schedule.exchange(exchange.round, number).wiring
            later = dataclasses.replace(exchange, number=number)
            result = self._exchange(state, track, Messages.of_updates(wiring, result.models), later)
        return result

    def _exchange(
        self, state: State, track: Track, messages: Messages, exchange: Exchange
    ) -> Aggregate:
        if self.adversary:
            known = self.adversary.as_known(exchange, state.tracks[0].adversary)
            forged = self.adversary.forge(track.adversary, known, messages.updates, messages.spare)
            messages.add(forged)
        models, accepted = self.defence.aggregate(track.defence, messages, exchange)
        return Aggregate(models.expand_as(track.values), accepted)
