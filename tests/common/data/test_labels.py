import numpy as np
import pandas as pd
import pytest

from common.data.table import Table
from common.errors import InputError

AGES = np.arange(600) % 60 + 18


def labelled(tmp_path, labels, **options):
    pd.DataFrame({"x": range(len(labels)), "y": labels}).to_csv(tmp_path / "t.csv", index=False)
    return Table(path=str(tmp_path / "t.csv"), label="y", mean=0, std=1, **options).load()


@pytest.mark.parametrize("labels", [AGES, np.arange(200) // 2, np.arange(200) % 5 / 4])
def test_a_quantity_is_not_turned_into_classes(tmp_path, labels):
    with pytest.raises(InputError, match=r"a quantity.* Set objective=regression"):
        labelled(tmp_path, labels)
    data = labelled(tmp_path, labels, regression=True)
    rows, (mean, std) = data.train.inputs[:, 0].long(), data.label_moments
    assert np.allclose(data.train.labels * std + mean, labels[rows], atol=1e-4)
    assert (mean, std) == pytest.approx((labels[rows].mean(), labels[rows].std()))


def test_many_numbered_classes_and_those_listed_as_text_stay_classes(tmp_path):
    assert len(labelled(tmp_path, np.arange(500) % 100).classes) == 100
    assert len(labelled(tmp_path, AGES, text=["y"]).classes) == 60


def test_a_quoted_label_is_its_number(tmp_path):
    assert labelled(tmp_path, ["'-1'", "'1'"] * 20).classes == ("-1", "1")


@pytest.mark.parametrize(
    ("values", "positive"),
    [([0.0, 1, 2, 3], [1, "3.0"]), (list("aBcD"), ["b", "D"]), ([False, True] * 2, True)],
)
def test_a_label_is_made_binary(tmp_path, values, positive):
    data = labelled(tmp_path, values * 10, positive=positive)
    assert data.classes == ("negative", "positive")
    assert data.train.labels.tolist() == (data.train.inputs[:, 0] % 2).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positive": "il"}, "Did you mean 'ill'"),
        ({"positive": ["ill", "well"]}, "no negative class"),
        ({"regression": True}, "needs numbers as labels, but they are ill, well"),
    ],
)
def test_a_label_that_does_not_suit_is_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        labelled(tmp_path, ["ill", "well"] * 10, **options)


def test_a_class_that_only_the_test_data_has_is_noted(tmp_path):
    (tmp_path / "test.csv").write_text("x,y\n1,0\n2,2\n3,2\n")
    (note,) = labelled(tmp_path, [0, 1] * 10, test_path=str(tmp_path / "test.csv")).notes
    assert note == "Classes without training examples, which no model can learn: 2."


def test_r_s_missing_label_is_no_class_but_a_site_may_be_called_so(tmp_path):
    (tmp_path / "t.csv").write_text("x,y,at\n" + "1,NA,EU\n2,None,NA\n3,Some,EU\n" * 10)
    data = Table(path=str(tmp_path / "t.csv"), label="y", site="at").load()
    assert (data.classes, data.sites) == (("None", "Some"), ("EU", "NA"))
    assert data.notes == ("10 rows of t.csv have no label and were left out, first line 2.",)


def test_a_label_may_have_its_column_s_name(tmp_path):
    (tmp_path / "t.csv").write_text(",age,married\n" + "1,30,married\n2,20,single\n" * 10)
    assert len(Table(path=str(tmp_path / "t.csv"), label="married").read().labels) == 20
