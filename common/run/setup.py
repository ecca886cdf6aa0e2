"""What a run's settings mean: its choices, its nodes, their data and their schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np
import torch

from common.aggregators import AGGREGATORS, PRE_AGGREGATORS, Aggregator, build_aggregator
from common.attacks import ATTACKS, Attack, build_attack
from common.catalog import Catalog, Chosen
from common.compute import hardware
from common.config import Config, Network
from common.data import DATASETS, Dataset, Outline, Source, load_dataset, outline_of
from common.data.delimited import folded
from common.data.partition import PARTITIONS
from common.errors import InputError
from common.inputs import Changed, Readings, current_readings, once
from common.learning.models import MODELS
from common.network.channels import CHANNELS, Channel
from common.network.graph_file import GraphFile, read_graph
from common.network.roster import Roster
from common.network.schedule import Schedule
from common.network.seats import by_exposure
from common.network.wiring import Links
from common.streams import stream


def chosen_from(catalog: Catalog) -> cached_property[Chosen]:
    return cached_property(lambda plan: catalog.choose(getattr(plan.config, catalog.key)))


@dataclass(frozen=True, eq=False)
class Setup:
    config: Config
    readings: Readings = field(default_factory=current_readings, repr=False)
    """The files and code as they were read for the identity."""

    dataset = chosen_from(DATASETS)
    partition = chosen_from(PARTITIONS)
    model = chosen_from(MODELS)
    aggregator = chosen_from(AGGREGATORS)
    attack = chosen_from(ATTACKS)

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
    def source(self) -> Source:
        config, regression = self.config, self.config.objective == "regression"
        if regression != (config.judged_by == "r2"):
            raise InputError(f"metric={config.metric} does not suit objective={config.objective}.")
        if regression and config.train.class_weights:
            raise InputError("A regression has no classes. Unset train.class_weights.")
        return self.dataset(regression=regression)

    @cached_property
    def data(self) -> Outline:
        return once(self.source, lambda: outline_of(self.source))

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
        weight = topology.options.get("weight")
        options = path, directed, None if weight is None else str(weight)
        return once(("graph", *options), lambda: read_graph(*options))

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

    def load_data(self) -> Dataset:
        data = load_dataset(self.source)
        if outline_of(self.source).checksum != self.data.checksum:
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
        return self.partition.call_with(labels=train.strata(), nodes=len(honest), rng=rng)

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
        if graph is None:
            return last_first
        return sorted(last_first, key=by_exposure(graph).__getitem__, reverse=True)

    def _seated_graph(self, names: Sequence[str]) -> nx.Graph | None:
        """Over ids, if the seats differ. Around a server they do only in a graph file."""
        if self.graph_file is None:
            return None
        graph = nx.empty_graph(len(names), nx.DiGraph)
        ids = {name: node for node, name in enumerate(names)}
        graph.add_edges_from((ids[b], ids[a]) for a, b in self.graph_file.weights if a != b)
        return graph

    def _new_attack(self) -> Attack:
        return build_attack(self.attack, self.config.epsilon)

    @cached_property
    def _site_positions(self) -> dict[str, int]:
        return {folded(site): position for position, site in enumerate(self.data.sites)}
