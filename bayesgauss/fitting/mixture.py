"""Fit Gaussian or Student-t components in each class, after optional transforms."""

from __future__ import annotations

import dataclasses
from functools import reduce
from typing import NamedTuple

import numpy as np

from bayesgauss.backend import Array
from bayesgauss.backend.compilation import device_kernel, view_if_on_cpu
from bayesgauss.core.features import FeatureMap
from bayesgauss.core.shrinkage import (
    Shrinkage,
    compute_mean_only_posterior,
    compute_prior_covariance,
    compute_prior_target,
)
from bayesgauss.core.structure import compute_whitener, whiten_vectors
from bayesgauss.data.labels import Labels
from bayesgauss.data.rows import LabeledRows, gather_rows, select_rows, split_rows
from bayesgauss.data.schema import Table
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.accumulate import (
    accumulate_statistics,
    create_empty_statistics,
    merge_any_statistics,
)
from bayesgauss.fitting.assignment import Assignment
from bayesgauss.fitting.clustering import ClusterSettings, cluster_classes
from bayesgauss.fitting.conjugate import (
    calibrate_result,
    fit_rows,
    validate_finite,
    validate_posterior,
)
from bayesgauss.fitting.em import ExpectationStep, run_em
from bayesgauss.fitting.imputation import fill_with_medians
from bayesgauss.fitting.leave_one_out import predict_mapped
from bayesgauss.fitting.model import MIN_THREADED_BLAS_FEATURES, Model
from bayesgauss.fitting.reservoir import TrainingSample
from bayesgauss.fitting.result import FitResult
from bayesgauss.fitting.search import PriorSearch
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.transforms import choose_transform

_RESTART_COUNT = 3


class MixtureSettings(NamedTuple):
    component_count: int = 1
    tail_df: float | None = None
    transform: bool = False
    max_iterations: int = 0
    seed: int = 0


@device_kernel
def _whiten_rows(X: Array, whitener: Array) -> Array:
    return whiten_vectors(whitener[None], X)


def _standardize_rows(rows: LabeledRows, base: Model, whiten: bool) -> LabeledRows:
    """Scale rows by the prior's diagonal target, or by their pooled covariance if ``whiten``."""
    statistics = accumulate_statistics(rows, len(base.class_count), "tied" if whiten else "diag")
    by_range, unit_weight = base.prior[2:] if isinstance(base.prior, Shrinkage) else (0, 1.0)
    target = compute_prior_target(statistics, by_range, unit_weight)
    whitener = statistics.active / np.sqrt(target.variance)
    if whiten:
        mean_only = compute_mean_only_posterior(statistics, target, 1.0)
        covariance = compute_prior_covariance(mean_only, target, diagonal_share=0.1)
        whitener = compute_whitener(covariance, statistics.active)[0]
    return rows._replace(values=_whiten_rows(rows.values, whitener))


def start_mixture(
    base: Model,
    sample: TrainingSample,
    features: FeatureMap | None,
    clustering: ClusterSettings,
    rng: np.random.Generator,
    covariance_type: str = "full",
    whiten: bool = False,
) -> tuple[Model, ExpectationStep, Assignment]:
    """Cluster the sample within classes. The model keeps the prior of the conjugate ``base``."""
    class_count = len(base.class_count)
    has_indicators = features is not None and features.level_frequency is not None
    level_count = None if has_indicators else base.level_count
    model = base.copy_with(features=features, level_count=level_count)
    rows = fill_with_medians(model.map_rows(sample.rows))
    if clustering.cluster_count > 1:
        rows = _standardize_rows(rows, base, whiten)
    assignment, classes = cluster_classes(rows, class_count, clustering, rng)
    is_mixture = len(classes) > class_count
    is_low_rank = base.statistics.factor is not None and not is_mixture
    model = model.copy_with(
        statistics=create_empty_statistics(
            len(classes), rows.values.shape[1], covariance_type, is_low_rank
        ),
        component_class=classes if is_mixture else None,
        latent=base.latent | ({"component"} if is_mixture else set()),
    )
    step = ExpectationStep(model, sample.rows)
    return step.start(model, assignment), step, assignment


def extend_to_all_rows(model: Model, sample: TrainingSample, rows: LabeledRows) -> Model:
    """Take one EM step over all rows, if the sample is only a part of them."""
    if sample.rows.weights.sum() >= rows.weights.sum() * (1 - 1e-9):
        return model

    def accumulate_block(block: slice) -> Model:
        indices = np.arange(*block.indices(len(rows.labels)))
        step = ExpectationStep(model, select_rows(rows, indices))
        return step.accumulate(model, step.assign(model))

    def merge_models(a: Model, b: Model) -> Model:
        level_count = None if a.level_count is None else a.level_count + b.level_count
        return a.copy_with(
            statistics=merge_any_statistics(a.statistics, b.statistics), level_count=level_count
        )

    # Transformed rows are copies, and those with indicator columns may be far wider than the table.
    blocks = split_rows(len(rows.labels), 1 + model.statistics.mean.shape[1] // 16)
    return reduce(merge_models, map(accumulate_block, blocks))


def _compute_training_score(model: Model, sample: TrainingSample) -> float:
    """Return the log-likelihood of the labelled rows, to choose among restarts."""
    rows = model.map_rows(sample.rows)
    labeled = np.flatnonzero(rows.labels < len(model.class_count))[:2048]
    scores = predict_mapped(model, gather_rows(rows.values, labeled), "log_density")
    return rows.weights[labeled] @ scores[np.arange(len(labeled)), rows.labels[labeled]]


@np.errstate(all="ignore")
def fit_mixture(
    settings: Settings, mixture: MixtureSettings, classes: Labels, table: Table, rows: LabeledRows
) -> FitResult:
    rows = rows._replace(values=view_if_on_cpu(rows.values))  # spares a dozen compilations
    if (mixture.component_count, mixture.tail_df, mixture.transform) == (1, None, False):
        return fit_rows(settings, classes, table, rows)
    result = fit_rows(settings._replace(calibrate=False), classes, table, rows)
    sample, statistics, base = result.sample, result.summary.statistics, result.best_model
    assert sample is not None
    features = (
        choose_transform(sample, statistics, table.schema) if mixture.transform else None
    ) or base.features
    rng, tail = np.random.default_rng(mixture.seed), frozenset(["tail"] if mixture.tail_df else [])
    base = base.to_dense() if tail else base

    def tune_prior(model: Model, assignment: Assignment) -> Model:
        if not settings.has_automatic_prior:
            return model
        return model.copy_with(
            prior=PriorSearch(model, sample, statistics, assignment).choose_shrinkage()
        )

    def fit_once(base: Model, is_first: bool) -> tuple[Model, ExpectationStep]:
        model, step, assignment = start_mixture(
            base, sample, features, ClusterSettings(mixture.component_count), rng
        )
        model = model.copy_with(tail_df=mixture.tail_df, latent=model.latent | tail)
        model = tune_prior(model, assignment) if is_first else model
        validate_posterior(model, classes)
        return run_em(model, step, rough=True, max_iterations=mixture.max_iterations // 4), step

    with limit_blas_threads(table.schema.feature_count < MIN_THREADED_BLAS_FEATURES):
        runs = [fit_once(base, True)]
        if runs[0][0].component_class is not None and mixture.max_iterations:
            runs += [
                fit_once(base.copy_with(prior=runs[0][0].prior), False)
                for _ in range(_RESTART_COUNT - 1)
            ]
            runs.sort(key=lambda run: -round(_compute_training_score(run[0], sample), 6))
        model, step = runs[0]
        if mixture.max_iterations and model.latent - {"missing"}:
            assignment = step.assign(model)
            model = tune_prior(step.accumulate(model, assignment), assignment)
        model = run_em(
            model, step, max_iterations=mixture.max_iterations - mixture.max_iterations // 4
        )
        model = extend_to_all_rows(model, sample, rows)
        validate_finite(model, result.summary)
        result = dataclasses.replace(result, model=model)
        return calibrate_result(result) if settings.calibrate else result
