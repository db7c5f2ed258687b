"""Fit one Gaussian to each class, from rows."""

from __future__ import annotations

import dataclasses

import numpy as np

from bayesgauss.core.conjugate import NIW
from bayesgauss.core.maximum_likelihood import find_singular
from bayesgauss.core.statistics import compute_pooled_moments
from bayesgauss.core.structure import get_diagonal
from bayesgauss.data.labels import Labels
from bayesgauss.data.limits import validate_magnitudes
from bayesgauss.data.priors import validate_class_prior, validate_niw, validate_prior_columns
from bayesgauss.data.rows import LabeledRows, has_unlabeled_rows
from bayesgauss.data.schema import Table
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.accumulate import convert_to_dense
from bayesgauss.fitting.calibration import calibrate_model
from bayesgauss.fitting.em import ExpectationStep, run_em
from bayesgauss.fitting.extreme_rows import validate_pooled_variance
from bayesgauss.fitting.model import MIN_THREADED_BLAS_FEATURES, Model
from bayesgauss.fitting.reservoir import TrainingSample
from bayesgauss.fitting.result import FitResult, StreamState
from bayesgauss.fitting.search import PriorSearch
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.summary import Summary, summarize_rows


def create_model(settings: Settings, summary: Summary, latent: frozenset) -> Model:
    """Return an untuned model of a summary."""
    statistics, schema, prior = summary.statistics, summary.schema, None
    if not statistics.count.any():
        raise ValueError(
            "There is nothing to fit: no labelled rows, or only weights of zero. Sample weights "
            "must contain at least one non-zero number."
        )
    validate_magnitudes(statistics.minimum, statistics.maximum, schema)
    if isinstance(settings.prior, NIW):
        validate_prior_columns(settings.prior, schema.columns)
        prior = validate_niw(settings.prior, schema.feature_count, statistics.structure)
    if statistics.factor is not None:
        # The low-rank form needs a shared, regular scale, and cancels beside an extreme row.
        is_regular = not latent and compute_pooled_moments(statistics).is_inlier.all()
        if not (is_regular and settings.has_automatic_prior):
            statistics = convert_to_dense(statistics)
    return Model(
        statistics,
        "likelihood" if settings.method == "likelihood" else "predictive",
        prior,
        validate_class_prior(settings.class_prior, summary.classes, statistics.count),
        dtype=settings.dtype,
        latent=latent,
        features=schema.features,
        level_count=summary.level_count,
    )


def validate_posterior(model: Model, classes: Labels) -> None:
    """Raise ``ValueError`` unless the rows have made an explicit prior a proper posterior."""
    if not isinstance(model.prior, NIW) or model.has_proper_prior:
        return
    posterior, (whitener, _) = model.posterior, model.factorization
    min_df = posterior.structure.get_block_size(len(posterior.active)) - 1
    is_proper = np.isfinite(whitener).reshape(len(whitener), -1).all(1) & (posterior.df > min_df)
    if posterior.structure.dense:
        is_proper &= ~find_singular(posterior.scale, whitener)
    is_proper = is_proper & (posterior.kappa > 0)
    if not is_proper.all():
        index = is_proper.argmin()
        index = index if model.component_class is None else model.component_class[index]
        raise ValueError(
            f"Class {classes.tolist()[index]!r} has too few distinct rows for the prior, so its "
            f"posterior is improper. Give the prior kappa > 0, df > {min_df} and a positive "
            "definite scale, or use prior='auto'."
        )


def is_finite(model: Model) -> bool:
    whitener, correction = model.factorization
    diagonal = get_diagonal(whitener)[:, model.statistics.active]
    is_regular = correction is None or (np.vecdot(correction, correction) < 1).all()
    return bool(is_regular and ((diagonal > 0) & (diagonal < np.inf)).all())


def validate_finite(model: Model, summary: Summary) -> None:
    """Factorise now, and raise ``ValueError`` if the result is not finite."""
    if is_finite(model):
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


def set_unit_weight(model: Model, sample: TrainingSample) -> Model:
    """Size the floors of maximum likelihood by the weight of one of the sample's rows."""
    if model.prior is not None or sample.unit_weight == model.unit_weight:
        return model
    return model.copy_with(unit_weight=sample.unit_weight)


def start_fit(
    settings: Settings, classes: Labels, table: Table, rows: LabeledRows
) -> tuple[Summary, Model, ExpectationStep | None]:
    """Summarise rows. If they have latent variables, also prepare EM and take its first guess."""
    summary, missing_count = summarize_rows(settings, classes, table, rows, is_batch=False)
    has_unlabeled = has_unlabeled_rows(rows, len(classes))
    latent = frozenset(["missing"] * (missing_count is not None) + ["label"] * has_unlabeled)
    model, step = create_model(settings, summary, latent), None
    if latent:
        step = ExpectationStep(model, rows)
        validate_magnitudes(step.observed.minimum, step.observed.maximum, table.schema)
        model = step.start(model)
        summary = dataclasses.replace(summary, statistics=model.statistics)
    validate_pooled_variance(model.statistics, rows, table.schema)
    return summary, model, step


def _tune_prior(model: Model, sample: TrainingSample, step: ExpectationStep | None) -> Model:
    model = model.copy_with(prior=PriorSearch(model, sample, model.statistics).choose_shrinkage())
    if step is None or "label" not in model.latent:
        return model
    # A few labelled rows call for a strong diagonal prior, under which EM would cut across
    # correlated classes. So search again once the unlabelled rows have a first assignment.
    model = step.accumulate(model, step.assign(model))
    assignment = ExpectationStep(model, sample.rows).assign(model)
    search = PriorSearch(model, sample, model.statistics, assignment)
    return model.copy_with(prior=search.choose_shrinkage())


def finish_fit(
    settings: Settings, summary: Summary, model: Model, step: ExpectationStep | None
) -> FitResult:
    """Tune the prior, run EM and calibrate."""
    reservoir = summary.reservoir
    assert reservoir is not None
    if settings.has_automatic_prior:
        model = _tune_prior(model, reservoir.sample, step)
    validate_posterior(model, summary.classes)
    if step or model.level_count is not None or (model.prior is None and model.floor.any()):
        model = set_unit_weight(model, reservoir.sample)
    model = model if step is None else run_em(model, step)
    model = model if model.method == settings.method else model.copy_with(method=settings.method)
    summary = dataclasses.replace(
        summary, statistics=model.statistics, level_count=model.level_count
    )
    validate_finite(model, summary)
    result = FitResult(summary, model, StreamState(model.class_count))
    return calibrate_result(result) if settings.calibrate else result


@np.errstate(all="ignore")
def calibrate_result(result: FitResult) -> FitResult:
    """Fit the temperature of a single model, which still has its sample of rows."""
    assert result.sample is not None
    model = calibrate_model(result.best_model, result.sample, result.summary.statistics)
    return dataclasses.replace(
        result, model=model, stream=dataclasses.replace(result.stream, is_calibrated=True)
    )


@np.errstate(all="ignore")
def fit_rows(settings: Settings, classes: Labels, table: Table, rows: LabeledRows) -> FitResult:
    with limit_blas_threads(8 < table.schema.feature_count < MIN_THREADED_BLAS_FEATURES):
        return finish_fit(settings, *start_fit(settings, classes, table, rows))
