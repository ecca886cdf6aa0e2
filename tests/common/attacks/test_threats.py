"""Where the adversary sits, how it behaves before it turns, and a server that is the adversary."""

import pytest
import torch
from torch.testing import assert_close

from common.attacks import ATTACKS
from common.errors import InputError
from study.compare import compare

SERVER = {"adversary__server": True}


def test_a_fraction_and_seats(tiny, tmp_path):
    def seats(setting="dl", **settings):
        return tiny.plan(setting, **settings).roster.byzantine

    assert seats(nodes=20, adversary__fraction=0.15) == (17, 18, 19)
    with pytest.raises(InputError, match="less than one node"):
        seats(adversary__fraction=0.01)
    drawn = [seats(adversary={"seats": "random", "count": 2}, seed=seed) for seed in range(40)]
    assert set(sum(drawn, ())) == set(range(9))
    assert seats("fl", adversary={"seats": "random", "count": 2}, seed=3) == drawn[3]
    assert seats(topology="star", adversary__seats="central") == (0,)
    (tmp_path / "path.txt").write_text("a b\nb c\nc d\nd e\n")
    path = {"topology": {"name": "file", "path": str(tmp_path / "path.txt")}}
    assert [seats(it, adversary__seats="central", **path) for it in ("fl", "dl")] == [(2,), (2,)]


def test_runs_with_random_seats_differ_only_in_their_seed(tiny):
    first, second = (tiny.plan("dl", adversary__seats="random", seed=it).settings for it in (0, 1))
    assert first | {"seed": 1} == second


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_until_it_turns_it_is_heard_and_does_no_harm(tiny, setting):
    threat = {"before": "honest", "start": 30, "count": 3}
    settings = {"attack": "non_finite", "adversary": threat, "eval__every": 30, "topology": "torus"}
    until = tiny.run(setting, rounds=30, **settings).summary
    assert until["byzantine_weight"] == pytest.approx({"fl": 3 / 9, "dl": 1 / 5}[setting])
    control = tiny.run(setting, rounds=30, **settings | {"attack": "none"}).summary
    assert until["loss"] < 1.02 * control["loss"]
    assert tiny.run(setting, rounds=31, **settings).status == "diverged"


def test_a_malicious_server_sends_each_client_its_own_model(tiny):
    alone = tiny.models("dl", topology="alone")
    assert_close(tiny.models("fl", attack="isolation", **SERVER), alone)
    trapped = tiny.models("fl", attack="sandtrap", attack__victim=3, **SERVER)
    assert_close(trapped[3], alone[3])
    assert len(trapped.unique(dim=0)) == 2
    summary = tiny.run("fl", attack="state_override", aggregator="median", **SERVER).summary
    assert summary["target_distance"] < 1e-6 and summary["bytes_total"] == 5 * 16 * 2600


def test_it_is_honest_until_it_turns_and_needs_no_byzantine_client(tiny):
    settings = {"aggregator": "median", "network__participation": 0.5, "adversary__count": 0}
    control = tiny.models("fl", **settings)
    turning = {"attack": "isolation", **SERVER, **settings}
    assert torch.equal(tiny.models("fl", adversary__start=5, **turning), control)
    assert_close(tiny.models("fl", **turning), tiny.models("dl", topology="alone", **settings))


@pytest.mark.parametrize(
    "attack", sorted(ATTACKS.builtins.keys() - {"none", "non_finite", "spectral"})
)
def test_a_server_can_run_every_attack(tiny, attack):
    models = tiny.models("fl", attack=attack, rounds=2, **SERVER)
    assert models.isfinite().all() and (models - tiny.models("fl", rounds=2)).abs().max() > 1e-4


def test_compare_sets_one_byzantine_neighbour_against_a_malicious_server(tiny):
    settings = {
        "attack": "state_override",
        "aggregator": "median",
        "partition": "iid",
        "rounds": 30,
    }
    study = compare(tiny.config(topology="torus", **SERVER, **settings), seeds=2)
    assert "is ahead of FL with a malicious server" in study.findings[0].verdict
    gap = study.data["seats"][""]["under attack, against FL with a malicious server"]
    fl, dl = tiny.run("fl", **SERVER, **settings), tiny.run("dl", topology="torus", **settings)
    assert fl.reused and dl.reused
    expected = fl.summary["accuracy_mean"] - dl.summary["accuracy_mean"]
    assert gap["by_seed"][0] == pytest.approx(expected, abs=1e-12)  # a mean over the folds
