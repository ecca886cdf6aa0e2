import numpy as np
import pytest
import scipy.stats

from study.analysis.intervals import Estimate


@pytest.mark.parametrize("count", [2, 3, 5, 30])
def test_intervals_agree_with_scipy(count):
    first, second = np.random.default_rng(count).normal(size=(2, count))
    estimate = Estimate.of(first - second)
    assert (estimate.low, estimate.high) == pytest.approx(
        tuple(scipy.stats.ttest_rel(first, second).confidence_interval())
    )


def test_one_seed_concludes_nothing():
    assert (Estimate.of([5]).sign, Estimate.of([5]).text()) == (0, "+5")
