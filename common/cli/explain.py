"""The flags that explain a command instead of running it: --help, --cfg, --info, completion."""

import argparse
import os
import sys
import textwrap
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.utils import env_override
from omegaconf import OmegaConf
from pydantic.fields import FieldInfo

from common.catalog import Catalog
from common.cli import display
from common.cli.composer import CONF, PRIMARY, Composer, store_choice
from common.cli.job import Job, Schema
from common.compute.process import attribute_set
from common.config import Choice, Config
from common.errors import InputError
from common.files import escaped, plain

# Hydra's own script completes only `python file.py`.
_BASH = {
    "install=bash": """\
_fldl_bench() {
    local words=($COMP_LINE)
    [[ ${words[1]} == -m && ${words[2]} =~ ^(fl\\.main|dl\\.main|study\\.[a-z]+)$ ]] || return
    COMPREPLY=($(COMP_LINE=${COMP_LINE:0:COMP_POINT} "${words[@]:0:3}" -sc query=bash 2>/dev/null))
}
COMP_WORDBREAKS=${COMP_WORDBREAKS//=}
complete -o nospace -o default -F _fldl_bench python python3""",
    "uninstall=bash": "complete -r python python3; unset -f _fldl_bench",
}


def show_config(configs: Sequence[Config], job: Job, flags: argparse.Namespace) -> None:
    """One YAML document a cell. The settings are validated, and so always resolved."""
    documents: list[Any] = [escaped(plain(config.model_dump())) for config in configs]
    if flags.cfg != "job":
        own: Any = OmegaConf.to_container(
            job.config().hydra, resolve=flags.resolve, enum_to_str=True
        )
        del own["help"], own["hydra_help"]
        documents = [{"hydra": own} | it for it in (documents if flags.cfg == "all" else [{}])]
    for key in flags.package.split(".") if flags.package else ():
        if not all(isinstance(it, dict) and key in it for it in documents):
            raise InputError(f"There is no package {flags.package} in --cfg {flags.cfg}.")
        documents = [it[key] for it in documents]
    display.say(yaml.safe_dump_all(documents, allow_unicode=True, sort_keys=False))


def show_info(topic: str, composer: Composer, job: Job) -> None:
    """Hydra's own report, with the plain values and the defaults as one last layer."""
    ConfigStore.instance().store("values", job.settings, PRIMARY, package="_global_", replace=True)
    chosen = job.config().hydra.runtime.choices.items()
    built_in = [f"{group}={name}" for group, name in chosen if name in job.schema.choices(group)]
    files = composer.files_in(job.overrides)
    _ask_hydra(job.schema, PRIMARY, "--info", topic, *built_in, *files, f"+{PRIMARY}=values")


def complete(request: Sequence[str], composer_of: Callable[[list[str]], Composer]) -> None:
    """Hydra completes the last word, from the settings that the words before it give."""
    if (action := " ".join(request)) in _BASH:
        return display.say(_BASH[action])
    if action != "query=bash" or "COMP_LINE" not in os.environ:
        raise InputError(f"--shell-completion takes {' or '.join(_BASH)}.")
    *before, word = os.environ["COMP_LINE"].split(" ")
    composer = composer_of([text for text in before[3:] if text])  # after python -m module
    store = ConfigStore.instance()
    search = {"hydra": store.load(f"{PRIMARY}.yaml").node.hydra}
    store.store("completion", composer.unswept().settings | search, replace=True)
    with env_override({"COMP_LINE": f"fldl-bench {word}"}):
        _ask_hydra(composer.schema, "completion", "--shell-completion", action)


def _ask_hydra(schema: Schema, config_name: str, *arguments: str) -> None:
    for group in schema.catalogs:
        for name in schema.choices(group):
            store_choice(group, name)
    with attribute_set(sys, "argv", [sys.argv[0], *arguments]):
        hydra.main(str(CONF), config_name)(lambda _: None)()


def key_lines(
    fields: Iterable[tuple[str, FieldInfo]], catalogs: Mapping[str, Catalog] | None = None
) -> list[str]:
    lines = ["keys, with their defaults:"]
    for key, field in fields:
        default = field.default.name if isinstance(field.default, Choice) else plain(field.default)
        about = field.description or "Has no effect in this setting."
        words = _literals(field.annotation)
        if catalogs and key in catalogs:
            about = _choices(catalogs[key])
        elif any(word not in about for word in words):
            about += f" Choices: {', '.join(words)}."
        shown = yaml.safe_dump(default, default_flow_style=True).splitlines()[0]
        lines += textwrap.wrap(f"  {f'{key}={shown}':<31} {about}", 100, subsequent_indent=" " * 34)
    return lines


def key_list(schema: Schema) -> str:
    lines = key_lines([*schema.options.keys(), *Config.keys()], schema.catalogs)
    experiments = ", ".join(sorted(file.stem for file in CONF.glob("experiment/*.yaml")))
    closing = f"Options in brackets are set as aggregator.tau=2. +experiment= takes {experiments}."
    return "\n".join([*lines, "", *textwrap.wrap(closing, 100)])


def _choices(catalog: Catalog) -> str:
    options = {name: list(catalog.options_of(target)) for name, target in catalog.builtins.items()}
    filled = [keys for keys in options.values() if keys]
    common = []
    if len(filled) > 2:
        common = [key for key in filled[0] if all(key in keys for keys in filled)]
    names = []
    for name, keys in options.items():
        own = ", ".join(key for key in keys if key not in common)
        names.append(f"{name} [{own}]" if own else name)
    if catalog.takes_plugins:
        names.append("or file.py:name")
    shared = ", ".join([*common, *catalog.shared])
    return ", ".join(names) + (f". Also [{shared}]." if shared else ".")


def _literals(annotation: object) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [word for inner in typing.get_args(annotation) for word in _literals(inner)]
