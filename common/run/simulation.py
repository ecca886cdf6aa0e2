"""What a run is made of, in either setting. FL and DL add only their wiring and their transport."""

import abc
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from common.aggregators.defence import Defence
from common.attacks import Scene, build_attack
from common.attacks.adversary import Adversary
from common.catalog import Catalog
from common.compute.memory import require_memory
from common.config import Config
from common.data import Dataset
from common.errors import InputError, NotApplicable, exit_as_failure
from common.learning.flat import SURVEYED_EXAMPLES, FlatModel, survey
from common.learning.models import build_module
from common.learning.task import OwnData, Task
from common.network.wiring import Wiring
from common.run.plan import Plan
from common.store import checkpoint
from common.store.results import Result
from common.streams import seed_for, stream

# Copies of each node's model alive at a round's peak: model, momentum, gradient, update, forged
# message, result and the attack's temporaries.
_COPIES_PER_NODE = 8


class Simulation(abc.ABC):
    """Making one checks everything that can be checked before training."""

    setting: ClassVar[str]
    catalog: ClassVar[Catalog]
    """The choice that only this setting has: a topology, or a strategy."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config, self.roster = plan, plan.config, plan.roster
        data = plan.load_data()
        if not len(getattr(data, self.config.eval.split)):
            raise InputError("eval.split=validation needs examples: set dataset.validation=0.1.")
        self.task = _build_task(plan, data)
        self.attacked, self.control = self.wire()
        self.defence = self.new_defence(self.attacked.server)
        self.check_rule()

        self.attack = build_attack(plan.attack, self.config.epsilon)
        if plan.attacked:
            self._prepare_attack()
        self.models = self.task.model.initial.expand(len(self.roster.honest), -1)
        """[honest nodes, parameters] after the last aggregation."""
        if self.config.train.init_std is not None:
            self.models = self._separate_starts(self.config.train.init_std)

    @classmethod
    def run(cls, config: Config | Mapping[str, Any] | None = None, /, **settings: Any) -> Result:
        """One run from Python, with the command line's keys: `run(train={"lr": 0.1})`."""
        from common.run import loop as runner  # which imports this module

        base = config if isinstance(config, Config) else Config.parse(config or {})
        with exit_as_failure():
            return runner.run(Plan(cls, base.replace(settings)))

    @classmethod
    @abc.abstractmethod
    def settle(cls, plan: Plan, settings: dict[str, Any]) -> dict[str, Any]:
        """The run's identity: the shared settings, with this setting's own."""

    @abc.abstractmethod
    def wire(self) -> tuple[Wiring, Wiring]:
        """With and without the Byzantine nodes."""

    @abc.abstractmethod
    def play(self, round: int) -> Tensor | None:
        """Advance `models`. Returns the Byzantine weight that each receiver accepted, if known."""

    def host(self, rounds: Callable[[], None]) -> None:
        """Call `rounds` wherever this setting's rounds can be played."""
        rounds()

    def check_rule(self) -> None:
        """A control is refused only where its attacked run would be."""
        self.defence.require_inputs(self.attacked)

    def wiring_in(self, round: int) -> Wiring:
        joined = self.plan.attacked and round >= self.config.adversary.start
        return self.attacked if joined else self.control

    def state(self) -> dict[str, Any]:
        """All that is carried between rounds, but `models`."""
        adversary = self.adversary.state if self.adversary else None
        return {"momentum": self.momentum, "defence": self.defence.state, "adversary": adversary}

    def restore(self, models: Tensor, state: dict[str, Any]) -> None:
        self.models = models
        checkpoint.refill(self.state(), state)

    @cached_property
    def momentum(self) -> Tensor:
        model = self.task.model
        return model.initial.new_zeros(len(self.roster.honest), model.trained_size)

    @cached_property
    def adversary(self) -> Adversary | None:
        return self.new_adversary() if self.plan.attacked else None

    def new_defence(self, server: bool, guessed: bool = False) -> Defence:
        rule = self.plan.new_rule()
        return Defence(
            rule,
            [stage() for stage in self.plan.pre],
            f=self.plan.f if self.plan.uses_f else 0,
            seed=self.config.seed,
            rounds=self.config.rounds,
            data=OwnData(self.task, server, guessed) if rule.reads_data else None,
        )

    def new_adversary(self) -> Adversary:
        threat = self.config.adversary
        return Adversary(
            self.attack,
            self.task,
            (self.attacked, self.control),
            lambda server: self.new_defence(server, guessed=threat.knowledge == "local"),
            self.plan.server_wirings() if threat.consistent and not self.attacked.server else None,
        )

    def _separate_starts(self, std: float) -> Tensor:
        """Each node draws its trained parameters. Buffers keep the module's values."""
        if self.attacked.server:
            raise NotApplicable(
                "train.init_std gives each node its own start, but in FL all start from the "
                "server's model. Unset it, or run python -m dl.main."
            )
        models, size = self.models.clone(), self.task.model.trained_size
        for rank, row in enumerate(models):
            draws = stream(self.config.seed, "start", rank).normal(0, std, size)
            row[:size] = torch.from_numpy(draws)
        return models

    def _prepare_attack(self) -> None:
        plan, task = self.plan, self.task
        one_message = self.attacked.server or self.config.adversary.consistent
        if one_message and not self.attack.has_fl_form:
            place = (
                "In FL there is only the server"
                if self.attacked.server
                else "adversary.consistent=true forbids that"
            )
            raise NotApplicable(
                f"attack={plan.attack.name} has no FL form: it needs a different message for each "
                f"receiver's own model. {place}. Run it with python -m dl.main, inconsistently."
            )
        if not self.attacked.exposed:
            raise NotApplicable(
                "The adversary has no honest neighbour. Set attack=none, or link it."
            )

        def fresh_model() -> Tensor:
            seed = seed_for(self.config.seed, "target")
            module = build_module(plan.model, task.data.shape, len(task.data.classes), seed)
            survey(module, task.data, seed)
            return task.model.row_of(module.state_dict())

        pretends = one_message and not self.attacked.server
        wiring = self.plan.server_wirings()[0] if pretends else self.attacked
        rounds = range(self.config.adversary.start, self.config.rounds)
        self.attack.prepare(
            Scene(wiring, task.model, task.data.train, len(task.data.classes), fresh_model, rounds)
        )


def _build_task(plan: Plan, data: Dataset) -> Task:
    config, honest = plan.config, len(plan.roster.honest)
    on_device, batch_size = data.to(plan.device), config.train.batch_size
    module = build_module(plan.model, data.shape, len(data.classes), config.seed)
    try:
        seen = survey(module, on_device, config.seed)
    except InputError as misfit:
        if data.standardised is None:
            raise
        try:
            return _build_task(plan, data.standardised)
        except InputError as also:
            raise InputError(f"With integers: {misfit} With floats: {also}") from None
    size = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    at_once = min(honest, torch.get_num_threads()) if plan.device.type == "cpu" else honest
    activations = seen.activations * batch_size // SURVEYED_EXAMPLES
    require_memory(
        4 * (_COPIES_PER_NODE * honest * size + 2 * at_once * activations)
        + 8 * 64 * honest * batch_size,
        plan.device,
        f"A run of {honest:,} honest nodes with {size:,} parameters and batches of {batch_size:,}",
        "Use fewer nodes, a smaller model or a smaller train.batch_size.",
    )
    model = FlatModel(module, seen, on_device, batch_size, bf16=config.precision == "bf16")
    return Task(config, on_device, model, plan.shards())
