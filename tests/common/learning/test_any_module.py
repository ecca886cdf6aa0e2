"""Any module trains as in a plain PyTorch loop, or is refused with what to change."""

import random
import types

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from common.learning.models import build_module
from tests.cases import (
    edits_input,
    rebound_buffer,
    recomputed,
    unusual_modules,
    words,
)
from tests.common.learning.plain_loop import plain_loop

SGD = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.01}
MNIST = {"dataset": "mnist5k"}


def assert_trains_as_plain_loop(tiny, model, sgd=SGD, rounds=3, **settings):
    """Through the saved models, in both settings."""
    settings |= {"model": model, "nodes": 3, "adversary__count": 0, "save_models": True}
    settings |= {"rounds": rounds, "eval__every": 2, "train": sgd | {"local_steps": 2}}
    run = tiny.started("dl", **settings)
    data, batches = run.task.data, run.task.honest_trainer().batches
    expected = plain_loop(
        lambda: build_module(run.plan.model, data.shape, len(data.classes), seed=0),
        lambda node, step: batches.examples(batches.indices(step)[node]),
        nodes=3,
        rounds=rounds,
        local_steps=2,
        **sgd,
    )
    for setting in ("fl", "dl"):
        saved = tiny.run(setting, **settings).folder / "models" / "node-0.safetensors"
        assert_close(safetensors.torch.load_file(saved), dict(expected), rtol=1e-3, atol=2e-5)


WIDTH = 8


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0]


class Transposed(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mT).mT


class MovingAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(WIDTH))
        self.register_buffer("position", torch.randn(WIDTH))
        self.register_buffer("scale", torch.rand(WIDTH), persistent=False)

    def forward(self, x):
        if self.training:
            self.level = self.level.lerp(x.detach().mean((0, 1)), 0.3)
        return (x - self.level + self.position) * self.scale


class WarmingUp(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("steps", torch.tensor(0))
        self.calls = 0

    def forward(self, x):
        if self.training:
            self.steps += 1
            self.calls += 2
        return x + super().forward(x) * (self.steps / 5).clamp(max=1) * (self.calls > 7)


class Branching(nn.Module):
    """Each batch leaves one expert without a gradient."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x):
        return self.experts[int(x[0, 0, 0] > x[1, 0, 0])](x)


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.3, 0.3)
        return super().forward(x)


class Teacher(nn.Module):
    """A frozen copy that follows its student, every fourth step."""

    def __init__(self):
        super().__init__()
        self.student, self.steps = nn.Linear(WIDTH, WIDTH), 0
        self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def forward(self, x):
        self.steps += self.training
        if self.training and self.steps % 4 == 0:
            self.teacher.weight.data.lerp_(self.student.weight.data, 0.5)
        return self.student(x) + self.teacher(x)


def tied():
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), first)


def hooked():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return layer


BLOCKS = {
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "attention": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, 0, "gelu", batch_first=True),
    "convolution": lambda: Transposed(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "batch norm": lambda: Transposed(nn.BatchNorm1d(WIDTH)),
    "cumulative batch norm": lambda: Transposed(nn.BatchNorm1d(WIDTH, momentum=None)),
    "instance norm": lambda: Transposed(nn.InstanceNorm1d(WIDTH, track_running_stats=True)),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "frozen": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "tied": tied,
    "assigned buffer": MovingAverage,
    "counters": WarmingUp,
    "branch": Branching,
    "recomputed": lambda: Recomputed(nn.Linear(WIDTH, WIDTH), Transposed(nn.BatchNorm1d(WIDTH))),
    "clamped": lambda: Clamped(WIDTH, WIDTH),
    "teacher": Teacher,
    "hook": hooked,
}
EMBEDDINGS = [{}, {"padding_idx": 0}, {"max_norm": 2.5}, {"scale_grad_by_freq": True}]


def composed(names, embedding):
    def model(shape, classes):
        blocks = (BLOCKS[name]() for name in names)
        head = nn.Tanh(), nn.Flatten(), nn.Linear(shape[0] * WIDTH, classes)
        return nn.Sequential(nn.Embedding(20, WIDTH, **embedding), *blocks, *head)

    return model


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.threaded
def test_each_kind_of_layer(tiny, tokens, name):
    assert_trains_as_plain_loop(tiny, composed([name], {}), **tokens)


@pytest.mark.parametrize("seed", range(12))
def test_random_compositions(tiny, tokens, seed):
    rng = random.Random(seed)
    model = composed(rng.sample(sorted(BLOCKS), 3), EMBEDDINGS[seed % len(EMBEDDINGS)])
    assert_trains_as_plain_loop(tiny, model, **tokens)


@pytest.mark.parametrize(
    "model",
    [
        rebound_buffer.Net,
        edits_input.Net,
        unusual_modules.TwoOutputs,
        unusual_modules.frozen,
    ],
)
def test_unusual_modules(tiny, model):
    assert_trains_as_plain_loop(tiny, model, **MNIST)


def test_a_set_in_another_order_has_not_changed(tiny):
    assert tiny.run("dl", model=unusual_modules.with_a_set, **MNIST).status == "finished"


@pytest.mark.parametrize("sparse", [False, True])
def test_word_numbers_reach_the_model_and_the_padding_row_stays_zero(tiny, tokens, sparse):
    model = {"name": words.Net, "sparse": sparse}
    assert_trains_as_plain_loop(tiny, model, SGD | {"weight_decay": 0}, **tokens)
    run = tiny.played("dl", model=model, partition="iid", rounds=100, train__lr=0.1, **tokens)
    assert (run.models[:, :4] == 0).all()
    test = run.task.data.test
    assert (run.task.model.predict(run.models[0], test.inputs).argmax(1) == test.labels).all()


def test_a_model_that_takes_no_integers_gets_them_standardised(tiny, tokens, cli):
    inputs = tiny.started("dl", **tokens).task.data.train.inputs
    assert_close((inputs.mean(0), inputs.std(0, correction=0)), (torch.zeros(6), torch.ones(6)))
    shown = cli("dl.main", *tiny.overrides, f"dataset.path={tokens['dataset__path']}")
    assert "takes no integers" in shown.out


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: z,
        lambda z: z[:, 0],
        lambda z: types.SimpleNamespace(logits=z),
        lambda z: (z, None),
    ],
)
def test_one_logit_for_two_classes_in_any_wrapping(tiny, tokens, wrap):
    class OneLogit(nn.Linear):
        def forward(self, x):
            return wrap(super().forward(x / 10))

    assert_trains_as_plain_loop(tiny, lambda: OneLogit(6, 1), **tokens)


def test_logits_in_a_dictionary(tiny):
    class Named(nn.Sequential):
        def forward(self, x):
            return {"features": x, "logits": super().forward(x)}

    named = tiny.models("dl", model=lambda: Named(nn.Flatten(), nn.Linear(64, 10)))
    assert_close(named, tiny.models("dl"))


@pytest.mark.parametrize("conv", [False, True])
def test_recomputed_activations_meet_the_same_dropout_masks(tiny, conv):
    first, second = (
        tiny.models("dl", model={"name": recomputed.Net, "conv": conv, "recompute": flag}, **MNIST)
        for flag in (True, False)
    )
    assert_close(first, second)


def test_a_model_that_edits_its_input_leaves_the_data_alone(tiny):
    before = tiny.plan("dl", **MNIST).load_data().test.inputs.clone()
    in_place, copying = (
        tiny.run("dl", model={"name": edits_input.Net, "in_place": flag}, **MNIST).summary["loss"]
        for flag in (True, False)
    )
    assert in_place == pytest.approx(copying, rel=1e-5)
    assert torch.equal(tiny.plan("dl", **MNIST).load_data().test.inputs, before)
