"""What every attack is: a function from what the adversary may know to messages."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.inbox import Inbox
from common.attacks.probe import Probe, Replica
from common.config import Finite
from common.data import Split
from common.data.extra import read_extra
from common.learning.flat import FlatModel
from common.learning.objectives import Loss
from common.learning.optimizers import learning_rate
from common.learning.task import Task
from common.learning.training import Poison, Projection
from common.network.node_memory import NodeMemory
from common.network.schedule import Schedule
from common.network.wiring import Wiring
from common.plugins.calling import reset_declarations

# Many rules move about equally far under either sign. So that noise does not choose the sign
# anew in every round, a negative strength must win by this factor.
_NEGATIVE_MUST_WIN_BY = 1.05

Predict = Callable[[Tensor], list[Tensor]]
"""From inputs to each honest node's logits."""


@dataclasses.dataclass(frozen=True)
class Scene:
    """What the adversary knows before round one: the graph, the model and the pooled data."""

    wiring: Wiring
    model: FlatModel
    pooled: Split
    classes: int
    """0 for a regression."""
    fresh_model: Callable[[], Tensor]
    rounds: range
    """Those in which it sends messages."""
    learning_rate: Callable[[int], float]
    """The honest nodes', by round."""
    read_inputs: Callable[[str], tuple[Tensor, Tensor]]
    """A file's training and test inputs, scaled as the pooled data."""
    redrawn: bool
    """The graph changes, and `wiring` is only the first round's."""

    @classmethod
    def of(cls, task: Task, schedule: Schedule) -> Scene:
        config = task.config
        return cls(
            schedule.full.wiring,
            task.model,
            task.data.train,
            len(task.data.classes),
            task.fresh_model,
            range(config.adversary.start, config.rounds),
            partial(learning_rate, config.train, rounds=config.rounds),
            partial(read_extra, task.data),
            schedule.redraws,
        )


@dataclasses.dataclass(frozen=True)
class View:
    """All that an attack is given in one round, for receivers with equally many inputs.

    Under local knowledge, the updates that the adversary cannot see are its own estimates.
    """

    honest: Inbox
    """The receivers' honest inputs."""
    byzantine_weight: Tensor
    """[r, 1] what the Byzantine inputs weigh together."""
    byzantine_count: int = 1
    memory: NodeMemory = dataclasses.field(default_factory=NodeMemory)
    train: Callable[..., Tensor] | None = None
    replica: Replica | None = None
    """The receivers' rule, to query."""
    out: Tensor | None = None
    """[r, d] where the messages will go. Writing them there saves a copy."""
    attackers: np.ndarray | None = None
    """[r, byzantine_count] which of the Byzantine nodes send, counting them from 0."""
    honest_nodes: int | None = None

    @property
    def updates(self) -> Tensor:
        """Every honest node's, by rank. That of an absent node is its model."""
        return self.honest.pool.vectors[: self.honest_nodes]

    @cached_property
    def update(self) -> Tensor:
        """[r, d] the receiver's update. A server has none, so the honest mean stands in."""
        return self.honest.mean if self.honest.own_column is None else self.honest.own

    @cached_property
    def deviation(self) -> Tensor:
        """[r, d] the honest inputs' standard deviation, per coordinate."""

        def reduce(tile: Tensor, mean: Tensor) -> Tensor:
            return (tile - mean[:, None]).square_().sum(1).div_(max(1, tile.shape[1] - 1)).sqrt_()

        return self.honest.per_coordinate(reduce, self.honest.mean)

    def steering_to(self, goal: Tensor | None = None) -> Tensor:
        """[r, d] the message under which the weighted mean is `goal`, or else own."""
        weights, share = self.honest.weights, self.byzantine_weight
        if goal is None:
            return self.honest.shift(-weights / share)
        return self.honest.combine(-weights / share).addcmul_(
            goal, share.reciprocal().to(goal.dtype)
        )

    def trained(
        self,
        models: Tensor,
        *,
        poison: Poison | None = None,
        loss: Loss | None = None,
        steps: int | None = None,
        project: Projection | None = None,
        batches: int = 1,
    ) -> Tensor:
        """[k, d] models after a round on the pooled data, with that many `batches` in each step.

        Each call has its own momentum.
        """
        if self.train is None:
            raise ValueError("This attack trains on data, so it works only within a run.")
        return self.train(
            models, poison=poison, loss=loss, steps=steps, project=project, batches=batches
        )


class Repertoire(NamedTuple):
    """The attacks among which an adversary chooses, by playing them forward."""

    policies: Mapping[str, Attack]
    """By name. The first is the usual one."""
    finishers: Sequence[str]
    """Those that it may also switch to for the last rounds."""
    horizon: int | None

    def followed(self, choices: dict[int, str]) -> str:
        """The last of the choices by round, or else the usual one."""
        return next(reversed(choices.values()), next(iter(self.policies)))


@dataclass(kw_only=True, config={"extra": "forbid"})
class Attack:
    has_fl_form = True
    personal = True
    """False if receivers with the same honest inputs always get the same message."""
    pairwise = False
    """It needs all distances between a receiver's inputs, so it takes few receivers at a time."""
    by_weight = False
    """In DL, an honest input without weight makes no difference to it."""
    note = ""
    """Shown in the run's header."""

    def __init_subclass__(cls) -> None:
        reset_declarations(cls, Attack, "personal", "by_weight")

    def __call__(self, honest: Tensor, *, start: Tensor | None = None, count: int = 1) -> Tensor:
        """The `[d]` message that `count` Byzantine clients add to `[n, d]` honest updates."""
        inbox = Inbox.single(honest, start, start)
        share = inbox.weights.new_full((1, 1), count / (count + inbox.n))
        inbox = dataclasses.replace(inbox, weights=inbox.weights * (1 - share))
        return self.forge(View(inbox, share, count))[0]

    @property
    def queries_rule(self) -> bool:
        return False

    @property
    def repertoire(self) -> Repertoire | None:
        """Once prepared, for an attack that plans ahead."""
        return None

    def prepare(self, scene: Scene) -> None:
        """Check that the attack is possible, and compute what does not change."""

    def forge(self, view: View) -> Tensor:
        """[r, d] messages, or [r, byzantine_count, d] with one for each attacker. r may be 1."""
        raise NotImplementedError

    def measure(self, models: Tensor, held_out: Split, predict: Predict) -> dict[str, list[float]]:
        """Extra columns of metrics.csv, one value a node."""
        return {}

    def facts(self) -> dict[str, Any]:
        """Extra entries of summary.json."""
        return {}


@dataclass(kw_only=True)
class ScaledAttack(Attack):
    """An attack whose message moves along a line as its strength grows."""

    epsilon: Finite | Literal["search"] | None = None
    default_epsilon: ClassVar[float] = 1.0
    strongest: ClassVar[float] = 10.0
    """A search covers the strengths from 0 to this."""

    def __post_init__(self) -> None:
        if self.epsilon is None:
            self.epsilon = self.default_epsilon
        if self.epsilon != "search":
            self.epsilon = float(self.epsilon)

    @property
    def searches_both_signs(self) -> bool:
        """Whether a search also covers the strengths from -`strongest` to 0."""
        return False

    @property
    def queries_rule(self) -> bool:
        return self.epsilon == "search"

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        """The messages at strengths 0 and 1."""
        raise NotImplementedError

    def forge(self, view: View) -> Tensor:
        weakest, unit = self.ends(view)
        if self.epsilon == 1:
            return unit
        if isinstance(self.epsilon, int | float):
            return torch.lerp(weakest, unit, self.epsilon, out=view.out)
        return torch.lerp(weakest, unit, self._search(view, weakest, unit).to(unit.dtype))

    def _search(self, view: View, weakest: Tensor, unit: Tensor) -> Tensor:
        """[r, 1] the strength that moves each receiver farthest."""
        probe = Probe(view.honest, view.replica, [unit - weakest], [weakest])

        def best_of(strengths: Tensor) -> Tensor:
            pushes = strengths[:, :, None] * probe.directions[0][:, None]
            moved = probe.displacements(probe.points[0][:, None] + pushes)
            scores = moved.where(strengths >= 0, moved / _NEGATIVE_MUST_WIN_BY)
            return strengths.gather(1, scores.argmax(1, keepdim=True))

        coarse = strength_grid(self.strongest, unit.device)
        if self.searches_both_signs:
            coarse = torch.cat([coarse, -coarse[1:]])
        found = best_of(coarse.expand(len(view.honest.ids), -1))
        between = 2 ** torch.linspace(-0.5, 0.5, 9, dtype=torch.float64, device=unit.device)
        return best_of((found * between).clamp(-self.strongest, self.strongest))


def strength_grid(strongest: float, device: torch.device) -> Tensor:
    """0, then twelve octaves up to `strongest`, in half steps."""
    steps = torch.arange(-25, 1, dtype=torch.float64, device=device)
    return strongest * 2 ** (steps / 2) * (steps > -25)
