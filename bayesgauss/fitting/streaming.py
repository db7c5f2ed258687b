"""Fit one Gaussian to each class from summaries: those of a stream, of partitions or of parts."""

from __future__ import annotations

import dataclasses
from functools import partial, reduce
from typing import Any

import numpy as np

from bayesgauss.core.shrinkage import Shrinkage
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.conjugate import (
    create_member,
    create_model,
    set_unit_weight,
    validate_posterior,
)
from bayesgauss.fitting.held_out.scores import HeldOut
from bayesgauss.fitting.result import FitResult, StreamState
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.summaries.accumulate import reindex_classes
from bayesgauss.fitting.summaries.intake import Batch, merge_batches
from bayesgauss.fitting.summaries.isolated import warn_of_isolated_values
from bayesgauss.fitting.summaries.reservoir import Reservoir
from bayesgauss.fitting.summaries.summary import Summary, get_sample_size
from bayesgauss.fitting.tuning.search import SEARCH_ROW_COUNT, PriorSearch, Setting
from bayesgauss.model.member import MIN_THREADED_BLAS_FEATURES, Member

_SETTLED_ROWS_PER_FEATURE = 10  # in every class; with more, γ and the target hardly matter


def _has_doubled(count: np.ndarray, earlier_count: np.ndarray) -> bool:
    """Return whether the rows, or a quarter of the classes, have doubled."""
    is_doubled = count >= 2 * earlier_count
    return bool(is_doubled[count > 0].mean() >= 1 / 4 or count.sum() >= 2 * earlier_count.sum())


def _has_new_parameters(settings: Settings, previous: FitResult) -> bool:
    """Return whether ``settings`` ask for tuning that ``previous`` has not had."""
    member = previous.best_member
    is_calibrated = previous.stream.is_calibrated and member.method == settings.method
    return (settings.has_automatic_prior and not isinstance(member.prior, Shrinkage)) or (
        settings.calibrate and not is_calibrated
    )


def _inherit_tuning(settings: Settings, member: Member, earlier: Member) -> Member:
    return member.copy_with(
        prior=earlier.prior if settings.has_automatic_prior else member.prior,
        temperature=earlier.temperature if settings.calibrate else 1.0,
        adapts_temperature=earlier.adapts_temperature,
        unit_weight=earlier.unit_weight,
    )


def _get_settled_setting(member: Member, tuned_at: np.ndarray) -> Setting | None:
    """Return the prior's γ and target, if they were chosen on enough rows to be kept."""
    if not isinstance(prior := member.prior, Shrinkage):
        return None
    statistics = member.statistics
    row_count = tuned_at[statistics.count > 0] / prior.unit_weight
    min_class_size = _SETTLED_ROWS_PER_FEATURE * statistics.active.sum()
    if row_count.sum() < SEARCH_ROW_COUNT or row_count.min() < min_class_size:
        return None
    return float(prior.diagonal_share), int(prior.by_range)


def _tune_member(
    settings: Settings,
    summary: Summary,
    member: Member,
    stream: StreamState,
    setting: Setting | None,
) -> Member:
    """Tune the prior and the temperature. Given a ``setting``, only the prior's λ is searched."""
    if not settings.is_tuned:
        return set_unit_weight(member, summary)
    if summary.sample is None:
        raise ValueError(
            "Tuning the prior or the temperature needs training rows, which a loaded or unpickled "
            "model does not have. Pass them as X and y."
        )
    held_out = HeldOut(summary.sample)
    with limit_blas_threads(summary.schema.feature_count < MIN_THREADED_BLAS_FEATURES):
        if settings.has_automatic_prior:
            search = PriorSearch(member, held_out, stream.history)
            member = member.copy_with(prior=search.choose_shrinkage(setting))
        member = member.copy_with(method=settings.method)
        if not settings.calibrate:
            return member
        default = 1.0 if summary.covered_fraction >= 1 / 2 else member.temperature
        return held_out.calibrate_member(member, default)


@np.errstate(all="ignore")
def fit_batch(
    settings: Settings,
    batch: Batch,
    previous: FitResult | None = None,
    latent: frozenset = frozenset(),
    force_tuning: bool = False,
) -> FitResult:
    """Fit a summary that extends that of ``previous``, keeping its tuning while that suits."""
    summary = batch.summary
    saved_held_out = None
    member = create_member(settings, summary, latent)
    count = summary.statistics.count
    stream = StreamState(np.zeros_like(count))
    if previous is not None:
        member = _inherit_tuning(settings, member, previous.best_member)
        force_tuning = force_tuning or _has_new_parameters(settings, previous)
        indices = np.searchsorted(summary.classes, previous.classes)
        tuned_at = reindex_classes(previous.stream.tuned_at, indices, len(count))
        stream = dataclasses.replace(previous.stream, tuned_at=tuned_at)
        # Scores among fewer classes say nothing about the new ones.
        saved_held_out = previous.saved_held_out if len(indices) == len(count) else None
    validate_posterior(member, summary.classes)
    if force_tuning or _has_doubled(count, stream.tuned_at):
        setting = None if force_tuning else _get_settled_setting(member, stream.tuned_at)
        stream = dataclasses.replace(stream, tuned_at=count)
        member = _tune_member(settings, summary, member, stream, setting)
    if member.method != settings.method:
        member = member.copy_with(method=settings.method)
    stream = dataclasses.replace(stream, is_calibrated=settings.calibrate)
    warn_of_isolated_values(summary.schema, batch.isolated, is_row_omitted=True)
    return FitResult(summary, create_model(settings, summary, member), stream, saved_held_out)


def merge_results(
    settings: Settings, parts: list[FitResult], training: tuple[Any, Any, Any] | None
) -> FitResult:
    """Merge fitted parts. Tune on ``training`` (X, y and weights), or else on their samples."""
    batches = (Batch(part.summary, []) for part in parts)
    summary, isolated = reduce(partial(merge_batches, settings), batches)
    largest = max(parts, key=lambda part: part.summary.statistics.count.sum())
    latent = frozenset().union(*(part.best_member.latent for part in parts))
    if training is not None:
        merged = dataclasses.replace(largest, summary=summary)
        merged = merged.with_member(largest.best_member.copy_with(latent=latent))
        rows = merged.validate_training_rows(merged.read_labeled_rows(*training))
        limit = get_sample_size(settings, summary.schema, is_batch=False)
        reservoir = Reservoir.draw(rows, limit, settings.is_tuned)
        summary = dataclasses.replace(summary, reservoir=reservoir)
    has_rows = training is not None or summary.covered_fraction >= 1 / 2
    if not has_rows and settings.is_tuned:  # the few rows at hand must not decide
        summary = dataclasses.replace(summary, reservoir=None)
    stream = dataclasses.replace(
        largest.stream,
        open_classes=all(part.stream.open_classes for part in parts),
        history=largest.stream.history if training is None else None,
    )
    previous = dataclasses.replace(largest, stream=stream)
    return fit_batch(settings, Batch(summary, isolated), previous, latent, force_tuning=has_rows)
