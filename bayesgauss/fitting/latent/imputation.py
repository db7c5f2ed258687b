"""The expected values of missing features, for EM."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Integer

from bayesgauss.core.maximum_likelihood import MIN_FLOOR
from bayesgauss.core.statistics import ClassStatistics
from bayesgauss.core.structure import get_diagonal, replace_zeros
from bayesgauss.data.rows import LabeledRows


class ObservedMoments(NamedTuple):
    """Statistics of each feature's observed values, whatever else is missing in their rows."""

    weight: Float[np.ndarray, "K D"]
    mean: Float[np.ndarray, "K D"]  # the overall mean, where a class has no value
    within: Float[np.ndarray, " D"]  # the variance within classes
    total: Float[np.ndarray, " D"]  # the variance over all classes
    minimum: Float[np.ndarray, " D"]
    maximum: Float[np.ndarray, " D"]


def _summarize_feature(
    values: Float[np.ndarray, " N"], rows: LabeledRows, class_count: int
) -> tuple:
    """Return one feature's part of ``ObservedMoments``."""
    is_observed = ~np.isnan(values) & (rows.weights > 0)
    values = values[is_observed]
    labels = rows.labels[is_observed]
    weight = rows.weights[is_observed]
    if not len(values):
        return np.zeros(class_count), np.zeros(class_count), 0.0, 0.0, np.inf, -np.inf
    residual = values.astype(float) - values[0]  # so that a constant stays exact
    count = np.bincount(labels, weight, class_count + 1)  # the last is of unlabelled rows
    overall = np.average(residual, weights=weight)
    total = np.bincount(labels, weight * residual, class_count + 1)
    mean = np.where(count > 0, total / replace_zeros(count), overall)
    within = np.average(np.square(residual - mean[labels]), weights=weight)
    variance = np.average(np.square(residual - overall), weights=weight)
    within = within or MIN_FLOOR * variance
    return count[:-1], values[0] + mean[:-1], within, variance, values.min(), values.max()


def compute_observed_moments(rows: LabeledRows, class_count: int) -> ObservedMoments:
    features = [_summarize_feature(values, rows, class_count) for values in rows.values.T]
    return ObservedMoments(*(np.array(field, float).T for field in zip(*features, strict=True)))


def describe_unobserved(
    statistics: ClassStatistics, observed: ObservedMoments, classes: Integer[np.ndarray, " M"]
) -> ClassStatistics:
    """Give a class the overall marginal of each feature that it never observed.

    Nothing constrains that mean, so EM would keep its first guess and grow certain of it.
    """
    statistics = dataclasses.replace(statistics, minimum=observed.minimum, maximum=observed.maximum)
    is_unobserved = (observed.weight[classes] == 0) & statistics.active
    if not is_unobserved.any():
        return statistics
    structure = statistics.structure
    mean = statistics.mean.copy()
    scatter = statistics.scatter.copy()
    statistics = dataclasses.replace(statistics, mean=mean, scatter=scatter)
    for index in np.flatnonzero(is_unobserved.any(1) & (statistics.count > 0)).tolist():
        columns = np.flatnonzero(is_unobserved[index])
        mean[index, columns] = observed.mean[classes[index], columns]
        marginal_scatter = statistics.count[index] * observed.total[columns]
        if structure.shared:
            mean[index, columns] = _regress_mean(statistics, index, is_unobserved[index])
        elif structure.dense:
            scatter[index, columns] = scatter[index, :, columns] = 0
            scatter[index, columns, columns] = marginal_scatter
        else:
            scatter[index, columns] = marginal_scatter
    return statistics


def _regress_mean(
    statistics: ClassStatistics, index: int, is_unobserved: Bool[np.ndarray, " D"]
) -> np.ndarray:
    """Predict a class's unobserved means from its others, by the other classes' total covariance.

    A tied covariance cannot widen for one class, so the overall mean would count against it.
    """
    count = np.where(np.arange(len(statistics.count)) == index, 0, statistics.count)
    if not count.any():
        return statistics.mean[index, is_unobserved]
    mean = np.average(statistics.mean, 0, count)
    total = statistics.scatter + statistics.structure.compute_outer(count, statistics.mean - mean)
    unit = np.sqrt(replace_zeros(get_diagonal(total)[0]))
    correlation = total[0] / unit / unit[:, None]
    known = ~is_unobserved & statistics.active
    standardized = (statistics.mean[index] - mean) / unit
    solution = np.linalg.lstsq(correlation[known][:, known], standardized[known], 1e-8)[0]
    return (mean + unit * (correlation[:, known] @ solution))[is_unobserved]
