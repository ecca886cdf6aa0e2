"""The metrics that clients report, when up to f of them may report anything."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from flwr.app import MetricRecord, RecordDict

_OUTLIER_RADII = 3  # wide enough to leave the extremes of honest clients as they are


class ClientMetrics:
    """One round's metrics, less those that too few clients report, and with outliers clipped."""

    def __init__(self, contents: Sequence[RecordDict], f: int, weight_key: str) -> None:
        self._weight_key = weight_key
        self._f = max(f, 1)  # a rule such as the median is robust without being told an f
        n = len(contents)
        # A majority, and either enough to outvote f liars or all but f of the clients.
        quorum = max(n // 2 + 1, min(2 * self._f + 1, n - self._f))

        reports: dict[tuple[str, str, int | None], dict[int, Any]] = defaultdict(dict)
        for client, content in enumerate(contents):
            for name, record in content.items():
                if not isinstance(record, MetricRecord):
                    continue
                for key, value in record.items():
                    if _is_size(value) if key == weight_key else _is_finite(value):
                        length = len(value) if isinstance(value, list) else None
                        reports[name, key, length][client] = value
        self._reports = {
            (name, key): by_client
            for (name, key, _), by_client in reports.items()
            if len(by_client) >= quorum
        }

    def __bool__(self) -> bool:
        return bool(self._reports)

    def means(self) -> MetricRecord:
        """Each metric's mean, held between its (f + 1)-th smallest and largest value."""
        means = MetricRecord()
        for (_, key), by_client in self._reports.items():
            if key != self._weight_key:
                values = np.sort(self._clipped(by_client), axis=0)
                cut = self._outvoted(len(values))
                with np.errstate(over="ignore"):
                    mean = (values / len(values)).sum(0)
                means[key] = np.clip(mean, values[cut], values[-1 - cut]).tolist()
        return means

    def records(self) -> list[RecordDict]:
        """The clients' records, all of one form. The median fills in what a client left out."""
        clients = sorted(set().union(*self._reports.values()))
        contents: dict[int, dict[str, MetricRecord]] = {
            client: defaultdict(MetricRecord) for client in clients
        }
        for (name, key), by_client in self._reports.items():
            values = self._clipped(by_client)
            clipped, median = dict(zip(by_client, values, strict=True)), _low_median(values)
            integers = 2 * sum(map(_is_integer, by_client.values())) > len(by_client)
            for client in clients:
                contents[client][name][key] = _as_metric(clipped.get(client, median), integers)

        sized = any(key == self._weight_key for _, key in self._reports)
        if not sized:  # a weighted average needs some weight
            for content in contents.values():
                next(iter(content.values()))[self._weight_key] = 1
        return [RecordDict(dict(content)) for content in contents.values()]

    def _clipped(self, by_client: dict[int, Any]) -> np.ndarray:
        """The values, within a few times the radius about their median that holds all but f."""
        values = np.array(list(by_client.values()), np.float64)
        median = _low_median(values)
        with np.errstate(over="ignore"):
            radius = np.sort(abs(values - median), axis=0)[-1 - self._outvoted(len(values))]
            return values.clip(median - _OUTLIER_RADII * radius, median + _OUTLIER_RADII * radius)

    def _outvoted(self, n: int) -> int:
        return min(self._f, (n - 1) // 2)


def _low_median(values: np.ndarray) -> np.ndarray:
    return np.sort(values, axis=0)[(len(values) - 1) // 2]


def _is_finite(value: Any) -> bool:
    try:
        return all(map(math.isfinite, value if isinstance(value, list) else [value]))
    except OverflowError:  # an integer beyond any float
        return False


def _is_size(value: Any) -> bool:
    return not isinstance(value, list) and _is_finite(value) and value > 0


def _is_integer(value: Any) -> bool:
    return all(isinstance(v, int) for v in (value if isinstance(value, list) else [value]))


def _as_metric(values: np.ndarray, integers: bool) -> Any:
    if not integers:
        return values.tolist()
    return [round(value) for value in values.tolist()] if values.ndim else round(values.item())
