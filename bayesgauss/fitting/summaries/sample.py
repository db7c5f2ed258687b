"""Distinct training rows, with their folds, from which rows are selected for scoring."""

from __future__ import annotations

import dataclasses
from functools import cached_property

import numpy as np
from jaxtyping import Float, Integer, Real, UInt64

from bayesgauss.core.structure import replace_zeros
from bayesgauss.data.labels import FOLD_COUNT, assign_folds
from bayesgauss.data.rows import LabeledRows, fill_with_medians, select_rows, split_rows
from bayesgauss.data.schema import Schema
from bayesgauss.fitting.summaries.accumulate import accumulate_statistics
from bayesgauss.fitting.summaries.repeats import merge_repeats


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSample:
    """Distinct rows on the host, sorted by class and by distance from the class mean.

    That order, and so every fold and seed, depends on neither the order of the given rows and
    columns nor their units.
    """

    rows: LabeledRows
    removed: Float[np.ndarray, " N"]  # the weight of one independent observation of each row
    class_weight: Float[np.ndarray, " K"]  # over all training rows
    schema: Schema

    @cached_property
    def unit_weight(self) -> float:
        """The weight of one independent row."""
        return float(np.median(self.removed))

    @cached_property
    def independent_count(self) -> Float[np.ndarray, " N"]:
        """The number of independent observations in each row."""
        return self.rows.weights / replace_zeros(self.removed)

    @property
    def has_all_rows(self) -> bool:
        return bool(self.rows.weights.sum() >= self.class_weight.sum() * (1 - 1e-6))

    @cached_property
    def class_sizes(self) -> Integer[np.ndarray, " K"]:
        """The number of distinct rows of each class."""
        return np.bincount(self.rows.labels, minlength=len(self.class_weight) + 1)[:-1]

    @cached_property
    def folds(self) -> Integer[np.ndarray, " N"]:
        rows = self.rows
        units = np.arange(len(rows.labels)) if rows.groups is None else rows.groups
        return assign_folds(units, rows.labels)

    def exclude_fold(self, fold: int) -> TrainingSample:
        """Return the same rows, less the weight in a fold.

        Chance repeats go to consecutive folds. An unlabelled row is in none, unless its group is.
        """
        rows = self.rows
        class_count = len(self.class_weight)
        rounds, remainder = np.divmod(self.independent_count, FOLD_COUNT)
        count = rounds + np.clip(remainder - (fold - self.folds) % FOLD_COUNT, 0, 1)
        if rows.groups is None:
            count[rows.labels == class_count] = 0
        weight = rows.weights - count * self.removed
        before = np.bincount(rows.labels, rows.weights, class_count + 1)[:-1]
        after = np.bincount(rows.labels, weight, class_count + 1)[:-1]
        class_weight = self.class_weight * (after / replace_zeros(before))
        return dataclasses.replace(
            self, rows=rows._replace(weight=weight), class_weight=class_weight
        )

    def select_scored_rows(
        self, limit: int, is_eligible: np.ndarray | bool = True
    ) -> tuple[Integer[np.ndarray, " n"], Float[np.ndarray, " n"]]:
        """Return at most ``limit`` evenly spaced labelled rows, and the weight of each one's score.

        The weights sum to about the number of independent rows. Each class has its proportion of
        them, or more if it is rare: half of an equal fraction, as far as it has the rows.
        """
        rows = self.rows
        class_count = len(self.class_weight)
        indices = np.flatnonzero((rows.labels < class_count) & (rows.weights > 0) & is_eligible)
        labels = rows.labels[indices]
        weight = rows.weights[indices]
        if not len(indices):
            return indices, weight
        labeled_weight = np.bincount(labels, weight, class_count)
        weight = weight / labeled_weight[labels]
        # Kish's effective sample sizes: of each class, and overall.
        variance = np.bincount(labels, weight**2 / self.independent_count[indices], class_count)
        # With unlabelled rows, the classes' weights are EM's estimates, which may be wrong.
        is_estimated = rows.labels.max() == class_count
        proportion = np.where(
            variance > 0, labeled_weight if is_estimated else self.class_weight, 0
        )
        proportion /= proportion.sum()
        total = 1 / (proportion**2 @ variance)
        total = total if len(indices) <= limit else min(total, limit)
        quota = np.minimum(1 / variance[labels], total / (2 * np.count_nonzero(variance)))
        weight *= np.maximum(proportion[labels] * total, quota)
        if len(indices) <= limit:
            return indices, weight
        step = weight.sum() / limit
        # An irrational offset keeps picks off the boundaries of rows, where rounding would decide.
        picks = np.searchsorted(weight.cumsum(), (np.arange(limit) + 5**-0.5) * step)
        chosen, counts = np.unique(picks, return_counts=True)
        return indices[chosen], counts * step


def _compute_sort_key(rows: LabeledRows) -> UInt64[np.ndarray, " N"]:
    """Encode each row's label, then its distance from the class mean in units of the ranges."""
    X = fill_with_medians(rows.values)
    labels = rows.labels
    statistics = accumulate_statistics(
        LabeledRows(X, labels), int(labels.max(initial=0)) + 1, "diag"
    )
    unit = np.where(statistics.active, statistics.maximum - statistics.minimum, np.inf)
    distance = np.empty(len(X), np.float32)  # so that rounding error breaks no tie
    for block in split_rows(len(X), 16 * X.shape[1]):
        residual = (X[block] - statistics.mean.take(labels[block], axis=0)) / unit
        distance[block] = np.einsum("nd,nd->n", residual, residual)
    return labels.astype(np.uint64) << 32 | distance.view(np.uint32)


@np.errstate(all="ignore")
def create_sample(
    rows: LabeledRows, class_weight: Float[np.ndarray, " K"], schema: Schema
) -> tuple[TrainingSample, Integer[np.ndarray, " N"]]:
    """Merge equal rows. Also return each given row's index in the sample."""
    rows, removed, inverse = merge_repeats(rows, schema)
    order = np.argsort(_compute_sort_key(rows))
    sample = TrainingSample(select_rows(rows, order), removed[order], class_weight, schema)
    return sample, np.argsort(order)[inverse]


def compute_design_effect(values: Real[np.ndarray, "N D"], rows: LabeledRows) -> float:
    """Return how many times groups raise the variance of a class mean, on average over columns."""
    if rows.groups is None or not len(values):
        return 1.0
    weight = rows.weights
    groups = np.unique(rows.groups, return_inverse=True)[1]
    class_weight = replace_zeros(np.bincount(rows.labels, weight))
    ratios = []
    for column in np.ascontiguousarray(values.T):
        column = column - column[0]
        residual = column - (np.bincount(rows.labels, weight * column) / class_weight)[rows.labels]
        if scatter := weight @ np.square(residual):
            ratios.append(np.square(np.bincount(groups, weight * residual)).sum() / scatter)
    # The class means take up a part of each group's effect: K/G, if G equal groups are nested.
    pairs = np.unique(groups * len(class_weight) + rows.labels, return_inverse=True)[1]
    absorbed = np.average(
        np.bincount(pairs, weight)[pairs] / class_weight[rows.labels], weights=weight
    )
    effect = np.mean(ratios or 1) / max(1 - absorbed, 1e-9)
    return float(
        np.clip(effect, 1, max(1, weight @ np.bincount(groups, weight)[groups] / weight.sum()))
    )
