"""Each aggregator and attack that ByzFL also has: how many times faster it is here.

Needs `pip install --no-deps byzfl`. Where the definitions agree, the results are compared too.
"""

import functools
import importlib
import importlib.util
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


def byzfl(name: str) -> Any:
    """One of its modules, without running its __init__, which needs its plotting libraries."""
    spec = importlib.util.find_spec("byzfl") if "byzfl" not in sys.modules else None
    if spec:
        sys.modules["byzfl"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"byzfl.{name}")


def pairs(f: int, few: int) -> dict[str, tuple[Callable[[], Any], Callable[[], Any], bool]]:
    """Ours, theirs, and whether they should agree. `few` is the f of the subset rules."""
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


def timed(make: Callable[[], Any], vectors: Tensor) -> tuple[float, Tensor]:
    """The best of up to five calls within a second, each on a fresh copy, as ByzFL edits some."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 1:
        call, copy = make(), vectors.clone()
        began = time.perf_counter()
        result = call(copy)
        times.append(time.perf_counter() - began)
    return 1e3 * min(times), result


def main() -> None:
    hardware.recycle_large_blocks()  # for both
    for (count, width), f in SHAPES.items():
        generator = torch.Generator().manual_seed(0)
        vectors = torch.randn(count, width, generator=generator) * (
            1 + torch.rand(count, 1, generator=generator)
        )
        print(f"\n[{count}, {width}], f = {f}{'ms':>8}{'ByzFL':>10}{'speed-up':>10}  difference")
        for name, (here, there, same) in pairs(f, few=1).items():
            if sys.argv[1:] and name not in sys.argv[1:]:
                continue
            our_ms, our_result = timed(here, vectors)
            their_ms, their_result = timed(there, vectors)
            difference = (
                f"{(our_result - their_result).norm() / their_result.norm():.0e}" if same else ""
            )
            print(
                f"{name:<20}{our_ms:>8.1f}{their_ms:>10.1f}{their_ms / our_ms:>10.1f} "
                f" {difference}",
                flush=True,
            )


if __name__ == "__main__":
    main()
