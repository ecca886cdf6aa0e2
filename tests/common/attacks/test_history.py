"""The attacks that follow a receiver's steps, beside float64 statements of them."""

import dataclasses

import numpy as np
import pytest
import torch
from numpy.linalg import norm

from common.aggregators.inbox import Inbox
from common.attacks import ROP, PoisonedFL, View
from common.network.node_memory import NodeMemory


def step_sent(attack, memory, round, start, receiver=0):
    """To a server whose one honest client steps by 1 in the first coordinate."""
    start = torch.tensor(start)
    update = start + torch.eye(1, len(start))
    inbox = Inbox.single(update, start, start, round=round)
    view = View(dataclasses.replace(inbox, ids=(receiver,)), inbox.weights / 2, memory=memory)
    return (attack.forge(view)[0] - start).numpy()


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_rop_on_gradients_is_the_last_aggregate_less_an_orthogonal_unit_vector(tiny, setting):
    run = tiny.started(setting, attack="rop", epsilon=3, train={"lr": 0.1, "schedule": "cosine"})
    rng, receivers, before = np.random.default_rng(0), 1 if setting == "fl" else 8, None
    for round in range(3):
        lr = 0.05 * (1 + np.cos(np.pi * round / 5))
        starts, updates = 0.1 * (rng.normal(size=(2, 8, 650)) + rng.normal(size=(2, 1, 1)))
        sent = run.forge(
            round, torch.tensor(starts[:receivers]).float(), torch.tensor(updates).float()
        )
        assert len(sent) == receivers
        for rank, message in sent.items():
            m = (before[rank] - starts[rank]) / lr if round else np.zeros(650)
            u = 0.9 * m + 0.1 * (starts[rank] - updates.mean(0)) / lr
            p = 1 - u * u.sum() / (u @ u)
            assert np.allclose(
                (starts[rank] - message.numpy()) / lr, m - 3 * p / norm(p), atol=1e-5
            )
        before = starts


def test_on_a_plain_tensor_rop_pushes_by_e_and_poisonedfl_is_refused():
    steps = torch.tensor([[1.0, 0, 0], [3, 0, 0]])
    assert ROP(epsilon=2)(steps).tolist() == pytest.approx([0, 2**0.5, 2**0.5])
    with pytest.raises(ValueError, match="only within a run"):
        PoisonedFL()(steps)


def test_a_receiver_that_was_away_is_met_with_its_own_mean_step():
    attack, memory = ROP(epsilon=0), NodeMemory()
    visits = [(0, 4, 1.0, 0), (1, 7, 50.0, 0), (2, 7, 53.0, 3), (3, 4, 7.0, 2), (4, 4, 8.0, 1)]
    for round, receiver, position, step in visits:
        sent = step_sent(attack, memory, round, np.full(2, position), receiver)
        assert sent.tolist() == [step, step]


def test_poisonedfl_matches_its_definition():
    attack, memory = PoisonedFL(), NodeMemory()
    models = np.random.default_rng(0).normal(size=(5, 400)).cumsum(0)
    sent = [step_sent(attack, memory, round, model) for round, model in enumerate(models)]
    signs = np.sign(sent[1])
    assert not sent[0].any() and abs(signs.mean()) < 0.15
    for h, k, step in zip(np.diff(models, axis=0), sent, sent[1:], strict=False):
        v = np.abs(h - k * norm(h) / (norm(k) + 1e-9))
        assert np.allclose(step, 8 * norm(h) * v / norm(v) * signs)


@pytest.mark.parametrize(
    ("along", "strengths"), [(224, [1.2] * 4), (223, [1.2, 0.84, 0.588, 0.588])]
)
def test_poisonedfl_weakens_every_50_rounds_unless_the_model_follows(along, strengths):
    """Of 400 coordinates, 200 + 1.163 x 20 must move along its signs."""
    attack, probing, memory = PoisonedFL(epsilon=1.2), NodeMemory(), NodeMemory()
    signs = np.sign([step_sent(attack, probing, t, np.full(400, float(t))) for t in (0, 1)][1])
    step = signs * np.where(np.arange(400) < along, 1, -1)
    lengths = [norm(step_sent(attack, memory, t, t * step)) / norm(step) for t in range(200)]
    assert lengths[1:] == pytest.approx(np.repeat(strengths, 50)[1:])


def test_a_further_gossip_step_sees_the_same_last_step():
    memory, attack = NodeMemory(), ROP()
    step_sent(attack, memory, 0, [0.0, 0, 0])
    first, second = (step_sent(attack, memory, 1, [0.0, 2, 0]) for _ in range(2))
    assert first[1] > 1 and np.array_equal(first, second)
