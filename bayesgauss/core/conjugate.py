"""The Normal-Inverse-Wishart update, its marginal likelihood, and the densities that follow."""

from __future__ import annotations

import math
from typing import Any, Literal

from jaxtyping import Bool, Float, Integer

from bayesgauss.backend import (
    Array,
    Scalar,
    get_backend,
    pytree,
    static,
)
from bayesgauss.core.density import compute_log_gamma_ratio
from bayesgauss.core.discriminant import Discriminant, compute_correction_log_determinant
from bayesgauss.core.statistics import ClassStatistics, append_factor_row
from bayesgauss.core.structure import (
    Matrices,
    Structure,
    Structured,
    compute_log_determinant,
    compute_whitener,
    multiply_stack,
    replace_zeros,
    scale_matrices,
)

# How a posterior becomes a density. Maximum likelihood is the update of an empty prior.
type EstimationMethod = Literal["likelihood", "mode", "predictive"]


@pytree
class NIW:
    """A Normal-Inverse-Wishart prior, in the data's units, shared by all classes.

    Σ ~ InverseWishart(df, scale) and μ | Σ ~ Normal(mean, Σ / kappa). Under a diagonal or
    spherical covariance each variance is a one-dimensional inverse Wishart, that is
    InverseGamma(df / 2, scale / 2).

    Parameters
    ----------
    mean : float or (D,)
    kappa : float
        How many rows ``mean`` is worth.
    df : float
        Degrees of freedom. The prior is proper above D − 1 (above 0 if diagonal or spherical).
    scale : float, (D,) or (D, D)
        A float or a vector stands for a diagonal matrix. A diagonal covariance uses the diagonal
        of a matrix, and a spherical one the diagonal's mean.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> prior = bg.NIW(mean=0.0, kappa=0.01, df=5.0, scale=1.0)
    >>> model = bg.BayesianGaussianClassifier(prior=prior).fit([[0], [1], [4], [5]], [0, 0, 1, 1])
    >>> model.predict([[4.5]])
    array([1])
    """

    mean: Float[Array, "#D"] | Any  # a user may pass a float or a list, as for ``scale``
    kappa: Scalar
    df: Scalar
    scale: Float[Array, "..."] | Any


@pytree
class Posterior(Structured):
    """The Normal-Inverse-Wishart posterior of every class.

    Attributes
    ----------
    count : (K,)
    mean : (K, D)
    prior_kappa : ()
        Kept apart from the counts, because it may be far smaller.
    df : (C,)
        Refers to all D features. On the active ones alone, a dense covariance has ``df`` less the
        number of ignored features.
    scale : (C, D, D) or (C, D)
    active : (D,)
    factor : (K, R, D) or None
        In the low-rank form, class k has the scale ``scale[0] + factor[k].T @ factor[k]``.
    """

    count: Float[Array, " K"]
    mean: Float[Array, "K D"]
    prior_kappa: Float[Array, ""]
    df: Float[Array, " C"]
    scale: Matrices
    active: Bool[Array, " D"]
    covariance_type: str = static()
    factor: Float[Array, "K R D"] | None = None

    @property
    def kappa(self) -> Float[Array, " K"]:
        return self.prior_kappa + self.count

    @property
    def active_count(self) -> Float[Array, ""]:
        return self.active.sum(dtype=self.mean.dtype)


def expand_prior(prior: NIW, feature_count: int, structure: Structure) -> NIW:
    """Give a prior of arrays a (D,) mean, and a (D, D) scale if dense or else a (D,) one."""
    vector = (feature_count,)
    matrix = (feature_count, feature_count)
    allowed: dict[str, list] = {
        "mean": [(), vector],
        "kappa": [()],
        "df": [()],
        "scale": [(), vector, matrix],
    }
    for name, shapes in allowed.items():
        if (shape := getattr(prior, name).shape) not in shapes:
            raise ValueError(
                f"The prior's {name} has shape {shape}. For {feature_count} features, give it "
                f"shape {' or '.join(map(str, shapes))}."
            )
    xp = get_backend(prior.scale)
    scale = prior.scale
    variances = xp.diag(scale) if scale.ndim == 2 else xp.full(vector, scale)
    if structure.dense:
        scale = (scale + scale.T) / 2 if scale.ndim == 2 else xp.diag(variances)
    else:
        scale = xp.full(vector, variances.mean()) if structure.form == "scalar" else variances
    return NIW(xp.full(vector, prior.mean), prior.kappa, prior.df, scale)


def update_prior(prior: NIW, statistics: ClassStatistics) -> Posterior:
    """Condition a prior on statistics. Its scale is (D, D) if they are dense, else (D,)."""
    structure = statistics.structure
    count = statistics.count
    active = statistics.active
    xp = get_backend(count, prior.scale)
    shrinkage_weight = prior.kappa / replace_zeros(prior.kappa + count)
    difference = statistics.mean - prior.mean
    weight = shrinkage_weight * count
    if statistics.factor is None:
        scale = statistics.scatter
        factor = None
        if not xp.is_known_true(weight == 0):  # an empty prior needs no pass over the matrices
            scale = scale + structure.compute_outer(weight, difference)
        scale = structure.constrain_scatter(scale, active)
        if not xp.is_known_true(xp.asarray(prior.scale) == 0):
            scale = prior.scale + scale
    else:
        scale = xp.asarray(prior.scale)[None]
        factor = append_factor_row(statistics.factor, weight, difference)
    mean = statistics.mean - xp.where(active, shrinkage_weight[:, None] * difference, 0)
    df_per_row = structure.get_df_per_row(active.sum(dtype=count.dtype))
    return Posterior(
        count=count,
        mean=xp.where(count[:, None] > 0, mean, prior.mean),
        prior_kappa=xp.asarray(prior.kappa, count.dtype),
        df=prior.df + structure.pool_classes(count) * df_per_row,
        scale=scale,
        active=active,
        covariance_type=statistics.covariance_type,
        factor=factor,
    )


def diagonalize_factor(
    factor: Float[Array, "K R D"], whitener: Float[Array, "D D"]
) -> tuple[Float[Array, "K R"], Float[Array, "K R D"]]:
    """Whiten low-rank scatter; return its eigenvalues, and eigenvectors of those squared norms."""
    xp = get_backend(factor)
    whitened = multiply_stack(factor, whitener.T)
    eigenvalues, rotation = xp.eigh(xp.matmul(whitened, whitened.mT))
    return xp.maximum(eigenvalues, 0), xp.matmul(rotation.mT, whitened)


def factorize_scale(posterior: Posterior) -> tuple[Matrices, Float[Array, "K R D"] | None]:
    """Return the whitener of the posterior's scale Ψ, and its correction in the low-rank form."""
    whitener = compute_whitener(posterior.scale, posterior.active)
    if posterior.factor is None:
        return whitener, None
    eigenvalues, basis = diagonalize_factor(posterior.factor, whitener[0])  # Woodbury's identity
    return whitener, basis / get_backend(basis).sqrt(1 + eigenvalues)[:, :, None]


def compute_density_shape(
    posterior: Posterior,
    method: EstimationMethod,
    kappa: Array,
    df: Array,
    tail_df: Scalar | None = None,
) -> tuple[Array | None, Array]:
    """Return a density's Student-t degrees of freedom, and its scale matrix as a multiple of Ψ.

    ``kappa`` and ``df`` are passed apart so that leave-one-out can lower them. ``tail_df`` is that
    of a Student-t likelihood, whose tails add to those that the posterior's uncertainty gives.
    """
    structure = posterior.structure
    zeros = get_backend(kappa).zeros_like(kappa)
    class_count, feature_count = posterior.mean.shape
    block_size = structure.get_block_size(feature_count)
    if method == "predictive":
        student_df = df - block_size + 1 + zeros
        scale_factor = (kappa + 1) / (kappa * student_df)
        return student_df if tail_df is None else 1 / (1 / student_df + 1 / tail_df), scale_factor
    if method == "mode":
        active_count = posterior.active_count
        mean_count = class_count if structure.shared else structure.get_df_per_row(active_count)
        ignored_count = feature_count - active_count if structure.dense else 0
        df = df + block_size - 2 * ignored_count + 1 + mean_count
    return None, 1 / replace_zeros(df) + zeros


def compute_log_class_weight(
    count: Array, method: EstimationMethod, class_prior: Array | None
) -> Array:
    """Return log class probabilities, up to a constant, under a Dirichlet(1) or fixed prior."""
    xp = get_backend(count, class_prior)
    pseudocount = 1 if method == "predictive" else 0
    weight = count + pseudocount if class_prior is None else class_prior
    if method == "likelihood":
        weight = xp.where(count > 0, weight, 0)
    return xp.where(weight > 0, xp.log(replace_zeros(weight)), -xp.inf)


def compute_log_prior(count: Array, method: EstimationMethod, class_prior: Array | None) -> Array:
    log_weight = compute_log_class_weight(count, method, class_prior)
    xp = get_backend(log_weight)
    return log_weight - xp.log(xp.exp(log_weight).sum())


def compute_log_component_weight(
    count: Float[Array, " M"], component_class: Integer[Array, " M"]
) -> Float[Array, " M"]:
    """Return each component's log probability within its class, under a Dirichlet(1) prior."""
    xp = get_backend(count)
    total = xp.sum_by_index(component_class, count + 1, len(count))
    return xp.log((count + 1) / total[component_class])


def create_discriminant(
    posterior: Posterior,
    method: EstimationMethod,
    class_prior: Array | None = None,
    factorization: tuple[Matrices, Array | None] | None = None,
    tail_df: Scalar | None = None,
) -> Discriminant:
    """Return the classifier that ``method`` makes of a posterior, given any ``factorize_scale``."""
    xp = get_backend(posterior.mean)
    whitener, correction = factorization or factorize_scale(posterior)
    df, factor = compute_density_shape(posterior, method, posterior.kappa, posterior.df, tail_df)
    # A Gaussian's whitener is that of its covariance; a Student-t's is that of Ψ / ν.
    unit = (factor if df is None else 1 / posterior.df)[: len(whitener)]
    return Discriminant(
        log_prior=compute_log_prior(posterior.count, method, class_prior),
        mean=posterior.mean,
        whitener=scale_matrices(whitener, 1 / xp.sqrt(unit)),
        spread=factor / unit,
        df=df,
        temperature=xp.ones((), factor.dtype),
        covariance_type=posterior.covariance_type,
        correction=correction,
    )


def compute_log_dirichlet_evidence(count: Float[Array, "... L"]) -> Float[Array, ""]:
    """Return the log marginal likelihood of sequences with these counts, under Dirichlet(1)."""
    ones = get_backend(count).ones_like(count)
    total = compute_log_gamma_ratio(ones.sum(-1), count.sum(-1))
    return compute_log_gamma_ratio(ones, count).sum() - total.sum()


def compute_log_evidence(
    prior: NIW, statistics: ClassStatistics, class_prior: Array | None
) -> Float[Array, ""]:
    """Return the log marginal likelihood log p(X, y), over the active features."""
    posterior = update_prior(prior, statistics)
    structure = posterior.structure
    count = posterior.count
    active = posterior.active
    xp = get_backend(posterior.scale)
    active_count = posterior.active_count

    # One gamma ratio and one pivot per variance; a scalar covariance has one for all features.
    ignored_count = len(active) - active_count if structure.dense else 0
    earlier_count = xp.cumsum(active, dtype=count.dtype) - 1 if structure.dense else 0 * active
    fraction = 1 / replace_zeros(structure.get_df_per_row(active_count))
    half_df = xp.where(active, prior.df - ignored_count - earlier_count, 1) / 2
    gained = (structure.pool_classes(count) / fraction)[:, None] / 2
    gamma = xp.where(active, compute_log_gamma_ratio(half_df, gained), 0).sum(1)
    whitener, correction = factorize_scale(posterior)
    after = compute_log_determinant(whitener)
    if correction is not None:
        after = after + compute_correction_log_determinant(correction)
    before = compute_log_determinant(compute_whitener(prior.scale[None], active))
    determinants = (prior.df - ignored_count) * before - (posterior.df - ignored_count) * after
    covariances = fraction * (gamma + determinants / 2).sum()
    means = active_count / 2 * xp.log(prior.kappa / posterior.kappa).sum()
    if class_prior is None:
        labels = compute_log_dirichlet_evidence(count)
    else:
        labels = xp.where(count > 0, count * xp.log(class_prior), 0).sum()
    return covariances + means + labels - count.sum() * active_count / 2 * math.log(math.pi)
