"""Federated learning, as a Flower application."""

import sys
from pathlib import Path

# A `common` folder of the user's must not hide ours.
_first, _ours = Path(sys.path[0]).resolve(), Path(__file__).resolve().parents[1]
if _first != _ours and (_first / "common").is_dir():
    sys.path.insert(0, str(_ours))

from common.compute.process import environment, importing

# Flower reads these when it is first imported.
with environment(FLWR_TELEMETRY_ENABLED="0", GRPC_VERBOSITY="error"), importing():
    import flwr.supercore.telemetry  # noqa: F401

    from common.run.loop import runner_of
    from fl.plan import FederatedPlan
    from fl.strategy import RobustStrategy

run = runner_of(FederatedPlan)

__all__ = ["FederatedPlan", "RobustStrategy", "run"]
