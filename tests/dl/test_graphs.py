import networkx as nx
import numpy as np
import pytest

from common.errors import InputError
from common.network.graph_file import read_graph
from dl.topologies import TOPOLOGIES
from study.analysis.exposure import mixing_matrix

LINKS = [
    ("Zürich", "Bern"),
    ("Bern", "St. Gallen"),
    ("St. Gallen", "Genève"),
    ("Genève", "Zürich"),
    ("Bern", "Genève"),
]
CLEAN = "".join(f"{a},{b}\n" for a, b in LINKS)
MATRIX = nx.to_pandas_adjacency(nx.Graph(LINKS), dtype=int)


def graph_of(tiny, **settings):
    return tiny.plan("dl", **settings).graph()


def read(tmp_path, content, encoding="utf-8"):
    (tmp_path / "graph").write_bytes(content.encode(encoding))
    return read_graph(str(tmp_path / "graph"))


def test_the_named_graphs(tiny):
    assert set(graph_of(tiny, topology="torus")[8]) == {2, 5, 6, 7}
    assert set(graph_of(tiny, topology="torus", nodes=12)[0]) == {1, 3, 4, 8}
    assert set(graph_of(tiny, topology="regular")[0]) == {1, 2, 7, 8}
    dumbbell = graph_of(tiny, topology="dumbbell")
    assert nx.utils.graphs_equal(dumbbell.subgraph(range(8)), nx.barbell_graph(4, 0))
    assert set(dumbbell[8]) == {3, 4}


def test_the_adversary_s_links(tiny):
    listed = graph_of(tiny, topology="ring", adversary__links=[0, 4])
    assert nx.utils.graphs_equal(listed.subgraph(range(8)), nx.cycle_graph(8))
    assert set(listed[8]) == {0, 4}
    everywhere = graph_of(tiny, topology="ring", adversary__links="all")
    assert everywhere.degree[8] == 8 and not everywhere.has_edge(0, 7)


@pytest.mark.parametrize(
    "topology",
    [
        name
        for name in TOPOLOGIES.builtins
        if name not in ("file", "alone", "random_peers", "exponential")
    ],
)
def test_weights_on_every_topology(tiny, topology):
    def matrix(mixing):
        plan = tiny.plan("dl", topology=topology, mixing=mixing, nodes=12)
        return mixing_matrix(plan.links()).toarray()

    uniform, metropolis = matrix("uniform"), matrix("metropolis")
    linked = nx.to_numpy_array(graph_of(tiny, topology=topology, nodes=12), range(12)) + np.eye(12)
    assert np.allclose(uniform, linked / linked.sum(1, keepdims=True))
    assert np.allclose(metropolis, metropolis.T) and np.allclose(metropolis.sum(1), 1)
    assert ((metropolis > 0) == linked).all()


def test_the_control_recomputes_its_weights(tiny):
    run = tiny.started("dl", topology="torus", attack="noisy")
    assert run.control.inputs[2] == dict.fromkeys([0, 1, 2, 5], 0.25)


@pytest.mark.parametrize(
    "content",
    [
        "Source,TARGET\n" + CLEAN,
        "\ufeffFrom;To\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        "Our consortium, 2027\n\nfrom,to\n" + CLEAN + ",\n\n",
        "Our consortium\n" + CLEAN,
        "# links\n" + CLEAN.replace(",", " ,\t"),
        CLEAN.replace(",", "\t") + "Bern\tZürich\nzürich\tBern\n",
        "".join(f'"{a}"  "{b}"\n' for a, b in reversed(LINKS)),
        "id,target,source\n" + "".join(f"{n},{a},{b}\n" for n, (a, b) in enumerate(LINKS)),
        CLEAN.replace("ü", "u\u0308"),
        MATRIX.to_csv(),
        MATRIX.to_csv(index=False),
        "Links\n" + MATRIX.iloc[::-1].astype(float).to_csv(sep=";", decimal=","),
        (MATRIX + np.eye(4, dtype=int)).to_csv(sep="\t"),
        MATRIX.where(np.triu(MATRIX) > 0).to_csv(),
        "\n".join(nx.generate_graphml(nx.Graph(LINKS))),
    ],
)
def test_a_graph_as_people_save_it_is_the_clean_graph(tmp_path, content):
    clean = read(tmp_path, CLEAN)
    assert clean.names == ("Bern", "Genève", "St. Gallen", "Zürich") and len(clean.weights) == 10
    assert read(tmp_path, content).checksum == clean.checksum


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8-sig"])
def test_so_it_is_in_other_encodings(tmp_path, encoding):
    assert read(tmp_path, CLEAN, encoding).checksum == read(tmp_path, CLEAN).checksum


def test_numbered_graphs(tmp_path):
    for graph in (nx.path_graph(3), nx.cycle_graph(3), nx.path_graph(4), nx.wheel_graph(11)):
        table = nx.to_pandas_adjacency(graph, dtype=int)
        forms = ["\n".join(nx.generate_edgelist(graph, data=data)) for data in (False, True)]
        forms += [table.to_csv(sep=" ", header=False, index=False), table.to_csv()]
        for form in forms:
            assert set(read(tmp_path, form).weights) == {
                (str(a), str(b)) for a, b in graph.to_directed().edges
            }


def test_a_file_s_weights_are_used_unless_mixing_is_set(tiny, tmp_path):
    forms = [
        "a;b;0,5\nb;c;0,25\n",
        ",a,b,c\na,.5,.5,0\nb,.5,.25,.25\nc,0,.25,.75\n",
        ",a,b,c\na,2,2,0\nb,2,1,1\nc,0,1,3\n",
    ]
    for form in forms:
        (tmp_path / "graph").write_text(form)
        settings = {"topology": {"name": "file", "path": str(tmp_path / "graph")}}
        assert tiny.started("dl", **settings).attacked.inputs[1] == {
            0: 0.5,
            1: 0.25,
            2: 0.25,
        }
        assert tiny.started("dl", mixing="uniform", **settings).attacked.inputs[1][2] == 1 / 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a b\nc d\nd e\n", "not connected: nothing links a, b"),
        ("node1,node2\n" + CLEAN, "nothing links node1, node2 .* header"),
        ("a,b,1\nb,c,-2\n", "line 2 has weight -2.0"),
        ("a;b;900\nb;c;1,500\n", "line 2 has the weight '1,500', .* two ways.* 1500 or 1.5"),
        (";a;b\na;0;1,500\nb;900;0\n", "line 2 has the weight '1,500'"),
        ("a;b;0,5\nb;c;0.25\nc;d;0.5\n", "line 1 has '0,5' .* same decimal mark"),
        ("a,b,900\nb,c,1,500\n", "line 2 has '1, 500' where a weight should be"),
        ("a,b,1\nb,c,nan\n", "must be finite"),
        ("a,b,1\nb,c,2\na,b,3\n", "line 3 lists a - b again"),
        ("St. Gallen Bern\nBern Basel\nBasel Chur\n", "line 1 has 'Bern' where a weight should be"),
        ("a,b\nc\nb,d\n", "line 2 names only one node"),
        ("0 2 1\n2 0 3\n1 3 0\n", "matrix or three weighted links"),
        ("0 1 1 0\n1 0 1 0\n0 1 0 1\n0 0 1 0\n", "0 hears 2, but not the other way"),
        ("0 1 1 0\n1 0 1 0\n1 1 0 1\n", "must be square"),
        ("<graphml><graph>", "not valid GraphML"),
        ("", "no links"),
    ],
)
def test_a_faulty_graph_is_named(tiny, tmp_path, content, message):
    (tmp_path / "graph").write_text(content)
    with pytest.raises(InputError, match=message):
        tiny.run("dl", topology="file", topology__path=str(tmp_path / "graph"))


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_nodes_keep_their_names(tiny, tmp_path, setting):
    (tmp_path / "graph").write_text(CLEAN + "=1+1,Bern\n", encoding="utf-8")
    attack = {"name": "sandtrap", "victim": "Zürich"} if setting == "dl" else "noisy"
    result = tiny.run(
        setting,
        topology="file",
        topology__path=str(tmp_path / "graph"),
        adversary__nodes=["Genève"],
        attack=attack,
    )
    names = ["=1+1", "Bern", "St. Gallen", "Zürich"]
    assert list(result.summary["accuracy_by_node"]) == list(result.metrics.node.unique()) == names
    assert ",'=1+1," in (result.folder / "metrics.csv").read_text(encoding="utf-8")
