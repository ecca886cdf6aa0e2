"""What a model is judged by. Higher is better for each.

scikit-learn computes all but the two accuracies. It is slow to import, so that waits for a call.
"""

import math

import numpy as np

NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "recall": "recall",
    "f1": "F1",
    "r2": "R\N{SUPERSCRIPT TWO}",
}


def chance(metric: str, classes: int) -> float:
    """What a diverged model scores. Guessing another example's label has an R^2 of -1."""
    return {"auc": 0.5, "recall": 0.0, "f1": 0.0, "r2": -1.0}.get(metric, 1 / classes)


def auc(labels: np.ndarray, logits: np.ndarray) -> float:
    """Of several classes, the mean of each against the rest. NaN if there is only one."""
    from scipy.special import log_softmax
    from sklearn.metrics import roc_auc_score

    if len(present := np.unique(labels)) < 2:
        return math.nan
    if logits.shape[1] == 2:
        return roc_auc_score(labels, logits[:, 1] - logits[:, 0])
    return roc_auc_score(labels[:, None] == present, log_softmax(logits, 1)[:, present])


def recall_or_f1(metric: str, labels: np.ndarray, logits: np.ndarray) -> float:
    """Of the second of two classes, or the mean over those that occur."""
    from sklearn.metrics import f1_score, recall_score

    judged = [1] if logits.shape[1] == 2 else np.unique(labels)
    if not np.isin(labels, judged).any():
        return math.nan
    score = f1_score if metric == "f1" else recall_score
    return score(labels, logits.argmax(1), labels=judged, average="macro")


def r2(labels: np.ndarray, predictions: np.ndarray) -> float:
    """NaN if the labels are all alike."""
    from sklearn.metrics import r2_score

    return r2_score(labels, predictions) if np.ptp(labels) else math.nan
