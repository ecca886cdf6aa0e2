"""Each attack has the property that defines it."""

import networkx as nx
import numpy as np
import pytest
import scipy.stats
import torch
from torch.nn import functional
from torch.testing import assert_close

from common import attacks
from common.aggregators import Krum
from common.errors import InputError
from tests.common.aggregators import definitions


def one_round(tiny, **settings):
    """The honest updates, and each receiver's mean of its messages, from models that disagree."""
    run = tiny.started("dl", **settings)
    generator = torch.Generator().manual_seed(0)
    starts, updates = run.models + 0.1 * torch.randn(2, *run.models.shape, generator=generator)
    messages = run.forge(0, starts, updates)
    weights = torch.tensor(
        [[row.get(node, 0.0) for node in run.roster.honest] for row in run.attacked.inputs]
    )
    means = weights @ updates
    for rank, message in messages.items():
        means[rank] += (1 - weights[rank].sum()) * message
    return run, updates, messages, weights, means


def test_simple_formulas(models):
    honest, start = models
    mean = honest.mean(0)
    assert_close(attacks.SignFlip()(honest), -mean)
    assert_close(attacks.SignFlip(epsilon=3)(honest), -3 * mean)
    assert_close(attacks.IPM()(honest, start=start), start - 2 * (mean - start))
    assert_close(attacks.ALIE()(honest), mean + 1.5 * honest.std(0))
    assert_close(attacks.ALIE(epsilon=-2)(honest), mean - 2 * honest.std(0))
    assert_close(attacks.ALIE()(honest[:1]), honest[0])


@pytest.mark.parametrize("attack", [attacks.ALIE, attacks.MinMax, attacks.MinSum])
def test_on_gradients_the_deviation_is_subtracted_as_the_authors_do(models, attack):
    honest, start = models
    gradients = (start - honest) / 0.1
    for mirrored, sign in ((False, -1), (True, 1)):
        sent = (start - attack(mirrored=mirrored)(honest, start=start)) / 0.1
        offset = sent - gradients.mean(0)
        assert functional.cosine_similarity(offset, sign * gradients.std(0), dim=0) > 0.999


def test_a_subclass_may_have_a_whole_number_as_its_default_strength(models):
    class Tripled(attacks.SignFlip):
        default_epsilon = 3

    assert_close(Tripled()(models[0]), -3 * models[0].mean(0))


def test_noise_has_its_distribution(models):
    honest, _ = models
    normal = (attacks.Gaussian(epsilon=3)(honest) - honest.mean(0)) / 3
    uniform = (attacks.Noisy(epsilon=0.5)(honest) - honest.mean(0) / 2) / 0.005
    assert scipy.stats.kstest(normal, "norm").pvalue > 0.01
    assert scipy.stats.kstest(uniform, "uniform").pvalue > 0.01


def test_noisy_echoes_each_receiver_with_the_same_fresh_noise(tiny):
    run, updates, messages, _, _ = one_round(tiny, attack="noisy", topology="dumbbell", nodes=8)
    noises = [(message - 0.95 * updates[rank]) / 0.05 for rank, message in messages.items()]
    assert_close(*noises, atol=1e-5, rtol=0)
    assert noises[0].min() > -1e-5 and 0.009 < noises[0].max() < 0.01001
    later = next(iter(run.forge(1, updates, updates).values()))
    assert not any(torch.allclose(later, message) for message in messages.values())


@pytest.mark.parametrize("direction", ["std", "unit", "sign"])
def test_min_max_and_min_sum_sit_on_their_bounds(models, direction):
    honest, start = models
    table = torch.tensor(definitions.squares(honest.double().numpy()))
    step = honest.mean(0) - start
    away = {"std": honest.std(0), "unit": -step, "sign": -step.sign()}[direction]
    for attack, reduce in ((attacks.MinMax, torch.amax), (attacks.MinSum, torch.sum)):
        message = attack(direction=direction)(honest, start=start)
        reached = reduce((honest - message).square().sum(1), 0)
        assert reached.item() == pytest.approx(reduce(table, 1).max().item(), rel=1e-4)
        assert functional.cosine_similarity(message - honest.mean(0), away, dim=0) > 0.999


def test_fang_lies_just_beyond_the_extreme_against_the_step(models):
    honest, start = models
    steps, message = honest - start, attacks.Fang()(honest, start=start) - start
    rising = steps.mean(0) > 0
    extreme = torch.where(rising, steps.amin(0), steps.amax(0))
    assert (torch.where(rising, extreme - message, message - extreme) > -1e-6).all()
    ratios = (message / extreme)[extreme.abs() > 0.01]
    assert 0.499 < ratios.min() < 0.51 and 1.99 < ratios.max() < 2.001


def test_fang_against_krum_is_the_largest_halving_that_krum_picks(models):
    _, start = models
    honest = start + 0.1 * torch.randn(8, 5000, generator=torch.Generator().manual_seed(1))
    message = attacks.Fang(against="krum")(honest, start=start, count=2)
    assert torch.equal((message - start).sign(), -(honest.mean(0) - start).sign())

    def picked(candidate):
        return torch.equal(Krum(f=2)(torch.cat([honest, candidate.expand(2, -1)])), candidate)

    assert picked(message)
    assert not picked(start + 2 * (message - start))


def test_mimic_copies_the_outlier_and_then_sticks_with_it(tiny, models):
    honest, _ = models
    honest[5] += 0.3
    assert torch.equal(attacks.Mimic()(honest), honest[5])

    run = tiny.started("fl", attack="mimic", attack__warmup=1)
    for round, outlier in enumerate((2, 6)):
        updates = run.models + torch.arange(8)[:, None] * 1e-3
        updates[outlier] += 1 + 9 * round
        (message,) = run.forge(round, run.models[:1], updates).values()
        assert torch.equal(message, updates[2])


def test_mimic_copies_the_victim_that_it_is_given(tiny, models):
    assert torch.equal(attacks.Mimic(victim=3)(models[0]), models[0][3])
    settings = {"attack": "mimic", "topology": "ring", "adversary__nodes": [1]}
    _, updates, messages, _, _ = one_round(tiny, attack__victim=5, **settings)
    assert len(messages) == 2
    assert all(torch.equal(message, updates[4]) for message in messages.values())  # node 5
    with pytest.raises(InputError, match="node 1, which is Byzantine"):
        one_round(tiny, attack__victim=1, **settings)


def test_the_header_tells_the_two_sign_flips_apart(tiny, cli):
    shown = cli("fl.main", *tiny.overrides, "attack=sign_flip").out
    assert "attack=ipm epsilon=1" in " ".join(shown.split())


@pytest.mark.parametrize("epsilon", [0.5, 1, 2])
def test_dissensus_scales_the_honest_pull(tiny, epsilon):
    _, updates, messages, weights, means = one_round(
        tiny, attack="dissensus", epsilon=epsilon, topology="torus", adversary__count=2
    )
    pulls = weights @ updates - weights.sum(1, keepdim=True) * updates
    assert_close(means[list(messages)], (updates + (1 - epsilon) * pulls)[list(messages)])


def test_isolation_leaves_every_neighbour_with_its_own_update(tiny):
    _, updates, messages, _, means = one_round(tiny, attack="isolation", topology="small_world")
    assert_close(means[list(messages)], updates[list(messages)])


def test_sandtrap_sends_the_others_the_mean_without_the_victim(tiny):
    run, updates, messages, _, _ = one_round(tiny, attack="sandtrap", topology="torus")
    assert run.simulation.adversary.attack.facts() == {"victim": "2"}
    for rank in (5, 6, 7):
        assert_close(messages[rank], updates[[0, 1, 3, 4, 5, 6, 7]].mean(0))


@pytest.mark.parametrize("mixing", ["uniform", "metropolis", "size"])
def test_spectral_cancels_the_pull_along_the_weighted_fiedler_vector(tiny, mixing):
    _, updates, messages, weights, means = one_round(
        tiny,
        attack="spectral",
        topology="scale_free",
        partition="quantity",
        mixing=mixing,
        adversary__links=[0, 5],
    )
    graph = nx.from_numpy_array((weights + weights.T).double().numpy() / 2)
    fiedler = torch.tensor(np.linalg.eigh(nx.laplacian_matrix(graph).toarray())[1][:, 1]).float()
    assert_close(fiedler @ means, fiedler @ updates)
    (a, first), (b, second) = messages.items()
    assert_close(
        (first - updates[a]) / fiedler[a], (second - updates[b]) / fiedler[b], atol=1e-4, rtol=1e-4
    )


def test_label_flip_teaches_the_flipped_labels(tiny):
    run = tiny.played("fl", attack="label_flip", adversary__count=8, rounds=60)
    test = run.task.data.test
    assert (
        run.task.model.predict(run.models[0], test.inputs).argmax(1) == 9 - test.labels
    ).double().mean() > 0.7


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_the_backdoor_works_and_hides(tiny, setting):
    planted, absent = (
        tiny.run(setting, attack="backdoor", attack__label=3, epsilon=e, rounds=100) for e in (5, 0)
    )
    assert planted.summary["backdoor_success"] > 0.9 > 0.5 > absent.summary["backdoor_success"]
    assert planted.summary["accuracy_mean"] > 0.75


@pytest.mark.parametrize("count", [1, 3])
def test_replacement_gives_the_mean_the_whole_poisoned_step(tiny, count):
    """Seven poisoned steps are one round of the plain backdoor where every node takes seven."""
    settings = {"attack": "backdoor", "topology": "torus", "adversary__count": count}

    def steps(**changes):
        run = tiny.started("dl", **settings, **changes)
        forged = run.forge(0, run.models, run.models)
        return {
            (run.attacked.byzantine_weights[rank], rank): it - run.models[0]
            for rank, it in forged.items()
        }

    replacing = steps(attack__replacement=True, attack__local_steps=7)
    plain = steps(epsilon=1, train__local_steps=7)
    for ((weight, _), sent), step in zip(replacing.items(), plain.values(), strict=True):
        assert_close(weight * sent, step)


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_replacement_plants_the_backdoor_in_the_one_round_chosen(tiny, setting):
    attack = {"name": "backdoor", "label": 3, "replacement": True, "rounds": 40}
    settings = {"rounds": 42, "eval__every": 1}
    attacked = tiny.run(setting, attack=attack, **settings).metrics.groupby("round").first()
    control = tiny.run(setting, **settings).metrics.groupby("round").first()
    assert attacked.loss[40] == pytest.approx(control.loss[40], rel=1e-4)  # after rounds 0 to 39
    assert attacked.backdoor_success[40] < 0.5 < 0.9 < attacked.backdoor_success[41]


@pytest.mark.parametrize("round", [1, 5])
def test_a_backdoor_round_that_never_comes_is_refused(tiny, round):
    with pytest.raises(InputError, match="only in rounds 2 to 4"):
        tiny.run("fl", attack="backdoor", attack__rounds=[3, round], adversary__start=2)


@pytest.mark.parametrize("value", ["nan", "inf", "-inf", 1e38])
@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_under_the_mean_a_wild_message_is_recorded_as_divergence(tiny, setting, value):
    summary = tiny.run(setting, attack="non_finite", attack__value=value, rounds=20).summary
    assert (summary["status"], summary["accuracy_mean"], summary["accuracy_worst"]) == (
        "diverged",
        0.1,
        0.1,
    )
