"""Runs one plan to its stored result: reused if it is there, resumed if it was interrupted."""

import contextlib
import logging
import signal
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import filelock
import safetensors.torch

from common.catalog import is_plain
from common.compute import hardware
from common.config import Config
from common.data.delimited import csv_text, table_of
from common.errors import NotApplicable, exit_as_failure
from common.files import StorageError, json_text, plain
from common.inputs import Changed
from common.run.demand import Demand
from common.run.plan import Plan
from common.run.recorder import History, Recorder
from common.run.saved_model import description_of
from common.run.simulation import Simulation
from common.run.state import State
from common.store import checkpoint
from common.store.results import (
    CURVE_END,
    DESCRIPTION,
    SCORED,
    Damaged,
    Result,
    model_file,
    read_result,
    require_whole,
    write_result,
)

log = logging.getLogger("fldl")

OnRound = Callable[[int, float | None], bool | None]
"""Told the rounds done, and the mean score if that round was evaluated. True asks for a stop."""


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def stored_result(plan: Plan) -> Result | None:
    """A result that need not be computed again."""
    with contextlib.suppress(Damaged):  # `run` says so when it replaces it
        return _whole_result(plan)
    return None


def runner_of(kind: type[Plan]) -> Callable[..., Result]:
    def run_settings(
        config: Config | Mapping[str, Any] | None = None, /, **settings: Any
    ) -> Result:
        """One run from Python, with the command line's keys: `run(train={"lr": 0.1})`."""
        base = config if isinstance(config, Config) else Config.parse(config or {})
        with exit_as_failure():
            return run(kind(base.replace(settings)))

    return run_settings


def run(
    plan: Plan,
    on_round: OnRound | None = None,
    simulation: Simulation | None = None,
    in_sweep: bool = False,
) -> Result:
    """Bad input raises an InputError and writes nothing. A failure is recorded, then raised.

    In a sweep, which goes on, both are recorded and returned.
    """
    if result := stored_result(plan):
        return result
    has_begun = False
    try:
        with exit_as_failure(), hardware.computing_on(plan.device):
            simulation = simulation or plan.simulation()
            plan.require_unchanged()
            threads = Demand.of(simulation).threads
            with _exclusive(plan), hardware.threads_limited(threads, in_all=False):
                has_begun = True
                return _stored_meanwhile(plan) or _Loop(plan, simulation, on_round).to_the_end()
    except StorageError:
        raise
    except Exception as error:
        if in_sweep:
            return record_failure(plan, error)
        if has_begun:
            record_failure(plan, error)
        raise


def _stored_meanwhile(plan: Plan) -> Result | None:
    """By the process that held the lock."""
    try:
        return _whole_result(plan)
    except Damaged as damage:
        log.warning("%s Running it again.", damage)
        return None


def _whole_result(plan: Plan) -> Result | None:
    result = read_result(plan.folder)
    if result is None or result.status not in SCORED:
        return None
    models = [DESCRIPTION, *map(model_file, plan.roster.honest_names)]
    models = models if plan.config.save_models else []
    if not all(name in result.summary["checksums"] for name in models):
        return None
    curve_end = result.summary["checksums"].keys() & {CURVE_END}
    require_whole(result, ["config.yaml", "run.json", *curve_end, *models])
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
    return _store(plan, summary, {"edges": None, "hardware": None})


def _store(plan: Plan, summary: dict[str, Any], facts: dict[str, Any], *files: Any) -> Result:
    config = plain(plan.config.model_dump())
    for key in ("dataset", "partition", "model", "aggregator", "attack"):  # defaults may change
        options = getattr(plan, key).options.items()
        config[key] |= {name: it for name, it in options if is_plain(it) and it == plain(it)}
    run = {"settings": plan.settings, "names": plan.roster.names, **facts}
    return write_result(plan.folder, summary | {"oracle": plan.oracle}, config, run, *files)


class _Loop:
    """Plays the rounds, and evaluates and saves between them."""

    def __init__(self, plan: Plan, simulation: Simulation, on_round: OnRound | None) -> None:
        self._plan, self._simulation, self._on_round = plan, simulation, on_round
        self._checkpoint, self._can_checkpoint = plan.folder / "checkpoint.safetensors", True
        self._state, history = self._resumed() or (simulation.initial_state(), History())
        self._recorder = Recorder(plan, simulation, history)
        self._signals: list[int] = []

    def to_the_end(self) -> Result:
        plan = self._plan
        hardware.return_free_memory()  # the trial's
        with _noting_signals(self._signals):
            self._simulation.run(self._play_rounds)
        state = self._state
        if self._signals and state.round < plan.config.rounds:
            raise Interrupted(self._signals[0])
        try:
            plan.require_same_files()
        except Changed:
            self._checkpoint.unlink(missing_ok=True)
            raise
        edges = self._simulation.schedule[state.round - 1].wiring.edges
        facts = {"edges": edges, "hardware": hardware.describe(plan.device)}
        summary, rows = self._recorder.summary(state), self._recorder.history.rows
        result = _store(plan, summary, facts, rows, self._further_files())
        for leftover in (self._checkpoint, *plan.folder.glob(".*.partial")):
            leftover.unlink(missing_ok=True)
        if self._signals:
            raise Interrupted(self._signals[0])
        return result

    def _play_rounds(self, simulation: Simulation) -> None:
        config, recorder, history = self._plan.config, self._recorder, self._recorder.history
        saved_at = clock = time.perf_counter()
        while self._state.round < config.rounds:
            self._state = state = simulation.play(self._state, recycle=True)
            recorder.note_round(state)
            saving = self._signals or time.perf_counter() - saved_at >= config.checkpoint_seconds
            # A GPU runs behind the host, so its rounds are timed when the host must wait anyway.
            timed = state.models.is_cpu or saving or recorder.is_due(state)
            if timed:
                hardware.synchronize(self._plan.device)
                count = state.round - len(history.round_seconds)
                seconds = time.perf_counter() - clock
                history.round_seconds += [seconds / count] * count
                clock = time.perf_counter()
            score = None
            if recorder.is_due(state):
                score = statistics.fmean(row["score"] for row in recorder.evaluate(state))
                history.evaluation_seconds += time.perf_counter() - clock
                if recorder.beyond_recovery(state):
                    return
            if saving and state.round < config.rounds:
                self._save()
                saved_at = time.perf_counter()
                if self._signals:
                    return
            if self._on_round and self._on_round(state.round, score) is True:
                self._signals[:] = self._signals or [signal.SIGINT]
            if timed:
                clock = time.perf_counter()

    def _further_files(self) -> Iterator[tuple[str, bytes]]:
        if rows := self._recorder.history.curve_end:
            yield CURVE_END, csv_text(table_of(rows)).encode()
        if not self._plan.config.save_models:
            return
        model = self._simulation.task.model
        steps = self._state.round * self._simulation.task.steps_per_round
        for name, row in zip(self._plan.roster.honest_names, self._state.models, strict=True):
            yield model_file(name), safetensors.torch.save(model.state_dict(row, steps))
        yield DESCRIPTION, json_text(description_of(self._simulation.task.data)).encode()

    def _save(self) -> None:
        try:
            if self._can_checkpoint:
                checkpoint.save(
                    self._checkpoint, [self._state.as_dict(), vars(self._recorder.history)]
                )
        except checkpoint.Unsaveable as error:
            self._can_checkpoint = False
            log.warning(
                "No checkpoints: the run's state holds %s. If stopped, it starts over.", error
            )

    def _resumed(self) -> tuple[State, History] | None:
        if not self._checkpoint.exists():
            return None
        try:
            state, history = checkpoint.load(self._checkpoint, self._plan.device)
        except Damaged as damage:
            log.warning("%s Starting this run over.", damage)
            return None
        log.info("Resuming from round %d.", state["round"])
        return State.from_dict(state), History(**history)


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

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
