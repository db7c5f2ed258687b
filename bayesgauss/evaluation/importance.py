"""How much worse held-out predictions get without each feature."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from bayesgauss.core.scoring import compute_probabilities
from bayesgauss.data.arguments import validate_boolean
from bayesgauss.data.labels import FOLD_COUNT
from bayesgauss.data.rows import count_missing_values, select_rows, split_rows
from bayesgauss.data.schema import Table
from bayesgauss.evaluation.metrics import compute_log_losses, estimate_means, find_clusters
from bayesgauss.execution.progress import track_progress
from bayesgauss.fitting.result import FitResult, get_fit_result
from bayesgauss.fitting.training_predictions import detect_training_rows, hold_out_training_rows
from bayesgauss.interpretation.report import get_feature_index
from bayesgauss.model.prediction import estimate_cost, predict_rows

type _Predictor = Callable[[Float[np.ndarray, "V n D"]], Float[np.ndarray, "V K n"]]  # of logits


def feature_importance(
    model: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    training_rows: bool | None = None,
    feature_groups: Mapping[Any, Any] | None = None,
) -> pd.DataFrame:
    """Measure each feature by marginalising it out of held-out predictions.

    The result is what a feature adds to all the others, so two copies of one both score about zero.

    Parameters
    ----------
    model : fitted bayesgauss classifier
    X, y
        The training rows, which are held out as in ``loo_proba``, or new rows, which are predicted.
    sample_weight : (N,), optional
        For training rows, the weights that were passed to ``fit``.
    groups : (N,), optional
        Rows that are not independent. They are held out together, and count as one in the
        standard errors. For training rows the default is the groups of the fit.
    training_rows : bool, optional
        Whether the model was fitted on these rows. By default that is detected, and rows that
        seem to be only a part of the training rows raise ``ValueError``.
    feature_groups : mapping, optional
        A list of columns for each name. Each list is marginalised as a whole, and the table has a
        row for each name in place of each feature. Unnamed columns are given by index.

    Returns
    -------
    DataFrame
        Indexed by feature, the most important first. ``importance`` is the increase in log loss,
        and ``error_increase`` that in the error rate; each has a standard error (``_se``).
        ``held_out`` is the scheme.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> table = bg.feature_importance(bg.BayesianGaussianClassifier().fit(X, y), X, y)
    >>> sorted(table.index[:2])
    ['petal length (cm)', 'petal width (cm)']
    """
    result = get_fit_result(model)
    names, masks = _create_masks(get_feature_index(result), feature_groups)
    rows = result.read_labeled_rows(X, y, sample_weight, groups)
    indices = np.flatnonzero((rows.labels < len(result.classes)) & (rows.weights > 0))
    if not len(indices):
        raise ValueError("X has no labelled row with a positive weight. Pass rows to score.")
    count_missing_values(Table(rows.values, result.schema))  # raises for an infinity
    if training_rows is None:
        training_rows = detect_training_rows(result, rows)
    predict: _Predictor = partial(_predict_new_rows, result)
    scheme = "test set"
    if validate_boolean("training_rows", training_rows):
        held_out, sample_indices = hold_out_training_rows(result, rows, FOLD_COUNT)
        indices = np.flatnonzero(sample_indices >= 0)
        predict = partial(held_out.predict_logits, result.model, sample_indices[indices])
        scheme = held_out.describe_scheme(result.model)
        if (sample_groups := held_out.sample.rows.groups) is not None:
            rows = rows._replace(groups=sample_groups[sample_indices])
    values, labels, weight, _ = rows = select_rows(rows, indices)
    clusters = find_clusters(rows, result.schema)

    # The first variant masks no column.
    masks = np.pad(masks, ((1, 0), (0, 0)))
    records = []
    baseline = None
    width = 1 + values.shape[1] + len(result.classes)
    blocks = list(split_rows(len(masks), 1 + len(indices) * width // 4))
    for block in track_progress(blocks, "Features"):
        with np.errstate(all="ignore"):
            variants = predict(np.where(masks[block, None], np.nan, values))
        for proba in map(compute_probabilities, variants):
            losses = np.stack([compute_log_losses(proba, labels), proba.argmax(1) != labels])
            baseline = losses if baseline is None else baseline
            increase = dict(zip(("importance", "error_increase"), losses - baseline, strict=True))
            records.append(estimate_means(increase, clusters, weight))
    table = pd.DataFrame(records[1:], names).assign(held_out=scheme)
    return table.sort_values("importance", ascending=False, kind="stable")


def _create_masks(
    features: pd.Index, feature_groups: Mapping[Any, Any] | None
) -> tuple[pd.Index, Bool[np.ndarray, "V D"]]:
    """Return the name of each row of the table, and the columns that it marginalises."""
    if feature_groups is None:
        return features, np.eye(len(features), dtype=bool)
    if not isinstance(feature_groups, Mapping) or not feature_groups:
        raise ValueError(
            f"feature_groups is {feature_groups!r}. Pass a mapping from names to lists of columns."
        )
    masks = []
    for name, columns in feature_groups.items():
        if not pd.api.types.is_list_like(columns) or not (columns := list(columns)):
            raise ValueError(f"feature_groups[{name!r}] is {columns!r}. Pass a list of columns.")
        if unknown := [column for column in columns if column not in features]:
            raise ValueError(
                f"feature_groups[{name!r}] has the unknown column {unknown[0]!r}. Use the fitted "
                f"columns, such as {features[0]!r}."
            )
        masks.append(features.isin(columns))
    return pd.Index(list(feature_groups), name=features.name, tupleize_cols=False), np.array(masks)


def _predict_new_rows(result: FitResult, masked: Float[np.ndarray, "V n D"]) -> np.ndarray:
    table = Table(masked.reshape(-1, masked.shape[2]), result.schema)
    cost = estimate_cost(result.model)._replace(tile_rows=0)  # incomplete rows are not compiled
    logits = predict_rows(result.model, table, "log_proba", "float64", cost)
    return logits.reshape(*masked.shape[:2], -1).mT
