"""Hydra's idioms, as someone who knows Hydra would try them."""

import logging
import os
import shlex
import subprocess
import sys
from datetime import datetime

import pytest
import yaml
from hydra.experimental.callback import Callback

from common.cli.composer import Composer
from common.cli.overrides import as_overrides
from common.config import Config
from study import load_results
from study.analysis import claims

# Users would see them, and could do nothing about them.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")


@pytest.fixture(autouse=True)
def in_an_empty_folder(in_the_checkout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])  # Hydra configures logging for good
    monkeypatch.setattr(logging.root, "level", logging.root.level)


@pytest.fixture
def cells(cli):
    def printed(*arguments, module="dl.main", cfg="job"):
        shown = cli(module, *arguments, "--cfg", cfg)
        assert (shown.code, shown.err) == (0, "")
        return list(yaml.safe_load_all(shown.out))

    return printed


@pytest.fixture
def write(tmp_path):
    def file(name, text):
        path = tmp_path / "conf" / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# @package _global_\n{text}" if "experiment" in name else text)

    return file


def without_out(tiny):
    return [text for text in tiny.overrides if not text.startswith("out=")]


def stored(tmp_path):
    return sorted(str(file.parents[1].relative_to(tmp_path)) for file in tmp_path.rglob("run.json"))


@pytest.mark.parametrize(
    "name", [name for name, it in vars(claims).items() if isinstance(it, claims.Claim)]
)
def test_an_experiment_file_holds_the_runs_of_its_claim(cells, name):
    def as_run(setting, config):
        """Less the keys that have no effect on it."""
        changes = {"topology": "complete"} if setting == "fl" else {}
        return config.replace(changes | ({"epsilon": None} if config.attack.name == "none" else {}))

    asked = getattr(claims, name).runs.values()
    for setting in ("fl", "dl"):
        printed = cells(f"+experiment={name.lower()}", "seed=0", module=f"{setting}.main")
        made = [as_run(setting, Config.parse(cell)) for cell in printed]
        wanted = [Config.parse({"dataset": "mnist", **it}) for at, it in asked if at == setting]
        assert all(config in made for config in wanted)
        attacked = [config for config in made if config.attack.name != "none"]
        if wanted:
            assert all(config in wanted for config in attacked)
        else:  # the attack has no FL form, which leaves the controls
            assert len(attacked) < len(made)


def test_a_file_s_sweep_runs_as_one_table_and_leaves_no_litter(cli, tiny, write, tmp_path):
    params = "{seed: range(3), attack: 'none,noisy'}"
    write("experiment/mine", f"hydra: {{mode: MULTIRUN, sweeper: {{params: {params}}}}}")
    arguments = ["dl.main", "-cd", "conf", "+experiment=mine", *without_out(tiny), "seed=7"]
    assert "2 runs, 0 reused" in cli(*arguments).out
    assert "2 runs, 2 reused" in cli(*arguments).out
    results = load_results("outputs")
    assert sorted(zip(results.attack, results.seed, strict=True)) == [("noisy", 7), ("none", 7)]
    assert {path.name for path in tmp_path.iterdir()} == {"conf", "outputs"}
    assert len(list(tmp_path.glob("outputs/*"))) == 2


def test_a_sweep_composes_once_for_each_set_of_files(cells, monkeypatch):
    loads, load = [], Composer._load
    monkeypatch.setattr(Composer, "_load", lambda *it: loads.append(it) or load(*it))
    assert len(cells("-m", "+experiment=quick,paper", "seed=range(3)", "model=glob(*)")) == 24
    assert len(loads) == 3  # and once without the swept file


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${model.name}", "mlp"),
        ("${model.hidden}-${train.lr}", "100-0.01"),
        ("${hydra:job.name}", "fldl-bench"),
        ("${hydra:runtime.choices.model}", "mlp"),
        ("${hydra:run.dir}", "outputs"),
        ("${now:%Y}", str(datetime.now().year)),
    ],
)
def test_interpolation(cells, text, value):
    assert cells("model=mlp", f"out=runs/{text}", "--resolve")[0]["out"] == f"runs/{value}"


def test_a_folder_can_be_named_after_the_overrides(cells):
    without_itself = "hydra.job.config.override_dirname.exclude_keys=[out]"
    (shown,) = cells("rounds=2", "model=mlp", "out=${hydra:job.override_dirname}", without_itself)
    assert shown["out"] == "model=mlp,rounds=2"


def test_a_sweep_s_jobs_have_their_own_number_and_share_one_time(cells):
    printed = cells("-m", "seed=5,6", "out='${hydra:job.num} ${now:%f}'")
    numbers, times = zip(*(cell["out"].split() for cell in printed), strict=True)
    assert numbers == ("0", "1") and times[0] == times[1]


def test_hydra_s_folders_are_the_result_store(cli, tiny, tmp_path):
    folders = ["hydra.run.dir=one/${model.name}", "hydra.sweep.dir=many/${seed}"]
    cli("dl.main", *without_out(tiny), *folders)
    cli("dl.main", *without_out(tiny), *folders, "hydra.mode=MULTIRUN", "seed=1,2")
    assert stored(tmp_path) == ["many/1", "many/2", "one/linear"]


def test_cfg_shows_hydra_s_keys_and_resolves_them_on_request(cells):
    assert cells("out=x", cfg="hydra")[0]["hydra"]["run"]["dir"] == "${out}"
    (resolved,) = cells("out=x", "--resolve", cfg="all")
    assert (resolved["hydra"]["run"]["dir"], resolved["rounds"]) == ("x", 300)
    assert cells("train.lr=0.5", "-p", "train.lr") == [0.5]


def test_info_shows_the_defaults_list_and_the_settings(cli):
    shown = cli("fl.main", "+experiment=quick", "attack=alie", "rounds=7", "--info", "config").out
    for line in ("experiment: quick", "attack: alie", "aggregator: mean", "\nrounds: 7\n"):
        assert line in shown


@pytest.mark.parametrize("module", ["fl.main", "dl.main"])
def test_a_defaults_list_chooses_and_the_command_line_wins(cells, write, module):
    write("experiment/mine", "defaults: [override /attack: alie, override /topology: ring]")
    write("experiment/other", "model: linear")
    write("model/mlp", "{name: mlp, hidden: 7}")
    (cell,) = cells("-cd", "conf", "+experiment=mine", module=module)
    assert (cell["attack"]["name"], cell["topology"]["name"]) == ("alie", "ring")
    (cell,) = cells("-cd", "conf", "model=mlp", "+experiment=other", module=module)
    assert cell["model"] == {"name": "mlp", "hidden": 7}


def test_a_data_folder_beside_a_file_of_settings_is_no_config(cells, write, tmp_path):
    write("night", "rounds: 7")
    (tmp_path / "conf" / "dataset" / "mnist").mkdir(parents=True)
    assert cells("-cd", "conf", "-cn", "night", "dataset=mnist")[0]["dataset"] == {"name": "mnist"}


def test_the_released_version_s_config_still_composes(cells, request):
    (folder,) = request.config.rootpath.glob("tests/format_1/dl-*")
    (cell,) = cells("--config-dir", folder, "--config-name", "config")
    assert Config.parse(cell) == Config.parse(yaml.safe_load((folder / "config.yaml").read_text()))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("attack=no", "attack=noisy attack=non_finite attack=none"),
        ("-m +experiment=s", "+experiment=sandtrap +experiment=state_override"),
        ("aggregator=scclip aggregator.t", "aggregator.tau="),
        ("train.l", "train.local_epochs= train.local_steps= train.lr="),
    ],
)
def test_completion(cli, monkeypatch, typed, offered):
    monkeypatch.setenv("COMP_LINE", f"python -m dl.main {typed}")
    assert cli("dl.main", "-sc", "query=bash").out.split() == offered.split()


def test_bash_asks_the_command_that_is_being_typed(cli, request):
    script = cli("dl.main", "-sc", "install=bash").out
    press_tab = '_fldl_bench; echo "${COMPREPLY[@]}"'
    line = f"{sys.executable} -m dl.main topology=to"
    variables = {"COMP_LINE": line, "COMP_POINT": str(len(line))}
    environment = os.environ | variables | {"PYTHONPATH": str(request.config.rootpath)}
    shown = subprocess.check_output(["bash", "-c", script + press_tab], env=environment, text=True)
    assert shown == "topology=torus\n"


class Diary(Callback):
    def note(self, *words):
        print("diary:", *words)

    def on_run_start(self, config, **_):
        self.note("run", os.environ["COLOUR"])

    def on_run_end(self, config, job_return, **_):
        self.note("end", job_return.return_value.summary["rounds"])

    def on_multirun_start(self, config, **_):
        self.note("sweep", config.train.lr)

    def on_multirun_end(self, config, **_):
        self.note("end")

    def on_job_start(self, config, **_):
        self.note("job", config.hydra.job.num)

    def on_job_end(self, config, job_return, **_):
        self.note(job_return.cfg.aggregator.name, job_return.status.name)


@pytest.mark.parametrize(
    ("arguments", "diary"),
    [
        ("", "run red, job 0, mean COMPLETED, end 5"),
        (
            "-m aggregator=mean,bad.py:rule",
            "sweep 0.01, job 0, job 1, mean COMPLETED, bad.py:rule FAILED, end",
        ),
    ],
)
def test_callbacks_hear_of_each_job(cli, tiny, tmp_path, arguments, diary):
    (tmp_path / "bad.py").write_text("def rule(updates):\n    return 1 / 0\n")
    keys = [f"+hydra.callbacks.diary._target_={__name__}.Diary", "+hydra.job.env_set.COLOUR=red"]
    lines = cli("dl.main", *tiny.overrides, *keys, *arguments.split()).out.splitlines()
    heard = [line.removeprefix("diary: ") for line in lines if line.startswith("diary: ")]
    assert ", ".join(heard) == diary


def test_optuna_optimises_the_validation_score(cli, tiny, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.direction=maximize",
        "hydra.sweeper.n_trials=3",
    ]
    arguments = ["-m", *tiny.overrides, *search, "train.lr=tag(log,interval(1e-4,0.1))"]
    shown = cli("dl.main", *arguments)
    best = yaml.safe_load((tiny.out / "optimization_results.yaml").read_text())
    trials = load_results(tiny.out)
    assert (len(trials), set(trials["eval.split"])) == (3, {"validation"})
    winner = trials.loc[trials["train.lr"] == best["best_params"]["train.lr"]]
    assert best["best_value"] == winner.accuracy_mean.item() == trials.accuracy_mean.max()
    assert "Best parameters" in shown.out and list(tmp_path.iterdir()) == [tiny.out]

    assert "must not tune on the test data" in cli("dl.main", *arguments, "eval.split=test").err
    assert "no one score" in cli("study.compare", *arguments).err
    undirected = [word for word in arguments if "direction" not in word]
    assert "would seek the lowest score" in cli("dl.main", *undirected).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hydra.job.chdir=true", "hydra.job.chdir cannot be set here"),
        ("hydra.output_subdir=.hydra", "its own config.yaml"),
        ("-m hydra.sweep.subdir=x", "named after its settings"),
        ("-m hydra.sweeper.max_batch_size=2", "the basic sweeper makes no use of it"),
        ("+hydra.launcher.n_jobs=2", "the basic launcher makes no use of it"),
        ("+hydra.swep.dir=x", "Hydra has no such key"),
        ("hydra.run.dir=a out=b", "both name the result store"),
        ("-m hydra.verbose=true,false", "cannot vary in a sweep"),
        ("-m -cd conf +experiment=quick,cluster", "differs between this sweep's files"),
        ("+experiment=noisy hydra.mode=RUN", "add -m"),
        ("+hydra.callbacks.x._target_=no.Such", "Error locating target 'no.Such'"),
        ("out=${nope}", "Interpolation key 'nope' not found"),
        ("-m attack=glob(zz*)", "gives no value"),
        ("--resolve", "go with --cfg"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cli, write, arguments, message):
    write("experiment/cluster", "defaults: [override /hydra/launcher: slurm]")
    shown = cli("dl.main", *arguments.split())
    assert (shown.code, len(shown.err.splitlines())) == (2, 1)
    assert message in shown.err


def test_a_name_like_an_interpolation_stays_text(cli, tiny, write):
    names = ["${seed}", "\\${seed}", "a\\\\${x} ${", "$"]
    typed = [*tiny.overrides, *shlex.split(as_overrides({"nodes": names}))]
    write("printed", cli("dl.main", *typed, "--cfg", "job").out)
    assert cli("dl.main", *typed).code == 0
    assert "Reused result" in cli("dl.main", "-cd", "conf", "-cn", "printed").out
    (run,) = tiny.out.glob("*/run.json")
    assert yaml.safe_load(run.read_text())["names"] == names
