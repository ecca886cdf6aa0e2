import networkx as nx
import numpy as np
import pytest
import scipy.sparse

from study.analysis import exposure
from study.audit import audit


@pytest.mark.parametrize("seed", range(8))
def test_can_be_overridden_agrees_with_real_runs(tiny, seed):
    settings = {
        "topology": "erdos_renyi",
        "topology__p": 0.3,
        "nodes": 12,
        "adversary__count": 3,
        "seed": seed,
    }
    predicted = [node["can_be_overridden"] for node in audit(tiny.config(**settings)).data["nodes"]]
    models = tiny.models(
        "dl", attack="state_override", adversary__knowledge="local", rounds=1, **settings
    )
    assert predicted == (models.norm(dim=1) < 1e-5).tolist()


def test_the_audit_s_figures_for_a_ring_and_a_star(tiny):
    ring = audit(tiny.config(topology="ring")).data
    assert ring["spectral_gap"] == pytest.approx(1 - (1 + 2 * np.cos(2 * np.pi / 9)) / 3)
    assert (ring["doubly_stochastic"], ring["honest_components"]) == (True, 1)
    assert [node["adversary_weight"] for node in ring["nodes"]] == [1 / 3, 0, 0, 0, 0, 0, 0, 1 / 3]
    assert (
        "trimmed_mean" in ring["nodes"][0]["rules_that_apply"]
        and "krum" in ring["nodes"][0]["rules_that_do_not"]
    )
    assert ring["protection"]["after"]["adversary_weight"] == 1 / 6
    star = audit(tiny.config(topology="star", adversary__nodes=[0])).data
    assert (star["doubly_stochastic"], star["honest_components"]) == (False, 8)
    assert star["most_dangerous_seat"] == {"node": "0", "mean_weight": 0.5, "can_override": 8}
    assert star["models_sent"] == {
        "dl": {"total": 16, "busiest": 8},
        "fl": {"total": 18, "busiest": 9},
    }


def test_the_spectral_gap_of_a_large_graph():
    graph = nx.cycle_graph(2500)
    matrix = (nx.to_scipy_sparse_array(graph) + scipy.sparse.eye_array(2500)) / 3
    assert exposure.spectral_gap(matrix) == pytest.approx(
        2 * (1 - np.cos(2 * np.pi / 2500)) / 3, rel=1e-4
    )


def test_only_a_link_to_a_node_that_the_adversary_cannot_see_ends_an_override(tiny):
    settings = {"topology": "star", "adversary__nodes": [0]}
    hub = audit(tiny.config(**settings)).data["protection"]
    assert hub["before"]["can_be_overridden"] and hub["after"]["can_be_overridden"]
    ring = audit(tiny.config(topology="ring", adversary__nodes=[0, 2])).data["protection"]
    assert ring["node"] == "1" and ring["before"]["can_be_overridden"]
    assert not ring["after"]["can_be_overridden"]
