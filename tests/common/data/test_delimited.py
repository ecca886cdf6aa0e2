"""Tables and graph files share one rule for numbers."""

import numpy as np
import pytest

from common.data.delimited import csv_text, separators_of, table_of
from common.data.table import Table
from common.errors import InputError
from common.network.graph_file import read_graph


def as_a_table(file):
    table = Table(path=str(file), label="source", drop=("target",))
    return table.read().inputs[:, 0].tolist()


def as_a_graph(file):
    weights = read_graph(str(file)).weights
    return [weights["a", "b"], weights["b", "c"]]


def file_of(tmp_path, first, second):
    file = tmp_path / "links.csv"
    file.write_text(f"source;target;weight\na;b;{first}\nb;c;{second}\n", encoding="utf-8")
    return file


@pytest.mark.parametrize("read", [as_a_table, as_a_graph])
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (("1,500", "0,5"), [1.5, 0.5]),
        (("1,500", "0.5"), [1500, 0.5]),
        (("1.500", "0,5"), [1500, 0.5]),
        (("1.500", "9"), [1.5, 9]),
        (("1'500", "2E-1"), [1500, 0.2]),
    ],
)
def test_the_other_numbers_settle_the_decimal_mark(tmp_path, read, cells, values):
    assert read(file_of(tmp_path, *cells)) == values


@pytest.mark.parametrize("read", [as_a_table, as_a_graph])
@pytest.mark.parametrize("cell", ["1,500", "1.500"])
def test_a_mark_that_nothing_settles_is_refused(tmp_path, read, cell):
    with pytest.raises(InputError, match=rf"line 3.*'{cell}'.* can be read in two ways"):
        read(file_of(tmp_path, "900", cell))


@pytest.mark.parametrize(
    ("text", "separator"),
    [
        ("a;b;0,5\nb;c;0,25\n", ";"),
        ("Links; 2027\nSt. Gallen,Bern\nBern,Bad Ragaz\n", ","),
        ("a ,\tb\nb ,\tc\n", ","),
        ("a b {'weight': 1, 'km': 2}\n", " "),
    ],
)
def test_the_likeliest_separator(text, separator):
    assert separators_of(text)[0] == separator


def test_a_table_s_label_overrules_a_separator_within_its_cells(tmp_path):
    (tmp_path / "table.csv").write_text("tags,outcome\na;b,ill\na;c,well\n")
    examples = Table(path=str(tmp_path / "table.csv"), label="outcome").read()
    assert examples.labels.tolist() == ["ill", "well"]


def test_valid_utf_8_is_always_read_as_such(tmp_path):
    rng = np.random.default_rng(0)
    names = ["".join(map(chr, rng.integers(0x4E00, 0x9FA5, 4))) for _ in range(200)]
    for name in ["光稻柜库", "Ã©", *names]:
        (tmp_path / "links").write_text(f"a,{name}\n", encoding="utf-8")
        assert read_graph(str(tmp_path / "links")).names == ("a", name)


def test_written_text_is_never_a_formula():
    records = [{"node": "=1+1", "loss": -1.5}, {"node": "a,b", "-x": 2}]
    assert csv_text(table_of(records)) == "node,loss,'-x\n'=1+1,-1.5,\n\"a,b\",,2\n"
