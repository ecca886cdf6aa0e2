import dataclasses
import functools

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy.fedtrimmedavg import trim_mean
from flwr.serverapp.strategy.multikrum import select_multikrum

from common import aggregators
from common.aggregators import AGGREGATORS, ARC, NNM, Bucketing, Clip, check_aggregator
from common.aggregators.defence import Defence
from common.aggregators.geometry import Pool
from common.network.exchange import Exchange
from common.network.messages import Messages
from tests.common.aggregators import definitions

RULES = list(AGGREGATORS.builtins)
ROBUST = [name for name in RULES if name != "mean"]


def random_case(seed, n, f, d, server, spread=0.3):
    """Values that float32 holds exactly, so that both sides start from the same numbers."""
    rng = np.random.default_rng(seed)
    start = rng.normal(size=d) * (0.05 if spread < 1e-3 else 1)
    steps = (rng.normal(size=d) + rng.normal(size=(n, d)) * rng.uniform(0.5, 2, (n, 1))) * spread
    x, start = (np.float32(values).astype(float) for values in (start + steps, start))
    me = None if server else int(rng.integers(n))
    own = np.float32(start + steps.mean(0) / 2).astype(float) if server else x[me]
    weights = rng.uniform(0.5, 1.5, n)
    return definitions.Case(x, weights / weights.sum(), own, start, me, f)


def tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def aggregate(rule, case):
    def losses(models):
        return torch.tensor([case.loss(model) for model in models.double().numpy()]).nan_to_num(
            np.inf
        )

    weights = torch.tensor(case.w)
    own, start = tensor(case.own), tensor(case.start)
    return (
        rule(tensor(case.x), own=own, start=start, weights=weights, losses=losses).double().numpy()
    )


def assert_matches(name, case, **options):
    result = aggregate(AGGREGATORS.builtins[name](f=case.f, **options), case)
    expected = getattr(definitions, name)(case, **options)
    spread = np.linalg.norm(case.x[0] - case.x[1])
    # Beside float32's rounding of the models, the error must be far below the inputs' spread.
    assert np.linalg.norm(result - expected) < 1e-4 * spread + 2e-7 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("server", [False, True])
def test_rule_matches_its_definition(name, server):
    for seed, (n, f) in enumerate([(7, 1), (8, 1), (9, 1), (11, 2), (12, 2), (15, 3), (45, 2)]):
        assert_matches(name, random_case(seed, n, f, 40, server))


@functools.cache
def close_models():
    return random_case(0, 7, 1, 1_200_000, server=False, spread=1e-5)


@pytest.mark.parametrize("name", RULES)
def test_rule_tells_apart_large_models_that_are_1e5_apart(name):
    case = close_models()
    if name in ("meamed", "bulyan"):  # ties between two equally near values may go either way
        result = aggregate(AGGREGATORS.builtins[name](f=1), case)
        assert np.mean(np.abs(result - getattr(definitions, name)(case)) > 1e-7) < 0.002
    else:
        options = {
            "scclip": {"tau": 0.01},
            "centered_clipping": {"tau": 0.015},
            "balance": {"gamma": 4e-4},
        }
        assert_matches(name, case, **options.get(name, {}))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("scclip", {"tau": "adaptive"}),
        ("scclip", {"tau": 3.0}),
        ("centered_clipping", {"iterations": 3}),
        ("balance", {"gamma": 0.55}),
        ("ubar", {"rho": 0.05}),
        ("ubar", {"rho": 0.7}),
        ("ubar", {"rho": None}),
        ("zeno", {"rho": 0}),
        ("zeno", {"rho": 2}),
        ("dnc", {"coordinates": 7, "iterations": 3}),
        ("flame", {"cluster": "models", "noise": 0.1}),
        ("rlr", {"theta": 0}),
        ("rlr", {"theta": 0.7}),
    ],
)
def test_options_match_their_definitions(name, options):
    for seed in range(4):
        assert_matches(name, random_case(seed, 9, 2, 40, server=seed % 2), **options)


def test_with_equal_weights_gts_drops_exactly_f_and_cs_plus_clips_exactly_2f():
    """Sums of 1 / n round both ways. Input j is the j-th unit vector, at length j."""
    for n in range(4, 50):
        lengths = torch.arange(n, dtype=torch.float64)
        x = lengths.diag()
        for f in range(n // 2):
            dropped, clipped = lengths * (lengths < n - f), lengths.clamp_max(n - 1 - 2 * f)
            assert torch.allclose(aggregators.GTS(f=f)(x, own=x[0]), dropped / n, atol=0)
            assert torch.allclose(aggregators.CSPlus(f=f)(x, own=x[0]), clipped / n, atol=0)


def test_gts_and_cs_plus_cut_by_the_heaviest_neighbour_and_not_by_own():
    x, weights = torch.arange(5.0).diag(), torch.tensor([10, 1, 2, 3, 2]) / 18
    kept = aggregators.GTS(f=1)(x, own=x[0], weights=weights) * 18
    assert kept.tolist() == pytest.approx([0, 1 * 1, 2 * 2, 2 * 3, 0])
    clipped = aggregators.CSPlus(f=1)(x, own=x[0], weights=weights) * 18
    assert clipped.tolist() == pytest.approx([0, 1, 2, 3, 2])


@pytest.mark.parametrize("value", [np.nan, 1e15])
@pytest.mark.parametrize("server", [False, True])
def test_gts_wholly_discards_f_wild_inputs_that_are_the_heaviest(value, server):
    for seed in range(30):
        case = random_case(seed, 17, 6, 10, server)
        wild = case.neighbours[: case.f]
        case.w[wild], case.x[wild] = case.w.max(), value
        case.w /= case.w.sum()
        assert np.allclose(aggregate(aggregators.GTS(f=6), case), definitions.gts(case), atol=1e-5)


@pytest.mark.parametrize(("rho", "degree", "kept"), [(0.4, 8, 3), (0.4, 2, 1), (0.58, 50, 29)])
def test_ubar_keeps_its_share_of_the_neighbours(rho, degree, kept):
    x = torch.arange(degree + 1.0).diag()
    result = aggregators.UBAR(rho=rho)(x, own=x[0], losses=lambda models: 0 * models.sum(1))
    assert result.nonzero().flatten().tolist() == list(range(1, kept + 1))


def test_ubar_keeps_own_when_no_near_neighbour_is_finite():
    x = torch.tensor([[1.0, 2.0], [torch.nan, 0], [torch.inf, 0]])
    result = aggregators.UBAR()(x, own=x[0], losses=lambda models: models.sum(1))
    assert torch.equal(result, x[0])


@pytest.mark.parametrize("setting", ["fl", "dl"])
@pytest.mark.parametrize(("gain", "taken"), [(4.9, False), (5.1, True)])
def test_zeno_derives_rho_from_the_learning_rate_of_the_round(tiny, setting, gain, taken):
    """In round 3 lr is 0.001, so a step of length 1 must lower the loss by 5."""
    train = {"lr": 0.002, "schedule": "inverse_sqrt"}
    run = tiny.started(setting, aggregator="zeno", nodes=3, train=train)
    group, updates = run.control.groups[0].first, torch.tensor([[0.0], [1.0]])
    inbox = run.defence.inbox(
        {},
        group,
        Messages.of_updates(run.control, updates),
        Pool(updates),
        Exchange(3, updates[:1]),
    )
    inbox = dataclasses.replace(inbox, losses=lambda _, models: -gain * models[:, :, 0])
    assert run.defence.rule.aggregate(inbox)[0].item() == taken


def test_ideal_radius_comes_from_the_honest_inputs():
    case = random_case(0, 6, 1, 40, server=False)
    case = dataclasses.replace(case, me=0, own=case.x[0])
    rule = aggregators.SCClip(tau="ideal")
    inbox = rule._single(tensor(case.x), tensor(case.own), None, torch.tensor(case.w))
    radius = np.sqrt(case.w[:5] @ np.linalg.norm(case.z[:5], axis=1) ** 2 / case.w[5])
    case.x[5] += 100
    inbox.pool.vectors[5] += 100
    for byzantine, tau in (([0, 0, 0, 0, 0, 1], radius), ([0] * 6, np.inf)):
        result, _ = Defence(rule).apply(inbox, torch.tensor([byzantine]).double())
        assert np.allclose(result[0], definitions.scclip(case, tau), atol=1e-4)


def test_centered_clipping_remembers_its_last_step():
    rule, first, second = (
        aggregators.CenteredClipping(),
        *(random_case(s, 5, 1, 40, True) for s in (0, 1)),
    )
    step = aggregate(rule, first) - first.start
    assert np.allclose(
        aggregate(rule, second), definitions.centered_clipping(second, previous=step), atol=1e-5
    )


@pytest.mark.parametrize("name", ROBUST)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e38, 1e15])
@pytest.mark.parametrize("pre", [None, NNM, ARC, Clip])
def test_rule_stays_among_the_honest_with_f_wild_inputs(name, value, pre):
    # By their definitions, two of these bound no step, and DnC looks along one direction only.
    lets_through = name in ("dnc", "foolsgold", "rlr") and value == 1e15 and pre in (None, NNM)
    for server in (False, True):
        case = random_case(1, 11, 2, 40, server)
        honest = case.x.copy()
        wild = case.neighbours[:2]
        case.x[wild[0]], case.x[wild[1], 3] = value, value
        if pre:
            case.x = pre(f=2)(tensor(case.x), start=tensor(case.start)).double().numpy()
        with np.errstate(all="ignore"):
            result = aggregate(AGGREGATORS.builtins[name](f=2), case)
        assert np.isfinite(result).all()
        assert (np.abs(result - honest.mean(0)).max() < 3) != lets_through


@pytest.mark.parametrize("name", ROBUST)
def test_every_rule_passes_the_helper(name):
    check_aggregator(AGGREGATORS.builtins[name])


@pytest.mark.parametrize(
    ("stage", "definition"),
    [(NNM, definitions.nnm), (Clip, definitions.clip_steps), (ARC, definitions.arc)],
)
def test_pre_aggregator_matches_its_definition(stage, definition):
    for case in [*(random_case(n, n, n // 4, 40, True) for n in (4, 9, 12, 50)), close_models()]:
        result = stage(f=case.f)(tensor(case.x), start=tensor(case.start))
        assert np.allclose(result, definition(case), rtol=0, atol=3e-7 * np.abs(case.x).max())


def test_bucketing_averages_a_new_partition_each_time():
    bucketing = Bucketing(size=3)
    first, second = bucketing(torch.eye(8)), bucketing(torch.eye(8))
    assert (first > 0).sum(0).tolist() == [1] * 8
    assert (first > 0).sum(1).tolist() == [3, 3, 2]
    assert torch.allclose(first.sum(1), torch.ones(3))
    assert not torch.equal(first, second)


def test_krum_and_trimmed_mean_agree_with_flower():
    for seed, (n, f) in enumerate([(5, 1), (9, 2), (20, 4)]):
        x = random_case(seed, n, f, 40, True).x
        replies = [RecordDict({"a": ArrayRecord([row]), "m": MetricRecord()}) for row in x]
        for rule, count in ((aggregators.Krum, 1), (aggregators.MultiKrum, n - f)):
            chosen = [
                reply["a"].to_numpy_ndarrays()[0] for reply in select_multikrum(replies, f, count)
            ]
            assert np.allclose(rule(f=f)(tensor(x)), np.mean(chosen, axis=0), atol=1e-5)
        assert np.allclose(
            aggregators.TrimmedMean(f=f)(tensor(x)), trim_mean(x, (f + 0.5) / n), atol=1e-5
        )


def test_preconditions_and_limits_say_what_is_wrong():
    with pytest.raises(ValueError, match=r"4 inputs, but Krum needs at least 2f \+ 3 = 5"):
        aggregators.Krum(f=1)(torch.eye(4))
    with pytest.raises(ValueError, match="needs f="):
        aggregators.TrimmedMean()(torch.eye(4))
    with pytest.raises(ValueError, match="pass own="):
        aggregators.SCClip()(torch.eye(4))
    for rule in (aggregators.MDA, aggregators.SMEA):
        with pytest.raises(ValueError, match="limit is 20,000"):
            rule(f=10)(torch.eye(100))
