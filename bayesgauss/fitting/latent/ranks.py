"""The normal scores of the few columns that separate the classes best."""

from __future__ import annotations

import dataclasses

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from bayesgauss.core.features import FeatureMap
from bayesgauss.core.statistics import find_varying_features
from bayesgauss.data.rows import fill_with_medians
from bayesgauss.fitting.summaries.sample import TrainingSample
from bayesgauss.fitting.wilks import select_forward

_MAX_SELECTED_COUNT = 16
_KNOT_COUNT = 16
_MAX_ROW_COUNT = 2048
_RIDGE = 0.01


def choose_ranks(sample: TrainingSample) -> FeatureMap:
    """Return the map of the best columns, in the order of their selection."""
    schema = sample.schema
    indices, weight = sample.select_scored_rows(_MAX_ROW_COUNT)
    numeric = np.flatnonzero(~schema.is_categorical)
    X = fill_with_medians(sample.rows.values[indices][:, numeric])
    X = np.where(find_varying_features(X.min(0), X.max(0)), X, X[0])  # ranks would amplify rounding
    scores = ndtri((rankdata(X, axis=0) - 0.5) / len(X))
    count = min(_MAX_SELECTED_COUNT, len(numeric))
    selected = select_forward(scores, sample.rows.labels[indices], weight, count, _RIDGE)
    positions = np.linspace(0, len(X) - 1, _KNOT_COUNT).round().astype(int)
    knots, knot_scores = (np.sort(each[:, selected].T)[:, positions] for each in (X, scores))
    features = schema.features or FeatureMap((0,) * schema.feature_count)
    return dataclasses.replace(
        features, columns=numeric[selected], knots=knots, knot_scores=knot_scores
    )


def select_ranks(features: FeatureMap, count: int) -> FeatureMap:
    """Keep the first ``count`` columns of ``choose_ranks``."""
    names = "columns", "knots", "knot_scores"
    return dataclasses.replace(
        features, **{name: getattr(features, name)[:count] for name in names}
    )
