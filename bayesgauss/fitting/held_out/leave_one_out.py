"""Leave-one-out scores of one Gaussian in each class, fitted to labelled rows."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from bayesgauss.backend.compilation import Operand
from bayesgauss.core.features import find_levels, sum_by_column, sum_level_terms
from bayesgauss.core.leave_one_out import (
    MIN_REMAINING_DETERMINANT,
    Downdate,
    Removal,
    compute_held_out_log_densities,
    compute_held_out_outlier_scores,
    compute_leverage,
    create_downdate,
    mask_features,
    subtract_weight,
)
from bayesgauss.core.shrinkage import Shrinkage
from bayesgauss.core.statistics import ClassStatistics, compute_pooled_moments, merge_statistics
from bayesgauss.core.structure import get_diagonal
from bayesgauss.data.labels import FOLD_COUNT
from bayesgauss.data.rows import LabeledRows, select_rows
from bayesgauss.data.schema import Schema, Table
from bayesgauss.execution.executors import RowCost
from bayesgauss.fitting.summaries.accumulate import accumulate_statistics
from bayesgauss.model.member import Member
from bayesgauss.model.prediction import score_rows, score_under_member

# Past these limits, the rows without a closed form share their refits.
_MAX_REFIT_COST = 5e10  # multiplications
_MAX_REFIT_COUNT = 128
_CLOSED_FORMS = {
    "log_density": compute_held_out_log_densities,
    "outlier_score": compute_held_out_outlier_scores,
}


def _prepare_downdate(member: Member) -> Downdate:
    posterior = member.posterior
    whitener, correction = member.factorization
    basis = whitener
    eigenvalues = np.zeros(whitener.shape[:2])
    if correction is not None:  # invert the scaling in ``factorize_scale``
        eigenvalues = 1 / (1 - np.vecdot(correction, correction)) - 1
        basis = correction * np.sqrt(1 + eigenvalues)[:, :, None]
    pooling = None
    if isinstance(prior := member.prior, Shrinkage):
        pooling = np.array([prior.strength * (1 - prior.diagonal_share) / posterior.count.sum()])
    return dataclasses.replace(
        create_downdate(posterior, whitener, basis, eigenvalues, np.ones(1)),
        method=member.method,
        pooling=pooling,
        discriminant=dataclasses.replace(member.discriminant, whitener=whitener),
    )


def _apply_closed_form(
    kernel: Callable,
    member: Member,
    rows: LabeledRows,
    masks: Bool[np.ndarray, "V D"] | None = None,
) -> Float[np.ndarray, "V N _"]:
    """Apply ``kernel`` to rows. ``masks`` need complete rows and a dense covariance."""
    downdate = _prepare_downdate(member)
    statistics = member.statistics
    class_count, feature_count = statistics.mean.shape
    width = downdate.basis.shape[1]
    if masks is not None:
        assert downdate.discriminant is not None
        downdate = dataclasses.replace(downdate, masked=mask_features(downdate.discriminant, masks))
        width += len(masks)
    operand = Operand(downdate)
    return score_rows(
        operator.call,
        kernel,
        (operand, operand),
        Table(rows.values, Schema(feature_count)),
        Removal(rows.labels, rows.weights),
        cost=RowCost(class_count * width + feature_count, 256),
        dense=statistics.structure.dense,
    ).swapaxes(0, 1)


def compute_level_terms(member: Member, rows: LabeledRows) -> Float[np.ndarray, "N K"]:
    """Return the categorical log-likelihoods of rows, each without its weight."""
    features = member.features
    level_count = member.level_count
    estimator = member.level_estimator
    if level_count is None or features is None:
        return np.zeros((len(rows.labels), len(member.class_weight)))
    levels = find_levels(features, rows.values)
    weight = estimator.estimate_weight(level_count)
    total = sum_by_column(features, weight)
    terms = sum_level_terms(np.log(weight / total), levels).T
    is_observed = levels < weight.shape[1]
    true_class = rows.labels[:, None], np.where(is_observed, levels, 0)
    remaining = estimator.estimate_weight(
        subtract_weight(level_count[true_class], rows.weights[:, None])
    )
    probability = remaining / (total[true_class] - weight[true_class] + remaining)
    terms[np.arange(len(terms)), rows.labels] = np.where(is_observed, np.log(probability), 0).sum(1)
    return terms


def _find_rank_changes(member: Member, rows: LabeledRows) -> Bool[np.ndarray, " N"]:
    """Flag the rows without which a feature would be ignored, or a covariance get another floor."""
    # The automatic prior holds its features, and EM's statistics cannot have rows subtracted.
    if isinstance(member.prior, Shrinkage) or member.latent:
        return np.zeros(len(rows.labels), bool)
    if member.has_floor:
        return np.ones(len(rows.labels), bool)
    moments = compute_pooled_moments(member.statistics)
    variance = np.where(member.statistics.active, moments.within + moments.between, np.inf)
    odds = rows.weights / (member.class_weight.sum() - rows.weights)
    leverage = odds[:, None] * np.square(rows.values - moments.mean) / variance
    leverage = np.nan_to_num(leverage).max(1)
    if member.prior is None:
        leverage = np.fmax(leverage, _apply_closed_form(compute_leverage, member, rows)[0, :, 0])
    return leverage > 1 - 1e3 * MIN_REMAINING_DETERMINANT


def _remove_rows(statistics: ClassStatistics, rows: LabeledRows) -> ClassStatistics:
    part = accumulate_statistics(rows, len(statistics.count), statistics.covariance_type)
    count = subtract_weight(statistics.count, part.count)
    if not count.any():
        return statistics
    negated = dataclasses.replace(part, count=count - statistics.count, scatter=-part.scatter)
    rest = merge_statistics(statistics, negated)
    # What remains of a variance after cancellation is rounding error.
    is_kept = get_diagonal(rest.scatter) > 1e-10 * get_diagonal(statistics.scatter)
    mask = is_kept[:, :, None] * is_kept[:, None] if rest.structure.dense else is_kept
    mean = rest.mean * (count[:, None] > 0)
    rest = dataclasses.replace(rest, mean=mean, scatter=rest.scatter * mask)
    before, after = map(compute_pooled_moments, (statistics, rest))
    is_varying = after.within + after.between > 1e-20 * (before.within + before.between)
    return dataclasses.replace(rest, maximum=np.where(is_varying, rest.maximum, rest.minimum))


def count_refits(row_count: int, refit_cost: float, max_refit_count: int | None) -> int:
    """Return the number of folds for rows whose refit takes ``refit_cost`` multiplications."""
    affordable_count = max(FOLD_COUNT, int(_MAX_REFIT_COST / refit_cost))
    return min(row_count, affordable_count, max_refit_count or _MAX_REFIT_COUNT)


def score_without_rows(
    member: Member,
    rows: LabeledRows,
    output: str,
    masked: Float[np.ndarray, "V N D"],
    max_refit_count: int | None,
) -> Float[np.ndarray, "V N K"]:
    """Score ``masked`` variants of rows, each row without its weight in the member's statistics.

    A variant masks at most one further column, which is the same in all rows.
    """
    statistics = member.statistics
    variant_count = len(masked)

    def stack_variants(indices: np.ndarray) -> LabeledRows:
        values = masked[:, indices].reshape(-1, masked.shape[2])
        labels, weight = (
            np.tile(each[indices], variant_count) for each in (rows.labels, rows.weights)
        )
        return LabeledRows(values, labels, weight)

    scores = np.empty((variant_count, len(rows.labels), len(statistics.count)))
    shape = (variant_count, -1, len(statistics.count))
    mapped = member.map_to_features(rows)
    needs_refit = _find_rank_changes(member, mapped)
    if len(indices := np.flatnonzero(~needs_refit)):
        kernel = _CLOSED_FORMS[output]
        masks = np.isnan(member.map_to_features(stack_variants(indices[:1])).values)
        if statistics.structure.dense and masks.any() and not np.isnan(mapped.values).any():
            scores[:, indices] = _apply_closed_form(
                kernel, member, select_rows(mapped, indices), masks
            )
        else:
            part = member.map_to_features(stack_variants(indices))
            scores[:, indices] = _apply_closed_form(kernel, member, part).reshape(shape)

    indices = np.flatnonzero(needs_refit)
    indices = indices[np.argsort(rows.labels[indices], kind="stable")]
    refit_cost = 3 * statistics.scatter.size * statistics.scatter[0].size ** 0.5
    fold_count = count_refits(len(indices), refit_cost, max_refit_count)
    for fold in (indices[first::fold_count] for first in range(fold_count)):
        rest = _remove_rows(statistics, select_rows(mapped, fold))
        refitted = member.copy_with(statistics=rest, features=None, level_count=None)
        table = Table(member.map_to_features(stack_variants(fold)).values, Schema(masked.shape[2]))
        scores[:, fold] = score_under_member(refitted, table, output).reshape(shape)
    if output == "log_density" and member.level_count is not None:
        scores += compute_level_terms(member, stack_variants(np.arange(len(rows.labels)))).reshape(
            shape
        )
    return scores
