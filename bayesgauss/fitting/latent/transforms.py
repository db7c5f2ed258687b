"""Choose each feature's monotone transform: the identity, or asinh((x − center) / scale)."""

from __future__ import annotations

import dataclasses
from itertools import product

import numpy as np
from jaxtyping import Float

from bayesgauss.core.features import FeatureMap
from bayesgauss.core.statistics import find_varying_features
from bayesgauss.core.structure import replace_zeros
from bayesgauss.data.rows import compute_medians
from bayesgauss.fitting.summaries.sample import TrainingSample

_SCALES = (0.03, 0.1, 0.3, 1.0, 3.0)  # in standard deviations
_MIN_GAIN = 0.02  # in log-likelihood per row; a smaller one keeps the identity
_MAX_ROW_COUNT = 512


def _search_transforms(
    X: Float[np.ndarray, "N D"], weight: Float[np.ndarray, "N 1"], labels: np.ndarray
) -> tuple[Float[np.ndarray, " D"], Float[np.ndarray, " D"]]:
    """Return each feature's best center and scale, or zeros for the identity."""
    median = compute_medians(X)
    membership = (labels == np.unique(labels)[:, None]).astype(float)
    weight = weight * ~np.isnan(X)
    X = np.where(np.isnan(X), median, X)
    class_weight = membership @ weight
    total = weight.sum(0)

    def compute_log_likelihood(values: Float[np.ndarray, "N D"]) -> Float[np.ndarray, " D"]:
        mean = membership @ (weight * values) / replace_zeros(class_weight)
        scatter = membership @ (weight * np.square(values - membership.T @ mean))
        # Shrunk to the pooled variance, or a class that is constant would win by its own spike.
        variance = (scatter / replace_zeros(class_weight) + scatter.sum(0) / total) / 2
        return -(class_weight * np.log(variance)).sum(0) / (2 * total)

    deviation = np.sqrt((weight * np.square(X - (weight * X).sum(0) / total)).sum(0) / total)
    best_score = compute_log_likelihood(X - median) + _MIN_GAIN + 2 / total
    center, scale = np.zeros((2, X.shape[1]))
    for origin, multiple in product((X.min(0), median, X.max(0)), _SCALES):
        width = multiple * deviation
        standardized = (X - origin) / width
        root = np.sqrt(1 + np.square(standardized))
        log_jacobian = -(weight * np.log(root)).sum(0) / total - np.log(width)
        transformed = np.copysign(np.log(np.abs(standardized) + root), standardized)
        score = compute_log_likelihood(transformed) + log_jacobian
        is_better = score > best_score + 1e-9
        for best, value in ((best_score, score), (center, origin), (scale, width)):
            best[is_better] = value[is_better]
    return center, scale


def choose_transform(sample: TrainingSample) -> FeatureMap | None:
    """Maximise each feature's within-class Gaussian likelihood, with the Jacobian.

    Returns None if every feature is best left as it is.
    """
    indices, weight = sample.select_scored_rows(_MAX_ROW_COUNT)
    X = sample.rows.values[indices]
    schema = sample.schema
    low: np.ndarray = np.fmin.reduce(X)
    high: np.ndarray = np.fmax.reduce(X)
    has_shape = ((low < X) & (high > X)).any(0)  # a binary feature has none to repair
    has_shape &= find_varying_features(low, high) & ~schema.is_categorical
    center, scale = np.zeros((2, schema.feature_count))
    center[has_shape], scale[has_shape] = _search_transforms(
        X[:, has_shape], weight[:, None], sample.rows.labels[indices]
    )
    if not scale.any():
        return None
    features = schema.features or FeatureMap((0,) * schema.feature_count)
    return dataclasses.replace(features, center=center, scale=scale)
