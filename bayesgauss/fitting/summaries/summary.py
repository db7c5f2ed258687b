"""The summary of a batch of rows, which streaming, merging and Dask all add up."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.core.statistics import ClassStatistics
from bayesgauss.data.labels import Labels, merge_classes
from bayesgauss.data.limits import validate_size
from bayesgauss.data.rows import LabeledRows, fill_with_medians, map_to_features
from bayesgauss.data.schema import Schema, merge_schemas
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.summaries.accumulate import (
    accumulate_statistics,
    count_levels,
    merge_any_statistics,
    reindex_classes,
)
from bayesgauss.fitting.summaries.repeats import hash_rows
from bayesgauss.fitting.summaries.reservoir import Reservoir
from bayesgauss.fitting.summaries.sample import (
    TrainingSample,
    compute_design_effect,
    create_sample,
)
from bayesgauss.model.member import get_fields

_STREAM_SAMPLE_SIZE = 6144


def _map_levels(old: Schema, new: Schema) -> dict[int, Integer[np.ndarray, " L"]]:
    """Return the new code of each old level, for each categorical column in order."""
    codes = {}
    for column in sorted(new.levels):
        code_of = {level: code for code, level in enumerate(new.levels[column])}
        codes[column] = np.array([code_of[level] for level in old.levels[column]] or [0])
    return codes


def _recode_columns(X: Float[np.ndarray, "N D"], codes: dict[int, np.ndarray]) -> np.ndarray:
    X = X.copy()
    for column, new_codes in codes.items():
        X[:, column] = np.append(new_codes, np.nan)[np.nan_to_num(X[:, column], nan=-1).astype(int)]
    return X


def _reindex_statistics(
    statistics: ClassStatistics, indices: Integer[np.ndarray, " k"], class_count: int
) -> ClassStatistics:
    names = ["count", "mean"] if statistics.structure.shared else ["count", "mean", "scatter"]
    if statistics.factor is None:
        validate_size(class_count, statistics.mean.shape[1], statistics.covariance_type)
    else:
        names.append("factor")
    changes: dict[str, Any] = {
        name: reindex_classes(getattr(statistics, name), indices, class_count) for name in names
    }
    return dataclasses.replace(statistics, **changes)


@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    """Classes, columns and the statistics of each class, with a sample of the rows."""

    classes: Labels
    schema: Schema
    statistics: ClassStatistics
    level_count: Float[np.ndarray, "K L"] | None = None
    row_count: int | None = None  # of rows with positive weight, if it is known
    reservoir: Reservoir | None = None
    # After a fit with groups, each row's group, in the order of the rows' hashes without them.
    groups: Integer[np.ndarray, " N"] | None = None
    design_effect: float = 1.0  # how many rows of a group are worth one independent row

    def __getstate__(self) -> dict[str, Any]:
        return get_fields(self)

    @cached_property
    def sample(self) -> TrainingSample | None:
        """The sample of training rows, if this process has one with a labelled row."""
        if self.reservoir is None or not (self.reservoir.rows.labels < len(self.classes)).any():
            return None
        return create_sample(self.reservoir.rows, self.statistics.count, self.schema)[0]

    @property
    def covered_fraction(self) -> float:
        """The fraction of the total weight from which the reservoir was drawn."""
        covered_weight = 0.0 if self.reservoir is None else self.reservoir.covered_weight
        return min(1.0, float(covered_weight / self.statistics.count.sum()))

    def reindex(self, classes: Labels, schema: Schema) -> Summary:
        """Restate the summary for more classes and more levels."""
        if len(classes) == len(self.classes) and schema.levels == self.schema.levels:
            return dataclasses.replace(self, schema=schema)
        indices = np.searchsorted(classes, self.classes)
        codes = _map_levels(self.schema, schema)
        statistics = _reindex_statistics(self.statistics, indices, len(classes))
        level_count = self.level_count
        if level_count is not None and (features := schema.features) is not None:
            starts = features.sizes.cumsum() - features.sizes
            level_indices = np.concatenate(list(map(np.add, starts, codes.values())))
            level_count = reindex_classes(level_count.T, level_indices, features.sizes.sum()).T
            level_count = reindex_classes(level_count, indices, len(classes))

        def reindex_rows(rows: LabeledRows) -> LabeledRows:
            values = _recode_columns(rows.values, codes) if codes else rows.values
            labels = np.append(indices, len(classes)).astype(np.uint16)[rows.labels]
            return rows._replace(values=values, labels=labels)

        reservoir = self.reservoir and self.reservoir.convert_rows(reindex_rows)
        others = self.row_count, reservoir, self.groups, self.design_effect
        return Summary(classes, schema, statistics, level_count, *others)

    @np.errstate(all="ignore")
    def merge(self, other: Summary) -> Summary:
        """Return the summary of both sets of rows."""
        schema = merge_schemas(self.schema, other.schema)
        if self.statistics.count.any() and other.statistics.count.any():
            is_unobserved = [
                each.minimum > each.maximum for each in (self.statistics, other.statistics)
            ]
            if (differs := is_unobserved[0] != is_unobserved[1]).any():
                raise ValueError(
                    f"{schema.describe_column(int(differs.argmax()))} was missing in every row of "
                    "one part, so the parts cannot be added up. Call fit on all rows together."
                )
        classes = merge_classes(self.classes, other.classes)
        a = self.reindex(classes, schema)
        b = other.reindex(classes, schema)
        statistics = merge_any_statistics(a.statistics, b.statistics)
        # A value that is isolated in one part is signal if the other has kept it.
        isolated = {
            j: tuple(x for x in values if not statistics.minimum[j] <= x <= statistics.maximum[j])
            for j, values in schema.isolated.items()
        }
        return Summary(
            classes,
            dataclasses.replace(schema, isolated={j: each for j, each in isolated.items() if each}),
            statistics,
            None
            if a.level_count is None or b.level_count is None
            else a.level_count + b.level_count,
            None if a.row_count is None or b.row_count is None else a.row_count + b.row_count,
            a.reservoir.merge(b.reservoir)
            if a.reservoir and b.reservoir
            else a.reservoir or b.reservoir,
            None if a.groups is None and b.groups is None else np.zeros(0, int),  # now unknown
            max(a.design_effect, b.design_effect),
        )


def get_sample_size(settings: Settings, schema: Schema, is_batch: bool) -> int:
    """Return how many rows to keep. The sample of a batch is smaller, as it may cross a network."""
    if not settings.is_tuned:
        return max(1024, min(4096, 2**20 // schema.feature_count))
    return max(_STREAM_SAMPLE_SIZE, 0 if is_batch else min(2**15, 2**22 // schema.feature_count))


def order_by_hash(rows: LabeledRows) -> Integer[np.ndarray, " n"]:
    """Order the rows of positive weight by their values and labels alone."""
    order = np.argsort(hash_rows(rows._replace(groups=None)), kind="stable")
    return order[rows.weights[order] > 0]


@np.errstate(all="ignore")
def summarize_rows(
    settings: Settings, classes: Labels, schema: Schema, rows: LabeledRows, is_batch: bool
) -> Summary:
    """Summarise rows. A missing value or an infinity makes its column's statistics NaN."""
    statistics = accumulate_statistics(
        map_to_features(schema.features, rows),
        len(classes),
        settings.covariance_type,
        allow_low_rank=settings.has_automatic_prior,
    )
    row_count = len(rows.labels) if rows.weight is None else int(np.count_nonzero(rows.weight))
    level_count = count_levels(schema.features, rows, len(classes))
    reservoir = Reservoir.draw(rows, get_sample_size(settings, schema, is_batch), settings.is_tuned)
    summary = Summary(classes, schema, statistics, level_count, row_count, reservoir)
    if rows.groups is None or not row_count:
        return summary
    groups = np.unique(rows.groups[order_by_hash(rows)], return_inverse=True)[1]
    sampled = map_to_features(schema.features, reservoir.rows)
    excess = compute_design_effect(fill_with_medians(sampled.values), sampled) - 1
    # The sample has fewer rows of each group, in proportion.
    design_effect = 1 + excess * reservoir.covered_weight / sampled.weights.sum()
    groups = groups.astype(np.min_scalar_type(groups.max()))
    return dataclasses.replace(summary, groups=groups, design_effect=float(design_effect))
