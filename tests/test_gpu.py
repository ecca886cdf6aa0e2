"""A GPU gives the CPU's numbers up to rounding, and its own again to the last bit."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from common.aggregators import AGGREGATORS, PRE_AGGREGATORS
from common.attacks import ATTACKS
from common.run import loop
from common.store.results import read_result
from fl.flower_strategies import STRATEGIES
from tests.common.learning.test_any_module import BLOCKS, EMBEDDINGS, composed
from tests.common.store.test_resuming import EVERYTHING, stop_after
from tests.conftest import measured_in

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TORUS = {"topology": "torus"}
PLACES = {"fl": ("fl", {}), "complete": ("dl", {}), "torus": ("dl", TORUS)}


def twice_on_the_gpu(tiny, setting, **settings):
    first, second = (
        tiny.run(setting, **settings, device="cuda", save_models=True, out=str(tiny.out / name))
        for name in ("first", "second")
    )
    assert first.run["hardware"]["gpu"]
    assert measured_in(first.folder) == measured_in(second.folder)
    return first


def assert_as_on_the_cpu(tiny, setting, **settings):
    gpu = twice_on_the_gpu(tiny, setting, **settings)
    cpu = tiny.run(setting, **settings, save_models=True)
    assert (gpu.status, gpu.summary["bytes_total"]) == (cpu.status, cpu.summary["bytes_total"])
    for file in (cpu.folder / "models").glob("*.safetensors"):
        ours, theirs = map(safetensors.torch.load_file, (gpu.folder / "models" / file.name, file))
        assert_close(ours, theirs, rtol=1e-3, atol=1e-4, equal_nan=True)
    # Rounding may move one example of 360 across a boundary.
    ours, theirs = (it.metrics.drop(columns="seconds") for it in (gpu, cpu))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-3, atol=5e-3)


@pytest.mark.parametrize("rule", AGGREGATORS.builtins)
@pytest.mark.parametrize("attack", ["noisy", "non_finite"])
@pytest.mark.parametrize("place", PLACES)
def test_each_rule(tiny, rule, attack, place):
    setting, graph = PLACES["complete" if (rule, place) == ("bulyan", "torus") else place]
    assert_as_on_the_cpu(tiny, setting, aggregator=rule, attack=attack, **graph)


@pytest.mark.parametrize("pre", PRE_AGGREGATORS.builtins)
@pytest.mark.parametrize("attack", ["ipm", "non_finite"])
def test_each_pre_aggregator(tiny, pre, attack):
    assert_as_on_the_cpu(tiny, "dl", pre=pre, aggregator="median", attack=attack, **TORUS)


@pytest.mark.parametrize(
    ("attack", "place"),
    [
        (name, place)
        for name, kind in ATTACKS.builtins.items()
        for place in ("fl", "torus")
        if name != "adaptive" and (kind.has_fl_form or place != "fl")
    ],
)
@pytest.mark.parametrize("knowledge", ["omniscient", "local"])
def test_each_attack(tiny, attack, place, knowledge):
    setting, graph = PLACES[place]
    threat = {"knowledge": knowledge, "count": 2}
    assert_as_on_the_cpu(tiny, setting, attack=attack, adversary=threat, **graph)


@pytest.mark.parametrize("rule", AGGREGATORS.builtins)
@pytest.mark.parametrize("attack", [{"attack": "adaptive"}, {"attack": "ipm", "epsilon": "search"}])
def test_a_search_does_the_same_damage(tiny, rule, attack):
    """Rounding may choose between candidates that are equally good, so the models can differ."""
    settings = {"aggregator": rule, "rounds": 2, **attack}
    gpu, cpu = twice_on_the_gpu(tiny, "dl", **settings), tiny.run("dl", **settings)
    assert gpu.summary["loss"] == pytest.approx(cpu.summary["loss"], rel=0.02)


@pytest.mark.parametrize("strategy", STRATEGIES.builtins)
def test_each_of_flower_s_strategies(tiny, strategy):
    assert_as_on_the_cpu(tiny, "fl", strategy=strategy, attack="noisy")


@pytest.mark.parametrize("name", BLOCKS)
def test_each_kind_of_layer(tiny, tokens, name):
    embedding = EMBEDDINGS[list(BLOCKS).index(name) % len(EMBEDDINGS)]
    assert_as_on_the_cpu(tiny, "dl", model=composed([name], embedding), **tokens)


@pytest.mark.parametrize(
    "settings",
    [
        *({"model": name} for name in ("mlp", "cnn", "resnet", "examples/model.py:TwoLayers")),
        {"model": "cnn", "attack": "backdoor", "aggregator": "zeno"},
        {"model": "mlp", "attack": "label_flip", "aggregator": "fltrust"},
        {"train": {"optimizer": "adamw", "lr": 0.001, "weight_decay": 0.1, "local_steps": 2}},
        {"train": {"local_epochs": 1, "proximal": 0.1}, "partition": "quantity"},
        {"train__class_weights": "balanced", "metric": "auc"},
        {"metric": "f1", "dataset__validation": 0.2, "eval__split": "validation"},
        {"objective": "regression", "attack": "label_flip", "train__lr": 0.001},
        {"algorithm": "gradient_tracking", "attack": "alie", "adversary__knowledge": "local"},
        {"network": {"participation": 0.6, "loss": 0.2, "delay": 2}, "attack": "noisy"},
        {"network": {"gossip_steps": 2}, "topology": "random_peers", "attack": "ipm"},
        {"channel": ["clip", "gaussian", "top_k"], "attack": "noisy"},
        {"attack": "ipm", "adversary": {"start": 2, "before": "honest", "consistent": True}},
        {"attack": {"name": "state_override", "target": "random"}},
        {"attack": {"name": "fang", "against": "krum"}, "aggregator": "krum"},
        {"attack": "examples/attack.py:stale_echo", "aggregator": "examples/rules.py:Reputation"},
        {
            "attack": "examples/subclasses.py:Swap",
            "aggregator": "examples/subclasses.py:NearestHalf",
        },
        {"nodes": 60, "attack": "alie", "aggregator": "trimmed_mean", "adversary__count": 6},
        {"nodes": 60, "attack": "min_max", "aggregator": "multi_krum", "adversary__count": 6},
    ],
    ids=str,
)
@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_other_settings(tiny, setting, settings):
    assert_as_on_the_cpu(tiny, setting, **settings)


def test_a_malicious_server(tiny):
    assert_as_on_the_cpu(tiny, "fl", attack="isolation", adversary__server=True)


def test_data_with_sites(tiny, digits, tmp_path):
    arrays = dict(np.load(digits))
    np.savez(tmp_path / "sites.npz", **arrays, site=np.arange(len(arrays["y"])) % 4)
    sites = {"dataset__path": str(tmp_path / "sites.npz"), "mixing": "size"}
    assert_as_on_the_cpu(tiny, "dl", attack="noisy", **sites)


@pytest.mark.parametrize("model", ["mlp", "cnn", "resnet"])
def test_bf16_stays_near_fp32(tiny, model):
    half, full = (
        twice_on_the_gpu(tiny, "dl", model=model, precision=it) for it in ("bf16", "fp32")
    )
    assert half.summary["loss"] != full.summary["loss"]
    assert half.summary["loss"] == pytest.approx(full.summary["loss"], rel=0.01)


@pytest.mark.parametrize("setting", ["fl", "dl"])
@pytest.mark.parametrize(
    "settings", [EVERYTHING, {"aggregator": "tests/cases/on_the_host.py:Rule"}]
)
def test_a_resumed_run_ends_as_an_unbroken_one(tiny, setting, settings):
    settings = settings | {"rounds": 12, "model": "mlp", "checkpoint_seconds": 0}
    unbroken = twice_on_the_gpu(tiny, setting, **settings)
    with pytest.raises(KeyboardInterrupt):
        loop.run(tiny.plan(setting, **settings, device="cuda"), stop_after(5))
    resumed = tiny.run(setting, **settings, device="cuda")
    assert measured_in(resumed.folder) == measured_in(unbroken.folder)


@pytest.mark.parametrize("engine", ["workers=2", "hydra/launcher=joblib"])
def test_a_sweep_s_workers_give_the_numbers_of_single_runs(cli, tiny, engine):
    shown = cli("dl.main", "-m", *tiny.overrides, "device=cuda", "seed=0,1", "model=cnn", engine)
    assert shown.code == 0, shown.err
    results = [read_result(folder) for folder in tiny.out.glob("dl-*")]
    assert len(results) == 2
    for result in results:
        alone = twice_on_the_gpu(tiny, "dl", seed=result.settings["seed"], model="cnn")
        assert measured_in(result.folder) == measured_in(alone.folder)
