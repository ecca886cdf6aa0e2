"""Means with Student's 95% intervals. Pair runs by subtracting them seed by seed."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float
    """Half the interval's width, before it is cut to the range. NaN from a single seed."""
    least: float = -math.inf
    most: float = math.inf
    freedom: float = math.inf

    @classmethod
    def of(cls, values: ArrayLike, least: float = -math.inf, most: float = math.inf) -> Self:
        """From one value a seed, or from [seeds, folds of the test data].

        Seeds and folds are crossed random effects, and the degrees of freedom are Satterthwaite's.
        """
        table = np.asarray(values, dtype=float).reshape(len(np.asarray(values)), -1)
        (seeds, folds), mean = table.shape, float(table.mean())
        if seeds < 2:
            return cls(mean, math.nan, least, most)
        terms = [(table.mean(1).var(ddof=1) / seeds, seeds - 1)]  # a variance, and its freedom
        if folds > 1:
            residuals = table - table.mean(0) - table.mean(1, keepdims=True) + mean
            freedom = (seeds - 1) * (folds - 1)
            # The seeds' term holds the residual's share already.
            twice_counted = (residuals**2).sum() / freedom / table.size
            if (between_folds := table.mean(0).var(ddof=1) / folds) > twice_counted:
                terms += [(between_folds, folds - 1), (-twice_counted, freedom)]
        variance = sum(term for term, _ in terms)
        if variance < _ROUNDING**2:
            return cls(mean, 0.0, least, most)
        degrees = max(1, variance**2 / sum(term**2 / each for term, each in terms))
        return cls(mean, _quantile(degrees) * math.sqrt(variance), least, most, degrees)

    @classmethod
    def of_score(cls, values: ArrayLike, metric: str) -> Self:
        return cls.of(values, lowest_score(metric), 1)

    @classmethod
    def of_gap(cls, values: ArrayLike, metric: str) -> Self:
        """Between two scores."""
        return cls.of(values, lowest_score(metric) - 1, 1 - lowest_score(metric))

    def minus(self, other: Self) -> Self:
        """Welch's difference, for two that are not paired."""
        variances = np.square([self._error, other._error])
        mean, span, total = self.mean - other.mean, self.most - self.least, variances.sum()
        if not total > 0:
            return type(self)(mean, float(total), -span, span)
        degrees = total**2 / (variances**2 / [self.freedom, other.freedom]).sum()
        return type(self)(mean, _quantile(degrees) * math.sqrt(total), -span, span, degrees)

    def as_one_of(self, count: int) -> Self:
        """Widened, so that this many intervals all hold together in 95% of studies (Bonferroni)."""
        return replace(self, margin=self._error * _quantile(self.freedom, max(1, count)))

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.margin)

    @property
    def p_value(self) -> float:
        """Two-sided, against a mean of zero."""
        if not self.margin > 0:
            return float(self.is_zero) if self.has_interval else math.nan
        return 2 * float(_special().stdtr(self.freedom, -abs(self.mean) / self._error))

    @property
    def _error(self) -> float:
        return self.margin / _quantile(self.freedom)

    @property
    def low(self) -> float:
        return float(np.maximum(self.mean - self.margin, self.least))

    @property
    def high(self) -> float:
        return float(np.minimum(self.mean + self.margin, self.most))

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval is on that side of zero, else 0."""
        if self.low > _ROUNDING:
            return 1
        return -1 if self.high < -_ROUNDING else 0

    @property
    def is_zero(self) -> bool:
        """For a gap: the two sides were the same in every seed."""
        return abs(self.mean) < _ROUNDING and not self.margin > _ROUNDING

    def text(self, form: str = "+z.3g", scale: float = 1) -> str:
        if math.isnan(self.mean):
            return "-"
        values = (self.mean, self.low, self.high)
        mean, low, high = (format(round(scale * value, 9), form) for value in values)
        return f"{mean} [{low}, {high}]" if self.has_interval else mean

    @property
    def percent(self) -> str:
        return self.text("z.1f", 100)

    @property
    def points(self) -> str:
        """A difference of scores, in percentage points."""
        return self.text("+z.1f", 100)


def _quantile(freedom: float, intervals: int = 1) -> float:
    return float(_special().stdtrit(freedom, 1 - 0.025 / intervals))


def _special() -> Any:
    import scipy.special  # slow, and a single run has no interval

    return scipy.special


def lowest_score(metric: str) -> float:
    return -1.0 if metric == "r2" else 0.0


def unrounded(values: np.ndarray, gap: Estimate) -> dict[str, Any]:
    """A difference as a study stores it."""
    by_seed = values.reshape(len(values), -1).mean(1)
    return {"mean": gap.mean, "low": gap.low, "high": gap.high, "by_seed": by_seed.tolist()}
