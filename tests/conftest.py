import gc
import runpy
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from common.compute import hardware
from common.config import Config
from common.network.exchange import Exchange
from common.run import loop
from dl import GossipPlan
from fl import FederatedPlan

ROOT = Path(__file__).parent.parent
KINDS = {"fl": FederatedPlan, "dl": GossipPlan}


def pytest_sessionfinish():
    gc.unfreeze()  # what the commands froze, or torch's extensions report it as leaked


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture(autouse=True)
def threads(request, monkeypatch):
    """One, as the workers already fill the cores, unless the test is marked `threaded`."""
    count = 2 if request.node.get_closest_marker("threaded") else 1
    monkeypatch.setenv("OMP_NUM_THREADS", str(count))
    torch.set_num_threads(count)


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """scikit-learn's 8x8 digits: a real task small enough for hundreds of runs."""
    data = load_digits()
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    np.savez(path, x=data.images[:, None].astype(np.float32), y=data.target)
    return path


@pytest.fixture
def tokens(tmp_path):
    """Six word numbers an example, and the class of the first. Word 0 is rare filler."""
    numbers = np.random.default_rng(0).integers(1, 20, (600, 6))
    numbers[::50, -1] = 0
    np.savez(tmp_path / "words.npz", x=numbers, y=numbers[:, 0] % 2)
    return {"dataset__path": str(tmp_path / "words.npz")}


def measured_in(folder):
    """metrics.csv without its last column, the seconds: the only one that a rerun changes."""
    lines = (folder / "metrics.csv").read_text(encoding="utf-8").splitlines()
    assert lines[0].endswith(",seconds")
    return [line.rpartition(",")[0] for line in lines]


class Run:
    """A simulation and its state, to play by hand. Nothing is stored."""

    def __init__(self, plan):
        self.plan, self.roster, self.simulation = plan, plan.roster, plan.simulation()
        self.task, self.defence = self.simulation.task, self.simulation.defence
        self.attacked = self.simulation.schedule.full.wiring
        self.control = self.simulation.schedule.honest.wiring
        self.state = self.simulation.initial_state()

    @property
    def models(self):
        return self.state.models

    def play(self, rounds=1):
        def play_on(simulation):
            for _ in range(rounds):
                self.state = simulation.play(self.state, recycle=True)

        with hardware.computing_on(self.plan.device):
            self.simulation.run(play_on)

    def forge(self, round, starts, updates):
        """The adversary's message to each receiver, by its rank, or 0 for the server."""
        adversary, wiring = self.simulation.adversary, self.simulation.schedule[round].wiring
        return {
            int(self.roster.rows[receiver]): message
            for links, vectors in adversary.forge(
                self.state.tracks[0].adversary, Exchange(round, starts), updates
            )
            for row, message in zip(links, vectors.expand(len(links), -1), strict=True)
            for receiver in wiring.receivers[row]
        }


@dataclass
class Tiny:
    """Runs on the digits. Keys are dotted with a double underscore."""

    base: dict

    def config(self, **settings):
        changes = {key.replace("__", "."): value for key, value in settings.items()}
        return Config.parse(self.base).replace(changes)

    def plan(self, setting, **settings):
        return KINDS[setting](self.config(**settings))

    def run(self, setting, **settings):
        return loop.runner_of(KINDS[setting])(self.config(**settings))

    def started(self, setting, **settings):
        return Run(self.plan(setting, **settings))

    def played(self, setting, **settings):
        run = self.started(setting, **settings)
        run.play(run.plan.config.rounds)
        return run

    def models(self, setting, **settings):
        return self.played(setting, **settings).models

    @property
    def overrides(self):
        return [f"{key}={value}" for key, value in self.base.items()]

    @property
    def out(self):
        return Path(self.base["out"])


@pytest.fixture
def tiny(digits, tmp_path):
    data = {"dataset": "arrays", "dataset.path": str(digits)}
    return Tiny(
        data | {"model": "linear", "rounds": 5, "device": "cpu", "out": str(tmp_path / "out")}
    )


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch):
    """`python -m module arguments`, in this process to save importing torch each time."""

    def call(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        monkeypatch.delitem(sys.modules, module, raising=False)
        handler, code = signal.getsignal(signal.SIGTERM), 0
        try:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        except SystemExit as stop:
            code = stop.code
        finally:
            signal.signal(signal.SIGTERM, handler)
        return Outcome(code, *capsys.readouterr())

    return call
