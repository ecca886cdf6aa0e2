import numpy as np
import pandas as pd
import psutil
import pytest
from torch.testing import assert_close

from common.errors import InputError
from tests.common.data.loading import assert_same, load


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "Größe": rng.normal(1500, 700, 120).round(2),
            "visits": rng.integers(0, 3000, 120),
            "colour": rng.choice(["red", "grün", "deep blue"], 120),
            "site": rng.choice(["Bern", "Zürich", "Chur"], 120, p=[0.6, 0.3, 0.1]),
            "outcome": rng.choice(["ill", "well"], 120, p=[0.2, 0.8]),
        }
    )
    table.loc[3, "Größe"], table.loc[5, "colour"] = np.nan, None
    return table


def table_of(tmp_path, content, encoding="utf-8", **options):
    (tmp_path / "table.csv").write_bytes(content.encode(encoding))
    return load(
        "table", path=str(tmp_path / "table.csv"), **{"label": "outcome", "site": "site"} | options
    )


def swiss(frame):
    swap = str.maketrans(",.", ".,")
    return frame.assign(
        **{
            name: frame[name].map(lambda v: f"{v:,}".translate(swap), na_action="ignore")
            for name in ("Größe", "visits")
        }
    )


FORMS = {
    "semicolons and decimal commas": lambda f: f.to_csv(index=False, sep=";", decimal=","),
    "thousands marks": lambda f: swiss(f).to_csv(index=False, sep=";"),
    "quoted decimal commas": lambda f: f.to_csv(index=False, decimal=","),
    "tabs, a mark and CRLF": lambda f: (
        "\ufeff" + f.to_csv(index=False, sep="\t", lineterminator="\r\n")
    ),
    "blank rows": lambda f: f.to_csv(index=False).replace("well\n", "well\n\n,,,,\n"),
    "a title": lambda f: "The outcome by site, 2027\n\n" + f.to_csv(index=False),
    "a padded title": lambda f: "sep=;\nOutcome;;;;\n" + f.to_csv(index=False, sep=";"),
    "stray spaces": lambda f: f.to_csv(index=False).replace(",", " , "),
    "letter case": lambda f: (
        f.to_csv(index=False)
        .replace("outcome", "OUTCOME")
        .replace("Bern", "BERN", 1)
        .replace("well", "Well", 2)
    ),
    "a row index": lambda f: f.to_csv(),
    "missing markers": lambda f: f.to_csv(index=False, na_rep="N/A"),
    "trailing separators": lambda f: f.to_csv(index=False).replace("\n", ",\n"),
    "a repeated header": lambda f: f[:60].to_csv(index=False) + f[60:].to_csv(index=False),
    "R's write.table": lambda f: f.to_csv(sep=" ", index_label=False, quoting=2, na_rep="NA"),
    "R's row names": lambda f: f.rename("p{}".format).to_csv(index_label=False, quoting=2),
    "single quotes": lambda f: f.to_csv(index=False, quotechar="'", quoting=1),
    "a line break in a cell": lambda f: f.replace("deep blue", "deep\nblue").to_csv(index=False),
    "a row of totals": lambda f: f.to_csv(index=False) + "Total,170000,,,\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_is_the_clean_table(tmp_path, frame, form):
    assert_same(
        table_of(tmp_path, FORMS[form](frame)), table_of(tmp_path, frame.to_csv(index=False))
    )


def test_so_it_is_in_other_encodings_and_as_parquet(tmp_path, frame):
    clean = table_of(tmp_path, frame.to_csv(index=False))
    for encoding in ("cp1252", "utf-16"):
        assert_same(table_of(tmp_path, frame.to_csv(index=False), encoding), clean)
    frame.astype({"colour": "category"}).to_parquet(tmp_path / "table.parquet")
    assert_same(
        load("table", path=str(tmp_path / "table.parquet"), label="outcome", site="site"), clean
    )


def test_so_it_is_in_a_workbook_with_a_title_and_other_sheets(tmp_path, frame):
    def book(**options):
        return load("table", path=str(tmp_path / "t.xlsx"), label="outcome", site="site", **options)

    with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
        pd.DataFrame(["Outcome", "by site"]).to_excel(writer, sheet_name="About", index=False)
        frame.to_excel(writer, sheet_name="Data", index=False, startrow=3, startcol=1, na_rep="n/a")
        writer.sheets["Data"]["A1"] = "Patients, 2027"
    assert_same(book(), table_of(tmp_path, frame.to_csv(index=False)))
    assert book().notes == ("Left out as a title, in t.xlsx: Patients, 2027",)
    with pd.ExcelWriter(tmp_path / "t.xlsx", mode="a") as writer:
        frame[:60].to_excel(writer, sheet_name="Older")
    with pytest.raises(InputError, match="several tables: Data, Older"):
        book()
    assert len(book(sheet="older").train) == 48


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_so_it_is_without_a_header(tmp_path, frame, separator):
    text = frame.to_csv(index=False, header=False, sep=separator, na_rep="?")
    bare = table_of(tmp_path, "Patients\n" + text, header=False, label=-1, site=3)
    assert_same(bare, table_of(tmp_path, frame.to_csv(index=False)))


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        ("6,-0.13,0.64,0\n5,0.1,-0.54,1\n3,1.3,0.95,1\n4,0,0,0\n", 3, "line 3 .* looks like data"),
        ("1.5,2,0\n2.5,3,1\n", 0, "line 1 .* looks like data"),
        ("1.5,yes\n2.5,no\n3.5,yes\n", "yes", "looks like data"),
        ("1.5,yes\n2.5,no\n3.5,yes\n", -1, "Unknown column"),
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(tmp_path, text, label, message):
    with pytest.raises(InputError, match=f"{message}.* dataset.header=false"):
        table_of(tmp_path, text, label=label, site=None)


def test_a_header_may_number_its_columns(tmp_path, frame):
    text = frame.set_axis(range(5), axis=1).to_csv(index=False)
    numbered = table_of(tmp_path, text, label=4, site=3)
    assert_same(numbered, table_of(tmp_path, frame.to_csv(index=False)))
    assert numbered.notes == ("Line 1 was read as the header, though it holds numbers.",)


@pytest.mark.parametrize("second", ["high", '"high', 'high"'])
def test_a_stray_quote_swallows_no_rows(tmp_path, second):
    rows = [f"{row},{'ab'[row % 2]},low" for row in range(200)]
    rows[60], rows[90] = '60,a,"high', f"90,a,{second}"
    with pytest.raises(InputError, match="line 62 opens a quote"):
        table_of(tmp_path, "\n".join(["x,y,level", *rows]), label="y", site=None)


def test_further_marks_of_a_missing_value(tmp_path, frame):
    frame.loc[7, "visits"] = 0
    marked = frame.fillna({"Größe": -9.0, "colour": "Unknown"}).to_csv(index=False)
    clean = table_of(tmp_path, frame.to_csv(index=False))
    assert_same(table_of(tmp_path, marked, missing=[-9, "unknown"]), clean)
    zeros = frame.fillna({"Größe": 0}).to_csv(index=False)
    assert_same(table_of(tmp_path, zeros, missing={"GRÖSSE": 0}), clean)


def test_a_table_s_features_are_scaled_on_training_data_only(tmp_path, frame):
    frame[90:].assign(visits=10**6, colour="new").to_csv(tmp_path / "test.csv", index=False)
    data = table_of(tmp_path, frame[:90].to_csv(index=False), test_path=str(tmp_path / "test.csv"))
    numbers = frame[["Größe", "visits"]][:90]
    expected = ((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0)
    assert np.allclose(data.train.inputs[:, :2], expected, atol=1e-5)
    assert data.shape == (6,) and data.test.inputs[:, 1].min() > 100
    assert (data.test.inputs[:, 4] == 0).all()  # the colour that training never saw


def test_held_out_data_is_stratified_by_site_and_class(tmp_path, frame):
    data = table_of(tmp_path, frame.to_csv(index=False), validation=0.25)
    assert [len(split) for split in (data.train, data.validation, data.test)] == [72, 24, 24]
    expected = 0.2 * frame.groupby(["site", "outcome"]).size().to_numpy()
    assert (
        np.abs(
            (2 * data.test.sites + data.test.labels).bincount(minlength=6).numpy() - expected
        ).max()
        < 1
    )
    assert (
        len(
            {
                tuple(row)
                for split in (data.train, data.validation, data.test)
                for row in split.inputs.tolist()
            }
        )
        == 120
    )


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda f: f, {"label": "outcom"}, "Did you mean 'outcome'"),
        (lambda f: f[:0], {}, "no rows"),
        (lambda f: f, {"site": "city"}, "Unknown column in dataset.site"),
        (lambda f: f, {"label": "Größe"}, "is not a class"),
        (lambda f: f, {"label": "visits"}, "different values"),
        (
            lambda f: f.assign(visits=["<5", *f.visits[1:]]),
            {},
            "table.csv: column 'visits', line 2: '<5' is not a plain number",
        ),
        (lambda f: f.assign(visits=f.visits.map("{}%".format)), {}, "is not a plain number"),
        (
            lambda f: f.drop(columns="Größe").assign(visits=f.visits.map("{:,}".format)),
            {},
            "two ways. Set dataset.decimal",
        ),
        (lambda f: f.assign(visits=np.inf), {}, "not finite"),
        (lambda f: f.assign(patient=f.index.map("p{}".format)), {}, "like an identifier"),
        (lambda f: f.assign(site=["", *f.site[1:]]), {}, "line 2 .* is no site"),
        (lambda f: f.rename(columns={"visits": "Colour"}), {}, "more than one column named colour"),
    ],
)
def test_an_ambiguous_or_faulty_table_is_named(tmp_path, frame, edit, options, message):
    with pytest.raises(InputError, match=message):
        table_of(tmp_path, edit(frame).to_csv(index=False), **options)


def test_a_row_that_is_cut_short_is_named(tmp_path, frame):
    with pytest.raises(InputError, match=r"table.csv: line 122 has 2 cells"):
        table_of(tmp_path, frame.to_csv(index=False) + "1,2\n")


@pytest.fixture
def sited(tiny, tmp_path, frame):
    frame.to_csv(tmp_path / "sites.csv", index=False)
    tiny.base |= {
        "dataset": "table",
        "dataset.path": str(tmp_path / "sites.csv"),
        "dataset.label": "outcome",
        "dataset.site": "site",
    }
    return tiny


def test_sites_are_the_nodes_and_size_weighs_them(sited, cli):
    settings = {"mixing": "size", "adversary__count": 0}
    run = sited.played("dl", **settings)
    sizes = run.task.data.train.sites.bincount()
    assert run.roster.names == ("Bern", "Chur", "Zürich")
    assert [run.control.inputs[1][node] for node in range(3)] == pytest.approx(
        (sizes / 96).tolist()
    )
    assert_close(sited.models("fl", **settings), run.models)

    test = run.task.data.test
    hits = (run.task.model.predict(run.models[0], test.inputs).argmax(1) == test.labels).double()
    last = sited.run("dl", **settings).metrics.query("round == 5")
    assert last.site_accuracy.tolist() == pytest.approx(
        [hits[test.sites == site].mean().item() for site in range(3)]
    )
    assert last.balanced_accuracy.iloc[0] == pytest.approx(
        np.mean([hits[test.labels == c].mean() for c in (0, 1)])
    )
    assert "balanced accuracy   site accuracy" in cli("dl.main", *sited.overrides).out


def test_sites_and_the_graph_s_nodes_must_match(sited, tmp_path):
    def run(edges, **settings):
        (tmp_path / "graph").write_text(edges, encoding="utf-8")
        return sited.run("dl", topology="file", topology__path=str(tmp_path / "graph"), **settings)

    with pytest.raises(
        InputError, match=r"not nodes: Chur\. Honest nodes without training data: Basel"
    ):
        run("Bern Basel\nBasel Zürich\n")
    outsider = run("bern Eve\nEve ZÜRICH\nEve Chur\n", adversary__nodes=["Eve"], attack="alie")
    assert list(outsider.summary["accuracy_by_node"]) == ["bern", "Chur", "ZÜRICH"]


def test_a_table_that_cannot_fit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(psutil.Process().memory_info().rss // 2**20 + 200))
    pd.DataFrame(np.zeros((10**6, 10), bool)).rename(columns=str).to_parquet(tmp_path / "t.parquet")
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(10**8)
    for name in ("t.parquet", "t.csv"):
        with pytest.raises(InputError, match="GB of memory"):
            load("table", path=str(tmp_path / name), label="9")


def test_a_last_column_without_a_name_is_not_taken_for_row_names(tmp_path):
    with pytest.raises(InputError, match="line 2 has 3 cells"):
        table_of(tmp_path, "x,y,\n1,0,5\n2,1,6\n", label="y", site=None)
