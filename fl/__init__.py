"""Federated learning, as a Flower application."""

from common.compute.process import environment

# Flower reads these when it is first imported.
with environment(FLWR_TELEMETRY_ENABLED="0", GRPC_VERBOSITY="error"):
    import flwr.supercore.telemetry  # noqa: F401

    from fl.runner import Federation
    from fl.strategy import RobustStrategy

run = Federation.run

__all__ = ["Federation", "RobustStrategy", "run"]
