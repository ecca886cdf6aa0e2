import collections
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from common.run import loop
from common.store import checkpoint
from tests.conftest import ROOT, measured_in

EVERYTHING = {
    "network": {"participation": 0.8, "spell": 2, "loss": 0.2, "delay": 2},
    "channel": ["clip", "gaussian", "top_k", "quantize"],
    "algorithm": "gradient_tracking",
    "train": {"optimizer": "adam", "local_epochs": 1, "proximal": 0.1},
    "aggregator": "centered_clipping",
    "attack": "adaptive",
    "adversary": {
        "fraction": 0.2,
        "seats": "random",
        "before": "honest",
        "start": 2,
        "knowledge": "local",
    },
}


def stop_after(rounds):
    def on_round(done, _):
        if done == rounds:
            raise KeyboardInterrupt

    return on_round


@pytest.mark.parametrize(
    ("setting", "settings"),
    [
        (
            "dl",
            {
                "attack": "adaptive",
                "aggregator": "centered_clipping",
                "topology": "torus",
                "adversary__knowledge": "local",
            },
        ),
        (
            "dl",
            {
                "attack": "mimic",
                "attack__warmup": 4,
                "aggregator": "examples/rules.py:Reputation",
                "model": "cnn",
            },
        ),
        (
            "dl",
            {
                "attack": "alie",
                "epsilon": "search",
                "aggregator": "fltrust",
                "adversary__consistent": True,
            },
        ),
        (
            "fl",
            {
                "attack": "backdoor",
                "aggregator": "fltrust",
                "adversary__knowledge": "local",
                "pre": "bucketing",
            },
        ),
        ("fl", {"attack": "adaptive", "aggregator": "centered_clipping", "adversary__start": 2}),
        ("dl", {"attack": "ipm", "adversary": {"consistent": True, "knowledge": "local"}}),
        ("fl", {"attack": "ipm", "strategy": "fedadam"}),
        ("dl", EVERYTHING | {"topology": "random_peers"}),
        (
            "dl",
            EVERYTHING | {"topology": "exponential", "network": {"gossip_steps": 2, "loss": 0.2}},
        ),
        ("fl", EVERYTHING | {"strategy": "fedadam"}),
        ("fl", {"attack": "adaptive", "adversary__server": True, "network__participation": 0.5}),
        ("fl", {"attack": "ipm", "epsilon": "search", "strategy": "fedavgm"}),
    ],
)
def test_a_resumed_run_ends_with_the_numbers_of_an_unbroken_one(tiny, tmp_path, setting, settings):
    settings |= {"rounds": 6, "eval__every": 2, "checkpoint_seconds": 0}
    unbroken = tiny.run(setting, **settings, out=str(tmp_path / "unbroken"))
    with pytest.raises(KeyboardInterrupt):
        loop.run(tiny.plan(setting, **settings), stop_after(3))
    played = []
    resumed = loop.run(tiny.plan(setting, **settings), lambda done, _: played.append(done))
    assert played == [4, 5, 6]
    assert measured_in(resumed.folder) == measured_in(unbroken.folder)
    for key in ("bytes_total", "share_lost", "rounds_short"):
        assert resumed.summary[key] == unbroken.summary[key]
    assert not list(resumed.folder.glob("checkpoint*"))


def start(module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    )


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("setting", "number"),
    [("dl", signal.SIGKILL), ("fl", signal.SIGKILL), ("dl", signal.SIGINT), ("fl", signal.SIGTERM)],
)
def test_after_a_signal_the_same_command_resumes(cli, tiny, tmp_path, setting, number):
    # Only SIGKILL depends on a timed checkpoint. The others save on their way out.
    arguments = [
        *tiny.overrides,
        "rounds=400",
        "attack=mimic",
        "aggregator=centered_clipping",
        f"checkpoint_seconds={0 if number == signal.SIGKILL else 1000}",
    ]
    process = start(f"{setting}.main", *arguments)
    while not process.stdout.readline().startswith("round"):
        assert process.poll() is None
    process.send_signal(number)
    _, errors = process.communicate()
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in errors

    assert "Resuming from round" in cli(f"{setting}.main", *arguments).out
    cli(f"{setting}.main", *arguments, "checkpoint_seconds=1000", f"out={tmp_path / 'unbroken'}")
    resumed, unbroken = (
        measured_in(next(out.glob("*/metrics.csv")).parent)
        for out in (tiny.out, tmp_path / "unbroken")
    )
    assert resumed == unbroken


def test_a_killed_sweep_resumes_and_a_widened_one_runs_only_what_is_new(cli, tiny):
    arguments = ["-m", *tiny.overrides, "rounds=200", "attack=none,noisy", "epsilon=0.1,0.2,0.3"]
    process = start("dl.main", *arguments)
    wait_for(lambda: list(tiny.out.glob("*/summary.json")), process)
    process.kill()
    process.communicate()
    done = {file: file.stat().st_mtime_ns for file in tiny.out.glob("*/summary.json")}
    assert (
        f"4 runs, {len(done)} reused, 0 not applicable, {4 - len(done)} to do"
        in cli("dl.main", *arguments).out
    )
    assert "5 runs, 4 reused" in cli("dl.main", *arguments, "epsilon=0.1,0.2,0.3,0.4").out
    assert all(file.stat().st_mtime_ns == written for file, written in done.items())


def test_two_processes_share_one_run(tiny):
    processes = [
        start("dl.main", *tiny.overrides, "rounds=1500", "checkpoint_seconds=0.1") for _ in range(2)
    ]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert sorted("Reused result" in output for output in outputs) == [False, True]
    assert tiny.run("dl", rounds=1500).reused


def test_a_damaged_checkpoint_starts_over(cli, tiny):
    interrupted = tiny.plan("dl", checkpoint_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        loop.run(interrupted, stop_after(3))
    file = interrupted.folder / "checkpoint.safetensors"
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    shown = cli("dl.main", *tiny.overrides)
    assert shown.code == 0 and "Starting this run over" in shown.err


def test_state_survives_a_checkpoint_without_pickle():
    state = {
        1: (np.arange(3), np.float32(2)),
        "a": collections.deque([{2.5}], 4),
        "b": collections.defaultdict(list, x=[None]),
    }
    assert repr(checkpoint.loads(checkpoint.dumps(state), torch.device("cpu"))) == repr(state)
    with pytest.raises(checkpoint.Unsaveable):
        checkpoint.dumps({"model": torch.nn.Linear(1, 1)})
