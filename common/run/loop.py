"""Runs one plan to its stored result: reused if it is there, resumed if it was interrupted."""

import contextlib
import logging
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import filelock
import safetensors.torch
import torch

from common.compute import hardware
from common.errors import NotApplicable, exit_as_failure
from common.files import StorageError
from common.inputs import Changed
from common.run.plan import Plan
from common.run.recorder import Recorder
from common.run.simulation import Simulation
from common.store import checkpoint
from common.store.results import (
    SCORED,
    Damaged,
    Result,
    model_file,
    read_result,
    require_whole,
    write_result,
)

log = logging.getLogger("fldl")

OnRound = Callable[[int, float | None], None]
"""Told the rounds done, and the mean accuracy if that round was evaluated."""


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def stored_result(plan: Plan) -> Result | None:
    """A result that need not be computed again."""
    with contextlib.suppress(Damaged):  # `run` says so when it replaces it
        return _whole_result(plan)
    return None


def run(
    plan: Plan, on_round: OnRound | None = None, simulation: Simulation | None = None
) -> Result:
    """Bad input raises an InputError and writes nothing. A failure is recorded, then raised."""
    if result := stored_result(plan):
        return result
    simulation = simulation or plan.simulation()
    plan.require_unchanged()
    with _exclusive(plan):
        try:
            if result := _whole_result(plan):  # by the process that held the lock
                return result
        except Damaged as damage:
            log.warning("%s Running it again.", damage)
        try:
            with hardware.computing_on(plan.device), exit_as_failure():
                return _Run(simulation, on_round).to_the_end()
        except StorageError:
            raise
        except Exception as error:
            record_failure(plan, error)
            raise


def _whole_result(plan: Plan) -> Result | None:
    result = read_result(plan.folder)
    if result is None or result.status not in SCORED:
        return None
    models = [model_file(name) for name in plan.roster.honest_names if plan.config.save_models]
    if not all(name in result.summary["checksums"] for name in models):
        return None
    require_whole(result, ["config.yaml", "run.json", *models])
    return result


def record_failure(plan: Plan, error: Exception) -> Result:
    if isinstance(error, NotApplicable):
        summary = {"status": "not_applicable", "reason": str(error)}
    else:
        summary = {"status": "failed", "reason": f"{type(error).__name__}: {error}"}
        summary["traceback"] = "".join(traceback.format_exception(error))
    with contextlib.suppress(Damaged):
        # A rerun for the models, or another command with this identity, must not cost a result.
        if (old := read_result(plan.folder)) and old.status in SCORED:
            return Result(plan.folder, summary, old.run)
    return write_result(plan, summary)


class _Run:
    def __init__(self, simulation: Simulation, on_round: OnRound | None) -> None:
        self._simulation, self._plan, self._on_round = simulation, simulation.plan, on_round
        self._recorder = Recorder(simulation)
        self._checkpoint = self._plan.folder / "checkpoint.safetensors"
        self._can_checkpoint = True
        self._signals: list[int] = []

    def to_the_end(self) -> Result:
        plan, simulation, recorder = self._plan, self._simulation, self._recorder
        self._resume()
        with _noting_signals(self._signals):
            simulation.host(self._play_rounds)
        if self._signals and recorder.rounds < plan.config.rounds:
            raise Interrupted(self._signals[0])
        try:
            plan.require_unchanged()
        except Changed:
            self._checkpoint.unlink(missing_ok=True)
            raise
        edges = simulation.wiring_in(recorder.rounds - 1).edges
        models = self._model_files() if plan.config.save_models else ()
        result = write_result(plan, recorder.summary(), recorder.state["rows"], edges, models)
        for leftover in (self._checkpoint, *plan.folder.glob(".*.partial")):
            leftover.unlink(missing_ok=True)
        if self._signals:
            raise Interrupted(self._signals[0])
        return result

    def _model_files(self) -> Iterator[tuple[str, bytes]]:
        simulation = self._simulation
        steps = self._recorder.rounds * simulation.config.train.local_steps
        for name, row in zip(simulation.roster.honest_names, simulation.models, strict=True):
            state = simulation.task.model.state_dict(row, steps)
            yield model_file(name), safetensors.torch.save(state)

    def _play_rounds(self) -> None:
        simulation, recorder, config = self._simulation, self._recorder, self._plan.config
        saved_at = clock = time.perf_counter()
        untimed = 0
        for round in range(recorder.rounds, config.rounds):
            due = recorder.count_round(simulation.play(round))
            saving = (
                bool(self._signals) or time.perf_counter() - saved_at >= config.checkpoint_seconds
            )
            untimed += 1
            # A GPU runs behind the host, so its rounds are timed when the host must wait anyway.
            if simulation.models.is_cpu or due or saving:
                if simulation.models.is_cuda:
                    torch.cuda.synchronize(self._plan.device)
                recorder.state["seconds"] += [(time.perf_counter() - clock) / untimed] * untimed
                untimed, clock = 0, time.perf_counter()
            accuracy = None
            if due:
                rows = recorder.evaluate()
                accuracy = sum(row["accuracy"] for row in rows) / len(rows)
                recorder.state["evaluating"] += time.perf_counter() - clock
                if recorder.beyond_recovery():
                    return
            if saving and recorder.rounds < config.rounds:
                self._save()
                saved_at = time.perf_counter()
                if self._signals:
                    return
            if self._on_round:
                self._on_round(recorder.rounds, accuracy)
            if not untimed:
                clock = time.perf_counter()

    def _save(self) -> None:
        if not self._can_checkpoint:
            return
        try:
            state = {"simulation": self._simulation.state(), "recorder": self._recorder.state}
            checkpoint.save(self._checkpoint, state | {"models": self._simulation.models})
        except checkpoint.Unsaveable as error:
            self._can_checkpoint = False
            log.warning(
                "No checkpoints: the run's state holds %s. If stopped, it starts over.", error
            )

    def _resume(self) -> None:
        if not self._checkpoint.exists():
            return
        try:
            saved: dict[str, Any] = checkpoint.load(self._checkpoint, self._plan.device)
        except Damaged as damage:
            log.warning("%s Starting this run over.", damage)
            return
        self._simulation.restore(saved["models"], saved["simulation"])
        self._recorder.state = saved["recorder"]
        log.info("Resuming from round %d.", self._recorder.rounds)


@contextlib.contextmanager
def _exclusive(plan: Plan) -> Iterator[None]:
    lock = filelock.FileLock(plan.folder / ".lock")
    try:
        plan.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            log.info("Another process is running %s. Waiting for its result.", plan.folder.name)
            lock.acquire()
    except OSError as error:
        raise StorageError.of(plan.folder, error) from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _noting_signals(received: list[int]) -> Iterator[None]:
    """Let the round end and be saved on the first Ctrl-C or SIGTERM. A second one stops at once."""

    def note(number: int, _: Any) -> None:
        received.append(number)
        if len(received) > 1:
            raise Interrupted(number)

    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
