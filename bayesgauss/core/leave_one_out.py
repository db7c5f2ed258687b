"""Leave-one-out densities in closed form, for one prior or for several strengths at once.

Removing weight w of row x from its component y lowers κ and ν, scales e = x − m_y by κ / (κ − w),
and subtracts a multiple β of e eᵀ from scale matrices: from the row's own, and from every other
through the automatic prior's pooled covariance. Sherman and Morrison's formula does the rest.

Arrays are (M, L, N), or (M, L, B, N) with the block axis of ``density``, for L priors.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from jaxtyping import Float, Int

from bayesgauss.backend import Array, get_backend, pytree, static
from bayesgauss.core.conjugate import (
    EstimationMethod,
    Posterior,
    compute_density_shape,
    diagonalize_factor,
)
from bayesgauss.core.density import (
    compute_coefficients,
    compute_log_density_drop,
    compute_outlier_score,
    sum_log1p,
)
from bayesgauss.core.discriminant import Discriminant, sum_components
from bayesgauss.core.marginal import marginalize, multiply_pairs
from bayesgauss.core.scoring import Precautions, compute_expanded_distances, select_center
from bayesgauss.core.shrinkage import (
    PriorTarget,
    compute_mean_only_posterior,
    compute_pooling_fraction,
    compute_prior_covariance,
    compute_prior_df,
)
from bayesgauss.core.statistics import ClassStatistics, compute_class_variances
from bayesgauss.core.structure import (
    compute_log_determinant,
    compute_whitener,
    multiply_stack,
    replace_zeros,
    whiten_vectors,
)

MIN_REMAINING_DETERMINANT = 1e-12  # below this fraction, the row alone kept the matrix regular


@pytree
class Downdate:
    """Fitted components, ready to have rows removed.

    Under prior l, Ψ⁻¹ of component m is ``Bᵀ diag(precision[m, l]) B + complement[l] I``, with
    B its ``basis``, in the coordinates that ``whitener`` gives.
    """

    posterior: Posterior  # only for counts and sizes; it holds no scale
    df: Float[Array, "C L"]
    log_det: Float[Array, "C L"]
    pooling: Float[Array, "C L"] | None  # the multiple of each scatter that is in the prior's scale
    center: Float[Array, "D"]
    whitener: Float[Array, "D D"] | None
    location: Float[Array, "M D"]  # the means, centered and whitened
    basis: Float[Array, "C R D"] | Float[Array, "C D"]
    precision: Float[Array, "C L R"]
    complement: Float[Array, "L"] | None
    dimension: Float[Array, ""]
    method: EstimationMethod = static()
    tail_df: Float[Array, "#L"] | None = None
    component_class: Int[Array, "M"] | None = None
    class_count: int = static(0)
    discriminant: Discriminant | None = None  # with the whitener of Ψ, to marginalise


class Removal(NamedTuple):
    """What each row contributes to up to S components, the largest first."""

    component: Int[Array, "N S"]
    weight: Float[Array, "N S"]


def subtract_weight(total: Array, removed: Array) -> Array:
    """Return the weight that remains, and exactly zero where that is only rounding error."""
    return get_backend(total, removed).where(removed < total * (1 - 1e-12), total - removed, 0)


def _compute_distances(downdate: Downdate, X: Float[Array, "N D"]) -> Float[Array, "M L B N"]:
    """Return aΨ⁻¹a for a = x − m, given a dense basis for each component."""
    xp, basis = get_backend(X), downdate.basis
    offset = whiten_vectors(basis, downdate.location)
    if downdate.discriminant is not None:  # the basis is its triangular whitener
        return xp.compute_triangular_distances(basis, offset, X)[:, None, None]
    projected = multiply_stack(basis, X.T)
    projected -= offset[:, :, None]
    projected *= projected
    return xp.matmul(downdate.precision, projected)[:, :, None]


def _approximate_inner_products(
    downdate: Downdate,
    X: Float[Array, "N D"],
    residual: Float[Array, "N D"],
    assigned: Int[Array, "N"],
) -> list[Float[Array, "#M L B N"]]:
    """Return the same products for a mixture, but those with b under the row's own Ψ.

    They matter only where the pooled covariance dominates, and there every Ψ is alike.
    """
    xp, basis = get_backend(X), downdate.basis[assigned]
    projected = xp.matmul(basis, residual[:, :, None]).mT
    weighted = downdate.precision[assigned] * projected
    solved = xp.matmul(weighted, basis).transpose(1, 2, 0)  # Ψ⁻¹b, as (L, D, N)
    cross = (solved * X.T).sum(1) - xp.matmul(downdate.location, solved).swapaxes(0, 1)
    residual_distance = (weighted * projected).sum(2).T[None, :, None]
    return [_compute_distances(downdate, X), residual_distance, cross[:, :, None]]


def _compute_inner_products(
    downdate: Downdate, X: Float[Array, "N D"], residual: Float[Array, "N D"] | None
) -> list[Float[Array, "M L B N"]]:
    """Return aΨ⁻¹a for a = x − m, and bΨ⁻¹b and aΨ⁻¹b for b = ``residual`` if it is given."""
    xp, basis, location = get_backend(X), downdate.basis, downdate.location

    def project_rows(rows: Array) -> Array:
        is_diagonal = basis.ndim == 2
        return (
            basis[:, :, None] * xp.transpose_rows(rows)
            if is_diagonal
            else multiply_stack(basis, rows.T)
        )

    a = project_rows(X) - whiten_vectors(basis, location)[:, :, None]
    pairs = multiply_pairs(a, None if residual is None else project_rows(residual))
    if not downdate.posterior.structure.dense:
        pairs = pairs[:2]
    if downdate.posterior.structure.form == "diagonal":
        return [downdate.precision[..., None] * each[:, None] for each in pairs]
    products = [xp.matmul(downdate.precision, each) for each in pairs]
    if downdate.complement is not None and residual is not None:
        cross = (X * residual).sum(1) - xp.matmul(location, residual.T)
        totals = compute_expanded_distances(location, X), xp.square(residual).sum(1)[None], cross
        products = [
            each + downdate.complement[:, None] * total[:, None]
            for each, total in zip(products, totals, strict=True)
        ]
    return [each[:, :, None] for each in products]


def compute_held_out_scores(
    downdate: Downdate,
    X: Float[Array, "N D"],
    removal: Removal,
    precautions: Precautions,
    output: str = "log_density",
) -> Float[Array, "M L N"]:
    """Return each component's "log_density" or "outlier_score" of rows that are removed from it.

    The output "leverage" is (1, L, N): the fraction of its own determinant that a row accounts for.
    """
    xp, posterior, pooling = get_backend(X), downdate.posterior, downdate.pooling
    structure, components, weights = posterior.structure, removal.component.T, removal.weight.T
    X = X - downdate.center
    X = X if downdate.whitener is None else xp.matmul(X, downdate.whitener.T)
    changes_others = structure.shared or pooling is not None or downdate.complement is not None
    residual = X - downdate.location[components[0]] if changes_others else None
    log_det, dimension = downdate.log_det[:, :, None], downdate.dimension
    if precautions.max_missing and downdate.discriminant is not None:
        products, change, dimension = marginalize(
            downdate.discriminant, downdate.location, X, precautions.max_missing, residual
        )
        products, log_det = list(products[:, :, None]), log_det + change[:, None]
    elif downdate.component_class is not None and residual is not None:
        products = _approximate_inner_products(downdate, X, residual, components[0])
    elif structure.dense and residual is None:
        products = [_compute_distances(downdate, X)]
    else:
        products = _compute_inner_products(downdate, X, residual)
    df_per_row = structure.get_df_per_row(posterior.active_count)
    tail_df = None if downdate.tail_df is None else downdate.tail_df[:, None]

    def evaluate_density(
        kappa: Array,
        df: Array,
        log_det: Array,
        beta: Array | None,
        products: list[Array],
        scale: Array = 1.0,
    ) -> Array:
        distance = products[0]
        if beta is not None:
            leverage = xp.minimum(beta[..., None, :] * products[1], 1 - MIN_REMAINING_DETERMINANT)
            if output == "leverage":
                return leverage.max(2)
            remaining = 1 - leverage
            if structure.dense:
                distance = distance + beta[..., None, :] * xp.square(products[2]) / remaining
            else:
                distance = distance / remaining
            multiplicity = dimension if structure.form == "scalar" else 1
            log_det = log_det - multiplicity * sum_log1p(
                leverage / remaining, precautions.overflow_safe
            )
        student_df, factor = compute_density_shape(posterior, downdate.method, kappa, df, tail_df)
        coefficients = compute_coefficients(structure, student_df, factor, dimension)
        coefficients = coefficients._replace(rate=coefficients.rate * scale)
        drop = compute_log_density_drop(coefficients, distance, precautions.overflow_safe)
        exists = (factor > 0) & (factor < xp.inf)  # an improper prior may leave no density
        if output == "outlier_score":
            score = compute_outlier_score(structure, coefficients, drop, dimension)
            return xp.where(exists & (kappa > posterior.prior_kappa), score, xp.inf)
        return xp.where(exists, coefficients.constant, -xp.inf) - log_det / 2 - drop

    def select_rows(per_component: Array, component: Array) -> Array:
        """Take each row's own component from (C, ..., 1) or (C, ..., N)."""
        index = (component % len(per_component)).reshape(*[1] * (per_component.ndim - 1), -1)
        return xp.take_along_axis(per_component, index, axis=0)

    rows, scores = xp.arange(X.shape[0]), None
    for component, weight in zip(components, weights, strict=True):
        kappa = posterior.prior_kappa + subtract_weight(posterior.count[component], weight)
        residual_scale = xp.where(kappa > 0, posterior.kappa[component] / replace_zeros(kappa), 0)
        assigned_pooling = 0 if pooling is None else select_rows(pooling[:, :, None], component)
        df = select_rows(downdate.df[:, :, None], component) - weight * df_per_row
        beta = (weight * residual_scale)[None, None]
        assigned = evaluate_density(
            kappa,
            df,
            select_rows(log_det, component),
            beta * (1 + assigned_pooling),
            [select_rows(products[0], component)] * 3,
            xp.square(residual_scale),
        )
        if output == "leverage":
            return assigned
        if scores is not None:  # padding repeats an earlier component
            assigned = xp.where(weight > 0, assigned, select_rows(scores, component))
        else:
            scores = evaluate_density(
                posterior.kappa[:, None, None],
                df if structure.shared else downdate.df[:, :, None],
                log_det,
                beta * (structure.shared + assigned_pooling) if changes_others else None,
                products,
            )
        scores = xp.set_at(scores, (component, slice(None), rows), assigned[0].T)
    return scores


def compute_held_out_log_densities(
    downdate: Downdate, X: Float[Array, "N D"], removal: Removal, precautions: Precautions
) -> Float[Array, "K L N"]:
    """Return each class's log-density of rows that are removed from the fit."""
    scores = compute_held_out_scores(downdate, X, removal, precautions)
    if (classes := downdate.component_class) is None:
        return scores
    xp, rows = get_backend(scores), get_backend(scores).arange(X.shape[0])
    count = 1 + downdate.posterior.count  # Dirichlet(1) weights
    total = xp.reduce_segments("sum", count, classes, downdate.class_count)[:, None]
    total = total + xp.zeros(X.shape[0])
    scores += xp.log(count)[:, None, None]
    for component, weight in zip(removal.component.T, removal.weight.T, strict=True):
        weight = xp.minimum(weight, count[component] - 1)
        assigned, assigned_class = (component, slice(None), rows), (classes[component], rows)
        scores = xp.set_at(
            scores, assigned, scores[assigned] + xp.log1p(-weight / count[component])[:, None]
        )
        total = xp.set_at(total, assigned_class, total[assigned_class] - weight)
    return sum_components(scores, classes, downdate.class_count) - xp.log(total)[:, None]


def prepare_strengths(
    statistics: ClassStatistics,
    target: PriorTarget,
    strengths: Float[Array, "L"],
    diagonal_share: Array,
    unit_weight: Array,
    null_space: tuple[Array, Array] = (0, 0),
) -> Downdate:
    """Prepare leave-one-out under the automatic prior, for ascending ``strengths``.

    In the basis that whitens T and diagonalises a class's scatter, Ψ is diagonal for every λ, so
    one eigendecomposition serves all strengths. Statistics of rows projected onto their span omit
    a ``null_space``: its dimension, and the log-determinant of the change of units.
    """
    xp, structure = get_backend(statistics.mean, strengths), statistics.structure
    posterior = compute_mean_only_posterior(
        statistics, target, strengths[0] * diagonal_share / unit_weight
    )
    covariance = compute_prior_covariance(posterior, target, diagonal_share)
    whitener, shared_whitener = compute_whitener(covariance, posterior.active), None
    center = select_center(
        posterior.mean, 1 / (compute_class_variances(statistics) + target.variance)
    )
    location = posterior.mean - center
    if not structure.dense:
        eigenvalues, basis = posterior.scale * xp.square(whitener), whitener
    elif posterior.factor is None:
        whitened = xp.matmul(whitener, multiply_stack(posterior.scale, whitener[0].T))
        eigenvalues, vectors = xp.eigh(whitened)
        basis = multiply_stack(vectors.mT, whitener[0])
    else:
        shared_whitener, location = whitener[0], whiten_vectors(whitener, location)
        eigenvalues, basis = diagonalize_factor(posterior.factor, shared_whitener)
    spectrum = xp.maximum(eigenvalues, 0)[:, None, :] + strengths[:, None]
    is_low_rank, (null_dimension, log_jacobian) = shared_whitener is not None, null_space
    # Ignored features have eigenvalue zero, and must not count towards a determinant.
    log_det = xp.log(spectrum).sum(2) + (posterior.active_count - spectrum.shape[2]) * xp.log(
        strengths
    )
    log_det = log_det + null_dimension * xp.log(strengths * diagonal_share) + log_jacobian
    pooling = compute_pooling_fraction(posterior.count, target.is_pooled)[:, None]
    return Downdate(
        posterior=drop_scale(posterior),
        df=posterior.df[:, None] + compute_prior_df(posterior, strengths),
        log_det=log_det + compute_log_determinant(whitener),
        pooling=pooling * strengths * (1 - diagonal_share),
        center=center,
        whitener=shared_whitener,
        location=location,
        basis=basis,
        precision=-1 / (spectrum * strengths[:, None]) if is_low_rank else 1 / spectrum,
        complement=1 / strengths if is_low_rank else None,
        dimension=posterior.active_count + null_dimension,
        method="predictive",
    )


def drop_scale(posterior: Posterior) -> Posterior:
    return dataclasses.replace(posterior, scale=None, factor=None)
