"""The formats that programs write, and where a file keeps its weights."""

import functools
import json

import networkx as nx
import pandas as pd
import pytest

from common.errors import InputError
from common.network.graph_file import read_graph


def write_json(edges, graph, file):
    file.write_text(json.dumps(nx.node_link_data(graph, edges=edges)))


EDGES = [("Bern", "St. Gallen", 1.234), ("St. Gallen", "Zürich", 900), ("Bern", "Zürich", 2)]
FORMATS = {
    "gml": nx.write_gml,
    "gexf": nx.write_gexf,
    "graphml": nx.write_graphml,
    "net": nx.write_pajek,
    "json": functools.partial(write_json, "links"),
    "edges.json": functools.partial(write_json, "edges"),
}


def read(tmp_path, text, **options):
    (tmp_path / "graph").write_text(text, encoding="utf-8")
    return read_graph(str(tmp_path / "graph"), **options)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_gives_the_graph_that_networkx_wrote(tmp_path, suffix, kind):
    graph, file = kind(), tmp_path / f"graph.{suffix}"
    graph.add_weighted_edges_from(EDGES)
    FORMATS[suffix](graph, file)
    heard = {(b, a): weight for a, b, weight in graph.to_directed().edges(data="weight")}
    assert read_graph(str(file)).weights == heard


def test_so_does_a_workbook(tmp_path):
    pd.DataFrame(EDGES, columns=["From", "To", "Weight"]).to_excel(tmp_path / "g.xlsx", index=False)
    weights = read_graph(str(tmp_path / "g.xlsx")).weights
    assert [weights[a, b] for a, b, _ in EDGES] == [1.234, 900, 2] and len(weights) == 6


@pytest.mark.parametrize(
    "text",
    [
        'graph [ node [ id 1 label "X" ] node [ id 2 label "Oslo" ] node [ id 3 label "x" ]\n'
        "edge [ source 1 target 2 ] edge [ source 2 target 1 ] edge [ source 2 target 3 ] ]",
        '% Pajek\n*Vertices 3\n1 "X"\n2 "Oslo" 0.1 0.2\n3 "x"\n*Arcs\n*Edges\n1 2 1\n\n3 2 1\n',
        "*vertices 3\n1 X\n2 Oslo\n3 x\n*Edgeslist\n2 1 3\n",
        '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">'
        '<key id="l" for="node" attr.name="label" attr.type="string"/><graph>'
        '<node id="1"><data key="l">X</data></node><node id="2"><data key="l">Oslo</data></node>'
        '<node id="3"><data key="l">x</data></node>'
        '<edge source="1" target="2"/><edge source="2" target="3"/></graph></graphml>',
    ],
)
def test_repeated_labels_are_told_apart_by_id(tmp_path, text):
    graph = read(tmp_path, text)
    assert graph.names == ("Oslo", "X@1", "x@3") and "told apart" in graph.notes[0]
    assert set(graph.weights) == set(nx.Graph({"Oslo": ["X@1", "x@3"]}).to_directed().edges)


@pytest.mark.parametrize(
    "text",
    [
        "from,to,trust\na,b,1\nb,c,9\n",
        "node1;node2;Trust\na;b;1\nb;c;9\n",
        "Source,Target,Type,Id,Bandwidth\na,b,Undirected,0,1\nb,c,Undirected,1,9\n",
        "from,to,km,WEIGHT\na,b,5,1\nb,c,5,9\n",
        "\n".join(nx.generate_graphml(nx.Graph({"b": {"a": {"Weight": 1}, "c": {"Weight": 9}}}))),
        '{"nodes": [{"name": "a"}, {"name": "b"}, {"name": "c"}], "links": '
        '[{"source": 0, "target": 1, "value": 1}, {"source": 1, "target": 2, "value": 9}]}',
        '{"nodes": [{"name": "a"}, {"name": "b"}, {"name": "c"}], "links": '
        '[{"source": "a", "target": "b"}, {"source": "b", "target": "c", "weight": 9}]}',
    ],
)
def test_the_weight_is_found_whatever_its_name(tmp_path, text):
    weights = read(tmp_path, text).weights
    assert weights == {("a", "b"): 1, ("b", "a"): 1, ("b", "c"): 9, ("c", "b"): 9}
    assert not read(tmp_path, text, weight="none").weighted


def test_the_user_chooses_among_several_numbers(tmp_path):
    text = "from,to,km,trust\na,b,5,1\nb,c,7,9\n"
    with pytest.raises(InputError, match=r"km, trust hold numbers.* topology.weight=NAME"):
        read(tmp_path, text)
    assert read(tmp_path, text, weight="KM").weights["b", "c"] == 7
    text = "\n".join(nx.generate_gml(nx.Graph({"a": {"b": {"km": 5}}})))
    assert not read(tmp_path, text).weighted and "km is not used" in read(tmp_path, text).notes[0]
    assert read(tmp_path, text, weight="km").weights["a", "b"] == 5


@pytest.mark.parametrize(
    ("text", "format"),
    [("graph [ node [", "GML"), ("<gexf >", "GEXF"), ("*Vertices x", "Pajek"), ("{}", "node-link")],
)
def test_a_broken_file_is_named_by_its_format(tmp_path, text, format):
    with pytest.raises(InputError, match=f"not valid {format}"):
        read(tmp_path, text)
