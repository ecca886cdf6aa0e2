"""Scores of each honest node's own model."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from common.compute.hardware import on_all_cores
from common.data import Split
from common.learning.flat import FlatModel

_MULTIPLY_ADDS_PER_PASS = 2**29  # keeps a pass's activations in the CPU's cache


def logits_of(model: FlatModel, rows: Tensor, inputs: Tensor, step: int = 0) -> list[Tensor]:
    """Each row's logits. Identical rows are evaluated once, and share one tensor."""
    firsts = _first_copies(rows)
    batch = max(32, _MULTIPLY_ADDS_PER_PASS // model.multiply_adds_per_example)
    batches = inputs.split(batch if rows.is_cpu else 32 * batch)
    jobs = [(row, batch) for row in dict.fromkeys(firsts) for batch in batches]

    def predict(job: tuple[int, Tensor]) -> Tensor:
        return model.predict(rows[job[0]], job[1], step)

    parts = iter(on_all_cores(predict, jobs) if rows.is_cpu and model.fast else map(predict, jobs))
    logits = {row: torch.cat([next(parts) for _ in batches]) for row in dict.fromkeys(firsts)}
    return [logits[row] for row in firsts]


def score(
    model: FlatModel, rows: Tensor, data: Split, sites: list[int] | None, step: int
) -> list[dict]:
    """Accuracy and loss per row. A model without finite outputs has diverged, and scores chance.

    With `sites`, each row is also scored on the examples of its own site.
    """
    scores = []
    known: dict[int, tuple[Tensor, dict[str, float]]] = {}
    finite = rows.sum(1).isfinite().tolist()
    for row, logits in enumerate(logits_of(model, rows, data.inputs, step)):
        if id(logits) not in known:
            known[id(logits)] = _score_one(logits, data.labels, finite[row])
        hits, shared = known[id(logits)]
        own = {"site_accuracy": hits[data.sites == sites[row]].mean().item()} if sites else {}
        scores.append(shared | own)
    return scores


def _score_one(logits: Tensor, labels: Tensor, finite: bool) -> tuple[Tensor, dict[str, float]]:
    loss = functional.cross_entropy(logits.double(), labels).item() if finite else math.nan
    hits = (logits.argmax(1) == labels).double()
    if not math.isfinite(loss):
        hits, loss = torch.full_like(hits, 1 / logits.shape[1]), math.nan
    recalls = labels.bincount(hits) / labels.bincount()
    return hits, {
        "accuracy": round(hits.mean().item(), 12),
        "loss": loss,
        "balanced_accuracy": round(recalls.nanmean().item(), 12),
    }


def distances_to(rows: Tensor, point: Tensor) -> list[float]:
    return [torch.dist(row, point).item() for row in rows]


def consensus_distances(rows: Tensor) -> list[float]:
    """Each row's squared distance to the mean row: exactly zero where all agree."""
    offsets = rows - rows[0]
    return [distance**2 for distance in distances_to(offsets, offsets.mean(0))]


def _first_copies(rows: Tensor) -> list[int]:
    """For each row, the first row equal to it."""
    seen: dict[bytes, int] = {}
    samples = rows[:, :: max(1, rows.shape[1] // 256)].cpu().numpy()
    firsts = [seen.setdefault(sample.tobytes(), row) for row, sample in enumerate(samples)]
    return [
        first if first == row or torch.equal(rows[first], rows[row]) else row
        for row, first in enumerate(firsts)
    ]
