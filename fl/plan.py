"""A federated run's strategy, and what its clients claim."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from common.aggregators import Aggregator
from common.attacks.adversary import Adversary, build_adversary
from common.config import Network
from common.errors import InputError, NotApplicable
from common.learning.task import Task
from common.network.channels import Channel
from common.network.schedule import Schedule
from common.network.wiring import Links
from common.run.plan import Plan
from common.run.setup import chosen_from
from fl.clients import LocalRuntime, Runtime
from fl.federation import Federation
from fl.flower_strategies import STRATEGIES, FlowerStrategy, shared
from fl.malicious_server import ADOPT, MaliciousServer, downlink_of
from fl.ray_runtime import RayRuntime


class FederatedPlan(Plan):
    setting = "fl"
    catalog = STRATEGIES
    strategy = chosen_from(STRATEGIES)

    @property
    def uses_flower_s_strategy(self) -> bool:
        """In place of the aggregator. A server optimizer can also follow one."""
        strategy, config = self._flower_s_strategy(), self.config
        has_rule = self.aggregator.name != "mean" or self.pre or config.algorithm != "plain"
        return strategy is not None and not (strategy.is_optimizer and has_rule)

    @property
    def attacked(self) -> bool:
        return super().attacked or (self.attack.name != "none" and self.config.adversary.server)

    @cached_property
    def network(self) -> Network:
        """A strategy's fraction_train is another name for network.participation."""
        network = super().network.replace({"gossip_steps": 1})
        fraction = self.config.strategy.options.get("fraction_train", 1)
        if self.strategy.target is shared or fraction == 1:
            return network
        if network.participation not in (1, fraction):
            raise InputError("strategy.fraction_train and network.participation differ. Set one.")
        return network.replace({"participation": fraction, "spell": self.config.network.spell})

    @cached_property
    def f(self) -> Any:
        given = self._strategy_options if self.uses_flower_s_strategy else {}
        return given.get("num_malicious_nodes", super().f)

    def claims(self) -> np.ndarray:
        """The number of examples that each client reports."""
        claims = self.sizes.round().astype(np.int64)
        if self.config.adversary.claimed_examples:
            claims[list(self.roster.byzantine)] = self.config.adversary.claimed_examples
        return claims

    def links(self) -> Links:
        rule = self.new_rule()
        if not isinstance(rule, FlowerStrategy):
            return self.server_links()
        sizes = self.claims() if rule.weighs_by_claims else np.ones(len(self.roster.names))
        return Links.around_server(self.roster, sizes)

    def new_rule(self) -> Aggregator:
        strategy = self._flower_s_strategy()
        return strategy if strategy and self.uses_flower_s_strategy else super().new_rule()

    def schedule(self, links: Any) -> Schedule:
        """Beside a malicious server, the Byzantine clients are absent."""
        schedule, absent = super().schedule(links), self.config.adversary.server
        return dataclasses.replace(schedule, adversary_joins=None) if absent else schedule

    def _new_adversary(self, task: Task, schedule: Schedule) -> Adversary:
        if not self.config.adversary.server:
            return super()._new_adversary(task, schedule)
        if self.network.loss or self.network.delay or self.config.algorithm != "plain":
            raise NotApplicable(
                "A malicious server answers each client's update with a model. It cannot be "
                "combined with network.loss, network.delay or gradient tracking."
            )
        downlink = downlink_of(schedule, self.node_weights(), self.config.adversary.start)
        attack, name = self._new_attack(), self.attack.name
        return build_adversary(attack, name, task, downlink, downlink, Channel(), lambda _: ADOPT)

    def _flower_s_strategy(self) -> FlowerStrategy | None:
        if self.strategy.target is shared:
            return None
        return FlowerStrategy(self.strategy, self._strategy_options, self.config.seed, self.claims)

    def _new_pre(self) -> list[Any]:
        return [] if self.uses_flower_s_strategy else super()._new_pre()

    def _simulation(self, *parts: Any) -> Federation:
        if self.config.train.init_std is not None:
            raise NotApplicable(
                "train.init_std gives each node its own start, but in FL all start from the "
                "server's model. Unset it, or run python -m dl.main."
            )
        on_ray = self.config.runtime == "ray"
        runtime: Runtime = RayRuntime(self.portable()) if on_ray else LocalRuntime()
        if self.uses_flower_s_strategy and self.config.algorithm != "plain":
            raise NotApplicable(
                f"strategy={self.strategy.name} knows nothing of a second vector. For SCAFFOLD, "
                "leave strategy out, and choose the rule with aggregator."
            )
        kind = MaliciousServer if self.attacked and self.config.adversary.server else Federation
        optimizer = None if self.uses_flower_s_strategy else self._flower_s_strategy()
        federation = kind(*parts, claims=self.claims(), runtime=runtime, server_optimizer=optimizer)  # type: ignore[misc]
        defence, (clients,) = federation.defence, federation.schedule.full.wiring.groups
        if isinstance(defence.rule, FlowerStrategy):
            sends_nan = self.attacked and self.attack.options.get("value") == "nan"
            defence.rule.check(clients.n, defence.tolerance(clients), sends_nan)
        return federation

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        settings["runtime"] = self.config.runtime
        settings["mixing"] = "size" if self.mixing == "size" else "uniform"
        if self.attacked and self.config.adversary.server:
            nodes, start = settings["adversary"]["nodes"], self.config.adversary.start
            settings["adversary"] = {"nodes": nodes, "server": True, "start": start}
        if self.strategy.target is not shared:
            name, digests = self.strategy.name, self.strategy.digests()
            settings["strategy"] = {"name": name, **self._strategy_options, **digests}
        if self.uses_flower_s_strategy:
            del settings["aggregator"], settings["pre"], settings["mixing"]
            settings["strategy"] |= {"f": self.f} if self.uses_f else {}
            if self.attacked:
                settings["adversary"]["claimed_examples"] = self.config.adversary.claimed_examples
        return settings

    def _notes(self) -> list[str]:
        notes, rule = super()._notes(), self.new_rule()
        if isinstance(rule, FlowerStrategy):
            notes += rule.caveats
            if self.aggregator.name != "mean" or self.pre:
                notes.append(f"{rule.name} aggregates by itself: aggregator and pre are not used.")
        return notes

    @property
    def _strategy_options(self) -> dict[str, Any]:
        """Those that the user gave."""
        given = self.config.strategy.options.keys() - {"fraction_train"}
        return {key: value for key, value in self.strategy.options.items() if key in given}
