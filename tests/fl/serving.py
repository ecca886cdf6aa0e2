"""A Flower server with RobustStrategy, and clients that reply as a test says."""

import io

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from common.aggregators import (
    AGGREGATORS,
)
from fl import RobustStrategy
from fl.grid import LocalGrid

MODEL = {"w": np.zeros(3, np.float32), "count": np.int64(0)}


def record(arrays):
    return ArrayRecord(
        {k: v if isinstance(v, Array) else Array(np.asarray(v)) for k, v in arrays.items()}
    )


def content(arrays, metrics=None):
    metrics = {"num-examples": 10} | (metrics or {})
    return RecordDict({"arrays": record(arrays), "metrics": MetricRecord(metrics)})


def honest(node, arrays=None, metrics=None):
    """Node i sends weights of i and a loss of i, but for the given changes."""
    return content(
        {"w": np.full(3, node, np.float32), "count": np.int64(3)} | (arrays or {}),
        {"loss": float(node), "recall": [0.5, 0.25]} | (metrics or {}),
    )


def node_0_sends(reply):
    return lambda node: honest(node) if node else reply


def serve(strategy, reply_of, clients=7, model=MODEL, rounds=1, grid=LocalGrid, **options):
    """Flower's whole loop, in which each node trains and evaluates by `reply_of(node)`."""
    app = ClientApp()

    def answer(message, context):
        return Message(reply_of(context.node_config["partition-id"]), reply_to=message)

    app.train()(answer)
    app.evaluate()(answer)
    return strategy.start(grid(app, clients), record(model), rounds, **options)


def metrics_of(result):
    """Of the first round, in which training and evaluation got the same replies."""
    assert dict(result.train_metrics_clientapp[1]) == dict(result.evaluate_metrics_clientapp[1])
    return dict(result.train_metrics_clientapp[1])


def values(result, key="w"):
    return result.arrays[key].numpy().tolist()


def npy(descr="<f4", shape=(3,), data=bytes(12)):
    """An array that declares itself as the model's `w`, whatever its header says."""
    file = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return Array("float32", (3,), "numpy.ndarray", file.getvalue() + data)


def any_rule(name, **options):
    return RobustStrategy(
        AGGREGATORS.builtins[name](f=1),
        loss=lambda arrays: float(np.abs(arrays["w"].numpy() - 10.1).max()),
        train_on_root=lambda arrays: record({k: v.numpy() + 1 for k, v in arrays.items()}),
        **options,
    )
