"""Devices and threads, and torch's global switches for the time of a run."""

import contextlib
import ctypes
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch

from common.compute.process import attribute_set
from common.compute.tables import release_tables
from common.errors import InputError
from common.streams import seeded_globals

_pools: dict[int, ThreadPoolExecutor] = {}
_cores: ContextVar[int | None] = ContextVar("cores", default=None)


def device_named(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(name)


def is_here(device: torch.device) -> bool:
    return device.type != "cuda" or (device.index or 0) < torch.cuda.device_count()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }


@contextlib.contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Repeatable float32 arithmetic, whatever the caller has set. It all comes back afterwards."""
    if not is_here(device):
        raise InputError(f"device={device}, but torch sees no such GPU. Use device=cpu.")
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":  # only the current GPU's generator is seeded
            stack.enter_context(torch.cuda.device(device))
        _turn_off_tf32(stack)
        stack.enter_context(attribute_set(torch.backends.cudnn, "deterministic", True))
        stack.enter_context(attribute_set(torch.backends.cudnn, "benchmark", False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(seeded_globals(0, "run"))
        stack.callback(_stop_workers)
        stack.callback(release_tables)
        yield


def _turn_off_tf32(stack: contextlib.ExitStack) -> None:
    backends: Any = torch.backends
    products = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    products += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    for product in products:
        stack.callback(setattr, product, "fp32_precision", product.fp32_precision)
    # The older switches must agree. They cannot be read if the caller has used the newer ones.
    with contextlib.suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with contextlib.suppress(RuntimeError):
        stack.enter_context(attribute_set(backends.cudnn, "allow_tf32", False))
    for product in products:
        product.fp32_precision = "ieee"


def recycle_large_blocks() -> None:
    """Spares a round its page faults. glibc cannot undo it, so it is for our own processes only."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        for parameter, value in {trim_threshold: 2**31 - 1, mmap_max: 0, arena_max: 1}.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def return_free_memory() -> None:
    """What a large step has left in the heap, in pieces that later ones cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cores() -> int:
    """How many this thread may keep busy."""
    return _cores.get() or torch.get_num_threads()


@contextlib.contextmanager
def threads_limited(count: int, *, in_all: bool) -> Iterator[None]:
    """For each operation. `on_all_cores`, which rounds alike on any number, only if `in_all`."""
    before, token = torch.get_num_threads(), _cores.set(min(cores(), count) if in_all else cores())
    torch.set_num_threads(min(before, count))
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _cores.reset(token)


def on_all_cores[Item, Output](
    work: Callable[[Item], Output], items: Sequence[Item]
) -> list[Output]:
    """Map with one single-threaded worker a core, which beats all cores sharing each operation."""
    count = cores()
    if count == 1 or len(items) == 1:
        return [work(item) for item in items]
    if count not in _pools:
        _pools[count] = _start_workers(count)
    return list(_pools[count].map(work, items))


def _start_workers(count: int) -> ThreadPoolExecutor:
    started, before = threading.Barrier(count), torch.get_num_threads()

    def go_single_threaded(_: int) -> None:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(1)
        started.wait()

    pool = ThreadPoolExecutor(count)
    list(pool.map(go_single_threaded, range(count)))
    torch.set_num_threads(before)  # the workers also changed the default for future threads
    return pool


def _stop_workers() -> None:
    while _pools:
        _pools.popitem()[1].shutdown()
