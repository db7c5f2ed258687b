"""Pure functions on pytrees, to jit, vmap, differentiate, shard and export.

They compute in the caller's precision, and check shapes but not values. Labels are class indices
from 0 to K − 1.
"""

from __future__ import annotations

from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Integer

from bayesgauss.backend import register_pytrees
from bayesgauss.backend.compilation import allow_rank_promotion
from bayesgauss.core import statistics as sufficient
from bayesgauss.core.conjugate import (
    NIW,
    EstimationMethod,
    Posterior,
    compute_log_evidence,
    create_discriminant,
    expand_prior,
    update_prior,
)
from bayesgauss.core.discriminant import (
    MAX_FLOAT32_OFFSET,
    Discriminant,
    StackedDiscriminant,
    get_members,
)
from bayesgauss.core.features import find_levels
from bayesgauss.core.maximum_likelihood import estimate_maximum_likelihood
from bayesgauss.core.sampling import NoiseSource, sample_rows
from bayesgauss.core.scoring import OUTPUTS, ScoringOptions, prepare_any_scorer
from bayesgauss.core.statistics import ClassStatistics
from bayesgauss.core.structure import get_structure

register_pytrees()

type AnyDiscriminant = Discriminant | StackedDiscriminant
type Rows = Float[ArrayLike, "*batch D"]

_X64_MESSAGE = (
    "{} too far from zero, for their variance, to be held in float32. Call this with float64 rows "
    "inside `with jax.enable_x64(True):`, or subtract an offset from the data before fitting."
)


def _convert_to_float(X: ArrayLike) -> Array:
    X = jnp.asarray(X)
    if not jnp.issubdtype(X.dtype, jnp.floating):
        return X.astype(float)
    return X.astype(jnp.float32) if X.dtype.itemsize < 4 else X


def _cast_tree(tree: Any, dtype: Any = None) -> Any:
    def cast_leaf(leaf: Any) -> Array:
        # JAX remembers the precision in which it first saw a NumPy array, so it gets a new view.
        leaf = jnp.asarray(leaf.view() if isinstance(leaf, np.ndarray) else leaf)
        return leaf.astype(dtype) if dtype and jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(cast_leaf, tree)


@allow_rank_promotion()
def class_statistics(
    X: Float[ArrayLike, "N D"],
    y: Integer[ArrayLike, " N"],
    n_classes: int,
    covariance_type: str = "full",
    sample_weight: Float[ArrayLike, " N"] | None = None,
) -> ClassStatistics:
    """Compute the sufficient statistics of labelled rows.

    Parameters
    ----------
    X : (N, D)
    y : (N,)
        Class indices.
    n_classes : int
        Static under ``jit``, as is ``covariance_type``.
    covariance_type : {"full", "tied", "diag", "spherical"}
    sample_weight : (N,), optional
        A weight of 2 is the same as repeating the row, and 0 as leaving it out.

    Returns
    -------
    ClassStatistics

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> print(statistics.mean[:, 0])
    [1. 5.]
    """
    get_structure(covariance_type)
    rows = _convert_to_float(X)
    y = jnp.asarray(y)
    weight = (
        jnp.ones_like(y, rows.dtype)
        if sample_weight is None
        else jnp.asarray(sample_weight, rows.dtype)
    )
    if rows.ndim != 2 or not y.shape == weight.shape == rows.shape[:1]:
        raise ValueError(
            f"X, y and the weights have shapes {rows.shape}, {y.shape} and {weight.shape}. "
            "Pass (N, D) rows with one label and weight each."
        )
    if isinstance(X, np.ndarray) and X.dtype.itemsize > rows.dtype.itemsize and X.size:
        is_varying = sufficient.find_varying_features(1.0 * X.min(0), 1.0 * X.max(0))
        if (is_varying & (np.abs(X.mean(0)) > MAX_FLOAT32_OFFSET * X.std(0))).any():
            raise ValueError(_X64_MESSAGE.format("The rows are"))
    labels = y.astype(jnp.int32)
    is_valid = (labels >= 0) & (labels < n_classes) & (labels.astype(y.dtype) == y) & (weight >= 0)
    rows = jnp.where(is_valid[:, None], rows, jnp.nan)
    rows = jnp.where((weight == 0)[:, None] & ~jnp.isfinite(rows), 0, rows)
    return sufficient.summarize_classes(rows, labels, weight, n_classes, covariance_type)


@allow_rank_promotion()
def merge_statistics(a: ClassStatistics, b: ClassStatistics) -> ClassStatistics:
    """Return the statistics of the rows behind ``a`` and ``b`` together.

    Parameters
    ----------
    a, b : ClassStatistics
        Of the same classes, columns and covariance type.

    Returns
    -------
    ClassStatistics

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> print(bg.merge_statistics(statistics, statistics).count)
    [4. 4.]
    """
    if a.covariance_type != b.covariance_type or a.mean.shape != b.mean.shape:
        raise ValueError(
            f"Cannot merge {a.covariance_type} statistics of shape {a.mean.shape} with "
            f"{b.covariance_type} ones of shape {b.mean.shape}. Use the same classes, columns "
            "and covariance_type for both."
        )
    return sufficient.merge_statistics(*_cast_tree((a, b)))


def _convert_class_prior(class_prior: ArrayLike | None, count: Array) -> Array | None:
    if class_prior is None:
        return None
    class_prior = jnp.asarray(class_prior, count.dtype)
    if class_prior.shape != count.shape:
        raise ValueError(
            f"class_prior has shape {class_prior.shape}. Give {len(count)} probabilities."
        )
    return class_prior


@allow_rank_promotion()
def _create_discriminant(
    posterior: Posterior, method: EstimationMethod, class_prior: ArrayLike | None
) -> Discriminant:
    posterior = _cast_tree(posterior)
    return create_discriminant(
        posterior, method, _convert_class_prior(class_prior, posterior.count)
    )


@allow_rank_promotion()
def ml_discriminant(
    statistics: ClassStatistics, class_prior: Float[ArrayLike, " K"] | None = None
) -> Discriminant:
    """Return the maximum-likelihood classifier, with a floor under singular covariances.

    Parameters
    ----------
    statistics : ClassStatistics
    class_prior : (K,), optional
        Fixed class probabilities. By default, the training proportions.

    Returns
    -------
    Discriminant

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> print(bg.ml_discriminant(statistics).mean[:, 0])
    [1. 5.]
    """
    estimate = estimate_maximum_likelihood(_cast_tree(statistics))
    return _create_discriminant(estimate.posterior, "likelihood", class_prior)


def _expand_prior(prior: NIW, statistics: ClassStatistics) -> NIW:
    arrays = NIW(*(jnp.asarray(value, statistics.mean.dtype) for value in vars(prior).values()))
    return expand_prior(arrays, statistics.mean.shape[1], statistics.structure)


@allow_rank_promotion()
def conjugate_posterior(statistics: ClassStatistics, prior: NIW) -> Posterior:
    """Return the Normal-Inverse-Wishart posterior of every class.

    Parameters
    ----------
    statistics : ClassStatistics
    prior : NIW

    Returns
    -------
    Posterior

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> prior = bg.NIW(mean=3.0, kappa=1.0, df=3.0, scale=1.0)
    >>> posterior = bg.conjugate_posterior(statistics, prior)
    >>> print(posterior.df)
    [5. 5.]
    """
    statistics = _cast_tree(statistics)
    return update_prior(_expand_prior(prior, statistics), statistics)


def predictive_discriminant(
    posterior: Posterior, class_prior: Float[ArrayLike, " K"] | None = None
) -> Discriminant:
    """Return the Student-t posterior predictive classifier.

    Parameters
    ----------
    posterior : Posterior
    class_prior : (K,), optional
        Fixed class probabilities. By default they have a Dirichlet(1) prior.

    Returns
    -------
    Discriminant

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> prior = bg.NIW(mean=3.0, kappa=1.0, df=3.0, scale=1.0)
    >>> posterior = bg.conjugate_posterior(statistics, prior)
    >>> print(bg.predictive_discriminant(posterior).df)
    [5. 5.]
    """
    return _create_discriminant(posterior, "predictive", class_prior)


def mode_discriminant(
    posterior: Posterior, class_prior: Float[ArrayLike, " K"] | None = None
) -> Discriminant:
    """Return the Gaussian classifier at the joint posterior mode (MAP).

    Parameters
    ----------
    posterior : Posterior
    class_prior : (K,), optional
        Fixed class probabilities. By default, the training proportions.

    Returns
    -------
    Discriminant

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> prior = bg.NIW(mean=3.0, kappa=1.0, df=3.0, scale=1.0)
    >>> posterior = bg.conjugate_posterior(statistics, prior)
    >>> print(bg.predict(bg.mode_discriminant(posterior), [[1.0], [5.0]]))
    [0 1]
    """
    return _create_discriminant(posterior, "mode", class_prior)


@allow_rank_promotion()
def log_evidence(
    statistics: ClassStatistics, prior: NIW, class_prior: Float[ArrayLike, " K"] | None = None
) -> Float[Array, ""]:
    """Return the log marginal likelihood log p(X, y) under a proper prior.

    Parameters
    ----------
    statistics : ClassStatistics
    prior : NIW
    class_prior : (K,), optional
        Fixed class probabilities. By default they have a Dirichlet(1) prior.

    Returns
    -------
    Array, ()

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> prior = bg.NIW(mean=3.0, kappa=1.0, df=3.0, scale=1.0)
    >>> round(float(bg.log_evidence(statistics, prior)), 2)
    -14.65
    """
    statistics = _cast_tree(statistics)
    fixed = _convert_class_prior(class_prior, statistics.count)
    return cast(Array, compute_log_evidence(_expand_prior(prior, statistics), statistics, fixed))


def untrained_discriminant(
    n_classes: int, n_features: int, covariance_type: str = "full"
) -> Discriminant:
    """Return a discriminant with a uniform prior, zero means and identity covariances.

    Parameters
    ----------
    n_classes, n_features : int
    covariance_type : {"full", "tied", "diag", "spherical"}

    Returns
    -------
    Discriminant
        A starting point for gradient descent.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> bg.untrained_discriminant(3, 4).whitener.shape
    (3, 4, 4)
    """
    structure = get_structure(covariance_type)
    if min(n_classes, n_features) < 1:
        raise ValueError(
            f"Got {n_classes} classes and {n_features} features. Ask for 1 or more of each."
        )
    identity = jnp.eye(n_features) if structure.dense else jnp.ones(n_features)
    return Discriminant(
        log_prior=jnp.log(jnp.ones(n_classes) / n_classes),
        mean=jnp.zeros((n_classes, n_features)),
        whitener=jnp.repeat(identity[None], 1 if structure.shared else n_classes, axis=0),
        spread=jnp.ones(n_classes),
        df=None,
        temperature=jnp.ones(()),
        covariance_type=covariance_type,
    )


@allow_rank_promotion()
def _compute_output(
    output: str, discriminant: AnyDiscriminant, X: ArrayLike, max_missing: int
) -> Array:
    X = _convert_to_float(X)
    members = get_members(discriminant)
    shape = members[0].mean.shape
    column_count = members[0].column_count
    if X.ndim == 0 or X.shape[-1] != column_count or len(shape) != 2:
        raise ValueError(
            f"X has shape {X.shape} and the class means {shape}. Pass rows of {column_count} "
            "features to one model; use jax.vmap for a stack of models."
        )
    if X.dtype == jnp.float32 and any(member.requires_x64 for member in members):
        if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            raise ValueError(_X64_MESSAGE.format("The class means are"))
        X = X.astype(jnp.float64)
    scorer = prepare_any_scorer(_cast_tree(discriminant, X.dtype))
    rows = X.reshape(-1, column_count)

    def score_rows(max_missing: int) -> Array:
        return cast(Array, OUTPUTS[output](scorer, rows, ScoringOptions(True, max_missing)))

    member = max(members, key=lambda each: each.indicator_count)
    if (features := member.features) is None or not (indicator_count := member.indicator_count):
        result = score_rows(max_missing)
    else:  # a missing level is a missing value in each of its column's indicators
        has_missing_level = (find_levels(features, rows) == indicator_count).any()
        branches = (partial(score_rows, max_missing + count) for count in (indicator_count, 0))
        result = jax.lax.cond(has_missing_level, *branches)
    return result.reshape(X.shape[:-1] + result.shape[1:])


def predict(
    discriminant: AnyDiscriminant, X: Rows, max_missing: int = 0
) -> Integer[Array, "*batch"]:
    """Return the most probable class index of each row; −1 where the scores are NaN.

    Parameters
    ----------
    discriminant : Discriminant or StackedDiscriminant
    X : (..., D)
    max_missing : int
        The most NaN values in a row to marginalise; static under ``jit``.

    Returns
    -------
    Array, (...)

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> discriminant = bg.ml_discriminant(statistics)
    >>> print(bg.predict(discriminant, [[1.0], [5.0]]))
    [0 1]
    """
    return _compute_output("label", discriminant, X, max_missing)


def predict_proba(
    discriminant: AnyDiscriminant, X: Rows, max_missing: int = 0
) -> Float[Array, "*batch K"]:
    """Return class probabilities.

    Up to ``max_missing`` NaN values a row (static under ``jit``) are marginalised exactly; a row
    with more may come out as NaN. The other scoring functions take the same argument.

    Parameters
    ----------
    discriminant : Discriminant or StackedDiscriminant
    X : (..., D)
    max_missing : int
        The most NaN values in a row to marginalise; static under ``jit``.

    Returns
    -------
    Array, (..., K)

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> discriminant = bg.ml_discriminant(statistics)
    >>> print(bg.predict_proba(discriminant, [3.0]))
    [0.5 0.5]
    """
    return _compute_output("proba", discriminant, X, max_missing)


def predict_log_proba(
    discriminant: AnyDiscriminant, X: Rows, max_missing: int = 0
) -> Float[Array, "*batch K"]:
    """Return log class probabilities.

    Parameters
    ----------
    discriminant : Discriminant or StackedDiscriminant
    X : (..., D)
    max_missing : int
        The most NaN values in a row to marginalise; static under ``jit``.

    Returns
    -------
    Array, (..., K)

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> discriminant = bg.ml_discriminant(statistics)
    >>> round(float(bg.predict_log_proba(discriminant, [3.0])[0]), 2)
    -0.69
    """
    return _compute_output("log_proba", discriminant, X, max_missing)


def predict_joint_log_proba(
    discriminant: AnyDiscriminant, X: Rows, max_missing: int = 0
) -> Float[Array, "*batch K"]:
    """Return the discriminants log P(k) + log p(x | k) / temperature.

    Parameters
    ----------
    discriminant : Discriminant or StackedDiscriminant
    X : (..., D)
    max_missing : int
        The most NaN values in a row to marginalise; static under ``jit``.

    Returns
    -------
    Array, (..., K)

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> discriminant = bg.ml_discriminant(statistics)
    >>> round(float(bg.predict_joint_log_proba(discriminant, [1.0])[0]), 2)
    -1.61
    """
    return _compute_output("joint_log_proba", discriminant, X, max_missing)


def log_density(
    discriminant: AnyDiscriminant, X: Rows, max_missing: int = 0
) -> Float[Array, "*batch K"]:
    """Return class log-densities log p(x | k).

    Parameters
    ----------
    discriminant : Discriminant or StackedDiscriminant
    X : (..., D)
    max_missing : int
        The most NaN values in a row to marginalise; static under ``jit``.

    Returns
    -------
    Array, (..., K)

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> discriminant = bg.ml_discriminant(statistics)
    >>> round(float(bg.log_density(discriminant, [1.0])[0]), 2)
    -0.92
    """
    return _compute_output("log_density", discriminant, X, max_missing)


def score_samples(
    discriminant: AnyDiscriminant, X: Rows, max_missing: int = 0
) -> Float[Array, "*batch"]:
    """Return log p(x).

    Parameters
    ----------
    discriminant : Discriminant or StackedDiscriminant
    X : (..., D)
    max_missing : int
        The most NaN values in a row to marginalise; static under ``jit``.

    Returns
    -------
    Array, (...)

    Examples
    --------
    >>> import bayesgauss as bg
    >>> statistics = bg.class_statistics([[0.0], [2.0], [4.0], [6.0]], [0, 0, 1, 1], 2)
    >>> discriminant = bg.ml_discriminant(statistics)
    >>> round(float(bg.score_samples(discriminant, [3.0])), 2)
    -2.92
    """
    return _compute_output("log_marginal", discriminant, X, max_missing)


@allow_rank_promotion()
def sample(
    discriminant: AnyDiscriminant, key: Array, n_samples: int
) -> tuple[Float[Array, "N D"], Integer[Array, " N"]]:
    """Draw rows and their class indices. ``n_samples`` is static under ``jit``.

    Parameters
    ----------
    discriminant : Discriminant or StackedDiscriminant
    key : JAX random key
    n_samples : int

    Returns
    -------
    X : Array, (N, D)
    y : Array, (N,)

    Examples
    --------
    >>> import jax
    >>> import bayesgauss as bg
    >>> X, y = bg.sample(bg.untrained_discriminant(3, 4), jax.random.key(0), 5)
    >>> X.shape, y.shape
    ((5, 4), (5,))
    """
    member = _cast_tree(get_members(discriminant)[0])
    keys = iter(jax.random.split(key, 5))

    def draw_noise(generator: Any, *arguments: Any) -> Array:
        return generator(next(keys), *arguments, member.mean.dtype)

    generators = jax.random.uniform, jax.random.normal, jax.random.gamma
    return sample_rows(  # type: ignore[return-value]  # JAX's noise gives JAX arrays
        member, NoiseSource(*(partial(draw_noise, each) for each in generators)), n_samples
    )
