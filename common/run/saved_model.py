"""Using a saved model on new examples, without the data that it was trained on."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.torch
import torch
import yaml
from torch import Tensor, nn

from common.config import Choice
from common.data import Dataset
from common.data.own import Images, channels_first
from common.data.scaling import Scaling, are_pixels
from common.errors import InputError, listing, unknown
from common.learning.models import MODELS, build_module
from common.learning.objectives import as_logits
from common.learning.passes import evaluate
from common.store.results import DESCRIPTION, Result, model_file, read_result, require_whole

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("fldl")

_EXAMPLES_AT_ONCE = 256


def description_of(data: Dataset) -> dict[str, Any]:
    """All but the weights that it takes to use a model trained on that data."""
    scaling = data.scaling and {k: np.asarray(v).tolist() for k, v in vars(data.scaling).items()}
    return {
        "shape": data.shape,
        "classes": data.classes,
        "label_mean": data.label_moments[0],
        "label_std": data.label_moments[1],
        "scaling": scaling,
        "table": data.coding,
        "image_size": getattr(data.source, "size", None),
    }


def predict(
    run: Result | str | Path, examples: Any, *, node: str | None = None, model: Any = None
) -> pd.DataFrame:
    """A `prediction` for each example, and each class's probability under its name.

    `run` is a result or its folder. `examples` are a table's file or a DataFrame, an array, or a
    list of image files. `node` chooses among the models of a DL run. `model` replaces the plug-in
    that the run names, for one that has moved or was passed as an object.
    """
    import pandas as pd

    result = run if isinstance(run, Result) else read_result(Path(run).expanduser())
    if result is None or DESCRIPTION not in result.summary.get("checksums", ()):
        raise InputError("That is no run with saved models. Run it with save_models=true.")
    weights = _weights_file(result, node)
    require_whole(result, [DESCRIPTION, weights, "config.yaml"])
    about = json.loads((result.folder / DESCRIPTION).read_bytes())
    module, classes = _module(result, about, model), about["classes"]
    module.load_state_dict(safetensors.torch.load_file(result.folder / weights))

    batches = _inputs(examples, about).split(_EXAMPLES_AT_ONCE)
    outputs = torch.cat([evaluate(module, batch) for batch in batches]).double()
    index = examples.index if isinstance(examples, pd.DataFrame) else None
    if not classes:
        values = outputs[:, 0].numpy() * about["label_std"] + about["label_mean"]
        return pd.DataFrame({"prediction": values}, index)
    probabilities = as_logits(outputs).softmax(1).numpy()
    table = pd.DataFrame(probabilities, index, classes)
    table.insert(0, "prediction", np.array(classes)[probabilities.argmax(1)], allow_duplicates=True)
    return table


def _weights_file(result: Result, node: str | None) -> str:
    files = {name: model_file(name) for name in result.summary["score_by_node"]}
    if node is None and len({result.summary["checksums"][it] for it in files.values()}) > 1:
        raise InputError(f"The nodes' models differ. Choose one with node=: {listing(files)}.")
    if node is not None and str(node) not in files:
        raise unknown("honest node", node, files)
    return next(iter(files.values())) if node is None else files[str(node)]


def _module(result: Result, about: Mapping[str, Any], model: Any) -> nn.Module:
    choice = yaml.safe_load((result.folder / "config.yaml").read_bytes())["model"]
    chosen = MODELS.choose(Choice(**choice | ({} if model is None else {"name": model})))
    return build_module(chosen, tuple(about["shape"]), len(about["classes"]) or 1, seed=0).float()


def _inputs(examples: Any, about: Mapping[str, Any]) -> Tensor:
    if about["table"]:
        from common.data.columns import read_rows  # pandas is slow to import

        unknown: list[str] = []
        inputs = read_rows(examples, about["table"], unknown)
        for note in unknown:
            log.warning("%s It counts as missing.", note)
    elif isinstance(examples, list | tuple) and all(isinstance(it, str | Path) for it in examples):
        inputs = Images(path="", size=about["image_size"]).pixels(list(map(Path, examples)))
        inputs = inputs.repeat(about["shape"][0], 1) if inputs.shape[1] == 1 else inputs
    else:
        inputs = channels_first(np.asarray(examples))
    if list(inputs.shape[1:]) != about["shape"]:
        raise InputError(
            f"The model takes examples of shape {about['shape']}, not {list(inputs.shape[1:])}."
        )
    if about["scaling"] is None:
        return torch.from_numpy(inputs.astype(np.int64, casting="same_kind"))
    shift, factor, of_pixels = (about["scaling"][key] for key in ("shift", "factor", "of_pixels"))
    if of_pixels != are_pixels(inputs):
        raise InputError(f"Images must be {'bytes' if of_pixels else 'floats'}, as in training.")
    return Scaling(np.array(shift), np.array(factor), of_pixels)(inputs)
