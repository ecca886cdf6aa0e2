"""The robust learning rate."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass

from common.aggregators.base import Aggregator, Output, normalised
from common.aggregators.inbox import Inbox
from common.aggregators.steps import steps_in_tiles


@dataclass(kw_only=True)
class RLR(Aggregator):
    """The mean step, negated in each coordinate where |sum of signs| < theta n.

    Ozdayi, Kantarcioglu and Gel, 2021.
    """

    theta: Annotated[float, Field(ge=0, le=1)] = 0.4
    """A share of the inputs, as their number differs between receivers and rounds."""
    ranges: ClassVar[Any] = {"theta": [0.0, 0.2, 0.4, 0.6]}
    sees = "coordinates"
    stateful = False

    def aggregate(self, inbox: Inbox) -> Output:
        finite = inbox.step_lengths.isfinite()
        weights = normalised(inbox.weights * finite).to(inbox.start.dtype)
        # Rounded first, as 0.28 * 25 is just over 7 in floating point.
        quorum = (self.theta * finite.double().sum(1, keepdim=True)).round(decimals=9).ceil()
        models = inbox.start.clone(memory_format=torch.contiguous_format)
        for rows, columns, steps in steps_in_tiles(inbox):
            steps.masked_fill_(~finite[rows, :, None], 0)
            mean = (weights[rows, None] @ steps)[:, 0]
            agreed = steps.sign_().sum(1).abs_() >= quorum[rows]
            models[rows, columns] += mean.where(agreed, -mean)
        return models, None
