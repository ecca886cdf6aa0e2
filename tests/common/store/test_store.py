import errno
import os

import numpy as np
import pytest

from common.files import StorageError
from common.store.results import read_result
from study import load_results
from tests.conftest import ROOT


def test_keys_that_do_not_apply_stay_out_of_the_identity(tiny):
    def same(setting, **changes):
        return tiny.plan(setting).folder == tiny.plan(setting, **changes).folder

    assert same("fl", topology="ring", mixing="metropolis", adversary__links="all")
    assert same(
        "dl", strategy="fedadam", runtime="ray", checkpoint_seconds=1, epsilon=3, aggregator__f=2
    )
    assert same(
        "dl",
        adversary={
            "knowledge": "local",
            "consistent": True,
            "start": 2,
            "nodes": [8],
            "links": "all",
        },
    )
    assert (
        tiny.plan("dl", attack="noisy").folder
        == tiny.plan("dl", attack="noisy", epsilon=0.05).folder
    )
    for change in (
        {"seed": 1},
        {"topology": "ring"},
        {"train__lr": 0.1},
        {"adversary__count": 2},
        {"adversary__links": [0]},
        {"pre": "nnm"},
        {"eval__every": 2},
        {"dataset__validation": 0.1},
    ):
        assert not same("dl", **change)


def test_changed_data_graph_or_source_is_never_reused(tiny, digits, tmp_path, monkeypatch):
    data, graph = tmp_path / "data.npz", tmp_path / "graph.txt"
    data.write_bytes(digits.read_bytes())
    graph.write_text("a b\nb c\n")
    settings = {"dataset__path": str(data), "topology": {"name": "file", "path": str(graph)}}
    assert [tiny.run("dl", **settings).reused for _ in range(2)] == [False, True]
    graph.write_text("a b\nb c\na c\n")
    assert not tiny.run("dl", **settings).reused
    np.savez(data, x=np.load(digits)["x"], y=np.roll(np.load(digits)["y"], 1))
    assert not tiny.run("dl", **settings).reused
    monkeypatch.setattr("common.store.identity.SOURCE", "edited")
    assert not tiny.run("dl", **settings).reused


def test_a_failing_cell_is_logged_and_the_rest_go_on(cli, tiny, tmp_path):
    (tmp_path / "bad.py").write_text("def rule(updates):\n    return 1 / 0\n")
    arguments = [
        "-m",
        *tiny.overrides,
        f"aggregator={tmp_path}/bad.py:rule,mean",
        "attack=noisy,sandtrap",
    ]
    shown = cli("fl.main", *arguments)
    assert shown.code == 1
    assert "return 1 / 0" in shown.err and "1 failed" in shown.err
    assert sorted(load_results(tiny.out).status) == [
        "failed",
        "finished",
        "not_applicable",
        "not_applicable",
    ]
    assert "1 reused, 2 not applicable, 1 to do" in cli("fl.main", *arguments).out


@pytest.mark.parametrize("module", ["dl.main", "study.compare", "study.stress"])
def test_a_dry_run_counts_and_estimates_but_writes_nothing(cli, tiny, module):
    shown = cli(
        module, *tiny.overrides, "dry_run=true", *(["-m", "seed=range(3)"] * (module == "dl.main"))
    )
    assert shown.code == 0
    assert {"dl.main": "3 to do", "study.compare": "40 to do", "study.stress": "about 321 runs"}[
        module
    ] in shown.out
    assert "in about" in shown.out
    assert not tiny.out.exists()


@pytest.mark.parametrize("name", ["summary.json", "metrics.csv", "run.json"])
def test_a_damaged_result_is_named_and_run_again(cli, tiny, name):
    other, result = tiny.run("dl", seed=1), tiny.run("dl")
    (result.folder / name).write_text((result.folder / name).read_text()[:150])
    assert list(load_results(tiny.out).run) == [other.folder.name]
    assert "is damaged" in cli("dl.main", *tiny.overrides).err
    assert read_result(result.folder).summary["accuracy_mean"] == result.summary["accuracy_mean"]


def test_a_full_disk_gives_a_message_and_harms_nothing(tiny, monkeypatch):
    tiny.run("dl", seed=1)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(os, "fsync", full)
        tiny.run("dl")
    assert not list(tiny.out.rglob("*.partial"))
    assert [tiny.run("dl", seed=seed).reused for seed in (0, 1)] == [False, True]


def test_a_result_of_format_1_opens():
    """tests/format_1 was written by the first release. Never regenerate it."""
    runs, curves = (
        load_results(ROOT / "tests" / "format_1", curves=flag) for flag in (False, True)
    )
    assert runs[["setting", "attack", "status", "format"]].to_numpy().tolist() == [
        ["dl", "noisy", "finished", 1]
    ]
    assert curves.query("round == 2").accuracy.mean() == pytest.approx(runs.accuracy_mean[0])
