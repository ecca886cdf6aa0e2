"""The same apps on Flower's own simulation engine, which runs the clients as Ray actors."""

import importlib.util
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore import telemetry

from common.compute.process import attribute_set, quiet_ray
from common.errors import InputError

_SECONDS_TO_CONNECT = 120


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise InputError("runtime=ray needs Ray. In the checkout: pip install '.[ray]'")


def simulate(
    serve: Callable[[Grid], None], clients: ClientApp, nodes: int, device: torch.device
) -> None:
    from flwr.simulation import run_simulation

    server = ServerApp()
    failures: list[Exception] = []

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        vars(grid)["pull_interval"] = 0.005  # Flower's 0.1 s would be most of a round
        deadline = time.monotonic() + _SECONDS_TO_CONNECT
        try:
            while len(list(grid.get_node_ids())) < nodes:  # the engine starts the server first
                if time.monotonic() > deadline:
                    raise RuntimeError("Flower's simulation engine did not start its nodes.")
                time.sleep(0.05)
            serve(grid)
        except Exception as error:  # the engine can lose an exception raised in its thread
            failures.append(error)

    cores = torch.get_num_threads()
    gpu_share = min(1.0, torch.cuda.device_count() / cores) if device.type == "cuda" else 0.0
    with (
        quiet_ray() as arguments,
        attribute_set(telemetry, "FLWR_TELEMETRY_ENABLED", "0"),
        warnings.catch_warnings(action="ignore", category=FutureWarning),
    ):
        backend: dict[str, Any] = {
            "client_resources": {"num_cpus": 1, "num_gpus": gpu_share},
            "init_args": {"num_cpus": cores, **arguments},
        }
        run_simulation(server, clients, nodes, backend_config=backend)
    if failures:
        raise failures[0]
