"""Running a sweep's cells on Hydra's joblib, Ray and submitit launchers.

On one machine or a Ray cluster, a few long-lived workers each take the next unclaimed cell, so
that cores and GPUs are shared out and torch is imported once. On Slurm each cell is a job. Workers
report through files, which is all that every launcher has in common.
"""

import contextlib
import copy
import json
import os
import shutil
import signal
import subprocess
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch

from common.compute import hardware
from common.compute.process import quiet_ray
from common.errors import WorkFailed
from common.files import write_atomically, write_json

OnRound = Callable[..., None]
Cell = Callable[[int | None, OnRound], dict[str, Any]]
"""Runs on the GPU with the given number, if any, and returns its outcome."""

_A_YEAR_IN_MINUTES = 525_600
_LONGEST_ARRAY = 1000  # Slurm's usual MaxArraySize is 1,001
_SECONDS_TO_SAVE = 30
_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "cpus_per_gpu", "mem_per_gpu")


@dataclass
class Launcher:
    config: Any
    """Hydra's composed configuration."""
    loader: Any
    workers: int | None = None

    @property
    def engine(self) -> str:
        return self.config.hydra.launcher._target_.rpartition(".")[2]

    @property
    def is_remote(self) -> bool:
        """Whether the jobs may run on other hardware than this machine's."""
        options = self.config.hydra.launcher
        on_cluster = self.engine == "RayLauncher" and options.ray.init.get("address")
        return self.engine == "SlurmLauncher" or bool(on_cluster)

    def has_gpus(self) -> bool:
        """Of a remote one."""
        options = self.config.hydra.launcher
        if self.engine == "RayLauncher":
            return bool(_start_ray(options.ray, True)[1])
        further = f"{options.get('gres')} {list(options.get('additional_parameters', {}).items())}"
        return any(map(options.get, _GPU_KEYS)) or "gpu" in further

    def launch(
        self,
        cells: Sequence[Cell],
        out: Path,
        on_gpu: bool,
        on_done: Callable[[int, dict[str, Any]], None],
    ) -> None:
        """`on_done` is called once for each cell that ends, as it ends."""
        size = _LONGEST_ARRAY if self.engine == "SlurmLauncher" else len(cells)
        for first in range(0, len(cells), size):
            numbered = dict(list(enumerate(cells))[first : first + size])
            folder = out.absolute() / ".launches" / uuid.uuid4().hex[:12]
            with _reporting(folder, on_done):
                self._launch(numbered, folder, on_gpu)
            shutil.rmtree(folder, ignore_errors=True)

    def _launch(self, cells: Mapping[int, Cell], folder: Path, on_gpu: bool) -> None:
        from hydra._internal.callbacks import Callbacks
        from hydra.core.plugins import Plugins
        from hydra.types import HydraContext

        config = copy.deepcopy(self.config)
        config.hydra.sweep.dir = str(folder)
        config.hydra.overrides.hydra.append(
            f"hydra.sweep.dir={json.dumps(str(folder), ensure_ascii=False)}"
        )
        count, worker = self._share_out(config.hydra.launcher, cells, folder, on_gpu)
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=HydraContext(self.loader, Callbacks()),
            task_function=worker,
            config=config,
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                jobs = launcher.launch([[f"+worker={n}"] for n in range(count)], initial_job_idx=0)
                for job in jobs:
                    job.return_value  # noqa: B018  raises what the worker raised
        except BaseException as error:  # each engine has its own kinds
            self._stop(config.hydra.launcher, folder)
            if not isinstance(error, Exception):
                raise
            raise WorkFailed(
                f"The launcher failed ({type(error).__name__}: {error}). Its logs are in {folder}. "
                "Finished runs are stored, and the same command runs the rest."
            ) from error

    def _share_out(
        self, options: Any, cells: Mapping[int, Cell], folder: Path, on_gpu: bool
    ) -> tuple[int, "Worker"]:
        if self.engine == "SlurmLauncher":
            options.name = f"{options.name}-{folder.name}"  # to cancel them by
            return len(cells), Worker(cells, folder, options.cpus_per_task, competes=False)
        cores, gpus = torch.get_num_threads(), torch.cuda.device_count() * on_gpu
        if self.engine == "RayLauncher":
            cores, gpus = _start_ray(options.ray, on_gpu)
        asked = self.workers or (options.n_jobs if options.get("n_jobs", -1) > 0 else None)
        count = min(len(cells), asked or gpus or cores)
        threads = max(1, min(cores // count, torch.get_num_threads()))
        if self.engine == "RayLauncher":  # Ray itself gives each worker its GPU
            resources = {"num_cpus": threads, "num_gpus": min(1, gpus / count)}
            options.ray.remote = {**resources, **options.ray.remote}
            return count, Worker(cells, folder, threads)
        if self.engine == "JoblibLauncher":
            options.n_jobs, options.batch_size = count, "1"
        elif self.engine == "LocalLauncher":
            options.timeout_min = _A_YEAR_IN_MINUTES  # a worker outlives many runs
        parent = os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")
        return count, Worker(cells, folder, threads, gpus, parent=parent)

    def _stop(self, options: Any, folder: Path) -> None:
        """Running jobs save a checkpoint and end. Queued ones never start."""
        write_atomically(folder / "stop", "")
        if self.engine == "SlurmLauncher":
            with contextlib.suppress(OSError):
                subprocess.run(["scancel", f"--name={options.name}"], capture_output=True)
        elif self.engine == "LocalLauncher":  # the other engines end their workers themselves
            deadline = time.monotonic() + _SECONDS_TO_SAVE
            while any(folder.glob("*.working")) and time.monotonic() < deadline:
                time.sleep(0.05)


@dataclass(frozen=True)
class Worker:
    """What each of the launcher's jobs does."""

    cells: Mapping[int, Cell]
    folder: Path
    threads: int | None
    gpus: int = 0
    competes: bool = True
    """It takes the next unclaimed cell until none is left, rather than one cell."""
    parent: tuple[int, str | None] | None = None
    """On the launching machine: that process, and the GPUs that it may use."""
    cwd: Path = field(default_factory=Path.cwd)

    def __call__(self, job: Any) -> None:
        self._settle_in()
        gpu = job.worker % self.gpus if self.gpus else None
        working = self.folder / f"{job.worker}.working"
        working.touch()
        try:
            for number in self.cells if self.competes else [list(self.cells)[job.worker]]:
                if not self._is_stopped() and self._claim(number):
                    outcome = self.cells[number](gpu, self._interrupt_if_stopped)
                    write_json(self.folder / f"{number}.json", outcome)
        finally:
            working.unlink(missing_ok=True)

    def _settle_in(self) -> None:
        os.chdir(self.cwd)
        hardware.recycle_large_blocks()
        if self.threads:
            torch.set_num_threads(self.threads)
        if self.parent:  # submitit numbers the GPUs from 0, whichever the user chose
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            if self.parent[1] is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = self.parent[1]

    def _claim(self, number: int) -> bool:
        try:
            (self.folder / f"{number}.claimed").mkdir(exist_ok=not self.competes)
        except FileExistsError:
            return False
        return True

    def _is_stopped(self) -> bool:
        orphaned = self.parent is not None and not psutil.pid_exists(self.parent[0])
        return orphaned or (self.folder / "stop").exists()

    def _interrupt_if_stopped(self, *_: object) -> None:
        if self._is_stopped():
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def _reporting(folder: Path, on_done: Callable[[int, dict[str, Any]], None]) -> Iterator[None]:
    reported: set[int] = set()
    finished = threading.Event()

    def report() -> None:
        while True:
            last = finished.wait(0.2)
            for file in folder.glob("[0-9]*.json"):
                if (cell := int(file.stem)) not in reported:
                    reported.add(cell)
                    on_done(cell, json.loads(file.read_bytes()))
            if last:
                return

    watcher = threading.Thread(target=report, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()


def _start_ray(options: Any, on_gpu: bool) -> tuple[int, int]:
    import ray

    if not ray.is_initialized():
        with quiet_ray() as arguments:
            ray.init(**{**arguments, **options.init})
    resources = ray.cluster_resources()
    return int(resources["CPU"]), int(resources.get("GPU", 0)) * on_gpu
