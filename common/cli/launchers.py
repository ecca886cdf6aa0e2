"""Running a sweep's cells on Hydra's joblib, Ray and submitit launchers.

On one machine or a Ray cluster, a few long-lived workers each take the next unclaimed cell, so
that cores and GPUs are shared out and torch is imported once. On Slurm each cell is a job.
"""

import contextlib
import copy
import os
import shutil
import subprocess
import sys
import time
import uuid
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS
from omegaconf import DictConfig

from common.cli.workers import Worker, reporting
from common.compute.process import quiet_ray
from common.errors import WorkFailed
from common.files import write_atomically
from common.run.processes import Cell, OnDone

# What Hydra may build as a callback or a log handler. Settings name the user's own code anyway.
ANY_TARGET = UNSAFE_DISABLE_EXECUTION_CHECKS
_INSTALLED_IN = Path(__file__).parents[2]
_A_YEAR_IN_MINUTES = 525_600
_SECONDS_TO_SAVE = 30
_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "cpus_per_gpu", "mem_per_gpu")


@dataclass
class Launcher:
    """Workers on this machine. A subclass adds what its engine needs."""

    config: DictConfig
    workers: int | None = None
    most_cells_at_once: ClassVar[int] = sys.maxsize

    @property
    def is_remote(self) -> bool:
        """Whether the jobs may run on other hardware than this machine's."""
        return False

    def has_gpus(self) -> bool:
        return torch.cuda.is_available()

    def launch(self, cells: Sequence[Cell], out: Path, on_gpu: bool, on_done: OnDone) -> None:
        """`on_done` is called once for each cell that ends, as it ends."""
        for first in range(0, len(cells), self.most_cells_at_once):
            batch = dict(enumerate(cells[first : first + self.most_cells_at_once], first))
            folder = out.absolute() / ".launches" / uuid.uuid4().hex[:12]
            with reporting(folder, on_done), same_imports():
                self._launch(batch, folder, on_gpu)
            shutil.rmtree(folder, ignore_errors=True)

    def _launch(self, cells: Mapping[int, Cell], folder: Path, on_gpu: bool) -> None:
        config = copy.deepcopy(self.config)
        config.hydra.sweep.dir = str(folder)
        count, worker = self._prepare(config.hydra.launcher, cells, folder, on_gpu)
        context = HydraContext(_SameConfig(), Callback(), ANY_TARGET)  # type: ignore[arg-type]
        launcher = Plugins.instance().instantiate_launcher(context, worker, config)
        try:
            with warnings.catch_warnings(action="ignore"):
                for job in launcher.launch([[]] * count, initial_job_idx=0):
                    job.return_value  # noqa: B018  raises what the worker raised
        except BaseException as error:  # each engine has its own kinds
            write_atomically(folder / "stop", "")  # running jobs save a checkpoint and end
            self._stop(config.hydra.launcher, folder)
            if not isinstance(error, Exception):
                raise
            raise WorkFailed(
                f"The launcher failed ({type(error).__name__}: {error}). Its logs are in {folder}. "
                "Finished runs are stored, and the same command runs the rest."
            ) from error

    def _prepare(
        self, options: Any, cells: Mapping[int, Cell], folder: Path, on_gpu: bool
    ) -> tuple[int, Worker]:
        """Completes the engine's options, and gives the number of jobs and what each does."""
        gpus = torch.cuda.device_count() if on_gpu else 0
        count, threads = self._share_out(len(cells), torch.get_num_threads(), gpus)
        self._allow(options, count)
        parent = os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")
        return count, Worker(cells, folder, threads, gpus, parent=parent)

    def _share_out(self, cells: int, cores: int, gpus: int) -> tuple[int, int]:
        """How many workers, with how many threads each."""
        asked = self.workers or max(0, self.config.hydra.launcher.get("n_jobs", 0))
        count = min(cells, asked or gpus or cores)
        return count, max(1, min(cores // count, torch.get_num_threads()))

    def _allow(self, options: Any, workers: int) -> None:
        """Lets that many long-lived local workers run side by side."""

    def _stop(self, options: Any, folder: Path) -> None:
        """Most engines end their workers themselves."""


class Joblib(Launcher):
    def _allow(self, options: Any, workers: int) -> None:
        options.n_jobs, options.batch_size = workers, "1"


class SubmititLocal(Launcher):
    def _allow(self, options: Any, workers: int) -> None:
        options.timeout_min = _A_YEAR_IN_MINUTES

    def _stop(self, options: Any, folder: Path) -> None:
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        while any(folder.glob("*.working")) and time.monotonic() < deadline:
            time.sleep(0.05)


class Slurm(Launcher):
    most_cells_at_once = 1000  # the usual MaxArraySize is 1,001
    is_remote = True

    def has_gpus(self) -> bool:
        options = self.config.hydra.launcher
        further = f"{options.get('gres')} {list(options.get('additional_parameters', {}).items())}"
        return any(map(options.get, _GPU_KEYS)) or "gpu" in further

    def _prepare(
        self, options: Any, cells: Mapping[int, Cell], folder: Path, on_gpu: bool
    ) -> tuple[int, Worker]:
        options.name = f"{options.name}-{folder.name}"  # to cancel them by
        return len(cells), Worker(cells, folder, options.cpus_per_task, competes=False)

    def _stop(self, options: Any, folder: Path) -> None:
        with contextlib.suppress(OSError):
            subprocess.run(["scancel", f"--name={options.name}"], capture_output=True)


class Ray(Launcher):
    @property
    def is_remote(self) -> bool:
        return bool(self.config.hydra.launcher.ray.init.get("address"))

    def has_gpus(self) -> bool:
        return "GPU" in self._resources()

    def _prepare(
        self, options: Any, cells: Mapping[int, Cell], folder: Path, on_gpu: bool
    ) -> tuple[int, Worker]:
        resources = self._resources()
        gpus = int(resources.get("GPU", 0)) if on_gpu else 0
        count, threads = self._share_out(len(cells), int(resources["CPU"]), gpus)
        share = {"num_cpus": threads, "num_gpus": min(1, gpus / count)}
        options.ray.remote = {**share, **options.ray.remote}  # Ray gives each worker its GPU
        return count, Worker(cells, folder, threads)

    def _resources(self) -> dict[str, float]:
        import ray

        if not ray.is_initialized():
            # Ray's workers import first from the folder that it was started in.
            start_in = _INSTALLED_IN if _has_another_common() else Path.cwd()
            with quiet_ray() as arguments, contextlib.chdir(start_in):
                ray.init(**{**arguments, **self.config.hydra.launcher.ray.init})
        return ray.cluster_resources()


_ENGINES = {
    "hydra_plugins.hydra_joblib_launcher.joblib_launcher.JoblibLauncher": Joblib,
    "hydra_plugins.hydra_ray_launcher.ray_launcher.RayLauncher": Ray,
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.LocalLauncher": SubmititLocal,
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher": Slurm,
}


def launcher_of(config: DictConfig, workers: int | None) -> Launcher:
    return _ENGINES.get(config.hydra.launcher._target_, Launcher)(config, workers)


def same_imports() -> contextlib.AbstractContextManager:
    """New processes find our `common` as this one did, before one in the working folder."""
    ours_first = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    return env_override(ours_first if _has_another_common() else {})


def _has_another_common() -> bool:
    return Path("common").is_dir() and not _INSTALLED_IN.samefile(".")


class _SameConfig:
    """In place of Hydra's config loader: workers differ only in their job number."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: Any) -> DictConfig:
        return copy.deepcopy(master_config)
