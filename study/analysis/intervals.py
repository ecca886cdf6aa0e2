"""Means over seeds, with Student's 95% intervals. Pair runs by subtracting them seed by seed."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float
    """Half the interval's width: NaN from a single seed."""

    @classmethod
    def of(cls, values: ArrayLike) -> Self:
        sample = np.asarray(values, dtype=float)
        if len(sample) < 2:
            return cls(float(sample.mean()), math.nan)
        margin = stdtrit(len(sample) - 1, 0.975) * sample.std(ddof=1) / math.sqrt(len(sample))
        return cls(float(sample.mean()), float(margin))

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval is on that side of zero, else 0."""
        if self.low > 1e-9:
            return 1
        return -1 if self.high < -1e-9 else 0

    def text(self, form: str = "+z.3g", scale: float = 1) -> str:
        if math.isnan(self.mean):
            return "-"
        values = (self.mean, self.low, self.high)
        mean, low, high = (format(round(scale * value, 9), form) for value in values)
        return mean if math.isnan(self.margin) else f"{mean} [{low}, {high}]"

    @property
    def percent(self) -> str:
        return self.text("z.1f", 100)

    @property
    def points(self) -> str:
        """A difference of accuracies, in percentage points."""
        return self.text("+z.1f", 100)


def unrounded(by_seed: np.ndarray) -> dict[str, Any]:
    """A difference as a study stores it."""
    gap = Estimate.of(by_seed)
    return {"mean": gap.mean, "low": gap.low, "high": gap.high, "by_seed": by_seed.tolist()}
