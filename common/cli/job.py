"""One cell of a sweep as Hydra's users know it: every key, interpolation, and a folder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf

from common.catalog import Catalog
from common.cli.overrides import parse
from common.config import Choice, Config, Section, assign, fitting_choices, flatten
from common.errors import InputError
from common.files import plain

_NAMES_THE_FOLDER = re.compile(r"\$\{hydra[:.](run\.dir|sweep\.dir|runtime\.output_dir)")


@dataclass(frozen=True)
class Schema:
    """The keys and choices of an entry point."""

    options: type[Section]
    catalogs: Mapping[str, Catalog]
    resolver_cache: dict[str, Any] = field(default_factory=dict)
    """Shared by a command's jobs, so that ${now:...} is one time for all."""

    @property
    def groups(self) -> list[str]:
        """Also those of the other setting, so that one file serves both."""
        chosen = [key for key, it in Config.model_fields.items() if isinstance(it.default, Choice)]
        return list(dict.fromkeys([*chosen, *self.catalogs]))

    def choices(self, group: str) -> list[str]:
        return list(self.catalogs[group].builtins) if group in self.catalogs else []

    def may_choose(self, group: str, name: str) -> bool:
        """The other setting's choices are not known here, and have no effect."""
        if group in self.catalogs:
            return name in self.choices(group)
        return group in self.groups and name.isidentifier()

    def completed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """With the default of every other key, and of the chosen built-ins' options."""
        defaults = plain(Config().model_dump() | self.options().model_dump())
        values = assign(defaults | fitting_choices(given), given)
        for group in self.groups:
            choice = values[group]
            if isinstance(choice, str) and "${" not in choice:
                choice = values[group] = {"name": choice}
            if isinstance(choice, dict) and choice.get("name") in self.choices(group):
                catalog = self.catalogs[group]
                options = catalog.options_of(catalog.builtins[choice["name"]]).items()
                defaults = {k: None if it.default is it.empty else it.default for k, it in options}
                values[group] = {"name": choice["name"]} | plain(defaults) | choice
        return values


@dataclass
class Job:
    schema: Schema
    overrides: tuple[str, ...]
    given: dict[str, Any]
    """What files and the command line set, before interpolation."""
    hydra: DictConfig
    """As composed, and shared by all jobs with the same files."""
    number: int

    def __post_init__(self) -> None:
        key = "sweep" if self.is_multirun else "run"
        place: Any = OmegaConf.to_container(self.hydra[key])
        if place["dir"] != MISSING:
            out = str(self.given.setdefault("out", place["dir"]))
            if out != place["dir"] and not _NAMES_THE_FOLDER.search(out):
                raise InputError(f"hydra.{key}.dir and out both name the result store. Set one.")

    @property
    def is_multirun(self) -> bool:
        return self.hydra.mode == RunMode.MULTIRUN

    def resolved(self) -> dict[str, Any]:
        """What was given, with each ${...} filled in."""
        keys = [key for key, value in flatten(self.given).items() if "${" in repr(value)]
        if not keys:
            return self.given
        config = self.config()
        found = {key: OmegaConf.select(config, key, throw_on_missing=True) for key in keys}
        self.schema.resolver_cache.update(OmegaConf.get_cache(config))
        return assign(self.given, {key: _as_plain(value) for key, value in found.items()})

    def config(self) -> DictConfig:
        """All keys and Hydra's own. It is the one that ${hydra:...} reads from now on."""
        config = OmegaConf.create(self.settings | {"hydra": self.hydra})
        OmegaConf.set_cache(config, OmegaConf.get_cache(config) | self.schema.resolver_cache)
        HydraConfig.instance().cfg = config  # type: ignore[assignment]
        self._describe_in(config.hydra)

        circular = _NAMES_THE_FOLDER.search(str(self.settings["out"]))
        for place in (config.hydra.run, config.hydra.sweep):
            if OmegaConf.is_missing(place, "dir"):
                place.dir = Config().out if circular else "${out}"
        folder = config.hydra.sweep.dir if self.is_multirun else config.hydra.run.dir
        config.hydra.runtime.output_dir = str(Path(folder).expanduser().absolute())
        config.hydra.sweep.subdir = "."
        self.schema.resolver_cache.update(OmegaConf.get_cache(config))
        return config

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.schema.completed(self.given)

    def _describe_in(self, hydra: DictConfig) -> None:
        """Hydra has seen only the overrides that choose files."""
        typed = [text for text in self.overrides if not parse(text).is_hydra_override()]
        hydra.overrides.task = typed
        hydra.mode = hydra.mode or RunMode.RUN
        hydra.job.id, hydra.job.num = str(self.number), self.number

        for group in self.schema.groups:
            from_file = hydra.runtime.choices[group] not in (None, *self.schema.choices(group))
            if isinstance(self.settings[group], dict) and not from_file:
                hydra.runtime.choices[group] = self.settings[group].get("name")


def is_plugin(component: DictConfig) -> bool:
    """Whether a launcher or sweeper is another than Hydra's basic one."""
    return not component._target_.startswith("hydra.")


def _as_plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
