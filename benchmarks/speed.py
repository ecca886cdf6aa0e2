"""Time a round, the start and the evaluation, and measure peak memory, through the command line.

Each ratio is ours over the baseline's, measured back to back. Use a quiet Linux machine.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Case:
    target: float | None = None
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

    def __str__(self) -> str:
        changed = [text for text in self.overrides() if text not in Case().overrides()]
        return " ".join([self.setting, *changed])


CASES = [
    Case(0.50),
    Case(0.45, rule="scclip", attack="noisy"),
    Case(0.12, rule="trimmed_mean", attack="alie"),
    Case(0.65, "fl", attack="noisy"),
    Case(0.33, precision="bf16"),
    Case(0.10, model="linear", rule="scclip", attack="noisy"),
    Case(0.30, "fl", "linear", attack="noisy"),
    Case(0.05, model="linear", rule="scclip", honest=100),
    Case(honest=16),
    Case(batch=50),
    Case(model="mlp"),
    Case(model="resnet"),
    Case(steps=5),
    Case(rule="scclip", attack="noisy", topology="torus"),
]


@dataclass(frozen=True)
class Measured:
    summary: dict[str, Any]
    peak_mb: float
    seconds_to_start: float


def product(setting: str, *overrides: str) -> Measured:
    with tempfile.TemporaryDirectory() as out:
        command = [
            sys.executable,
            "-u",
            "-m",
            f"{setting}.main",
            *overrides,
            "device=cpu",
            f"out={out}",
        ]
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            process.stdout.readline()  # the header comes right before the first round
            started = time.perf_counter() - began
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"Failed: {' '.join(command)}")
        summary = json.loads(next(Path(out).glob("*/summary.json")).read_text())
    return Measured(summary, usage.ru_maxrss / 1000, started)


def baseline(script: str, data: str, case: Case) -> float:
    def milliseconds(rule: str) -> float:
        command = [
            sys.executable,
            "-m",
            "benchmarks.baseline",
            script,
            str(case.batch),
            "4" if case.topology == "torus" else "0",
        ]
        command += [
            "--data",
            data,
            "--model",
            case.model,
            "--rule",
            rule,
            "--nodes",
            str(case.honest),
        ]
        rounds = 7 if rule == "trimmed_mean" or case.honest > 8 else 15
        return float(subprocess.check_output([*command, "--rounds", str(rounds)]))

    # It has no local steps, so each further one counts as one of its rounds without aggregation.
    return milliseconds(case.rule) + (case.steps > 1 and (case.steps - 1) * milliseconds("none"))


def ratios(script: str, data: str, repeats: int) -> None:
    print(f"{'run':<58}{'ms':>8}{'baseline':>10}{'ratio':>7}{'target':>8}{'peak MB':>9}")
    for case in CASES:
        rounds = (
            300 if case.model in ("linear", "mlp") and case.honest == 8 else 25 // case.steps + 3
        )
        short = [f"rounds={rounds}", f"eval.every={rounds}"]
        pairs = [
            (product(case.setting, *case.overrides(), *short), baseline(script, data, case))
            for _ in range(repeats)
        ]
        pairs.sort(key=lambda pair: pair[0].summary["ms_per_round"] / pair[1])
        ours, theirs = pairs[len(pairs) // 2]
        ms = ours.summary["ms_per_round"]
        line = f"{case!s:<58}{ms:>8.2f}{theirs:>10.1f}{ms / theirs:>7.3f}{case.target or '':>8}"
        print(f"{line}{ours.peak_mb:>9.0f}", flush=True)


def scale() -> None:
    for nodes in (250, 500, 1000):
        run = product(
            "dl",
            "model=linear",
            "topology=regular",
            "aggregator=scclip",
            "attack=noisy",
            f"nodes={nodes}",
            "rounds=20",
            "eval.every=20",
        )
        print(
            f"{nodes} linear models, degree 4, SCClip: {run.summary['ms_per_round']:.1f} "
            f"ms, {run.peak_mb:.0f} MB"
        )


def changing_networks() -> None:
    changes = ("network.participation=0.5", "network.loss=0.2", "topology=random_peers")
    for model, nodes, rule in itertools.product(("linear", "mlp"), (9, 100), ("mean", "median")):
        rounds = 5000 // nodes
        run = [f"model={model}", f"nodes={nodes}", f"aggregator={rule}", f"rounds={rounds}"]
        run += ["topology=regular", "attack=noisy", f"eval.every={rounds}"]
        static, *changed = (
            product("dl", *run, change).summary["ms_per_round"] for change in ("seed=0", *changes)
        )
        ratios = (
            f"{change} {ms / static:.2f}" for change, ms in zip(changes, changed, strict=True)
        )
        print(f"Over a static round, {nodes} x {model}, {rule}: {', '.join(ratios)}")


def adaptive() -> None:
    for setting, topology in (("fl", "complete"), ("dl", "complete"), ("dl", "torus")):
        slowdowns = []
        for rule in ("scclip", "multi_krum"):
            common = [
                "model=linear",
                f"topology={topology}",
                f"aggregator={rule}",
                "eval.every=300",
            ]
            fixed, searching = (
                product(setting, *common, f"attack={attack}").summary["ms_per_round"]
                for attack in ("noisy", "adaptive")
            )
            slowdowns.append(f"{rule} {searching / fixed:.1f}")
        print(f"adaptive over noisy, linear, {setting} {topology}: {', '.join(slowdowns)}")


def overheads() -> None:
    default = product("dl", "attack=noisy")
    training, evaluating = (
        default.summary[f"seconds_{part}"] for part in ("training", "evaluating")
    )
    print(
        f"Default run: {evaluating / (training + evaluating):.0%} evaluation, "
        f"{default.peak_mb:.0f} MB"
    )
    for runs in (1, 8):
        sweep = product(
            "fl", "-m", "attack=noisy", "rounds=3", "eval.every=3", f"seed=range({runs})"
        )
        print(f"FL sweep of {runs}: {sweep.peak_mb:.0f} MB")
    for setting, imports in (("dl", "torch"), ("fl", "torch, flwr.serverapp.strategy")):
        extra = []
        for _ in range(3):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", f"import os, {imports}; os._exit(0)"], check=True)
            importing = time.perf_counter() - began
            extra.append(product(setting, "rounds=1").seconds_to_start - importing)
        print(f"{setting}: first round {statistics.median(extra):.1f} s after importing {imports}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", help="the baseline script")
    parser.add_argument(
        "--data", required=True, help="the folder that holds MNIST/raw, for the baseline"
    )
    parser.add_argument(
        "--repeats", type=int, default=3, help="pairs of runs; the median ratio is shown"
    )
    arguments = parser.parse_args()
    ratios(arguments.baseline, arguments.data, arguments.repeats)
    scale()
    changing_networks()
    adaptive()
    overheads()


if __name__ == "__main__":
    main()
