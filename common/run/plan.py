"""A run before it starts: its settings resolved, and the identity of its result."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common.aggregators import (
    AGGREGATORS,
    PRE_AGGREGATORS,
    Aggregator,
    build_aggregator,
)
from common.attacks import ATTACKS, build_attack
from common.catalog import label
from common.compute import hardware
from common.config import Config
from common.data import DATASETS, Dataset, Outline, load_dataset
from common.data.delimited import folded
from common.data.partition import PARTITIONS
from common.errors import InputError, listing
from common.files import plain
from common.inputs import Changed, Readings, code_digest, content_digest, once, pinned
from common.learning.models import MODELS, loaded_weights_digest
from common.network.graph_file import GraphFile, read_graph
from common.network.roster import Roster
from common.network.wiring import Wiring
from common.streams import stream

if TYPE_CHECKING:
    from common.run.simulation import Simulation


# Code that shows, stores or schedules results, and so cannot change one.
_WITHOUT_EFFECT = {
    *("cli", "command", "display", "errors", "files", "launchers", "main", "memory"),
    *("picture", "progress", "results", "entry", "sweep", "check"),
}


def source_digest(root: Path) -> str:
    files = (file for package in ("common", "dl", "fl") for file in (root / package).rglob("*.py"))
    return code_digest(f.read_bytes() for f in sorted(files) if f.stem not in _WITHOUT_EFFECT)


# At import, so that an edit during a sweep cannot mislabel its results.
SOURCE = source_digest(Path(__file__).parents[2])


@dataclass(frozen=True)
class PortablePlan:
    """A plan on its way to another process, with all that was read to make it."""

    kind: "type[Simulation]"
    config: Config
    readings: Readings
    folder: Path

    def plan(self, changes: Mapping[str, Any] | None = None) -> "Plan":
        with pinned(self.readings):
            plan = Plan(self.kind, self.config.replace(changes or {}))
        if plan.folder != self.folder:
            raise Changed("The benchmark's code, or a module that a plug-in imports,")
        return plan


class Plan:
    """Cheap to make, and refuses whatever is misspelt. `simulation` checks the rest."""

    def __init__(self, kind: "type[Simulation]", config: Config) -> None:
        self.kind, self.config = kind, config
        with pinned() as self._readings:
            self._resolve(kind, config)

    def _resolve(self, kind: "type[Simulation]", config: Config) -> None:
        self.partition = PARTITIONS.choose(config.partition)
        self.model = MODELS.choose(config.model)
        self.aggregator = AGGREGATORS.choose(config.aggregator)
        self.pre = [PRE_AGGREGATORS.choose(choice) for choice in config.pre]
        self.attack = ATTACKS.choose(config.attack)
        self.dataset = DATASETS.choose(config.dataset)
        self.transport = kind.catalog.choose(getattr(config, kind.catalog.key))
        """The topology in DL, the strategy in FL."""
        self.graph_file = _graph_file(config)
        self.device = hardware.device_named(config.device)

        self.data = data = once(self.dataset(), lambda: Outline.of(load_dataset(self.dataset())))
        self.sites = data.sites
        self.roster = _roster(config, data, self.graph_file)
        self.attacked = self.attack.name != "none" and bool(self.roster.byzantine)
        self.mixing = config.mixing or (
            "file" if self.graph_file and self.graph_file.weighted else "uniform"
        )
        built_f = (
            self.aggregator.target.f if isinstance(self.aggregator.target, Aggregator) else None
        )
        self.f = next(
            f for f in (_given_f(config), built_f, len(self.roster.byzantine)) if f is not None
        )
        rule = self.new_rule()
        self.uses_f = rule.uses_f or any(stage().uses_f for stage in self.pre)
        self.oracle = rule.oracle or (self.uses_f and self.f == "oracle")
        attack = build_attack(self.attack, config.epsilon)
        self.epsilon = getattr(attack, "epsilon", None)

        self.notes = [*data.notes, *(self.graph_file.notes if self.graph_file else ())]
        if rule.stateful and self.aggregator.source and "bucketing" in [s.name for s in self.pre]:
            self.notes.append(
                "Bucketing draws new groups each round, so a rule's state cannot follow a sender."
            )
        if self.attacked and attack.note:
            self.notes.append(attack.note)
        settings = kind.settle(self, self._shared_settings(data))
        self.settings: dict[str, Any] = plain(settings)
        # Hashed as they are, since `plain` makes inf, nan and null all alike.
        identity = json.dumps(settings, sort_keys=True, default=label)
        digest = hashlib.sha256(identity.encode()).hexdigest()
        self.folder = Path(config.out).expanduser() / f"{self._readable_name()}-{digest[:12]}"
        if unused := self._unused_keys():
            self.notes.append(f"Not used by this run: {listing(unused)}.")

    def load_data(self) -> Dataset:
        data = load_dataset(self.dataset())
        if data.checksum != self.data.checksum:
            raise Changed("The data")
        return data

    def portable(self) -> PortablePlan:
        return PortablePlan(self.kind, self.config, self._readings, self.folder)

    def require_unchanged(self) -> None:
        """Whatever plug-ins read for themselves must still be what was hashed."""
        for chosen in (self.model, self.aggregator, self.attack, self.transport):
            for path, digest in chosen.files.items():
                if content_digest(path) != digest:
                    raise Changed(path)
        if self._weights_digest() != self.settings["model"].get("weights"):
            raise Changed(f"What model={self.model.name} loads")

    def _weights_digest(self) -> str | None:
        if not (self.model.source and isinstance(self.config.model.name, str)):
            return None
        try:
            return loaded_weights_digest(self.model, self.data.shape, self.data.classes)
        except (Exception, SystemExit):  # the plug-in's own fault, which its run will record
            return None

    def site_of_each_node(self) -> dict[int, int]:
        position = {folded(site): index for index, site in enumerate(self.sites)}
        names = map(folded, self.roster.names)
        return {node: position[name] for node, name in enumerate(names) if name in position}

    def shards(self) -> list[np.ndarray]:
        """Each honest node's training examples."""
        train, honest = self.load_data().train, self.roster.honest
        if sites := self.site_of_each_node():
            return [np.flatnonzero(train.sites == sites[node]) for node in honest]
        if len(train) < len(honest):
            raise InputError(
                f"{len(train):,} training examples cannot fill {len(honest):,} "
                "honest nodes. Use fewer."
            )
        rng = stream(self.config.seed, "partition")
        return self.partition.call_with(labels=train.labels.numpy(), nodes=len(honest), rng=rng)

    @cached_property
    def sizes(self) -> dict[int, float]:
        """Each node's training examples. A Byzantine node without a site counts as average."""
        honest = [len(shard) for shard in self.shards()]
        held = self.load_data().train.sites.bincount(minlength=len(self.sites)).tolist()
        known = {node: held[site] for node, site in self.site_of_each_node().items()}
        byzantine = {
            node: known.get(node) or sum(honest) / len(honest) for node in self.roster.byzantine
        }
        return byzantine | dict(zip(self.roster.honest, honest, strict=True))

    def weight_of(self, node: int) -> float:
        """Before normalising, in a server's or a neighbour's mean."""
        return self.sizes[node] if self.mixing == "size" else 1.0

    def server_wirings(self, weigh: Callable[[int], float] | None = None) -> tuple[Wiring, Wiring]:
        """With and without the Byzantine nodes."""
        weight_of = weigh or self.weight_of

        def hearing(nodes: Sequence[int]) -> Wiring:
            total = sum(map(weight_of, nodes))
            return Wiring(
                self.roster,
                [{node: weight_of(node) / total for node in nodes}],
                True,
                self.device,
            )

        return hearing(range(len(self.roster.names))), hearing(self.roster.honest)

    def new_rule(self) -> Aggregator:
        return build_aggregator(
            self.aggregator, len(self.roster.byzantine) if self.f == "oracle" else self.f
        )

    def simulation(self) -> "Simulation":
        with hardware.computing_on(self.device):
            return self.kind(self)

    def _shared_settings(self, data: Outline) -> dict[str, Any]:
        """Only what affects the result, so that runs that are the same are stored once."""
        config, threat = self.config, self.config.adversary
        dataset = {key: value for key, value in self.dataset.settings().items() if key != "root"}
        for key in {"path", "test_path"} & dataset.keys():  # the content counts, not the place
            dataset[key] = dataset[key] and Path(dataset[key]).name
        weights = once(repr([self.model.settings(), data]), self._weights_digest)
        numbered = self.roster.names == tuple(map(str, range(len(self.roster.names))))
        settings: dict[str, Any] = {
            "setting": self.kind.setting,
            "seed": config.seed,
            "rounds": config.rounds,
            "nodes": len(self.roster.names) if numbered else self.roster.names,
            "dataset": dataset | {"checksum": data.checksum},
            "partition": {"name": "sites"} if data.sites else self.partition.settings(),
            "model": self.model.settings() | ({"weights": weights} if weights else {}),
            "train": config.train.model_dump(),
            "mixing": self.mixing,
            "aggregator": self.aggregator.settings() | ({"f": self.f} if self.uses_f else {}),
            "pre": [stage.settings() for stage in self.pre],
            "attack": {"name": "none"},
            "adversary": {"nodes": self.roster.byzantine_names},
            "eval": config.eval.model_dump()
            | {"every": config.eval.every or max(1, config.rounds // 10)},
            "device": self.device.type,
            "precision": config.precision,
            "source": SOURCE,
        }
        if self.attacked:
            settings["attack"] = self.attack.settings()
            settings["adversary"] |= {"knowledge": threat.knowledge, "start": threat.start}
            if self.epsilon is not None:
                settings["epsilon"] = self.epsilon
        return settings

    def _readable_name(self) -> str:
        keys = ("topology", "strategy", "aggregator", "attack", "dataset", "model")
        names = [
            self.settings[key]["name"].rpartition(":")[2] for key in keys if key in self.settings
        ]
        words = [re.sub(r"\W+", "_", name, flags=re.ASCII)[-24:] for name in names]
        return "-".join([self.kind.setting, *words, f"seed{self.config.seed}"])

    def _unused_keys(self) -> list[str]:
        choices = [self.dataset, self.partition, self.model, self.aggregator, self.attack]
        keys = [key for choice in (*choices, self.transport) for key in choice.unused]
        if self.pre:
            keys += sorted(set.intersection(*(set(stage.unused) for stage in self.pre)))
        if self.uses_f and "aggregator.f" in keys:
            keys.remove("aggregator.f")
        if self.attack.name != "none" and not self.attacked:
            keys.append("attack (no node is Byzantine)")
        if self.config.epsilon is not None and "epsilon" not in self.settings:
            keys.append("epsilon")
        return keys


def _given_f(config: Config) -> Any:
    f = config.aggregator.options.get("f")
    if f not in (None, "oracle") and not (type(f) is int and f >= 0):
        raise InputError(
            f"aggregator.f={f} is not valid. Expected: a whole number from 0, or oracle."
        )
    return f


def _graph_file(config: Config) -> GraphFile | None:
    if config.topology.name != "file":
        return None
    if "path" not in config.topology.options:
        raise InputError("topology=file needs topology.path=...")
    path = str(config.topology.options["path"])
    return once(("graph", path), lambda: read_graph(path))


def _roster(config: Config, data: Outline, graph: GraphFile | None) -> Roster:
    """The nodes are those of the graph file, else those named, else the sites, else numbered."""
    if graph:
        names = graph.names
    elif isinstance(config.nodes, tuple):
        names = config.nodes
    else:
        names = data.sites or tuple(map(str, range(config.nodes)))
    roster = Roster.of(names, config.adversary)
    if data.sites:
        trained = set(map(folded, data.training_sites))
        known = set(map(folded, names))
        strays = [site for site in data.sites if folded(site) not in known]
        empty = [name for name in roster.honest_names if folded(name) not in trained]
        faults = [f"Sites that are not nodes: {listing(strays)}."] * bool(strays)
        faults += [f"Honest nodes without training data: {listing(empty)}."] * bool(empty)
        if faults:
            raise InputError(
                f"{' '.join(faults)} Spell each site alike in the data and the graph. "
                "Only nodes named in adversary.nodes need no data."
            )
    return roster
