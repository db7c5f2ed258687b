"""Check the rows that users pass as training rows, and give them the groups of the fit."""

from __future__ import annotations

import numpy as np

from bayesgauss.core.structure import get_diagonal
from bayesgauss.data.rows import LabeledRows, count_missing_values, map_to_features
from bayesgauss.data.schema import Table
from bayesgauss.fitting.summaries.accumulate import accumulate_statistics, count_levels
from bayesgauss.fitting.summaries.summary import Summary, order_by_hash

_TOLERANCE = 1e-6  # of every comparison, relative to the fitted value


def has_all_rows(summary: Summary, rows: LabeledRows) -> bool:
    return bool(np.isclose(rows.weights.sum(), summary.statistics.count.sum(), _TOLERANCE, 0))


def _find_contradiction(summary: Summary, latent: frozenset[str], rows: LabeledRows) -> str | None:
    """Compare sums over the rows with the fit's: none may be larger, and over all rows smaller."""
    fitted = summary.statistics
    class_count = len(summary.classes)
    count = np.bincount(rows.labels, rows.weights, class_count)[:class_count]
    if (count > fitted.count * (1 + _TOLERANCE)).any():
        return "a class has more rows or weight than it was fitted with"
    if not has_all_rows(summary, rows) and np.count_nonzero(rows.weights) == summary.row_count:
        return f"sample_weight sums to {rows.weights.sum():g}, expected {fitted.count.sum():g}"
    level_count = count_levels(summary.schema.features, rows, class_count)
    if level_count is not None and np.any(level_count / (1 + _TOLERANCE) > summary.level_count):
        return "a categorical level has more rows in a class than it was fitted with"
    mapped = map_to_features(summary.schema.features, rows)
    given = accumulate_statistics(mapped, class_count, "diag")
    is_observed = np.isfinite(given.mean).all(0)
    if not is_observed.all():  # a missing value adds nothing to the scatter about the fitted mean
        count_missing_values(Table(rows.values, summary.schema))  # raises for an infinity
        mean = fitted.mean[np.minimum(rows.labels, class_count - 1)]
        mapped = mapped._replace(values=np.where(np.isnan(mapped.values), mean, mapped.values))
        given = accumulate_statistics(mapped, class_count, "diag")
    if ((given.minimum < fitted.minimum) | (given.maximum > fitted.maximum))[is_observed].any():
        return "some values lie outside the training range"
    shift = count[:, None] * np.square(given.mean - fitted.mean)
    pool_classes = fitted.structure.pool_classes
    scatter = get_diagonal(fitted.scatter)
    span = fitted.maximum - fitted.minimum
    rounding = fitted.count[:, None] * np.square(
        _TOLERANCE * (span + _TOLERANCE * np.abs(fitted.mean))
    )
    tolerance = _TOLERANCE * scatter + pool_classes(rounding)
    is_complete = has_all_rows(summary, rows) and "label" not in latent
    is_exact = is_observed & fitted.active & is_complete
    if (shift > rounding)[:, is_exact].any():
        return "the class means differ"
    excess = pool_classes(given.scatter + shift) - scatter
    if (excess > tolerance)[:, fitted.active].any():
        return "they vary more about the class means than the training rows did"
    if (excess < -tolerance)[:, is_exact].any():
        return "they vary less about the class means than the training rows did"
    return None


@np.errstate(all="ignore")
def validate_training_rows(summary: Summary, latent: frozenset[str], rows: LabeledRows) -> None:
    """Raise ``ValueError`` for rows on the host that contradict the fitted statistics."""
    if reason := _find_contradiction(summary, latent, rows):
        raise ValueError(
            f"These are not the rows that the model was fitted on: {reason}. Pass the training X, "
            "y and sample_weight; for new rows use predict_proba."
        )


def restore_groups(summary: Summary, rows: LabeledRows) -> LabeledRows:
    """Give training rows the groups that they were fitted with, unless they have some."""
    if summary.groups is None or rows.groups is not None:
        return rows
    order = order_by_hash(rows)
    if len(order) != len(summary.groups):
        raise ValueError(
            "The model was fitted with groups, which it knows only for all rows of a single call "
            "to fit. Pass groups."
        )
    groups = np.full(len(rows.labels), len(order), np.uint64)  # for the rows of weight zero
    groups[order] = summary.groups
    return rows._replace(groups=groups)
