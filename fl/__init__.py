"""Federated learning, as a Flower application."""

from common.compute.process import environment

# Flower reads these when it is first imported.
with environment(FLWR_TELEMETRY_ENABLED="0", GRPC_VERBOSITY="error"):
    import flwr.supercore.telemetry  # noqa: F401

    from common.run.loop import runner_of
    from fl.plan import FederatedPlan
    from fl.strategy import RobustStrategy

run = runner_of(FederatedPlan)

__all__ = ["FederatedPlan", "RobustStrategy", "run"]
