"""One exchange of one of the vectors that nodes share: the model, or its gradient tracker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Exchange:
    round: int
    starts: Tensor
    """Each receiver's vector before this round's training."""
    number: int = 0
    """Which of the round's gossip steps this is."""
    in_flight: Sequence[Tensor] = ()
    """The honest updates of the last rounds, the newest first."""
    models: Tensor | None = None
    """For a tracker, the receivers' models. It is a step from those."""
    step_share: float = 1.0
    """A tracker over the step that a round of training makes."""

    def imitate(self, train: Callable[[Tensor], Tensor], starts: Tensor) -> Tensor:
        """The vectors that nodes with those starts would send, if they trained in that way."""
        if self.models is None:
            return train(starts)
        model = self.models.mean(0, keepdim=True).expand(len(starts), -1)
        return (train(model) - model) * self.step_share
