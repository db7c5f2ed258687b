"""Wilks' lambda, Box's M and BIC, from sufficient statistics. Weights count as rows.

After a fit with groups, the tests divide the counts by the design effect, as Rao and Scott did.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc, xlogy

from bayesgauss.core.features import sum_by_column
from bayesgauss.core.structure import replace_zeros
from bayesgauss.fitting.result import FitResult
from bayesgauss.interpretation.canonical import MIN_EIGENVALUE, CanonicalAxes, get_sample_axes
from bayesgauss.model.member import Member


class NotApplicableError(ValueError):
    """The model does not meet the conditions of a statistic. The message gives the reason."""


class Significance(NamedTuple):
    statistic: float
    distribution: str  # that ``approximation`` follows under the null hypothesis
    approximation: float
    df: float
    denominator_df: float
    p_value: float


class InformationCriterion(NamedTuple):
    log_likelihood: float
    parameter_count: int
    bic: float


def _count_independent_rows(result: FitResult) -> np.ndarray:
    return result.summary.statistics.count / result.summary.design_effect


def _get_exact_axes(result: FitResult) -> CanonicalAxes:
    """Return the canonical axes, if they are those of labelled rows' own pooled covariance."""
    statistics = result.summary.statistics
    if not statistics.structure.dense:
        raise NotApplicableError(
            f"a {statistics.covariance_type!r} model keeps no covariances between features"
        )
    if "label" in result.best_member.latent:
        raise NotApplicableError("the model inferred the classes of the unlabelled rows")
    if np.count_nonzero(statistics.count) < 2 or not statistics.active.any():
        raise NotApplicableError("it needs two classes and a numeric feature that varies")
    axes = get_sample_axes(statistics)
    residual_df = _count_independent_rows(result).sum() - np.count_nonzero(statistics.count)
    if axes.shrinkage_weight or not 0 < len(axes.whitening.eigenvalues) <= residual_df:
        raise NotApplicableError("the pooled covariance is singular, or the total weight too small")
    return axes


def compute_wilks_lambda(result: FitResult) -> Significance:
    """Test that the class means are equal, with Rao's F approximation."""
    axes = _get_exact_axes(result)
    count = _count_independent_rows(result)
    rank = len(axes.whitening.eigenvalues)
    between_df = int(np.count_nonzero(count)) - 1
    log_lambda = -float(np.log1p(axes.eigenvalues).sum())
    df = rank * between_df
    divisor = rank**2 + between_df**2 - 5
    root = math.sqrt((df**2 - 4) / divisor) if divisor > 0 else 1.0
    denominator_df = (float(count.sum()) - 1 - (rank + between_df + 1) / 2) * root - df / 2 + 1
    f_value = float(np.expm1(-log_lambda / root)) * denominator_df / df
    p_value = fdtrc(df, denominator_df, f_value)
    return Significance(math.exp(log_lambda), "F", f_value, df, denominator_df, p_value)


def compute_box_m(result: FitResult) -> Significance:
    """Test that the class covariances are equal, with Box's F approximation."""
    statistics = result.summary.statistics
    if statistics.structure.shared:
        raise NotApplicableError("a 'tied' model keeps only the pooled covariance")
    axes = _get_exact_axes(result)
    is_present = statistics.count > 0
    unit, basis, eigenvalues, _ = axes.whitening
    class_df = _count_independent_rows(result)[is_present] - 1
    rank = len(eigenvalues)
    singular = NotApplicableError("the covariance of a class is singular")
    if statistics.factor is not None or class_df.min() < rank:
        raise singular
    # In this basis the pooled scatter is the identity.
    whitener = np.zeros((len(axes.active), rank))
    whitener[axes.active] = basis / unit[:, None] / np.sqrt(eigenvalues * statistics.count.sum())
    spectra = np.linalg.eigvalsh(whitener.T @ statistics.scatter[is_present] @ whitener)
    if (spectra[:, 0] <= MIN_EIGENVALUE * spectra[:, -1]).any():
        raise singular
    pooled_df = float(class_df.sum())
    between_df = len(class_df) - 1
    log_det = np.log(spectra).sum(1) + rank * np.log(pooled_df / class_df)
    statistic = max(0.0, -float(class_df @ log_det))
    if class_df.min() < 2 * rank:  # with fewer, it rejects over 7% of null samples at 5%
        raise NotApplicableError(
            "its F approximation needs over twice as many rows in each class as there are features"
        )
    first = (2 * rank**2 + 3 * rank - 1) / (6 * (rank + 1) * between_df)
    first *= float((1 / class_df).sum()) - 1 / pooled_df
    second = (rank - 1) * (rank + 2) / (6 * between_df)
    second *= float((1 / class_df**2).sum()) - 1 / pooled_df**2
    df = between_df * rank * (rank + 1) // 2
    denominator_df = (df + 2) / abs(second - first**2)
    if second > first**2:
        f_value = statistic * (1 - first - df / denominator_df) / df
    else:
        bound = denominator_df / (1 - first + 2 / denominator_df)
        f_value = denominator_df * statistic / (df * max(bound - statistic, np.finfo(float).eps))
    return Significance(
        statistic, "F", f_value, df, denominator_df, fdtrc(df, denominator_df, f_value)
    )


def compute_bic(result: FitResult) -> InformationCriterion:
    """Return −2 log p(X, y) + parameters × log N at the maximum-likelihood estimate."""
    model = result.best_member
    summary = result.summary
    is_transformed = model.features is not None and model.features.scale is not None
    if model.latent or is_transformed or len(result.model.members) > 1:
        raise NotApplicableError(
            "it needs one Gaussian in each class, fitted to complete, labelled rows"
        )
    statistics = summary.statistics
    estimate = Member(statistics, "likelihood")
    structure = statistics.structure
    if statistics.factor is not None or estimate.has_floor:
        raise NotApplicableError("a covariance is singular, so the likelihood has no maximum")
    count = statistics.count
    dimension = int(statistics.active.sum())
    class_count = int(np.count_nonzero(count))
    total = float(count.sum())
    log_det = structure.pool_classes(count) @ estimate.scorer.log_det[:, 0]
    log_likelihood = -(log_det + total * dimension * (1 + math.log(2 * math.pi))) / 2
    class_prior = result.model.class_prior
    log_likelihood += xlogy(count, count / total if class_prior is None else class_prior).sum()
    covariance_size = {
        "dense": dimension * (dimension + 1) // 2,
        "diagonal": dimension,
        "scalar": min(1, dimension),
    }[structure.form]
    parameter_count = class_count * dimension + (class_count - 1) * (class_prior is None)
    parameter_count += covariance_size * (1 if structure.shared else class_count)
    if summary.level_count is not None and (features := summary.schema.features) is not None:
        column_total = replace_zeros(sum_by_column(features, summary.level_count))
        log_likelihood += xlogy(summary.level_count, summary.level_count / column_total).sum()
        parameter_count += class_count * int((features.sizes - 1).sum())
    bic = parameter_count * math.log(total) - 2 * log_likelihood
    return InformationCriterion(float(log_likelihood), int(parameter_count), float(bic))
