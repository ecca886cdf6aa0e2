import io
import logging
import math
import pickle
import random
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords
from torch.testing import assert_close

from common.aggregators import (
    AGGREGATORS,
    ARC,
    MDA,
    NNM,
    Bucketing,
    Bulyan,
    Clip,
    Krum,
    Mean,
    Median,
    SCClip,
    TrimmedMean,
    Zeno,
)
from examples import flower_app
from fl import RobustStrategy
from fl.grid import LocalGrid

MODEL = {"w": np.zeros(3, np.float32), "count": np.int64(0)}
ROBUST = [name for name in AGGREGATORS.builtins if name != "mean"]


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


@pytest.fixture(autouse=True)
def only_warnings(caplog):
    caplog.set_level(logging.WARNING, "flwr")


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


@pytest.mark.parametrize(
    ("metrics", "loss"),
    [
        ({"num-examples": 10**12}, 3),
        ({"num-examples": -60}, 3),
        ({"num-examples": [1, 2]}, 3),
        ({"num-examples": math.nan}, 3),
        ({"extra": 1.0}, 3),
        ({"recall": [9.0]}, 3),
        ({"recall": 9.0}, 3),
        ({"recall": [1e308, -1e308]}, 3),
        ({"loss": math.nan}, 3.5),
        ({"loss": -math.inf}, 3.5),
        ({"loss": 10**400}, 3.5),
        ({"loss": [1.0]}, 3.5),
        ({"loss": 1e308}, (21 + 4 + 3 * 3) / 7),  # clipped at three radii of 3 from the median, 4
    ],
    ids=lambda value: str(value)[:40],
)
def test_one_client_cannot_set_the_metrics(metrics, loss):
    result = serve(RobustStrategy(Median()), node_0_sends(honest(0, metrics=metrics)))
    assert metrics_of(result) == {"loss": pytest.approx(loss), "recall": [0.5, 0.25]}
    assert values(result) == [3] * 3


def test_honest_metrics_are_fedavg_s():
    def reply(node):
        return honest(node, metrics={"loss": 0.1 * node**1.5, "passed": int(node < 2)})

    robust = metrics_of(serve(RobustStrategy(Krum(f=1)), reply))
    plain = serve(FedAvg(), reply).train_metrics_clientapp[1]
    assert robust == {key: pytest.approx(value) for key, value in plain.items()}


def test_f_liars_leave_a_metric_within_the_honest_range():
    def reply(node):
        return honest(node, metrics={"loss": -1e9, "own": 1} if node < 2 else None)

    result = serve(RobustStrategy(TrimmedMean(f=2)), reply, clients=5)
    assert metrics_of(result) == {"loss": 2, "recall": [0.5, 0.25]}


def test_a_user_s_function_gets_records_of_one_form():
    seen = []

    def weighted(records, key):
        seen.append([{name: dict(record) for name, record in r.items()} for r in records])
        return aggregate_metricrecords(records, key)

    lie = honest(0, metrics={"num-examples": 10**12, "loss": 1e30, "recall": [], "extra": 1})
    strategy = RobustStrategy(
        Median(), train_metrics_aggr_fn=weighted, evaluate_metrics_aggr_fn=weighted
    )
    result = serve(strategy, node_0_sends(lie), clients=5)
    expected = [
        {"metrics": {"num-examples": 10, "loss": loss, "recall": [0.5, 0.25]}}
        for loss in (9, 1, 2, 3, 4)
    ]
    assert seen == [expected, expected]
    assert isinstance(seen[0][0]["metrics"]["num-examples"], int)
    assert metrics_of(result)["loss"] == pytest.approx(3.8)


def test_a_value_that_a_user_s_function_fails_on_costs_only_the_metrics(caplog):
    def inverse(records, key):
        return MetricRecord({"inverse": sum(1 / r["metrics"]["loss"] for r in records)})

    result = serve(RobustStrategy(Median(), train_metrics_aggr_fn=inverse), honest)
    assert (values(result), result.train_metrics_clientapp) == ([3] * 3, {})
    assert "ZeroDivisionError" in caplog.text


def test_a_loss_may_refuse_a_client_s_model_but_not_the_server_s():
    def loss(arrays):
        return np.asarray_chkfinite(arrays["w"].numpy()).sum()

    reply = node_0_sends(honest(0, {"w": np.full(3, np.nan)}))
    assert values(serve(RobustStrategy(Zeno(f=1), loss=loss), reply, 5)) == [2.5] * 3
    with pytest.raises(KeyError, match="typo"):
        serve(RobustStrategy(Zeno(f=1), loss=lambda arrays: arrays["typo"]), honest)


@pytest.mark.parametrize("rule", [TrimmedMean(f=1), Median(f=1)])
def test_a_short_round_keeps_the_model_and_warns(rule, caplog):
    failure = node_0_sends(Error(0, "out of memory"))
    result = serve(RobustStrategy(rule), failure, clients=3)
    assert values(result) == [0] * 3
    assert result.train_metrics_clientapp == result.evaluate_metrics_clientapp == {}
    assert "Round 1 keeps the model: 2 usable replies are too few, the rule needs 3" in caplog.text
    assert values(serve(RobustStrategy(rule), failure, clients=4)) == [2] * 3


@pytest.mark.parametrize(
    ("rule", "options", "count"),
    [
        (Krum(f=1), {}, 5),
        (Krum(f=1), {"pre": [Bucketing()]}, 9),
        (Median(f=1), {"pre": [Bucketing()]}, 5),
        (Mean(), {"pre": [NNM(f=2)]}, 5),
        (Krum(f=1), {"min_train_nodes": 6, "min_evaluate_nodes": 6}, 6),
    ],
)
def test_a_small_fraction_samples_as_many_as_the_rule_needs(rule, options, count):
    asked = []

    def reply(node):
        asked.append(node)
        return honest(1)

    strategy = RobustStrategy(rule, fraction_train=0.2, fraction_evaluate=0.2, **options)
    assert values(serve(strategy, reply, clients=10)) == pytest.approx([1] * 3)
    assert len(asked) == 2 * len(set(asked[:count])) == 2 * count


def test_no_more_clients_are_sampled_than_the_rule_can_take(caplog):
    result = serve(RobustStrategy(MDA(f=7), fraction_evaluate=0), lambda _: honest(1), clients=30)
    assert values(result) == pytest.approx([1] * 3)
    assert "Sampling fewer than 30 nodes" in caplog.text


class Dwindling(LocalGrid):
    """Loses a node after each exchange."""

    lost = 0

    def get_node_ids(self):
        return super().get_node_ids()[self.lost :]

    def send_and_receive(self, messages, *, timeout=None):
        self.lost += bool(messages)
        return super().send_and_receive(messages)


def test_nodes_that_die_are_not_waited_for():
    strategy = RobustStrategy(TrimmedMean(f=1), min_available_nodes=4, fraction_evaluate=0)
    result = serve(strategy, honest, 4, rounds=6, grid=Dwindling, timeout=0.1)
    assert (values(result), list(result.train_metrics_clientapp)) == ([2] * 3, [1, 2])


def test_the_wait_for_the_first_nodes_ends():
    with pytest.raises(TimeoutError, match="Only 4 of 5 nodes"):
        serve(RobustStrategy(Krum(f=1)), honest, clients=4, timeout=0.01)


@pytest.mark.parametrize(
    ("rule", "f", "message"),
    [
        (SCClip(tau="ideal"), None, "tau='adaptive' or a number"),
        (Krum(f="oracle"), None, "whole number f"),
        (Krum(), None, "whole number f"),
        (Krum(f=1), 2, "whole number f"),
        (Krum(), 0.2, "whole number f"),
        (Krum(), -1, "whole number f"),
        (MDA(f=10), None, "Lower f"),
    ],
)
def test_what_a_real_server_cannot_run_is_refused(rule, f, message):
    with pytest.raises(ValueError, match=message):
        RobustStrategy(rule, f=f)


@pytest.mark.parametrize("options", [{"pre": [Bucketing()]}, {"fraction_train": 0.5}])
def test_buckets_and_samples_repeat_only_with_a_seed(options):
    updates = np.random.default_rng(0).normal(size=(30, 50))

    def run(seed):
        strategy = RobustStrategy(Median(), seed=seed, fraction_evaluate=0, **options)
        return values(serve(strategy, lambda i: content({"w": updates[i]}), 30, {"w": updates[0]}))

    assert run(1) == run(1) != run(2)
    assert run(None) != run(None)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("name", AGGREGATORS.builtins)
def test_every_rule_serves_in_the_model_s_precision(name, dtype, tolerance):
    updates = dtype(10.1 + 0.1 * np.random.default_rng(0).normal(size=(7, 6)))
    start = np.full(6, 10, dtype)
    result = serve(
        any_rule(name, fraction_evaluate=0, seed=0),
        lambda node: content({"w": updates[node].reshape(2, 3)}),
        model={"w": start.reshape(2, 3)},
    )
    expected = AGGREGATORS.builtins[name](f=1)(
        torch.tensor(updates),
        own=torch.tensor(start) + (name == "fltrust"),
        start=torch.tensor(start),
        losses=lambda models: (models - 10.1).abs().amax(1),
    )
    actual = torch.tensor(result.arrays["w"].numpy())
    assert_close(actual, expected.view(2, 3), rtol=0, atol=tolerance)


@pytest.mark.parametrize("pre", [NNM(), Bucketing(), Clip(), ARC()])
def test_pre_aggregators_keep_float64_s_precision(pre):
    reply = content({"w": [1 + 1e-12]})
    result = serve(RobustStrategy(Median(f=1), [pre]), lambda _: reply, model={"w": [1.0]})
    assert values(result) == pytest.approx([1 + 1e-12], rel=0, abs=1e-15)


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


def test_the_benchmark_s_mean_is_still_given_nan(tiny):
    assert tiny.models("fl", attack="non_finite", aggregator="mean", rounds=1).isnan().all()


def test_the_example_app_outvotes_a_liar():
    torch.manual_seed(0)
    context = Context(1, 0, {}, RecordDict(), {})
    flower_app.server(LocalGrid(flower_app.client, 5), context)
    assert_close(
        context.state["model"].to_torch_state_dict()["weight"], torch.ones(1, 3), atol=0.05, rtol=0
    )
