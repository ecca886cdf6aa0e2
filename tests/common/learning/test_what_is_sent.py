"""Which of a module's state is sent, which is constant, and which is refused."""

import pytest
import safetensors.torch
import torch
from torch import nn

from common.errors import InputError
from common.learning.models import build_module
from tests.cases import (
    negative_variance,
)
from tests.common.learning.test_any_module import MNIST, WIDTH, composed


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_frozen_weights_and_constants_are_not_sent_and_cannot_be_attacked(tiny, tokens, setting):
    model = composed(["frozen", "assigned buffer"], {})
    result = tiny.run(setting, model=model, attack="sign_flip", save_models=True, **tokens)
    learning = 20 * WIDTH + (6 * WIDTH + 1) * 2 + WIDTH
    assert result.summary["bytes_total"] == 5 * {"fl": 18, "dl": 72}[setting] * 4 * learning
    saved = safetensors.torch.load_file(result.folder / "models" / "node-0.safetensors")
    initial = build_module(tiny.plan("dl", model=model).model, (6,), 2, seed=0).state_dict()
    unchanged = {name for name in saved if torch.equal(saved[name], initial[name])}
    assert unchanged == {"1.weight", "1.bias", "2.position"}


@pytest.mark.threaded
def test_all_threads_share_one_frozen_backbone(tiny):
    def model():
        backbone = nn.Conv2d(1, 4, 3).requires_grad_(False)
        return nn.Sequential(backbone, nn.Flatten(), nn.Linear(144, 10))

    copies = tiny.played("dl", model=model).task.model.fast.copies.values()
    assert len({copy.module[0].weight.data_ptr() for copy in copies}) == 1


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_a_negative_variance_does_not_win(tiny, setting):
    settings = {"model": negative_variance.net, "rounds": 30, "partition": "iid"} | MNIST
    attacked = tiny.run(setting, attack=negative_variance.last_number, **settings).summary
    control = tiny.run(setting, **settings).summary
    assert attacked["status"] == "finished"
    assert attacked["accuracy_mean"] == pytest.approx(control["accuracy_mean"], abs=0.03)


def test_a_server_s_momentum_leaves_no_variance_negative(tiny):
    strategy = {"name": "fedavgm", "server_momentum": 0.9}
    run = tiny.played("fl", model="resnet", strategy=strategy, rounds=8, nodes=3)
    state = run.task.model.state_dict(run.models[0])
    assert all((state[name] >= 0).all() for name in state if name.endswith("running_var"))


def test_a_diverged_run_says_why(tiny):
    reason = tiny.run("dl", attack="non_finite").summary["reason"]
    assert "By round 1, the model of node 0 held NaN or infinity in 1.weight" in reason
    assert "the attack" in reason
    assert "lower train.lr" in tiny.run("fl", model="mlp", train__lr=1e30).summary["reason"]


def test_a_lazy_layer_follows_the_seed(tiny):
    def initial(seed):
        model = nn.Sequential(nn.Flatten(), nn.LazyLinear(10))
        return tiny.started("dl", model=model, seed=seed).models[0]

    assert torch.equal(initial(0), initial(0)) and not torch.equal(initial(0), initial(1))


class Keeping(nn.Linear):
    def __init__(self, where):
        super().__init__(64, 10)
        self.where, self.level, self.progress, self.previous = where, torch.zeros(64), 0.0, None
        self.register_buffer("local", torch.zeros(64), persistent=False)
        self.register_buffer("bright", torch.tensor(0))
        self.generator, self.steps = torch.Generator(), 0
        self.register_buffer("late", torch.zeros(64))

    def forward(self, x):
        x = x.flatten(1)
        if self.where in ("level", "local"):
            getattr(self, self.where).lerp_(x.mean(0), 0.1)
        elif self.where == "progress":
            self.progress += 0.001
        elif self.where == "bright":
            self.bright += (x > 0).sum()
        elif self.where == "previous":
            x, self.previous = x if self.previous is None else x + self.previous, x.mean(0)
        elif self.where == "generator":
            x = x + torch.randn(x.shape, generator=self.generator)
        elif self.where == "late":
            self.steps += self.training
            if self.steps == 40:
                self.late += 1
        return super().forward(x - self.level - self.local - self.late)


@pytest.mark.parametrize("where", ["level", "local", "progress", "bright", "previous", "generator"])
def test_state_that_no_row_can_hold_is_refused_before_training(tiny, where):
    named = "an object" if where == "generator" else f"'{where}'"
    with pytest.raises(InputError, match=f"carries state .* in {named}.*register_buffer"):
        tiny.run("dl", model=lambda: Keeping(where))
    assert not tiny.out.exists()


def test_a_constant_that_changes_late_stops_the_run(tiny):
    with pytest.raises(InputError, match="'late' was constant in its first steps"):
        tiny.run("dl", model=lambda: Keeping("late"), rounds=50, nodes=3)


def test_parameters_that_overlap_in_memory_are_refused(tiny):
    def model():
        first, second = nn.Linear(64, 64), nn.Linear(64, 64)
        second.weight = nn.Parameter(first.weight.T)
        return nn.Sequential(nn.Flatten(), first, second, nn.Linear(64, 10))

    with pytest.raises(InputError, match="shares memory"):
        tiny.run("dl", model=model)
