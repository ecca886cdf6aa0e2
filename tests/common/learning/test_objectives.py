"""Regression and the metrics, beside scikit-learn's models and scores."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import datasets
from sklearn import metrics as sk
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch.testing import assert_close

from common.aggregators import AGGREGATORS
from common.attacks import ATTACKS
from common.cli.display import futility_of
from common.errors import InputError, NotApplicable
from common.store.results import Result
from study.compare import compare
from study.report import report
from study.stress import stress

BACKDOORS = {"backdoor", "dba", "edge_case", "neurotoxin"}


def on_table(tiny, tmp_path, frame, **settings):
    frame.to_csv(tmp_path / "t.csv", index=False)
    table = {"dataset": "table", "dataset.path": str(tmp_path / "t.csv"), "dataset.label": "target"}
    tiny.base |= table | settings
    return tiny


@pytest.fixture
def diabetes(tiny, tmp_path):
    frame = datasets.load_diabetes(as_frame=True).frame
    return on_table(tiny, tmp_path, frame, objective="regression")


@pytest.fixture
def rare(tiny, tmp_path):
    """One row in thirty is positive, and the features say little about which."""
    rng, y = np.random.default_rng(0), np.arange(1500) % 30 == 0
    frame = pd.DataFrame({"a": rng.normal(y), "b": rng.normal(size=1500), "target": y})
    return on_table(tiny, tmp_path, frame, partition="iid", rounds=60)


def last_outputs(tiny, setting, **settings):
    run = tiny.played(setting, **settings)
    test = run.task.data.test
    return test.labels.numpy(), run.task.model.predict(run.models[0], test.inputs).double()


@pytest.mark.parametrize(
    ("load", "settings", "reference", "scoring"),
    [
        (datasets.load_breast_cancer, {"metric": "auc"}, LogisticRegression, "roc_auc"),
        (datasets.load_digits, {}, LogisticRegression, "accuracy"),
        (datasets.load_diabetes, {"objective": "regression"}, LinearRegression, "r2"),
    ],
)
def test_fl_matches_scikit_learn_s_linear_model(tiny, tmp_path, load, settings, reference, scoring):
    tiny = on_table(tiny, tmp_path, load(as_frame=True).frame, **settings, rounds=1000)
    data = tiny.plan("fl").load_data()
    fitted = reference().fit(data.train.inputs.numpy(), data.train.labels.numpy())
    theirs = sk.get_scorer(scoring)(fitted, data.test.inputs.numpy(), data.test.labels.numpy())
    assert tiny.run("fl").summary["score_mean"] == pytest.approx(theirs, abs=0.02)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "auc", "recall", "f1"])
def test_the_score_and_the_baseline_are_scikit_learn_s(tiny, metric, classes):
    settings = {"metric": metric, "dataset__positive": [3, 8, 9] if classes == 2 else []}
    average = "binary" if classes == 2 else "macro"

    def score(labels, probabilities):
        if metric == "auc":
            ranks = probabilities[:, 1] if classes == 2 else probabilities
            return sk.roc_auc_score(labels, ranks, multi_class="ovr")
        options = {"average": average} if metric in ("recall", "f1") else {}
        return getattr(sk, f"{metric}_score")(labels, probabilities.argmax(1), **options)

    labels, logits = last_outputs(tiny, "fl", **settings)
    summary = tiny.run("fl", **settings).summary
    constants = [score(labels, np.tile(row, (len(labels), 1))) for row in np.eye(classes)]
    assert summary["metric"] == metric
    assert summary["score_mean"] == pytest.approx(score(labels, logits.softmax(1).numpy()))
    assert summary["score_baseline"] == pytest.approx(max(constants))


def test_a_regression_is_scored_in_the_label_s_units(diabetes):
    (labels, outputs), summary = last_outputs(diabetes, "dl"), diabetes.run("dl").summary
    rmse = datasets.load_diabetes().target.std() * sk.root_mean_squared_error(labels, outputs)
    assert summary["score_mean"] == pytest.approx(sk.r2_score(labels, outputs), abs=1e-6)
    assert summary["rmse"] == pytest.approx(rmse, 0.01)
    assert (summary["score_baseline"], summary["accuracy_mean"]) == (0, None)


def test_a_step_of_a_regression_is_torch_s_on_the_mean_squared_error(diabetes):
    run = diabetes.started("dl", nodes=1, adversary__count=0)
    batches, row = run.simulation.trainer.batches, run.models[0].clone().requires_grad_()
    inputs, labels = batches.examples(batches.indices(0)[0])
    torch.nn.functional.mse_loss(inputs @ row[:-1] + row[-1], labels).backward()
    run.play()
    assert_close(run.models[0], row.detach() - 0.01 * row.grad)


def test_a_regression_s_shards_are_sorted_only_if_asked(diabetes):
    def spread(**settings):
        plan = diabetes.plan("dl", **settings)
        labels = plan.load_data().train.labels
        return np.std([labels[shard].mean() for shard in plan.shards()])

    assert spread() < 0.3 and spread(partition="by_class") > 0.9
    assert diabetes.config(partition="by_class").replace({"seed": 1}).partition.name == "by_class"


def test_divergence_scores_no_better_than_any_model(diabetes):
    ruined = diabetes.run("fl", attack="gaussian", epsilon=100).summary
    diverged = diabetes.run("fl", attack="non_finite").summary
    assert ruined["r2"] < -10 and diverged["status"] == "diverged"
    assert ruined["score_mean"] == diverged["score_mean"] == -1


@pytest.mark.parametrize("rule", AGGREGATORS.builtins)
def test_every_rule_learns_a_regression(diabetes, rule):
    summary = diabetes.run("dl", aggregator=rule, rounds=20, eval__every=20).summary
    assert summary["score_mean"] > 0.2


@pytest.mark.parametrize("attack", sorted(ATTACKS.builtins.keys() - {"none", "non_finite"}))
def test_every_attack_but_a_backdoor_reaches_a_regression(diabetes, attack):
    if attack in BACKDOORS:
        with pytest.raises(NotApplicable, match="a regression has none"):
            diabetes.models("dl", attack=attack)
    else:
        control, attacked = (
            diabetes.models("dl", attack=it, topology="ring") for it in ("none", attack)
        )
        assert 1e-4 < (attacked - control).abs().max() < np.inf


@pytest.mark.parametrize("attack", ["label_flip", "adaptive"])
def test_attacks_that_train_harm_a_regression(diabetes, attack):
    settings = {"rounds": 40, "adversary__count": 4, "aggregator": "scclip"}
    control, attacked = (diabetes.run("fl", attack=it, **settings) for it in ("none", attack))
    assert attacked.summary["score_mean"] < control.summary["score_mean"] - 0.2


def test_a_control_that_only_predicts_the_majority_says_so(rare, cli):
    shown = cli("fl.main", *rare.overrides).out
    assert "The best constant prediction scores 96.7%. The control does no better" in shown
    study = compare(rare.config(attack="backdoor"), seeds=2)
    assert "did no better than a constant" in study.findings[0].verdict
    assert (
        "does no better"
        not in cli("fl.main", *rare.overrides, "metric=auc").out.split("Setting")[-1]
    )


@pytest.mark.parametrize(
    ("score", "futility"), [(0.9675, "no better"), (0.97, "hardly better"), (0.975, "")]
)
def test_one_more_right_answer_than_the_constant_is_hardly_better(score, futility):
    summary = {"score_mean": score, "score_baseline": 0.9675}
    assert (
        futility_of([Result(None, summary, {"settings": {"attack": {"name": "none"}}})]) == futility
    )


def test_balanced_class_weights_find_the_rare_class_as_scikit_learn_s_do(rare):
    balanced = {"train__class_weights": "balanced"}
    run = rare.played("fl", **balanced, rounds=200, train={"lr": 0.05, "schedule": "cosine"})
    train, weights = run.task.data.train, run.models[0]
    fitted = LogisticRegression(class_weight="balanced").fit(train.inputs, train.labels)
    ours = [*(weights[2:4] - weights[:2]), weights[5] - weights[4]]
    assert np.allclose(ours, [*fitted.coef_[0], *fitted.intercept_], atol=0.1)
    assert rare.run("fl", metric="recall").summary["score_mean"] == 0
    assert rare.run("fl", metric="recall", **balanced).summary["score_mean"] > 0.5


def test_the_studies_and_the_report_go_by_the_metric(diabetes):
    diabetes.base |= {"attack": "ipm", "epsilon": 20, "rounds": 12, "dataset.validation": 0.2}
    study, fl, dl = compare(diabetes.config(), seeds=2), diabetes.run("fl"), diabetes.run("dl")
    gap = study.data["seats"][""]["under attack, in all"]["by_seed"][0]
    assert gap == fl.summary["score_mean"] - dl.summary["score_mean"]
    (stressed,) = stress([diabetes.config()], seeds=2, budget=8)
    assert [(it["breaks"], it["worst"]) for it in stressed.data["entries"]] == [("1", [-1, -1])] * 2
    for each in (study, stressed):
        each.store(diabetes.out, 0)
    page = report(diabetes.out, most_panels=1).read_text(encoding="utf-8")
    assert "R²" in page and "ccuracy" not in page


@pytest.mark.parametrize(
    "settings",
    [
        {"metric": "r2"},
        {"objective": "regression", "metric": "auc"},
        {"objective": "regression", "train__class_weights": "balanced"},
    ],
)
def test_what_does_not_suit_the_objective_is_refused(tiny, settings):
    with pytest.raises(InputError, match=r"does not suit|has no classes"):
        tiny.plan("fl", **settings)
