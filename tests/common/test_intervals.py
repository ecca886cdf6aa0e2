import numpy as np
import pytest
import scipy.stats

from common.intervals import Estimate


@pytest.mark.parametrize("count", [2, 3, 5, 30])
def test_intervals_agree_with_scipy(count):
    first, second = np.random.default_rng(count).normal(size=(2, count))
    estimate = Estimate.of(first - second)
    assert (estimate.low, estimate.high) == pytest.approx(
        tuple(scipy.stats.ttest_rel(first, second).confidence_interval())
    )


def test_one_seed_concludes_nothing():
    assert (Estimate.of([5]).sign, Estimate.of([5]).text()) == (0, "+5")


@pytest.mark.parametrize(("by_seed", "by_fold"), [(1, 0), (0, 2), (1, 2), (0.3, 1)])
def test_an_interval_over_seeds_and_the_test_sample_covers_the_truth(by_seed, by_fold):
    rng = np.random.default_rng(0)
    tables = rng.normal(size=(2000, 5, 20))
    tables += by_seed * rng.normal(size=(2000, 5, 1)) + by_fold * rng.normal(size=(2000, 1, 20))
    assert 0.93 < np.mean([Estimate.of(table).sign == 0 for table in tables]) < 0.98


def test_three_examples_of_nine_hundred_are_no_sure_gain():
    gap = np.zeros((5, 20))
    gap[:, :3] = 1 / 45  # the same in every seed
    assert Estimate.of(gap.mean(1)).sign == 1 and Estimate.of(gap).sign == 0


def test_an_interval_stays_in_the_range_of_its_metric():
    assert Estimate.of_score([0.0, 0.07, 0.11], "accuracy").low == 0
    assert Estimate.of_score([0.0, 0.07, 0.11], "r2").low < 0
    assert Estimate.of_gap([0.9, 0.0, 0.8], "accuracy").high == 1


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy"])
def test_a_run_s_folds_give_the_binomial_error(tiny, metric):
    summaries = [tiny.run("fl", metric=metric, seed=seed).summary for seed in range(5)]
    errors = [scipy.stats.sem(summary["fold_offsets"]) for summary in summaries]
    scores = np.array([summary["score_mean"] for summary in summaries])
    assert np.mean(errors) == pytest.approx(np.sqrt(scores * (1 - scores) / 359).mean(), rel=0.35)
