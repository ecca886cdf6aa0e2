"""What every entry point does around its work: flags, and errors without tracebacks."""

import argparse
import contextlib
import functools
import gc
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from common.aggregators import AGGREGATORS, PRE_AGGREGATORS
from common.attacks import ATTACKS
from common.catalog import Catalog
from common.cli import display, explain, hooks, overview
from common.cli.command import Command, SweepOptions
from common.cli.composer import Composer
from common.cli.job import Schema, is_plugin
from common.cli.progress import RunProgress
from common.compute import hardware
from common.config import Section
from common.data import DATASETS
from common.data.partition import PARTITIONS
from common.errors import InputError, WorkFailed, exit_as_failure
from common.inputs import pinned
from common.learning.models import MODELS
from common.network.channels import CHANNELS
from common.run import loop
from common.run.plan import Plan
from common.run.sweep import DryRun, raise_on_failures
from common.store.results import Result

_SHARED_CATALOGS = (DATASETS, PARTITIONS, MODELS, AGGREGATORS, PRE_AGGREGATORS, ATTACKS, CHANNELS)
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def entry_point(
    work: hooks.Work,
    about: str | None,
    options: type[Section] = SweepOptions,
    catalogs: Sequence[Catalog] = (),
    score: hooks.Score | None = None,
) -> None:
    schema = Schema(options, {it.key: it for it in (*_SHARED_CATALOGS, *catalogs)})
    parser = _parser(about, schema)
    flags = parser.parse_intermixed_args()

    display.show_logs()
    hardware.recycle_large_blocks()
    gc.freeze()  # or every collection, and the exit, would go through all that was imported
    signal.signal(signal.SIGTERM, _interrupt)
    with errors_as_messages(), pinned(), exit_as_failure():
        if flags.shell_completion:
            explain.complete(
                flags.overrides,
                lambda words: _composer(schema, parser.parse_intermixed_args(words)),
            )
        else:
            _obey(flags, _composer(schema, flags), work, score)


@contextlib.contextmanager
def errors_as_messages() -> Iterator[None]:
    """Exits with 2 for bad input, 1 for failed runs, and 128 plus the signal when interrupted."""
    try:
        yield
    except DryRun as plan:
        display.say(str(plan))
    except (InputError, WorkFailed) as error:
        display.say(f"Error: {error}", display.errors)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except (HydraException, OmegaConfBaseException) as error:
        display.say(f"Error: {' '.join(str(error).split('full_key')[0].split())}", display.errors)
        sys.exit(2)
    except KeyboardInterrupt as stop:
        display.say("Stopped. The same command resumes from here.", display.errors)
        sys.exit(128 + getattr(stop, "signal_number", signal.SIGINT))


def run_main(kind: type[Plan], about: str | None) -> None:
    work, score = functools.partial(_run, kind), functools.partial(_score, kind)
    entry_point(work, about, catalogs=[kind.catalog], score=score)


def argument_parser(about: str | None, keys: str) -> argparse.ArgumentParser:
    """For words of the form key=value."""
    module = getattr(sys.modules["__main__"].__spec__, "name", "dl.main")
    parser = argparse.ArgumentParser(
        f"python -m {module}",
        description=about,
        epilog=keys.replace("%", "%%"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    return parser


def _parser(about: str | None, schema: Schema) -> argparse.ArgumentParser:
    """With Hydra's flags."""
    parser = argument_parser(about, explain.key_list(schema))
    add = parser.add_argument
    add("-m", "--multirun", action="store_true", help="sweep over key=a,b,c")
    add("-cd", "--config-dir", "-cp", "--config-path", metavar="DIR", help="your own YAML files")
    add("-cn", "--config-name", metavar="NAME", help="start from NAME.yaml, such as a result's")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the settings and stop")
    add("-p", "--package", metavar="KEY", help="with --cfg, print only this part")
    add("--resolve", action="store_true", help="with --cfg, fill in Hydra's own ${...} too")
    add("-i", "--info", nargs="?", const="all", choices=_INFO_TOPICS, help="how Hydra composes")
    add("-sc", "--shell-completion", action="store_true", help="install=bash or uninstall=bash")
    return parser


def _composer(schema: Schema, flags: argparse.Namespace) -> Composer:
    mode = ["hydra.mode=MULTIRUN"] if flags.multirun else []
    return Composer(schema, [*flags.overrides, *mode], flags.config_dir, flags.config_name)


def _obey(
    flags: argparse.Namespace, composer: Composer, work: hooks.Work, score: hooks.Score | None
) -> None:
    if (flags.resolve or flags.package) and not flags.cfg:
        raise InputError("--resolve and --package go with --cfg.")
    unswept = composer.unswept()
    has_plugin = is_plugin(unswept.hydra.sweeper)
    jobs = [unswept] if has_plugin else composer.sweep()
    hooks.refuse_unusable_keys(jobs)
    if flags.info:
        return explain.show_info(flags.info, composer, jobs[0])
    if has_plugin and not flags.cfg:
        return hooks.run_sweeper(score, composer)
    command = Command.of(jobs).with_launcher_of(jobs[0])
    if flags.cfg:
        return explain.show_config(command.configs, jobs[0], flags)
    if results := hooks.run_jobs(work, command, jobs):
        _require_success(results)


def _run(kind: type[Plan], command: Command) -> list[Result]:
    if len(command.configs) > 1 and not command.multirun:
        raise InputError("Values with commas make a sweep: add -m. For a list, write key=[a,b].")
    plans = [kind(config) for config in command.configs]
    if not (command.multirun or command.options.dry_run or command.launcher):
        return [_run_one(plans[0])]
    display.notes(plans)
    results = command.sweep.run(plans)
    overview.show(results, command.cells)
    display.say(f"Results: {Path(plans[0].config.out)}")
    return results


def _run_one(plan: Plan) -> Result:
    simulation = plan.simulation()
    display.header(plan, simulation)
    with RunProgress(plan) as progress:
        result = loop.run(plan, progress.advance, simulation)
    display.ensure_picture(result)
    display.closing(result)
    return result


def _require_success(results: Sequence[Result]) -> None:
    raise_on_failures(results)
    if all(result.status == "not_applicable" for result in results):
        raise InputError("No cell of this sweep is applicable, for the reasons above.")


def _score(kind: type[Plan], command: Command) -> float:
    """What a sweeper plug-in optimises."""
    results = _run(kind, command)
    _require_success(results)
    return results[0].summary["score_mean"]


def _interrupt(number: int, _: object) -> None:
    raise loop.Interrupted(number)
