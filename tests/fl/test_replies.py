"""No reply, however malformed, harms RobustStrategy's model."""

import math
import pickle
import random
import sys
import tracemalloc

import numpy as np
import pytest
from flwr.app import Array, Error, MetricRecord, RecordDict

from common.aggregators import (
    AGGREGATORS,
    ARC,
    NNM,
    Bucketing,
    Bulyan,
    Krum,
    Mean,
    Median,
    TrimmedMean,
)
from fl import RobustStrategy
from fl.grid import LocalGrid
from tests.fl.serving import (
    MODEL,
    any_rule,
    content,
    honest,
    metrics_of,
    node_0_sends,
    npy,
    record,
    serve,
    values,
)

ROBUST = [name for name in AGGREGATORS.builtins if name != "mean"]


MALFORMED = {
    "no records": RecordDict(),
    "no ArrayRecord": RecordDict({"arrays": MetricRecord({"w": 1, "count": 1})}),
    "missing array": content({"w": np.zeros(3)}),
    "renamed array": content({"v": np.zeros(3), "count": 3}),
    "other shape": honest(0, {"w": np.zeros((3, 1))}),
    "strings": honest(0, {"w": ["a", "b", "c"]}),
    "complex": honest(0, {"w": np.zeros(3, complex)}),
    "bfloat16": honest(0, {"w": Array("bfloat16", (3,), "numpy.ndarray", bytes(6))}),
    "foreign stype": honest(0, {"w": Array("float32", (3,), "torch", npy().data)}),
    "no bytes": honest(0, {"w": Array("float32", (3,), "numpy.ndarray", b"")}),
    "truncated": honest(0, {"w": npy(data=bytes(8))}),
    "too long": honest(0, {"w": npy(data=bytes(16))}),
    "huge header": honest(0, {"w": npy(shape=(10**12,))}),
    "other type in header": honest(0, {"w": npy("<i4")}),
    "pickle": honest(0, {"w": npy("|O", data=pickle.dumps(np.zeros(3)))}),
    "NaN for an integer": honest(0, {"count": np.nan}),
    "too large for an integer": honest(0, {"count": 2.0**63}),
}


@pytest.mark.parametrize("kind", MALFORMED)
def test_a_malformed_reply_is_left_out_even_of_the_mean(kind, caplog):
    result = serve(RobustStrategy(Mean()), node_0_sends(MALFORMED[kind]), clients=5)
    assert (values(result), values(result, "count")) == ([2.5] * 3, 3)
    assert dict(result.train_metrics_clientapp[1]) == {"loss": 2.5, "recall": [0.5, 0.25]}
    assert "is malformed" in caplog.text


def test_a_header_allocates_nothing():
    reply = honest(0, {"w": npy(shape=(10**8,))})
    tracemalloc.start()
    try:
        serve(RobustStrategy(Mean()), node_0_sends(reply))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.parametrize(
    ("rule", "pre", "clients"),
    [
        (TrimmedMean(f=1), [], 3),
        (Krum(f=1), [], 5),
        (Krum(f=0), [], 3),
        (Bulyan(f=1), [], 7),
        (Mean(), [NNM(f=1)], 3),
        (TrimmedMean(f=1), [Bucketing()], 5),
    ],
)
def test_a_malformed_reply_at_the_minimum_does_not_freeze_training(rule, pre, clients):
    strategy = RobustStrategy(rule, pre)
    assert strategy.min_train_nodes == clients
    result = serve(strategy, node_0_sends(RecordDict()), clients)
    assert all(1 <= value <= clients - 1 for value in values(result))


def test_a_liar_is_not_left_alone_with_the_model_by_malformed_replies():
    result = serve(
        RobustStrategy(TrimmedMean(f=1)), lambda node: RecordDict() if node else honest(99), 3
    )
    assert values(result) == [0, 0, 0]


@pytest.mark.parametrize(
    "reply",
    [
        honest(0, {"extra": np.ones(9)}),
        RecordDict({"a": record({"w": np.ones(3), "count": 9}), **honest(0)}),
        RecordDict({"model": honest(0)["arrays"]}),
        honest(0, {"w": np.zeros(3, np.float16), "count": np.float32(3)}),
        honest(0, {"w": np.zeros(3, ">f8"), "count": np.uint8(3)}),
    ],
    ids=["extra array", "extra record", "renamed record, no metrics", "narrower", "wider"],
)
def test_a_reply_that_holds_the_model_counts(reply):
    result = serve(RobustStrategy(Mean()), node_0_sends(reply), clients=4)
    assert values(result) == [1.5] * 3
    assert [array.dtype for array in result.arrays.values()] == ["float32", "int64"]


def test_odd_layouts_are_read_as_numpy_reads_them():
    columns = np.arange(6.0).reshape(3, 2).T
    one = Array("float64", (True,), "numpy.ndarray", Array(np.ones(1)).data)
    model = {"w": np.zeros((2, 3)), "one": np.zeros(1), "empty": np.zeros((0, 2))}
    reply = content(model | {"w": columns, "one": one})
    result = serve(RobustStrategy(Median()), lambda _: reply, model=model)
    assert (values(result), values(result, "one")) == (columns.tolist(), [1])


def test_a_model_of_other_things_than_real_numbers_is_refused():
    with pytest.raises(ValueError, match="array 'names'"):
        serve(RobustStrategy(Median()), honest, model={"names": ["a"]})


def test_repeated_replies_count_once():
    class Repeating(LocalGrid):
        def send_and_receive(self, messages, *, timeout=None):
            replies = super().send_and_receive(messages)
            return replies + [replies[0]] * 9

    result = serve(RobustStrategy(Median()), honest, grid=Repeating)
    assert (values(result), metrics_of(result)["loss"]) == ([3] * 3, 3)


@pytest.mark.parametrize("clients", [3, 4])
@pytest.mark.parametrize("lie", [-(2**63), 2**63 - 1])
def test_integers_and_booleans_take_their_exact_median(clients, lie):
    def reply(node):
        return content({"count": 2**62 + 1 if node else lie, "mask": [node > 0, node == 0]})

    model = {"count": 0, "mask": [False, True]}
    result = serve(RobustStrategy(Krum(f=0)), reply, clients, model)
    assert (values(result, "count"), values(result, "mask")) == (2**62 + 1, [True, False])


def test_a_variance_stays_valid():
    sent = np.float32([2, -1e-7, -1e-3, np.nan, np.inf])
    model = {"bn.running_var": np.full(5, 7, np.float32), "bn.running_mean": np.zeros(1)}
    reply = content({"bn.running_var": sent, "bn.running_mean": [-1.0]})
    result = serve(RobustStrategy(Mean()), lambda _: reply, 2, model)
    assert values(result, "bn.running_var") == [2, 0, 7, 7, 7]
    assert values(result, "bn.running_mean") == [-1]


def arbitrary_array(rng, shape):
    if rng.random() < 0.1:
        shape = rng.choice([(), (0,), (1,), (3, 1), (4,)])
    wild = [math.nan, math.inf, -math.inf, 1e308, -1e153, 3e38, 1e19, -(2.0**63), 1e3, 0]
    numbers = rng.choices(rng.sample(wild, rng.choice([1, 3])), k=math.prod(shape))
    dtype = rng.choice(["f4", "f8"] * 6 + ["f2", ">f4", "i8", "u8", "?", "c8", "U3", "M8[s]"])
    with np.errstate(all="ignore"):
        array = Array(np.array(numbers, float).reshape(shape).astype(dtype))
    cut = rng.randrange(len(array.data))
    damage = [
        ("data", array.data[:cut]),
        ("data", array.data[:cut] + rng.randbytes(1) + array.data[cut + 1 :]),
        ("data", npy(rng.choice(["|O", "<f4", "(9999999,)f8"]), (10**15, -1)).data),
        ("dtype", rng.choice(["", "object", "bfloat16", "int32", "f4,f4"])),
        ("shape", (-1,)),
        ("stype", "pickle"),
    ]
    if rng.random() < 0.2:
        setattr(array, *rng.choice(damage))
    return array


def arbitrary_reply(rng):
    if rng.random() < 0.05:
        return Error(rng.randrange(9), "%s %d \n" * rng.randrange(999))

    def metric():
        number = rng.choice([math.nan, math.inf, 1e308, -1e308, 10**12, -(10**400), 0, -70, 0.5])
        return [number] * rng.randrange(4) if rng.random() < 0.3 else number

    def some(*names):
        """Mostly the expected names, and sometimes another."""
        return [name for name in names if rng.random() < 0.95] + rng.choice([[], [], ["", "%s"]])

    reply = RecordDict()
    for name in some("metrics"):
        reply[name] = MetricRecord({k: metric() for k in some("num-examples", "loss", "recall")})
    for name in some("arrays"):
        arrays = {key: arbitrary_array(rng, (3,)) for key in some("w")}
        for key in some("count"):
            arrays[key] = arbitrary_array(rng, ()) if rng.random() < 0.3 else rng.getrandbits(63)
        reply[name or "model"] = record(arrays)
    return reply


# These rules let a lie pull by their radius over n, or step as far as the trusted update.
REACH = {"scclip": 0.35, "centered_clipping": 0.35, "balance": 1.8, "fltrust": 1.7}
REACH |= dict.fromkeys(["foolsgold", "rlr"], sys.float_info.max)  # they only keep the model finite


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ROBUST)
def test_no_reply_of_one_client_breaks_a_robust_rule(name, trials=20):
    rng = random.Random(name)
    for trial in range(trials):
        pre = rng.choice([[], [], [NNM()], [ARC()]])
        strategy = any_rule(name, pre=pre, seed=trial)
        liar, lie = rng.randrange(3), arbitrary_reply(rng)
        clients = max(3, strategy.min_train_nodes) + (isinstance(lie, Error) or rng.randrange(3))
        replies = [honest(i, {"w": 10.1 + np.sin([i, 2 * i, 3 * i]) / 99}) for i in range(clients)]
        replies[liar] = lie
        model = MODEL | {"w": np.full(3, 10, rng.choice([np.float32, np.float64]))}

        result = serve(strategy, replies.__getitem__, clients, model)

        reach = REACH.get(name, 0.08)
        assert values(result) == pytest.approx([10.1] * 3, abs=reach), trial
        assert values(result, "count") == 3, trial
        losses = [node for node in range(clients) if node != liar]
        for metrics in (result.train_metrics_clientapp[1], result.evaluate_metrics_clientapp[1]):
            assert min(losses) <= metrics["loss"] <= max(losses), trial
            assert dict(metrics) == {"loss": metrics["loss"], "recall": [0.5, 0.25]}, trial
