"""The NumPyro models.

Each takes the result of ``model_data`` and returns its draw as a ``Discriminant`` in standardised
units, so a larger model can call it and add to it.

Sample sites, in standardised units: ``class_probability`` (unless fixed), ``whitener`` and
``location``; ``strength`` and ``shared_whitener`` if hierarchical; ``tail_df`` if Student-t;
``component_weight`` for a mixture; ``level_probability`` with categorical features.
Deterministic sites, in the data's units: ``mean`` and ``covariance`` (``scale`` if Student-t), and
``shared_scale`` if hierarchical.

Missing values, component assignments and unknown labels are marginalised, so they have no sites.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Float

from bayesgauss.backend import Array, Scalar, register_pytrees
from bayesgauss.core.discriminant import Discriminant
from bayesgauss.core.features import sum_level_terms
from bayesgauss.core.scoring import ScoringOptions, compute_log_densities, prepare_scorer
from bayesgauss.core.statistics import ClassStatistics
from bayesgauss.core.structure import (
    Matrices,
    compute_log_determinant,
    scale_matrices,
    whiten_vectors,
)
from bayesgauss.inference.coordinates import (
    LocationTransform,
    Preconditioned,
    SimplexTransform,
    WhitenerTransform,
)
from bayesgauss.inference.data import ModelData, RowBlocks
from bayesgauss.inference.niw import InverseWishart, compute_whitened_trace, create_inverse_wishart
from bayesgauss.inference.priors import (
    LOG_STRENGTH_MEAN,
    LOG_STRENGTH_STD,
    TAIL_DF_RATE,
    TAIL_DF_SHAPE,
    compute_hierarchical_df,
    convert_to_data_units,
    create_conditional_normal,
    create_hierarchical_prior,
    create_top_level_prior,
)

register_pytrees()


def conjugate_model(data: ModelData) -> Discriminant:
    """Sample the estimator's own model, under its Normal-Inverse-Wishart prior.

    For a ``BayesianMixtureClassifier`` that includes its components and its fixed ``tail_df``.

    Parameters
    ----------
    data : ModelData
        The result of ``model_data(..., model="conjugate")``.

    Returns
    -------
    Discriminant
        The classifier of this draw, in standardised units.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from numpyro import handlers
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> classifier = bg.BayesianGaussianClassifier().fit(X, y)
    >>> data = bg.inference.model_data(classifier, model="conjugate")
    >>> handlers.seed(bg.inference.conjugate_model, 0)(data).mean.shape
    (3, 4)
    """
    data = _prepare_data(data, "conjugate")
    return _sample_classes(data, _sample_conjugate_whitener(data))


def hierarchical_model(data: ModelData) -> Discriminant:
    """Sample Gaussian classes whose covariances shrink to an inferred shared scale T.

    Σₖ ~ InverseWishart(ν, νT) with ν = D + 1 + strength, and strength ~ LogNormal(3, 2). T has
    the estimator's explicit prior, or else a weak prior around a diagonal matrix.

    Parameters
    ----------
    data : ModelData
        The result of ``model_data(..., model="hierarchical")``.

    Returns
    -------
    Discriminant
        The classifier of this draw, in standardised units.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from numpyro import handlers
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> classifier = bg.BayesianGaussianClassifier().fit(X, y)
    >>> data = bg.inference.model_data(classifier, model="hierarchical")
    >>> handlers.seed(bg.inference.hierarchical_model, 0)(data).mean.shape
    (3, 4)
    """
    data = _prepare_data(data, "hierarchical")
    row_df = data.approximation.df
    scatter = data.approximation.scale
    strength = _sample_site("strength", dist.LogNormal(LOG_STRENGTH_MEAN, LOG_STRENGTH_STD))

    # The degrees of freedom that a class contributes to T are at most row_df, and at most ν.
    df = compute_hierarchical_df(data, strength)
    fraction = df / (df + row_df)
    hyperprior = create_top_level_prior(data)
    shared_whitener = _sample_whitener(
        "shared_whitener",
        data,
        hyperprior,
        hyperprior.df + (fraction * row_df).sum(),
        hyperprior.scale + scale_matrices(scatter, fraction).sum(0),
    )
    _record_in_data_units(data, shared_whitener=shared_whitener)
    prior = create_hierarchical_prior(data, strength, shared_whitener)
    whitener = _sample_whitener("whitener", data, prior, prior.df + row_df, prior.scale + scatter)
    return _sample_classes(data, whitener)


def student_t_model(data: ModelData) -> Discriminant:
    """Sample Student-t classes, for data with outliers.

    The classes share ``tail_df``, which is Gamma(2, rate 0.1).

    Parameters
    ----------
    data : ModelData
        The result of ``model_data(..., model="student_t")``.

    Returns
    -------
    Discriminant
        The classifier of this draw, in standardised units.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from numpyro import handlers
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> classifier = bg.BayesianGaussianClassifier().fit(X, y)
    >>> data = bg.inference.model_data(classifier, X, y, model="student_t")
    >>> handlers.seed(bg.inference.student_t_model, 0)(data).mean.shape
    (3, 4)
    """
    data = _prepare_data(data, "student_t")
    tail_df = _sample_site("tail_df", dist.Gamma(TAIL_DF_SHAPE, TAIL_DF_RATE))
    return _sample_classes(data, _sample_conjugate_whitener(data), tail_df)


MODELS: dict[str, Callable[[ModelData], Discriminant]] = {
    "conjugate": conjugate_model,
    "hierarchical": hierarchical_model,
    "student_t": student_t_model,
}


def _prepare_data(data: ModelData, model: str) -> ModelData:
    """Validate ``data`` for ``model``, and convert it to JAX arrays."""
    if not isinstance(data, ModelData) or data.model != model:
        raise ValueError(f"Pass this model the result of model_data(..., model={model!r}).")
    return jax.tree.map(lambda leaf: jnp.asarray(leaf.copy()), data)  # see model_data on copies


def _sample_site(name: str, distribution: dist.Distribution) -> Array:
    return jnp.asarray(numpyro.sample(name, distribution))


def _record_in_data_units(data: ModelData, **sites: Array) -> None:
    # NumPyro replays a model that has deterministic sites. Transforms that depend on other sites
    # require that replay.
    for name, value in convert_to_data_units(sites, data).items():
        numpyro.deterministic(name, value)


def _sample_whitener(
    name: str,
    data: ModelData,
    prior: InverseWishart,
    approximate_df: Float[Array, " C"],
    approximate_scale: Matrices,
) -> Array:
    """Sample from ``prior``, in the coordinates of an approximate inverse-Wishart posterior."""
    approximation = create_inverse_wishart(approximate_df, approximate_scale, data.structure)
    transform = WhitenerTransform(approximation)
    return _sample_site(name, Preconditioned(prior, transform, data.proper))


def _sample_conjugate_whitener(data: ModelData) -> Array:
    prior = create_top_level_prior(data)
    posterior = data.approximation
    return _sample_whitener("whitener", data, prior, posterior.df, posterior.scale)


def _sample_classes(
    data: ModelData, whitener: Array, tail_df: Scalar | None = None
) -> Discriminant:
    """Sample the probabilities and the means, and add the log-likelihood of the rows."""
    probabilities: dict[str, Any] = {"class_probability": data.class_prior}
    for name, simplex in data.simplexes.items():
        transform = SimplexTransform(1 + simplex.count, simplex.sizes)
        probabilities[name] = _sample_site(name, Preconditioned(simplex, transform))
    logs = {name: jnp.log(value) for name, value in probabilities.items()}
    if data.class_prior is None:
        numpyro.factor("labels", (data.count * logs["class_probability"]).sum())
    if data.level_count is not None:
        numpyro.factor("levels", (data.level_count * logs["level_probability"]).sum())

    site = Preconditioned(
        create_conditional_normal(data.prior, whitener),
        LocationTransform(create_conditional_normal(data.approximation, whitener)),
        data.proper,
    )
    location = _sample_site("location", site)
    _record_in_data_units(data, location=location, whitener=whitener)

    ones = jnp.ones_like(data.prior.count)
    tail_df = data.tail_df if tail_df is None else tail_df
    draw = Discriminant(
        log_prior=logs["class_probability"],
        mean=location,
        whitener=jnp.broadcast_to(whitener, data.prior.scale.shape),
        spread=ones,
        df=None if tail_df is None else tail_df * ones,
        temperature=ones[0],
        covariance_type=data.covariance_type,
        component_class=None if data.component_sizes is None else jnp.asarray(data.component_class),
        log_weight=logs.get("component_weight"),
    )
    total = sum(
        _compute_blocks_log_likelihood(draw, logs.get("level_probability"), blocks)
        for blocks in data.blocks
    )
    if data.statistics is not None:
        total += _compute_statistics_log_likelihood(draw, data.statistics)
    numpyro.factor("rows", total)
    return draw


def _compute_statistics_log_likelihood(
    draw: Discriminant, statistics: ClassStatistics
) -> Float[Array, ""]:
    """Return the Gaussian log-likelihood of complete rows, from their sufficient statistics."""
    residual = whiten_vectors(draw.whitener, statistics.mean - draw.mean)
    squares = (jnp.square(residual) + math.log(2 * math.pi)).sum(1)
    log_density = -(compute_log_determinant(draw.whitener) + squares) / 2
    trace = compute_whitened_trace(draw.whitener, statistics.scatter, draw.structure.dense)
    return (statistics.count * log_density).sum() - trace / 2


def _compute_blocks_log_likelihood(
    draw: Discriminant, level_log_probability: Float[Array, "K L"] | None, blocks: RowBlocks
) -> Float[Array, ""]:
    """Return the weighted log-likelihood of the observed values, summed over allowed components."""
    plain = dataclasses.replace(draw, component_class=None, log_weight=None)  # type: ignore[call-arg]

    def score_block(block: RowBlocks) -> Float[Array, " N"]:
        index = block.components
        scores: Array = jnp.zeros((len(index), 1))
        if draw.mean.size:
            allowed = jax.tree.map(lambda x: x[index % len(x)] if x.ndim else x, plain)
            options = ScoringOptions(max_missing=block.max_missing)
            scores = compute_log_densities(prepare_scorer(allowed), block.values, options)
        if draw.log_weight is not None:
            scores += draw.log_weight[index, None]
        if not block.is_labeled:
            classes = index if draw.component_class is None else draw.component_class[index]
            scores += draw.log_prior[classes, None]
            if level_log_probability is not None and block.levels is not None:
                scores += sum_level_terms(level_log_probability[classes], block.levels)
        return (
            scores[0] if len(index) == 1 else jax.nn.logsumexp(scores, 0, where=index[:, None] >= 0)
        )

    return (jax.vmap(score_block)(blocks) * blocks.weight).sum()
