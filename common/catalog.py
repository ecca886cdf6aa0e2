"""From a name on the command line to a function or class with validated options.

A component's options are simply its parameters, less those that the benchmark supplies.
"""

import copy
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from common.config import Choice, Config, invalid
from common.errors import InputError, unknown
from common.inputs import content_digest, digest_of, live_digest, once, paths_in
from common.plugins import loading
from common.plugins.calling import parameters_of


@dataclass(frozen=True)
class Chosen:
    name: str
    target: Callable[..., Any]
    options: dict[str, Any]
    """Every option that applies, defaults included."""
    unused: tuple[str, ...] = ()
    """Given keys that belong to other choices. They are accepted so that sweeps can cross them."""
    source: str | None = None
    """For a plug-in, the digest of its code."""
    files: Mapping[Path, str] = field(default_factory=dict)
    """The digest of each file that its options name."""

    def __call__(self, *args: Any, **supplied: Any) -> Any:
        return self.target(*args, **self.options, **supplied)

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        is_built = not (inspect.isclass(self.target) or inspect.isroutine(self.target))
        return {} if is_built else parameters_of(self.target)

    def call_with(self, **offered: Any) -> Any:
        """Call it with those of the offered arguments that it asks for."""
        return self(**{name: value for name, value in offered.items() if name in self.parameters})

    def instance(self, **offered: Any) -> Any:
        """A fresh callable with the options bound, from a class, a function or an object."""
        if inspect.isclass(self.target):
            return self.call_with(**offered)
        if inspect.isroutine(self.target):
            return functools.partial(self.target, **self.options)
        return copy.deepcopy(self.target)

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, **self.options, **self.digests()}

    def digests(self) -> dict[str, str]:
        checksum = self.files and digest_of(self.files.values())
        return {key: it for key, it in (("source", self.source), ("checksum", checksum)) if it}


@dataclass(frozen=True)
class Catalog:
    key: str
    builtins: Mapping[str, Callable[..., Any]]
    supplied: frozenset[str] = field(default_factory=frozenset)
    """Parameters that the benchmark fills in."""
    shared: tuple[str, ...] = ()
    """Options of every choice, which the benchmark reads itself."""
    takes_plugins: bool = False
    supplies_first: bool = False
    """A plug-in function's first parameter is its input, whatever its name."""
    file_options: tuple[str, ...] = ()
    """Options of the built-ins that may name a file. Any option of a plug-in may."""

    def choose(self, choice: Choice) -> Chosen:
        name, (target, source) = label(choice.name), self._find(choice.name)
        parameters = self.options_of(target)
        unused = [key for key in choice.options if key not in parameters]
        for key in unused:
            others = (self.options_of(other) for other in self.builtins.values())
            if key not in self.shared and not any(key in options for options in others):
                keys = [f"{self.key}.{option}" for option in (*parameters, *self.shared)]
                keys += [key] if key in Config.model_fields else []  # attack.epsilon for epsilon
                raise unknown(f"option of {self.key}={name}:", f"{self.key}.{key}", keys)
        options = {key: self._value(name, it, choice.options) for key, it in parameters.items()}
        given = [value for key, value in choice.options.items() if key in parameters]
        if live := [live_digest(value) for value in given if not is_plain(value)]:
            source = digest_of([source or "", *live])
        paths = paths_in(options if source else [options.get(key) for key in self.file_options])
        files = {path: once(path, functools.partial(content_digest, path)) for path in paths}
        unused_keys = tuple(f"{self.key}.{key}" for key in unused)
        return Chosen(name, target, options, unused_keys, source, files)

    def share_out_options(self, configs: Sequence[Config]) -> list[Config]:
        """In a sweep, an option of one plug-in is not held against the other choices."""
        choices: list[Choice] = [getattr(config, self.key) for config in configs]
        names = {choice.name for choice in choices if isinstance(choice, Choice)}
        if len(names) <= 1:
            return list(configs)
        known = {name: set(self.options_of(self._find(name)[0])) for name in names}
        theirs = set().union(*(known[name] for name in names - self.builtins.keys())) - {
            *self.shared
        }
        return [
            config.model_copy(update={self.key: choice.without(theirs - known[choice.name])})
            for config, choice in zip(configs, choices, strict=True)
        ]

    def _find(self, name: str | Callable[..., Any]) -> tuple[Callable[..., Any], str | None]:
        if isinstance(name, str) and name in self.builtins:
            return self.builtins[name], None
        if self.takes_plugins and (callable(name) or loading.is_reference(name)):
            return loading.load(name)
        hint = " Or name your own as file.py:function." if self.takes_plugins else ""
        raise unknown(self.key, name, self.builtins, hint)

    def options_of(self, target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
        if not (inspect.isclass(target) or inspect.isroutine(target)):
            return {}  # an object that is already built
        parameters = list(parameters_of(target).items())
        if self.supplies_first and inspect.isroutine(target):
            parameters = parameters[1:]
        return {name: it for name, it in parameters if name not in self.supplied}

    def _value(self, name: str, parameter: inspect.Parameter, given: dict[str, Any]) -> Any:
        key = f"{self.key}.{parameter.name}"
        if parameter.name not in given:
            if parameter.default is parameter.empty:
                raise InputError(f"{self.key}={name} needs {key}=...")
            return parameter.default
        if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
            return given[parameter.name]
        try:
            adapter: pydantic.TypeAdapter = pydantic.TypeAdapter(
                parameter.annotation, config={"arbitrary_types_allowed": True}
            )
            if not adapter.pydantic_complete:  # its type is imported only for type checkers
                return given[parameter.name]
            return adapter.validate_python(given[parameter.name])
        except pydantic.ValidationError as error:
            raise invalid(key, error) from None


def label(value: Any) -> str:
    """Text for a value that JSON and YAML cannot hold."""
    if isinstance(value, str) or not callable(value):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)


def is_plain(value: Any) -> bool:
    """Whether its text says all about it."""
    if isinstance(value, Mapping | list | tuple):
        return all(map(is_plain, value.items() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, str | numbers.Real | Path)
