"""Launchers and Flower's Ray engine, for real, against the in-process numbers."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from study import load_results
from tests.common.store.test_resuming import start, wait_for
from tests.conftest import ROOT

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def command_line(tmp_path, *arguments, ray=False):
    """Ray asks cloud metadata addresses at start, so it only ever gets a network of loopback."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    for name in ("common", "conf"):  # the user's own, which no process may take for ours
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "__init__.py").write_text("raise ImportError('not this one')")
    if ray:
        if not importlib.util.find_spec("ray"):
            pytest.skip("needs Ray")
        if (
            not shutil.which("unshare")
            or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode
        ):
            pytest.skip("needs a network namespace: unshare and ip")
        (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
        environment |= {
            "HOME": str(tmp_path),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
    command = [*(ISOLATED if ray else []), sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, cwd=tmp_path, timeout=280
    )


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local", "ray"])
@pytest.mark.threaded
def test_a_launcher_gives_the_in_process_numbers(tiny, tmp_path, launcher):
    (tmp_path / "bad.py").write_text("def rule(updates):\n    return 1 / 0\n")
    done = command_line(
        tmp_path,
        "dl.main",
        "-m",
        *tiny.overrides,
        f"hydra/launcher={launcher}",
        "attack=alie",
        "aggregator=bad.py:rule,scclip",
        "seed=0,1",
        "out=launched",
        ray=launcher == "ray",
    )
    assert done.returncode == 1, done.stderr
    assert "return 1 / 0" in done.stderr and "2 failed" in done.stderr and "run 4/4" in done.stdout
    launched = load_results(tmp_path / "launched").query("status == 'finished'").sort_values("seed")
    expected = [
        tiny.run("dl", attack="alie", aggregator="scclip", seed=seed).summary["loss"]
        for seed in (0, 1)
    ]
    assert launched.loss.tolist() == pytest.approx(expected, rel=1e-5)
    assert not (tmp_path / "multirun").exists()


def test_a_study_is_not_misled_by_the_user_s_own_common_and_conf(tmp_path):
    done = command_line(tmp_path, "study.compare", "+experiment=quick", "--cfg", "job")
    assert "rounds: 200" in done.stdout, done.stderr


@pytest.mark.threaded
def test_flower_s_engine_gives_the_in_process_numbers_and_resumes(tiny, tmp_path):
    (tmp_path / "once.py").write_text(
        "import pathlib\n"
        "def rule(updates, round):\n"
        "    if round == 3 and not pathlib.Path('crashed').exists():\n"
        "        pathlib.Path('crashed').touch()\n"
        "        raise MemoryError\n"
        "    return updates.mean(0)\n"
    )
    settings = [
        "attack=backdoor",
        "adversary.count=2",
        "adversary.start=1",
        "nodes=5",
        "model=cnn",
        "checkpoint_seconds=0",
    ]
    arguments = ["fl.main", *tiny.overrides, *settings, "aggregator=once.py:rule", "runtime=ray"]
    crashed, resumed = (command_line(tmp_path, *arguments, ray=True) for _ in range(2))
    assert crashed.returncode == 1 and "MemoryError" in crashed.stderr
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming from round 3" in resumed.stdout
    on_ray = load_results(tiny.out, curves=True)
    local = tiny.run(
        "fl", attack="backdoor", adversary={"count": 2, "start": 1}, nodes=5, model="cnn"
    )
    assert on_ray.loss.tolist() == pytest.approx(local.metrics.loss.tolist(), rel=1e-5)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """There is no Slurm here: commands that note their arguments, and keep the last script."""
    scripts = {
        "sbatch": f'cp "$1" {tmp_path}/script\nexit 1',
        "srun": "exit 1",
        "scancel": f'echo "$@" > {tmp_path}/cancelled',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return tmp_path


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_login_node_submits_gpu_jobs_and_cancels_them(cli, tiny, slurm, device):
    arguments = [*tiny.overrides, "hydra/launcher=slurm_gpu", f"device={device}", "seeds=1"]
    shown = cli("study.compare", *arguments)
    assert shown.code == 1 and "Traceback" not in shown.err
    script = (slurm / "script").read_text()
    assert all(line in script for line in ("--array=0-7", "--cpus-per-task=4", "--gpus-per-node=1"))
    name = (slurm / "cancelled").read_text().strip().removeprefix("--name=")
    assert name.startswith("fldl-bench-") and f"--job-name={name}" in script


@pytest.mark.parametrize(("launcher", "device"), [("slurm", "cpu"), ("slurm_gpu", "cuda")])
def test_auto_is_the_jobs_device(cli, launcher, device):
    assert f"device: {device}" in cli("dl.main", f"hydra/launcher={launcher}", "--cfg", "job").out


def test_a_long_sweep_is_several_slurm_arrays(cli, tiny, slurm, monkeypatch):
    monkeypatch.setattr("common.cli.launchers.Slurm.most_cells_at_once", 3)
    cli("dl.main", "-m", *tiny.overrides, "hydra/launcher=slurm", "seed=range(7)")
    assert "--array=0-2%" in (slurm / "script").read_text()


def test_stopping_a_sweep_stops_its_jobs_which_see_the_user_s_gpus(tiny, tmp_path, monkeypatch):
    (tmp_path / "rule.py").write_text(
        "import os, pathlib\n"
        "def rule(updates):\n"
        f"    seen = pathlib.Path('{tmp_path}', f'job-{{os.getpid()}}')\n"
        "    seen.exists() or seen.write_text(os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "    return updates.mean(0)\n"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    arguments = [
        "hydra/launcher=submitit_local",
        f"aggregator={tmp_path}/rule.py:rule",
        "workers=1",
    ]
    process = start("dl.main", "-m", *tiny.overrides, *arguments, "rounds=1000000", "seed=0,1")
    wait_for(lambda: list(tmp_path.glob("job-*")), process)
    process.terminate()
    process.communicate()
    (job,) = tmp_path.glob("job-*")
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(int(job.name.removeprefix("job-"))).wait(30)
    assert (process.returncode, job.read_text()) == (128 + signal.SIGTERM, "5,7")
    assert len(list(tiny.out.glob("*/checkpoint.safetensors"))) == 1


@pytest.mark.parametrize(
    "settings",
    [
        "network.participation=0.7 network.loss=0.2 network.delay=1 channel=[top_k,quantize] "
        "algorithm=gradient_tracking train.optimizer=adam train.local_epochs=1 "
        "aggregator=scclip strategy=fedadam attack=rop adversary.before=honest adversary.start=2",
        "adversary.server=true attack=sandtrap network.participation=0.7 objective=regression",
    ],
)
def test_flower_s_engine_gives_them_on_a_changing_network_too(tiny, tmp_path, cli, settings):
    arguments = ["fl.main", *tiny.overrides, "nodes=4", *settings.split()]
    done = command_line(tmp_path, *arguments, "runtime=ray", ray=True)
    assert done.returncode == cli(*arguments).code == 0, done.stderr
    runs = load_results(tiny.out).set_index("runtime")
    assert runs.loss["ray"] == pytest.approx(runs.loss["local"], rel=1e-4)
    assert runs.bytes_total["ray"] == runs.bytes_total["local"]
