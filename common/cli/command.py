"""From a command line to typed settings, through Hydra. Nothing below this knows of Hydra."""

import argparse
import dataclasses
import functools
import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import conf
from common.catalog import Catalog
from common.cli.launchers import Launcher
from common.config import Config, Count, Section, assign, flatten
from common.errors import InputError, listing, unknown
from common.files import plain

MAX_CELLS = 100_000
_BUILT_IN = Path(conf.__file__).parent
_EXTRAS = {"joblib": "joblib", "ray": "ray", "submitit": "submitit", "slurm": "submitit"}


class SweepOptions(Section):
    dry_run: bool = False
    """Count the runs and estimate their time, without running them."""
    workers: Count | None = None
    """Parallel runs under a launcher: one a core, or one a GPU, unless set."""


@dataclass(frozen=True)
class Command:
    cells: list[dict[str, Any]]
    """The keys given for each cell of the sweep; one cell if nothing is swept."""
    configs: list[Config]
    options: Any
    """The entry point's own keys."""
    multirun: bool
    launcher: Launcher | None

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Command":
        """With a study's own defaults, for the keys that the user left alone."""
        configs = [
            config.replace(
                {key: value for key, value in defaults.items() if not _is_given(key, cell)}
            )
            for cell, config in zip(self.cells, self.configs, strict=True)
        ]
        return dataclasses.replace(self, configs=configs)

    @property
    def config(self) -> Config:
        if len(self.configs) > 1:
            raise InputError(
                "This command takes one value for each key, not a sweep. Run it once for each."
            )
        return self.configs[0]


def parse_command(
    flags: argparse.Namespace, options: type[Section], catalogs: Sequence[Catalog]
) -> Command:
    folder = (
        Path(flags.config_dir or ".").absolute() if flags.config_dir or flags.config_name else None
    )
    if folder:
        _refuse_shadowed_files(folder)
    names = {catalog.key: list(catalog.builtins) for catalog in catalogs}
    alternatives = [_alternatives(_parse(text), names) for text in flags.overrides]
    if functools.reduce(lambda total, values: total * len(values), alternatives, 1) > MAX_CELLS:
        raise InputError(f"This sweep has more than {MAX_CELLS:,} cells. Split it.")

    @functools.cache
    def composed(overrides: tuple[str, ...]) -> tuple[DictConfig, Any]:
        return _compose(flags.config_name, folder, overrides)

    cells, own_keys = [], []
    for texts in itertools.product(*alternatives):
        for_hydra = tuple(text for text in texts if _is_for_hydra(_parse(text), folder))
        root, loader = composed(for_hydra)
        from_files: Any = OmegaConf.to_container(
            OmegaConf.masked_copy(root, [k for k in map(str, root) if k != "hydra"])
        )
        given = {
            _parse(text).key_or_group: _parse(text).value()
            for text in texts
            if text not in for_hydra
        }
        values = _resolved(assign(from_files, given))
        own_keys.append({key: values.pop(key) for key in options.model_fields if key in values})
        if strays := [key for key in values if key not in Config.model_fields]:
            raise unknown("key", strays[0], [*Config.model_fields, *options.model_fields])
        cells.append(values)
    if not cells or any(keys != own_keys[0] for keys in own_keys):
        raise InputError(
            f"A sweep needs a value for each key, and cannot vary {listing(options.model_fields)}."
        )

    own = options.parse(own_keys[0])
    basic = root.hydra.launcher._target_.endswith("BasicLauncher")
    launcher = None if basic else Launcher(root, loader, getattr(own, "workers", None))
    configs = [Config.parse(values) for values in cells]
    for catalog in catalogs:
        if catalog.takes_plugins:
            configs = catalog.share_out_options(configs)
    if launcher and launcher.is_remote:  # what counts is the jobs' hardware, not this machine's
        device = {"device": "cuda" if launcher.has_gpus() else "cpu"}
        configs = [it.replace(device) if it.device == "auto" else it for it in configs]
    return Command(cells, configs, own, flags.multirun, launcher)


def _is_given(key: str, cell: Mapping[str, Any]) -> bool:
    given = flatten(cell)
    return key in given or key.removesuffix(".name") in given


def as_overrides(values: Mapping[str, Any]) -> str:
    """Dotted keys and their values, as a shell would need them typed."""
    return shlex.join(
        f"{key.removesuffix('.name')}={_literal(value)}" for key, value in plain(values).items()
    )


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if re.fullmatch(
        r"0|[1-9]\d*|(?!(true|false|null|nan|inf)$)[a-z_/.][\w/.:-]*",
        value,
        re.ASCII | re.IGNORECASE,
    ):
        return value
    return '"' + re.sub(r'(\\*)("|$)', lambda m: m[1] * 2 + (m[2] and '\\"'), value) + '"'


@functools.cache
def _parse(text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(
                f"'{text}' is not a setting. Write key=value, with no spaces around =."
            ) from None
        items = (
            [item.strip() for item in value[1:-1].split(",")]
            if re.fullmatch(r"\[.*\]", value)
            else value
        )
        raise InputError(
            f"Hydra cannot read {text} as it is. Quote it: {as_overrides({key: items})}"
        ) from None


def _alternatives(override: Override, names: Mapping[str, list[str]]) -> list[str]:
    if not override.is_sweep_override():
        return [override.input_line or ""]
    key, pattern = override.get_key_element(), override._value
    if isinstance(pattern, Glob):
        return [f"{key}={name}" for name in pattern.filter(names.get(override.key_or_group, []))]
    if not override.is_discrete_sweep():
        raise InputError(
            f"{override.input_line} has no end. List the values, or use range(start,stop,step)."
        )
    return [
        f"{key}={value}"
        for value in itertools.islice(override.sweep_string_iterator(), MAX_CELLS + 1)
    ]


def _is_for_hydra(override: Override, folder: Path | None) -> bool:
    """Hydra composes files and its own keys. The typed schema takes plain values."""
    group = override.key_or_group
    if override.is_hydra_override() or override.is_delete():
        return True
    places = [place / group for place in (_BUILT_IN, folder) if place]
    if group in Config.model_fields:
        return any(
            (place / f"{override.value()}.yaml").is_file()
            for place in places
            if len(str(override.value())) < 200
        )
    return any(place.is_dir() for place in places)


def _compose(
    name: str | None, folder: Path | None, overrides: Sequence[str]
) -> tuple[DictConfig, Any]:
    defaults = ["benchmark", *([name.removesuffix(".yaml")] if name else []), "_self_"]
    search = {"searchpath": [f"file://{folder}"] if folder else []}
    ConfigStore.instance().store("command_line", {"defaults": defaults, "hydra": search})
    added = [text if text.startswith(("+", "~", "hydra")) else f"+{text}" for text in overrides]
    try:
        with hydra.initialize_config_module("conf", version_base="1.3"):
            return hydra.compose(
                "command_line", added, return_hydra_config=True
            ), GlobalHydra.instance().config_loader()
    except Exception as error:  # Hydra, OmegaConf and YAML each have their own kinds
        message = " ".join(str(error).split("Config search path")[0].split())
        extra = next(
            (extra for word, extra in _EXTRAS.items() if f"launcher/{word}" in message), None
        )
        hint = (
            f" That launcher needs an extra. In the checkout: pip install '.[{extra}]'"
            if extra
            else ""
        )
        raise InputError(f"{message}{hint}") from None


def _resolved(values: dict[str, Any]) -> dict[str, Any]:
    """With each ${key} filled in, from the defaults too."""
    if "${" not in repr(values):
        return values
    try:
        root = OmegaConf.create(assign(plain(Config().model_dump()), {"given": values}))
        root.merge_with(
            {
                k: v
                for k, v in values.items()
                if isinstance(v, dict) == OmegaConf.is_dict(root.get(k))
            }
        )
        resolved: Any = OmegaConf.to_container(root.given, resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(str(error).splitlines()[0]) from None
    return resolved


def _refuse_shadowed_files(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"--config-dir {folder} is not a folder.")
    for file in _BUILT_IN.rglob("*.yaml"):
        if (theirs := folder / file.relative_to(_BUILT_IN)).exists() and not theirs.samefile(file):
            raise InputError(
                f"{theirs} has the name of a built-in file, so Hydra would ignore it. Rename it."
            )
