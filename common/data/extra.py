"""More inputs for a dataset that is already loaded, coded and scaled as its own."""

import numpy as np
import torch
from torch import Tensor

from common.data.dataset import Dataset
from common.data.own import Arrays, Images
from common.data.public import FashionMnist
from common.data.scaling import are_pixels
from common.data.source import Examples, held_out
from common.errors import InputError, NotApplicable
from common.inputs import paths_in

_TROUSERS, _FASHION_SHAPE = 1, (1, 28, 28)
_TEST_FRACTION = 0.2


def read_extra(data: Dataset, name: str) -> tuple[Tensor, Tensor]:
    """Training and test inputs from a file, a folder or `trousers`. Their labels are ignored."""
    examples = _trousers(data) if name == "trousers" else _from_file(data, name)
    inputs, is_test = examples.inputs, examples.is_test
    if is_test is None:
        everything = np.ones(len(inputs), bool)
        is_test = held_out(np.zeros(len(inputs), int), everything, _TEST_FRACTION, "test")
    if is_test.all() or not is_test.any():
        raise InputError(f"{name} leaves no training or no test examples. Add more.")
    if inputs.shape[1:] != data.shape:
        raise NotApplicable(
            f"The examples of {name} have the shape {list(inputs.shape[1:])}, "
            f"but the dataset's have {list(data.shape)}."
        )
    if data.scaling is None:
        if inputs.dtype.kind not in "iu" or inputs.itemsize > data.train.inputs.itemsize:
            raise NotApplicable(
                f"The model takes {data.train.inputs.dtype}, but {name} holds {inputs.dtype}."
            )
        tensor = torch.from_numpy(inputs.astype(np.int64))
    else:
        if are_pixels(inputs) != data.scaling.of_pixels:
            raise NotApplicable(
                f"Only one of {name} and the dataset holds pixels as bytes, so their units "
                "may differ. Save both alike."
            )
        tensor = data.scaling(inputs)
    tensor = tensor.to(data.train.inputs)
    return tensor[np.flatnonzero(~is_test)], tensor[np.flatnonzero(is_test)]


def _trousers(data: Dataset) -> Examples:
    if data.shape != _FASHION_SHAPE:  # before any download
        raise NotApplicable(
            f"Fashion-MNIST's trousers have the shape {list(_FASHION_SHAPE)}, "
            f"but the dataset's examples have {list(data.shape)}."
        )
    if isinstance(data.source, FashionMnist):
        raise NotApplicable("Trousers are not rare in Fashion-MNIST. Choose other inputs.")
    fashion = FashionMnist(root=getattr(data.source, "root", None)).read()
    assert fashion.is_test is not None
    chosen = fashion.labels == _TROUSERS
    return Examples(fashion.inputs[chosen], fashion.labels[chosen], fashion.is_test[chosen])


def _from_file(data: Dataset, name: str) -> Examples:
    path = next(paths_in(name), None)  # so that only what the run's identity covers is read
    if path is None:
        raise InputError(f"There is no file {name}. Name a folder with a slash, as ./{name}.")
    if path.is_dir():
        return Images(path=str(path), size=getattr(data.source, "size", None)).read()
    if data.coding:
        from common.data.columns import read_rows  # pandas is slow to import

        unknown: list[str] = []
        inputs = read_rows(path, data.coding, unknown)
        if unknown:
            raise InputError(f"{path}: {unknown[0]}")
        return Examples(inputs, np.zeros(len(inputs)))
    return Arrays(path=str(path)).read()
