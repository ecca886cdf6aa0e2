"""What every entry point does around its work: flags, --help, and errors without tracebacks."""

import argparse
import functools
import signal
import sys
import textwrap
import typing
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml

from common.aggregators import AGGREGATORS, PRE_AGGREGATORS
from common.attacks import ATTACKS
from common.catalog import Catalog
from common.cli import display
from common.cli.command import Command, SweepOptions, parse_command
from common.cli.progress import RunProgress, shown_sweep
from common.compute import hardware
from common.config import Choice, Config, Section
from common.data import DATASETS
from common.data.partition import PARTITIONS
from common.errors import InputError, WorkFailed, exit_as_failure
from common.files import plain
from common.inputs import pinned
from common.learning.models import MODELS
from common.run import loop
from common.run.plan import Plan
from common.run.sweep import DryRun, raise_on_failures

_SHARED_CATALOGS = (DATASETS, PARTITIONS, MODELS, AGGREGATORS, PRE_AGGREGATORS, ATTACKS)


def entry_point(
    work: Callable[[Command], None],
    about: str | None,
    options: type[Section] = SweepOptions,
    catalogs: Sequence[Catalog] = (),
) -> None:
    """Exits with 2 for bad input, 1 for failed runs, and 128 plus the signal when interrupted."""
    catalogs = [*_SHARED_CATALOGS, *catalogs]
    module = getattr(sys.modules["__main__"].__spec__, "name", "dl.main")
    parser = argparse.ArgumentParser(
        f"python -m {module}",
        description=about,
        epilog=_key_list(options, catalogs).replace("%", "%%"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over key=a,b,c")
    parser.add_argument(
        "-cd",
        "--config-dir",
        "-cp",
        "--config-path",
        metavar="DIR",
        help="a folder of your own YAML files",
    )
    parser.add_argument(
        "-cn",
        "--config-name",
        metavar="NAME",
        help="start from NAME.yaml, such as a result's config",
    )
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the settings and stop")
    flags = parser.parse_intermixed_args()

    display.show_logs()
    hardware.recycle_large_blocks()
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        with pinned(), exit_as_failure():
            command = parse_command(flags, options, catalogs)
            if flags.cfg:
                dumps = (plain(config.model_dump()) for config in command.configs)
                display.say(yaml.safe_dump_all(dumps, allow_unicode=True, sort_keys=False))
            else:
                work(command)
    except DryRun as plan:
        display.say(str(plan))
    except (InputError, WorkFailed) as error:
        display.say(f"Error: {error}", display.errors)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt as stop:
        display.say("Stopped. The same command resumes from here.", display.errors)
        sys.exit(128 + getattr(stop, "signal_number", signal.SIGINT))


def run_main(kind: type[Plan], about: str | None) -> None:
    entry_point(functools.partial(_run, kind), about, catalogs=[kind.catalog])


def _run(kind: type[Plan], command: Command) -> None:
    if len(command.configs) > 1 and not command.multirun:
        raise InputError("Values with commas make a sweep: add -m. For a list, write key=[a,b].")
    plans = [kind(config) for config in command.configs]
    if not (command.multirun or command.options.dry_run or command.launcher):
        return _run_one(plans[0])
    display.notes(plans)
    results = shown_sweep(command.launcher, command.options.dry_run, display.ensure_picture).run(
        plans
    )
    display.overview(results, command.cells)
    display.say(f"Results: {Path(plans[0].config.out)}")
    raise_on_failures(results)
    if all(result.status == "not_applicable" for result in results):
        raise InputError("No cell of this sweep is applicable, for the reasons above.")


def _run_one(plan: Plan) -> None:
    simulation = plan.simulation()
    display.header(plan, simulation)
    with RunProgress(plan.config.rounds) as progress:
        result = loop.run(plan, progress.advance, simulation)
    display.ensure_picture(result)
    display.closing(result)


def _interrupt(number: int, _: object) -> None:
    raise loop.Interrupted(number)


def _key_list(options: type[Section], catalogs: Sequence[Catalog]) -> str:
    by_key = {catalog.key: catalog for catalog in catalogs}
    lines = ["keys, with their defaults:"]
    for key, field in (*options.keys(), *Config.keys()):
        default = field.default.name if isinstance(field.default, Choice) else plain(field.default)
        about = field.description or "Has no effect in this setting."
        if key in by_key:
            about = _choices(by_key[key])
        elif words := _literals(field.annotation):
            about += f" Choices: {', '.join(words)}." * any(word not in about for word in words)
        shown = yaml.safe_dump(default, default_flow_style=True).splitlines()[0]
        lines += textwrap.wrap(f"  {f'{key}={shown}':<31} {about}", 100, subsequent_indent=" " * 34)
    return "\n".join(
        [
            *lines,
            "",
            "Options in brackets are set as aggregator.tau=2. hydra/launcher=joblib "
            "runs a sweep in parallel.",
        ]
    )


def _choices(catalog: Catalog) -> str:
    options = {name: list(catalog.options_of(target)) for name, target in catalog.builtins.items()}
    filled = [keys for keys in options.values() if keys]
    common = (
        [key for key in filled[0] if all(key in keys for keys in filled)] if len(filled) > 2 else []
    )
    own = {
        name: ", ".join(key for key in keys if key not in common) for name, keys in options.items()
    }
    text = ", ".join(f"{name} [{keys}]" if keys else name for name, keys in own.items())
    shared = [*common, *catalog.shared]
    return (
        text
        + ", or file.py:name" * catalog.takes_plugins
        + f". Also [{', '.join(shared)}]" * bool(shared)
        + "."
    )


def _literals(annotation: object) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [word for inner in typing.get_args(annotation) for word in _literals(inner)]
