"""A sweep's runs side by side on this machine, each worker taking the next."""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from common.compute import hardware
from common.errors import WorkFailed
from common.files import StorageError
from common.run.loop import OnRound

log = logging.getLogger("fldl")

Cell = Callable[[int | None, OnRound], dict[str, Any]]
"""Runs on the GPU with the given number, if any, and returns its outcome."""
OnDone = Callable[[int, dict[str, Any]], None]

_SECONDS_BETWEEN_REPORTS = 0.1


def can_fork() -> bool:
    """A forked worker starts at once. Beside a GPU, autograd has threads that would be lost."""
    return sys.platform == "linux" and not torch.accelerator.is_available()


def run_in_processes(
    cells: Sequence[Cell],
    workers: int,
    threads: int,
    gpus: int,
    on_round: Callable[[int, int], None],
    on_done: OnDone,
) -> None:
    """Both callbacks are given a cell's number. On any exception, the runs save and stop."""
    waiting = iter(range(len(cells)))
    processes: dict[Connection, Any] = {}
    running: dict[Connection, int] = {}
    gpu_of: dict[Connection, int | None] = {}

    def hand_out(pipe: Connection) -> None:
        pipe.send(number := next(waiting, None))
        if number is not None:
            running[pipe] = number

    def add_worker(gpu: int | None) -> None:
        pipe, process = _start(_Worker(cells, threads, gpu))
        processes[pipe], gpu_of[pipe] = process, gpu
        hand_out(pipe)

    try:
        for worker in range(workers):
            add_worker(worker % gpus if gpus else None)
        while running:
            for pipe in wait(running):
                assert isinstance(pipe, Connection)
                match _next_report(pipe):
                    case "round", round:
                        on_round(running[pipe], round)
                    case "log", level, text:
                        log.log(level, "%s", text)
                    case "done", outcome:
                        number = running.pop(pipe)
                        hand_out(pipe)
                        on_done(number, outcome)
                    case "stop", stop:
                        raise stop
                    case _:
                        on_done(running.pop(pipe), {"crash": _cause_of_death(processes.pop(pipe))})
                        add_worker(gpu_of[pipe])
    finally:
        _stop(processes)


class _Worker(logging.Handler):
    """It also passes the run's log on to the process that shows it."""

    def __init__(self, cells: Sequence[Cell], threads: int, gpu: int | None) -> None:
        self._cells, self._threads, self._gpu, self._parent = cells, threads, gpu, os.getpid()

    def __call__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._reported_at = pipe, 0.0
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # not through the parent's bar
        log.handlers, log.propagate = [self], False
        log.setLevel(logging.INFO)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        hardware.recycle_large_blocks()
        torch.set_num_threads(self._threads)
        with contextlib.suppress(OSError, EOFError, KeyboardInterrupt):  # the parent has gone
            try:
                for number in self._numbers():
                    pipe.send(("done", self._cells[number](self._gpu, self._report)))
            except (StorageError, KeyboardInterrupt) as stop:  # which end the whole sweep
                pipe.send(("stop", stop))

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send(("log", record.levelno, record.getMessage()))

    def _numbers(self) -> Iterator[int]:
        while os.getppid() == self._parent:
            if self._pipe.poll(_SECONDS_BETWEEN_REPORTS):
                if (number := self._pipe.recv()) is None:
                    return
                yield number

    def _report(self, round: int, _: float | None) -> bool:
        if time.monotonic() - self._reported_at < _SECONDS_BETWEEN_REPORTS:
            return False
        if os.getppid() != self._parent or self._pipe.poll():
            return True
        self._pipe.send(("round", round))
        self._reported_at = time.monotonic()
        return False


def _start(worker: _Worker) -> tuple[Connection, Any]:
    from joblib.externals.loky.backend import get_context  # which can send any function

    context = multiprocessing.get_context("fork") if can_fork() else get_context("loky")
    ours, theirs = context.Pipe()
    process = context.Process(target=worker, args=(theirs,))
    failures: list[Exception] = []

    def start() -> None:
        try:
            process.start()
        except Exception as error:
            failures.append(error)

    # From a new thread: a copy of one that has used OpenMP would wait for ever for its helpers.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        starter = threading.Thread(target=start)
        starter.start()
        starter.join()
    theirs.close()
    if failures:
        raise WorkFailed(f"A worker cannot start ({failures[0]}). Set workers=1.")
    return ours, process


def _next_report(pipe: Connection) -> tuple:
    """Empty if the worker has died."""
    try:
        return pipe.recv()
    except EOFError, OSError:
        return ()


def _cause_of_death(process: Any) -> str:
    process.join()
    hint = " If memory ran out, set workers=1." if process.exitcode == -9 else ""
    return f"Its process died with exit code {process.exitcode}.{hint}"


def _stop(processes: dict[Connection, Any]) -> None:
    """Waits for their checkpoints, unless it is interrupted itself."""
    try:
        for pipe in processes:
            with contextlib.suppress(OSError):
                pipe.send(None)
        for pipe in processes:
            while _next_report(pipe):  # or a worker could block on a full pipe
                pass
    except KeyboardInterrupt:
        for process in processes.values():
            process.terminate()
        raise
    finally:
        for process in processes.values():
            process.join()
