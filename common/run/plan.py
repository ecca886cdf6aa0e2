"""A run before it starts: its settings resolved, and the identity of its result."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import networkx as nx
import numpy as np
import torch

from common.aggregators import AGGREGATORS, PRE_AGGREGATORS, Aggregator, build_aggregator
from common.aggregators.defence import Defence
from common.attacks import ATTACKS, Attack, build_attack
from common.attacks.adversary import Adversary, build_adversary
from common.catalog import Catalog, Chosen
from common.compute import hardware
from common.config import Config, Network
from common.data import DATASETS, Dataset, Outline, load_dataset, outline_of
from common.data.delimited import folded
from common.data.partition import PARTITIONS
from common.errors import InputError, NotApplicable, listing
from common.files import plain
from common.inputs import Changed, Readings, content_digest, current_readings, once, pinned
from common.learning.models import MODELS, loaded_weights_digest
from common.learning.task import OwnData, Task, build_task
from common.network.channels import CHANNELS, Channel
from common.network.graph_file import GraphFile, read_graph
from common.network.roster import Roster
from common.network.schedule import Schedule
from common.network.seats import by_exposure
from common.network.wiring import Links
from common.run.simulation import Simulation
from common.store import identity
from common.streams import stream


def chosen_from(catalog: Catalog) -> "cached_property[Chosen]":
    return cached_property(lambda plan: catalog.choose(getattr(plan.config, catalog.key)))


@dataclass(frozen=True, eq=False)
class Plan(abc.ABC):
    """Making one is cheap, and refuses whatever is misspelt. `simulation` checks the rest."""

    config: Config
    readings: Readings = field(default_factory=current_readings, repr=False)
    """The files and code as they were read for the identity."""

    setting: ClassVar[str]
    catalog: ClassVar[Catalog]
    """The choice that only this setting has: a topology, or a strategy."""

    dataset = chosen_from(DATASETS)
    partition = chosen_from(PARTITIONS)
    model = chosen_from(MODELS)
    aggregator = chosen_from(AGGREGATORS)
    attack = chosen_from(ATTACKS)

    def __post_init__(self) -> None:
        with pinned(self.readings):
            _ = self.folder, self.notes  # which between them resolve everything

    @abc.abstractmethod
    def links(self) -> Links | Callable[[int], Links]:
        """With the Byzantine nodes. A function gives those of a round."""

    @abc.abstractmethod
    def _simulation(self, *parts: Any) -> Simulation: ...

    # What the settings mean

    @cached_property
    def pre(self) -> list[Chosen]:
        return [PRE_AGGREGATORS.choose(choice) for choice in self.config.pre]

    @cached_property
    def channel(self) -> list[Chosen]:
        return [CHANNELS.choose(choice) for choice in self.config.channel]

    @cached_property
    def network(self) -> Network:
        network = self.config.network
        return network if network.participation < 1 else network.replace({"spell": 1})

    @cached_property
    def data(self) -> Outline:
        return once(self.dataset(), lambda: outline_of(self.dataset()))

    @cached_property
    def device(self) -> torch.device:
        return hardware.device_named(self.config.device)

    @cached_property
    def graph_file(self) -> GraphFile | None:
        """It also names the nodes of an FL run."""
        topology = self.config.topology
        if topology.name != "file":
            return None
        if "path" not in topology.options:
            raise InputError("topology=file needs topology.path=...")
        path, directed = str(topology.options["path"]), topology.options.get("directed", False)
        if not isinstance(directed, bool):
            raise InputError(f"topology.directed={directed} is not valid. Expected: true or false.")
        return once(("graph", path, directed), lambda: read_graph(path, directed))

    @cached_property
    def roster(self) -> Roster:
        """The nodes of the graph file, else those named, else the sites, else numbered ones."""
        names = self.graph_file.names if self.graph_file else self.config.nodes
        if isinstance(names, int):
            names = self.data.sites or tuple(map(str, range(names)))
        roster = Roster.of(names, self.config.adversary, lambda: self._seats(names))
        roster.require_sites(self.data.sites, self.data.training_sites)
        return roster

    @property
    def attacked(self) -> bool:
        return self.attack.name != "none" and bool(self.roster.byzantine)

    @property
    def mixing(self) -> str:
        weighted = self.graph_file and self.graph_file.weighted
        return self.config.mixing or ("file" if weighted else "uniform")

    @cached_property
    def f(self) -> Any:
        """As given, else as the rule was built, else the number of Byzantine nodes."""
        f, rule = self.config.aggregator.options.get("f"), self.aggregator.target
        if f not in (None, "oracle") and not (type(f) is int and f >= 0):
            raise InputError(
                f"aggregator.f={f} is not valid. Expected: a whole number from 0, or oracle."
            )
        if f is None and isinstance(rule, Aggregator):
            f = rule.f
        return len(self.roster.byzantine) if f is None else f

    @cached_property
    def uses_f(self) -> bool:
        return any(stage.uses_f for stage in [self.new_rule(), *self._new_pre()])

    @cached_property
    def oracle(self) -> bool:
        return self.new_rule().oracle or (self.uses_f and self.f == "oracle")

    @cached_property
    def epsilon(self) -> float | str | None:
        return getattr(self._new_attack(), "epsilon", None)

    # The identity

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

    def portable(self) -> "PortablePlan":
        return PortablePlan(type(self), self.config, self.readings, self.folder)

    def require_unchanged(self) -> None:
        """Whatever plug-ins read for themselves must still be what was hashed."""
        for chosen in (*self._choices(), *self.channel):
            for path, digest in chosen.files.items():
                if content_digest(path) != digest:
                    raise Changed(path)
        if self._weights_digest() != self.settings["model"].get("weights"):
            raise Changed(f"What model={self.model.name} loads")

    # The run's parts

    def simulation(self) -> Simulation:
        """Checks everything that can be checked before training."""
        with hardware.computing_on(self.device):
            data = self.load_data()
            if not len(getattr(data, self.config.eval.split)):
                raise InputError(
                    "eval.split=validation needs examples: set dataset.validation=0.1."
                )
            task = build_task(self.config, self.model, data, self.shards(), self.device)
            schedule = self.schedule(self.links())
            defence = self._new_defence(task, schedule)
            self._require_inputs(defence, schedule)
            adversary = self._new_adversary(task, schedule) if self.attacked else None
            return self._simulation(task, schedule, self._new_channel(), defence, adversary)

    def load_data(self) -> Dataset:
        data = load_dataset(self.dataset())
        if outline_of(self.dataset()).checksum != self.data.checksum:
            raise Changed("The data")
        return data

    def shards(self) -> list[np.ndarray]:
        """Each honest node's training examples."""
        train, honest = self.load_data().train, self.roster.honest
        if self.data.sites:
            return [np.flatnonzero(train.sites == self.site_of(node)) for node in honest]
        if len(train) < len(honest):
            raise InputError(
                f"{len(train):,} training examples cannot fill {len(honest):,} honest nodes. "
                "Use fewer."
            )
        rng = stream(self.config.seed, "partition")
        return self.partition.call_with(labels=train.labels.numpy(), nodes=len(honest), rng=rng)

    def site_of(self, node: int) -> int:
        """Its position among the sites, or -1."""
        return self._site_positions.get(folded(self.roster.names[node]), -1)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each node's training examples. A Byzantine node without a site counts as average."""
        honest, sites = [len(shard) for shard in self.shards()], self.load_data().train.sites
        sizes = np.empty(len(self.roster.names))
        sizes[list(self.roster.honest)] = honest
        for node in self.roster.byzantine:
            sizes[node] = int((sites == self.site_of(node)).sum()) or np.mean(honest)
        return sizes

    def node_weights(self) -> np.ndarray:
        """Before normalising, in a server's or a neighbour's mean."""
        return self.sizes if self.mixing == "size" else np.ones(len(self.roster.names))

    def server_links(self) -> Links:
        return Links.around_server(self.roster, self.node_weights())

    def schedule(self, links: Links | Callable[[int], Links]) -> Schedule:
        threat = self.config.adversary
        joins = (threat.start if threat.before == "absent" else 0) if self.attacked else None
        return Schedule(
            self.roster, links, self.device, self.network, self.config.seed, joins, threat.sampled
        )

    def new_rule(self) -> Aggregator:
        f = len(self.roster.byzantine) if self.f == "oracle" else self.f
        return build_aggregator(self.aggregator, f)

    def _new_pre(self) -> list[Any]:
        return [stage() for stage in self.pre]

    def _new_channel(self) -> Channel:
        return Channel.of(self.channel, self.config.seed)

    def _seats(self, names: Sequence[str]) -> Sequence[int]:
        """All ids, in the order in which the adversary takes them."""
        seats, last_first = self.config.adversary.seats, range(len(names))[::-1]
        if seats == "random":
            return stream(self.config.seed, "seats").permutation(len(names)).tolist()
        graph = self._seated_graph(names) if seats == "central" else None
        return (
            last_first
            if graph is None
            else sorted(last_first, key=by_exposure(graph).__getitem__, reverse=True)
        )

    def _seated_graph(self, names: Sequence[str]) -> nx.Graph | None:
        """Over ids, if the seats differ. Around a server they do only in a graph file."""
        if self.graph_file is None:
            return None
        graph = nx.empty_graph(len(names), nx.DiGraph)
        ids = {name: node for node, name in enumerate(names)}
        graph.add_edges_from((ids[b], ids[a]) for a, b in self.graph_file.weights if a != b)
        return graph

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

    def _new_attack(self) -> Attack:
        return build_attack(self.attack, self.config.epsilon)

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

        return build_adversary(
            self._new_attack(),
            self.attack.name,
            task,
            schedule,
            faced,
            self._new_channel(),
            copy_of_defence,
        )

    def _settings(self) -> dict[str, Any]:
        config, threat, roster = self.config, self.config.adversary, self.roster
        dataset = {key: value for key, value in self.dataset.settings().items() if key != "root"}
        for key in {"path", "test_path"} & dataset.keys():  # the content counts, not the place
            dataset[key] = dataset[key] and Path(dataset[key]).name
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
            return loaded_weights_digest(self.model, self.data.shape, self.data.classes)
        except (Exception, SystemExit):  # the plug-in's own fault, which its run will record
            return None

    @cached_property
    def _site_positions(self) -> dict[str, int]:
        return {folded(site): position for position, site in enumerate(self.data.sites)}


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
