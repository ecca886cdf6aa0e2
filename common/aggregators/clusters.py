"""The largest cluster among each receiver's inputs, for all receivers at once.

scikit-learn finds the same ones, but at milliseconds a receiver, and an adversary's query has
hundreds. Inputs that are not `present` belong to no cluster, and affect none.
"""

import math

import torch
from torch import Tensor

_LEAST_BANDWIDTH = 1e-6
_SETTLED, _MOST_SHIFTS = 1e-3, 301  # of the bandwidth; both as in scikit-learn


def first_majority(distances: Tensor, present: Tensor) -> Tensor:
    """[r, n] the first cluster of more than half that single linkage forms.

    That is what HDBSCAN gives with `min_samples` 1 and clusters of that size.
    """
    distances = distances.where(present[:, :, None] & present[:, None, :], math.inf)
    heights = _merge_heights(distances)
    half = (present.sum(1) // 2)[:, None, None].expand(-1, present.shape[1], 1)
    majority_at = heights.sort(2).values.gather(2, half)[:, :, 0].where(present, math.inf)
    return present & (majority_at == majority_at.amin(1, keepdim=True))


def _merge_heights(distances: Tensor) -> Tensor:
    """[r, n, n] where single linkage joins each pair, from Prim's spanning tree."""
    receivers, n, _ = distances.shape
    each = torch.arange(receivers, device=distances.device)
    heights = torch.zeros_like(distances)
    in_tree = torch.zeros_like(distances[:, 0], dtype=torch.bool)
    gaps, latest = distances[:, 0], torch.zeros_like(each)
    for _ in range(n - 1):
        in_tree[each, latest] = True
        gaps = gaps.minimum(distances[each, latest]).clamp_max(1e300)  # below those in the tree
        gap, nearest = gaps.where(~in_tree, math.inf).min(1)
        # A cluster's members join the tree one after another, so the way back is via the latest.
        row = heights[each, latest].maximum(gap[:, None]).where(in_tree, 0)
        heights[each, nearest] = heights[each, :, nearest] = row
        latest = nearest
    return heights


def largest_mode(points: Tensor, present: Tensor) -> Tensor:
    """[r, n] the largest cluster of [r, n, k] points under mean shift with a flat kernel.

    The bandwidth is the mean distance to the nearest half. If that is zero, all are one cluster.
    """
    points = points.where(present[:, :, None], 0)
    count = present.sum(1)[:, None, None]
    farthest_of_half = (count // 2 - 1).clamp_min(0).expand(-1, present.shape[1], 1)
    reach = _distances(points, points, present).sort(2).values.gather(2, farthest_of_half)
    bandwidth = reach.where(present[:, :, None], 0).sum(1, keepdim=True) / count
    has_width = bandwidth[:, 0] >= _LEAST_BANDWIDTH
    bandwidth = bandwidth.where(has_width[:, None], 1)

    modes, support = _climb(_seeds(points, present, bandwidth), points, present, bandwidth)
    modes, distinct = _distinct(modes, support * present, bandwidth)
    distance, label = _distances(points, modes, distinct).min(2)
    labelled = present & (distance <= bandwidth[:, 0])
    sizes = torch.zeros_like(label).scatter_add_(1, label, labelled.long())
    return (labelled & (label == sizes.argmax(1, keepdim=True))).where(has_width, present)


def _seeds(points: Tensor, present: Tensor, bandwidth: Tensor) -> Tensor:
    """The points rounded to a grid, unless that merges none."""
    cells = (points / bandwidth).round()
    neighbours = (_distances(cells, cells, present) == 0).sum(2)
    merges = ((neighbours > 1) & present).any(1)
    return (cells * bandwidth).where(merges[:, None, None], points)


def _climb(
    means: Tensor, points: Tensor, present: Tensor, bandwidth: Tensor
) -> tuple[Tensor, Tensor]:
    """Where each mean settles, and how many points then surround it."""
    moving, support = present, torch.zeros_like(present, dtype=torch.long)
    for _ in range(_MOST_SHIFTS):
        near = _distances(means, points, present) <= bandwidth
        support = near.sum(2).where(moving, support)
        moving = moving & (support > 0)
        shifted = (near.double() @ points / support[:, :, None]).where(moving[:, :, None], means)
        moving, means = (shifted - means).norm(dim=2) > _SETTLED * bandwidth[:, 0], shifted
        if not moving.any():
            break
    return means, support


def _distinct(modes: Tensor, support: Tensor, bandwidth: Tensor) -> tuple[Tensor, Tensor]:
    """The modes, the best supported first, and which are not within reach of a better one."""
    for key in (*range(modes.shape[2] - 1, -1, -1), None):  # equal support goes by coordinates
        order = (support if key is None else modes[:, :, key]).argsort(descending=True, stable=True)
        modes, support = modes.take_along_dim(order[:, :, None], 1), support.gather(1, order)
    distinct = support > 0
    covers = (_distances(modes, modes, distinct) <= bandwidth).triu_(1)
    for mode in range(modes.shape[1]):
        distinct &= ~(covers[:, mode] & distinct[:, mode, None])
    return modes, distinct


def _distances(points: Tensor, others: Tensor, present: Tensor) -> Tensor:
    """[r, n, n], infinite to the others that are not present."""
    exact = torch.cdist(points, others, compute_mode="donot_use_mm_for_euclid_dist")
    return exact.masked_fill_(~present[:, None], math.inf)
