"""A federated run's strategy, and what its clients claim."""

from functools import cached_property
from typing import Any

import numpy as np

from common.aggregators import Aggregator
from common.errors import NotApplicable
from common.network.wiring import Links
from common.run.plan import Plan, chosen_from
from fl.clients import LocalRuntime, Runtime
from fl.federation import Federation
from fl.flower_strategies import STRATEGIES, FlowerStrategy, shared
from fl.ray_runtime import RayRuntime


class FederatedPlan(Plan):
    setting = "fl"
    catalog = STRATEGIES
    strategy = chosen_from(STRATEGIES)

    @property
    def uses_flower_s_strategy(self) -> bool:
        return self.strategy.target is not shared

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
        if not self.uses_flower_s_strategy:
            return super().new_rule()
        return FlowerStrategy(self.strategy, self._strategy_options, self.config.seed, self.claims)

    def _new_pre(self) -> list[Any]:
        return [] if self.uses_flower_s_strategy else super()._new_pre()

    def _simulation(self, *parts: Any) -> Federation:
        if self.config.train.init_std is not None:
            raise NotApplicable(
                "train.init_std gives each node its own start, but in FL all start from the "
                "server's model. Unset it, or run python -m dl.main."
            )
        runtime: Runtime = (
            RayRuntime(self.portable()) if self.config.runtime == "ray" else LocalRuntime()
        )
        federation = Federation(*parts, claims=self.claims(), runtime=runtime)  # type: ignore[misc]
        defence, (clients,) = federation.defence, federation.schedule.full.wiring.groups
        if isinstance(defence.rule, FlowerStrategy):
            sends_nan = self.attacked and self.attack.options.get("value") == "nan"
            defence.rule.check(clients.n, defence.tolerance(clients), sends_nan)
        return federation

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        settings["runtime"] = self.config.runtime
        settings["mixing"] = "size" if self.mixing == "size" else "uniform"
        if self.uses_flower_s_strategy:
            del settings["aggregator"], settings["pre"], settings["mixing"]
            strategy = {
                "name": self.strategy.name,
                **self._strategy_options,
                **self.strategy.digests(),
            }
            settings["strategy"] = strategy | ({"f": self.f} if self.uses_f else {})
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
        given = self.config.strategy.options
        return {key: value for key, value in self.strategy.options.items() if key in given}
