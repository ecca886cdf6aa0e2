"""An adversary's planning: it plays each policy forward in its own copy of the run."""

import copy
import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from common.aggregators.defence import Defence
from common.attacks.adversary import Adversary
from common.attacks.base import Repertoire
from common.compute.memory import require_memory
from common.data import Split
from common.learning import evaluation
from common.network.schedule import Schedule
from common.run.gossip import Gossip
from common.run.simulation import Simulation
from common.run.state import State
from common.streams import seed_for, stratified, stream

MEMORY_FACTOR = 4
"""Over a run that does not plan, as each policy has its own models and momentum."""
_SHORTEST_HORIZON = 8
_LAST_STRETCH = 1 / 8  # of the attack's rounds, for which it plans anew: to strike late
_STAGES = [(1 / 8, 1, 3), (3 / 8, 1, 1), (3 / 4, 0, 0)]
"""How far of the horizon the policies are played, and how many searches and others then stay in."""
_FAR, _SURPRISE = 0.1, 0.05  # in score: above the leader, and above the forecast
_SCORED_EXAMPLES = 500


@dataclass(frozen=True)
class Lookahead:
    """The copy has the adversary's knowledge, and its own draws of batches, absences and graphs."""

    adversary: Adversary
    repertoire: Repertoire
    imagined: Simulation

    @classmethod
    def of(cls, real: Simulation, copy_of_defence: Defence) -> Lookahead:
        task, adversary = real.task, real.adversary
        assert adversary and adversary.attack.repertoire
        require_memory(
            task.bytes_needed * MEMORY_FACTOR,
            task.model.device,
            "A run in which attack=adaptive plans ahead",
            "Set attack.horizon=1.",
        )
        seed, last = seed_for(task.config.seed, "lookahead"), task.config.rounds - 1

        def redrawn(schedule: Schedule) -> Schedule:
            links = schedule.links
            graphs = (lambda round: links(last - round)) if callable(links) else links
            return dataclasses.replace(schedule, seed=seed, links=graphs)

        schedule = redrawn(real.schedule)
        faced = schedule if adversary.faced is real.schedule else redrawn(adversary.faced)
        shards = task.shards if adversary.omniscient else task.stand_in_shards
        imagined = Gossip(
            dataclasses.replace(task, config=task.config.replace({"seed": seed}), shards=shards),
            schedule,
            dataclasses.replace(real.channel, seed=seed),
            copy_of_defence,
            dataclasses.replace(
                adversary, schedule=schedule, faced=faced, omniscient=True, beliefs=None
            ),
        )
        return cls(adversary, adversary.attack.repertoire, imagined)

    def __call__(self, state: State) -> None:
        """Notes the policy to follow in the adversary's memory, if it is time to plan."""
        config, repertoire = self.imagined.task.config, self.repertoire
        memory, first = state.tracks[0].adversary, config.adversary.start
        horizon = repertoire.horizon or max(config.rounds, _SHORTEST_HORIZON)
        finale = config.rounds - round(_LAST_STRETCH * (config.rounds - first))
        end = min(config.rounds, state.round + horizon)
        if state.round < first or end - state.round < min(horizon, _SHORTEST_HORIZON):
            return
        if state.round == finale and horizon > config.rounds - finale:
            followed = repertoire.followed(memory["policies"])
            policies = list(dict.fromkeys([followed, *repertoire.finishers]))
            stages = _STAGES[-1:]
        elif (state.round - first) % horizon == 0 or self._is_disappointed(state):
            policies, stages = list(repertoire.policies), _STAGES
        else:
            return
        if len(policies) > 1:
            policy, memory["forecast"] = self._race(self._as_known(state), policies, end, stages)
            _follow(state, policy)

    def _is_disappointed(self, state: State) -> bool:
        """A rule that selects can lock in on another course than it did in the copy."""
        forecast = state.tracks[0].adversary["forecast"].get(state.round)
        return forecast is not None and self._score(self._as_known(state)) > forecast + _SURPRISE

    def _race(
        self, start: State, policies: list[str], end: int, stages: Sequence[tuple[float, int, int]]
    ) -> tuple[str, dict[int, float]]:
        """The policy that ends worst, and its scores by round. Those far behind drop out early."""
        states = {policy: start.fork() for policy in policies}
        for policy, state in states.items():
            _follow(state, policy)
        scores: dict[int, dict[str, float]] = {}
        for share, searches_kept, others_kept in stages:
            until = start.round + math.ceil(share * (end - start.round))
            for policy in states:
                while states[policy].round < until:
                    states[policy] = self.imagined.play(states[policy], recycle=True)
            now = scores[until] = {policy: self._score(it) for policy, it in states.items()}
            leader = min(now, key=now.__getitem__)
            close = [it for it in sorted(now, key=now.__getitem__) if now[it] < now[leader] + _FAR]
            searches = [it for it in close if self.repertoire.policies[it].queries_rule]
            others = [it for it in close if it not in searches]
            kept = searches[:searches_kept] + others[:others_kept]
            if len(scores) == 1 and policies[0] not in kept:  # the usual one is a slow starter
                kept.append(policies[0])
            if len(kept) == 1:
                break
            states = {policy: states[policy] for policy in kept}
        return leader, {round: by_policy[leader] for round, by_policy in scores.items()}

    def _as_known(self, real: State) -> State:
        """Only an adversary that sees every update can tell the nodes' momentum."""
        adversary, blank = self.adversary, self.imagined.initial_state()
        tracks = []
        for track, unknown in zip(real.tracks, blank.tracks, strict=True):
            memory, values = copy.deepcopy(track.adversary), track.values
            if adversary.beliefs:
                is_model = track.name == "model"
                guess = self.imagined.task.model.initial if is_model else unknown.values
                values = memory["beliefs"].get("results", guess)
            copies_the_rule = adversary.faced is adversary.schedule
            known = {
                "values": values.expand_as(track.values),
                "adversary": memory | {"beliefs": {}, "estimates": {}},
                "defence": copy.deepcopy(memory["defence"]) if copies_the_rule else {},
            }
            tracks.append(dataclasses.replace(unknown, **known))
        optimizer = real.optimizer if adversary.omniscient else blank.optimizer
        return dataclasses.replace(blank, round=real.round, tracks=tracks, optimizer=optimizer)

    def _score(self, state: State) -> float:
        task = self.imagined.task
        step = state.round * task.steps_per_round
        scores = evaluation.score(task.model, state.models, self._sample, None, step)
        return statistics.fmean(row["score"] for row in scores.by_node)

    @cached_property
    def _sample(self) -> Split:
        """Of the pooled training data: the adversary has no other."""
        pooled = self.imagined.task.data.train
        return pooled.take(stratified(pooled.strata(), _SCORED_EXAMPLES, stream(0, "lookahead")))


def _follow(state: State, policy: str) -> None:
    for track in state.tracks:
        track.adversary["policies"][state.round] = policy
