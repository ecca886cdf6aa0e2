"""A run uses exactly what its identity hashed, and the identity covers what changes the numbers."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from common.inputs import Changed, pinned
from common.run import loop
from common.run.sweep import Sweep
from common.store.identity import source_digest
from study import load_results
from tests.conftest import ROOT


def save_linear(path, value):
    state = {"1.weight": torch.full((10, 64), value), "1.bias": torch.zeros(10)}
    safetensors.torch.save_file(state, path)


def test_a_target_edited_mid_sweep_is_not_stored_under_the_old_hash(tiny, tmp_path):
    save_linear(target := tmp_path / "target.safetensors", 0.0)
    attack = {"name": "state_override", "target": str(target)}
    plan = tiny.plan("dl", attack=attack)
    save_linear(target, 1.0)
    (result,) = Sweep().run([plan])
    assert result.status == "failed" and "changed after this command" in result.summary["reason"]
    save_linear(target, 0.0)
    assert tiny.run("dl", attack=attack).summary["model_norm"] < 1e-4


def test_one_command_never_mixes_two_versions_of_its_data(tiny, digits, tmp_path):
    data = shutil.copy(digits, tmp_path / "data.npz")
    with pinned():
        first = tiny.plan("dl", dataset__path=str(data))
        np.savez(data, x=np.load(digits)["x"], y=np.roll(np.load(digits)["y"], 1))
        second = tiny.plan("dl", dataset__path=str(data))
    assert first.folder == second.folder
    for plan in (second, first.portable().plan()):  # here, and in a launcher's worker
        with pytest.raises(Changed, match="The data"):
            loop.run(plan)


def test_a_worker_runs_the_plugin_and_graph_that_were_hashed(tiny, tmp_path):
    rule, helper, graph = (tmp_path / name for name in ("rule.py", "late.py", "graph.txt"))
    rule.write_text(
        "def rule(updates):\n    import late\n    return late.SCALE * updates.mean(0)\n"
    )
    helper.write_text("SCALE = 1\n")
    graph.write_text("0 1\n1 2\n2 3\n3 0\n")
    plan = tiny.plan("dl", aggregator=f"{rule}:rule", topology={"name": "file", "path": str(graph)})
    helper.write_text("SCALE = 0\n")
    graph.write_text("0 1\n1 2\n2 3\n")
    result = loop.run(plan.portable().plan())
    assert result.folder == plan.folder
    expected = tiny.run("dl", topology="ring", nodes=4).summary["loss"]
    assert result.summary["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_worker_with_other_code_refuses(tiny, monkeypatch):
    portable = tiny.plan("dl").portable()
    monkeypatch.setattr("common.store.identity.SOURCE", "edited")
    with pytest.raises(Changed, match="benchmark's code"):
        portable.plan()


def test_new_weights_that_a_model_loads_are_a_new_run(tiny, tmp_path):
    save_linear(weights := tmp_path / "weights.safetensors", 0.0)
    (tmp_path / "model.py").write_text(
        "import safetensors.torch\nfrom torch import nn\n"
        "def model():\n"
        "    module = nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Linear(10, 10))\n"
        f"    module.load_state_dict(safetensors.torch.load_file('{weights}'), strict=False)\n"
        "    return module\n"
    )
    model = f"{tmp_path}/model.py:model"
    assert [tiny.run("dl", model=model).reused for _ in range(2)] == [False, True]
    plans = [tiny.plan("dl", model=model, seed=seed) for seed in (1, 2)]
    assert plans[0].settings["model"] == plans[1].settings["model"]  # so seeds are averaged
    save_linear(weights, 0.1)
    assert not tiny.run("dl", model=model).reused
    with pytest.raises(Changed, match="loads"):
        loop.run(plans[0])
    # Once they are loaded, a run outlives their source, such as a model hub that stops answering.
    result = loop.run(tiny.plan("dl", model=model, seed=3), lambda *_: weights.unlink(True))
    assert result.status == "finished"


@pytest.mark.parametrize("given", [True, False])
def test_a_file_named_in_an_option_is_hashed(tiny, tmp_path, given):
    (scale := tmp_path / "scale.txt").write_text("1")
    (tmp_path / "rule.py").write_text(
        f"def rule(updates, files=['{scale}']):\n"
        "    return float(open(files[0]).read()) * updates.mean(0)\n"
    )
    rule = {"name": f"{tmp_path}/rule.py:rule"} | ({"files": [str(scale)]} if given else {})
    assert [tiny.run("dl", aggregator=rule).reused for _ in range(2)] == [False, True]
    scale.write_text("0.0")
    assert tiny.run("dl", aggregator=rule).summary["model_norm"] == 0
    with pytest.raises(Changed, match=r"scale\.txt"):
        loop.run(tiny.plan("dl", aggregator=rule, seed=1), lambda *_: scale.write_text("0.50"))


def test_comments_and_display_code_are_not_in_the_identity(tiny, tmp_path):
    for package in ("common", "dl", "fl"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("*.pyc"))
    before = source_digest(tmp_path)

    def edit(name, old, new):
        (file,) = tmp_path.rglob(name)
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
        return source_digest(tmp_path)

    assert edit("display.py", "Reused result", "Stored result") == before
    assert edit("clipping.py", "class Balance", "# A comment.\nclass Balance") == before
    assert edit("clipping.py", "Fang et al.", "Fang and others") == before
    assert edit("clipping.py", "alpha: Fraction = 0.5", "alpha: Fraction = 0.4") != before

    (rule := tmp_path / "rule.py").write_text("def rule(updates):\n    return updates.mean(0)\n")
    tiny.run("dl", aggregator=f"{rule}:rule")
    rule.write_text('def rule(updates):\n    """Mean."""\n    return updates.mean( 0 )  # plain\n')
    assert tiny.run("dl", aggregator=f"{rule}:rule").reused


@pytest.mark.parametrize("strategy", ["fedavg", "fedmedian"])
def test_mixing_changes_nothing_under_flower_s_own_strategy(tiny, strategy):
    settings = {"strategy": strategy, "attack": "state_override", "partition": "quantity"}
    twins = [{"mixing": mixing, "rounds": 2} | settings for mixing in ("uniform", "size")]
    assert len({tiny.plan("fl", **twin).folder for twin in twins}) == 1
    assert torch.equal(*(tiny.models("fl", **twin) for twin in twins))


@pytest.mark.parametrize("claimed", [None, 20, 5000])
def test_an_override_lands_under_fedavg_s_real_weights(tiny, claimed):
    settings = {"attack": "state_override", "partition": "quantity", "rounds": 1}
    models = tiny.models("fl", strategy="fedavg", adversary__claimed_examples=claimed, **settings)
    assert_close(models, torch.zeros_like(models))


@pytest.mark.parametrize("name", ["config.yaml", "models/node-3.safetensors"])
def test_a_truncated_file_is_never_reused(cli, tiny, name):
    file = tiny.run("dl", save_models=True).folder / name
    whole = file.read_bytes()
    file.write_bytes(whole[:-20])
    assert len(load_results(tiny.out)) == 1  # its scores are still sound
    assert f"{name} has changed" in cli("dl.main", *tiny.overrides, "save_models=true").err
    assert file.read_bytes() == whole


def test_long_names_get_model_files_of_their_own(tiny):
    names = ["ж" * 50 + "1", "ж" * 50 + "2", "a/b", "attacker"]
    result = tiny.run("dl", nodes=names, save_models=True)
    assert len(list(result.folder.glob("models/node-*.safetensors"))) == 3
    assert tiny.run("dl", nodes=names, save_models=True).reused
