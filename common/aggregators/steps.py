"""What several rules ask about the steps from a receiver's start to its inputs."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from common.aggregators.geometry import Pool
from common.aggregators.inbox import Inbox
from common.compute import kernels


def steps_in_tiles(inbox: Inbox) -> Iterator[tuple[slice, slice, Tensor]]:
    """The [r, n, d] steps in pieces of bounded size, each with its receivers and columns."""
    for rows, columns in kernels.tiles(len(inbox.ids), inbox.n, inbox.pool.vectors):
        yield rows, columns, inbox.stack(rows, columns) - inbox.start[rows, None, columns]


def narrowed(inbox: Inbox, columns: slice | Tensor) -> Inbox:
    """The same inputs and starts in only these coordinates."""
    starts = None if inbox.starts is None else inbox.starts[:, columns]
    pool = Pool(inbox.pool.vectors[:, columns])
    return dataclasses.replace(inbox, pool=pool, starts=starts, centres=None)


def median_length(inbox: Inbox) -> Tensor:
    """[r, 1] of the finite steps. An even count averages the middle two."""
    lengths = inbox.step_lengths.nan_to_num(posinf=torch.nan)
    return lengths.nanquantile(0.5, dim=1, keepdim=True).nan_to_num()


def cosines_from(products: Tensor) -> Tensor:
    """[r, n, n] from inner products. A vector that is zero or not finite has cosines of 0."""
    lengths = products.diagonal(dim1=1, dim2=2).sqrt()
    return (products / (lengths[:, :, None] * lengths[:, None, :])).nan_to_num(0, 0, 0).clamp(-1, 1)
