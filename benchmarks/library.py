"""Each aggregator and attack that ByzFL or ByzPy also has: how many times faster it is here.

It times those that are installed: `pip install --no-deps byzfl byzpy`. Where the definitions agree,
the results are compared too. Arguments name the methods to time, if not all.
"""

import functools
import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from common import aggregators as ours
from common import attacks
from common.compute import hardware

SHAPES = {(9, 1_200_000): 1, (100, 100_000): 20}  # and the f for each

Pairs = dict[str, tuple[Callable[[], Any], Callable[[], Any], bool]]
"""By name: what makes ours, what makes theirs, and whether they should agree."""


def byzfl(name: str) -> Any:
    """One of its modules, without running its __init__, which needs its plotting libraries."""
    spec = importlib.util.find_spec("byzfl") if "byzfl" not in sys.modules else None
    if spec:
        sys.modules["byzfl"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"byzfl.{name}")


def in_byzfl(count: int, f: int, few: int) -> Pairs:
    """`few` is the f of the subset rules."""
    rule, pre, attack = (
        byzfl(name)
        for name in ("aggregators.aggregators", "aggregators.preaggregators", "attacks.attacks")
    )
    new = functools.partial
    return {
        "mean": (ours.Mean, rule.Average, True),
        "median": (ours.Median, rule.Median, True),
        "trimmed_mean": (new(ours.TrimmedMean, f=f), new(rule.TrMean, f), True),
        "meamed": (new(ours.Meamed, f=f), new(rule.Meamed, f), True),
        "geometric_median": (ours.GeometricMedian, rule.GeometricMedian, False),
        "krum": (new(ours.Krum, f=f), new(rule.Krum, f), False),
        "multi_krum": (new(ours.MultiKrum, f=f), new(rule.MultiKrum, f), False),
        "centered_clipping": (ours.CenteredClipping, new(rule.CenteredClipping, tau=1.0), True),
        "gts": (lambda: lambda x: ours.GTS(f=f)(x, own=x[0]), new(rule.MoNNA, f), False),
        "caf": (new(ours.CAF, f=f), new(rule.CAF, f), False),
        "mda": (new(ours.MDA, f=few), new(rule.MDA, few), True),
        "smea": (new(ours.SMEA, f=few), new(rule.SMEA, few), False),
        "nnm": (new(ours.NNM, f=f), new(pre.NNM, f), True),
        "bucketing": (ours.Bucketing, new(pre.Bucketing, 2), False),
        "clip": (ours.Clip, new(pre.Clipping, 1.0), True),
        "arc": (new(ours.ARC, f=f), new(pre.ARC, f), True),
        "sign_flip": (attacks.SignFlip, attack.SignFlipping, True),
        "ipm": (attacks.IPM, attack.InnerProductManipulation, True),
        "alie": (attacks.ALIE, new(attack.ALittleIsEnough, 1.5), True),
        "gaussian": (attacks.Gaussian, attack.Gaussian, False),
        "non_finite": (attacks.NonFinite, attack.Inf, False),
    }


def in_byzpy(count: int, f: int, few: int) -> Pairs:
    """Its Krum counts one neighbour more."""
    from byzpy.aggregators import coordinate_wise, geometric_wise

    def theirs(kind: type, *options: Any) -> Callable[[], Any]:
        return lambda: lambda vectors: kind(*options).aggregate(list(vectors))

    new = functools.partial
    trimmed_mean, meamed = coordinate_wise.CoordinateWiseTrimmedMean, coordinate_wise.MeanOfMedians
    return {
        "median": (ours.Median, theirs(coordinate_wise.CoordinateWiseMedian), False),
        "trimmed_mean": (new(ours.TrimmedMean, f=f), theirs(trimmed_mean, f), True),
        "meamed": (new(ours.Meamed, f=f), lambda: lambda x: meamed(f=f).aggregate(list(x)), False),
        "geometric_median": (ours.GeometricMedian, theirs(geometric_wise.GeometricMedian), False),
        "krum": (new(ours.Krum, f=f), theirs(geometric_wise.Krum, f), False),
        "multi_krum": (
            new(ours.MultiKrum, f=f),
            theirs(geometric_wise.MultiKrum, f, count - f),
            False,
        ),
    }


def timed(make: Callable[[], Any], vectors: Tensor) -> tuple[float, Tensor]:
    """The best of up to five calls within a second, each on a fresh copy, as ByzFL edits some."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 1:
        call, copy = make(), vectors.clone()
        began = time.perf_counter()
        result = call(copy)
        times.append(time.perf_counter() - began)
    return 1e3 * min(times), result


def compare(peer: str, pairs: Pairs, vectors: Tensor) -> None:
    """Medians of three alternating pairs."""
    print(f"\n{list(vectors.shape)!s:<20}{'ms':>8}{peer:>10}{'speed-up':>10}  difference")
    for name, (here, there, same) in pairs.items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        turns = [(*timed(here, vectors), *timed(there, vectors)) for _ in range(3)]
        our_ms, our_results, their_ms, their_results = zip(*turns, strict=True)
        speed_up = statistics.median(b / a for a, b in zip(our_ms, their_ms, strict=True))
        error = (our_results[0] - their_results[0]).norm() / their_results[0].norm() if same else 0
        print(
            f"{name:<20}{statistics.median(our_ms):>8.1f}{statistics.median(their_ms):>10.1f}"
            f"{speed_up:>10.1f}  {f'{error:.0e}' if same else ''}",
            flush=True,
        )


def main() -> None:
    hardware.recycle_large_blocks()  # for all alike
    for peer, pairs in {"byzfl": in_byzfl, "byzpy": in_byzpy}.items():
        if not importlib.util.find_spec(peer):
            print(f"{peer} is not installed.")
            continue
        for (count, width), f in SHAPES.items():
            generator = torch.Generator().manual_seed(0)
            vectors = torch.randn(count, width, generator=generator)
            vectors *= 1 + torch.rand(count, 1, generator=generator)
            compare(peer, pairs(count, f, few=1), vectors)


if __name__ == "__main__":
    main()
