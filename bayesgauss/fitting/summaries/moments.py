"""Two ways to sum rows that are sorted by class: class by class, or all in one batched product."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayesgauss.backend import Array, get_backend, is_jax_array
from bayesgauss.backend.compilation import device_reduction
from bayesgauss.core.marginal import Imputer
from bayesgauss.core.statistics import ClassStatistics
from bayesgauss.core.structure import STRUCTURES, Structure, replace_zeros
from bayesgauss.data.rows import take_rows
from bayesgauss.execution.reduction import reduce_rows

_MAX_HELD_ENTRIES = 2**24  # of scatter matrices that wait to be added up


class SortedRows(NamedTuple):
    """Rows of ``X`` by class: class k has ``order[starts[k]:starts[k + 1]]``."""

    order: Int[Array, "N"]
    starts: Int[Array, "K+1"]
    weight: Float[Array, "N"] | None  # in the same order
    count: Float[Array, "K"]


class _Moments(NamedTuple):
    """Sums of residuals from an origin near the class mean, so that they add without cancelling."""

    total: Float[Array, "B D"]
    scatter: Array
    minimum: Float[Array, "D"]
    maximum: Float[Array, "D"]


def _add_moments(a: _Moments, b: _Moments) -> _Moments:
    extremes = np.minimum(a.minimum, b.minimum), np.maximum(a.maximum, b.maximum)
    return _Moments(a.total + b.total, np.add(a.scatter, b.scatter, out=a.scatter), *extremes)


def _find_origin(X: Float[Array, "N D"], rows: SortedRows) -> Float[Array, "K D"]:
    """Return the median of three rows of each class: near its mean, and exact if it is constant."""
    xp, starts = get_backend(X), rows.starts[:, None]
    position = starts[:-1] + (starts[1:] - starts[:-1]) * np.array([1, 3, 5]) // 6
    a, b, c = X[rows.order[xp.minimum(position.T, len(rows.order) - 1)]].astype("float64")
    return xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))


def _center_moments(
    count: Array, origin: Array, moments: _Moments, covariance_type: str
) -> ClassStatistics:
    xp, structure = get_backend(moments.total), STRUCTURES[covariance_type]
    difference, scatter = moments.total / replace_zeros(count)[:, None], moments.scatter
    scatter -= structure.compute_outer(xp.ones_like(count), difference * xp.sqrt(count)[:, None])
    mean = xp.where(count[:, None] > 0, origin + difference, 0)
    return ClassStatistics(count, mean, scatter, moments.minimum, moments.maximum, covariance_type)


def _sum_residuals(
    values: Float[Array, "B n D"],
    weight: Float[Array, "B n"] | None,
    block_class: Int[Array, "B"],
    origin: Float[Array, "K D"],
    structure: Structure,
    imputer: Imputer | None,
) -> _Moments:
    """Sum each block of ``values``, which is overwritten. Shared scatter is summed over blocks."""
    xp, shape = get_backend(values), values.shape
    extremes = xp.find_extremes(values.reshape(-1, shape[2]))
    values = values.astype("float64", copy=False)
    values -= origin[block_class, None]
    covariance_count = 1 if structure.shared else len(values)
    values = values.reshape(covariance_count, -1, shape[2])
    row_weight = xp.ones(values.shape[:2]) if weight is None else weight.reshape(values.shape[:2])
    if imputer is not None:
        uncertainty = imputer.fill_residuals(block_class[:covariance_count], values, row_weight)
    total = xp.matmul(row_weight.reshape(len(block_class), 1, -1), values.reshape(shape))[:, 0]
    if weight is not None:
        values *= xp.sqrt(row_weight)[:, :, None]
    scatter = (
        xp.matmul(values.mT, values)
        if structure.dense
        else xp.einsum("bnd,bnd->bd", values, values)
    )
    return _Moments(total, scatter if imputer is None else scatter + uncertainty, *extremes)


def sum_by_class(
    X: np.ndarray, rows: SortedRows, covariance_type: str, imputer: Imputer | None
) -> ClassStatistics:
    """Summarise each class in cache-sized blocks, with BLAS's symmetric product."""
    shape = class_count, feature_count = len(rows.count), X.shape[1]
    structure = STRUCTURES[covariance_type]
    origin = imputer.mean if imputer else _find_origin(X, rows)

    def summarize_block(index: int, block: slice) -> _Moments:
        values = np.ascontiguousarray(take_rows(X, rows.order[block]))
        weight = None if rows.weight is None else rows.weight[None, block]
        return _sum_residuals(values[None], weight, np.array([index]), origin, structure, imputer)

    total, scatter = np.zeros(shape), np.zeros(structure.get_stack_shape(*shape))
    minimum, maximum = np.full(feature_count, np.inf), np.full(feature_count, -np.inf)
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


def sum_padded_blocks(
    X: Array, rows: SortedRows, covariance_type: str, imputer: Imputer | None, block_rows: int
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
    X: Float[Array, "N D"], rows: SortedRows, starts: Array, stops: Array, block_rows: int
) -> tuple[Float[Array, "B n D"], Float[Array, "B n"]]:
    """Return blocks of sorted rows, and their weights. Padding repeats a row, with weight zero."""
    xp, stops = get_backend(X), stops[:, None]
    position = starts[:, None] + xp.arange(block_rows)
    is_used, position = position < stops, xp.minimum(position, xp.maximum(stops - 1, 0))
    weight = is_used * (1.0 if rows.weight is None else rows.weight[position])
    return X[rows.order[position]].astype("float64", copy=False), weight


@device_reduction
def _summarize_blocks(
    X: Float[Array, "N D"],
    rows: SortedRows,
    block_class: Int[Array, "B"],
    block_starts: Int[Array, "B"],
    imputer: Imputer | None,
    covariance_type: str,
    block_rows: int,
) -> ClassStatistics:
    xp, structure = get_backend(X), STRUCTURES[covariance_type]
    values, weight = _gather_blocks(X, rows, block_starts, rows.starts[block_class + 1], block_rows)
    origin = _find_origin(X, rows) if imputer is None else imputer.mean
    total, scatter, *extremes = _sum_residuals(
        values, weight, block_class, origin, structure, imputer
    )
    if len(block_class) > len(rows.count):
        total = xp.reduce_segments("sum", total, block_class, len(rows.count))
        if not structure.shared:
            scatter = xp.reduce_segments("sum", scatter, block_class, len(rows.count))
    return _center_moments(rows.count, origin, _Moments(total, scatter, *extremes), covariance_type)


def rotate_factor(factor: Float[Array, "K R D"], scatter: Float[Array, "K D"]) -> Array:
    """Rotate each low-rank factor to its principal axes, ascending, with zeros for empty ones.

    It then holds no more than the dense scatter does, where before it held the centered rows.
    """
    xp = get_backend(factor)
    standardized = factor / xp.sqrt(replace_zeros(scatter))[:, None]
    eigenvalues, rotation = xp.eigh(xp.matmul(standardized, standardized.mT))
    is_kept = eigenvalues > 1e-14 * eigenvalues[:, -1:]
    return xp.matmul(rotation.mT * is_kept[:, :, None], factor)


@device_reduction
def compute_factor(
    X: Float[Array, "N D"], rows: SortedRows, diagonal: ClassStatistics, rank: int
) -> Float[Array, "K R D"]:
    """Return the low-rank form of each class's scatter, given its ``diagonal`` statistics."""
    values, weight = _gather_blocks(X, rows, rows.starts[:-1], rows.starts[1:], rank)
    values -= diagonal.mean[:, None]
    values *= get_backend(X).sqrt(weight)[:, :, None]
    return rotate_factor(values, diagonal.scatter)
