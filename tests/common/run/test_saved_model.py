"""A saved model predicts new rows as the run scored them, without the training data."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import log_loss, r2_score

from common.errors import InputError
from study import predict


@pytest.fixture
def rows(tiny, tmp_path):
    """The test rows. Their wards are all numbers, unlike those of the training rows."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": rng.normal(5000, 900, 200).round(1),
            "ward": [*rng.choice(["a", "b", "c", "7"], 160), *["7"] * 40],
            "seen": pd.date_range("2020-01-01", periods=200)[rng.permutation(200)],
        }
    )
    frame["stay"] = frame["size"] / 100 + rng.normal(size=200)
    frame["outcome"] = np.where(frame["stay"] > 50, "well", "ill")
    frame.loc[[3, 170], "size"] = np.nan
    frame[:160].to_csv(tmp_path / "train.csv", index=False)
    frame[160:].to_csv(tmp_path / "test.csv", index=False)
    files = {"dataset.path": tmp_path / "train.csv", "dataset.test_path": tmp_path / "test.csv"}
    tiny.base |= {key: str(file) for key, file in files.items()}
    tiny.base |= {"dataset": "table", "model": "mlp", "save_models": True, "partition": "iid"}
    return frame[160:]


def test_classes_and_probabilities_from_a_frame_or_a_file_saved_otherwise(tiny, tmp_path, rows):
    result = tiny.run("fl", dataset__label="outcome", dataset__drop="stay")
    (tmp_path / "train.csv").unlink()
    new = rows[["seen", "ward", "size"]].rename(columns=str.upper)
    new.to_csv(tmp_path / "new.csv", sep=";", decimal=",", date_format="%d.%m.%Y")
    for examples in (new, tmp_path / "new.csv"):
        table, summary = predict(result.folder, examples), result.summary
        assert np.mean(table.prediction.values == rows.outcome) == summary["score_mean"]
        assert log_loss(rows.outcome, table[["ill", "well"]]) == pytest.approx(summary["loss"])
    about = json.loads((result.folder / "models" / "description.json").read_text())
    assert about["table"]["features"][:3] == ["size", "ward: 7", "ward: a"]


def test_a_regression_predicts_in_the_label_s_units_at_each_node(tiny, rows):
    result = tiny.run("dl", objective="regression", dataset__label="stay", topology="ring")
    for node, score in result.summary["score_by_node"].items():
        predicted = predict(result, rows, node=node).prediction
        assert r2_score(rows.stay, predicted) == pytest.approx(score, abs=1e-5)
    with pytest.raises(InputError, match="Choose one with node="):
        predict(result, rows)
    with pytest.raises(InputError, match="lacks the columns ward"):
        predict(result, rows.drop(columns="ward"), node=0)
    with pytest.raises(InputError, match="'size' must hold numbers"):
        predict(result, rows.assign(size="large"), node=0)
    new, missing = (predict(result, rows.assign(ward=it), node=0) for it in ("z", None))
    assert new.equals(missing) and new.index.equals(rows.index)


def test_arrays_and_image_files(tiny, tmp_path):
    x = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
    y = np.arange(60) % 3
    np.savez(tmp_path / "a.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    settings = {"dataset__path": str(tmp_path / "a.npz"), "model": "resnet", "rounds": 2}
    result = tiny.run("fl", save_models=True, **settings)
    probabilities = predict(result, x[40:])[["0", "1", "2"]]
    assert log_loss(y[40:], probabilities) == pytest.approx(result.summary["loss"], 1e-5)
    Image.fromarray(x[40]).save(tmp_path / "one.png")
    assert np.allclose(predict(result, [tmp_path / "one.png"])[["0", "1", "2"]], probabilities[:1])
    with pytest.raises(InputError, match="must be bytes"):
        predict(result, x / 255)
    with pytest.raises(InputError, match="save_models=true"):
        predict(tiny.run("fl"), x)
