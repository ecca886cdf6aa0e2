"""An `nn.Module` whose state is one row of a `[nodes, parameters]` tensor."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from common.data import Dataset
from common.errors import InputError
from common.learning.layers import Survey
from common.learning.module_state import Snapshot, changed, state_of
from common.learning.objectives import Objective, OutputLoss
from common.learning.passes import (
    Batch,
    FastPass,
    Gradients,
    PlainPass,
    as_inputs,
    evaluate,
    outputs_in,
)
from common.learning.perceptron import PerceptronPass, is_perceptron
from common.learning.trial import Trial
from common.streams import seeded_globals, stream

# Multiply-adds in one node's forward pass from which a CPU trains nodes faster one by one.
_PER_NODE_PAYS_FROM = 8_000_000
SURVEYED_EXAMPLES = 4


def survey(module: nn.Module, data: Dataset, objective: Objective, seed: int) -> Survey:
    """A dry pass that checks that the module fits the data. It is left ready to train."""
    inputs = data.train.inputs[torch.arange(SURVEYED_EXAMPLES) % len(data.train)]
    wanted, outputs_name = (len(inputs), objective.width), "logits" if data.classes else "outputs"
    try:
        module.to(inputs.device).float()
        if any(map(is_lazy, (*module.parameters(), *module.buffers()))):
            with torch.no_grad(), seeded_globals(seed, "lazy layers"):
                module.eval()(as_inputs(inputs).clone())
        module.train()
        initial = Snapshot(module)
        with torch.no_grad(), seeded_globals(0, "dry pass"), Survey() as seen:
            output = module(as_inputs(inputs).clone())
        for outputs in (outputs_in(output), evaluate(module, inputs)):
            shape = objective.predictions(outputs).shape
            if shape != wanted:
                hint = " With two classes, one logit an example will do." if data.classes else ""
                raise ValueError(
                    f"for a batch of {len(inputs)} it must return {outputs_name} of shape "
                    f"{list(wanted)}, not {list(shape)}.{hint}"
                )
    except Exception as error:
        task = f"in {len(data.classes)} classes" if data.classes else "for a regression"
        raise InputError(
            f"The model does not fit the data (examples of shape {list(data.shape)} {task}): "
            f"{error}"
        ) from error
    module.train()
    initial.restore(initial.written())
    return seen


class FlatModel:
    """Trains and predicts as a plain PyTorch loop does: by a faster way only if a trial agrees."""

    def __init__(
        self,
        module: nn.Module,
        seen: Survey,
        data: Dataset,
        objective: Objective,
        batch_size: int,
        bf16: bool,
    ) -> None:
        self.device, self.objective = data.train.inputs.device, objective
        try:
            trial = Trial(module, data.train, batch_size, OutputLoss(objective), seen.drops)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The model fails in a plain PyTorch loop on batches of {batch_size}: {error}"
            ) from error
        self.layout = trial.layout
        self.size, self.trained_size = self.layout.size, self.layout.trained_size
        self.initial = self.layout.pack(trial.initial.values)
        self.activations = seen.activations * batch_size // SURVEYED_EXAMPLES
        self.multiply_adds_per_example = max(seen.multiply_adds // SURVEYED_EXAMPLES, self.size)

        self._plain = PlainPass(module, self.layout, trial.initial, seen.drops)
        approved = filter(trial.approves, self._fast_passes(module, seen, trial, batch_size))
        self.fast: FastPass | None = next(approved, None)
        if self.fast is None:
            trial.require(self._plain)
        trial.initial.keep_only(self.layout.scratch)
        if bf16:
            self._lower_precision(data, batch_size)

    @property
    def batches(self) -> bool:
        """Whether several nodes can share one pass."""
        return bool(self.fast and self.fast.batches)

    def gradients(self, rows: Tensor, batch: Batch) -> Gradients:
        return (self.fast or self._plain).gradients(rows, batch)

    def predict(self, rows: Tensor, inputs: Tensor, step: int = 0) -> Tensor:
        """In evaluation mode after `step` steps, for one row, or many with a batch each."""
        if rows.dim() > 1 and not self.batches:
            pairs = zip(rows, inputs, strict=True)
            return torch.stack([self.predict(row, batch, step) for row, batch in pairs])
        return self.objective.predictions((self.fast or self._plain).predict(rows, inputs, step))

    def state_dict(self, row: Tensor, step: int = 0) -> dict[str, Tensor]:
        """The module's own, constants included."""
        self._plain.load(row, step)
        state = self._plain.module.state_dict().items()
        return {name: t.cpu().contiguous().clone() for name, t in state if isinstance(t, Tensor)}

    def row_of(self, state: dict[str, Tensor]) -> Tensor:
        return self.layout.pack(state).to(self.device)

    def require_constants(self) -> None:
        """What the trial never saw change is shared by all nodes, so it must never change."""
        layout = self.layout
        varying = {*layout.counters, *layout.scratch, *(n for ns in layout.names for n in ns)}
        copies = [each.module for each in self.fast.copies.values()] if self.fast else []
        for module in copies or [self._plain.module]:
            constants = {n: value for n, value in state_of(module).items() if n not in varying}
            if late := changed(constants, self._plain.initial.digests):
                raise InputError(
                    f"The model's '{late[0]}' was constant in its first steps, and changed later. "
                    "Keep it in a floating-point buffer, and write to that in every training step, "
                    "if only with add_(0). A parameter must be frozen always or never."
                )

    def _fast_passes(
        self, module: nn.Module, seen: Survey, trial: Trial, batch_size: int
    ) -> list[FastPass]:
        """The fastest first. None where a later step may differ from those of the trial."""
        hooked = any(weight._backward_hooks for weight in module.parameters())
        counts = any(
            c.matters and "num_batches_tracked" not in n for n, c in trial.layout.counters.items()
        )
        edits = trial.edits_in_place or seen.bypasses_autograd or trial.layout.scratch
        if hooked or counts or edits:
            return []
        heavy = self.device.type == "cpu" and (
            seen.convolves or batch_size * self.multiply_adds_per_example >= _PER_NODE_PAYS_FROM
        )
        ways = [{"batches": False, "tuned": False}]
        if heavy or not seen.pads_embeddings:
            ways.insert(0, {"batches": not heavy, "tuned": self.device.type == "cpu"})
        passes = [FastPass(module, self.layout, trial.mask_sizes, **way) for way in ways]
        if is_perceptron(module) and not heavy:
            passes.insert(0, PerceptronPass(module, self.layout))
        return passes

    def _lower_precision(self, data: Dataset, batch_size: int) -> None:
        """bf16 is too coarse to compare ways in, so the chosen one need only run."""
        self._plain.bf16 = True
        if self.fast is None:
            return
        self.fast.bf16, lead = True, (1,) if self.batches else ()
        examples = data.train.take(torch.zeros(*lead, batch_size, dtype=torch.long))
        batch = Batch(
            examples.inputs,
            examples.labels,
            0,
            lambda: [stream(0, "trial masks")],
            OutputLoss(self.objective),
        )
        try:
            self.fast.gradients(self.initial.repeat(*lead, 1), batch)
        except RuntimeError:
            self.fast = None
