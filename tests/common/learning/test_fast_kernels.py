"""Each hand-written backward pass against autograd."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from common.learning.cpu_kernels import CpuKernels
from common.learning.layers import Layers
from common.learning.objectives import Classification, OutputLoss, Regression
from common.learning.perceptron import PerceptronPass


@pytest.fixture(autouse=True)
def however_short_the_filters(monkeypatch):
    monkeypatch.setattr("common.learning.pooled_convolution.SHORTEST_ROW", 0)


def gradients(forward, tensors, tuned):
    tensors = [it.clone().requires_grad_() for it in tensors]
    with Layers(kernels=CpuKernels() if tuned else None):
        output = forward(*tensors)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    loss = (output * weights.where(weights.abs() > 0.3, 0)).sum()
    return output, torch.autograd.grad(loss, tensors)


def assert_as_autograd(forward, tensors):
    (output, ours), (expected, theirs) = (gradients(forward, tensors, it) for it in (True, False))
    torch.testing.assert_close([output, *ours], [expected, *theirs], rtol=1e-4, atol=2e-4)
    return output


def is_fused(output):
    return "PooledConvolution" in output.grad_fn.name()


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_pooled_convolution_of_any_shape_has_autograd_s_gradients(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    depth, channels = rng.choice([1, 3, 8, 32, 40]), rng.integers(1, 12)
    padding = ["same", "valid", 1, pair(0, 2)][seed % 4]
    stride, window, step = 1 if padding == "same" else pair(1, 2), pair(2, 3), pair(1, 3)
    activation = [torch.relu, torch.relu_, functional.relu, nn.ReLU(inplace=True), nn.Identity()]

    def forward(images, filters, bias):
        convolved = functional.conv2d(images, filters, bias, stride, padding=padding)
        return functional.max_pool2d(
            activation[seed % 5](convolved), window, step, seed % 2, ceil_mode=seed % 3 == 0
        )

    shapes = (3, depth, *pair(10, 19)), (channels, depth, *pair(1, 5)), (channels,)
    assert is_fused(assert_as_autograd(forward, [torch.randn(shape) for shape in shapes]))


def edited(convolved):
    return convolved.mul_(-2)


def hooked(convolved):
    convolved.register_hook(lambda gradient: gradient * 3)
    return convolved


@pytest.mark.parametrize(
    ("between", "options"),
    [(edited, {}), (hooked, {}), (torch.tanh, {}), (None, {"dilation": 2}), (None, {"groups": 2})],
)
def test_any_other_convolution_is_left_to_autograd(between, options):
    def forward(images, filters):
        convolved = functional.conv2d(images, filters, **options)
        return functional.max_pool2d(between(convolved) if between else convolved, 2)

    torch.manual_seed(0)
    tensors = [torch.randn(2, 4, 9, 9), torch.randn(6, 4 // options.get("groups", 1), 3, 3)]
    assert not is_fused(assert_as_autograd(forward, tensors))


def test_a_convolution_may_feed_more_than_its_pooling():
    def forward(images, filters):
        convolved = functional.conv2d(images, filters)
        return functional.max_pool2d(convolved, 2) + functional.avg_pool2d(convolved, 2)

    torch.manual_seed(0)
    assert_as_autograd(forward, [torch.randn(2, 4, 9, 9), torch.randn(6, 4, 3, 3)])


def test_the_paper_s_network_passes_its_trial_with_these_kernels(tiny):
    fast = tiny.started("dl", model="cnn").task.model.fast
    assert fast.tuned and not fast.batches


@pytest.mark.parametrize("outputs", [1, 2, 5, "regression"])
@pytest.mark.parametrize("balanced", [False, True])
def test_an_objective_s_gradient_is_that_of_its_loss(outputs, balanced):
    torch.manual_seed(0)
    if outputs == "regression":
        objective, outputs, labels = Regression(1.0), 1, torch.randn(3, 7)
    else:
        classes = max(2, outputs)
        objective = Classification(classes, "accuracy", torch.rand(classes), balanced)
        labels = torch.randint(classes, (3, 7))
    at = torch.randn(3, outputs, 7)
    by_autograd = OutputLoss(objective, objective.loss).gradient(at, labels)
    torch.testing.assert_close(OutputLoss(objective).gradient(at, labels), by_autograd)


def perceptron(*widths, bias=True):
    pairs = itertools.pairwise((64, *widths, 10))
    layers = [it for pair in pairs for it in (nn.Linear(*pair, bias=bias), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def with_a_frozen_layer():
    module = perceptron(12)
    module[1].requires_grad_(False)
    return module


@pytest.mark.parametrize(
    ("make", "by_hand"),
    [
        (perceptron, True),
        (lambda: perceptron(12, 7), True),
        (lambda: perceptron(10, bias=False), False),
        (with_a_frozen_layer, False),
    ],
)
def test_a_perceptron_trains_as_under_autograd(tiny, make, by_hand):
    torch.manual_seed(0)
    module = make()
    run = tiny.played("dl", model=module, topology="ring")
    assert isinstance(run.task.model.fast, PerceptronPass) == by_hand
    wrapped = tiny.played("dl", model=nn.Sequential(module), topology="ring")
    assert not isinstance(wrapped.task.model.fast, PerceptronPass)
    torch.testing.assert_close(run.models, wrapped.models)
