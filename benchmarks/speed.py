"""Times rounds against a plain PyTorch loop, and whole commands against an earlier commit.

Use a quiet Linux machine. Without arguments it measures every part, which takes 20 minutes.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs

from benchmarks.timing import CHECKOUT, code_at, compare, heading, measure


@dataclass(frozen=True)
class Case:
    goal: float | None = None
    setting: str = "dl"
    model: str = "cnn"
    rule: str = "mean"
    attack: str = "none"
    honest: int = 8
    batch: int = 32
    steps: int = 1
    topology: str = "complete"
    precision: str = "fp32"

    def overrides(self) -> list[str]:
        values = {
            "model": self.model,
            "aggregator": self.rule,
            "attack": self.attack,
            "nodes": self.honest + 1,
            "train.batch_size": self.batch,
            "train.local_steps": self.steps,
            "topology": self.topology,
            "precision": self.precision,
        }
        return [f"{key}={value}" for key, value in values.items()]

    def ours(self) -> float:
        is_quick = self.model in ("linear", "mlp") and self.honest == 8
        rounds = 300 if is_quick else 30 // self.steps
        return ms_per_round(f"{self.setting}.main {' '.join(self.overrides())}", rounds)

    def baseline(self, data: str) -> float:
        rounds = 7 if self.rule == "trimmed_mean" or self.honest > 8 or self.steps > 1 else 15
        flags = {"data": data, "model": self.model, "rule": self.rule, "nodes": self.honest}
        flags |= {"batch": self.batch, "steps": self.steps, "rounds": rounds}
        flags |= {"neighbours": 4} if self.topology == "torus" else {}
        command = [sys.executable, "-m", "benchmarks.baseline"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        return float(subprocess.check_output(command, cwd=CHECKOUT).split()[-1])

    def __str__(self) -> str:
        changed = [text for text in self.overrides() if text not in Case().overrides()]
        return " ".join([self.setting, *changed])


GOALS = [
    Case(0.40),
    Case(0.36, rule="scclip", attack="noisy"),
    Case(0.11, rule="trimmed_mean", attack="alie"),
    Case(0.45, "fl", attack="noisy"),
]
OTHER_CASES = [
    Case(precision="bf16"),
    Case(model="linear", rule="scclip", attack="noisy"),
    Case(setting="fl", model="linear", attack="noisy"),
    Case(model="linear", rule="scclip", honest=100),
    Case(honest=16),
    Case(batch=50),
    Case(model="mlp"),
    Case(model="resnet"),
    Case(steps=5),
    Case(rule="scclip", attack="noisy", topology="torus"),
]
SWEEP = (
    "dl.main -m model=linear attack=noisy epsilon=0.01,0.05,0.1 topology=ring,torus,complete "
    "seed=0,1,2,3"
)
COMMANDS = {
    "a sweep of 36 linear runs": (SWEEP, 0.33),
    "make demo": ("study.compare attack=noisy seeds=3 model=mlp", 0.5),
}


def ms_per_round(command: str, rounds: int = 300) -> float:
    return measure(f"{command} rounds={rounds} eval.every={rounds}").ms_per_round


def against_the_baseline(cases: list[Case], flags: argparse.Namespace) -> None:
    heading("A round, in ms", "ours", "baseline")
    for case in cases:
        compare(str(case), case.ours, partial(case.baseline, flags.data), case.goal, flags.repeats)


def commands(flags: argparse.Namespace) -> None:
    def figure(name: str, command: str, code: Path = CHECKOUT) -> float:
        return getattr(measure(command, code), name)

    heading("A command, in seconds", "now", flags.against[:8])
    with code_at(flags.against) as earlier:
        for name, (command, goal) in COMMANDS.items():
            seconds = partial(figure, "seconds", command)
            compare(name, seconds, partial(seconds, earlier), goal, flags.repeats)
        peak = partial(figure, "peak_mb", "dl.main attack=noisy")
        compare("peak MB of a default run", peak, partial(peak, earlier), 1, flags.repeats)


def flower(flags: argparse.Namespace) -> None:
    heading("A linear round, in ms", "FL", "DL")
    fl, dl = (partial(ms_per_round, f"{it}.main model=linear attack=noisy") for it in ("fl", "dl"))
    compare("through Flower", fl, dl, 1.3, flags.repeats)


def changing_networks(flags: argparse.Namespace) -> None:
    """Through the Python interface, as its many short runs would be mostly start-up."""
    import dl

    def ms_in(settings: dict[str, Any]) -> float:
        with tempfile.TemporaryDirectory() as out:
            return dl.run(settings, out=out, device="cpu").summary["ms_per_round"]

    changes = {"network.participation": 0.5, "network.loss": 0.2, "topology": "random_peers"}
    heading("A round of DL with degree 4 under noisy, in ms", "changing", "static")
    for model, nodes, rule in itertools.product(("linear", "mlp"), (9, 100), ("mean", "median")):
        static = {"model": model, "nodes": nodes, "aggregator": rule, "topology": "regular"}
        static |= {"attack": "noisy", "rounds": 8 + 500 // nodes, "eval.every": 1000}
        for key, value in changes.items():
            runs = (partial(ms_in, it) for it in (static | {key: value}, static))
            compare(
                f"{nodes} x {model}, {rule}, {key}={value}",
                next(runs),
                next(runs),
                None,
                flags.repeats,
            )


def in_its_own_process(
    part: Callable[[argparse.Namespace], None], flags: argparse.Namespace
) -> None:
    """A command's peak memory starts from that of this process, so this one must stay small."""
    with ProcessPoolExecutor(1) as process:
        process.submit(part, flags).result()


def scale(_: argparse.Namespace) -> None:
    print("\nLinear models under SCClip and noisy")
    for topology, nodes in itertools.product(("regular", "complete"), (250, 500, 1000)):
        run = measure(
            "dl.main model=linear aggregator=scclip attack=noisy rounds=10 eval.every=10 "
            f"topology={topology} nodes={nodes}"
        )
        print(f"{nodes} nodes, {topology}: {run.ms_per_round:.0f} ms, {run.peak_mb:.0f} MB")


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "goals": partial(against_the_baseline, GOALS),
    "commands": commands,
    "flower": flower,
    "others": partial(against_the_baseline, OTHER_CASES),
    "networks": partial(in_its_own_process, changing_networks),
    "scale": scale,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*PARTS, []], metavar="|".join(PARTS))
    parser.add_argument(
        "--data",
        default=platformdirs.user_cache_dir("fldl-bench"),
        help="where the baseline finds MNIST, or downloads it to",
    )
    parser.add_argument("--against", default="a9685ef", help="the earlier commit")
    parser.add_argument("--repeats", type=int, default=3, help="alternating pairs a row")
    flags = parser.parse_args()
    for part in flags.parts or PARTS:
        PARTS[part](flags)


if __name__ == "__main__":
    main()
