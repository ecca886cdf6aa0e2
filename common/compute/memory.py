"""How much memory a run may still take, so that it is refused rather than killed halfway."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from common.errors import InputError

# By cgroup version: the folder, the files of the limit and of the usage, and the part of that
# usage which is only cached files.
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(0, min([psutil.virtual_memory().available, *left_in_cgroups(), *_left_in_slurm()]))


def require_memory(needed: float, device: torch.device, what: str, fix: str) -> None:
    if needed > (free := free_memory(device)):
        raise InputError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB "
            f"is free. {fix}"
        )


def left_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """Under each limit of a container or a batch job, from this process's group upwards."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, cached = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            with contextlib.suppress(OSError, ValueError):  # no such level, or no limit on it
                words = (folder / "memory.stat").read_text().split()
                used = int((folder / usage).read_text()) - int(words[words.index(cached) + 1])
                yield int((folder / limit).read_text()) - used


def _left_in_slurm() -> Iterator[int]:
    """Slurm may enforce its limit without a cgroup."""
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := per_node or per_cpu * cpus:
        yield megabytes * 2**20 - psutil.Process().memory_info().rss
