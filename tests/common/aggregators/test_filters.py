"""What the rules that filter by signs, clusters, spectra or history do beyond one clean call."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from common.aggregators import AGGREGATORS, FLAME, RLR, DnC, FoolsGold, MoNNA, SignGuard
from common.aggregators.inbox import Inbox
from common.errors import NotApplicable
from common.network.node_memory import NodeMemory
from tests.common.aggregators import definitions
from tests.common.aggregators.test_aggregators import aggregate, random_case, tensor

WITHOUT_F = ["signguard", "flame", "foolsgold", "rlr"]


def aligned_steps(count):
    """Nine in ten of their coordinates are positive."""
    return 1.3 + torch.randn(count, 2000, generator=torch.Generator().manual_seed(0))


def weights_of(rule, steps):
    return rule.aggregate(Inbox.single(steps, f=rule.f or 0))[1][0]


@pytest.mark.parametrize("name", WITHOUT_F)
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e38])
def test_an_input_that_is_not_finite_counts_as_never_sent(name, value):
    case = random_case(0, 9, 2, 400, server=True)
    rest = dataclasses.replace(case, x=case.x[2:], w=case.w[2:] / case.w[2:].sum())
    case.x[0], case.x[1, 3] = value, value
    result = aggregate(AGGREGATORS.builtins[name](), case)
    assert np.allclose(result, getattr(definitions, name)(rest), atol=1e-5)


@pytest.mark.parametrize("name", ["monna", "dnc", *WITHOUT_F])
def test_a_receiver_that_hears_nothing_usable_keeps_its_update(name):
    own, start = aligned_steps(2)
    for inputs in (own[None], torch.stack([own, torch.nan * own])):
        rule = FLAME(noise=0) if name == "flame" else AGGREGATORS.builtins[name](f=0)
        assert_close(rule(inputs, own=own, start=start), own)


@pytest.mark.parametrize("name", ["monna", "dnc", *WITHOUT_F])
def test_two_inputs_are_enough(name):
    case = random_case(0, 2, 0, 400, server=False)
    result = aggregate(AGGREGATORS.builtins[name](f=0), case)
    assert np.allclose(result, getattr(definitions, name)(case), atol=1e-5)


@pytest.mark.parametrize("rule", [DnC(f=3), SignGuard(), FLAME()], ids=lambda rule: rule.name)
def test_negated_steps_of_the_usual_length_get_no_weight(rule):
    steps = aligned_steps(11)
    steps[:3] *= -1
    weights = weights_of(rule, steps)
    assert not weights[:3].any() and weights.sum() > 0.95


def test_signguard_drops_steps_of_unusual_length_and_clips_the_rest():
    step = aligned_steps(1)
    lengths = torch.tensor([0.09, 0.11, 1, 1, 1, 2.9, 3.1])
    assert_close(SignGuard()(lengths[:, None] * step), step[0] * (0.11 + 4) / 5)


def test_flame_adds_fresh_noise_in_proportion_to_the_median_length():
    steps, rule = aligned_steps(9), FLAME(noise=0.01)
    first, second = (rule(steps) - FLAME(noise=0)(steps) for _ in range(2))
    assert 0.0095 < first.std() / steps.norm(dim=1).median() < 0.0105
    assert torch.cosine_similarity(first, second, dim=0).abs() < 0.1


def test_monna_keeps_own_even_where_a_pre_aggregator_has_moved_it():
    inbox = MoNNA(f=1)._single(torch.tensor([[9.0], [1], [2]]), torch.zeros(1), None, None)
    inbox = dataclasses.replace(inbox, own_column=torch.tensor([[0]]), premixed=True)
    assert MoNNA().aggregate(inbox)[0].item() == 5


def test_dnc_needs_an_input_left_after_all_its_iterations():
    with pytest.raises(ValueError, match=r"3f \+ 1 = 7"):
        DnC(f=2, iterations=3)(torch.eye(6))


@pytest.mark.parametrize(("n", "theta", "quorum"), [(10, 0.4, 4), (25, 0.28, 7), (9, 0.4, 4)])
def test_rlr_negates_the_mean_below_its_quorum(n, theta, quorum):
    steps = torch.ones(n, n).triu()  # coordinate j has j + 1 votes
    assert RLR(theta=theta)(steps).sign().tolist() == [-1] * (quorum - 1) + [1] * (n - quorum + 1)


def test_foolsgold_gives_sybils_no_weight():
    steps = aligned_steps(9) - 1.3
    steps[:3] = steps[0] + 0.1 * steps[:3]
    assert (9 * weights_of(FoolsGold(), steps)).tolist() == pytest.approx([0] * 3 + [1] * 6)


def test_foolsgold_follows_each_sender_of_each_receiver_as_they_come_and_go():
    rng, memory = np.random.default_rng(0), NodeMemory()
    habits = rng.normal(size=(6, 3)) @ rng.normal(size=(3, 40))
    sums = np.zeros((2, 6, 40))
    for round, count in enumerate([5, 4, 1, 2, 6, 3, 5, 5, 4, 6]):
        receiver, senders = round % 2, rng.permutation(6)[:count].tolist()
        case = random_case(round, count, 0, 40, server=True)
        case.x = np.float32(case.x + 0.2 * habits[senders]).astype(float)
        inbox = Inbox.single(tensor(case.x), None, tensor(case.start), None, senders, memory=memory)
        result, _ = FoolsGold().aggregate(dataclasses.replace(inbox, ids=(receiver,)))
        expected = definitions.foolsgold(case, past=sums[receiver, senders])
        assert np.allclose(result[0], expected, atol=1e-5)
        sums[receiver, senders] += case.x - case.start


def test_foolsgold_does_not_remember_a_step_that_is_not_finite():
    rule, steps = FoolsGold(), aligned_steps(4) - 1.3
    steps[1] = steps[0]
    rule(steps * torch.tensor([[torch.nan], [torch.inf], [1], [1]]))
    assert_close(rule(steps), steps[2:].sum(0) / 4)


def test_foolsgold_is_refused_after_bucketing(tiny):
    with pytest.raises(NotApplicable, match="who sent each input"):
        tiny.started("dl", aggregator="foolsgold", pre="bucketing")


@pytest.mark.parametrize(
    "rule", [{"name": "dnc", "coordinates": 5}, *WITHOUT_F], ids=["dnc", *WITHOUT_F]
)
def test_a_server_and_gossip_nodes_draw_and_remember_alike(tiny, rule):
    settings = {"aggregator": rule, "attack": "alie", "seed": 3, "adversary__consistent": True}
    assert_close(tiny.models("dl", **settings), tiny.models("fl", **settings))


def test_starting_up_does_not_import_scikit_learn():
    code = "import sys, common.attacks; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
