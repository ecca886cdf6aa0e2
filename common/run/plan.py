"""A run before it starts: the identity of its result, and how its parts are put together."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from common.aggregators.defence import Defence
from common.attacks.adversary import Adversary, build_adversary
from common.catalog import Catalog, Chosen
from common.compute import hardware
from common.config import Config, listed
from common.data import Split
from common.errors import InputError, NotApplicable, listing
from common.files import plain
from common.inputs import Changed, Readings, content_digest, once, pinned
from common.learning.models import loaded_weights_digest
from common.learning.task import OwnData, Task, build_task
from common.network.schedule import Schedule
from common.network.wiring import Links
from common.run.lookahead import Lookahead
from common.run.setup import Setup
from common.run.simulation import Simulation
from common.store import identity


@dataclass(frozen=True, eq=False)
class Plan(Setup, abc.ABC):
    """Making one is cheap, and refuses whatever is misspelt. `simulation` checks the rest."""

    setting: ClassVar[str]
    catalog: ClassVar[Catalog]
    """The choice that only this setting has: a topology, or a strategy."""

    def __post_init__(self) -> None:
        with pinned(self.readings):
            _ = self.folder, self.notes  # which between them resolve everything

    @abc.abstractmethod
    def links(self) -> Links | Callable[[int], Links]:
        """With the Byzantine nodes. A function gives those of a round."""

    @abc.abstractmethod
    def _simulation(self, *parts: Any) -> Simulation: ...

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Only what affects the result, so that runs that are the same are stored once."""
        return plain(self._settings())

    @cached_property
    def folder(self) -> Path:
        # Not from the plain settings, in which inf, nan and null are all alike.
        return Path(self.config.out).expanduser() / identity.folder_name(self._settings())

    @cached_property
    def notes(self) -> list[str]:
        unused = self._unused_keys()
        return self._notes() + ([f"Not used by this run: {listing(unused)}."] if unused else [])

    def portable(self) -> PortablePlan:
        return PortablePlan(type(self), self.config, self.readings, self.folder)

    def on_this_machine(self) -> Plan:
        """On the CPU if its GPU is not here, as on a login node."""
        if hardware.is_here(self.device):
            return self
        return type(self)(self.config.replace({"device": "cpu"}))

    def require_unchanged(self) -> None:
        """Whatever plug-ins read for themselves must still be what was hashed."""
        self.require_same_files()
        if self._weights_digest() != self.settings["model"].get("weights"):
            raise Changed(f"What model={self.model.name} loads")

    def require_same_files(self) -> None:
        """Those named in options. Unlike a model's weights, they may be read in any round."""
        for chosen in (*self._choices(), *self.channel):
            for path, digest in chosen.files.items():
                if content_digest(path) != digest:
                    raise Changed(path)

    @cached_property
    def model_key(self) -> str:
        """All that a model's trial depends on, but for the seed."""
        keys = ("model", "dataset", "objective", "metric", "device", "precision")
        train = self.config.train
        return repr([*map(self.settings.get, keys), train.batch_size, train.class_weights])

    def simulation(self, stand_in: Task | None = None) -> Simulation:
        """Checks everything that can be checked before training.

        With a `stand_in` that has the same `model_key`, that is quicker, and all it is good for.
        """
        with hardware.computing_on(self.device):
            data = self.load_data()
            self._require_held_out(getattr(data, self.config.eval.split))
            task = build_task(self.config, self.model, data, self.shards(), self.device, stand_in)
            schedule = self.schedule(self.links())
            defence = self._new_defence(task, schedule)
            self._require_inputs(defence, schedule)
            adversary = self._new_adversary(task, schedule) if self.attacked else None
            simulation = self._simulation(task, schedule, self._new_channel(), defence, adversary)
            if not (adversary and adversary.attack.repertoire) or self.config.adversary.server:
                return simulation  # a malicious server gets its way in any one round
            copy = self._new_defence(task, schedule, guessed=not adversary.omniscient)
            return dataclasses.replace(simulation, plan_ahead=Lookahead.of(simulation, copy))

    def _require_held_out(self, held_out: Split) -> None:
        metric, labels = self.config.judged_by, held_out.labels.unique()
        if not len(labels):
            raise InputError("eval.split=validation needs examples: set dataset.validation=0.1.")
        if len(labels) == 1 and metric not in ("accuracy", "balanced_accuracy"):
            raise InputError(
                f"metric={metric} needs different labels in the {self.config.eval.split} data, "
                "but all are alike. Hold out more examples."
            )

    def _require_inputs(self, defence: Defence, schedule: Schedule) -> None:
        """So a control runs exactly if its attacked run does."""
        if not schedule.redraws:
            defence.require_inputs(schedule.full.wiring)
        attacked = dataclasses.replace(schedule, adversary_joins=0)
        wirings = (attacked[round].wiring for round in range(min(self.config.rounds, 200)))
        if all(defence.is_short(group) for wiring in wirings for group in wiring.groups):
            raise NotApplicable(
                "Rule not applicable: in no round does a receiver hear enough for "
                f"{defence.rule.name} with f = {defence.f}. Lower aggregator.f or network.loss, "
                "or raise network.participation or the degree."
            )

    def _new_defence(self, task: Task, schedule: Schedule, guessed: bool = False) -> Defence:
        rule, ranks = self.new_rule(), None if schedule.has_server else self.roster.ranks
        data = OwnData(task, ranks, guessed) if rule.reads_data else None
        f = self.f if self.uses_f else 0
        return Defence(rule, self._new_pre(), f, self.config.seed, self.config.rounds, data)

    def _new_adversary(self, task: Task, schedule: Schedule) -> Adversary:
        threat = self.config.adversary
        pretends = threat.consistent and not schedule.has_server
        faced = self.schedule(self.server_links()) if pretends else schedule

        def copy_of_defence(of: Schedule) -> Defence:
            return self._new_defence(task, of, guessed=threat.knowledge == "local")

        attack, name, channel = self._new_attack(), self.attack.name, self._new_channel()
        return build_adversary(attack, name, task, schedule, faced, channel, copy_of_defence)

    def _settings(self) -> dict[str, Any]:
        config, threat, roster = self.config, self.config.adversary, self.roster
        dataset = {key: value for key, value in self.dataset.settings().items() if key != "root"}
        for key in {"path", "test_path"} & dataset.keys():  # the content counts, not the place
            dataset[key] = dataset[key] and listing(Path(it).name for it in listed(dataset[key]))
        weights = once(repr([self.model.settings(), self.data]), self._weights_digest)
        numbered = roster.names == tuple(map(str, range(len(roster.names))))
        every = config.eval.every or max(1, config.rounds // 10)
        settings: dict[str, Any] = {
            "setting": self.setting,
            "seed": config.seed,
            "rounds": config.rounds,
            "nodes": len(roster.names) if numbered else roster.names,
            "dataset": dataset | {"checksum": self.data.checksum},
            "partition": {"name": "sites"} if self.data.sites else self.partition.settings(),
            "model": self.model.settings() | ({"weights": weights} if weights else {}),
            "objective": config.objective,
            "metric": config.judged_by,
            "train": config.train.model_dump(),
            "mixing": self.mixing,
            "network": self.network.model_dump(),
            "channel": [stage.settings() for stage in self.channel],
            "algorithm": config.algorithm,
            "aggregator": self.aggregator.settings() | ({"f": self.f} if self.uses_f else {}),
            "pre": [stage.settings() for stage in self.pre],
            "attack": {"name": "none"},
            "adversary": {"nodes": roster.byzantine_names},
            "eval": config.eval.model_dump() | {"every": every},
            "device": self.device.type,
            "precision": config.precision,
            "source": identity.SOURCE,
        }
        if config.train.local_epochs:
            settings["train"]["local_steps"] = None
        if threat.seats != "last" and threat.nodes is None:  # so that seeds can be averaged
            settings["adversary"] = {"nodes": len(roster.byzantine), "seats": threat.seats}
        if self.network.participation < 1 and roster.byzantine:
            settings["adversary"]["sampled"] = threat.sampled
        if self.attacked and threat.start:
            settings["adversary"]["before"] = threat.before
        if self.attacked:
            settings["attack"] = self.attack.settings()
            settings["adversary"] |= {"knowledge": threat.knowledge, "start": threat.start}
            if self.epsilon is not None:
                settings["epsilon"] = self.epsilon
        return settings

    def _notes(self) -> list[str]:
        notes = [*self.data.notes, *(self.graph_file.notes if self.graph_file else ())]
        buckets = any(stage.name == "bucketing" for stage in self.pre)
        if buckets and self.aggregator.source and self.new_rule().stateful:
            notes.append(
                "Bucketing draws new groups each round, so a rule's state cannot follow a sender."
            )
        attack = self._new_attack()
        return notes + ([attack.note] if self.attacked and attack.note else [])

    def _choices(self) -> list[Chosen]:
        keys = ("dataset", "partition", "model", "aggregator", "attack", self.catalog.key)
        return [getattr(self, key) for key in keys]

    def _unused_keys(self) -> list[str]:
        keys = [key for choice in self._choices() for key in choice.unused]
        for stages in filter(None, (self.pre, self.channel)):
            keys += sorted(set.intersection(*(set(stage.unused) for stage in stages)))
        if self.uses_f and "aggregator.f" in keys:
            keys.remove("aggregator.f")
        if self.attack.name != "none" and not self.attacked:
            keys.append("attack (no node is Byzantine)")
        if self.config.epsilon is not None and "epsilon" not in self.settings:
            keys.append("epsilon")
        return keys

    def _weights_digest(self) -> str | None:
        if not (self.model.source and isinstance(self.config.model.name, str)):
            return None
        try:
            return loaded_weights_digest(self.model, self.data.shape, self.data.outputs)
        except Exception, SystemExit:  # the plug-in's own fault, which its run will record
            return None


@dataclass(frozen=True)
class PortablePlan:
    """A plan on its way to another process, with all that was read to make it."""

    kind: type[Plan]
    config: Config
    readings: Readings
    folder: Path

    def plan(self, changes: Mapping[str, Any] | None = None) -> Plan:
        plan = self.kind(self.config.replace(changes or {}), self.readings)
        if plan.folder != self.folder:
            raise Changed("The benchmark's code, or a module that a plug-in imports,")
        return plan
