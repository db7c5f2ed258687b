"""Labelled rows, and passes over rows in blocks of bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer, UInt64

from bayesgauss.backend import Array, get_backend, is_jax_array
from bayesgauss.backend.compilation import device_kernel, device_reduction
from bayesgauss.core.features import FeatureMap, compute_features
from bayesgauss.data.schema import Schema, Table

BLOCK_ELEMENT_COUNT = 2**20
# Multiplications that a further group of rows must save, eagerly and with its own compilation.
_MIN_GROUP_SAVING = {False: 2**16, True: 2**32}


class LabeledRows(NamedTuple):
    """Rows with their class indices. An unlabelled row has the index K."""

    values: Float[Array, "N D"]
    labels: Integer[np.ndarray, " N"]
    weight: Float[np.ndarray, " N"] | None = None  # None if all are one
    groups: UInt64[np.ndarray, " N"] | None = None  # a hash of each row's group

    @property
    def weights(self) -> Float[np.ndarray, " N"]:
        return np.ones(len(self.labels)) if self.weight is None else self.weight


def round_up_to_power_of_two(value: float) -> int:
    return 1 << max(0, int(np.ceil(value)) - 1).bit_length()


def split_rows(row_count: int, row_size: int) -> Iterator[slice]:
    """Split rows of ``row_size`` elements into slices whose temporaries stay small."""
    step = max(1, BLOCK_ELEMENT_COUNT // row_size)
    return (slice(start, start + step) for start in range(0, row_count, step))


def take_rows(X: np.ndarray, indices: np.ndarray | slice) -> np.ndarray:
    """Gather rows, as float32 if they are that and as float64 otherwise."""
    # np.take is much faster, but would copy the whole of an array that is not contiguous.
    use_take = isinstance(indices, np.ndarray) and X.flags.c_contiguous
    part = X.take(indices, axis=0) if use_take else X[indices]  # type: ignore[arg-type]
    return part if part.dtype == np.float32 else part.astype(np.float64, copy=False)


@device_reduction
def gather_rows(X: Float[Array, "N D"], indices: Integer[Array, " n"]) -> Float[Array, "n D"]:
    """Copy some rows to the host, in float64."""
    return (X[indices] if is_jax_array(X) else take_rows(X, indices)).astype("float64", copy=False)


def select_rows(rows: LabeledRows, indices: Integer[np.ndarray, " n"]) -> LabeledRows:
    weight, groups = (None if each is None else each[indices] for each in rows[2:])
    return LabeledRows(gather_rows(rows.values, indices), rows.labels[indices], weight, groups)


@device_kernel
def _map_features(X: Float[Array, "N D"], features: FeatureMap) -> Array:
    return compute_features(features, X)


def map_to_features(features: FeatureMap | None, rows: LabeledRows) -> LabeledRows:
    """Return rows as the Gaussians see them: transformed, with constant categorical columns."""
    return rows if features is None else rows._replace(values=_map_features(rows.values, features))


def split_table(X: Float[Array, "N D"], row_size: int) -> Iterator[tuple[slice, Array]]:
    """Yield slices with their rows. On a device there is one, as its kernels fuse temporaries."""
    if is_jax_array(X):
        yield slice(0, len(X)), X
    else:
        yield from ((block, take_rows(X, block)) for block in split_rows(len(X), row_size))


def find_observed_extremes(rows: LabeledRows, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """Return the extremes of each column's observed values; zero for a categorical column."""
    minimum = maximum = np.full(schema.feature_count, np.nan)
    weights = rows.weights
    for block, X in split_table(rows.values, schema.feature_count):
        X = map_to_features(schema.features, rows._replace(values=X)).values[weights[block] > 0]
        minimum = np.fmin(minimum, np.fmin.reduce(X, initial=np.nan))
        maximum = np.fmax(maximum, np.fmax.reduce(X, initial=np.nan))
    return minimum, maximum


def compute_medians(X: Float[np.ndarray, "N D"]) -> Float[np.ndarray, " D"]:
    """Return the lower median of each feature's observed values; zero if it has none."""
    ranks = np.maximum((~np.isnan(X)).sum(0, keepdims=True) - 1, 0) // 2
    return np.nan_to_num(np.take_along_axis(np.sort(X, axis=0), ranks, axis=0)[0])


def fill_with_medians(X: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N D"]:
    """Replace missing values by their feature's median, which says nothing about the label."""
    is_missing = np.isnan(X)
    return np.where(is_missing, compute_medians(X), X) if is_missing.any() else X


@device_reduction
def _inspect_rows(X: Float[Array, "N D"], width: Integer[Array, " D"]) -> tuple[Array, Array]:
    """Return each row's total width of NaN, and the flat index of the first infinity or −1."""
    xp = get_backend(X)
    is_infinite = xp.isinf(X)
    index = xp.where(is_infinite.any(), is_infinite.argmax(), -1)
    return (xp.isnan(X) * width).sum(1, dtype=width.dtype), index


def count_missing_values(
    table: Table, row_indices: np.ndarray | None = None, has_indicators: bool = False
) -> Integer[np.ndarray, " N"]:
    """Return each row's number of NaN in numeric columns, and in any indicator columns.

    Raise ``ValueError`` for an infinity.
    """
    X = table.values
    feature_count = table.schema.feature_count
    width = np.ones(feature_count, int)
    for column, levels in table.schema.levels.items():
        width[column] = max(1, len(levels)) if has_indicators else 0
    width = width.astype(np.min_scalar_type(width.sum()))
    if row_indices is None:
        blocks = split_table(X, feature_count)
    elif is_jax_array(X):  # a gather would compile for each number of rows
        return count_missing_values(table, None, has_indicators)[row_indices]
    else:
        slices = split_rows(len(row_indices), feature_count)
        blocks = ((block, take_rows(X, row_indices[block])) for block in slices)
    counts = np.empty(len(X if row_indices is None else row_indices), width.dtype)
    for block, part in blocks:
        counts[block], index = _inspect_rows(part, width)
        if index >= 0:
            row, column = divmod(int(index) + block.start * feature_count, feature_count)
            row = row if row_indices is None else row_indices[row]
            name = table.schema.describe_column(column)
            raise ValueError(f"{name} is infinite in row {row}. Use NaN for a missing value.")
    return counts


def group_by_missing_count(
    missing_count: Integer[np.ndarray, " N"], dense: bool, on_device: bool = False
) -> Iterator[tuple[int, Integer[np.ndarray, "..."]]]:
    """Yield bounds on the missing count, with the indices of the rows to process under each.

    On a device each bound is a compiled program, so there are fewer, and they are powers of two.
    """
    indices = np.arange(len(missing_count)) if on_device else np.flatnonzero(missing_count)
    if len(indices) < len(missing_count):
        yield 0, np.flatnonzero(missing_count == 0)
    while len(indices):
        bound = int(missing_count[indices].max())
        if on_device and bound:
            bound = round_up_to_power_of_two(bound)
        is_smaller = missing_count[indices] <= (bound // 2 if on_device else 3 * bound // 4)
        # A dense covariance costs bound³ a row; another group must save enough of those.
        is_smaller &= dense and int(is_smaller.sum()) * bound**3 > _MIN_GROUP_SAVING[on_device]
        yield bound, indices[~is_smaller]
        indices = indices[is_smaller]
