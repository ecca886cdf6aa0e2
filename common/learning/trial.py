"""A few steps of a plain PyTorch loop: they show what learns, and judge every way of training."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from common.data import Split
from common.errors import InputError, listing
from common.learning.layout import Counter, Layout
from common.learning.module_state import Snapshot, copied, leaves, locate, state_of
from common.learning.objectives import OutputLoss
from common.learning.passes import Batch, FastPass, Gradients, PlainPass, backpropagate, evaluate
from common.streams import global_generators, seeded_globals, stream

_STEPS = 3
_STEPS_WITH_A_COUNTER = 32  # it may act only now and then
_LEARNING_RATE = 0.01
_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-2  # rounding can move an activation across a ReLU's kink


@dataclass
class _Step:
    """Copies of what has changed so far: before the pass, and after it."""

    batch: Batch
    before: dict[str, Any]
    after: dict[str, Any]
    gradients: list[Tensor | None]


class Trial:
    """Leaves the module as it found it."""

    def __init__(
        self, module: nn.Module, data: Split, batch_size: int, loss: OutputLoss, drops: bool
    ) -> None:
        self._module, self._data, self._batch_size, self._loss = module, data, batch_size, loss
        self.initial = Snapshot(module)
        self._weights = {n: p for n, p in module.named_parameters() if p.requires_grad}
        if not self._weights:
            raise InputError("The model has no parameters to train.")
        if any(weight.is_complex() for weight in self._weights.values()):
            raise InputError(
                "The model trains complex parameters, and a message holds real numbers. "
                "Store them as torch.view_as_real does, and use torch.view_as_complex in forward."
            )
        self._written = dict.fromkeys(self._weights)
        self._steps: list[_Step] = []
        self.edits_in_place = False
        """A pass changes its weights or its inputs."""
        self.mask_sizes: list[int] = []

        state: dict[str, Any] = {}
        for _ in range(_STEPS):
            state = self._train(state, drops)
        self._last_state = state
        self._outputs = evaluate(module, self._steps[-1].batch.inputs)
        module.train()
        self._written |= dict.fromkeys(self.initial.written(beyond=self._written))
        self._counters = self._find_counters()
        if any(counter.matters for counter in self._counters.values()):
            self._watch_longer(drops)
        module.zero_grad()
        self.initial.restore(self._written)
        self.layout = self._find_layout()

    def approves(self, way: FastPass) -> bool:
        """Whether it gives the loop's last step and predictions, with no other effect."""
        last = self._steps[-1]
        rows, final, batch = self._row(last.before), self._row(self._last_state), last.batch
        if way.batches:  # as the second node: vmap has faults that spare the first
            rows, final = (torch.stack([self._row({}), row]) for row in (rows, final))
            batch = batch._replace(
                inputs=torch.stack([batch.inputs] * 2),
                labels=torch.stack([batch.labels] * 2),
                dropout=lambda: last.batch.dropout() + last.batch.dropout(),
            )
        node: Any = 1 if way.batches else ...
        try:
            with warnings.catch_warnings(action="ignore"), seeded_globals(1, "trial"):
                warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop
                untouched = global_generators(), final.clone(), batch.inputs.clone()
                result = way.gradients(rows, batch)
                outputs = way.predict(final, batch.inputs, _STEPS)[node]
                touched = not _agree((global_generators(), final, batch.inputs), untouched, 0)
            return (
                not touched and self._matches(result, last, node) and _agree(outputs, self._outputs)
            )
        except Exception:  # whatever a fast way cannot follow, the plain one can
            return False

    def require(self, way: PlainPass) -> None:
        """Refuse a module that carries more from step to step than a row can."""
        kept = {name for name, counter in self._counters.items() if not counter.matters}
        for step in self._steps:
            with seeded_globals(0, "trial", step.batch.step):
                batch = step.batch._replace(inputs=step.batch.inputs.clone())
                result = way.gradients(self._row(step.before), batch)
            state = state_of(self._module)
            lost = [
                n for n in step.after if n not in kept and not _agree(state.get(n), step.after[n])
            ]
            if lost or not self._matches(result, step, ...):
                raise _carries_state(
                    [n for n in self.layout.scratch if n in lost] or self.layout.scratch
                )
        inputs = self._steps[-1].batch.inputs
        if not _agree(way.predict(self._row(self._last_state), inputs, _STEPS), self._outputs):
            raise _carries_state(self.layout.scratch)

    def _train(self, before: dict[str, Any], drops: bool) -> dict[str, Any]:
        batch = self._batch(len(self._steps))
        inputs = batch.inputs.clone()
        versions = [tensor._version for tensor in (inputs, *self._weights.values())]
        with seeded_globals(0, "trial", batch.step):
            self.mask_sizes = backpropagate(self._module, batch._replace(inputs=inputs), drops)
        self.edits_in_place |= versions != [t._version for t in (inputs, *self._weights.values())]
        self._written |= dict.fromkeys(self.initial.written(beyond=self._written))
        after = self._copy_of_written()
        gradients = [None if p.grad is None else p.grad.to_dense() for p in self._weights.values()]
        self._steps.append(_Step(batch, before, after, gradients))

        self._descend()
        for (name, weight), gradient in zip(self._weights.items(), gradients, strict=True):
            step = 0 if gradient is None else gradient * _LEARNING_RATE
            if not _agree(weight, after[name] - step, 1e-6):
                raise InputError(
                    f"The model's '{name}' shares memory with another parameter. To tie two "
                    "weights, give both layers the same nn.Parameter."
                )
        return self._copy_of_written()

    def _watch_longer(self, drops: bool) -> None:
        for step in range(_STEPS, _STEPS_WITH_A_COUNTER):
            with seeded_globals(0, "trial", step):
                backpropagate(self._module, self._batch(step), drops)
            self._descend()
        late = [
            name for name in self.initial.written(beyond=self._written) if name not in self._written
        ]
        self._written |= dict.fromkeys(late)
        state = state_of(self._module)
        off_course = [
            n for n, c in self._counters.items() if c.matters and state[n] != c.at(step + 1)
        ]
        if lost := off_course + [name for name in late if not self._can_travel(name)]:
            raise _carries_state(lost)

    def _descend(self) -> None:
        for weight in self._weights.values():
            if weight.grad is not None:
                weight.data.sub_(weight.grad.to_dense() * _LEARNING_RATE)

    def _batch(self, step: int) -> Batch:
        chosen = stream(0, "trial", step).integers(len(self._data), size=self._batch_size)
        examples = self._data.take(chosen)
        return Batch(
            examples.inputs,
            examples.labels,
            step,
            lambda: [stream(0, "trial masks", step)],
            self._loss,
        )

    def _copy_of_written(self) -> dict[str, Any]:
        state = state_of(self._module)
        return {name: copied(state[name]) for name in self._written if name in state}

    def _find_counters(self) -> dict[str, Counter]:
        counters = {}
        for name in self._written:
            first = self.initial.values.get(name)
            values = [first, *(step.after.get(name, first) for step in self._steps)]
            if all(map(_is_integer, values)):
                counts = [int(value) for value in values]  # type: ignore[arg-type]
                layer, attribute = locate(self._module, name)
                unread = attribute == "num_batches_tracked" and getattr(layer, "momentum", None)
                counter = Counter(counts[0], counts[1] - counts[0], matters=not unread)
                if unread or counts == [counter.at(step) for step in range(len(counts))]:
                    counters[name] = counter
        return counters

    def _find_layout(self) -> Layout:
        state, saved = state_of(self._module), self._module.state_dict()
        for name in saved:  # of a BatchNorm that was skipped in every step so far, too
            if name.endswith("num_batches_tracked") and locate(self._module, name)[0].training:
                layer = name.removesuffix("num_batches_tracked")
                self._written |= dict.fromkeys([f"{layer}running_mean", f"{layer}running_var"])
                self._counters.setdefault(name, Counter(int(saved[name]), 0, matters=False))
        tensors = {id(weight): weight for weight in self._weights.values()}
        tensors |= {
            id(value): value
            for name, value in state.items()
            if name in self._written and name in saved and self._can_travel(name)
        }
        names: dict[int, list[str]] = {key: [] for key in tensors}
        for name, value in state.items():
            if id(value) in names and name in saved:
                names[id(value)].append(name)
        placed = {*self._counters, *(name for aliases in names.values() for name in aliases)}
        return Layout(
            list(names.values()),
            [tensor.shape for tensor in tensors.values()],
            len(self._weights),
            self._counters,
            scratch=[name for name in self._written if name not in placed],
        )

    def _can_travel(self, name: str) -> bool:
        first = self.initial.values.get(name)
        last = self._last_state.get(name, first)
        is_float = isinstance(first, Tensor) and first.is_floating_point()
        return is_float and getattr(last, "shape", None) == getattr(first, "shape", None)

    def _row(self, state: Mapping[str, Any]) -> Tensor:
        return self.layout.pack({**self.initial.values, **state})

    def _matches(self, result: Gradients, step: _Step, node: Any) -> bool:
        unpack = self.layout.unpack
        gradients: list[Tensor | None] = [part[node] for part in result.parts]
        for position in result.unused:
            gradients[position] = None
        largest = max((g.nan_to_num().norm() for g in step.gradients if g is not None), default=0)
        after = unpack(result.weights[node]) + [buffer[node] for buffer in result.buffers]
        return _agree(gradients, step.gradients, _GRADIENT_TOLERANCE, 1e-5 * largest) and _agree(
            after, unpack(self._row(step.after)), floor=1e-6
        )


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.dtype in (torch.int32, torch.int64)
    return type(value) is int


def _agree(ours: Any, theirs: Any, tolerance: float = _TOLERANCE, floor: Any = 0) -> bool:
    """Tensor by tensor, relative to its length."""

    def close(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return repr(a) == repr(b)
        a, b = (t.detach().to_dense().nan_to_num() * 1.0 for t in (a, b))
        return a.shape == b.shape and bool((a - b).norm() <= tolerance * b.norm() + floor)

    first, second = list(leaves(ours)), list(leaves(theirs))
    return len(first) == len(second) and all(map(close, first, second, strict=True))


def _carries_state(names: Sequence[str]) -> InputError:
    where = listing(f"'{name}'" for name in names) if names else "an object, a closure or a global"
    return InputError(
        f"The model carries state from one step to the next in {where}, where each node cannot "
        "have its own. Keep it in a persistent floating-point buffer of a fixed shape "
        "(register_buffer), and draw random numbers from the global generators."
    )
