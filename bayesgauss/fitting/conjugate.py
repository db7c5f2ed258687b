"""Fit one Gaussian to each class, from rows."""

from __future__ import annotations

import dataclasses
import warnings

import numpy as np

from bayesgauss.core.conjugate import NIW
from bayesgauss.core.maximum_likelihood import find_singular
from bayesgauss.core.statistics import compute_pooled_moments
from bayesgauss.data.labels import Labels
from bayesgauss.data.limits import convert_to_dense, validate_magnitudes
from bayesgauss.data.priors import validate_class_prior, validate_niw, validate_prior_columns
from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Table
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.held_out.scores import HeldOut
from bayesgauss.fitting.latent.assignment import assign_by_label
from bayesgauss.fitting.latent.em import DEFAULT_TOLERANCE, ExpectationStep, run_em
from bayesgauss.fitting.result import FitResult, StreamState
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.summaries.intake import summarize_table
from bayesgauss.fitting.summaries.repeats import merge_repeats
from bayesgauss.fitting.summaries.summary import Summary
from bayesgauss.fitting.tuning.search import PriorSearch
from bayesgauss.model.member import MAX_ITERATIONS, MIN_THREADED_BLAS_FEATURES, Member
from bayesgauss.model.model import Model


def create_member(settings: Settings, summary: Summary, latent: frozenset) -> Member:
    """Return an untuned member of a summary."""
    statistics = summary.statistics
    schema = summary.schema
    prior = None
    if not statistics.count.any():
        raise ValueError(
            "There is nothing to fit: no labelled rows, or only weights of zero. Sample weights "
            "must contain at least one non-zero number."
        )
    validate_magnitudes(statistics.minimum, statistics.maximum, schema)
    validate_class_prior(settings.class_prior, summary.classes, statistics.count)
    if isinstance(settings.prior, NIW):
        validate_prior_columns(settings.prior, schema.columns)
        prior = validate_niw(settings.prior, schema.feature_count, statistics.structure)
    if (
        latent or not settings.has_automatic_prior
    ):  # the low-rank form needs a shared, regular scale
        statistics = statistics if statistics.factor is None else convert_to_dense(statistics)
    return Member(
        statistics,
        "likelihood" if settings.method == "likelihood" else "predictive",
        prior,
        latent=latent,
        features=schema.features,
        level_count=summary.level_count,
    )


def create_model(settings: Settings, summary: Summary, member: Member) -> Model:
    count = summary.statistics.count
    class_prior = validate_class_prior(settings.class_prior, summary.classes, count)
    return Model((member,), count, class_prior, settings.dtype)


def validate_posterior(member: Member, classes: Labels) -> None:
    """Raise ``ValueError`` unless the rows have made an explicit prior a proper posterior."""
    if not isinstance(member.prior, NIW) or member.has_proper_prior:
        return
    posterior = member.posterior
    whitener, _ = member.factorization
    min_df = posterior.structure.get_block_size(len(posterior.active)) - 1
    is_proper = np.isfinite(whitener).reshape(len(whitener), -1).all(1) & (posterior.df > min_df)
    if posterior.structure.dense:
        is_proper &= ~find_singular(posterior.scale, whitener)
    is_proper = is_proper & (posterior.kappa > 0)
    if not is_proper.all():
        index = member.component_classes[is_proper.argmin()]
        raise ValueError(
            f"Class {classes.tolist()[index]!r} has too few distinct rows for the prior, so its "
            f"posterior is improper. Give the prior kappa > 0, df > {min_df} and a positive "
            "definite scale, or use prior='auto'."
        )


def validate_finite(member: Member, summary: Summary) -> None:
    """Factorise now, and raise ``ValueError`` if the result is not finite."""
    if member.is_finite:
        return
    statistics = summary.statistics
    span = np.where(statistics.active, statistics.maximum - statistics.minimum, 0)
    column = int(
        np.argmax(np.nan_to_num(span / np.sqrt(compute_pooled_moments(statistics).variance)))
    )
    raise ValueError(
        f"The fit overflowed. {summary.schema.describe_column(column)} ranges from "
        f"{statistics.minimum[column]:g} to {statistics.maximum[column]:g}, and the weights sum to "
        f"{statistics.count.sum():g}. Replace extreme values by NaN, or rescale the data and "
        "sample_weight."
    )


def set_unit_weight(member: Member, summary: Summary) -> Member:
    """Size the floors of maximum likelihood by the weight of one of the sample's rows."""
    if member.prior is not None or summary.reservoir is None:
        return member
    unit_weight = float(np.median(merge_repeats(summary.reservoir.rows, summary.schema).removed))
    return (
        member if unit_weight == member.unit_weight else member.copy_with(unit_weight=unit_weight)
    )


def _tune_prior(member: Member, summary: Summary) -> Member:
    assert summary.sample is not None
    held_out = HeldOut(summary.sample)
    member = member.copy_with(prior=PriorSearch(member, held_out).choose_shrinkage())
    if "label" not in member.latent:
        return member
    # A few labelled rows call for a strong diagonal prior, under which EM would cut across
    # correlated classes. So search again once the unlabelled rows have a first assignment.
    return member.copy_with(
        prior=PriorSearch(member, held_out, iteration_count=1).choose_shrinkage()
    )


def _converge(member: Member, step: ExpectationStep) -> Member:
    tolerance = 1e-7 if member.prior is None else DEFAULT_TOLERANCE
    member, change = run_em(member, step, MAX_ITERATIONS, tolerance)
    if change > max(tolerance, 1e-4):
        warnings.warn(
            f"EM was still moving by {change:.1g} standard deviations a step after "
            f"{MAX_ITERATIONS} steps: the observed values say little about some covariance. "
            "Drop columns that are nearly all missing, or use a simpler covariance_type.",
            RuntimeWarning,
            stacklevel=2,
        )
    return member


@np.errstate(all="ignore")
def calibrate_result(result: FitResult, held_out: HeldOut | None = None) -> FitResult:
    """Fit the temperature of a single member, which still has its sample of rows."""
    assert result.sample is not None
    member = (held_out or HeldOut(result.sample)).calibrate_member(result.best_member)
    stream = dataclasses.replace(result.stream, is_calibrated=True)
    return dataclasses.replace(result.with_member(member), stream=stream)


def _fit_summary(
    settings: Settings, summary: Summary, rows: LabeledRows, latent: frozenset
) -> FitResult:
    """Tune the prior, run EM and calibrate."""
    member = create_member(settings, summary, latent)
    class_count = len(summary.classes)
    step = ExpectationStep(rows, member.features, class_count) if latent else None
    if step is not None:
        member = step.start(member, assign_by_label(rows, class_count))
    if settings.has_automatic_prior:
        member = _tune_prior(member, summary)
    validate_posterior(member, summary.classes)
    if step or member.level_count is not None or member.has_floor:
        member = set_unit_weight(member, summary)
    if step is not None:
        member = _converge(member, step)
        member = member.copy_with(observed_information=step.estimate_information(member))
    if member.statistics is not summary.statistics:
        changes: dict = {"statistics": member.statistics, "level_count": member.level_count}
        summary = dataclasses.replace(summary, **changes)
    member = (
        member if member.method == settings.method else member.copy_with(method=settings.method)
    )
    validate_finite(member, summary)
    model = create_model(settings, summary, member)
    result = FitResult(summary, model, StreamState(model.class_weight))
    return calibrate_result(result) if settings.calibrate else result


@np.errstate(all="ignore")
def fit_rows(settings: Settings, classes: Labels, table: Table, rows: LabeledRows) -> FitResult:
    with limit_blas_threads(8 < table.schema.feature_count < MIN_THREADED_BLAS_FEATURES):
        return _fit_summary(settings, *summarize_table(settings, classes, table.schema, rows))
