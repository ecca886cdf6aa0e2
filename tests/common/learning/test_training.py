import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from common.errors import InputError
from common.learning import evaluation
from common.learning.layers import Layers
from common.learning.models import build_module
from common.learning.passes import Batch
from tests.cases.unusual_modules import Shaking


class Convolutional(nn.Module):
    """Written as tutorials write it, with `view`, and large enough for the tuned kernels."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32, momentum=None)
        self.wide, self.output = nn.Linear(512, 300), nn.Linear(300, 10)

    def forward(self, x):
        x = functional.max_pool2d(self.norm(self.conv(x)).tanh(), 2)
        return self.output(self.wide(x.view(x.size(0), -1)).tanh())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.output = nn.LSTM(8, 12, batch_first=True), nn.Linear(12, 10)

    def forward(self, x):
        return self.output(self.lstm(x[:, 0])[0][:, -1])


def tied_and_frozen():
    first = nn.Linear(64, 64)
    second = nn.Linear(64, 64)
    frozen = nn.Linear(64, 10).requires_grad_(False)
    second.weight = first.weight
    return nn.Sequential(nn.Flatten(), first, nn.Tanh(), second, nn.BatchNorm1d(64), frozen)


def dropping():
    return nn.Sequential(
        nn.Dropout2d(0.1),
        nn.Flatten(),
        nn.Linear(64, 20),
        nn.BatchNorm1d(20),
        nn.Dropout(0.5),
        nn.Linear(20, 10),
    )


@pytest.mark.parametrize(
    "model", ["linear", "mlp", "resnet", Convolutional, Recurrent, tied_and_frozen]
)
@pytest.mark.parametrize("steps", [1, 3])
def test_local_steps_equal_torch_sgd(tiny, model, steps):
    train = {"lr": 0.02, "momentum": 0.8, "weight_decay": 0.01, "local_steps": steps}
    rounds = 1 if model == "resnet" else 2  # ReLU's kinks amplify rounding
    run = tiny.played("dl", model=model, topology="alone", nodes=4, rounds=rounds, train=train)
    batches = run.task.honest_trainer().batches
    for rank in range(3):
        module = build_module(run.plan.model, (1, 8, 8), 10, seed=0)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.02, momentum=0.8, weight_decay=0.01)
        for step in range(rounds * steps):
            inputs, labels = batches.examples(batches.indices(step)[rank])
            optimizer.zero_grad()
            functional.cross_entropy(module(inputs), labels).backward()
            optimizer.step()
        tolerance = 1e-3 if model == "resnet" and steps > 1 else 1e-5
        assert_close(
            run.models[rank], run.task.model.row_of(module.state_dict()), rtol=1e-4, atol=tolerance
        )


@pytest.mark.parametrize("model", ["mlp", "cnn", dropping])
def test_the_batched_the_per_node_and_the_plain_pass_agree(tiny, model):
    results = []
    for way in ("batched", "per node", "plain"):
        run = tiny.started("dl", model=model, topology="ring", train__local_steps=2)
        run.task.model.fast.batches = way == "batched"
        if way == "plain":
            run.task.model.fast = None
        run.play()
        results.append(run.models)
    assert_close(results[0], results[2], rtol=1e-4, atol=1e-5)
    assert_close(results[1], results[2], rtol=1e-4, atol=1e-5)


def test_the_pass_is_chosen_from_the_model(tiny):
    def way(model):
        fast = tiny.started("dl", model=model).task.model.fast
        return fast and ("batched" if fast.batches else "tuned" if fast.tuned else "threads")

    models = ["linear", dropping, "cnn", "resnet", Recurrent, Shaking]
    assert list(map(way, models)) == ["batched", "batched", "tuned", "tuned", "threads", None]


def test_dropout_drops_at_its_rate_and_only_in_training(tiny):
    def model():
        identity = nn.Linear(64, 10, bias=False)
        nn.init.eye_(identity.weight)
        return nn.Sequential(nn.Flatten(), identity, nn.Dropout(0.25))

    task = tiny.started("dl", model=model, train__batch_size=2000).task
    ones, seen = torch.ones(2000, 1, 8, 8), []

    def loss(logits, labels):
        seen.append(logits.detach())
        return logits.sum()

    batch = Batch(ones, torch.zeros(2000), 0, lambda: [np.random.default_rng(0)], loss)
    task.model.gradients(task.model.initial.clone(), batch)
    (outputs,) = seen
    assert outputs.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (outputs == 0).double().mean() == pytest.approx(0.25, abs=0.01)
    assert (task.model.predict(task.model.initial, ones) == 1).all()


@pytest.mark.filterwarnings("ignore:dropout")
@pytest.mark.parametrize(
    ("name", "dimensions"),
    [("", 3), ("1d", 2), ("1d", 3), ("2d", 2), ("2d", 3), ("2d", 4), ("3d", 4), ("3d", 5)],
)
def test_masks_are_shared_along_the_dimensions_that_torch_shares(name, dimensions):
    dropout = getattr(functional, f"dropout{name}")
    ones = torch.ones([8] * dimensions)
    torch.manual_seed(0)
    theirs = dropout(ones)
    with Layers(torch.rand):
        ours = dropout(ones)
    for dimension in range(dimensions):
        assert (ours.std(dimension) == 0).all() == (theirs.std(dimension) == 0).all()


def test_awkward_models_train_repeatably(tiny):
    class Awkward(nn.Conv2d):
        def __init__(self):
            super().__init__(1, 10, 3)

        def forward(self, x):
            x = super().forward(x)
            return (
                functional.dropout(x.view_as(torch.empty(len(x), 360))).view(-1, 10, 36).mean(2)
            )  # also in evaluation

    assert (
        tiny.run("dl", model=Awkward).summary["loss"]
        == tiny.run("dl", model=Awkward).summary["loss"]
    )


def test_a_model_with_other_randomness_is_repeatable_and_matched(tiny):
    state = torch.get_rng_state()
    first = tiny.models("dl", model=Shaking)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert_close(first, tiny.models("fl", model=Shaking))


@pytest.mark.threaded
def test_the_number_of_threads_changes_nothing_but_rounding(tiny):
    two = tiny.models("dl", model="cnn", rounds=2)
    torch.set_num_threads(1)
    assert_close(tiny.models("dl", model="cnn", rounds=2), two)


def test_minibatches_come_from_the_node_s_own_shard_whatever_the_graph(tiny):
    plain = tiny.started("dl").task
    other = tiny.started("dl", topology="torus", attack="alie", adversary__nodes=[4]).task
    for step in (0, 63, 64, 1000):
        indices = plain.honest_trainer().batches.indices(step)
        assert torch.equal(indices, other.honest_trainer().batches.indices(step))
        assert all(
            np.isin(row, shard).all() for row, shard in zip(indices, plain.shards, strict=True)
        )


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [1, 1, 1]),
        ("inverse_sqrt", [1, 3**-0.5, 0.5]),
        ("cosine", [1, 0.5, 0.14645]),
        ("step", [1, 0.1, 0.01]),
    ],
)
def test_schedules(tiny, schedule, factors):
    trainer = tiny.started("dl", rounds=4, train__schedule=schedule).task.honest_trainer()
    assert [100 * trainer.learning_rate(k) for k in (0, 2, 3)] == pytest.approx(factors, rel=1e-4)


def test_bf16_stays_near_fp32_and_keeps_the_state_in_fp32(tiny):
    exact, rough = (tiny.models("dl", model="cnn", rounds=2, precision=p) for p in ("fp32", "bf16"))
    assert rough.dtype == torch.float32
    assert 0 < (exact - rough).abs().max() < 1e-3


def test_the_paper_s_cnn(tiny):
    assert tiny.started("dl", dataset="mnist5k", model="cnn").task.model.size == 1_199_882


def test_a_model_that_does_not_fit_is_named_before_training(tiny):
    with pytest.raises(InputError, match=r"does not fit the data \(examples of shape \[1, 8, 8\]"):
        tiny.run("dl", model=lambda: nn.Linear(784, 10))
    with pytest.raises(InputError, match=r"must return logits of shape \[4, 10\], not \[4, 3\]"):
        tiny.run("dl", model=nn.Sequential(nn.Flatten(), nn.Linear(64, 3)))


def test_metrics_are_those_of_the_saved_models(tiny):
    settings = {"model": "mlp", "topology": "ring", "rounds": 20, "save_models": True}
    result = tiny.run("dl", **settings)
    plan = tiny.plan("dl", **settings)
    test, last = plan.load_data().test, result.metrics.query("round == 20")
    module, rows = build_module(plan.model, (1, 8, 8), 10, seed=0), []
    for row in last.itertuples():
        module.load_state_dict(
            safetensors.torch.load_file(result.folder / "models" / f"node-{row.node}.safetensors")
        )
        logits = module(test.inputs)
        assert row.accuracy == pytest.approx(
            (logits.argmax(1) == test.labels).double().mean().item()
        )
        assert row.loss == pytest.approx(
            functional.cross_entropy(logits, test.labels).item(), rel=1e-5
        )
        rows.append(nn.utils.parameters_to_vector(copy.deepcopy(module).parameters()).detach())
    rows = torch.stack(rows)
    assert last.consensus_distance.tolist() == pytest.approx(
        (rows - rows.mean(0)).square().sum(1).tolist(), rel=1e-4
    )
    assert result.summary["accuracy_worst"] == last.accuracy.min()
    assert result.summary["accuracy_mean"] == pytest.approx(last.accuracy.mean())


def test_identical_models_are_evaluated_once(tiny):
    task = tiny.started("dl").task
    rows = task.model.initial.repeat(3, 1)
    rows[1, 1] += 1
    first, second, third = evaluation.logits_of(task.model, rows, task.data.test.inputs)
    assert first is third
    assert not torch.equal(first, second)
