"""Attacks built from the mean and spread of a receiver's honest inputs."""

import math
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BeforeValidator
from pydantic.dataclasses import dataclass
from torch import Tensor

from common.aggregators.inbox import Inbox
from common.aggregators.selection import krum_scores
from common.attacks.base import Attack, ScaledAttack, Scene, View
from common.config import Count, Name
from common.streams import uniform, upload


@dataclass(kw_only=True)
class SignFlip(ScaledAttack):
    """-e times the honest mean, on whole models."""

    personal = False
    note = (
        "attack=sign_flip negates whole models, as DL papers do. "
        "To negate the gradient, as FL papers do, use attack=ipm epsilon=1."
    )

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        honest = view.honest
        flipped = honest.combine(torch.full_like(honest.weights, -1 / honest.n))
        return flipped.new_zeros(1, 1).expand_as(flipped), flipped


@dataclass(kw_only=True)
class Gaussian(ScaledAttack):
    """The honest mean plus N(0, e^2) in every coordinate."""

    personal = False

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        mean = view.honest.mean
        draws = uniform(mean, view.honest.seed, "attack", view.honest.round)
        # Centring each of float32's 2^24 draws in its bin keeps the inverse CDF finite.
        return mean, mean.add(draws.mul_(2).add_(2**-24 - 1).erfinv_(), alpha=math.sqrt(2))


@dataclass(kw_only=True)
class IPM(ScaledAttack):
    """start - e times the mean honest step (Xie, Koyejo and Gupta, 2019)."""

    default_epsilon = 2.0
    strongest = 100.0

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        honest = view.honest
        return honest.start, torch.lerp(honest.start, honest.mean, -1.0)


@dataclass(kw_only=True)
class ALIE(ScaledAttack):
    """The honest mean + e standard deviations, per coordinate (Baruch et al., 2019).

    On gradients, which point against the steps, that is the mean - e deviations.
    """

    mirrored: bool = False
    """Subtract the deviations. Unlike a negative epsilon, this also holds a search to that sign."""
    default_epsilon = 1.5
    personal = False

    @property
    def searches_both_signs(self) -> bool:
        return not self.mirrored

    def ends(self, view: View) -> tuple[Tensor, Tensor]:
        mean = view.honest.mean
        return mean, mean.add(view.deviation, alpha=-1 if self.mirrored else 1)


@dataclass(kw_only=True)
class MinMax(Attack):
    """As far out as stays within the honest diameter (Shejwalkar and Houmansadr, 2021)."""

    direction: Literal["std", "unit", "sign"] = "std"
    mirrored: bool = False
    """Along `std`, subtract the deviation from the models, where the authors add it."""
    pairwise = True

    def forge(self, view: View) -> Tensor:
        honest, away = view.honest, self._away(view)
        # The squared distance from mean + g * away to an input is a g^2 - 2 b g + c.
        a = away.square().sum(1, keepdim=True).double()
        b = honest.products_with(away, origin=honest.mean)
        c = honest.distances_to(honest.mean).square()
        reach = self.reach(a, b, c, honest.squared_distances).nan_to_num(0, 0, 0)
        return honest.mean.addcmul(away, reach.to(away.dtype))

    def _away(self, view: View) -> Tensor:
        if self.direction == "std":
            return -view.deviation if self.mirrored else view.deviation
        backwards = view.honest.start - view.honest.mean
        return backwards if self.direction == "unit" else backwards.sign()

    def reach(self, a: Tensor, b: Tensor, c: Tensor, squares: Tensor) -> Tensor:
        slack = squares.amax((1, 2))[:, None] - c
        return ((b + (b * b + a * slack).sqrt()) / a).amin(1, keepdim=True)


@dataclass(kw_only=True)
class MinSum(MinMax):
    """As far from the mean as keeps its summed squared distance within the honest inputs' worst.

    The authors' code bounds it by the smallest honest sum, and so stays nearer the mean.
    """

    def reach(self, a: Tensor, b: Tensor, c: Tensor, squares: Tensor) -> Tensor:
        slack = squares.sum(2).amax(1, keepdim=True) - c.sum(1, keepdim=True)  # the b sum to zero
        return (slack / (a * c.shape[1])).sqrt()


@dataclass(kw_only=True)
class Fang(Attack):
    """Opposes the sign of the honest step in every coordinate (Fang et al., 2020)."""

    against: Literal["trimmed_mean", "krum"] = "trimmed_mean"
    pairwise = True

    def forge(self, view: View) -> Tensor:
        honest = view.honest
        if self.against == "krum":
            return self._against_krum(honest, view.byzantine_count)

        def beyond_the_extreme(tile: Tensor, start: Tensor, mean: Tensor, draws: Tensor) -> Tensor:
            rising = mean > start
            extreme = torch.where(rising, tile.amin(1), tile.amax(1)) - start
            outwards = torch.where(rising == (extreme > 0), -0.5, 1.0)  # halve it or double it
            return start + extreme * (1 + outwards * draws)

        draws = uniform(honest.mean, honest.seed, "attack", honest.round).expand_as(honest.mean)
        return honest.per_coordinate(beyond_the_extreme, honest.start, honest.mean, draws)

    def _against_krum(self, honest: Inbox, count: int) -> Tensor:
        """start - scale * sign, halving the scale until Krum would choose it."""
        away = (honest.start - honest.mean).sign_()
        squares, steps = honest.squared_distances, honest.step_lengths
        size = away.abs().sum(1).double().clamp_min(1)[:, None, None]
        bound = (squares.amax((1, 2)).sqrt() + steps.amax(1))[:, None, None] / size.sqrt()
        scales = bound * 0.5 ** torch.arange(20, device=away.device)[:, None]
        along = honest.products_with(away, origin=honest.start)[:, None, :]
        to_honest = size * scales**2 - 2 * scales * along + steps[:, None, :] ** 2

        neighbours = max(1, honest.n - 2)
        copies = to_honest.new_zeros(*to_honest.shape[:2], count)
        own_score = krum_scores(torch.cat([copies, to_honest], 2), neighbours)
        nearest = squares.topk(min(neighbours + 1, honest.n), largest=False).values
        to_copies = to_honest[..., None].expand(-1, -1, -1, count)
        rivals = torch.cat([nearest[:, None].expand(-1, 20, -1, -1), to_copies], 3)
        chosen = own_score <= krum_scores(rivals, neighbours).amin(2)
        scale = torch.maximum((scales[:, :, 0] * chosen).amax(1), scales[:, -1, 0])
        return honest.start.addcmul(away, scale[:, None].to(away.dtype))


@dataclass(kw_only=True)
class Mimic(Attack):
    """Copies the honest node that stands out most, to overweight it (Karimireddy et al., 2022)."""

    warmup: Count = 10
    """Rounds in which it watches, before it settles on one node."""
    victim: Name | None = None
    """The honest node to copy, with no warm-up. On a plain tensor, its row."""
    pairwise = True
    personal = False

    def __post_init__(self) -> None:
        self._rank: int | None = None
        self._ranks: np.ndarray | None = None

    def prepare(self, scene: Scene) -> None:
        roster = scene.wiring.roster
        self._ranks = roster.rows
        if self.victim is not None:
            self._rank = roster.ranks[roster.honest_id_of(self.victim, "attack.victim")]

    def forge(self, view: View) -> Tensor:
        honest, memory = view.honest, view.memory
        if self.victim is not None:
            row = int(self.victim) if self._rank is None else self._rank
            return honest.pool.vectors[row, None].clone()
        entries = [memory.of(node) for node in honest.ids]
        if any(entry.get("watched", 0) < self.warmup for entry in entries):
            self._watch(honest, entries)
        return honest.pool.vectors.index_select(0, torch.stack([it["copied"] for it in entries]))

    def _watch(self, honest: Inbox, entries: list[dict[str, Any]]) -> None:
        """Chooses from the distances so far, summed while the receiver hears the same nodes."""
        latest = honest.squared_distances.nan_to_num(posinf=0)
        for entry, senders, squares in zip(entries, honest.senders, latest, strict=True):
            past = entry["squares"] if entry.get("senders") == senders else 0
            entry |= {"senders": senders, "squares": past + squares}
        sums = torch.stack([entry["squares"] for entry in entries])
        centred = sums - sums.mean(1, keepdim=True)
        top = torch.linalg.eigh(centred.mean(2, keepdim=True) - centred).eigenvectors[:, :, -1]
        ranks = (
            honest.index
            if self._ranks is None
            else upload(self._ranks[honest.sender_ids], top.device)
        )
        outliers = ranks.gather(1, top.abs().argmax(1, keepdim=True))[:, 0]
        for entry, outlier in zip(entries, outliers, strict=True):
            if entry.get("watched", 0) < self.warmup:
                entry |= {"watched": entry.get("watched", 0) + 1, "copied": outlier}


def _spelt(value: object) -> str:
    return "1e38" if value == 1e38 else str(value).lower()


@dataclass(kw_only=True)
class NonFinite(Attack):
    """NaN, an infinity or 1e38 in every coordinate."""

    value: Annotated[Literal["nan", "inf", "-inf", "1e38"], BeforeValidator(_spelt)] = "nan"
    personal = False

    def forge(self, view: View) -> Tensor:
        return torch.full_like(view.honest.pool.vectors[:1], float(self.value))
