"""The probabilities that curves are drawn from: held out, if the rows are the training rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import log_softmax

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.data.arguments import validate_boolean
from bayesgauss.fitting.training_predictions import detect_training_rows, hold_out_training_rows
from bayesgauss.plot.arguments import read_class_indices

_NEW_ROWS = "test rows"
_UNKNOWN_ROWS = "rows as given, not held out"


class Predictions(NamedTuple):
    log_proba: Float[np.ndarray, "N K"]
    y_true: Bool[np.ndarray, "N K"]  # whether each class is the row's true one
    source: str  # which rows these are, and how they were held out


def _create_predictions(log_proba: np.ndarray, labels: np.ndarray, source: str) -> Predictions:
    y_true = np.equal.outer(labels, np.arange(log_proba.shape[1]))
    is_labeled = y_true.any(1)
    return Predictions(log_proba[is_labeled], y_true[is_labeled], source)


def _predict_log_proba(model: Any, X: Any) -> Float[np.ndarray, "N K"]:
    if hasattr(model, "predict_log_proba"):
        return np.array(copy_to_host(model.predict_log_proba(X)), float)
    return np.log(model.predict_proba(X), dtype=float)


@np.errstate(all="ignore")
def predict_labeled_rows(
    model: Any, X: Any, y: Any, sample_weight: Any, training_rows: bool | None
) -> Predictions:
    """Predict rows, and hold them out if they are a bayesgauss classifier's training rows."""
    if training_rows is not None:
        validate_boolean("training_rows", training_rows)
    log_proba = _predict_log_proba(model, X)
    if (result := getattr(model, "fit_result_", None)) is None:
        labels = read_class_indices(model.classes_, y, len(log_proba))
        is_new = training_rows is not None and not training_rows
        return _create_predictions(log_proba, labels, _NEW_ROWS if is_new else _UNKNOWN_ROWS)
    rows = result.read_labeled_rows(X, y, sample_weight)
    if training_rows is None:
        try:
            training_rows = detect_training_rows(result, rows)
        except ValueError:  # only some of them are training rows, or their weights differ
            return _create_predictions(
                log_proba, rows.labels, "may include training rows, not held out"
            )
    if not training_rows:
        return _create_predictions(log_proba, rows.labels, _NEW_ROWS)
    held_out, indices = hold_out_training_rows(result, rows)
    is_used = indices >= 0
    logits = held_out.predict_logits(result.model, indices[is_used])[0]
    log_proba[is_used] = log_softmax(logits.T, 1)
    source = f"training rows, held out: {held_out.describe_scheme(result.model)}"
    return _create_predictions(log_proba, rows.labels, source)
