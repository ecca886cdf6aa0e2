"""How many of a sweep's runs this machine takes at once."""

import multiprocessing
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from common.compute.memory import free_memory
from common.run.demand import Demand
from common.run.plan import Plan
from common.run.processes import can_fork

_SECONDS_WORTH_A_NEW_PROCESS = 20  # which must import torch and load the data
_BYTES_OF_A_FORK, _BYTES_OF_A_NEW_PROCESS = 3e8, 1.5e9


class Shift(NamedTuple):
    """Runs that share the machine. One worker is this process itself."""

    plans: list[Plan]
    workers: int
    threads: int


def share_out(demands: Mapping[Plan, Demand], asked: int | None) -> list[Shift]:
    """Unless a number of workers is asked for, each run gets the threads that it has alone."""
    from joblib import cpu_count  # which knows a container's quota

    cores, by_workers = min(torch.get_num_threads(), cpu_count()), defaultdict(list)
    for plan, demand in demands.items():
        fitting = max(1, cores // demand.threads) if plan.device.type == "cpu" else 1
        by_workers[1 if plan.config.runtime == "ray" else asked or fitting].append(plan)
    shifts = []
    for workers, plans in by_workers.items():
        workers = min(workers, asked or _worth_starting([demands[it] for it in plans]), len(plans))
        shifts.append(Shift(plans, workers, max(1, cores // workers)))
    return shifts


def _worth_starting(demands: list[Demand]) -> int:
    if multiprocessing.current_process().daemon:  # such as a pool's worker, which may start none
        return 1
    if not can_fork() and sum(it.seconds for it in demands) < _SECONDS_WORTH_A_NEW_PROCESS:
        return 1
    own = _BYTES_OF_A_FORK if can_fork() else _BYTES_OF_A_NEW_PROCESS
    each = own + 1.5 * max(demand.bytes for demand in demands)
    return max(1, int(free_memory(torch.device("cpu")) / each))
