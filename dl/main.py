"""Gossip learning under a Byzantine adversary."""

from common.cli.entry import run_main
from dl import GossipPlan

if __name__ == "__main__":
    run_main(GossipPlan, __doc__)
