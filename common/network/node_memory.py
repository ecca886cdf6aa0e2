"""What a rule or an attack carries from round to round, for each receiver."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

SHARED = "shared"
"""In place of a node, for what belongs to all."""


@dataclass(frozen=True)
class NodeMemory:
    entries: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    """Part of the run's state."""
    read_only: bool = False
    """Writes are lost, as those of an adversary's query must be."""

    def of(self, node: Hashable) -> dict[str, Any]:
        if self.read_only:
            return copy.deepcopy(self.entries.get(node, {}))
        return self.entries.setdefault(node, {})

    def recall(self, name: str, nodes: Sequence[int], default: Tensor) -> Tensor:
        """One row a node: what it last remembered, or else its row of `default`."""
        rows = [self.entries.get(node, {}).get(name) for node in nodes]
        pairs = zip(rows, default.expand(len(nodes), *default.shape[1:]), strict=True)
        return torch.stack([usual if row is None else row for row, usual in pairs])

    def remember(self, name: str, nodes: Sequence[int], rows: Tensor) -> None:
        if not self.read_only:
            for node, row in zip(nodes, rows, strict=True):
                self.of(node)[name] = row

    def remember_copies(self, name: str, nodes: Sequence[int], rows: Tensor) -> None:
        """Where a node may be long absent: its row would keep the whole table alive."""
        if not self.read_only:
            for node, row in zip(nodes, rows, strict=True):
                self.of(node)[name] = row.clone()
