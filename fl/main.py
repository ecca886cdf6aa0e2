"""Federated learning on Flower under a Byzantine adversary."""

from common.cli.entry import run_main
from fl import FederatedPlan

if __name__ == "__main__":
    run_main(FederatedPlan, __doc__)
