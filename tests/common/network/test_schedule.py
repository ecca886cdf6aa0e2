"""Absences, lost and late messages, and what a receiver does when it is left short."""

import itertools

import numpy as np
import pytest
import scipy.stats
import torch
from torch.testing import assert_close

from common.attacks import ATTACKS
from common.errors import InputError, NotApplicable
from common.learning.flat import FlatModel
from common.network.wiring import Wiring

HALF = {"network__participation": 0.5}
SIZE = 4 * 650


def active(tiny, setting, rounds=30, **settings):
    schedule = tiny.started(setting, **settings).simulation.schedule
    return [schedule[round].trains.tolist() for round in range(rounds)]


def heard(tiny, setting, **settings):
    """Each call of the rule: its round, receiver, and input by sender."""
    calls = []

    def rule(updates, senders, own_index, round):
        receiver = None if own_index is None else senders[own_index]
        calls.append((round, receiver, dict(zip(senders, updates, strict=True))))
        return updates.mean(0)

    return tiny.run(setting, aggregator=rule, **settings).summary, calls


def test_fl_dl_and_their_controls_see_the_same_absences(tiny):
    drawn = active(tiny, "fl", **HALF)
    assert {len(ranks) for ranks in drawn} == {4} and len(set(map(tuple, drawn))) > 20
    other = {"topology": "torus", "attack": "alie", "adversary__nodes": [2], "network__loss": 0.3}
    assert active(tiny, "dl", **HALF, **other) == drawn != active(tiny, "fl", seed=1, **HALF)


def test_each_node_is_as_likely_to_be_active_and_a_spell_lasts(tiny):
    counts = np.bincount(np.concatenate(active(tiny, "dl", 1000, network__participation=0.25)))
    assert counts.sum() == 2000 and scipy.stats.chisquare(counts).pvalue > 0.01
    drawn = active(tiny, "dl", 10, network__spell=5, **HALF)
    assert drawn[:5] == [drawn[0]] * 5 and drawn[5:] == [drawn[5]] * 5 and drawn[0] != drawn[5]


@pytest.mark.parametrize("model", ["linear", "cnn"])
def test_an_absent_node_neither_trains_sends_nor_receives(tiny, model):
    run = tiny.started("dl", model=model, **HALF)
    before, ranks = run.state.fork(), run.simulation.schedule[0].trains
    run.play()
    away = np.setdiff1d(range(8), ranks)
    alone = tiny.models("dl", model=model, topology="alone", rounds=1)
    assert_close(run.models[ranks], alone[ranks].mean(0).expand(4, -1))
    assert torch.equal(run.models[away], before.models[away])
    assert run.state.optimizer["momentum"].any(1).nonzero().flatten().tolist() == ranks.tolist()
    assert run.state.bytes_sent.nonzero()[0].tolist() == ranks.tolist()


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_sampling_a_tenth_of_1000_nodes_trains_only_that_tenth(tiny, setting, monkeypatch):
    settings = {"nodes": 1000, "adversary__count": 0, "topology": "ring"}
    run, trained = tiny.started(setting, network__participation=0.1, **settings), []
    gradients = FlatModel.gradients
    monkeypatch.setattr(
        FlatModel,
        "gradients",
        lambda self, rows, it: trained.append(len(rows)) or gradients(self, rows, it),
    )
    run.play(2)
    assert sum(trained) == 200


@pytest.mark.parametrize(
    ("strategy", "rule"), [("fedavg", "mean"), ("fedmedian", "median"), ("multikrum", "multi_krum")]
)
def test_flower_s_own_strategies_sample_the_same_clients(tiny, strategy, rule):
    settings = {"attack": "alie", "dataset__validation": 6 / 1438, "rounds": 12}
    settings |= {"network": {"loss": 0.2, "delay": 1}}
    shared = tiny.models("fl", aggregator=rule, network__participation=0.8, **settings)
    assert_close(
        tiny.models("fl", strategy=strategy, strategy__fraction_train=0.8, **settings), shared
    )
    assert (shared - tiny.models("fl", aggregator=rule, **settings)).abs().max() > 1e-3


@pytest.mark.parametrize(("sampled", "low", "high"), [(True, 35, 65), (False, 100, 100)])
def test_byzantine_nodes_are_sampled_unless_they_refuse(tiny, sampled, low, high):
    _, calls = heard(tiny, "fl", attack="noisy", adversary__sampled=sampled, rounds=100, **HALF)
    assert low <= sum(8 in inputs for *_, inputs in calls) <= high


@pytest.mark.parametrize(("setting", "links"), [("fl", 8), ("dl", 56)])
def test_the_share_of_lost_messages_is_as_asked_and_all_are_paid_for(tiny, setting, links):
    rounds = 1600 // links * 2
    summary, calls = heard(tiny, setting, network__loss=0.3, rounds=rounds)
    arrived = sum(len(inputs.keys() - {receiver}) for _, receiver, inputs in calls)
    assert summary["share_lost"] == pytest.approx(1 - arrived / (links * rounds))
    assert summary["share_lost"] == pytest.approx(0.3, abs=0.025)
    assert summary["bytes_total"] == rounds * SIZE * links * (2 if setting == "fl" else 1)


def test_no_byzantine_message_is_lost_and_a_link_s_fate_ignores_the_other_links(tiny):
    settings = {"attack": "noisy", "network__loss": 0.5, "rounds": 6}
    complete, ring = (
        {call[:2]: set(call[2]) for call in heard(tiny, "dl", topology=it, **settings)[1]}
        for it in ("complete", "ring")
    )
    assert all(8 in senders for senders in complete.values())
    for (round, node), senders in ring.items():
        assert senders == complete[round, node] & {(node - 1) % 9, node, (node + 1) % 9}


def test_a_late_message_is_the_update_of_the_round_in_which_it_was_sent(tiny):
    _, calls = heard(tiny, "dl", network__delay=2, rounds=40)
    updates = {(round, node): inputs[node] for round, node, inputs in calls}
    ages = [
        next(age for age in range(3) if torch.equal(vector, updates[round - age, sender]))
        for round, node, inputs in calls[16:]
        for sender, vector in inputs.items()
        if sender != node
    ]
    # Each delay has chance 1/3, and the newest of those that arrive together is used.
    expected = [1 / 3, 2 / 9, 4 / 27]
    assert np.bincount(ages) / (38 * 56) == pytest.approx(expected, abs=0.03)


def test_the_server_too_gets_a_late_update_as_it_was_sent(tiny):
    run = tiny.started("fl", network__delay=1)
    run.play()
    (sent,) = run.state.tracks[0].in_flight
    _, calls = heard(tiny, "fl", network__delay=1, rounds=2)
    late = [node for node, vector in calls[1][2].items() if torch.equal(vector, sent[node])]
    assert late and not set(late) & set(calls[0][2])
    assert_close(sent, tiny.models("dl", topology="alone", rounds=1))


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_a_receiver_short_of_inputs_keeps_its_own_and_never_takes_the_mean(tiny, setting):
    settings = {"aggregator": "krum", "network__loss": 0.5, "rounds": 30}
    run, short = tiny.started(setting, attack="non_finite", **settings), 0
    for round in range(30):
        inputs, before = run.simulation.schedule[round].wiring.inputs, run.models.clone()
        short += any(len(each) < 5 for each in inputs)
        run.play()
        assert run.models.isfinite().all()
        if setting == "fl":
            assert torch.equal(run.models, before) == (len(inputs[0]) < 5)
    counted = [
        tiny.run(setting, attack=it, **settings).summary["rounds_short"] for it in ("ipm", "none")
    ]
    assert counted == [short, short] and short > 0


def test_in_gossip_that_is_its_own_update(tiny):
    run = tiny.played("dl", aggregator="krum", attack="ipm", network__loss=0.6, rounds=1)
    short = [len(each) < 5 for each in run.simulation.schedule[0].wiring.inputs]
    alone = tiny.models("dl", topology="alone", rounds=1)
    assert 0 < sum(short) < 8
    assert_close(run.models[short], alone[short])


def test_rounds_with_more_byzantine_inputs_than_f_are_counted(tiny):
    settings = {"attack": "noisy", "adversary__count": 3, "aggregator__f": 1, "rounds": 40}
    summary, calls = heard(tiny, "fl", **HALF, **settings)
    assert (
        0 < summary["rounds_over_f"] == sum(len(it.keys() & {6, 7, 8}) > 1 for *_, it in calls) < 40
    )


def test_a_local_adversary_knows_nothing_of_a_message_that_was_lost(tiny):
    settings = {"attack": "alie", "adversary__knowledge": "local", "network__loss": 0.5}

    def forged(disturbed):
        run = tiny.started("dl", **settings)
        updates = run.models + torch.linspace(0, 1, 8)[:, None]
        seen = np.isin(range(8), run.simulation.schedule[0].overheard)
        assert 0 < seen.sum() < 8
        updates[{"seen": seen, "lost": ~seen, None: []}[disturbed]] += 1
        return torch.stack(list(run.forge(0, run.models, updates).values()))

    assert torch.equal(forged("lost"), forged(None))
    assert not torch.equal(forged("seen"), forged(None))
    assert len(forged(None).unique(dim=0)) == 1  # nor of what its receivers have lost


@pytest.mark.parametrize("attack", ["ipm", "mimic", "adaptive", "label_flip", "sandtrap"])
def test_attacks_cope_with_whoever_is_heard(tiny, attack):
    network = {"participation": 0.4, "loss": 0.6, "delay": 2}
    for setting, knowledge in itertools.product(("fl", "dl"), ("omniscient", "local")):
        if (setting, attack) != ("fl", "sandtrap"):
            settings = {"topology": "random_peers", "aggregator": "centered_clipping", "rounds": 12}
            threat = {"knowledge": knowledge, "count": 2}
            models = tiny.models(
                setting, attack=attack, network=network, adversary=threat, **settings
            )
            assert models.isfinite().all()


@pytest.mark.parametrize(
    ("setting", "settings", "message"),
    [
        ("fl", {"aggregator": "krum", "network__participation": 0.3}, "in no round"),
        ("dl", {"aggregator": "krum", "topology": "exponential"}, "in no round"),
        ("dl", {"network": {"delay": 1, "gossip_steps": 2}}, "whole rounds"),
        ("dl", {"attack": "spectral", "topology": "random_peers"}, "needs one graph"),
        ("dl", {"attack": "noisy", "adversary__server": True}, "needs a server"),
        ("fl", {"attack": "noisy", "adversary__server": True, "network__loss": 0.1}, "cannot be"),
        ("fl", {"strategy": "fedmedian", "algorithm": "gradient_tracking"}, "second vector"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tiny, setting, settings, message):
    with pytest.raises(NotApplicable, match=message):
        tiny.run(setting, **settings)
    assert not tiny.out.exists()


def test_two_shares_of_clients_are_refused(tiny):
    with pytest.raises(InputError, match="differ"):
        tiny.plan("fl", strategy="fedavg", strategy__fraction_train=0.8, **HALF)


@pytest.mark.parametrize("topology", ["complete", "star"])
@pytest.mark.parametrize("rule", ["mean", "scclip", "centered_clipping"])
@pytest.mark.parametrize("attack", [k for k, it in ATTACKS.builtins.items() if it.by_weight])
def test_padding_changes_only_the_rounding(tiny, monkeypatch, topology, rule, attack):
    settings = {"topology": topology, "aggregator": rule, "attack": attack, "aggregator__tau": 0.02}
    settings |= {"network": {"loss": 0.3, "delay": 1}, "adversary": {"nodes": [1, 8]}}
    padded = tiny.played("dl", **settings)
    wirings = [padded.simulation.schedule[round].wiring for round in range(5)]
    assert topology == "star" or all(len(it.padded_groups) < len(it.groups) for it in wirings)
    monkeypatch.setattr(Wiring, "padded_groups", property(lambda wiring: wiring.groups))
    assert_close(padded.models, tiny.models("dl", **settings))
