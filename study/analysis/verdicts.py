"""When a rule counts as broken, and how a gap is put into words."""

import numpy as np

from common.intervals import Estimate
from study.analysis.runs import Runs

BROKEN_MEANS = (
    "A rule is broken when it loses half of what its control gains on the best constant prediction."
)


def is_broken(control: Runs, attacked: Runs) -> bool:
    """A diverged run counts as having lost all, whatever it scores."""
    if not (control.scored and attacked.scored):
        return False
    constant = np.nan_to_num(control["score_baseline"]).mean()
    gain = max(0.0, control.score.mean() - constant)
    diverged = np.array([result.status == "diverged" for result in attacked.results])
    kept = np.where(diverged, 0, attacked.score - constant).mean()
    return bool(kept < gain / 2 or 2 * diverged.sum() > len(diverged))


def standing(gap: Estimate, other: str) -> str:
    """Of something that is `gap` below the other."""
    if gap.is_zero:
        return f"scores exactly as {other} does"
    words = {1: "is behind", -1: "is ahead of", 0: "cannot be told from"}[gap.sign]
    return f"{words} {other} ({gap.points} points)"
