"""Weighted k-means within each class, which starts a mixture's components."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.core.shrinkage import (
    Shrinkage,
    compute_mean_only_posterior,
    compute_prior_covariance,
    compute_prior_target,
)
from bayesgauss.core.structure import compute_whitener, replace_zeros
from bayesgauss.data.rows import LabeledRows, fill_with_medians
from bayesgauss.execution.reduction import sort_by_class
from bayesgauss.fitting.latent.assignment import Assignment, assign_whole_rows
from bayesgauss.fitting.summaries.accumulate import accumulate_statistics
from bayesgauss.model.member import Member, Metric

MIN_COMPONENT_ROWS = 10  # the mean and scatter of fewer distinct rows would disclose them
_MIN_SEED_ROWS = 6  # fewer, as small clusters then merge, and the others end near that minimum
_ITERATION_COUNT = 4


def count_components(row_count: np.ndarray | int, max_count: int) -> np.ndarray:
    """Return how many components a class of so many distinct rows starts with."""
    count = np.minimum(row_count // _MIN_SEED_ROWS, max_count)
    return np.where(row_count < 2 * MIN_COMPONENT_ROWS, 1, count)


def standardize_rows(
    rows: LabeledRows, member: Member, class_count: int, metric: Metric
) -> np.ndarray:
    """Scale rows by the prior's diagonal target, or by their covariance if that is "pooled"."""
    rows = rows._replace(values=fill_with_medians(rows.values))
    statistics = accumulate_statistics(rows, class_count, "tied" if metric == "pooled" else "diag")
    by_range, unit_weight = member.prior[2:] if isinstance(member.prior, Shrinkage) else (0, 1.0)
    target = compute_prior_target(statistics, by_range, unit_weight)
    if metric != "pooled":
        return (rows.values - target.mean) * (statistics.active / np.sqrt(target.variance))
    mean_only = compute_mean_only_posterior(statistics, target, 1.0)
    covariance = compute_prior_covariance(mean_only, target, diagonal_share=0.1)
    return (rows.values - target.mean) @ compute_whitener(covariance, statistics.active)[0].T


def _emphasize_bimodal_features(X: Float[np.ndarray, "n D"]) -> Float[np.ndarray, "n D"]:
    """Scale centered features by Sarle's bimodality coefficient, in place of their variances."""
    X = X / replace_zeros(X.std(0))
    square = X * X
    return X * (1 + np.square((square * X).mean(0))) / replace_zeros((square * square).mean(0))


def _choose_seeds(
    X: Float[np.ndarray, "n D"], weight: np.ndarray, count: int, rng: np.random.Generator
) -> Float[np.ndarray, "M D"]:
    """Greedy k-means++: take the best of three rows that are drawn by squared distance."""
    norms = np.vecdot(X, X)
    seeds = []
    distance = np.full(len(X), np.inf)
    cumulative = weight.cumsum()
    for uniform in rng.random((count, 3)):
        trials = cumulative[:-1].searchsorted(uniform * cumulative[-1])
        distances = np.minimum(norms[trials, None] - 2 * X[trials] @ X.T + norms, distance)
        best = (distances @ weight).astype(np.float32).argmin()  # rounding error breaks no tie
        seeds.append(trials[best])
        distance = distances[best]
        cumulative = (weight * distance).cumsum()
    return X[seeds]


def _run_k_means(
    X: Float[np.ndarray, "n D"], weight: np.ndarray, count: int, rng: np.random.Generator
) -> Integer[np.ndarray, " n"]:
    """Number the rows' clusters. scikit-learn's k-means costs milliseconds in each call."""

    def compute_proximity(centers: np.ndarray) -> Float[np.ndarray, "n M"]:
        return (X @ centers.T - np.vecdot(centers, centers) / 2).astype(np.float32)

    proximity = compute_proximity(_choose_seeds(X, weight, count, rng))
    for _ in range(_ITERATION_COUNT):
        membership = (proximity.argmax(1) == np.arange(count)[:, None]) * weight
        proximity = compute_proximity(membership @ X / replace_zeros(membership.sum(1))[:, None])
    clusters = proximity.argmax(1)
    is_kept = np.ones(count, bool)
    while True:  # the smallest cluster joins its neighbors
        sizes = np.where(is_kept, np.bincount(clusters, minlength=count), np.inf)
        if sizes[smallest := sizes.argmin()] >= MIN_COMPONENT_ROWS:
            return (is_kept.cumsum() - 1)[clusters]
        is_kept[smallest] = False
        proximity[:, smallest] = -np.inf
        is_moved = clusters == smallest
        clusters[is_moved] = proximity[is_moved].argmax(1)


def cluster_classes(
    rows: LabeledRows, class_count: int, max_count: int, metric: Metric, rng: np.random.Generator
) -> tuple[Assignment, Integer[np.ndarray, " M"]]:
    """Assign standardized, labelled rows to components; also return each component's class."""
    order, starts = sort_by_class(np.where(rows.weights > 0, rows.labels, class_count), class_count)
    order = order[: starts[-1]]
    components = []
    sizes = list[int]()
    for indices in np.split(order, starts[1:-1]):
        clusters = np.zeros(len(indices), int)
        if (count := int(count_components(len(indices), max_count))) > 1:
            X = rows.values[indices]
            X -= X.mean(0)
            X = _emphasize_bimodal_features(X) if metric == "bimodal" else X
            clusters = _run_k_means(X, rows.weights[indices], count, rng)
        components.append(sum(sizes) + clusters)
        sizes.append(int(clusters.max(initial=0)) + 1)
    classes = np.repeat(np.arange(class_count), sizes)
    return assign_whole_rows(order, np.concatenate(components)), classes
