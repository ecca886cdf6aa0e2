"""Timing a command as users type it, here or at an earlier commit."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_mb: float
    """Of the largest process."""
    summary: dict[str, Any]
    """Of one of its runs."""

    @property
    def ms_per_round(self) -> float:
        return self.summary["ms_per_round"]


def measure(command: str, code: Path = CHECKOUT) -> Measured:
    """`python -m command` on the CPU, with an empty store."""
    with tempfile.TemporaryDirectory() as out:
        words = [sys.executable, "-m", *command.split(), "device=cpu", f"out={out}"]
        began = time.perf_counter()
        with subprocess.Popen(words, cwd=code, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        if status:
            sys.exit(f"Failed: {command}")
        summaries = (json.loads(it.read_text()) for it in Path(out).glob("*/summary.json"))
        return Measured(seconds, usage.ru_maxrss / 1000, next(summaries, {}))


def compare(
    name: str,
    ours: Callable[[], float],
    theirs: Callable[[], float],
    goal: float | None,
    repeats: int,
) -> None:
    """Prints the medians of alternating pairs, and of their ratios."""
    pairs = [(ours(), theirs()) for _ in range(repeats)]
    here, there = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(a / b for a, b in pairs)
    print(f"{name:<72}{here:>9.2f}{there:>9.2f}{ratio:>8.3f}{goal or '':>7}", flush=True)


def heading(title: str, ours: str, theirs: str) -> None:
    print(f"\n{title:<72}{ours:>9}{theirs:>9}{'ratio':>8}{'goal':>7}")


@contextlib.contextmanager
def code_at(commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)
