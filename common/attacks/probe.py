"""Asking a rule what it would make of candidate messages, in the smallest space that serves.

Candidates are mixtures of a few vectors: the honest inputs, then some extra ones. A rule that
sees only distances cannot tell these from their coordinates in their own span, so it is asked
about those. A rule that works per coordinate is asked about a sample of the coordinates.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from common.aggregators.defence import Defence
from common.aggregators.inbox import Inbox, Pool
from common.learning.layers import times_transposed
from common.network.wiring import BYZANTINE, Group
from common.streams import stream, upload

_FLOATS_PER_QUERY = 2**24


@dataclasses.dataclass(frozen=True)
class Box:
    """The adversary's own copy of the receivers' defence. The real one is never touched."""

    defence: Defence
    group: Group


class Probe:
    """A candidate is a mix: k coefficients of an origin, the offsets from it, and directions.

    Measuring from an honest model keeps float32 accurate however close the models are.
    """

    def __init__(
        self,
        honest: Inbox,
        box: Box | None,
        directions: Sequence[Tensor],
        points: Sequence[Tensor] = (),
        columns: int = 2048,
    ) -> None:
        """`directions` and `points` are [r, d], or [1, d] if shared."""
        if box is None:
            raise ValueError("This attack queries the aggregator, so it works only within a run.")
        self._honest, self._defence, self._group = honest, box.defence, box.group
        server = honest.own_column is None
        known = {
            "starts": honest.start,
            "centres": honest.own if server else None,
            "root_update": honest.root_update,
        }
        context = {name: model for name, model in known.items() if model is not None}
        memory = box.defence.rule.recall(honest)
        places, arrows = (
            [*points, *context.values()],
            [*directions, *([] if memory is None else [memory])],
        )
        self._basis = _basis(honest, places, arrows)

        mixes = torch.eye(self._basis.n, dtype=torch.float64, device=honest.index.device)
        mixes[: honest.n + len(places), -1] = 1
        self.inputs = mixes[: honest.n]
        """[n, k] the honest inputs."""
        extras = mixes[honest.n : -1, None].expand(-1, len(honest.ids), -1).unbind()
        self.points, self.directions = (
            extras[: len(points)],
            extras[len(places) :][: len(directions)],
        )
        """[r, k] each."""
        self._context = dict(zip(context, extras[len(points) :], strict=False))
        self._context |= {} if memory is None else {"memory": extras[-1]}
        self.start = self._context["starts"]
        self._coordinates = self._embed(columns)
        self.honest_inputs = self.locate(self.inputs)
        """[r, n, m] in the small space."""

    def locate(self, mixes: Tensor) -> Tensor:
        """[r, candidates, m] in the small space."""
        return mixes.to(self._coordinates.dtype) @ self._coordinates

    def message(self, mix: Tensor) -> Tensor:
        """[r, d] at full size."""
        return self._basis.combine(mix)

    def outputs(self, mixes: Tensor) -> Tensor:
        """[r, candidates, m] the rule's output under each candidate."""
        at_once = max(1, _FLOATS_PER_QUERY // self._coordinates[:, 0].numel())
        at_once = at_once if self._defence.rule.batches_queries else 1
        parts = [self._ask(self._group, self.locate(part)) for part in mixes.split(at_once, dim=1)]
        return torch.cat(parts, 1)

    def displacements(self, mixes: Tensor) -> Tensor:
        """[r, candidates] distances from the rule's output on the honest inputs alone."""
        return (self.outputs(mixes) - self._unattacked).norm(dim=2).nan_to_num(math.inf)

    @cached_property
    def _unattacked(self) -> Tensor:
        return self._ask(self._group.honest_part, self.honest_inputs[:, :1])

    def _ask(self, group: Group, messages: Tensor) -> Tensor:
        """Each receiver and candidate becomes a receiver of its own, all in one call."""
        layout = _layout(group, messages.shape[1])
        vectors = torch.cat([self.honest_inputs.flatten(0, 1), messages.flatten(0, 1)])
        context: dict[str, Any] = {"starts": None, "centres": None}
        if self._defence.personal:
            located = self.locate(torch.stack(list(self._context.values()), 1))[layout.owners]
            context |= dict(zip(self._context, located.unbind(1), strict=True))
            if layout.own_column is not None:
                context["centres"] = vectors[layout.index.gather(1, layout.own_column)[:, 0]]
        inbox = dataclasses.replace(
            self._honest,
            pool=Pool(vectors),
            index=layout.index,
            weights=layout.weights,
            rows=layout.rows,
            ids=layout.ids,
            sender_ids=[nodes for nodes in group.nodes for _ in range(messages.shape[1])],
            own_column=layout.own_column,
            f=self._defence.tolerance(group),
            probing=True,
            **context,
        )
        return self._defence.apply(inbox, layout.byzantine)[0].view(messages.shape)

    def _embed(self, columns: int) -> Tensor:
        """[r, k, m] the k vectors in the small space."""
        sees = {stage.sees for stage in self._defence.stages}
        vectors, index = self._basis.pool.vectors, self._basis.index
        if sees == {"distances"}:
            if vectors.is_cpu and self._basis.pool.worth_sharing(
                index.numel() * index.shape[1] // 8
            ):
                gram = times_transposed(vectors, vectors)[
                    index[:, :, None], index[:, None, :]
                ].double()
            else:
                gram = self._basis.products_about_zero()
            # The vectors may depend on each other, so give each a little room of its own.
            gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-5).add_(1e-30)
            return torch.linalg.cholesky_ex(gram).L
        if "vectors" in sees or vectors.shape[1] <= columns:
            return self._basis.stack()
        rng = stream(self._honest.seed, "probe", self._honest.round)
        sample = upload(rng.integers(vectors.shape[1], size=columns), vectors.device)
        # Rescaled so that distances keep their size.
        return (vectors[:, sample] * math.sqrt(vectors.shape[1] / columns))[index]


def _basis(honest: Inbox, points: Sequence[Tensor], directions: Sequence[Tensor]) -> Inbox:
    """Each receiver's inputs and points as offsets, its directions, and last the origin."""
    updates = honest.pool.vectors
    tables = [
        updates,
        *(t[:1] if t.stride(0) == 0 else t for t in (*points, *directions)),
        updates[:1],
    ]
    firsts = list(itertools.accumulate(map(len, tables)))
    vectors = torch.cat(tables)
    vectors[: firsts[len(points)]] -= updates[0]
    receivers = torch.arange(len(honest.ids), device=updates.device)[:, None]
    extras = [
        receivers % len(table) + first for table, first in zip(tables[1:], firsts, strict=False)
    ]
    index = torch.cat([honest.index, *extras], 1)
    return Inbox(Pool(vectors), index, index.double(), honest.rows, honest.ids)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """A group's tables, once for each candidate, over the honest inputs and the candidates."""

    owners: Tensor
    rows: Tensor
    ids: list[int]
    index: Tensor
    weights: Tensor
    byzantine: Tensor
    own_column: Tensor | None


@functools.lru_cache(maxsize=256)
def _layout(group: Group, candidates: int) -> _Layout:
    receivers, honest = len(group.ids), len(group.senders[0]) - group.byzantine_count
    rows = torch.arange(receivers * candidates, device=group.device)
    owners = rows // candidates
    is_honest = group.index[owners] != BYZANTINE
    inputs = owners[:, None] * honest + is_honest.cumsum(1) - 1
    return _Layout(
        owners,
        rows,
        [receiver for receiver in group.ids for _ in range(candidates)],
        inputs.where(is_honest, receivers * honest + rows[:, None]),
        (group.weights / group.weights.sum(1, keepdim=True))[owners],
        group.byzantine[owners],
        None if group.own_column is None else group.own_column[owners],
    )
