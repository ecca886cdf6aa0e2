"""Backpropagation by hand through linear layers and ReLUs, for many nodes at once.

In so small a model, vmap and autograd take longer than the arithmetic.
"""

import torch
from torch import Tensor, nn

from common.learning.layout import Layout
from common.learning.passes import Batch, FastPass, Gradients


def is_perceptron(module: nn.Module) -> bool:
    """Whether it flattens its input, and has a ReLU between any two of its linear layers."""
    if type(module) is not nn.Sequential:
        return False
    kinds = [type(layer) for layer in module]
    hooked = any(
        it._forward_hooks or it._forward_pre_hooks or it._backward_hooks or it._backward_pre_hooks
        for it in module.modules()
    )
    hidden = [nn.Linear, nn.ReLU] * (len(kinds) // 2 - 1)
    return kinds == [nn.Flatten, *hidden, nn.Linear] and not hooked


class PerceptronPass(FastPass):
    """It assumes that each layer trains its own weight and bias. The trial refuses it if not."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__(module, layout, mask_sizes=[], batches=True, tuned=True)

    def gradients(self, rows: Tensor, batch: Batch) -> Gradients:
        if self.bf16:
            return super().gradients(rows, batch)
        if rows.dim() == 1:
            one = batch._replace(inputs=batch.inputs[None], labels=batch.labels[None])
            return Gradients([it[0] for it in self.gradients(rows[None], one).parts], [], rows, [])
        tensors = self._layout.unpack(rows)
        weights, biases = tensors[::2], tensors[1::2]
        # Activations are [nodes, features, examples], for which the products are fastest.
        activations = [batch.inputs.view(*batch.labels.shape, -1).mT]
        for weight, bias in zip(weights, biases, strict=True):
            outputs = torch.baddbmm(bias.unsqueeze(2), weight, activations[-1])
            activations.append(outputs if weight is weights[-1] else outputs.relu_())

        gradient = batch.loss.gradient(activations.pop(), batch.labels) / batch.labels.shape[1]
        parts: list[Tensor] = []
        for weight, inputs in zip(weights[::-1], activations[::-1], strict=True):
            parts[:0] = gradient.bmm(inputs.mT), gradient.sum(2)
            if weight is not weights[0]:
                gradient = torch.ops.aten.threshold_backward(weight.mT.bmm(gradient), inputs, 0)
        return Gradients(parts, [], rows, [])
