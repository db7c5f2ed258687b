"""Sufficient statistics of any number of rows, in bounded memory."""

from __future__ import annotations

import dataclasses
from functools import reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend import Array, get_backend, is_jax_array
from bayesgauss.backend.compilation import device_reduction
from bayesgauss.core.features import FeatureMap, find_levels
from bayesgauss.core.marginal import Imputer
from bayesgauss.core.statistics import ClassStatistics, merge_statistics
from bayesgauss.core.structure import STRUCTURES, Structure, replace_zeros
from bayesgauss.data.labels import MAX_CLASSES
from bayesgauss.data.limits import MAX_COVARIANCE_ENTRIES, convert_to_dense, validate_size
from bayesgauss.data.rows import LabeledRows, round_up_to_power_of_two, split_table, take_rows
from bayesgauss.execution.reduction import reduce_rows, sort_by_class

_SORTED_ROW_COUNT = 2**21  # rows whose order is held at a time
_MAX_BATCHED_CLASS_ELEMENTS = 2**12  # smaller classes cost less than a Python call each
_MAX_BATCHED_ELEMENTS = 2**21
_MAX_DEVICE_ELEMENTS = 2**27
_MAX_HELD_ENTRIES = 2**24  # of scatter matrices that wait to be added up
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
        assert merged.factor is not None
        merged = _replace_factor(merged, _rotate_factor(merged.factor, merged.scatter))
        class_count, rank, feature_count = np.asarray(merged.factor).shape
        is_small = prefers_low_rank(class_count, feature_count, rank)
        return merged if is_small else convert_to_dense(merged)
    return merge_statistics(convert_to_dense(a), convert_to_dense(b))


def reindex_classes(
    per_class: np.ndarray, indices: Integer[np.ndarray, " k"], class_count: int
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
    weight = weight.repeat(index.shape[1])
    size = (class_count + 1) * width
    total = get_backend(X).sum_by_index(index.ravel(), weight, size)
    return total.reshape(-1, width)[:class_count, :-1]


def count_levels(
    features: FeatureMap | None, rows: LabeledRows, class_count: int
) -> Float[np.ndarray, "K L"] | None:
    """Return the weight of each categorical level in each class."""
    if features is None or not any(features.level_counts):
        return None
    total = np.zeros((class_count, features.sizes.sum()))
    weights = rows.weights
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
    indices: Integer[np.ndarray, " n"] | None = None,
    imputer: Imputer | None = None,
    allow_low_rank: bool = False,
) -> ClassStatistics:
    """Return the statistics of the labelled rows.

    Given ``indices``, the labels and weights belong to ``rows.values[indices]``.
    """
    X = rows.values
    feature_count = rows.values.shape[1]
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
        labels = rows.labels[part]
        weight = None if rows.weight is None else rows.weight[part]
        if weight is not None:
            labels = np.where(weight > 0, labels, class_count)
        order, starts = classes = sort_by_class(labels, class_count)
        if not starts[-1]:
            return create_empty_statistics(class_count, feature_count, covariance_type, is_low_rank)
        order = order[: starts[-1]]
        count = classes.sizes.astype(float)
        if weight is not None:
            count = np.bincount(labels, weight, class_count + 1)[:-1].astype(float)
            weight = weight[order]
        order = np.add(order, start, out=order) if indices is None else indices[part][order]
        sorted_rows = _SortedRows(order, starts, weight, count)
        if block_rows := _choose_block_rows(X, classes.sizes, imputer):
            statistics = _sum_padded_blocks(X, sorted_rows, scatter_type, imputer, block_rows)
        else:
            statistics = _sum_by_class(X, sorted_rows, scatter_type, imputer)
        if not is_low_rank:
            return statistics
        factor = _compute_factor(X, sorted_rows, statistics, rank=int(classes.sizes.max()))
        return _replace_factor(statistics, factor)

    part_starts = range(0, max(1, len(rows.labels)), part_rows)
    return reduce(merge_any_statistics, map(accumulate_part, part_starts))


def _choose_block_rows(
    X: Array, class_sizes: Integer[np.ndarray, " K"], imputer: Imputer | None
) -> int:
    """Return the size of padded blocks, or 0 to go class by class."""
    class_count = len(class_sizes)
    feature_count = X.shape[1]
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


# Two ways to sum rows that are sorted by class: class by class, or all in one batched product.


class _SortedRows(NamedTuple):
    """Rows of ``X`` by class: class k has ``order[starts[k]:starts[k + 1]]``."""

    order: Integer[Array, " N"]
    starts: Integer[Array, " bounds"]
    weight: Float[Array, " N"] | None  # in the same order
    count: Float[Array, " K"]  # type: ignore[assignment]  # hides tuple.count


class _Moments(NamedTuple):
    """Sums of residuals from an origin near the class mean, so that they add without cancelling."""

    total: Float[Array, "B D"]
    scatter: Array
    minimum: Float[Array, " D"]
    maximum: Float[Array, " D"]


def _add_moments(a: _Moments, b: _Moments) -> _Moments:
    extremes = np.minimum(a.minimum, b.minimum), np.maximum(a.maximum, b.maximum)
    return _Moments(a.total + b.total, np.add(a.scatter, b.scatter, out=a.scatter), *extremes)


def _find_origin(
    X: Float[Array, "N D"], rows: _SortedRows, imputer: Imputer | None
) -> Float[Array, "K D"]:
    """Return the median of three rows of each class: near its mean, and exact if it is constant."""
    xp = get_backend(X)
    starts = rows.starts[:, None]
    position = starts[:-1] + (starts[1:] - starts[:-1]) * np.array([1, 3, 5]) // 6
    a, b, c = X[rows.order[xp.minimum(position.T, len(rows.order) - 1)]].astype("float64")
    median = xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))
    return median if imputer is None else np.where(np.isnan(median), imputer.mean, median)


def _center_moments(
    count: Array, origin: Array, moments: _Moments, covariance_type: str
) -> ClassStatistics:
    xp = get_backend(moments.total)
    structure = STRUCTURES[covariance_type]
    difference = moments.total / replace_zeros(count)[:, None]
    scatter = moments.scatter
    scatter -= structure.compute_outer(xp.ones_like(count), difference * xp.sqrt(count)[:, None])
    mean = xp.where(count[:, None] > 0, origin + difference, 0)
    return ClassStatistics(count, mean, scatter, moments.minimum, moments.maximum, covariance_type)


def _sum_residuals(
    values: Float[Array, "B n D"],
    weight: Float[Array, "B n"] | None,
    block_class: Integer[Array, " B"],
    origin: Float[Array, "K D"],
    structure: Structure,
    imputer: Imputer | None,
) -> _Moments:
    """Sum each block of ``values``, which is overwritten. Shared scatter is summed over blocks."""
    xp = get_backend(values)
    shape = values.shape
    extremes = xp.find_extremes(values.reshape(-1, shape[2]))
    values = values.astype("float64", copy=False)
    covariance_count = 1 if structure.shared else len(values)
    row_weight = (xp.ones(shape[:2]) if weight is None else weight).reshape(covariance_count, -1)
    if imputer is not None:
        mean = imputer.mean[block_class, None]
        residual = (values - mean).reshape(covariance_count, -1, shape[2])
        uncertainty = imputer.fill_residuals(block_class[:covariance_count], residual, row_weight)
        np.add(residual.reshape(shape), mean, out=values, where=np.isnan(values))
    values -= origin[block_class, None]
    values = values.reshape(covariance_count, -1, shape[2])
    total = xp.matmul(row_weight.reshape(len(block_class), 1, -1), values.reshape(shape))[:, 0]
    if weight is not None:
        values *= xp.sqrt(row_weight)[:, :, None]
    scatter = (
        xp.matmul(values.mT, values)
        if structure.dense
        else xp.einsum("bnd,bnd->bd", values, values)
    )
    return _Moments(total, scatter if imputer is None else scatter + uncertainty, *extremes)


def _sum_by_class(
    X: np.ndarray, rows: _SortedRows, covariance_type: str, imputer: Imputer | None
) -> ClassStatistics:
    """Summarise each class in cache-sized blocks, with BLAS's symmetric product."""
    shape = class_count, feature_count = len(rows.count), X.shape[1]
    structure = STRUCTURES[covariance_type]
    origin = _find_origin(X, rows, imputer)

    def summarize_block(index: int, block: slice) -> _Moments:
        values = np.ascontiguousarray(take_rows(X, rows.order[block]))
        weight = None if rows.weight is None else rows.weight[None, block]
        return _sum_residuals(values[None], weight, np.array([index]), origin, structure, imputer)

    total = np.zeros(shape)
    scatter = np.zeros(structure.get_stack_shape(*shape))
    minimum = np.full(feature_count, np.inf)
    maximum = np.full(feature_count, -np.inf)
    step = max(8, _MAX_HELD_ENTRIES // max(1, scatter[:1].size))
    for first in range(0, class_count, step):
        starts = rows.starts[first : first + step + 1]
        for index, part in reduce_rows(summarize_block, _add_moments, starts, feature_count, first):
            total[index] += part.total[0]
            scatter[index % len(scatter)] += part.scatter[0]
            np.minimum(minimum, part.minimum, out=minimum)
            np.maximum(maximum, part.maximum, out=maximum)
    moments = _Moments(total, scatter, minimum, maximum)
    return _center_moments(rows.count, origin, moments, covariance_type)


def _round_up_coarsely(count: int) -> int:
    """Round up to one of four sizes in each doubling."""
    step = 1 << max(0, count.bit_length() - 3)
    return -(-count // step) * step


def _sum_padded_blocks(
    X: Array, rows: _SortedRows, covariance_type: str, imputer: Imputer | None, block_rows: int
) -> ClassStatistics:
    """Cut each class into equal, padded blocks, which one batched product summarises."""
    block_counts = np.maximum(-(-np.diff(rows.starts) // block_rows), 1)
    if is_jax_array(X):  # the sizes of the classes change from batch to batch
        block_counts[-1] += _round_up_coarsely(int(block_counts.sum())) - block_counts.sum()
    block_class = np.repeat(np.arange(len(rows.count)), block_counts)
    rank = np.arange(len(block_class)) - (block_counts.cumsum() - block_counts)[block_class]
    blocks = block_class, rows.starts[block_class] + rank * block_rows
    return _summarize_blocks(
        X, rows, *blocks, imputer, covariance_type=covariance_type, block_rows=block_rows
    )


def _gather_blocks(
    X: Float[Array, "N D"], rows: _SortedRows, starts: Array, stops: Array, block_rows: int
) -> tuple[Float[Array, "B n D"], Float[Array, "B n"]]:
    """Return blocks of sorted rows, and their weights. Padding repeats a row, with weight zero."""
    xp = get_backend(X)
    stops = stops[:, None]
    position = starts[:, None] + xp.arange(block_rows)
    is_used = position < stops
    position = xp.minimum(position, xp.maximum(stops - 1, 0))
    weight = is_used * (1.0 if rows.weight is None else rows.weight[position])
    return X[rows.order[position]].astype("float64", copy=False), weight


@device_reduction
def _summarize_blocks(
    X: Float[Array, "N D"],
    rows: _SortedRows,
    block_class: Integer[Array, " B"],
    block_starts: Integer[Array, " B"],
    imputer: Imputer | None,
    covariance_type: str,
    block_rows: int,
) -> ClassStatistics:
    xp = get_backend(X)
    structure = STRUCTURES[covariance_type]
    values, weight = _gather_blocks(X, rows, block_starts, rows.starts[block_class + 1], block_rows)
    origin = _find_origin(X, rows, imputer)
    total, scatter, *extremes = _sum_residuals(
        values, weight, block_class, origin, structure, imputer
    )
    if len(block_class) > len(rows.count):
        total = xp.reduce_segments("sum", total, block_class, len(rows.count))
        if not structure.shared:
            scatter = xp.reduce_segments("sum", scatter, block_class, len(rows.count))
    return _center_moments(rows.count, origin, _Moments(total, scatter, *extremes), covariance_type)


def _rotate_factor(factor: Float[Array, "K R D"], scatter: Float[Array, "K D"]) -> Array:
    """Rotate each low-rank factor to its principal axes, ascending, with zeros for empty ones.

    It then holds no more than the dense scatter does, where before it held the centered rows.
    """
    xp = get_backend(factor)
    standardized = factor / xp.sqrt(replace_zeros(scatter))[:, None]
    eigenvalues, rotation = xp.eigh(xp.matmul(standardized, standardized.mT))
    is_kept = eigenvalues > 1e-14 * eigenvalues[:, -1:]
    return xp.matmul(rotation.mT * is_kept[:, :, None], factor)


@device_reduction
def _compute_factor(
    X: Float[Array, "N D"], rows: _SortedRows, diagonal: ClassStatistics, rank: int
) -> Float[Array, "K R D"]:
    """Return the low-rank form of each class's scatter, given its ``diagonal`` statistics."""
    values, weight = _gather_blocks(X, rows, rows.starts[:-1], rows.starts[1:], rank)
    values -= diagonal.mean[:, None]
    values *= get_backend(X).sqrt(weight)[:, :, None]
    return _rotate_factor(values, diagonal.scatter)
