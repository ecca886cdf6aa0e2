"""What happens to an honest node's update on its way out, and what it costs to send."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Channel:
    """Sends every number as it is, in float32."""

    def init(self, models: Tensor) -> dict[str, Tensor]:
        """What each node keeps between rounds, one row a node."""
        return {}

    def send(self, starts: Tensor, updates: Tensor, state: dict[str, Tensor], round: int) -> Tensor:
        """The updates as their receivers get them."""
        return updates

    def message_bytes(self, size: int) -> int:
        return 4 * size
