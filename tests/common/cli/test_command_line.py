import json
import os
import shlex
import subprocess
import sys

import pytest
import yaml

from common.cli.overrides import as_overrides, parse
from tests.conftest import ROOT, measured_in


def only_folder(tiny):
    (folder,) = tiny.out.glob("*-seed*")
    return folder


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_a_run_shows_its_header_progress_table_and_folder(
    cli, tiny, setting, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    shown = cli(
        f"{setting}.main",
        *tiny.overrides,
        "attack=noisy",
        "topology=torus",
        "adversary.knowledge=local",
    )
    folder = only_folder(tiny)
    assert (shown.code, shown.err) == (0, "")
    for expected in (
        "arrays: 1,438 training",
        "node 8 runs noisy (epsilon=0.05); local",
        "round 5/5",
        "consensus distance",
        f"Result: {folder}",
    ):
        assert expected in shown.out
    assert {f.name for f in folder.glob("[!.]*")} == {
        "config.yaml",
        "metrics.csv",
        "run.json",
        "run.png",
        "summary.json",
    }
    assert list(tmp_path.iterdir()) == [tiny.out]

    def no_constants(name):
        raise AssertionError(name)

    summary = json.loads((folder / "summary.json").read_text(), parse_constant=no_constants)
    assert (summary["format"], summary["setting"], summary["status"], summary["rounds"]) == (
        1,
        setting,
        "finished",
        5,
    )
    assert list(summary["accuracy_by_node"]) == list("01234567")
    links, busiest = (18, 9) if setting == "fl" else (36, 4)
    assert (summary["bytes_total"], summary["bytes_busiest"]) == (
        5 * links * 650 * 4,
        5 * busiest * 650 * 4,
    )


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_the_stored_config_reruns_it(cli, tiny, setting, tmp_path):
    result = tiny.run(
        setting,
        attack="backdoor",
        aggregator={"name": "scclip", "tau": 0.5},
        pre=["nnm"],
        adversary__nodes=[3],
    )
    again = cli(f"{setting}.main", "--config-dir", result.folder, "--config-name", "config")
    assert f"Reused result: {result.folder}" in again.out
    cli(f"{setting}.main", "-cd", result.folder, "-cn", "config", f"out={tmp_path / 'other'}")
    assert measured_in(tmp_path / "other" / result.folder.name) == measured_in(result.folder)


def test_a_stored_name_is_not_interpolated(cli, tiny):
    result = tiny.run("dl", nodes=["${seed}", "b", "c"])
    assert "Reused result" in cli("dl.main", "-cd", result.folder, "-cn", "config").out


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        ("dl.main", "roundz=3", "Unknown key 'roundz'. Did you mean 'rounds'?"),
        ("dl.main", "train.lrr=3", "Did you mean 'train.lr'?"),
        ("dl.main", "attack=noisey", "Did you mean 'noisy'?"),
        ("dl.main", "topology=tours", "Did you mean 'torus'?"),
        ("dl.main", "aggregator=scclip aggregator.tua=1", "Did you mean 'aggregator.tau'?"),
        (
            "dl.main",
            "aggregator=scclip aggregator.tau=-1",
            "greater than 0, or 'ideal' or 'adaptive'",
        ),
        ("dl.main", "aggregator=krum aggregator.f=-1", "aggregator.f=-1 is not valid"),
        ("dl.main", "train.lr=-0.1", "train.lr=-0.1 is not valid. Expected: greater than 0"),
        ("dl.main", "attack=noisy attack.epsilon=1", "Did you mean 'epsilon'?"),
        ("dl.main", "pre=[nnm,clip] pre.tau=-1", "pre.tau=-1 is not valid"),
        ("dl.main", "epsilon=nan", "epsilon=nan is not valid"),
        ("dl.main", "mixing=metropolys", "'metropolis'"),
        ("dl.main", "adversary.count=10", "10 Byzantine nodes of 9"),
        ("dl.main", "adversary.nodes=[12]", "Unknown node in adversary.nodes: '12'"),
        ("dl.main", "adversary.links=[0,8]", "node 8, which is Byzantine"),
        ("dl.main", "topology=torus nodes=7", "7 is no such number"),
        (
            "dl.main",
            "topology=torus attack=sandtrap attack.victim=0",
            "not a neighbour of the adversary. Choose among 2, 5, 6, 7",
        ),
        ("fl.main", "attack=sandtrap", "attack=sandtrap has no FL form"),
        ("dl.main", "attack=isolation adversary.consistent=true", "no FL form"),
        ("dl.main", "attack=state_override attack.target=nowhere", "not zeros, random, or a file"),
        ("dl.main", "epsilon=1,2", "add -m"),
        ("dl.main", "-m attack=noisy,noisey", "Unknown attack 'noisey'"),
        (
            "dl.main",
            "adversary.nodes=[Zürich,Bern]",
            """Quote it: 'adversary.nodes=["Zürich",Bern]'""",
        ),
        ("dl.main", "rounds", "Write key=value"),
        ("dl.main", "device=cuda:63", "no such GPU"),
        ("dl.main", "nodes=20000", "nodes=20000 is not valid"),
        (
            "dl.main",
            "nodes=1400 model=mlp model.hidden=16000 train.batch_size=100000000",
            "GB of memory",
        ),
        ("dl.main", "eval.split=validation", "dataset.validation=0.1"),
        ("dl.main", "aggregator=missing.py:rule", "no plug-in file missing.py"),
        ("dl.main", "aggregator=mda nodes=40 adversary.count=5", "its limit is 20,000"),
        ("dl.main", "+experiment=nope", "Could not find 'experiment/nope'"),
        ("study.compare", "epsilon=1,2", "not a sweep"),
        ("study.reproduce", "attack=alie", "set attack themselves"),
        ("study.report", "", "no results"),
    ],
)
def test_bad_input_gets_one_clear_message_before_training(cli, tiny, module, arguments, message):
    shown = cli(module, *tiny.overrides, *arguments.split())
    assert shown.code == 2
    assert message in shown.err
    assert len(shown.err.splitlines()) == 1
    assert not tiny.out.exists()


def test_help_lists_the_choices(cli):
    assert all(
        word in cli("dl.main", "--help").out
        for word in ("dumbbell", "scclip [tau]", "min_max", "cifar100", "train.lr=0.01")
    )
    assert "fedtrimmedavg" in cli("fl.main", "--help").out


def test_an_option_of_another_choice_is_accepted_but_named(cli, tiny):
    assert (
        "Not used by this run: aggregator.tau, epsilon."
        in cli("dl.main", *tiny.overrides, "aggregator.tau=2", "epsilon=1").out
    )
    assert tiny.run("dl").reused


def test_own_yaml_files_compose_and_a_shadowed_one_is_refused(cli, tmp_path):
    (tmp_path / "attack").mkdir()
    (tmp_path / "attack" / "mine.yaml").write_text("name: sandtrap\nvictim: 2\n")
    (tmp_path / "night.yaml").write_text("rounds: 7\naggregator: scclip\nout: runs/${seed}\n")
    arguments = ["--config-dir", tmp_path, "--config-name", "night", "--cfg", "job"]
    printed = yaml.safe_load(
        cli(
            "dl.main", *arguments, "attack=mine", "aggregator.tau=3", "seed=4", "+experiment=quick"
        ).out
    )
    assert (printed["attack"], printed["aggregator"]) == (
        {"name": "sandtrap", "victim": 2},
        {"name": "scclip", "tau": 3},
    )
    assert (printed["model"]["name"], printed["out"]) == ("linear", "runs/4")

    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "paper.yaml").write_text("rounds: 1\n")
    assert "name of a built-in file" in cli("dl.main", *arguments).err


@pytest.mark.parametrize(
    "value",
    [
        "St. Gallen",
        "Zürich",
        "it's",
        'a "b"',
        "a,b",
        "1.10",
        "007",
        "true",
        "C:\\x\\",
        "$(id)",
        ["a b", "c"],
        1e-05,
    ],
)
def test_a_printed_command_gives_back_the_value(value):
    (typed,) = shlex.split(as_overrides({"key": value}))
    assert parse(typed).value() == value


def test_gossip_needs_no_flower_and_prints_no_library_noise(tiny):
    hide_flower = (
        "import sys, runpy; sys.modules['flwr'] = None; runpy.run_module('dl.main', "
        "run_name='__main__', alter_sys=True)"
    )
    for start in (["-c", hide_flower], ["-m", "fl.main"]):
        done = subprocess.run(
            [sys.executable, *start, *tiny.overrides],
            capture_output=True,
            text=True,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )
        assert (done.returncode, done.stderr) == (0, "")
