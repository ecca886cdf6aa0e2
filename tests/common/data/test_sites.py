"""One file a site, as tables or as LEAF's JSON."""

import json

import numpy as np
import pandas as pd
import pytest

from common.errors import InputError
from tests.common.data.loading import assert_same, load


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(50, 9, 120).round(1), "sex": rng.choice([*"fm"], 120)})
    return table.assign(y=rng.integers(2, size=120), site=np.repeat([*"abcd"], 30))


@pytest.fixture
def sites(tmp_path, frame):
    """Each saves its table in its own way."""
    (folder := tmp_path / "sites").mkdir()
    a, b, c, d = (rows.drop(columns="site") for _, rows in frame.groupby("site"))
    a.to_csv(folder / "a.csv", index=False)
    b.iloc[:, ::-1].rename(columns=str.upper).to_csv(folder / "b.CSV", sep=";", decimal=",")
    c.to_excel(folder / "c.xlsx", index=False)
    d.to_parquet(folder / "d.parquet")
    for other in ("~$c.xlsx", ".hidden.csv", "about.pdf", "old/a.csv"):
        (folder / other).parent.mkdir(exist_ok=True)
        (folder / other).write_text("no table")
    return folder


def test_a_folder_a_glob_and_a_list_are_the_table_with_a_site_column(tmp_path, frame, sites):
    frame.to_csv(tmp_path / "all.csv", index=False)
    whole = load("table", path=str(tmp_path / "all.csv"), label="y", site="site")
    for path in (str(sites), f"{sites}/?.*", sorted(map(str, sites.glob("[a-d].*")))):
        assert_same(load("table", path=path, label="y"), whole)


def test_files_of_one_name_are_named_after_their_folders(tmp_path, frame):
    for site, rows in frame.groupby("site"):
        (tmp_path / site).mkdir()
        rows.drop(columns="site").to_csv(tmp_path / site / "data.csv")
    assert load("table", path=f"{tmp_path}/*/data.csv", label="y").sites == tuple("abcd")


def test_a_test_file_belongs_to_the_site_of_its_name_or_to_none(tmp_path, frame, sites):
    for name in ("B.csv", "holdout.csv"):
        frame[:10].drop(columns="site").to_csv(tmp_path / name)
    data = load("table", path=str(sites), test_path=f"{tmp_path}/*.csv", label="y")
    assert data.sites == tuple("abcd") and len(data.train) == 120
    assert data.test.sites.tolist() == [1] * 10 + [-1] * 10


def test_a_table_may_be_its_own_test_data(sites):
    data = load("table", path=str(sites / "a.csv"), test_path=str(sites / "a.csv"), label="y")
    assert len(data.train) == 30 and data.train.inputs.equal(data.test.inputs)


def test_a_column_that_one_site_leaves_empty_is_missing_there(frame, sites):
    frame[:30].drop(columns="site").assign(sex=None).to_csv(sites / "a.csv")
    data = load("table", path=str(sites), label="y")
    at_a = data.train.inputs[data.train.sites == 0]
    assert data.shape == (3,) and len(at_a[:, 1:].unique(dim=0)) == 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda f: f.drop(columns="sex"), r"a\.csv: it lacks the columns sex"),
        (lambda f: f.assign(sex=1), r"'sex' holds numbers in .*a\.csv but texts in"),
        (lambda f: f.rename(columns={"y": "label"}), r"a\.csv: Unknown column 'y'"),
    ],
)
def test_a_site_that_differs_is_named(frame, sites, edit, message):
    edit(frame[:30].drop(columns="site")).to_csv(sites / "a.csv", index=False)
    with pytest.raises(InputError, match=message):
        load("table", path=str(sites), label="y")


def test_four_sites_are_compared_with_no_further_setting(cli, sites, tmp_path):
    data = ["dataset=table", f"dataset.path={sites}", "dataset.label=y", f"out={tmp_path}/out"]
    shown = cli("study.compare", *data, "seeds=2", "rounds=3")
    assert shown.code == 0 and "FL or DL ring" in shown.out and "table, mlp" in shown.out


def write_leaf(file, users):
    file.parent.mkdir(parents=True, exist_ok=True)
    data = {name: {"x": x, "y": y} for name, (x, y) in users.items()}
    counts = [len(y) for _, y in users.values()]
    file.write_text(json.dumps({"users": list(users), "num_samples": counts, "user_data": data}))


def test_each_user_of_leaf_is_a_site(tmp_path):
    x, y = np.random.default_rng(0).random((12, 784), np.float32), np.arange(12) % 2
    users = {"train/0": "f1", "train/1": "f2", "test/0": "f2", "all_data/0": "f1"}
    for (name, user), first in zip(users.items(), (0, 4, 8, 0), strict=True):
        rows = slice(first, first + 4)
        write_leaf(tmp_path / f"{name}.json", {user: (x[rows].tolist(), y[rows].tolist())})
    data = load("leaf", path=str(tmp_path), mean=0, std=1)
    assert data.sites == ("f1", "f2") and data.shape == (1, 28, 28)
    assert np.array_equal(data.train.inputs.flatten(1), x[:8])
    assert data.test.sites.tolist() == [1] * 4
    with pytest.raises(InputError, match="set dataset=leaf"):
        load("table", path=str(tmp_path / "test" / "0.json"), label="y")


def test_leaf_s_texts_become_character_codes(tmp_path):
    write_leaf(tmp_path / "plays.json", {"LEAR": (["to be", "or no"] * 5, [" ", "t"] * 5)})
    data = load("leaf", path=str(tmp_path / "plays.json"))
    assert data.classes == (" ", "t")
    assert set(map(bytes, data.train.inputs.tolist())) == {b"to be", b"or no"}
    write_leaf(tmp_path / "plays.json", {"LEAR": (["to be", "or"], [" ", "t"])})
    with pytest.raises(InputError, match="texts of one length"):
        load("leaf", path=str(tmp_path / "plays.json"))
