"""Fit one Gaussian to each class from summaries: those of a stream, of partitions or of parts."""

from __future__ import annotations

import dataclasses
from functools import reduce
from typing import Any

import numpy as np

from bayesgauss.core.shrinkage import Shrinkage
from bayesgauss.data.rows import LabeledRows
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.accumulate import reindex_classes
from bayesgauss.fitting.calibration import calibrate_model
from bayesgauss.fitting.conjugate import create_model, set_unit_weight, validate_posterior
from bayesgauss.fitting.extreme_rows import validate_added_variance
from bayesgauss.fitting.model import MIN_THREADED_BLAS_FEATURES, Model
from bayesgauss.fitting.reservoir import Reservoir
from bayesgauss.fitting.result import FitResult, StreamState
from bayesgauss.fitting.search import PriorSearch
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.summary import Summary, get_sample_size
from bayesgauss.fitting.training_rows import validate_training_rows


def _has_doubled(count: np.ndarray, earlier_count: np.ndarray) -> bool:
    """Return whether the rows, or a quarter of the classes, have doubled."""
    is_doubled = count >= 2 * earlier_count
    return bool(is_doubled[count > 0].mean() >= 1 / 4 or count.sum() >= 2 * earlier_count.sum())


def _has_new_parameters(settings: Settings, previous: FitResult) -> bool:
    """Return whether ``settings`` ask for tuning that ``previous`` has not had."""
    model = previous.best_model
    is_calibrated = previous.stream.is_calibrated and model.method == settings.method
    return (settings.has_automatic_prior and not isinstance(model.prior, Shrinkage)) or (
        settings.calibrate and not is_calibrated
    )


def _inherit_tuning(
    settings: Settings, summary: Summary, model: Model, previous: FitResult
) -> FitResult:
    """Give the ``model`` of ``summary`` the tuned settings and the stream state of ``previous``."""
    earlier, class_count = previous.best_model, len(summary.classes)
    indices = np.searchsorted(summary.classes, previous.classes)
    tuned_at = reindex_classes(previous.stream.tuned_at, indices, class_count)
    model = model.copy_with(
        prior=earlier.prior if settings.has_automatic_prior else model.prior,
        temperature=earlier.temperature if settings.calibrate else 1.0,
        unit_weight=earlier.unit_weight,
    )
    stream = dataclasses.replace(previous.stream, tuned_at=tuned_at)
    # Scores among fewer classes say nothing about the new ones.
    saved_held_out = previous.saved_held_out if len(indices) == class_count else None
    return FitResult(summary, model, stream, saved_held_out)


def _tune_model(settings: Settings, result: FitResult) -> Model:
    model, sample, statistics = result.best_model, result.sample, result.summary.statistics
    if sample is None:
        raise ValueError(
            "Tuning the prior or the temperature needs training rows, which a loaded or unpickled "
            "model does not have. Pass them as X and y."
        )
    with limit_blas_threads(result.schema.feature_count < MIN_THREADED_BLAS_FEATURES):
        if settings.has_automatic_prior:
            search = PriorSearch(model, sample, statistics, history=result.stream.history)
            model = model.copy_with(prior=search.choose_shrinkage())
        model = model.copy_with(method=settings.method)
        if not settings.calibrate:
            return model
        default = 1.0 if result.summary.covered_fraction >= 1 / 2 else model.temperature
        return calibrate_model(model, sample, statistics, default)


@np.errstate(all="ignore")
def fit_summary(
    settings: Settings,
    summary: Summary,
    previous: FitResult | None = None,
    latent: frozenset = frozenset(),
    force_tuning: bool = False,
) -> FitResult:
    """Fit a summary that extends that of ``previous``, keeping its tuning while that suits."""
    model, count = create_model(settings, summary, latent), summary.statistics.count
    if previous is None:
        result = FitResult(summary, model, StreamState(np.zeros_like(count)))
    else:
        result = _inherit_tuning(settings, summary, model, previous)
        force_tuning = force_tuning or _has_new_parameters(settings, previous)
    model, stream = result.best_model, result.stream
    validate_posterior(model, summary.classes)
    if force_tuning or _has_doubled(count, stream.tuned_at):
        stream = dataclasses.replace(stream, tuned_at=count)
        if settings.is_tuned:
            model = _tune_model(settings, result)
        elif result.sample is not None:
            model = set_unit_weight(model, result.sample)
    model = model if model.method == settings.method else model.copy_with(method=settings.method)
    stream = dataclasses.replace(stream, is_calibrated=settings.calibrate)
    return FitResult(summary, model, stream, result.saved_held_out)


def validate_batch(previous: Summary, merged: Summary, rows: LabeledRows) -> None:
    """Raise ``ValueError`` for a batch with an extreme row, given the stream with and without."""
    validate_added_variance(previous.statistics, merged.statistics, merged.schema, rows)


def merge_results(
    settings: Settings, parts: list[FitResult], training: tuple[Any, Any, Any] | None
) -> FitResult:
    """Merge fitted parts. Tune on ``training`` (X, y and weights), or else on their samples."""
    summary = reduce(Summary.merge, (part.summary for part in parts))
    largest = max(parts, key=lambda part: part.summary.statistics.count.sum())
    latent = frozenset().union(*(part.best_model.latent for part in parts))
    validate_added_variance(largest.summary.statistics, summary.statistics, summary.schema)
    if training is not None:
        rows = dataclasses.replace(largest, summary=summary).read_labeled_rows(*training)
        validate_training_rows(summary, latent, rows)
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
    return fit_summary(settings, summary, previous, latent, force_tuning=has_rows)
