"""What Hydra does around the work: callbacks, logging, environment, and sweeper plug-ins."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log, env_override
from hydra.types import HydraContext
from hydra.utils import instantiate
from omegaconf import MISSING, DictConfig, OmegaConf

from common.cli.command import Command, SweepOptions
from common.cli.composer import PRIMARY, Composer
from common.cli.job import Job, is_plugin
from common.cli.launchers import ANY_TARGET, same_imports
from common.compute.process import quiet_ray
from common.config import flatten
from common.errors import InputError, WorkFailed
from common.store.results import Result

log = logging.getLogger("fldl")

Work = Callable[[Command], Sequence[Result] | None]
"""A run or sweep gives one result a cell. A study gives none."""
Score = Callable[[Command], float]

_REFUSED = {
    "job.chdir": "files named in the settings are read from the working folder",
    "job.id": "jobs are numbered as they are made",
    "job.num": "jobs are numbered as they are made",
    "output_subdir": "each run stores its own config.yaml",
    "runtime.output_dir": "it follows out",
    "sweep.subdir": "a run's folder is named after its settings, so that it is found again",
    "help": "--help is made from the settings",
}
_ONE_FOR_ALL_JOBS = ("launcher", "callbacks", "job.env_set", "job_logging", "sweeper._target_")


def refuse_unusable_keys(jobs: Sequence[Job]) -> None:
    distinct = list({id(job.hydra): job.hydra for job in jobs}.values())
    all_keys = [_keys_set_in(hydra) for hydra in distinct]
    for hydra, keys in zip(distinct, all_keys, strict=True):
        for key, value in keys.items():
            if reason := _why_refused(key, hydra):
                raise InputError(f"hydra.{key} cannot be set here: {reason}.")
            if key.startswith(_ONE_FOR_ALL_JOBS) and any(it.get(key) != value for it in all_keys):
                raise InputError(f"hydra.{key} differs between this sweep's files. Run them apart.")


def _keys_set_in(hydra: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(hydra)
    return {key: it for key, it in flatten(values).items() if it not in (None, False, MISSING)}


def _why_refused(key: str, hydra: DictConfig) -> str | None:
    section, _, rest = key.partition(".")
    if section not in HydraConf.__annotations__ and section != "env":
        return "Hydra has no such key"
    is_basic = section in ("launcher", "sweeper") and not is_plugin(hydra[section])
    if is_basic and not rest.startswith(("_target_", "params.")):
        return (
            f"the basic {section} makes no use of it, so choose a plug-in with hydra/{section}=NAME"
        )
    return _REFUSED.get(key) or _REFUSED.get(section)


def run_jobs(work: Work, command: Command, jobs: Sequence[Job]) -> Sequence[Result] | None:
    """A sweep's cells are checked and scheduled together, so its jobs start and end together."""
    first = jobs[0].config()
    callbacks = _set_up(first)
    configs = [job.config() for job in jobs] if first.hydra.callbacks else [first]
    event = "on_multirun" if command.multirun else "on_run"
    outcomes: Sequence[Any] = [None] * len(configs)
    with env_override(first.hydra.job.env_set):
        callbacks.notify(f"{event}_start", config=first, config_name=PRIMARY)
        for config in configs:
            callbacks.on_job_start(config=config, task_function=work)
        try:
            results = work(command)
            outcomes = results or outcomes
        except BaseException as error:
            outcomes = [error] * len(configs)
            raise
        finally:
            for config, outcome in zip(configs, outcomes, strict=False):
                returned = _job_return(config, outcome)
                callbacks.on_job_end(config=config, job_return=returned)
            last = {} if command.multirun else {"job_return": returned}
            callbacks.notify(f"{event}_end", config=first, config_name=PRIMARY, **last)
    return results


def run_sweeper(score: Score | None, composer: Composer) -> None:
    """A plug-in chooses the trials, and Hydra's launcher runs them."""
    job = composer.unswept()
    if score is None:
        raise InputError("A study has no one score for a sweeper plug-in. Use fl.main or dl.main.")
    if not job.is_multirun:
        raise InputError("A sweeper plug-in makes a sweep: add -m.")
    if _on_validation(job).options != SweepOptions():
        raise InputError("A sweeper plug-in schedules its own trials: drop dry_run and workers.")
    config = job.config()
    minimises = "minimize" in str(config.hydra.sweeper.get("direction"))
    if minimises and not any("sweeper.direction" in text for text in composer.overrides):
        raise InputError(  # it may be only the plug-in's default
            "The sweeper would seek the lowest score. Set hydra.sweeper.direction=maximize, "
            "or confirm minimize on the command line."
        )
    config.hydra.sweep.dir = config.hydra.runtime.output_dir
    callbacks, trials = _set_up(config), _Trials(composer, score, config.hydra.sweep.dir)
    plugins_log = logging.getLogger("hydra_plugins")  # where it names the best trial
    plugins_log.handlers, plugins_log.propagate = log.handlers, False
    plugins_log.setLevel(logging.INFO)

    callbacks.notify("on_multirun_start", config=config, config_name=PRIMARY)
    context = HydraContext(trials, callbacks, ANY_TARGET)  # type: ignore[arg-type]
    with same_imports(), quiet_ray():
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=trials.run, config=config
        )
        sweeper.sweep([text for text in composer.overrides if text not in composer.hydra_overrides])
    callbacks.notify("on_multirun_end", config=config, config_name=PRIMARY)


@dataclass(frozen=True)
class _Trials:
    """The config loader and the task of a sweeper plug-in's launcher."""

    composer: Composer
    score: Score
    folder: str

    def load_sweep_config(self, master_config: Any, sweep_overrides: Sequence[str]) -> DictConfig:
        job = self.composer.job([*self.composer.hydra_overrides, *sweep_overrides])
        _on_validation(job)  # bad input stops the search, rather than failing one trial
        config = job.config()
        config.hydra.sweep.dir = self.folder
        return config

    def run(self, _: DictConfig) -> float:
        hydra = HydraConfig.get()
        overrides: Any = OmegaConf.to_container(hydra.overrides.task)
        log.info("Trial %d: %s", hydra.job.num, " ".join(overrides))
        job = self.composer.job([*self.composer.hydra_overrides, *overrides], hydra.job.num)
        return self.score(_on_validation(job))


def _on_validation(job: Job) -> Command:
    defaults = {"eval.split": "validation", "dataset.validation": 0.1}
    command = Command.of([job]).with_defaults(defaults)
    if command.config.eval.split != "validation":
        raise InputError("A sweeper must not tune on the test data. Set eval.split=validation.")
    return command


class _Callbacks:
    """Those in hydra.callbacks. As in Hydra, a failing one is only a warning."""

    def __init__(self, config: DictConfig) -> None:
        listed = config.hydra.callbacks.values()
        self._callbacks = [instantiate(it, _execution_whitelist_=ANY_TARGET) for it in listed]

    def notify(self, event: str, **arguments: Any) -> None:
        for callback in self._callbacks[::-1] if event.endswith("_end") else self._callbacks:
            try:
                getattr(callback, event)(**arguments)
            except Exception as error:
                log.warning("Callback %s.%s raised %r", type(callback).__name__, event, error)

    on_job_start = functools.partialmethod(notify, "on_job_start")
    on_job_end = functools.partialmethod(notify, "on_job_end")


def _set_up(config: DictConfig) -> _Callbacks:
    hydra = config.hydra
    if hydra.callbacks or hydra.job_logging.root:  # they may write there
        with contextlib.suppress(OSError):
            Path(hydra.runtime.output_dir).mkdir(parents=True, exist_ok=True)
    if hydra.callbacks or hydra.verbose:  # their messages need somewhere to go
        logging.basicConfig(level=logging.INFO, format="%(message)s")
    configure_log(hydra.hydra_logging, hydra.verbose, ANY_TARGET)
    configure_log(hydra.job_logging, hydra.verbose, ANY_TARGET)
    return _Callbacks(config)


def _job_return(config: DictConfig, outcome: Any) -> JobReturn:
    if isinstance(outcome, Result) and outcome.status == "failed":
        outcome = WorkFailed(outcome.summary["reason"])
    returned = JobReturn(
        overrides=config.hydra.overrides.task,
        cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
        hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
        working_dir=str(Path.cwd()),
        task_name=config.hydra.job.name,
        status=JobStatus.FAILED if isinstance(outcome, BaseException) else JobStatus.COMPLETED,
    )
    returned.return_value = outcome
    return returned
