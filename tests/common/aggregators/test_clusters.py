"""The batched clusterings against scikit-learn's, one receiver at a time."""

import numpy as np
import pytest
import torch
from sklearn.cluster import HDBSCAN, MeanShift, estimate_bandwidth

from common.aggregators.clusters import first_majority, largest_mode


def clouds(n, receivers=25):
    """Points around a few centres, of which some are absent. Those hold NaN."""
    rng = np.random.default_rng(n)
    centres = rng.normal(size=(receivers, 3, 3))
    points = centres[:, rng.integers(3, size=n)] + 0.3 * rng.normal(size=(receivers, n, 3))
    present = rng.random((receivers, n)) < 0.85
    present[:, :4] = True
    points[~present] = np.nan
    return torch.tensor(points), torch.tensor(present)


@pytest.mark.parametrize("n", [4, 5, 9, 30])
def test_the_first_majority_is_hdbscan_s_cluster(n):
    points, present = clouds(n)
    points = (2 * points).round() if n == 9 else points  # with ties and copies
    distances = (points[:, :, None] - points[:, None]).norm(dim=3)
    found = first_majority(distances, present)
    assert not (found & ~present).any()
    for table, here, members in zip(distances, present, found, strict=True):
        size = int(here.sum()) // 2 + 1
        options = {"metric": "precomputed", "allow_single_cluster": True, "copy": True}
        labels = HDBSCAN(size, min_samples=1, **options).fit(table[here][:, here].numpy()).labels_
        assert members[here].tolist() == (labels >= 0).tolist()


@pytest.mark.filterwarnings("ignore:Binning data failed")
@pytest.mark.parametrize("n", [4, 5, 9, 30])
def test_the_largest_mode_is_mean_shift_s_largest_cluster(n):
    points, present = clouds(n)
    found = largest_mode(points, present)
    assert not (found & ~present).any()
    for cloud, here, members in zip(points, present, found, strict=True):
        cloud = cloud[here].numpy()
        bandwidth = estimate_bandwidth(cloud, quantile=0.5)
        labels = MeanShift(bandwidth=bandwidth, bin_seeding=True, cluster_all=False).fit_predict(
            cloud
        )
        assert (
            members[here].tolist() == (labels == np.bincount(labels[labels >= 0]).argmax()).tolist()
        )


@pytest.mark.parametrize("present", [[False] * 3, [False, True, False], [True] * 3])
def test_too_few_or_equal_inputs_are_one_cluster(present):
    present = torch.tensor([present])
    zeros = torch.zeros(1, 3, 3, dtype=torch.float64)
    assert torch.equal(first_majority(zeros, present), present)
    assert torch.equal(largest_mode(zeros, present), present)
