"""Asking a rule what it would make of candidate messages, in the smallest space that serves.

Candidates are mixtures of a few vectors: the honest inputs, then some extra ones. A rule that
sees only distances cannot tell these from their coordinates in their own span, so it is asked
about those. A rule that works per coordinate is asked about a sample of the coordinates.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.aggregators.defence import Defence
from common.aggregators.geometry import Geometry, Pool
from common.aggregators.inbox import Inbox
from common.compute.kernels import times_transposed
from common.network.node_memory import NodeMemory
from common.network.wiring import Group
from common.streams import stream, upload

_FLOATS_PER_QUERY = 2**24


class Replica(NamedTuple):
    """The adversary's own copy of the receivers' defence. The real one is never touched."""

    defence: Defence
    group: Group


class Probe:
    """A candidate is a mix: one coefficient for each of the k vectors of a `_Basis`."""

    def __init__(
        self,
        honest: Inbox,
        replica: Replica | None,
        directions: Sequence[Tensor],
        points: Sequence[Tensor] = (),
        columns: int = 2048,
    ) -> None:
        """`directions` and `points` are [r, d], or [1, d] if shared."""
        if replica is None:
            raise ValueError("This attack queries the aggregator, so it works only within a run.")
        self._honest, self._group = honest, replica.group
        rule = replica.defence.rule.for_queries(honest.pool.vectors.shape[1])
        self._defence = dataclasses.replace(replica.defence, rule=rule)

        # Whatever else the rule measures from must be expressed in the small space too.
        anchors = {"starts": honest.start, "root_update": honest.root_update}
        if honest.own_column is None:
            anchors = {"starts": honest.start, "centres": honest.own} | anchors
        last_steps = rule.recall(dataclasses.replace(honest, sender_ids=replica.group.senders))

        basis = _Basis(honest)
        at_points = [basis.add_point(point) for point in points]
        at_known = {name: basis.add_point(it) for name, it in anchors.items() if it is not None}
        at_directions = [basis.add_direction(direction) for direction in directions]
        remembered = () if last_steps is None else last_steps.unbind(1)
        at_steps = [basis.add_direction(step) for step in remembered]
        self._basis, mixes = basis.finish()

        def for_each_receiver(position: int) -> Tensor:
            return mixes[position].expand(len(honest.ids), -1)

        self.inputs = mixes[: honest.n]
        """[n, k] the honest inputs."""
        self.points = [for_each_receiver(position) for position in at_points]
        self.directions = [for_each_receiver(position) for position in at_directions]
        """[r, k] each."""
        self._known = {name: for_each_receiver(position) for name, position in at_known.items()}
        self.start = self._known["starts"]
        self._coordinates = self._embed(columns)
        self.honest_inputs = self.locate(self.inputs)
        """[r, n, m] in the small space."""
        self._last_steps = self.locate(mixes[at_steps]) if at_steps else None

    def locate(self, mixes: Tensor) -> Tensor:
        """[r, candidates, m] in the small space."""
        return mixes.to(self._coordinates.dtype) @ self._coordinates

    def message(self, mix: Tensor) -> Tensor:
        """[r, d] at full size."""
        return self._basis.combine(mix)

    def outputs(self, mixes: Tensor) -> Tensor:
        """[r, candidates, m] the rule's output under each candidate."""
        fitting = max(1, _FLOATS_PER_QUERY // self._coordinates[:, 0].numel())
        parts = mixes.split(fitting if self._defence.rule.batches_queries else 1, dim=1)
        return torch.cat([self._ask(self._group, self.locate(part)) for part in parts], 1)

    def displacements(self, mixes: Tensor) -> Tensor:
        """[r, candidates] distances from the rule's output on the honest inputs alone."""
        return (self.outputs(mixes) - self._unattacked).norm(dim=2).nan_to_num(math.inf)

    @cached_property
    def _unattacked(self) -> Tensor:
        return self._ask(self._group.honest_part, self.honest_inputs[:, :1])

    def _ask(self, group: Group, candidates: Tensor) -> Tensor:
        """Each pair of receiver and candidate becomes a receiver of its own, all in one call."""
        receivers, count, device = len(group.ids), candidates.shape[1], candidates.device
        owner = np.repeat(np.arange(receivers), count)
        is_byzantine = group.wiring.from_byzantine[group.links][owner]
        # The table holds every receiver's honest inputs, and then every candidate.
        table = torch.cat([self.honest_inputs.flatten(0, 1), candidates.flatten(0, 1)])
        honest_rows = owner[:, None] * self._honest.n + np.cumsum(~is_byzantine, axis=1) - 1
        candidate_rows = receivers * self._honest.n + np.arange(len(owner))[:, None]
        index = upload(np.where(is_byzantine, candidate_rows, honest_rows), device)

        owners = upload(owner, device)
        own_column = None if group.own_column is None else group.own_column[owners]
        known: dict[str, Any] = {"starts": None, "centres": None}
        if self._last_steps is not None:
            known["last_steps"] = self._last_steps_in(group)[owners]
        if self._defence.personal:
            located = self.locate(torch.stack(list(self._known.values()), 1))[owners]
            known |= dict(zip(self._known, located.unbind(1), strict=True))
            if own_column is not None:
                known["centres"] = table[index.gather(1, own_column)[:, 0]]
        inbox = dataclasses.replace(
            self._honest,
            pool=Pool(table, shares_distances=False),  # the candidates never meet
            index=index,
            weights=(group.weights / group.weights.sum(1, keepdim=True))[owners],
            rows=torch.arange(len(owner), device=device),
            own_column=own_column,
            ids=np.repeat(group.ids, count).tolist(),
            sender_ids=group.senders[owner],
            f=self._defence.tolerance(group),
            memory=NodeMemory(self._honest.memory.entries, read_only=True),
            **known,
        )
        return self._defence.apply(inbox, group.byzantine[owners]).models.view(candidates.shape)

    def _last_steps_in(self, group: Group) -> Tensor:
        """A rule that reads senders remembers one for each, and the group may lack some."""
        assert self._last_steps is not None
        if group is self._group or not self._defence.rule.reads_senders:
            return self._last_steps
        return self._last_steps[self._group.byzantine == 0].unflatten(0, (len(group.ids), -1))

    def _embed(self, columns: int) -> Tensor:
        """[r, k, m] the k vectors in the small space."""
        sees = {stage.sees for stage in self._defence.stages}
        vectors, index = self._basis.pool.vectors, self._basis.index
        if sees == {"distances"}:
            pairs = index.numel() * index.shape[1] // 8
            if vectors.is_cpu and self._basis.pool.worth_sharing(pairs):
                products = times_transposed(vectors, vectors)
                gram = products[index[:, :, None], index[:, None, :]].double()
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


class _Basis:
    """Each receiver's honest inputs, then the vectors that are added, and last an origin.

    Points are held as offsets from that origin, which is an honest model. That keeps float32
    accurate however close the models are.
    """

    def __init__(self, honest: Inbox) -> None:
        self._honest, self._origin = honest, honest.pool.vectors[:1]
        self._tables, self._index = [honest.pool.vectors - self._origin], [honest.index]
        self._is_point = [True] * honest.n

    def add_point(self, point: Tensor) -> int:
        return self._add(_without_repeats(point) - self._origin, is_point=True)

    def add_direction(self, direction: Tensor) -> int:
        return self._add(_without_repeats(direction), is_point=False)

    def finish(self) -> tuple[Geometry, Tensor]:
        """The k vectors, and [k, k] the mix that gives back each as it was added."""
        self.add_direction(self._origin)
        mixes = np.eye(len(self._is_point))
        mixes[self._is_point, -1] = 1
        index, pool = torch.cat(self._index, 1), Pool(torch.cat(self._tables))
        vectors = Geometry(pool=pool, index=index, weights=index.double(), rows=self._honest.rows)
        return vectors, upload(mixes, index.device)

    def _add(self, table: Tensor, is_point: bool) -> int:
        """Returns its position among the k."""
        receivers = torch.arange(len(self._honest.ids), device=table.device)
        first_row = sum(map(len, self._tables))
        self._index.append(first_row + receivers[:, None] % len(table))
        self._tables.append(table)
        self._is_point.append(is_point)
        return len(self._is_point) - 1


def _without_repeats(table: Tensor) -> Tensor:
    return table[:1] if table.stride(0) == 0 else table
