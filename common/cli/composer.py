"""From a command line to Hydra's jobs.

Composing is slow, so Hydra composes each distinct set of files once, and a job's plain values are
laid over that. Defaults come last, as a study must know which keys the user left alone.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Glob
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from common.cli.job import Job, Schema
from common.cli.overrides import literal, parse
from common.config import Config, assign
from common.errors import InputError

CONF = Path(__file__).parents[2] / "conf"  # not imported, as the user may have a `conf` too
PRIMARY = "command_line"
MAX_CELLS = 100_000
_EXTRAS = {
    "launcher/joblib": "joblib",
    "launcher/ray": "ray",
    "launcher/submitit": "submitit",
    "sweeper/optuna": "optuna",
}


class Composer:
    def __init__(
        self, schema: Schema, overrides: Sequence[str], folder: str | None, name: str | None
    ) -> None:
        self.schema, self.overrides = schema, tuple(overrides)
        self.hydra_overrides = tuple(text for text in overrides if parse(text).is_hydra_override())
        self._composed: dict[tuple[str, ...], tuple[DictConfig, dict[str, Any]]] = {}
        self._listed: dict[tuple[str, ObjectType | None], list[str]] = {}

        store = ConfigStore.instance()
        for group in schema.groups:
            store.repo.pop(group, None)  # those of an earlier command in this process
        groups = [{group: None} for group in schema.groups]
        store.store("benchmark_groups", {"defaults": groups}, replace=True)
        own = [name.removesuffix(".yaml")] if name else []
        search = [f"file://{_checked(Path(folder or '.').absolute())}"] if folder or name else []
        primary = {"defaults": ["benchmark", *own, "_self_"], "hydra": {"searchpath": search}}
        store.store(PRIMARY, primary, replace=True)
        with hydra.initialize_config_dir(str(CONF)):
            self._loader = GlobalHydra.instance().config_loader()

    def unswept(self) -> Job:
        """What Hydra starts a sweep from: the overrides that have one value."""
        return self.job([text for text in self.overrides if not parse(text).is_sweep_override()])

    def sweep(self) -> list[Job]:
        """The command line's cells, each crossed with the hydra.sweeper.params of its files."""
        cells = []
        given = {parse(text).key_or_group for text in self.overrides}
        for typed in self._product(self.overrides):
            params = self._compose(self.files_in(typed))[0].sweeper.params or {}
            listed = [f"{key}={values}" for key, values in params.items()]
            free = [text for text in listed if parse(text).key_or_group not in given]
            cells += [(*values, *typed) for values in self._product(free)]
            _require_few(len(cells))
        return [self.job(cell, number) for number, cell in enumerate(cells)]

    def job(self, overrides: Sequence[str], number: int = 0) -> Job:
        hydra_keys, from_files = self._compose(self.files_in(overrides))
        typed = [parse(text) for text in overrides if not self._for_hydra(text)]
        values = assign(from_files, {it.key_or_group: it.value() for it in typed})
        return Job(self.schema, tuple(overrides), values, hydra_keys, number)

    def files_in(self, overrides: Sequence[str]) -> tuple[str, ...]:
        """Those that Hydra must compose: its own keys, and choices of files."""
        return tuple(filter(None, map(self._for_hydra, overrides)))

    def _for_hydra(self, text: str) -> str | None:
        """None for a plain value. Hydra wants a + on just the groups that are not in the list."""
        override = parse(text)
        group = override.key_or_group
        if override.is_hydra_override() or override.is_delete() or override.package:
            return text
        if not self._files(group, kind=None):
            return None
        folder, _, name = f"{group}/{override.value()}".rpartition("/")
        if group in Config.model_fields and name not in self._files(folder):
            return None
        return text.lstrip("+") if group in self.schema.groups else f"+{text.lstrip('+')}"

    def _files(self, group: str, kind: ObjectType | None = ObjectType.CONFIG) -> list[str]:
        """A group's YAML files on the whole search path. With no kind, its folders too."""
        if (group, kind) not in self._listed:
            stored = ConfigStore.instance().repo.get(group, {})
            overrides = list(self.hydra_overrides)
            names = self._loader.get_group_options(group, kind, PRIMARY, overrides)
            self._listed[group, kind] = [name for name in names if f"{name}.yaml" not in stored]
        return self._listed[group, kind]

    def _product(self, overrides: Sequence[str]) -> Iterator[tuple[str, ...]]:
        alternatives = [self._alternatives(text) for text in overrides]
        _require_few(math.prod(map(len, alternatives)))
        return itertools.product(*alternatives)

    def _alternatives(self, text: str) -> list[str]:
        override = parse(text)
        if not override.is_sweep_override():
            return [text]
        if override.is_hydra_override():
            raise InputError(f"{text}: Hydra's own keys cannot vary in a sweep.")
        if not override.is_discrete_sweep():
            raise InputError(f"{text} has no end. List the values, or use range(start,stop,step).")
        group, pattern = override.key_or_group, override.value()
        if isinstance(pattern, Glob):
            values = pattern.filter([*self.schema.choices(group), *self._files(group)])
        else:
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_CELLS + 1))
        if not values:
            raise InputError(f"{text} gives no value to sweep over.")
        return [f"{override.get_key_element()}={value}" for value in values]

    def _compose(self, files: tuple[str, ...]) -> tuple[DictConfig, dict[str, Any]]:
        """Hydra's keys, and the settings."""
        if files not in self._composed:
            root = self._load(PRIMARY, list(files))
            values = _settings_in(root)
            search = f"hydra.searchpath={literal(list(root.hydra.searchpath))}"
            for text in files:
                if text.partition("=")[0] in self.schema.groups:
                    # Its place in the defaults list is early, but the command line must win.
                    values = assign(values, _settings_in(self._load(None, [search, f"+{text}"])))
            self._composed[files] = root.hydra, values
        return self._composed[files]

    def _load(self, config_name: str | None, overrides: list[str]) -> DictConfig:
        try:
            return self._loader.load_configuration(config_name, overrides, RunMode.RUN)
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").partition("/")
            if not self.schema.may_choose(group, name):
                raise _refusal(error) from None
            store_choice(group, name)  # only now, so that a user's file of that name comes first
            return self._load(config_name, overrides)
        except Exception as error:  # Hydra, OmegaConf and YAML each have their own kinds
            raise _refusal(error) from None


def store_choice(group: str, name: str) -> None:
    ConfigStore.instance().store(name, {"name": name}, group, replace=True)


def _settings_in(root: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(root)
    del values["hydra"]
    return values


def _require_few(cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"This sweep has more than {MAX_CELLS:,} cells. Split it.")


def _refusal(error: Exception) -> InputError:
    message = " ".join(str(error).split("Config search path")[0].split())
    for words, extra in _EXTRAS.items():
        if f"Could not find 'hydra/{words}" in message:
            message += f" That needs an extra. In the checkout: pip install '.[{extra}]'"
    return InputError(message)


def _checked(folder: Path) -> Path:
    if not folder.is_dir():
        raise InputError(f"--config-dir {folder} is not a folder.")
    for file in CONF.rglob("*.yaml"):
        theirs = folder / file.relative_to(CONF)
        if theirs.exists() and not theirs.samefile(file):
            raise InputError(
                f"{theirs} has the name of a built-in file, so Hydra would ignore it. Rename it."
            )
    return folder
