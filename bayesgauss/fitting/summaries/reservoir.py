"""A bounded sample of the training rows, held in memory only, for tuning and calibration."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Integer, UInt64

from bayesgauss.data.rows import LabeledRows, select_rows, split_rows
from bayesgauss.execution.reduction import sort_by_class
from bayesgauss.fitting.summaries.repeats import find_duplicates, hash_rows


def _get_class_quota(sizes: Integer[np.ndarray, " K"], limit: int) -> int:
    """Return the rows that a sample of ``limit`` keeps of each class, however rare it is."""
    return max(1, limit // (2 * max(1, int(np.count_nonzero(sizes)))))


def _select_lowest(labels: Integer[np.ndarray, " N"], limit: int) -> Bool[np.ndarray, " N"]:
    """Of rows in order of priority, keep the first ``limit``, and half as many for rare classes."""
    classes = sort_by_class(labels, int(labels.max(initial=0)) + 1)
    quota = _get_class_quota(classes.sizes, limit)
    is_kept = np.arange(len(labels)) < limit
    position = classes.starts[:-1, None] + np.arange(quota)
    is_member = position < classes.starts[1:, None]
    indices = classes.order[position[is_member]]
    is_kept[indices] = True
    return is_kept


@dataclasses.dataclass(frozen=True, eq=False)
class _Part:
    rows: LabeledRows
    known_priority: UInt64[np.ndarray, " N"] | None
    rate: Float[np.ndarray, " N"] | None = None  # the probability with which each row was drawn

    @cached_property
    def priority(self) -> UInt64[np.ndarray, " N"]:
        """Hashed only once parts are merged, which most fits never are."""
        if self.known_priority is not None:
            return self.known_priority
        # A row that was more likely to be drawn gets a later priority, so that merging is fair.
        rate = 1.0 if self.rate is None else self.rate
        return ((hash_rows(self.rows) >> 11) * rate * 2.0**10).astype(np.uint64)


def _compact_part(rows: LabeledRows, priority: np.ndarray, limit: int) -> _Part:
    """Merge the rows of equal priority, and copy those of the lowest."""
    first = np.empty(0, int)
    weight = np.empty(0)
    # By class, the priority past which a row cannot be kept. So most rows are not sorted.
    cutoff = np.full(int(rows.labels.max(initial=0)) + 1, np.iinfo(np.uint64).max, np.uint64)
    for block in split_rows(len(priority), 8):
        added = block.start + np.flatnonzero(priority[block] <= cutoff[rows.labels[block]])
        indices = np.concatenate([first, added])
        weight = np.append(
            weight, np.ones(len(added)) if rows.weight is None else rows.weight[added]
        )
        first, _, weight = find_duplicates(priority[indices], weight)
        first = indices[first[weight > 0]]
        weight = weight[weight > 0]
        if len(first) > limit:
            is_kept = _select_lowest(rows.labels[first], limit)
            np.minimum.at(cutoff, rows.labels[first[~is_kept]], priority[first[~is_kept]])
            first = first[is_kept]
            weight = weight[is_kept]
    return _Part(select_rows(rows, first)._replace(weight=weight), priority[first])


def _draw_indices(labels: Integer[np.ndarray, " N"], limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw about ``limit`` rows, with more of rare classes; also return each one's probability."""
    row_count = len(labels)
    stride = 1 + len(labels) // 2**16
    if row_count <= limit:
        return np.arange(row_count), np.ones(row_count)
    sizes = np.bincount(labels[::stride], minlength=int(labels.max()) + 1) * stride
    is_rare = 8 * len(sizes) * sizes < row_count
    rng = np.random.default_rng(0)
    rate = np.full(len(sizes), limit / row_count)
    indices = rng.choice(row_count, limit, replace=False, shuffle=False)
    if is_rare.any():
        quota = _get_class_quota(sizes, limit)
        rate = np.where(is_rare, np.clip(quota / np.maximum(sizes, 1), rate, 1), rate)
        rare = np.flatnonzero(is_rare[labels])
        rare = rare[rng.random(len(rare)) < rate[labels[rare]]]
        indices = np.concatenate([indices[~is_rare[labels[indices]]], rare])
    return indices, rate[labels[indices]]


@dataclasses.dataclass(frozen=True, eq=False)
class Reservoir:
    """The rows of lowest random priority, overall and within each class. Reservoirs merge."""

    parts: tuple[_Part, ...]
    limit: int
    covered_weight: float  # of the rows that it was drawn from

    @classmethod
    def draw(cls, rows: LabeledRows, limit: int, exact: bool) -> Reservoir:
        """Sample about ``limit`` rows.

        If ``exact``, the priority is a hash of the row, so that a row comes with all its copies.
        Otherwise only a random subset is hashed, which saves a pass over the rows.
        """
        covered_weight = float(len(rows.labels) if rows.weight is None else rows.weight.sum())
        if exact:
            return cls((_compact_part(rows, hash_rows(rows), limit),), limit, covered_weight)
        if rows.weight is None or rows.weight.all():
            indices, rate = _draw_indices(rows.labels, limit)
        else:
            positive = np.flatnonzero(rows.weight)
            indices, rate = _draw_indices(rows.labels[positive], limit)
            indices = positive[indices]
        return cls((_Part(select_rows(rows, indices), None, rate),), limit, covered_weight)

    def merge(self, other: Reservoir) -> Reservoir:
        limit = max(self.limit, other.limit)
        parts = self.parts + other.parts
        merged = Reservoir(parts, limit, self.covered_weight + other.covered_weight)
        if len(parts) > 256 or sum(len(part.rows.labels) for part in parts) > 3 * limit:
            return dataclasses.replace(merged, parts=(merged._compact(),))
        return merged

    def convert_rows(self, convert: Callable[[LabeledRows], LabeledRows]) -> Reservoir:
        parts = tuple(_Part(convert(part.rows), part.priority) for part in self.parts)
        return dataclasses.replace(self, parts=parts)

    def _compact(self) -> _Part:
        parts = [part.rows for part in self.parts]
        groups = None
        if any(rows.groups is not None for rows in parts):  # a row without a group is its own
            groups = np.concatenate(
                [hash_rows(rows) if rows.groups is None else rows.groups for rows in parts]
            )
        rows = LabeledRows(
            np.concatenate([rows.values for rows in parts]),
            np.concatenate([rows.labels for rows in parts]),
            np.concatenate([rows.weights for rows in parts]),
            groups,
        )
        priority = np.concatenate([part.priority for part in self.parts])
        return _compact_part(rows, priority, self.limit)

    @cached_property
    def rows(self) -> LabeledRows:
        return self.parts[0].rows if len(self.parts) == 1 else self._compact().rows
