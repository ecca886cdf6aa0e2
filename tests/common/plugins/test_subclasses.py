"""A subclass is right by default, and fast by declaration."""

import pytest
import torch
from torch.testing import assert_close

from common.aggregators import Aggregator, Krum, check_aggregator
from common.attacks import IPM, Attack, ScaledAttack
from common.errors import InputError, NotApplicable
from common.run import loop
from examples import rules, subclasses
from fl import RobustStrategy
from tests.cases.subclasses import KeepOwn, Ramp
from tests.common.store.test_resuming import stop_after
from tests.conftest import measured_in


class KrumThenOwn(Krum):
    """Krum declares that it does not look at own. That says nothing of this class."""

    def aggregate(self, inbox):
        return inbox.own, None


@pytest.mark.parametrize("rule", [KeepOwn, KrumThenOwn])
@pytest.mark.parametrize("attack", ["none", "alie", "adaptive"])
def test_a_rule_that_keeps_its_own_model_trains_alone(tiny, rule, attack):
    alone = tiny.models("dl", topology="alone")
    assert_close(tiny.models("dl", aggregator=rule, attack=attack), alone)


def test_a_declaration_spares_work_and_changes_no_number(tiny):
    receivers = []

    class General(Aggregator):
        def aggregate(self, inbox):
            receivers.append(len(inbox.ids))
            return inbox.stack().amax(1), None

    class Declared(General):
        personal = stateful = False

    assert torch.equal(*(tiny.models("dl", aggregator=r, rounds=1) for r in (General, Declared)))
    assert receivers == [8, 1]


class Smoothed(Aggregator):
    """Keeps a row for each receiver in an attribute, and grows another."""

    def __init__(self):
        self.last, self.norms = None, torch.zeros(0)

    def aggregate(self, inbox):
        mean = inbox.mean + 1e-4 * torch.randn(inbox.mean.shape)
        self.last = mean if self.last is None else self.last.lerp(mean, 0.5)
        self.norms = torch.cat([self.norms, mean.norm()[None]])
        return self.last * (1 - 1e-3 * self.norms.sum()), None


@pytest.mark.parametrize("setting", ["fl", "dl"])
@pytest.mark.parametrize(
    "settings",
    [
        {"attack": "tests/cases/subclasses.py:Ramp"},
        {"attack": "examples/subclasses.py:Swap"},
        {
            "aggregator": "tests.common.plugins.test_subclasses.Smoothed",
            "attack": "ipm",
            "epsilon": "search",
        },
    ],
)
def test_attributes_survive_a_checkpoint(tiny, tmp_path, setting, settings):
    settings |= {"checkpoint_seconds": 0}
    unbroken = tiny.run(setting, **settings, out=str(tmp_path / "unbroken"))
    with pytest.raises(KeyboardInterrupt):
        loop.run(tiny.plan(setting, **settings), stop_after(3))
    played = []
    resumed = loop.run(tiny.plan(setting, **settings), lambda done, _: played.append(done))
    assert played == [4, 5]
    assert measured_in(resumed.folder) == measured_in(unbroken.folder)


def test_an_attack_reports_from_its_attributes_as_they_are_now(tiny):
    class Counting(Ramp):
        def facts(self):
            return {"calls": self.calls}

    assert tiny.run("dl", attack=Counting).summary["calls"] == 5


def test_queries_leave_a_subclass_s_attributes_alone(tiny):
    run = tiny.played("dl", aggregator=Smoothed, attack="adaptive")
    assert len(run.state.tracks[0].defence["shared"]["norms"]) == 5
    assert_close(run.state.tracks[0].adversary["defence"], run.state.tracks[0].defence)


def test_a_subclass_may_edit_what_it_is_given(tiny):
    class Summing(Aggregator):
        def aggregate(self, inbox):
            mean = inbox.mean.clone()
            for tensor in (inbox.pool.vectors, inbox.own, inbox.start, inbox.weights):
                tensor.zero_()
            return mean, None

    class Reversing(Attack):
        def forge(self, view):
            mean = view.honest.mean
            view.honest.pool.vectors.zero_()
            return view.honest.start.mul_(3).sub_(mean, alpha=2)

    edited = tiny.models("dl", aggregator=Summing, attack=Reversing, topology="torus")
    assert_close(edited, tiny.models("dl", attack=IPM, topology="torus"))


def test_each_training_in_a_round_follows_its_own_loss(tiny):
    steps = []

    class Both(Attack):
        def forge(self, view):
            start = view.honest.start
            for sign in (1, -1):
                trained = view.trained(start, loss=lambda logits, _, s=sign: s * logits[:, 0].sum())
                steps.append(trained - start)
            return start

    tiny.models("fl", attack=Both, rounds=2)
    assert steps[2].norm() > 0.01
    assert_close(steps[2], -steps[3])


def test_the_example_trains_on_poisoned_data(tiny):
    swapped, honest = (
        tiny.run("dl", attack=subclasses.Swap, epsilon=e, rounds=60, adversary__count=4).summary[
            "swapped"
        ]
        for e in (5, 0)
    )
    assert swapped > 0.8 > 0.2 > honest
    check_aggregator(subclasses.NearestHalf)


def test_a_default_strength_may_be_a_whole_number(tiny):
    class Doubling(ScaledAttack):
        default_epsilon = 2
        ends = IPM.ends

    assert_close(tiny.models("dl", attack=Doubling), tiny.models("dl", attack="ipm"))


class WrongWeights(Aggregator):
    def aggregate(self, inbox):
        return inbox.mean, torch.ones(3)


class ShortMessage(Attack):
    def forge(self, view):
        return view.honest.mean[:, :5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aggregator": lambda x: (x.mean(0), [0.5, 0.5])}, r"weights of shape \[8\], not \[2\]"),
        ({"aggregator": lambda x: "model"}, r"a vector of shape \[650\], not str"),
        ({"aggregator": WrongWeights}, r"WrongWeights must return weights of shape \[8, 8\]"),
        ({"attack": ShortMessage}, r"ShortMessage must return messages of shape \[8, 650\]"),
    ],
)
def test_a_result_of_the_wrong_shape_is_named(tiny, settings, message):
    with pytest.raises(InputError, match=message):
        tiny.run("dl", **settings)


@pytest.mark.parametrize(
    ("setting", "heard"), [("fl", [[0, 1, 2, 3]]), ("dl", [[0, 1, 3], [1, 2, 3], [0, 2, 3]])]
)
def test_a_rule_may_ask_who_sent_each_input(tiny, setting, heard):
    seen = []

    def rule(updates, senders):
        seen.append(senders)
        assert updates[:, 0].isnan().tolist() == [sender == 1 for sender in senders]
        return updates.nanmean(0)

    threat = {"attack": "non_finite", "adversary__nodes": [1], "nodes": 4}
    tiny.models(setting, aggregator=rule, topology="ring", rounds=1, **threat)
    assert seen == heard


def test_a_rule_that_follows_senders_is_refused_after_bucketing(tiny):
    with pytest.raises(NotApplicable, match="Leave bucketing out"):
        tiny.run("dl", aggregator=rules.Reputation, pre="bucketing")
    assert not tiny.out.exists()
    with pytest.raises(ValueError, match="Leave bucketing out"):
        RobustStrategy(rules.Reputation(), tiny.started("dl", pre="bucketing").defence.pre, f=1)
    assert (
        "cannot follow a sender" in tiny.plan("dl", aggregator=Smoothed, pre="bucketing").notes[0]
    )
