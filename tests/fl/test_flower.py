import numpy as np
import pytest
import torch
from flwr.app import Array
from flwr.serverapp.strategy import FedAvg
from torch.testing import assert_close

from common.errors import InputError, NotApplicable
from fl.flower_strategies import STRATEGIES
from fl.records import from_array, to_array


@pytest.mark.parametrize(
    ("strategy", "rule"),
    [
        ("fedavg", "mean"),
        ("fedmedian", "median"),
        ("fedtrimmedavg", "trimmed_mean"),
        ("krum", "krum"),
        ("multikrum", "multi_krum"),
    ],
)
@pytest.mark.parametrize("attack", ["none", "alie"])
def test_flower_s_own_strategies_agree_with_the_shared_rules(tiny, strategy, rule, attack):
    settings = {"attack": attack, "dataset__validation": 6 / 1438}  # leaves shards of equal size
    assert_close(
        tiny.models("fl", strategy=strategy, **settings),
        tiny.models("fl", aggregator=rule, **settings),
    )


@pytest.mark.parametrize(
    "strategy",
    ["fedavgm", "fedadam", "bulyan", {"_target_": "flwr.serverapp.strategy.FedYogi", "eta": 0.003}],
)
def test_other_strategies_learn_and_are_not_fedavg(tiny, strategy):
    settings = {"partition": "iid", "rounds": 100, "eval__every": 100, "attack": "noisy"}
    result = tiny.run("fl", strategy=strategy, **settings)
    assert result.summary["accuracy_mean"] > 0.7
    assert result.summary["loss"] != pytest.approx(
        tiny.run("fl", strategy="fedavg", **settings).summary["loss"], rel=1e-3
    )


def test_a_claimed_size_takes_over_fedavg_but_not_the_shared_mean(tiny):
    settings = {"attack": "sign_flip", "epsilon": 0, "rounds": 1}
    assert (
        tiny.models("fl", strategy="fedavg", adversary__claimed_examples=10**9, **settings).norm()
        < 1e-4
    )
    assert torch.equal(
        tiny.models("fl", adversary__claimed_examples=10**9, **settings),
        tiny.models("fl", **settings),
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"strategy": "bulyan", "adversary__count": 2},
            r"the server has 9 inputs .* strategy=bulyan needs at least 4f \+ 3 = 11",
        ),
        ({"strategy": "krum", "strategy__num_malicious_nodes": 4}, r"2f \+ 3 = 11"),
        ({"strategy": "fedmedian", "attack": "non_finite"}, "pass NaN on"),
        ({"strategy": "fedtrimmedavg", "strategy__beta": 0.1}, r"int\(0.1 x 9\) = 0"),
        ({"strategy": lambda: FedAvg(fraction_train=0.5)}, "set network.participation"),
        ({"strategy": "flwr.serverapp.strategy.FedProx"}, "own client code"),
    ],
)
def test_silent_failures_become_refusals(tiny, settings, message):
    with pytest.raises(NotApplicable, match=message):
        tiny.run("fl", **settings)


def test_a_strategy_that_would_wait_forever_is_refused(tiny):
    with pytest.raises(InputError, match="clients"):
        tiny.run("fl", strategy="fedavg", strategy__min_available_nodes=20)


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES.builtins if name != "shared"])
def test_the_adaptive_attack_queries_flower_s_strategies_too(tiny, strategy):
    settings = {"strategy": strategy, "rounds": 2}
    assert (
        tiny.models("fl", attack="adaptive", **settings) - tiny.models("fl", **settings)
    ).norm() > 1e-3


@pytest.mark.parametrize(
    "values",
    [
        np.arange(6.0).reshape(2, 3),
        np.arange(6.0).reshape(2, 3).T,
        np.array(3),
        np.float32([1, np.nan]),
    ],
)
def test_records_are_flower_s_wire_format(values):
    np.testing.assert_array_equal(to_array(values).numpy(), values, strict=True)
    np.testing.assert_array_equal(from_array(Array(values)), values, strict=True)
