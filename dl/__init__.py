"""Decentralized learning: gossip on a graph."""

import sys
from pathlib import Path

# A `common` folder of the user's must not hide ours.
_first, _ours = Path(sys.path[0]).resolve(), Path(__file__).resolve().parents[1]
if _first != _ours and (_first / "common").is_dir():
    sys.path.insert(0, str(_ours))

from common.compute.process import importing

with importing():
    from common.run.loop import runner_of
    from dl.plan import GossipPlan

run = runner_of(GossipPlan)

__all__ = ["GossipPlan", "run"]
