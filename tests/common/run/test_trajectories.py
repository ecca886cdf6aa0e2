"""Short runs whose numbers must not move unless a method is corrected on purpose.

To pin one anew, delete its entry from trajectories.json, run this file, and paste what it prints.
"""

import json
from pathlib import Path

import pytest
from torch import nn

from tests.cases.unusual_modules import Shaking

PINNED = json.loads(Path(__file__).with_name("trajectories.json").read_text())


def normalised():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 20), nn.BatchNorm1d(20), nn.Dropout(0.5), nn.Linear(20, 10)
    )


GREEDY = {"name": "adaptive", "horizon": 1, "aim": "immediate", "shrinking": 0.4}
TORUS, LOCAL = {"topology": "torus"}, {"adversary__knowledge": "local"}
MIRRORED = {"attack__mirrored": True}
RUNS = {
    "batched": ("dl", TORUS | {"attack": "noisy", "aggregator": "scclip", "aggregator__tau": 0.05}),
    "batched, with buffers and dropout": ("fl", {"model": normalised, "train__local_steps": 2}),
    "node by node": ("dl", {"model": "cnn", "attack": "noisy", "rounds": 3}),
    "node by node, in FL": ("fl", {"model": "cnn", "attack": "label_flip", "rounds": 3}),
    "global generator": ("dl", {"model": Shaking, "topology": "ring", "attack": "dissensus"}),
    "global generator, in FL": ("fl", {"model": Shaking, "attack": "ipm", **LOCAL}),
    "stateful rule": (
        "dl",
        TORUS | LOCAL | {"attack": "ipm", "aggregator": {"name": "centered_clipping", "tau": 0.02}},
    ),
    "root set": ("fl", {"attack": "backdoor", "aggregator": "fltrust", "pre": "bucketing"}),
    "stateful plug-in": ("dl", {"attack": "mimic", "aggregator": "examples/rules.py:Reputation"}),
    "stateful strategy": ("fl", {"attack": "gaussian", "epsilon": 0.01, "strategy": "fedavgm"}),
    "one message, joining late": (
        "dl",
        TORUS | {"attack": "fang", "adversary": {"consistent": True, "start": 2, "count": 2}},
    ),
    "searched strength": (
        "fl",
        {"attack": "ipm", "epsilon": "search", "aggregator": "multi_krum", "partition": "iid"},
    ),
    "adaptive": ("dl", TORUS | LOCAL | {"attack": GREEDY, "aggregator": "ios", "rounds": 3}),
    "alie": ("fl", {"attack": "alie", "aggregator": "trimmed_mean", "pre": "nnm"}),
    "mirrored alie": (
        "fl",
        {"attack": "alie", "epsilon": -1.5, "aggregator": "trimmed_mean", "pre": "nnm"},
    ),
    "mirrored alie, searched": (
        "fl",
        MIRRORED | {"attack": "alie", "epsilon": "search", "aggregator": "multi_krum"},
    ),
    "mirrored min_max": ("dl", TORUS | MIRRORED | {"attack": "min_max", "aggregator": "median"}),
    "mirrored min_sum": ("fl", MIRRORED | {"attack": "min_sum", "aggregator": "geometric_median"}),
    "unequal shards": (
        "dl",
        {
            "topology": "scale_free",
            "partition": "dirichlet",
            "mixing": "size",
            "attack": "sandtrap",
            "train": {"weight_decay": 0.01, "schedule": "cosine", "lr": 0.1},
        },
    ),
}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.threaded
def test_the_trajectory_is_unchanged(tiny, name):
    setting, settings = RUNS[name]
    metrics = tiny.run(setting, **{"rounds": 6, "eval__every": 1} | settings).metrics
    measured = {
        "loss by round": metrics.groupby("round").loss.mean().tolist(),
        "loss by node": metrics.groupby("node").loss.last().tolist(),
        "norm by node": metrics.groupby("node").model_norm.last().tolist(),
    }
    assert name in PINNED, json.dumps({name: measured})
    for key, values in measured.items():
        assert values == pytest.approx(PINNED[name][key], rel=2e-5), key
