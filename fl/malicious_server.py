"""FL in which the server is the adversary, and sends each client a model of its own."""

import dataclasses

import numpy as np
from flwr.app import Message, RecordDict

from common.aggregators import Mean
from common.aggregators.defence import Aggregate, Defence
from common.network.exchange import Exchange
from common.network.messages import Messages
from common.network.roster import Roster
from common.network.schedule import Schedule
from common.network.wiring import Links
from common.run.state import State
from fl.federation import Federation
from fl.grid import node_at
from fl.records import to_record

ADOPT = Defence(Mean())
_NEXT_TO_NOTHING = 1e-12


def downlink_of(schedule: Schedule, sizes: np.ndarray, start: int) -> Schedule:
    """The clients as an attack sees them: each adopts one Byzantine message, the server's.

    The honest updates are among its inputs, so that the attack knows them, but weigh nothing.
    """
    roster, honest = schedule.roster, np.array(schedule.roster.honest)
    senders = np.append(honest, roster.server)
    strengths = np.append(sizes[honest] / sizes.sum() * _NEXT_TO_NOTHING, 1)
    return dataclasses.replace(
        schedule,
        roster=Roster((*roster.names, "server"), (*roster.byzantine, roster.server)),
        links=Links(
            honest.repeat(len(senders)),
            np.tile(senders, len(honest)),
            np.tile(strengths, len(honest)),
        ),
        adversary_joins=start,
        adversary_sampled=False,
    )


class MaliciousServer(Federation):
    def _train_and_aggregate(self, state: State) -> list[Aggregate]:
        assert self.adversary is not None
        if not self.adversary.schedule.is_attacked(state.round):
            return super()._train_and_aggregate(state)
        grid, ranks, downlink = self._grid(state), self.schedule.roster.ranks, []
        for address in grid.get_node_ids():
            model = to_record(state.models[ranks[node_at(address)]])
            downlink.append(Message(RecordDict({"arrays": model}), address, "train"))
        grid.send_and_receive(downlink)
        (updates,), exchange = self._updates(state, grid), Exchange(state.round, state.models)
        messages = Messages.of_updates(self.adversary.schedule[state.round].wiring, updates)
        messages.add(self.adversary.forge(state.tracks[0].adversary, exchange, updates))
        return [ADOPT.aggregate({}, messages, exchange)]
