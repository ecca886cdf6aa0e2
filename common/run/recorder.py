"""What is measured during a run, and the summary made of it."""

import functools
import math
import statistics
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from common.errors import listing
from common.learning import evaluation
from common.network.wiring import Wiring
from common.run.simulation import Simulation
from common.streams import stratified, stream


class Recorder:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, config = simulation, simulation.config
        self._held_out = getattr(simulation.task.data, config.eval.split)
        strata = self._held_out.sites * len(simulation.task.data.classes) + self._held_out.labels
        chosen = stratified(strata.cpu().numpy(), config.eval.samples, stream(0, "evaluation"))
        self._sample = self._held_out.take(chosen)
        self._every = simulation.plan.settings["eval"]["every"]
        self.state: dict[str, Any] = {"rounds": 0, "rows": [], "seconds": [], "evaluating": 0.0}
        self.state |= {"accepted": 0.0, "accepted_rounds": 0}

    @property
    def rounds(self) -> int:
        return self.state["rounds"]

    def count_round(self, accepted: Tensor | None) -> bool:
        """Returns whether an evaluation is due."""
        self.state["rounds"] += 1
        if accepted is not None:
            self.state["accepted"] = self.state["accepted"] + accepted
            self.state["accepted_rounds"] += 1
        return self.rounds % self._every == 0 or self.rounds == self._simulation.config.rounds

    def evaluate(self) -> list[dict[str, Any]]:
        simulation, state = self._simulation, self.state
        models, roster = simulation.models, simulation.roster
        data = self._held_out if self.rounds == simulation.config.rounds else self._sample
        site_of = simulation.plan.site_of_each_node()
        sites = [site_of[node] for node in roster.honest] if site_of else None
        columns = {
            "consensus_distance": evaluation.consensus_distances(models),
            "model_norm": torch.linalg.vector_norm(models, dim=1).tolist(),
        }
        model, steps = simulation.task.model, self.rounds * simulation.config.train.local_steps
        if simulation.adversary:
            predict = functools.partial(evaluation.logits_of, model, models, step=steps)
            with simulation.adversary.attack() as attack:
                columns |= attack.measure(models, data, predict)
            if state["accepted_rounds"]:
                mean = state["accepted"] / state["accepted_rounds"]
                columns["byzantine_weight"] = mean.expand(len(models)).tolist()
        state |= {"accepted": 0.0, "accepted_rounds": 0}
        scores = evaluation.score(model, models, data, sites, steps)
        model.require_constants()
        if "reason" not in state and (why := self._why_diverged(scores)):
            state["reason"] = why
        rows = [
            {"round": self.rounds, "node": name, **scores[rank]}
            | {key: values[rank] for key, values in columns.items()}
            for rank, name in enumerate(roster.honest_names)
        ]
        state["rows"] += rows
        return rows

    def _why_diverged(self, scores: list[dict[str, float]]) -> str | None:
        simulation = self._simulation
        rank = next((rank for rank, row in enumerate(scores) if math.isnan(row["loss"])), None)
        if rank is None:
            return None
        layout, name = simulation.task.model.layout, simulation.roster.honest_names[rank]
        tensors = dict(
            zip(
                (names[0] for names in layout.names),
                layout.unpack(simulation.models[rank]),
                strict=True,
            )
        )
        if broken := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
            symptom = f"held NaN or infinity in {listing(broken[:3])}"
        else:
            largest = max(tensors, key=lambda key: tensors[key].abs().max().item())
            size = tensors[largest].abs().max()
            symptom = f"had finite weights, up to {size:.3g} in {largest}, but no finite outputs"
        attacked = (
            simulation.wiring_in(self.rounds - 1) is simulation.attacked
            and simulation.plan.attacked
        )
        cause = (
            "If the control (attack=none) finishes, the attack did that."
            if attacked
            else "No attacker was present, so try a lower train.lr."
        )
        return f"By round {self.rounds}, the model of node {name} {symptom}. {cause}"

    def beyond_recovery(self) -> bool:
        """No finite model is left, so that further rounds would change nothing."""
        diverged = all(math.isnan(row["loss"]) for row in self._last_rows())
        return diverged and not torch.isfinite(self._simulation.models).all(1).any()

    def summary(self) -> dict[str, Any]:
        simulation, last = self._simulation, self._last_rows()
        accuracies = {row["node"]: row["accuracy"] for row in last}
        means = {
            key: statistics.fmean(row[key] for row in last)
            for key in list(last[0])[2:]
            if key != "site_accuracy"
        }
        summary = {
            "status": "diverged" if math.isnan(means["loss"]) else "finished",
            "rounds": self.rounds,
            "accuracy_mean": round(means.pop("accuracy"), 12),
            "accuracy_worst": min(accuracies.values()),
            "accuracy_by_node": accuracies,
            **means,
            "classes_skewed": simulation.task.data.skewed,
            "ms_per_round": 1e3 * statistics.median(self.state["seconds"]),
            "seconds_training": sum(self.state["seconds"]),
            "seconds_evaluating": self.state["evaluating"],
            **self._traffic(),
            **self._lowered_f(),
        }
        if summary["status"] == "diverged":
            summary["reason"] = self.state["reason"]
        facts = {}
        if simulation.adversary:
            with simulation.adversary.attack() as attack:
                facts = attack.facts()
        return (
            summary
            | facts
            | ({"accuracy_victim": accuracies[facts["victim"]]} if "victim" in facts else {})
        )

    def _last_rows(self) -> list[dict[str, Any]]:
        return self.state["rows"][-len(self._simulation.roster.honest) :]

    def _wirings(self) -> Counter[Wiring]:
        return Counter(map(self._simulation.wiring_in, range(self.rounds)))

    def _traffic(self) -> dict[str, int]:
        sent: Counter[int | None] = Counter()
        for wiring, rounds in self._wirings().items():
            sent.update({sender: rounds * count for sender, count in wiring.messages_sent.items()})
        size = 4 * self._simulation.task.model.size
        return {
            "bytes_total": size * sent.total(),
            "bytes_busiest": size * max(sent.values(), default=0),
        }

    def _lowered_f(self) -> dict[str, Any]:
        """Receivers that, without the Byzantine nodes, had too few inputs for the f asked for."""
        defence, control = self._simulation.defence, self._simulation.control
        lowered = {
            "server"
            if control.server
            else control.roster.honest_names[receiver]: defence.tolerance(group)
            for group in (control.groups if control in self._wirings() else [])
            if defence.tolerance(group) < defence.wanted_f(group)
            for receiver in group.ids
        }
        return {"f_lowered": lowered} if lowered else {}
