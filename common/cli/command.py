"""From Hydra's jobs to typed settings. Nothing below this knows of Hydra."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from common.cli.job import Job, is_plugin
from common.cli.launchers import Launcher, launcher_of
from common.cli.progress import shown_sweep
from common.config import Config, Count, Section, flatten
from common.errors import InputError, listing, unknown
from common.run.sweep import Sweep


class SweepOptions(Section):
    dry_run: bool = False
    """Count the runs and estimate their time, without running them."""
    workers: Count | None = None
    """Runs at once. Unless set, as many as make the sweep faster."""


@dataclass(frozen=True)
class Command:
    cells: list[dict[str, Any]]
    """The keys given for each cell of the sweep; one cell if nothing is swept."""
    configs: list[Config]
    options: Any
    """The entry point's own keys."""
    multirun: bool
    launcher: Launcher | None = None

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> Command:
        schema, given = jobs[0].schema, [job.resolved() for job in jobs]
        own = schema.options.model_fields
        known = [*Config.model_fields, *own]
        if strays := [key for values in given for key in values if key not in known]:
            raise unknown("key", strays[0], known)
        options = [{key: values[key] for key in own if key in values} for values in given]
        if any(values != options[0] for values in options):
            raise InputError(f"A sweep cannot vary {listing(own)}.")

        cells = [{key: values[key] for key in values if key not in own} for values in given]
        configs = [Config.parse(cell) for cell in cells]
        for catalog in schema.catalogs.values():
            if catalog.takes_plugins:
                configs = catalog.share_out_options(configs)
        multirun = any(job.is_multirun for job in jobs)
        return cls(cells, configs, schema.options.parse(options[0]), multirun)

    def with_launcher_of(self, job: Job) -> Command:
        if not is_plugin(job.hydra.launcher):
            return self
        launcher = launcher_of(job.config(), getattr(self.options, "workers", None))
        configs = self.configs
        if launcher.is_remote:  # what counts is the jobs' hardware, not this machine's
            device = {"device": "cuda" if launcher.has_gpus() else "cpu"}
            configs = [it.replace(device) if it.device == "auto" else it for it in configs]
        return dataclasses.replace(self, configs=configs, launcher=launcher)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Command:
        """With a study's own defaults, for the keys that the user left alone."""
        configs = [
            config.replace(
                {key: value for key, value in defaults.items() if not _is_given(key, cell)}
            )
            for cell, config in zip(self.cells, self.configs, strict=True)
        ]
        return dataclasses.replace(self, configs=configs)

    @property
    def sweep(self) -> Sweep:
        return shown_sweep(self.launcher, self.options.dry_run, self.options.workers)

    @property
    def config(self) -> Config:
        if len(self.configs) > 1:
            raise InputError(
                "This command takes one value for each key, not a sweep. Run it once for each."
            )
        return self.configs[0]


def _is_given(key: str, cell: Mapping[str, Any]) -> bool:
    given = flatten(cell)
    return key in given or key.removesuffix(".name") in given
