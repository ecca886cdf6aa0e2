import runpy
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from common.compute import hardware
from common.config import Config
from common.run.plan import Plan
from dl import Gossip
from fl import Federation

ROOT = Path(__file__).parent.parent
KINDS = {"fl": Federation, "dl": Gossip}


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """scikit-learn's 8x8 digits: a real task small enough for hundreds of runs."""
    data = load_digits()
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    np.savez(path, x=data.images[:, None].astype(np.float32), y=data.target)
    return path


@dataclass
class Tiny:
    """Runs on the digits. Keys are dotted with a double underscore."""

    base: dict

    def config(self, **settings):
        changes = {key.replace("__", "."): value for key, value in settings.items()}
        return Config.parse(self.base).replace(changes)

    def plan(self, setting, **settings):
        return Plan(KINDS[setting], self.config(**settings))

    def run(self, setting, **settings):
        return KINDS[setting].run(self.config(**settings))

    def played(self, setting, **settings):
        """The simulation after all its rounds, with nothing stored."""
        simulation = self.plan(setting, **settings).simulation()
        rounds = range(simulation.config.rounds)
        with hardware.computing_on(simulation.plan.device):
            simulation.host(lambda: [simulation.play(round) for round in rounds])
        return simulation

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
