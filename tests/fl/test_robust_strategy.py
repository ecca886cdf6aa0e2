import numpy as np
import pytest
import torch
from flwr.app import Context, Error, RecordDict
from torch.testing import assert_close

from common.aggregators import (
    AGGREGATORS,
    ARC,
    MDA,
    NNM,
    Bucketing,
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
from tests.fl.serving import any_rule, content, honest, node_0_sends, serve, values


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


def test_the_benchmark_s_mean_is_still_given_nan(tiny):
    assert tiny.models("fl", attack="non_finite", aggregator="mean", rounds=1).isnan().all()


def test_the_example_app_outvotes_a_liar():
    torch.manual_seed(0)
    context = Context(1, 0, {}, RecordDict(), {})
    flower_app.server(LocalGrid(flower_app.client, 5), context)
    assert_close(
        context.state["model"].to_torch_state_dict()["weight"], torch.ones(1, 3), atol=0.05, rtol=0
    )
