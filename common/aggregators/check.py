"""A quick check of a new rule, for its author's own tests."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from common.aggregators.base import Aggregator
from common.aggregators.plugin import PluginAggregator
from common.errors import InputError
from common.plugins.calling import PerReceiver, parameters_of


def check_aggregator(rule: Any, *, n: int = 9, f: int = 1, d: int = 50) -> None:
    """Raise AssertionError, listing every property that the function, class or object lacks.

    The properties: one vector out, inputs left unchanged, the same result in any order of the
    inputs, and a finite one with f inputs of NaN, infinity or 1e38. Each is tried for a server
    and for a gossip node. Pass f=0 for a rule that is not meant to be robust.
    """
    if inspect.isclass(rule):
        rule = rule(**({"f": f} if "f" in parameters_of(rule) else {}))
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(d, generator=generator)
    updates = start + 0.1 * torch.randn(n, d, generator=generator)
    weights = 0.75 + torch.rand(n, generator=generator) / 2
    order = torch.randperm(n, generator=generator)
    faults: list[str] = []

    def aggregate(inputs: Tensor, own: Tensor, weights: Tensor) -> Tensor:
        fresh: Any = copy.deepcopy(rule)
        if not isinstance(fresh, Aggregator):
            fresh = PluginAggregator(fresh)
            fresh.call = _Watched(fresh.call.target, faults)
        fresh.f = f
        return fresh(
            inputs, own=own, start=start, weights=weights, losses=lambda m: (m - start).norm(dim=1)
        )

    for receiver, own in (("a gossip node", updates[0].clone()), ("a server", start + 1e-3)):
        inputs = updates.clone()
        try:
            result = aggregate(inputs, own, weights)
        except InputError as error:
            raise AssertionError(str(error)) from None
        if result.shape != (d,):
            raise AssertionError(
                f"It must return a vector of shape [{d}], not {list(result.shape)}."
            )
        if not torch.equal(inputs, updates):
            faults.append("It changes its input.")
        if not torch.allclose(aggregate(updates[order], own, weights[order]), result, atol=1e-4):
            faults.append(f"For {receiver}, its result depends on the order of the inputs.")
        for value in (torch.nan, torch.inf, -torch.inf, 1e38):
            inputs = updates.clone()
            inputs[n - f :] = value
            if not aggregate(inputs, own, weights).abs().max() < 1e30:
                faults.append(f"For {receiver}, {f} of {n} inputs at {value} blow up its result.")
    if faults:
        raise AssertionError("\n".join(dict.fromkeys(faults)))


class _Watched(PerReceiver):
    """A run hands a plug-in copies, so edits to them show only here."""

    def __init__(self, target: Callable[..., Any], faults: list[str]) -> None:
        super().__init__(target)
        self._faults = faults

    def __call__(self, first: Tensor, *arguments: Any, **named: Any) -> Any:
        before = first.clone()
        result = super().__call__(first, *arguments, **named)
        if not torch.equal(first.view(torch.int32), before.view(torch.int32)):
            self._faults.append("It changes its input.")
        return result
