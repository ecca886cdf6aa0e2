"""Decentralized learning: gossip on a graph."""

import sys
from pathlib import Path

# A `common` folder of the user's must not hide ours.
if Path(sys.path[0], "common").is_dir() and not Path(sys.path[0]).samefile(
    Path(__file__).parents[1]
):
    sys.path.insert(0, str(Path(__file__).parents[1]))

from common.run.loop import runner_of
from dl.plan import GossipPlan

run = runner_of(GossipPlan)

__all__ = ["GossipPlan", "run"]
