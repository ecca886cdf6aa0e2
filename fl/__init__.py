"""Federated learning, as a Flower application."""

import sys
from pathlib import Path

# A `common` folder of the user's must not hide ours.
if Path(sys.path[0], "common").is_dir() and not Path(sys.path[0]).samefile(
    Path(__file__).parents[1]
):
    sys.path.insert(0, str(Path(__file__).parents[1]))

from common.compute.process import environment

# Flower reads these when it is first imported.
with environment(FLWR_TELEMETRY_ENABLED="0", GRPC_VERBOSITY="error"):
    import flwr.supercore.telemetry  # noqa: F401

    from common.run.loop import runner_of
    from fl.plan import FederatedPlan
    from fl.strategy import RobustStrategy

run = runner_of(FederatedPlan)

__all__ = ["FederatedPlan", "RobustStrategy", "run"]
