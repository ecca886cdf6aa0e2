"""A launcher's jobs. They report through files, which is all that every launcher has in common."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from hydra.core.hydra_config import HydraConfig

from common.compute import hardware
from common.files import write_json
from common.run.processes import Cell, OnDone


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

    def __call__(self, _: object) -> None:
        self._settle_in()
        job = HydraConfig.get().job.num
        gpu = job % self.gpus if self.gpus else None
        working = self.folder / f"{job}.working"
        working.touch()
        try:
            for number in self.cells if self.competes else [list(self.cells)[job]]:
                if not self._is_stopped() and self._claim(number):
                    outcome = self.cells[number](gpu, self._is_stopped)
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

    def _is_stopped(self, *_: object) -> bool:
        orphaned = self.parent is not None and not psutil.pid_exists(self.parent[0])
        return orphaned or (self.folder / "stop").exists()


@contextlib.contextmanager
def reporting(folder: Path, on_done: OnDone) -> Iterator[None]:
    """Passes on each outcome that a worker leaves in the folder."""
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
