"""Leave-one-out densities in closed form, for one prior or for several strengths at once.

Removing weight w of row x from its class y lowers κ and ν, scales e = x − m_y by κ / (κ − w),
and subtracts a multiple β of e eᵀ from scale matrices: from the row's own, and from every other
through the automatic prior's pooled covariance. Sherman and Morrison's formula does the rest.

Arrays are (M, L, N), or (M, L, B, N) with the block axis of ``density``, for L priors.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxtyping import Bool, Float, Integer

from bayesgauss.backend import Array, Scalar, get_backend, pytree, static
from bayesgauss.core.conjugate import (
    EstimationMethod,
    Posterior,
    compute_density_shape,
    compute_log_component_weight,
    diagonalize_factor,
)
from bayesgauss.core.density import (
    LogDensityCoefficients,
    compute_coefficients,
    compute_log_density_drop,
    compute_outlier_score,
    sum_log1p,
)
from bayesgauss.core.discriminant import Discriminant, sum_components
from bayesgauss.core.marginal import marginalize, multiply_pairs
from bayesgauss.core.scoring import ScoringOptions, compute_expanded_distances
from bayesgauss.core.shrinkage import (
    PriorTarget,
    compute_mean_only_posterior,
    compute_prior_covariance,
    compute_prior_df,
)
from bayesgauss.core.statistics import ClassStatistics, select_center
from bayesgauss.core.structure import (
    Matrices,
    Structure,
    compute_log_determinant,
    compute_whitener,
    multiply_stack,
    replace_zeros,
    whiten_vectors,
)

MIN_REMAINING_DETERMINANT = 1e-12  # below this fraction, the row alone kept the matrix regular


class MaskedFeatures(NamedTuple):
    """Variants of a dense model that each marginalise at most one feature j, with P = Ψ⁻¹."""

    direction: Float[Array, "C V D"]  # P[j] / √P[j, j], along which a residual no longer counts
    log_det_change: Float[Array, "C V"]  # log P[j, j]
    count: Integer[Array, " V"]  # type: ignore[assignment]  # hides tuple.count


def mask_features(discriminant: Discriminant, masks: Bool[Array, "V D"]) -> MaskedFeatures:
    """Describe ``masks``, each true for at most one feature, in O(D²) operations each."""
    xp = get_backend(masks, discriminant.whitener)
    masks = masks & discriminant.active
    columns = discriminant.whitener.mT[:, masks.argmax(1)] * masks.any(1)[:, None]
    if (correction := discriminant.correction) is not None:
        columns = columns - xp.matmul(xp.matmul(columns, correction.mT), correction)
    precision = xp.matmul(columns, discriminant.whitener)
    diagonal = replace_zeros((precision * masks).sum(2))
    return MaskedFeatures(precision / xp.sqrt(diagonal)[:, :, None], xp.log(diagonal), masks.sum(1))


@pytree
class Downdate:
    """Fitted components, ready to have rows removed.

    Under prior l, Ψ⁻¹ of component m is ``Bᵀ diag(precision[m, l]) B + complement[l] I``, with
    B its ``basis``, in the coordinates that ``whitener`` gives.
    """

    posterior: Posterior  # only for counts and means; it holds no scale
    df: Float[Array, " C #L"]
    log_det: Float[Array, "C L"]
    center: Float[Array, " D"]
    whitener: Float[Array, "D D"] | None
    location: Float[Array, "M D"]  # the means, centered and whitened
    basis: Float[Array, "C R D"] | Float[Array, "#C D"]
    precision: Float[Array, "C L R"]
    complement: Float[Array, " L"] | None
    dimension: Float[Array, ""]
    method: EstimationMethod = static("predictive")
    pooling: Float[Array, " L"] | None = None  # the multiple of each scatter in the prior's scale
    tail_df: Scalar | None = None
    component_class: Integer[Array, " M"] | None = None  # rows cannot be removed from a mixture
    discriminant: Discriminant | None = None  # with the whitener of Ψ, to marginalise
    masked: MaskedFeatures | None = None  # with one prior; its variants take the axis L


def create_downdate(
    posterior: Posterior,
    whitener: Matrices,
    basis: Array,
    eigenvalues: Float[Array, "C R"],
    strengths: Float[Array, " L"],
) -> Downdate:
    """Describe scale matrices Ψ = λT + S, for each λ in ``strengths``.

    ``whitener`` is that of T, and ``basis`` diagonalises S with these ``eigenvalues`` relative to
    T. In the low-rank form it is as ``diagonalize_factor`` gives it; otherwise it also whitens T.
    """
    xp = get_backend(basis)
    is_low_rank = posterior.factor is not None
    center = select_center(posterior.mean)
    location = posterior.mean - center
    spectrum = xp.maximum(eigenvalues, 0)[:, None, :] + strengths[:, None]
    # Ignored features have eigenvalue zero, and must not count towards a determinant.
    log_det = xp.log(spectrum / strengths[:, None]).sum(2)
    log_det = log_det + posterior.active_count * xp.log(strengths)
    return Downdate(
        posterior=dataclasses.replace(posterior, scale=None, factor=None),  # type: ignore[arg-type]
        df=posterior.df[:, None],
        log_det=log_det + compute_log_determinant(whitener)[:, None],
        center=center,
        whitener=whitener[0] if is_low_rank else None,
        location=whiten_vectors(whitener, location) if is_low_rank else location,
        basis=basis,
        precision=-1 / (spectrum * strengths[:, None]) if is_low_rank else 1 / spectrum,
        complement=1 / strengths if is_low_rank else None,
        dimension=posterior.active_count,
    )


class Removal(NamedTuple):
    """The weight that each row takes out of its class."""

    labels: Integer[Array, " N"]
    weight: Float[Array, " N"]


def subtract_weight(total: Array, removed: Array) -> Array:
    """Return the weight that remains, and exactly zero where that is only rounding error."""
    return get_backend(total, removed).where(removed < total * (1 - 1e-12), total - removed, 0)


def _compute_inner_products(
    downdate: Downdate, X: Float[Array, "N D"], labels: Integer[Array, " N"] | None
) -> list[Float[Array, "M L B N"]]:
    """Return aΨ⁻¹a for a = x − m, and bΨ⁻¹b and aΨ⁻¹b for b = x − m_y if given ``labels``."""
    xp = get_backend(X)
    basis = downdate.basis
    location = downdate.location
    X = X if downdate.whitener is None else xp.matmul(X, downdate.whitener.T)
    residual = None if labels is None else X - location[labels]

    def project_rows(rows: Array) -> Array:
        if basis.ndim == 2:
            return basis[:, :, None] * xp.transpose_rows(rows)
        return multiply_stack(basis, rows.T)

    offset = whiten_vectors(basis, location)
    structure = downdate.posterior.structure
    is_triangular = basis.ndim == 3 and downdate.discriminant is not None
    if residual is None and is_triangular and downdate.complement is None and not structure.shared:
        return [xp.compute_triangular_distances(basis, offset, X)[:, None, None]]
    a = project_rows(X) - offset[:, :, None]
    pairs = multiply_pairs(a, None if residual is None else project_rows(residual))
    if not structure.dense:
        pairs = pairs[:2]
    if structure.form == "diagonal":
        return [downdate.precision[..., None] * each[:, None] for each in pairs]
    products = [xp.matmul(downdate.precision, each) for each in pairs]
    if downdate.complement is not None:
        totals = [compute_expanded_distances(location, X)]
        if residual is not None:
            cross = (X * residual).sum(1) - xp.matmul(location, residual.T)
            totals += [xp.square(residual).sum(1)[None], cross]
        products = [
            each + downdate.complement[:, None] * total[:, None]
            for each, total in zip(products, totals, strict=True)
        ]
    return [each[:, :, None] for each in products]


class _Products(NamedTuple):
    """Inner products of a = x − m and of the row's residual b from its own class."""

    terms: list[Float[Array, "M L B N"]]  # aΨ⁻¹a, then bΨ⁻¹b and aΨ⁻¹b where they are needed
    log_det: Float[Array, "C L #N"]
    dimension: Float[Array, "..."]  # broadcasts to (L, N)


class _Density(NamedTuple):
    """A component's density, and the squared distances of rows from it."""

    coefficients: LogDensityCoefficients  # the constant includes the determinant
    distance: Float[Array, "M L B N"]
    dimension: Float[Array, "..."]
    has_rows: Bool[Array, "M L #N"]


def _measure_masked_rows(
    downdate: Downdate,
    masked: MaskedFeatures,
    X: Float[Array, "N D"],
    labels: Integer[Array, " N"] | None,
) -> _Products:
    """Measure complete, centered rows once, and subtract each masked feature's contribution."""
    xp = get_backend(X)
    location = downdate.posterior.mean - downdate.center
    a = xp.matmul(masked.direction, X.T) - xp.matmul(masked.direction, location[:, :, None])
    b = None if labels is None else xp.matmul(masked.direction, (X - location[labels]).T)
    pairs = zip(_compute_inner_products(downdate, X, labels), multiply_pairs(a, b), strict=True)
    return _Products(
        [total - contribution[:, :, None] for total, contribution in pairs],
        (downdate.log_det + masked.log_det_change)[:, :, None],
        downdate.dimension - masked.count[:, None],
    )


def _measure_rows(
    downdate: Downdate,
    X: Float[Array, "N D"],
    labels: Integer[Array, " N"] | None,
    max_missing: int,
) -> _Products:
    """Measure rows from every mean; given ``labels``, also their residuals from their own."""
    X = X - downdate.center
    if downdate.masked is not None:
        return _measure_masked_rows(downdate, downdate.masked, X, labels)
    log_det = downdate.log_det[:, :, None]
    if not max_missing or downdate.discriminant is None:
        return _Products(_compute_inner_products(downdate, X, labels), log_det, downdate.dimension)
    location = downdate.posterior.mean - downdate.center  # whitening would spread a row's NaN
    residual = None if labels is None else X - location[labels]
    terms, change, dimension = marginalize(
        downdate.discriminant, location, X, max_missing, residual
    )
    return _Products(list(terms[:, :, None]), log_det + change[:, None], dimension)


def _select_true_class(per_class: Array, labels: Integer[Array, " N"]) -> Array:
    """Take each row's own class from (C, ..., 1) or (C, ..., N)."""
    index = (labels % len(per_class)).reshape(*[1] * (per_class.ndim - 1), -1)
    return get_backend(per_class, labels).take_along_axis(per_class, index, axis=0)


def _create_density(downdate: Downdate, products: _Products, kappa: Array, df: Array) -> _Density:
    xp = get_backend(products.terms[0])
    posterior = downdate.posterior
    student_df, factor = compute_density_shape(
        posterior, downdate.method, kappa, df, downdate.tail_df
    )
    coefficients = compute_coefficients(posterior.structure, student_df, factor, products.dimension)
    exists = (factor > 0) & (factor < xp.inf)  # an improper prior may leave no density
    constant = xp.where(exists, coefficients.constant, -xp.inf) - products.log_det / 2
    has_rows = exists & (kappa > posterior.prior_kappa)
    coefficients = coefficients._replace(constant=constant)
    return _Density(coefficients, products.terms[0], products.dimension, has_rows)


def _subtract_outer_product(
    structure: Structure, products: _Products, beta: Array, overflow_safe: bool
) -> _Products:
    """Restate the products under Ψ − βbbᵀ."""
    xp = get_backend(products.terms[0])
    terms = products.terms
    beta = beta[..., None, :]
    leverage = xp.minimum(beta * terms[1], 1 - MIN_REMAINING_DETERMINANT)
    remaining = 1 - leverage
    if structure.dense:
        distance = terms[0] + beta * xp.square(terms[2]) / remaining
    else:
        distance = terms[0] / remaining
    multiplicity = products.dimension if structure.form == "scalar" else 1
    change = multiplicity * sum_log1p(leverage / remaining, overflow_safe)
    return _Products([distance], products.log_det - change, products.dimension)


def _compute_remaining_kappa(posterior: Posterior, removal: Removal) -> tuple[Array, Array]:
    """Return κ of each row's class without the row, and the factor on the row's residual."""
    kappa = posterior.prior_kappa + subtract_weight(posterior.count[removal.labels], removal.weight)
    scale = posterior.kappa[removal.labels] / replace_zeros(kappa)
    return kappa, get_backend(kappa).where(kappa > 0, scale, 0)


def compute_leverage(
    options: ScoringOptions, downdate: Downdate, X: Float[Array, "N D"], removal: Removal
) -> Float[Array, "N L 1"]:
    """Return the fraction of its own class's determinant that each row accounts for."""
    distance = _measure_rows(downdate, X, None, options.max_missing).terms[0]
    beta = removal.weight * _compute_remaining_kappa(downdate.posterior, removal)[1]
    return (beta * _select_true_class(distance, removal.labels).max(2)).T


def _evaluate_without_rows(
    evaluate: Callable[[_Density], Array],
    options: ScoringOptions,
    downdate: Downdate,
    X: Float[Array, "N D"],
    removal: Removal,
) -> Float[Array, "K L N"]:
    """Return ``evaluate(density)`` for each class's density without each row."""
    xp = get_backend(X)
    posterior = downdate.posterior
    labels, weight = removal
    structure = posterior.structure
    overflow_safe = options.overflow_safe
    changes_others = structure.shared or downdate.pooling is not None
    products = _measure_rows(downdate, X, labels if changes_others else None, options.max_missing)
    kappa, residual_scale = _compute_remaining_kappa(posterior, removal)
    removed_df = weight * structure.get_df_per_row(posterior.active_count)
    df = _select_true_class(downdate.df[:, :, None], labels) - removed_df
    beta = (weight * residual_scale)[None, None]
    pooling = 0 if downdate.pooling is None else downdate.pooling[:, None]

    true_class = products._replace(
        terms=[_select_true_class(products.terms[0], labels)] * 3,
        log_det=_select_true_class(products.log_det, labels),
    )
    true_class = _subtract_outer_product(structure, true_class, beta * (1 + pooling), overflow_safe)
    true_class = true_class._replace(terms=[true_class.terms[0] * xp.square(residual_scale)])
    true_class_scores = evaluate(_create_density(downdate, true_class, kappa, df))

    if changes_others:
        beta = beta * (1 + pooling if structure.shared else pooling)
        products = _subtract_outer_product(structure, products, beta, overflow_safe)
    df = df if structure.shared else downdate.df[:, :, None]
    scores = evaluate(_create_density(downdate, products, posterior.kappa[:, None, None], df))
    return xp.set_at(scores, (labels, slice(None), xp.arange(X.shape[0])), true_class_scores[0].T)


def _compute_log_density(overflow_safe: bool, density: _Density) -> Array:
    drop = compute_log_density_drop(density.coefficients, density.distance, overflow_safe)
    return density.coefficients.constant - drop


def compute_held_out_log_densities(
    options: ScoringOptions, downdate: Downdate, X: Float[Array, "N D"], removal: Removal | None
) -> Float[Array, "N L K"]:
    """Return each class's log-density of rows that are removed from the fit, or were not in it."""
    evaluate = partial(_compute_log_density, options.overflow_safe)
    if removal is not None:
        return _evaluate_without_rows(evaluate, options, downdate, X, removal).T
    posterior = downdate.posterior
    classes = downdate.component_class
    products = _measure_rows(downdate, X, None, options.max_missing)
    kappa = posterior.kappa[:, None, None]
    df = downdate.df[:, :, None]
    scores = evaluate(_create_density(downdate, products, kappa, df))
    if classes is None:
        return scores.T
    scores += compute_log_component_weight(posterior.count, classes)[:, None, None]
    return sum_components(scores, classes, int(classes[-1]) + 1).T


def compute_held_out_outlier_scores(
    options: ScoringOptions, downdate: Downdate, X: Float[Array, "N D"], removal: Removal
) -> Float[Array, "N L K"]:
    """Return the outlier scores of removed rows; infinite under a class without rows."""

    def evaluate_score(density: _Density) -> Array:
        coefficients = density.coefficients
        structure = downdate.posterior.structure
        drop = compute_log_density_drop(coefficients, density.distance, options.overflow_safe)
        score = compute_outlier_score(structure, coefficients, drop, density.dimension)
        return get_backend(score).where(density.has_rows, score, float("inf"))

    return _evaluate_without_rows(evaluate_score, options, downdate, X, removal).T


def prepare_strengths(
    statistics: ClassStatistics,
    target: PriorTarget,
    strengths: Float[Array, " L"],
    diagonal_share: Scalar,
    unit_weight: Scalar,
    null_space: tuple[Array | float, Array | float] = (0, 0),
) -> Downdate:
    """Prepare leave-one-out under the automatic prior, for ascending ``strengths``.

    In the basis that whitens T and diagonalises a class's scatter, Ψ is diagonal for every λ, so
    one eigendecomposition serves all strengths. Statistics of rows projected onto their span omit
    a ``null_space``: its dimension, and the log-determinant of the change of units.
    """
    xp = get_backend(statistics.mean, strengths)
    structure = statistics.structure
    posterior = compute_mean_only_posterior(
        statistics, target, strengths[0] * diagonal_share / unit_weight
    )
    covariance = compute_prior_covariance(posterior, target, diagonal_share)
    whitener = compute_whitener(covariance, posterior.active)
    if not structure.dense:
        eigenvalues = posterior.scale * xp.square(whitener)
        basis = whitener
    elif posterior.factor is None:
        whitened = xp.matmul(whitener, multiply_stack(posterior.scale, whitener[0].T))
        eigenvalues, vectors = xp.eigh(whitened)
        basis = multiply_stack(vectors.mT, whitener[0])
    else:
        eigenvalues, basis = diagonalize_factor(posterior.factor, whitener[0])
    downdate = create_downdate(posterior, whitener, basis, eigenvalues, strengths)
    null_dimension, log_jacobian = null_space
    null_log_det = null_dimension * xp.log(strengths * diagonal_share) + log_jacobian
    return dataclasses.replace(
        downdate,
        df=downdate.df + compute_prior_df(posterior, strengths),
        log_det=downdate.log_det + null_log_det,
        dimension=downdate.dimension + null_dimension,
        pooling=strengths * (1 - diagonal_share) / posterior.count.sum(),
    )
