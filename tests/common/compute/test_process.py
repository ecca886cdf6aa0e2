"""A run leaves its caller's process as it was, and takes no more memory than it needs."""

import gc
import os
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord
from torch.testing import assert_close

from common.aggregators.inbox import Inbox
from common.compute import memory
from common.errors import InputError
from common.run import loop
from common.run.estimate import estimate_seconds
from dl import topologies
from tests.common.data.loading import load
from tests.conftest import ROOT

CALLER = """
import ctypes, gc, os, random, signal, sys, threading
import numpy, torch
import rich.style  # which draws a random number on import

def large_blocks_are_mapped():
    class Info(ctypes.Structure):
        _fields_ = [(f"field{n}", ctypes.c_size_t) for n in range(10)]
    info = ctypes.CDLL(None).mallinfo2
    info.restype = Info
    before, block = info().field3, numpy.empty(2**27, "u1")
    return info().field3 > before

def process():
    backends = torch.backends
    return [
        dict(os.environ), list(sys.path), gc.get_freeze_count() > 0, threading.active_count(),
        random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
        torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
        backends.cudnn.conv.fp32_precision, backends.cuda.matmul.allow_tf32,
        backends.cudnn.benchmark, signal.getsignal(signal.SIGTERM), large_blocks_are_mapped(),
    ]

def rule(updates):
    assert not torch.backends.cuda.matmul.allow_tf32 and torch.zeros(1).dtype == torch.float32
    assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
    return updates.mean(0)

gc.freeze()
torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.benchmark = "ieee", True
torch.set_float32_matmul_precision("medium")
torch.set_default_dtype(torch.float64)
torch.set_grad_enabled(False)
before = process()
import dl, fl
settings = {"model": "cnn", "rounds": 1, "nodes": 7, "out": sys.argv[2], "device": "cpu"}
settings |= {"dataset": {"name": "arrays", "path": sys.argv[1]}}
dl.run(settings, aggregator=rule, attack="examples/attack.py:stale_echo")
fl.run(settings, strategy="bulyan")
assert process() == before, [(a, b) for a, b in zip(before, process()) if a != b]
"""


@pytest.mark.threaded
def test_importing_and_running_leave_the_caller_s_process_as_it_was(tiny, digits):
    done = subprocess.run([sys.executable, "-c", CALLER, digits, tiny.out], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize(
    ("setting", "settings"),
    [("fl", {}), ("fl", {"strategy": "fedadam"}), ("dl", {"adversary__knowledge": "local"})],
)
def test_a_run_s_models_are_freed_when_it_ends(tiny, setting, settings):
    plan = tiny.plan(setting, attack="adaptive", rounds=1, **settings)

    def records():
        return sum(type(item) is ArrayRecord for item in gc.get_objects())

    gc.collect()
    before = records()
    gc.disable()  # which would get round to cycles only much later
    try:
        simulation = plan.simulation()
        loop.run(plan, simulation=simulation)
        held = [weakref.ref(part) for part in (simulation.trainer, simulation.task.model.initial)]
        del simulation
        assert [part() is None for part in held] == [True, True]
        assert records() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "settings", [{"aggregator": "krum", "attack": "noisy"}, {"attack": "min_max", "mixing": "size"}]
)
def test_distances_are_held_for_a_few_receivers_at_a_time(tiny, monkeypatch, settings):
    settings |= {"nodes": 30, "rounds": 2}
    together = tiny.models("dl", **settings)
    sizes, measure = [], Inbox.squared_distances.func

    def watched(inbox):
        sizes.append(len(inbox.ids) * inbox.n**2)
        return measure(inbox)

    monkeypatch.setattr(Inbox, "squared_distances", property(watched))
    for module in ("network.wiring", "aggregators.defence"):
        monkeypatch.setattr(f"common.{module}.MOST_PAIRS", 4000)
    assert_close(tiny.models("dl", **settings), together)
    assert 0 < max(sizes) <= 4000


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/slurm/job/step", "slurm/job", ("max", "current", "inactive_file")),
        (
            "4:cpu,memory:/slurm/job/step",
            "memory/slurm",
            ("limit_in_bytes", "usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_limit_anywhere_above_the_process_s_cgroup_counts(tmp_path, line, folder, names):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:pids:/\n{line}\n")
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (group / f"memory.{names[0]}").write_text("1000\n")
    (group / f"memory.{names[1]}").write_text("700\n")
    (group / "memory.stat").write_text(f"anon 400\n{names[2]} 200\n")
    assert list(memory.left_in_cgroups(tmp_path)) == [500]


@pytest.mark.parametrize("limit", [{"MEM_PER_NODE": 100}, {"MEM_PER_CPU": 25, "CPUS_ON_NODE": 4}])
def test_slurm_s_limit_counts(tiny, monkeypatch, limit):
    for name, value in limit.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(InputError, match="GB of memory"):
        tiny.run("dl")


def test_many_categories_take_little_more_than_their_features(tmp_path, monkeypatch):
    cells = np.random.default_rng(0).integers(200, size=(5000, 10))
    table = pd.DataFrame(cells).map("c{}".format).add_prefix("x").assign(y=cells[:, 0] % 2)
    table.to_csv(tmp_path / "wide.csv", index=False)
    tracemalloc.start()
    try:
        data = load("table", path=str(tmp_path / "wide.csv"), label="y")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data.shape == (2000,) and peak < 16 * 5000 * 2000
    monkeypatch.setattr(memory, "left_in_cgroups", lambda: [10**8])
    with pytest.raises(InputError, match=r"Reading .* GB of memory"):
        load("table", path=str(tmp_path / "wide.csv"), label="y")


@pytest.mark.parametrize(
    ("name", "options"), [("dumbbell", {}), ("scale_free", {"seed": 0, "attachments": 1000})]
)
def test_too_many_edges_are_refused_before_any_is_made(monkeypatch, name, options):
    monkeypatch.setattr(topologies, "nx", None)
    with pytest.raises(InputError, match="edges, and the limit"):
        getattr(topologies, name)(3500, **options)


def test_a_closed_pipe_does_not_end_a_run(tiny):
    command = [sys.executable, "-m", "dl.main", *tiny.overrides]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert tiny.run("dl").reused


def test_a_dry_run_counts_the_time_around_the_rounds(tiny, monkeypatch):
    """On a clock that only storing a result moves."""
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    write = loop.write_result

    def slow_write(*arguments):
        clock[0] += 1
        return write(*arguments)

    monkeypatch.setattr(loop, "write_result", slow_write)
    assert estimate_seconds([tiny.plan("dl", seed=seed) for seed in range(10)]) == 10


def test_the_chosen_gpu_is_made_the_current_one(monkeypatch):
    """Which is the one that is seeded. There may be no GPU here, so this stands in for two."""
    current = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_exchange_device", current.append)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda _: current.pop())
    with loop.hardware.computing_on(torch.device("cuda:1")):
        assert current == [1]
    assert current == []
