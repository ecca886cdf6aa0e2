"""Gossip: every honest node trains, hears its neighbours, and aggregates for itself."""

from functools import cached_property
from typing import Any

import networkx as nx
from torch import Tensor

from common.learning.training import Trainer
from common.network.wiring import Wiring
from common.run.plan import Plan
from common.run.simulation import Simulation
from dl.graph import build_graph, wiring_of
from dl.topologies import TOPOLOGIES


class Gossip(Simulation):
    setting = "dl"
    catalog = TOPOLOGIES

    def play(self, round: int) -> Tensor | None:
        wiring, starts = self.wiring_in(round), self.models
        messages = starts.new_empty(len(starts) + len(wiring.exposed), starts.shape[1])
        updates, room = messages[: len(starts)], messages[len(starts) :]
        self._trainer.train(starts, self.momentum, round, out=updates)
        forged = self.adversary.forge(round, starts, updates, room) if self.adversary else {}
        models, accepted = self.defence.exchange(wiring, messages, starts, forged, round)
        self.models = self.task.model.layout.with_valid_variances(models, starts)
        return accepted

    @classmethod
    def settle(cls, plan: Plan, settings: dict[str, Any]) -> dict[str, Any]:
        threat = plan.config.adversary
        file = plan.graph_file
        settings["topology"] = (
            {"name": "file", "checksum": file.checksum} if file else plan.transport.settings()
        )
        if plan.attacked:
            links = threat.links if isinstance(threat.links, str) else sorted(set(threat.links))
            settings["adversary"] |= {"links": links, "consistent": threat.consistent}
        elif plan.roster.byzantine:  # only whether the absent nodes leave their seats empty matters
            settings["adversary"]["links"] = "graph" if isinstance(threat.links, str) else []
        return settings

    def wire(self) -> tuple[Wiring, Wiring]:
        honest = self.graph.copy()
        honest.remove_nodes_from(self.roster.byzantine)
        return wiring_of(self.graph, self.plan), wiring_of(honest, self.plan)

    @cached_property
    def graph(self) -> nx.Graph:
        return build_graph(self.plan)

    @cached_property
    def _trainer(self) -> Trainer:
        return self.task.honest_trainer()
