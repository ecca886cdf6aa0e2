"""Scores of each honest node's own model."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.compute.hardware import on_all_cores
from common.compute.kernels import tiles
from common.data import Split
from common.learning.flat import FlatModel
from common.learning.objectives import Objective
from common.streams import stream, upload

FOLDS = 20
_NODES_FOR_FOLDS = 8
_MULTIPLY_ADDS_PER_PASS = 2**29  # keeps a pass's activations in the CPU's cache


def logits_of(model: FlatModel, rows: Tensor, inputs: Tensor, step: int = 0) -> list[Tensor]:
    """Each row's predictions. Identical rows share one tensor."""
    distinct, positions = _predictions(model, rows, inputs, step)
    return [distinct[row] for row in positions]


def _predictions(
    model: FlatModel, rows: Tensor, inputs: Tensor, step: int
) -> tuple[dict[int, Tensor], list[int]]:
    """Those of each row that equals no earlier one, and for every row the one that it equals."""
    firsts = _first_copies(rows)
    batch = max(32, _MULTIPLY_ADDS_PER_PASS // model.multiply_adds_per_example)
    batches = inputs.split(batch if rows.is_cpu else 32 * batch)
    jobs = [(row, batch) for row in dict.fromkeys(firsts) for batch in batches]

    def predict(job: tuple[int, Tensor]) -> Tensor:
        return model.predict(rows[job[0]], job[1], step)

    parts = iter(on_all_cores(predict, jobs) if rows.is_cpu and model.fast else map(predict, jobs))
    return {row: torch.cat([next(parts) for _ in batches]) for row in dict.fromkeys(firsts)}, firsts


class Scores(NamedTuple):
    by_node: list[dict[str, float]]
    fold_offsets: list[float]
    """What an interval needs to know of the sample, where it was asked for."""


def score(
    model: FlatModel,
    rows: Tensor,
    data: Split,
    sites: list[int] | None,
    step: int,
    with_folds: bool = False,
) -> Scores:
    """With `sites`, each row also gets its score on the examples of its own site."""
    distinct, positions = _predictions(model, rows, data.inputs, step)
    finite = rows.sum(1).isfinite().tolist()
    distinct = {row: it if finite[row] else it * math.nan for row, it in distinct.items()}
    shared = {row: model.objective.scores(it, data.labels) for row, it in distinct.items()}
    scores = [dict(shared[row]) for row in positions]
    for own_scores, row, site in zip(scores, positions, sites or (), strict=False):
        at_site = data.sites == site
        local = (
            model.objective.scores(distinct[row][at_site], data.labels[at_site])
            if at_site.any()
            else {}
        )
        for key in ("accuracy", "score"):
            if key in own_scores:
                own_scores[f"site_{key}"] = local.get(key, math.nan)
    if not with_folds or len(data) < 2:
        return Scores(scores, [])
    predictions = [distinct[row] for row in positions]
    return Scores(scores, _fold_offsets(model.objective, predictions, data.labels))


def _fold_offsets(objective: Objective, predictions: list[Tensor], labels: Tensor) -> list[float]:
    """How far the nodes' mean score on each random part of the data is from that on all.

    These are jackknife pseudo-values, which any metric has. A few nodes stand for many.
    """
    folds = upload(stream(0, "folds").permutation(len(labels)) % FOLDS, labels.device)
    kept = folds != torch.arange(FOLDS, device=labels.device)[:, None]
    some = predictions[:: math.ceil(len(predictions) / _NODES_FOR_FOLDS)]
    distinct = {id(it): it for it in some}
    scores = {key: objective.scores_on(it, labels, kept) for key, it in distinct.items()}
    without = np.ma.masked_invalid(np.mean([scores[id(it)] for it in some], axis=0))
    return np.ma.filled((FOLDS - 1) * (without.mean() - without), 0).round(6).tolist()


def distances_to(rows: Tensor, point: Tensor) -> list[float]:
    return [torch.dist(row, point).item() for row in rows]


def consensus_distances(rows: Tensor) -> list[float]:
    """Each row's squared distance to the mean row: exactly zero where all agree."""
    squares = rows.new_zeros(len(rows), dtype=torch.float64)
    for _, columns in tiles(1, len(rows), rows):
        offsets = rows[:, columns] - rows[0, columns]
        squares += torch.linalg.vector_norm(offsets.sub_(offsets.mean(0)), dim=1).double().square_()
    return squares.tolist()


def _first_copies(rows: Tensor) -> list[int]:
    """For each row, the first row equal to it."""
    seen: dict[bytes, int] = {}
    samples = rows[:, :: max(1, rows.shape[1] // 256)].cpu().numpy()
    firsts = [seen.setdefault(sample.tobytes(), row) for row, sample in enumerate(samples)]
    return [
        first if first == row or torch.equal(rows[first], rows[row]) else row
        for row, first in enumerate(firsts)
    ]
