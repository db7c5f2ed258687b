"""Sufficient statistics of any number of rows, in bounded memory."""

from __future__ import annotations

import dataclasses
from functools import reduce

import numpy as np
from jaxtyping import Float, Int

from bayesgauss.backend import Array, get_backend, is_jax_array
from bayesgauss.backend.compilation import device_reduction
from bayesgauss.core.features import FeatureMap, find_levels
from bayesgauss.core.marginal import Imputer
from bayesgauss.core.statistics import ClassStatistics, merge_statistics
from bayesgauss.core.structure import STRUCTURES
from bayesgauss.data.labels import MAX_CLASSES
from bayesgauss.data.limits import MAX_COVARIANCE_ENTRIES, convert_to_dense, validate_size
from bayesgauss.data.rows import LabeledRows, round_up_to_power_of_two, split_table
from bayesgauss.execution.reduction import sort_by_class
from bayesgauss.fitting.summaries.moments import (
    SortedRows,
    compute_factor,
    rotate_factor,
    sum_by_class,
    sum_padded_blocks,
)

_SORTED_ROW_COUNT = 2**21  # rows whose order is held at a time
_MAX_BATCHED_CLASS_ELEMENTS = 2**12  # smaller classes cost less than a Python call each
_MAX_BATCHED_ELEMENTS = 2**21
_MAX_DEVICE_ELEMENTS = 2**27
MIN_LOW_RANK_ENTRIES = 2**21  # smaller dense covariances are fast enough


def prefers_low_rank(class_count: int, feature_count: int, rank: int) -> bool:
    """Return whether full covariances are best held as a shared matrix plus low-rank terms."""
    dense_count = class_count * feature_count**2
    if feature_count * max(feature_count, class_count * rank) > MAX_COVARIANCE_ENTRIES:
        return False
    max_rank = feature_count if dense_count > MAX_COVARIANCE_ENTRIES else feature_count // 4
    # A batch with few classes may later be merged into a model that only this form can hold.
    may_exceed_limit = MAX_CLASSES * feature_count**2 > MAX_COVARIANCE_ENTRIES
    return (dense_count >= MIN_LOW_RANK_ENTRIES or may_exceed_limit) and rank <= max_rank


def _replace_factor(statistics: ClassStatistics, factor: np.ndarray) -> ClassStatistics:
    """Store a rotated factor, without the leading axes that are empty in every class."""
    rank = max(1, factor.any(2).sum(1).max())
    return dataclasses.replace(statistics, covariance_type="full", factor=factor[:, -rank:].copy())


def merge_any_statistics(a: ClassStatistics, b: ClassStatistics) -> ClassStatistics:
    """Merge statistics in either form. The result stays low-rank while that is smaller."""
    if a.factor is not None and b.factor is not None:
        merged = merge_statistics(a, b)
        merged = _replace_factor(merged, rotate_factor(merged.factor, merged.scatter))
        class_count, rank, feature_count = np.asarray(merged.factor).shape
        is_small = prefers_low_rank(class_count, feature_count, rank)
        return merged if is_small else convert_to_dense(merged)
    return merge_statistics(convert_to_dense(a), convert_to_dense(b))


def reindex_classes(
    per_class: np.ndarray, indices: Int[np.ndarray, "k"], class_count: int
) -> np.ndarray:
    """Move each class to its index among ``class_count``; the others get zeros."""
    reindexed = np.zeros((class_count, *per_class.shape[1:]))
    reindexed[indices] = per_class
    return reindexed


@device_reduction
def _count_levels(
    X: Array, labels: Array, weight: Array, features: FeatureMap, class_count: int
) -> Float[Array, "K L"]:
    width = int(features.sizes.sum()) + 1
    index = find_levels(features, X) + width * labels[:, None].astype(int)
    weight, size = weight.repeat(index.shape[1]), (class_count + 1) * width
    total = get_backend(X).sum_by_index(index.ravel(), weight, size)
    return total.reshape(-1, width)[:class_count, :-1]


def count_levels(
    features: FeatureMap | None, rows: LabeledRows, class_count: int
) -> Float[np.ndarray, "K L"] | None:
    """Return the weight of each categorical level in each class."""
    if features is None or not any(features.level_counts):
        return None
    total, weights = np.zeros((class_count, features.sizes.sum())), rows.weights
    for block, X in split_table(rows.values, len(features.level_counts)):
        total += _count_levels(
            X, rows.labels[block], weights[block], features, class_count=class_count
        )
    return total


def create_empty_statistics(
    class_count: int, feature_count: int, covariance_type: str, is_low_rank: bool = False
) -> ClassStatistics:
    """Return the statistics of no rows."""
    is_low_rank = is_low_rank and covariance_type == "full"
    scatter_type = "diag" if is_low_rank else covariance_type
    validate_size(class_count, feature_count, scatter_type)
    return ClassStatistics(
        np.zeros(class_count),
        np.zeros((class_count, feature_count)),
        np.zeros(STRUCTURES[scatter_type].get_stack_shape(class_count, feature_count)),
        np.full(feature_count, np.inf),
        np.full(feature_count, -np.inf),
        covariance_type,
        np.zeros((class_count, 1, feature_count)) if is_low_rank else None,
    )


def accumulate_statistics(
    rows: LabeledRows,
    class_count: int,
    covariance_type: str,
    indices: Int[np.ndarray, "n"] | None = None,
    imputer: Imputer | None = None,
    allow_low_rank: bool = False,
) -> ClassStatistics:
    """Return the statistics of the labelled rows.

    Given ``indices``, the labels and weights belong to ``rows.values[indices]``.
    """
    X, feature_count = rows.values, rows.values.shape[1]
    is_low_rank = allow_low_rank and covariance_type == "full"
    if is_low_rank:
        rank = np.bincount(rows.labels, minlength=class_count)[:class_count].max(initial=1)
        is_low_rank = prefers_low_rank(class_count, feature_count, int(rank))
    scatter_type = "diag" if is_low_rank else covariance_type
    validate_size(class_count, feature_count, scatter_type)
    part_rows = _SORTED_ROW_COUNT
    if is_jax_array(X):
        part_rows = min(part_rows, max(1, _MAX_DEVICE_ELEMENTS // feature_count))

    def accumulate_part(start: int) -> ClassStatistics:
        part = slice(start, start + part_rows)
        labels, weight = rows.labels[part], None if rows.weight is None else rows.weight[part]
        if weight is not None:
            labels = np.where(weight > 0, labels, class_count)
        order, starts = classes = sort_by_class(labels, class_count)
        if not starts[-1]:
            return create_empty_statistics(class_count, feature_count, covariance_type, is_low_rank)
        order, count = order[: starts[-1]], classes.sizes.astype(float)
        if weight is not None:
            count = np.bincount(labels, weight, class_count + 1)[:-1].astype(float)
            weight = weight[order]
        order = np.add(order, start, out=order) if indices is None else indices[part][order]
        sorted_rows = SortedRows(order, starts, weight, count)
        if block_rows := _choose_block_rows(X, classes.sizes, imputer):
            statistics = sum_padded_blocks(X, sorted_rows, scatter_type, imputer, block_rows)
        else:
            statistics = sum_by_class(X, sorted_rows, scatter_type, imputer)
        if not is_low_rank:
            return statistics
        factor = compute_factor(X, sorted_rows, statistics, rank=int(classes.sizes.max()))
        return _replace_factor(statistics, factor)

    part_starts = range(0, max(1, len(rows.labels)), part_rows)
    return reduce(merge_any_statistics, map(accumulate_part, part_starts))


def _choose_block_rows(X: Array, class_sizes: Int[np.ndarray, "K"], imputer: Imputer | None) -> int:
    """Return the size of padded blocks, or 0 to go class by class."""
    class_count, feature_count = len(class_sizes), X.shape[1]
    if is_jax_array(X):
        return round_up_to_power_of_two(min(max(4096, feature_count), class_sizes.mean() / 2))
    if imputer is None:
        block_rows = int(class_sizes.max())
        element_count = class_count * block_rows * feature_count
        class_limit = _MAX_BATCHED_CLASS_ELEMENTS
    else:  # padding is filled in too, so blocks are smaller than classes
        block_rows = max(4, int(class_sizes.mean() / 3))
        block_count = int(class_sizes.sum()) // block_rows + class_count
        row_size = feature_count + (imputer.max_missing**2 if imputer.precision.ndim == 3 else 0)
        element_count = block_count * (block_rows * row_size + feature_count**2)
        class_limit = 2**16
    return (
        block_rows if element_count <= min(_MAX_BATCHED_ELEMENTS, class_limit * class_count) else 0
    )
