"""Gossip: every honest node trains, hears its neighbours, and aggregates for itself."""

from common.aggregators.defence import Aggregate
from common.network.messages import Messages
from common.run.simulation import Simulation
from common.run.state import State


class Gossip(Simulation):
    def _train_and_aggregate(self, state: State) -> Aggregate:
        round, starts = state.round, state.models
        messages = Messages.blank(self.schedule[round].wiring, like=starts)
        updates = self.trainer.train(starts, state.optimizer, round, out=messages.updates)
        updates = self.channel.send(starts, updates, state.channel, round)
        if self.adversary:
            forged = self.adversary.forge(state.adversary, round, starts, updates, messages.spare)
            messages.add(forged)
        return self.defence.aggregate(state.defence, messages, starts, round)
