"""What is measured during a run, and the summary made of it."""

import functools
import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from common.config import Config
from common.data import Split
from common.data.source import strata_within
from common.errors import listing
from common.learning import evaluation
from common.network.wiring import Group
from common.run.plan import Plan
from common.run.simulation import Simulation
from common.run.state import State
from common.streams import stratified, stream

_NOT_AVERAGED = (
    *("round", "node", "bytes", "seconds"),
    *("score", "accuracy", "site_score", "site_accuracy"),
)


@dataclass
class History:
    """What has been measured so far. It is checkpointed beside the state."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    """Of metrics.csv."""
    curve_end: list[dict[str, Any]] = field(default_factory=list)
    """The last rows again, on the sample that the earlier ones used."""
    round_seconds: list[float] = field(default_factory=list)
    evaluation_seconds: float = 0.0
    accepted: Any = 0.0
    accepted_rounds: int = 0
    """The sum of `State.accepted` since the last evaluation, and over how many rounds."""
    why_diverged: str | None = None
    counts: Counter[str] = field(default_factory=Counter)
    """Of messages, and of rounds in which something was amiss."""
    f_lowered: dict[str, int] = field(default_factory=dict)
    fold_offsets: list[float] = field(default_factory=list)


class Recorder:
    def __init__(self, plan: Plan, simulation: Simulation, history: History) -> None:
        self._plan, self._simulation, self.history = plan, simulation, history
        self._held_out = getattr(simulation.task.data, plan.config.eval.split)
        self._sample = self._held_out.take(_sample_of(self._held_out, plan.config))

    def is_due(self, state: State) -> bool:
        every = self._plan.settings["eval"]["every"]
        return state.round % every == 0 or state.round == self._plan.config.rounds

    def note_round(self, state: State) -> None:
        if state.accepted is not None:
            self.history.accepted = self.history.accepted + state.accepted
            self.history.accepted_rounds += 1
        schedule, defence = self._simulation.schedule, self._simulation.defence
        numbers = range(schedule.network.gossip_steps if schedule.network.loss else 1)
        exchanges = [schedule.exchange(state.round - 1, number) for number in numbers]
        groups = [group for exchange in exchanges for group in defence.groups_in(exchange.wiring)]
        f = len(schedule.roster.byzantine) if self._plan.f == "oracle" else self._plan.f
        self.history.counts.update(
            short=not groups or any(map(defence.is_short, groups)),
            outnumbered=any(group.byzantine_count > f for group in groups),
            lost=sum(exchange.losses[0] for exchange in exchanges),
            sent=sum(exchange.losses[1] for exchange in exchanges),
        )
        for group in groups:  # without the Byzantine nodes, some have too few inputs for f
            if group.absent_count and not defence.is_short(group):
                self._note_lowered_f(group)

    def _note_lowered_f(self, group: Group) -> None:
        defence, lowered = self._simulation.defence, self.history.f_lowered
        if (f := defence.tolerance(group)) < defence.wanted_f(group):
            names = [*self._plan.roster.names, "server"]
            lowered |= {names[node]: min(f, lowered.get(names[node], f)) for node in group.ids}

    def evaluate(self, state: State) -> list[dict[str, Any]]:
        plan, history = self._plan, self.history
        is_last = state.round == plan.config.rounds
        if is_last and history.rows and len(self._sample) < len(self._held_out):
            history.curve_end, _ = self._measure(state, self._sample)
        data = self._held_out if is_last else self._sample
        is_reported = is_last and plan.config.eval.split == "test"
        rows, history.fold_offsets = self._measure(state, data, with_folds=is_reported)
        history.accepted, history.accepted_rounds = 0.0, 0
        diverged = [rank for rank, row in enumerate(rows) if math.isnan(row["loss"])]
        if diverged and not history.why_diverged:
            history.why_diverged = self._why_diverged(state, diverged[0])
        history.rows += rows
        return rows

    def _measure(
        self, state: State, data: Split, with_folds: bool = False
    ) -> tuple[list[dict[str, Any]], list[float]]:
        """One row a node, and the offsets of the folds."""
        plan, history, models = self._plan, self.history, state.models
        model, adversary = self._simulation.task.model, self._simulation.adversary
        steps = state.round * self._simulation.task.steps_per_round
        columns = {
            "consensus_distance": evaluation.consensus_distances(models),
            "model_norm": torch.linalg.vector_norm(models, dim=1).tolist(),
        }
        if adversary:
            predict = functools.partial(evaluation.logits_of, model, models, step=steps)
            with adversary.attack_with(state.tracks[0].adversary) as attack:
                columns |= attack.measure(models, data, predict)
            if history.accepted_rounds:
                mean = history.accepted / history.accepted_rounds
                columns["byzantine_weight"] = mean.expand(len(models)).tolist()
        sites = [plan.site_of(node) for node in plan.roster.honest] if plan.data.sites else None
        scores = evaluation.score(model, models, data, sites, steps, with_folds)
        model.require_constants()
        so_far = {"bytes": int(state.bytes_sent.sum()), "seconds": sum(history.round_seconds)}
        rows = [
            {"round": state.round, "node": name, **scores.by_node[rank]}
            | {key: values[rank] for key, values in columns.items()}
            | so_far
            for rank, name in enumerate(plan.roster.honest_names)
        ]
        return rows, scores.fold_offsets

    def beyond_recovery(self, state: State) -> bool:
        """No finite model is left, so that further rounds would change nothing."""
        diverged = all(math.isnan(row["loss"]) for row in self._last_rows())
        return diverged and not torch.isfinite(state.models).all(1).any()

    def summary(self, state: State) -> dict[str, Any]:
        history, last, adversary = self.history, self._last_rows(), self._simulation.adversary
        averaged = [key for key in last[0] if key not in _NOT_AVERAGED]
        means = {key: statistics.fmean(row[key] for row in last) for key in averaged}
        diverged = math.isnan(means["loss"])
        summary: dict[str, Any] = {
            "status": "diverged" if diverged else "finished",
            "rounds": state.round,
            "metric": self._plan.config.judged_by,
            **_over_nodes("score", last),
            "score_baseline": self._simulation.task.model.objective.baseline(self._held_out.labels),
            **_over_nodes("accuracy", last),
            **means,
            "classes_skewed": self._simulation.task.data.skewed,
            "ms_per_round": 1e3 * statistics.median(history.round_seconds),
            "seconds_training": sum(history.round_seconds),
            "seconds_evaluating": history.evaluation_seconds,
            "bytes_total": int(state.bytes_sent.sum()),
            "bytes_busiest": int(state.bytes_sent.max()),
            "rounds_short": int(history.counts["short"]),
            "rounds_over_f": int(history.counts["outnumbered"]),
            "share_lost": history.counts["lost"] / max(1, history.counts["sent"]),
        }
        if diverged:
            summary["reason"] = history.why_diverged
        if history.fold_offsets:
            summary["fold_offsets"] = history.fold_offsets
        if history.f_lowered:
            summary["f_lowered"] = history.f_lowered
        if adversary:
            with adversary.attack_with(state.tracks[0].adversary) as attack:
                summary |= attack.facts()
            if policies := state.tracks[0].adversary["policies"]:
                summary["policies"] = policies
        if "victim" in summary:
            victim = next(row for row in last if row["node"] == summary["victim"])
            summary |= {f"{key}_victim": victim.get(key) for key in ("score", "accuracy")}
        return summary

    def _last_rows(self) -> list[dict[str, Any]]:
        return self.history.rows[-len(self._plan.roster.honest) :]

    def _why_diverged(self, state: State, rank: int) -> str:
        layout = self._simulation.task.model.layout
        names = [aliases[0] for aliases in layout.names]
        peaks = [tensor.abs().max().item() for tensor in layout.unpack(state.models[rank])]
        sizes = dict(zip(names, peaks, strict=True))
        if broken := [name for name, size in sizes.items() if not math.isfinite(size)]:
            symptom = f"held NaN or infinity in {listing(broken[:3])}"
        else:
            name = max(sizes, key=sizes.__getitem__)
            symptom = (
                f"had finite weights, up to {sizes[name]:.3g} in {name}, but no finite outputs"
            )
        cause = "No attacker was present, so try a lower train.lr."
        if self._plan.attacked and state.round > self._plan.config.adversary.start:
            cause = "If the control (attack=none) finishes, the attack did that."
        node = self._plan.roster.honest_names[rank]
        return f"By round {state.round}, the model of node {node} {symptom}. {cause}"


def _sample_of(held_out: Split, config: Config) -> np.ndarray:
    """The same for every seed. Metrics other than accuracy need an example of each class."""
    strata = held_out.strata()
    by_site = strata_within(held_out.sites.cpu().numpy(), strata)
    chosen = stratified(by_site, config.eval.samples, stream(0, "evaluation"))
    if config.judged_by == "accuracy":
        return chosen
    classes, firsts = np.unique(strata, return_index=True)
    return np.union1d(chosen, firsts[~np.isin(classes, strata[chosen])])


def _over_nodes(key: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """All None for a regression's accuracy."""
    values = {row["node"]: row[key] for row in rows if key in row}
    return {
        f"{key}_mean": round(statistics.fmean(values.values()), 12) if values else None,
        f"{key}_worst": min(values.values(), default=None),
        f"{key}_by_node": values or None,
    }
