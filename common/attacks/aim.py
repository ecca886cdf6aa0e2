"""The direction in which to push a model, so that it scores worst when training ends."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from common.attacks.base import Scene, View
from common.network.node_memory import SHARED

_TWIN_DISTANCE = 0.01  # of the model's length: training answers linearly, and above rounding


@dataclass(frozen=True)
class Aim:
    scene: Scene
    sharpness: float
    shrinking: float
    memory: int
    effort: int

    def immediate(self, view: View) -> Tensor:
        """[1, d] the step that most lowers the score of the honest nodes' mean model now."""
        model = view.updates.mean(0, keepdim=True)
        return self._with_shrinking(self._step_down(view, model, 1), model)

    def lasting(self, view: View) -> Tensor:
        """[1, d] the part of such steps that honest training does not undo.

        The steps add up to an offset. In each round the model, and a twin a little way along that
        offset, train on the same batches, and the offset changes as their difference does. So it
        fades where the loss is steep, and grows where it is flat. This differentiates through the
        training, by finite differences.
        """
        model, memory = view.updates.mean(0, keepdim=True), view.memory.of(SHARED)
        if memory.get("aimed in") != view.honest.round:  # one aim for all, and for all calls
            offset, size = memory.get("offset", torch.zeros_like(model)), self._batches_a_step()
            distance = _TWIN_DISTANCE * model.norm().clamp_min(1)
            trained, twin = view.trained(
                torch.cat([model, model + distance * normalize(offset)]), batches=size
            )
            # Towards the end there is less time to undo anything, and only the latest counts.
            left = max(1, self.scene.rounds.stop - view.honest.round)
            kept = (1 - 1 / min(self.memory, left)) * offset.norm()
            # It may not grow: where the loss curves down it would, whatever the score does.
            response = (twin - trained) / torch.dist(twin, trained).maximum(distance)
            offset = kept * response + self._step_down(view, model, size)
            memory |= {"offset": offset.nan_to_num_(0, 0, 0), "aimed in": view.honest.round}
        return self._with_shrinking(memory["offset"], model)

    def _batches_a_step(self) -> int:
        """Noise in the aim wastes the push, so it takes more examples where they are cheap."""
        model = self.scene.model
        if model.fast and model.fast.needs_the_trial_s_batch:
            return 1
        return self.effort * (4 if model.batches else 2)

    def _step_down(self, view: View, model: Tensor, batches: int) -> Tensor:
        score = partial(self.scene.model.objective.smooth_score, sharpness=self.sharpness)
        return view.trained(model, loss=score, batches=batches) - model

    def _with_shrinking(self, step: Tensor, model: Tensor) -> Tensor:
        """Erasing what is learnt lowers every margin."""
        aim = normalize(step)
        return aim.sub_(normalize(model), alpha=self.shrinking) if self.shrinking else aim
