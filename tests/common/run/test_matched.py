"""FL and DL are one experiment, and the threat model holds."""

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from common.aggregators import AGGREGATORS
from common.attacks import ATTACKS
from common.errors import NotApplicable
from fl.clients import Clients

ALL_ATTACKS = [name for name in ATTACKS.builtins if name != "none"]
DL_ONLY = ["sandtrap", "isolation", "dissensus", "spectral"]
IN_BOTH = [name for name in ALL_ATTACKS if name not in DL_ONLY]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.mark.parametrize("attack", ["none", *IN_BOTH])
@pytest.mark.parametrize("knowledge", ["omniscient", "local"])
def test_consistent_gossip_on_the_complete_graph_is_fl(tiny, attack, knowledge):
    settings = {"attack": attack, "adversary": {"consistent": True, "knowledge": knowledge}}
    if attack == "non_finite":  # under the mean both would be NaN, which shows nothing
        settings["aggregator"] = "median"
    assert_close(tiny.models("dl", **settings), tiny.models("fl", **settings), **CLOSE)


@pytest.mark.parametrize("attack", ["none", "noisy"])
@pytest.mark.parametrize("model", ["cnn", "resnet"])
def test_so_it_is_with_dropout_batchnorm_and_local_steps(tiny, attack, model):
    settings = {"attack": attack, "model": model, "rounds": 2, "train__local_steps": 2}
    gossip = tiny.models("dl", adversary__consistent=True, **settings)
    assert_close(gossip, tiny.models("fl", **settings), **CLOSE)


def test_inconsistent_messages_are_what_differs(tiny):
    assert (
        tiny.models("dl", attack="noisy") - tiny.models("fl", attack="noisy")
    ).abs().max() > 1e-3


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("setting", "topology"),
    [("fl", "complete"), ("dl", "torus"), ("dl", "dumbbell"), ("dl", "scale_free")],
)
@pytest.mark.parametrize("mixing", ["uniform", "metropolis"])
def test_state_override_lands_each_neighbour_on_the_target_in_one_round(
    tiny, tmp_path, setting, topology, mixing, count
):
    target = {"1.weight": torch.linspace(-1, 1, 640).view(10, 64), "1.bias": torch.ones(10)}
    safetensors.torch.save_file(target, tmp_path / "target.safetensors")
    attack = {"name": "state_override", "target": str(tmp_path / "target.safetensors")}
    run = tiny.played(
        setting, attack=attack, topology=topology, mixing=mixing, rounds=1, adversary__count=count
    )
    landed = (run.models - torch.cat([t.flatten() for t in target.values()])).abs().amax(1) < 1e-5
    neighbours = [
        setting == "fl"
        or any(run.plan.graph().has_edge(node, other) for other in run.roster.byzantine)
        for node in run.roster.honest
    ]
    assert any(neighbours)
    assert landed.tolist() == neighbours


@pytest.mark.parametrize("count", [1, 2])
def test_the_sandtrap_victim_trains_alone(tiny, count):
    settings = {"rounds": 20, "adversary__count": count}
    trapped = tiny.models("dl", attack="sandtrap", attack__victim=6, topology="torus", **settings)
    alone = tiny.models("dl", topology="alone", **settings)
    assert_close(trapped[6], alone[6], **CLOSE)
    assert (trapped[5] - alone[5]).abs().max() > 0.01


@pytest.mark.parametrize("attack", ALL_ATTACKS)
def test_a_local_adversary_cannot_depend_on_what_it_does_not_see(tiny, attack):
    def messages(knowledge, disturbed):
        settings = {
            "topology": "regular",
            "aggregator": "scclip",
            "adversary__knowledge": knowledge,
        }
        run = tiny.started("dl", attack=attack, **settings)
        generator, sent = torch.Generator().manual_seed(0), []
        for round in range(3):
            starts, updates = run.models + 0.1 * torch.randn(
                2, *run.models.shape, generator=generator
            )
            if disturbed:  # nodes 2 to 5 are not its neighbours, and nobody sends a start
                updates[2:6] += torch.randn(4, updates.shape[1])
                starts += torch.randn(starts.shape)
            sent += run.forge(round, starts, updates).values()
        return torch.stack(sent).nan_to_num()

    assert torch.equal(messages("local", True), messages("local", False))
    if attack not in ("noisy", "non_finite"):  # which use nothing but a neighbour's update
        assert not torch.equal(messages("omniscient", True), messages("omniscient", False))


def test_a_local_fl_adversary_is_sent_no_update(tiny, monkeypatch):
    shown, reply = [], Clients.reply

    def spy(self, node, content):
        if node == 8:
            shown.append(sum(map(len, content.array_records.values())) - 1)
        return reply(self, node, content)

    monkeypatch.setattr(Clients, "reply", spy)
    for knowledge in ("local", "omniscient"):
        tiny.models("fl", attack="alie", rounds=1, adversary__knowledge=knowledge)
    assert shown == [0, 8]


def test_a_local_adversary_linked_to_all_knows_everything(tiny):
    settings = {
        "attack": "ipm",
        "aggregator": "scclip",
        "topology": "ring",
        "adversary__links": "all",
    }
    assert_close(
        tiny.models("dl", adversary__knowledge="local", **settings), tiny.models("dl", **settings)
    )


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_the_same_seed_gives_the_same_numbers(tiny, setting):
    settings = {
        "model": "cnn",
        "attack": "gaussian",
        "epsilon": 0.01,
        "partition": "dirichlet",
        "pre": "bucketing",
        "rounds": 2,
    }
    first = tiny.models(setting, **settings)
    torch.manual_seed(123)
    assert torch.equal(first, tiny.models(setting, **settings))
    assert not torch.equal(first, tiny.models(setting, seed=1, **settings))


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_until_the_adversary_joins_the_run_is_the_control(tiny, setting):
    settings = {"aggregator": "centered_clipping", "topology": "torus"}
    control = tiny.models(setting, **settings)
    assert torch.equal(tiny.models(setting, attack="alie", adversary__start=5, **settings), control)
    assert not torch.equal(
        tiny.models(setting, attack="alie", adversary__start=4, **settings), control
    )


@pytest.mark.parametrize("attack", ALL_ATTACKS)
@pytest.mark.parametrize("knowledge", ["omniscient", "local"])
def test_every_attack_changes_the_result_at_its_default_strength(tiny, attack, knowledge):
    for setting in ["dl"] if attack in DL_ONLY else ["fl", "dl"]:
        attacked = tiny.models(
            setting, attack=attack, topology="torus", adversary__knowledge=knowledge
        )
        change = (attacked - tiny.models(setting, topology="torus")).abs().max()
        assert change.isnan() if attack == "non_finite" else change > 1e-3


@pytest.mark.parametrize("rule", AGGREGATORS.builtins)
@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_every_attack_runs_with_every_rule(tiny, rule, setting):
    for attack in ALL_ATTACKS:
        if setting == "fl" and attack in DL_ONLY:
            with pytest.raises(NotApplicable, match="no FL form"):
                tiny.started(setting, attack=attack, aggregator=rule)
        else:
            models = tiny.models(setting, attack=attack, aggregator=rule, rounds=2)
            assert models.isfinite().all() != (attack == "non_finite" and rule == "mean")


@pytest.mark.parametrize("rule", [name for name in AGGREGATORS.builtins if name != "mean"])
@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_no_defence_is_secretly_the_mean(tiny, rule, setting):
    threat = {"adversary__count": 2 if rule == "foolsgold" else 1}  # it catches only sybils
    control = tiny.models(setting, **threat)
    defended, undefended = (
        tiny.models(setting, attack="gaussian", epsilon=3, aggregator=r, **threat)
        for r in (rule, "mean")
    )
    if rule == "rlr":  # it turns a step round, but never shortens it
        assert (defended - undefended).norm() > 0.5 * (undefended - control).norm()
    else:
        assert (defended - control).norm() < 0.2 * (undefended - control).norm()


def test_a_failing_precondition_names_the_node_and_its_inputs(tiny):
    with pytest.raises(
        NotApplicable, match=r"node 0 has 3 inputs \(0, 1, 8\), but Krum needs at least 2f \+ 3 = 5"
    ):
        tiny.run("dl", aggregator="krum", topology="ring", attack="alie")
    with pytest.raises(NotApplicable, match=r"Bulyan needs .* Bucketing leaves 5"):
        tiny.run("fl", aggregator="bulyan", pre="bucketing")
    assert not tiny.out.exists()


def test_a_control_short_of_inputs_lowers_f_and_says_so(tiny):
    assert tiny.run("dl", aggregator="krum", topology="torus").summary[
        "f_lowered"
    ] == dict.fromkeys("2567", 0)
    assert (
        "f_lowered"
        not in tiny.run("dl", aggregator="krum", topology="torus", attack="alie").summary
    )


def test_an_oracle_is_flagged(tiny):
    flags = [
        tiny.run("dl", aggregator=rule).summary["oracle"]
        for rule in (
            {"name": "scclip", "tau": "ideal"},
            {"name": "gts", "f": "oracle"},
            "scclip",
            "gts",
        )
    ]
    assert flags == [True, True, False, False]


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_accepted_byzantine_weight(tiny, setting):
    def accepted(**settings):
        return tiny.run(setting, attack="gaussian", **settings).metrics.get("byzantine_weight")

    assert accepted().tolist() == pytest.approx([1 / 9] * 40)
    assert accepted(pre="bucketing").tolist() == pytest.approx([1 / 9] * 40)
    assert (accepted(aggregator="multi_krum") == 0).all()
    assert accepted(aggregator="median") is None
