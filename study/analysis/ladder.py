"""The rungs from FL to DL on a graph, and how far each falls behind the one before."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from common.intervals import Estimate, lowest_score
from study.analysis.runs import Runs
from study.analysis.verdicts import is_broken

ALONE, FL, SERVER = "training alone", "FL", "FL, malicious server"
CONSISTENT, COMPLETE = "DL complete, one message", "DL complete, own messages"
SERVER_IN_WORDS = "FL with a malicious server"
SERVER_GAP = f"under attack, against {SERVER_IN_WORDS}"
TERMS = ("the aggregator's reference point", "inconsistent messages", "sparsity")


@dataclass(frozen=True)
class Rung:
    control: Runs
    attacked: Runs
    """The control itself, where there is no attack."""

    @classmethod
    def recalled(cls, stored: Mapping[str, Any]) -> Self:
        control = Runs.recalled(stored["control"])
        return cls(control, Runs.recalled(stored["attacked"]) if "attacked" in stored else control)

    @property
    def is_attacked(self) -> bool:
        return self.attacked is not self.control

    @property
    def is_broken(self) -> bool:
        return self.is_attacked and is_broken(self.control, self.attacked)

    @property
    def backdoor(self) -> np.ndarray:
        """Its success by seed: NaN under any other attack."""
        return self.attacked["backdoor_success"]

    @property
    def damage(self) -> np.ndarray:
        return self.control.sample - self.attacked.sample


class Gap(NamedTuple):
    sample: np.ndarray
    span: float
    """The most that it can be, either way."""

    @property
    def estimate(self) -> Estimate:
        return Estimate.of(self.sample, -self.span, self.span)


def gaps_in(rungs: Mapping[str, Rung], top: str) -> dict[str, Gap]:
    """How far the top rung falls behind FL."""
    fl, dl = rungs[FL], rungs[top]
    of_scores = 1 - lowest_score(dl.control.results[0].metric)
    of_damages = 2 * of_scores
    gaps = {"with no attacker": Gap(fl.control.sample - dl.control.sample, of_scores)}
    if dl.is_attacked:
        gaps["in damage"] = Gap(dl.damage - fl.damage, of_damages)
        steps = itertools.pairwise([fl, rungs[CONSISTENT], rungs[COMPLETE], dl])
        for term, (lower, upper) in zip(TERMS, steps, strict=True):
            gaps[f"from {term}"] = Gap(upper.damage - lower.damage, of_damages)
        gaps["under attack, in all"] = Gap(fl.attacked.sample - dl.attacked.sample, of_scores)
        if SERVER in rungs:
            gaps[SERVER_GAP] = Gap(rungs[SERVER].attacked.sample - dl.attacked.sample, of_scores)
    return gaps
