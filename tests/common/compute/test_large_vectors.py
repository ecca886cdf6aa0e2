"""The compiled loops, which only large vectors reach, against float64 arithmetic."""

import math

import pytest
import torch

from common import aggregators
from common.compute import kernels


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(kernels, "_LARGE", 0)
    monkeypatch.setattr(kernels, "_LONG", 0)


def close_models(count, width):
    generator = torch.Generator().manual_seed(count * width)
    return 3 + 1e-4 * torch.randn(count, width, generator=generator)


@pytest.mark.parametrize("width", [1, 95, 97, 20_011])
@pytest.mark.parametrize("count", [1, 2, 5, 16])
def test_distances_are_exact_however_close_the_models(count, width):
    vectors = close_models(count, width)
    expected = (vectors.double()[:, None] - vectors.double()).square().sum(2)
    torch.testing.assert_close(kernels.squared_distances(vectors), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e38])
def test_a_wild_vector_is_infinitely_far_and_spoils_nothing(value):
    vectors = close_models(6, 1000)
    clean = kernels.squared_distances(vectors)
    vectors[5, 500] = value
    squares = kernels.squared_distances(vectors)
    assert torch.equal(squares[:5, :5], clean[:5, :5])
    assert squares[5].tolist() == [math.inf] * 5 + [0]


@pytest.mark.parametrize("width", [1, 95, 97, 20_011])
def test_mixing_is_a_weighted_sum_in_which_zero_discards_nan(width):
    torch.manual_seed(width)
    vectors, index, weights = torch.randn(7, width), torch.randint(7, (4, 5)), torch.randn(4, 5)
    weights[index == 6] = 0
    expected = (weights.double()[:, :, None] * vectors.double()[index]).sum(1)
    vectors[6] = math.nan
    torch.testing.assert_close(kernels.mix(vectors, index, weights), expected.float())


@pytest.mark.parametrize("setting", ["fl", "dl"])
@pytest.mark.parametrize("rule", ["scclip", "centered_clipping", "gts", "multi_krum"])
def test_a_run_goes_as_with_torch_s_own_operations(tiny, monkeypatch, setting, rule):
    settings = {"aggregator": rule, "attack": "noisy", "topology": "torus"}
    compiled = tiny.models(setting, **settings)
    monkeypatch.setattr(kernels, "_LARGE", math.inf)
    torch.testing.assert_close(compiled, tiny.models(setting, **settings))


def test_a_rule_takes_rows_that_need_gradients():
    vectors = close_models(5, 100).requires_grad_()
    torch.testing.assert_close(aggregators.Mean()(vectors), vectors.detach().mean(0))
