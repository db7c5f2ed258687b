"""Find isolated values, such as a −999 among values from 0 to 1, which stand for missing ones."""

from __future__ import annotations

import warnings
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bayesgauss.backend.compilation import device_reduction
from bayesgauss.data.rows import LabeledRows, gather_rows
from bayesgauss.data.schema import Schema

MIN_SEPARATION_RATIO = 100  # to the range of the other values; on real data it stays under 20
MIN_DISTINCT_COUNT = 12  # with fewer distinct values, only rare ones can be isolated
_MAX_VALUE_COUNT = 3  # at each end of a column
_SCREENED_ROW_COUNT = 48
_LIBRARY_DIRECTORIES = str(Path(__file__).parents[2]), *np.__path__  # a warning names their caller


class IsolatedValue(NamedTuple):
    column: int
    value: float
    location: str  # of the first row that has it


class OtherRows(NamedTuple):
    """What is known of the rows that a batch is added to."""

    minimum: Float[np.ndarray, " D"]
    maximum: Float[np.ndarray, " D"]
    class_weight: Float[np.ndarray, " K"]  # their weight in each of the batch's classes
    row_count: int
    isolated: dict[int, tuple[float, ...]]

    def find_distant_columns(self, minimum: np.ndarray, maximum: np.ndarray) -> np.ndarray:
        """Flag the columns in which values with these extremes may be isolated from them."""
        span = self.maximum - self.minimum
        distance = np.maximum(maximum - self.maximum, self.minimum - minimum)
        return (span > 0) & (distance > MIN_SEPARATION_RATIO * span)


def _screen_columns(
    rows: LabeledRows, minimum: Float[np.ndarray, " D"], maximum: Float[np.ndarray, " D"]
) -> Bool[np.ndarray, " D"]:
    """Flag the columns that may have an isolated value, from their extremes and a few rows."""
    row_count = len(rows.labels)
    indices = np.arange(0, row_count, 1 + row_count // _SCREENED_ROW_COUNT)
    indices = indices if rows.weight is None else indices[rows.weight[indices] > 0]
    values = np.concatenate([gather_rows(rows.values, indices).T, np.c_[minimum, maximum]], axis=1)
    distances = np.fmax(np.diff(np.sort(values)), 0)
    distances.sort()
    min_distance = np.where(distances > 0, distances, np.inf).min(1)
    inner_range = np.maximum(distances[:, : -2 * _MAX_VALUE_COUNT].sum(1), min_distance)
    return maximum - minimum > MIN_SEPARATION_RATIO * inner_range


def _find_inner_range(
    distinct: Float[np.ndarray, " n"], counts: np.ndarray
) -> tuple[float, float] | None:
    """Return the narrowest range of sorted values outside of which all are isolated, if any."""
    sizes = range(_MAX_VALUE_COUNT + 1)
    for start, high_count in sorted(product(sizes, sizes), key=sum, reverse=True)[:-1]:
        stop = len(distinct) - high_count
        if stop - start < 2:
            continue
        low = distinct[start]
        high = distinct[stop - 1]
        inner = counts[start:stop]
        separation = np.abs(np.r_[distinct[:start] - low, distinct[stop:] - high]).min()
        is_rare = MIN_DISTINCT_COUNT * (counts.sum() - inner.sum()) <= inner.sum() - inner.max()
        is_separated = separation > MIN_SEPARATION_RATIO * (high - low)
        if is_separated and (is_rare or len(distinct) >= MIN_DISTINCT_COUNT):
            return low, high
    return None


@device_reduction
def _gather_column(X: np.ndarray, column: int) -> np.ndarray:
    return X[:, column].astype("float64")


def find_isolated_values(
    rows: LabeledRows,
    minimum: Float[np.ndarray, " D"],
    maximum: Float[np.ndarray, " D"],
    other: OtherRows | None = None,
    is_batch: bool = False,
) -> list[IsolatedValue]:
    """Return the isolated values of rows with these extremes, beside any ``other`` rows.

    In a batch, a class's only row may be the first of many like it, so its values are kept.
    """
    other = other or OtherRows(np.zeros_like(minimum), np.zeros_like(maximum), np.zeros(0), 0, {})
    spaced_count = min(other.row_count, MIN_DISTINCT_COUNT)
    is_distant = other.find_distant_columns(minimum, maximum)
    isolated = []
    for column in np.flatnonzero(is_distant | _screen_columns(rows, minimum, maximum)):
        values = np.where(rows.weights > 0, _gather_column(rows.values, column), np.nan)
        is_observed = ~np.isnan(values)
        # Evenly spaced values stand for the other rows.
        spaced = np.linspace(other.minimum[column], other.maximum[column], spaced_count)
        known = np.r_[values[is_observed], spaced]
        if (inner := _find_inner_range(*np.unique(known, return_counts=True))) is None:
            continue
        size = np.bincount(rows.labels, is_observed, len(other.class_weight))
        size[: len(other.class_weight)] += other.class_weight
        for is_outside in (values < inner[0], values > inner[1]):
            count = np.bincount(rows.labels, is_outside, len(size))
            if ((count > (0 if is_batch else 1)) & (2 * count > size)).any():
                continue  # values that most of a class has are signal
            indices = np.flatnonzero(is_outside)
            distinct, first = np.unique(values[indices], return_index=True)
            earlier = other.isolated.get(int(column), ())
            if len({*earlier, *distinct.tolist()}) > max(len(earlier), _MAX_VALUE_COUNT):
                continue  # so many values show that the column's range has moved
            for value, row in zip(distinct.tolist(), indices[first].tolist(), strict=True):
                isolated.append(IsolatedValue(int(column), value, f"row {row}"))
    return isolated


def add_to_schema(schema: Schema, isolated: list[IsolatedValue]) -> Schema:
    for column, value, _ in isolated:
        schema = schema.add_isolated({column: (value,)})
    return schema


def warn_of_isolated_values(
    schema: Schema, isolated: list[IsolatedValue], is_row_omitted: bool
) -> None:
    if not isolated:
        return
    column, value, location = isolated[0]
    effect = "Its rows are left out of the fit, and it" if is_row_omitted else "It"
    others = f" So do {len(isolated) - 1} more such values." if len(isolated) > 1 else ""
    warnings.warn(
        f"{schema.describe_column(column)} is {value:.10g} in {location}, over "
        f"{MIN_SEPARATION_RATIO} times the range of its other values away from them. {effect} "
        f"counts as a missing value, also in predictions.{others} To keep such values, pass "
        "isolated_values='keep'.",
        skip_file_prefixes=_LIBRARY_DIRECTORIES,
    )
