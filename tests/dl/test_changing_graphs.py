"""Several gossip steps, and graphs that change or have a direction."""

import networkx as nx
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from study.analysis.exposure import mixing_matrix
from study.audit import audit

HONEST = {"adversary__count": 0}


def matrices(tiny, rounds, **settings):
    links = tiny.plan("dl", **settings).links()
    return [mixing_matrix(links(round)).toarray() for round in range(rounds)]


@pytest.mark.parametrize(("topology", "mixing"), [("ring", "uniform"), ("star", "metropolis")])
def test_many_gossip_steps_equal_the_complete_graph(tiny, topology, mixing):
    settings = {"topology": topology, "mixing": mixing, "nodes": 5, "rounds": 3, **HONEST}
    complete = tiny.models("dl", nodes=5, rounds=3, **HONEST)
    assert_close(tiny.models("dl", network__gossip_steps=60, **settings), complete)
    assert (tiny.models("dl", **settings) - complete).abs().max() > 1e-3


@pytest.mark.parametrize("knowledge", ["omniscient", "local"])
def test_the_adversary_is_in_every_gossip_step(tiny, knowledge):
    settings = {"topology": "ring", "adversary": {"links": "all", "knowledge": knowledge}}
    isolated = tiny.models("dl", attack="isolation", network__gossip_steps=3, **settings)
    assert_close(isolated, tiny.models("dl", topology="alone"))


@pytest.mark.parametrize(("nodes", "degree"), [(9, 4), (10, 3), (9, 3), (9, 1)])
def test_random_peers_are_regular_and_new_each_round(tiny, nodes, degree):
    drawn = matrices(tiny, 300, topology="random_peers", topology__degree=degree, nodes=nodes)
    for matrix in drawn[:5]:
        assert ((matrix > 0).sum(1) == degree + 1).all() and np.allclose(matrix.sum(0), 1)
        assert np.array_equal(matrix, matrix.T) == (nodes * degree % 2 == 0)
    met = (np.mean(drawn, 0) * (degree + 1))[~np.eye(nodes, dtype=bool)]
    assert met == pytest.approx(degree / (nodes - 1), abs=0.11)


def test_the_exponential_graph_averages_exactly_in_log2_rounds(tiny):
    first, second, third, fourth = matrices(tiny, 4, topology="exponential", nodes=8)
    assert np.allclose(third @ second @ first, 1 / 8) and np.array_equal(fourth, first)
    assert (
        tiny.run("dl", topology="exponential", nodes=8, **HONEST).summary["bytes_total"]
        == 40 * 2600
    )


def test_a_plugin_may_ask_for_the_round(tiny):
    def alternating(nodes, round):
        return nx.complete_graph(nodes) if round % 2 else nx.empty_graph(nodes)

    spreads = [tiny.models("dl", topology=alternating, rounds=n).std(0).max() for n in (1, 2, 3)]
    assert [bool(spread > 1e-4) for spread in spreads] == [True, False, True]


def test_a_directed_link_carries_models_one_way_from_any_source(tiny, tmp_path):
    ring = nx.cycle_graph(4, create_using=nx.DiGraph)
    nx.write_graphml(ring, tmp_path / "ring.graphml")
    (tmp_path / "links.csv").write_text("from,to\n0,1\n1,2\n2,3\n3,0\n")
    np.savetxt(tmp_path / "matrix.txt", nx.to_numpy_array(ring).T, "%d")
    settings = {"nodes": 4, "rounds": 1, **HONEST}
    alone = tiny.models("dl", topology="alone", **settings)
    for topology in (
        lambda nodes: ring,
        {"name": "file", "path": str(tmp_path / "ring.graphml")},
        {"name": "file", "path": str(tmp_path / "links.csv"), "directed": True},
        {"name": "file", "path": str(tmp_path / "matrix.txt"), "directed": True},
    ):
        run = tiny.played("dl", topology=topology, **settings)
        assert_close(run.models, (alone + alone.roll(1, 0)) / 2)
        assert run.state.bytes_sent.tolist() == [2600] * 4 + [0]


@pytest.mark.parametrize("seed", range(4))
def test_the_audit_of_a_directed_graph_agrees_with_real_runs(tiny, seed):
    def topology(nodes):
        return nx.compose(
            nx.gnp_random_graph(nodes, 0.3, seed, True), nx.cycle_graph(nodes, nx.DiGraph)
        )

    settings = {"topology": topology, "nodes": 10, "adversary__count": 4}
    predicted = [node["can_be_overridden"] for node in audit(tiny.config(**settings)).data["nodes"]]
    models = tiny.models(
        "dl", attack="state_override", adversary__knowledge="local", rounds=1, **settings
    )
    assert predicted == (models.norm(dim=1) < 1e-5).tolist()
    assert any(predicted) or not torch.allclose(models, tiny.models("dl", rounds=1, **settings))
