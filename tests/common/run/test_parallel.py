"""A sweep's runs in several processes, which is the default."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from common.files import StorageError
from common.run import loop, processes, sharing
from common.run.demand import Demand
from common.run.sharing import share_out
from common.run.sweep import Progress, Sweep
from tests.conftest import measured_in

pytestmark = pytest.mark.threaded

SIGNS_EACH_ROUND = """
import os, pathlib

def rule(updates):
    pathlib.Path(__file__).with_name(f"{os.getpid()}.playing").touch()
    return updates.mean(0)
"""


def measurements(results):
    return [measured_in(result.folder) for result in results]


def mixed_plans(tiny, out):
    cells = [
        ("dl", {"topology": "torus", "attack": "adaptive", "aggregator": "multi_krum"}),
        ("fl", {"model": "mlp", "attack": "alie", "aggregator": "median"}),
        ("dl", {"model": "cnn", "attack": "noisy", "aggregator": "scclip"}),
    ]
    return [tiny.plan(setting, out=out, **settings) for setting, settings in cells]


@pytest.mark.parametrize("forks", [True, False])
def test_workers_give_the_numbers_of_single_runs(tiny, tmp_path, monkeypatch, forks):
    alone = map(loop.run, mixed_plans(tiny, tmp_path / "alone"))
    if not forks:
        monkeypatch.setattr(processes, "can_fork", lambda: False)
    before = psutil.Process().children()
    together = Sweep().run(mixed_plans(tiny, tmp_path / "together"))
    assert measurements(together) == measurements(alone)
    assert set(psutil.Process().children()) <= set(before) or not forks


def test_a_forked_worker_can_use_several_threads():
    torch.ones(10**7).sum()  # so that OpenMP has started its threads here
    outcomes = []

    def cell(*_):
        return {"sum": torch.ones(10**7).sum().item(), "threads": torch.get_num_threads()}

    processes.run_in_processes([cell], 1, 2, 0, print, lambda _, it: outcomes.append(it))
    assert outcomes == [{"sum": 10**7, "threads": 2}]


def test_one_bar_follows_all_workers(tiny):
    seen = []

    class Spy(Progress):
        def advance(self, plan, round):
            seen.append(plan)

    plans = [tiny.plan("dl", seed=seed) for seed in range(2)]
    Sweep(workers=2, progress=Spy).run(plans)
    assert set(seen) == set(plans)


def test_a_worker_s_death_fails_only_its_run(tiny):
    def fatal(updates):
        os.kill(os.getpid(), signal.SIGKILL)

    rules = [fatal, fatal, "mean", "median"]
    plans = [tiny.plan("dl", aggregator=rule, seed=seed) for seed, rule in enumerate(rules)]
    results = Sweep(workers=2).run(plans)
    assert [it.status for it in results] == ["failed", "failed", "finished", "finished"]
    assert "workers=1" in results[0].summary["reason"]


def test_a_store_that_cannot_be_written_stops_the_sweep(tiny, tmp_path):
    (blocked := tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Cannot write"):
        Sweep(workers=2).run([tiny.plan("dl", seed=seed, out=blocked) for seed in range(4)])


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL)],
)
def test_a_stop_saves_each_run_and_leaves_no_worker(tiny, tmp_path, send, number):
    (tmp_path / "rule.py").write_text(SIGNS_EACH_ROUND)
    command = [sys.executable, "-m", "dl.main", "-m", *tiny.overrides, "rounds=1000000"]
    command += [f"aggregator={tmp_path}/rule.py:rule"]
    sweep = subprocess.Popen(
        [*command, "seed=range(4)", "workers=2"], stderr=subprocess.PIPE, start_new_session=True
    )
    while len({int(it.stem) for it in tmp_path.glob("*.playing")} - {sweep.pid}) < 2:
        assert sweep.poll() is None
        time.sleep(0.05)
    send(sweep.pid, number)
    errors = sweep.communicate(timeout=60)[1]  # which ends when the workers have closed it too
    assert b"Traceback" not in errors
    assert sweep.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert len(list(tiny.out.glob("*/checkpoint.safetensors"))) == 2


@pytest.mark.parametrize(
    ("runs", "demand", "quota", "free", "expected"),
    [
        (100, Demand(1), 16, 1e12, (16, 1)),
        (3, Demand(1), 16, 1e12, (3, 5)),
        (100, Demand(1), 4, 1e12, (4, 1)),
        (100, Demand(1, bytes=2e9), 16, 7e9, (2, 8)),
        (100, Demand(1, bytes=2e9), 16, 2e9, (1, 16)),
        (5, Demand(60, threads=8), 16, 1e12, (2, 8)),
    ],
)
def test_the_workers_fit_the_cores_and_the_memory(
    tiny, monkeypatch, runs, demand, quota, free, expected
):
    demands = {tiny.plan("dl"): demand for _ in range(runs)}
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr("joblib.cpu_count", lambda: quota)
    monkeypatch.setattr(sharing, "can_fork", lambda: True)
    monkeypatch.setattr(sharing, "free_memory", lambda _: free)
    assert [shift[1:] for shift in share_out(demands, None)] == [expected]
