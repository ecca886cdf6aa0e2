import math

import pytest
from flwr.app import MetricRecord
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from common.aggregators import (
    Krum,
    Median,
    TrimmedMean,
)
from fl import RobustStrategy
from tests.fl.serving import honest, metrics_of, node_0_sends, serve, values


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
