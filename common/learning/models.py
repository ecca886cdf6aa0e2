"""The built-in models. Like a plug-in, each is a function of the data's `shape` and `classes`."""

import copy
import math
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from common.catalog import Catalog, Chosen
from common.errors import InputError
from common.inputs import digest_of
from common.learning.module_state import bytes_of, leaves, state_of
from common.streams import seeded_globals

Width = Annotated[int, Field(ge=1, le=16_384)]


def cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The paper's network: 1,199,882 parameters on MNIST."""
    channels, height, width = _image(shape, "cnn")
    return nn.Sequential(
        nn.Conv2d(channels, 32, 3),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, 3),
        nn.MaxPool2d(2),
        nn.Dropout2d(0.25),
        nn.Flatten(),
        nn.Linear(64 * ((height - 4) // 2) * ((width - 4) // 2), 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, classes),
    )


def linear(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Softmax regression."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))


def mlp(shape: tuple[int, ...], classes: int, hidden: Width = 100) -> nn.Module:
    """One hidden layer."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), hidden), nn.ReLU(), nn.Linear(hidden, classes)
    )


def resnet(
    shape: tuple[int, ...], classes: int, blocks: Annotated[int, Field(ge=1, le=200)] = 1
) -> nn.Module:
    """He et al.'s CIFAR network of depth 6 * blocks + 2, with BatchNorm."""
    widths = [16] + [width for width in (16, 32, 64) for _ in range(blocks)]
    return nn.Sequential(
        _normalised_conv(_image(shape, "resnet")[0], 16, 3, 1),
        nn.ReLU(inplace=True),
        *map(_Residual, widths[:-1], widths[1:], strict=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, classes),
    )


class _Residual(nn.Module):
    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        stride = wide // narrow
        self.body = nn.Sequential(
            _normalised_conv(narrow, wide, 3, stride),
            nn.ReLU(inplace=True),
            _normalised_conv(wide, wide, 3, 1),
        )
        self.skip = nn.Identity() if stride == 1 else _normalised_conv(narrow, wide, 1, stride)

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.body(inputs) + self.skip(inputs)).relu_()


def _normalised_conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _image(shape: tuple[int, ...], model: str) -> tuple[int, ...]:
    if len(shape) != 3 or min(shape[1:]) < 6:
        raise InputError(
            f"model={model} needs images of at least 6x6 pixels, but the examples have shape "
            f"{list(shape)}. Use model=mlp, model=linear or your own."
        )
    return shape


MODELS = Catalog(
    "model",
    {"cnn": cnn, "linear": linear, "mlp": mlp, "resnet": resnet},
    supplied=frozenset({"shape", "classes"}),
    takes_plugins=True,
)


def build_module(model: Chosen, shape: tuple[int, ...], classes: int, seed: int) -> nn.Module:
    if isinstance(model.target, nn.Module):
        return _copy_with_hooks(model.target)
    with seeded_globals(seed, "model"):
        module = model.call_with(shape=shape, classes=classes)
    if not isinstance(module, nn.Module):
        raise InputError(f"model={model.name} must return an nn.Module, not {type(module)}.")
    return module


def loaded_weights_digest(model: Chosen, shape: tuple[int, ...], classes: int) -> str:
    """Of all in the module that does not depend on the seed, wherever it was read from."""
    first, second = (state_of(build_module(model, shape, classes, seed)) for seed in (0, 1))

    def shared(a: Any, b: Any) -> str | memoryview:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return repr(a) if a == b else ""
        if is_lazy(a) or a.shape != b.shape:
            return ""
        return bytes_of(a.to_dense().where(a.to_dense() == b.to_dense(), 0))

    names = [name for name in first if name in second]
    return digest_of(
        part
        for name in names
        for part in map(shared, leaves(first[name]), leaves(second[name]), strict=False)
    )


def _copy_with_hooks(module: nn.Module) -> nn.Module:
    """deepcopy drops the hooks on gradients."""
    copied = copy.deepcopy(module)
    for theirs, ours in zip(module.parameters(), copied.parameters(), strict=True):
        for hook in (theirs._backward_hooks or {}).values():
            ours.register_hook(hook)
    return copied
