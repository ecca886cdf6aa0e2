"""Calling the user's rule or attack, with its attributes kept where a run can save them."""

import contextlib
import copy
import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from common.errors import InputError
from common.plugins.loading import OWN_PACKAGES


def parameters_of(target: Any) -> Mapping[str, inspect.Parameter]:
    """Those that can be named, of a function, a class or a callable object."""
    return _cached_parameters(target) if inspect.isclass(target) else _parameters(target)


def _parameters(target: Any) -> dict[str, inspect.Parameter]:
    # A subclass's own `__init__` counts, not the signature that pydantic gave its base.
    lineage = target.__mro__ if inspect.isclass(target) else ()
    builder = next((kind for kind in lineage if "__init__" in vars(kind)), object)
    if builder is not object and "__signature__" not in vars(builder):
        target = functools.partial(target.__init__, None)
    # An annotation may name what is imported only for type checkers.
    signature = inspect.signature(target, annotation_format=Format.FORWARDREF)
    return {
        name: parameter
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


_cached_parameters: Any = functools.lru_cache(256)(_parameters)


def reset_declarations(subclass: type, base: type, *names: str) -> None:
    """A declaration is about one class's code, so a subclass starts from the safe defaults."""
    for name in names:
        if name not in vars(subclass):
            setattr(subclass, name, getattr(base, name))


def is_built_in(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in OWN_PACKAGES


@contextlib.contextmanager
def with_attributes[Object](prototype: Object, attributes: dict[str, Any]) -> Iterator[Object]:
    """A copy that reads and writes `attributes`, which start as copies of the prototype's.

    Functions and the benchmark's own objects, such as the model or the data, are only shared.
    """
    shared = {
        name: value
        for name, value in vars(prototype).items()
        if inspect.isroutine(value) or (is_built_in(value) and not callable(value))
    }
    fresh = {k: v for k, v in vars(prototype).items() if k not in shared and k not in attributes}
    instance = copy.copy(prototype)
    instance.__dict__ = shared | copy.deepcopy(fresh) | attributes
    yield instance
    attributes |= {k: v for k, v in vars(instance).items() if k not in shared or v is not shared[k]}


class PerReceiver:
    """Calls a function, or one instance of a class per receiver, with the arguments it asks for."""

    def __init__(self, target: Callable[..., Any]) -> None:
        self.target = target
        self.declared = target.func if isinstance(target, functools.partial) else target
        self.name = getattr(self.declared, "__name__", type(target).__name__)
        self.keeps_state = not inspect.isroutine(self.declared)
        self.parameters = dict(list(parameters_of(target).items())[1:])

    def __call__(
        self, first: Any, offered: Mapping[str, Callable[[], Any]], attributes: dict[str, Any]
    ) -> Any:
        arguments = {name: offered[name]() for name in self.parameters if name in offered}
        if not self.keeps_state:
            return self.target(first, **arguments)
        with with_attributes(self.target, attributes) as instance:
            return instance(first, **arguments)


def checked(result: Any, like: Tensor, who: str, what: str, *other_shapes: tuple) -> Tensor:
    """A copy of what a plug-in returned, of the shape, type and device of `like`."""
    try:
        tensor = torch.as_tensor(result, dtype=like.dtype, device=like.device)
    except TypeError, ValueError, RuntimeError:
        tensor = None
    if tensor is None or tensor.shape not in (like.shape, *other_shapes):
        got = type(result).__name__ if tensor is None else list(tensor.shape)
        raise InputError(f"{who} must return {what} of shape {list(like.shape)}, not {got}.")
    return tensor.detach().clone()
