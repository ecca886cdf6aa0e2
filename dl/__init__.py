"""Decentralized learning: gossip on a graph."""

from common.run.loop import runner_of
from dl.plan import GossipPlan

run = runner_of(GossipPlan)

__all__ = ["GossipPlan", "run"]
