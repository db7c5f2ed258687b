"""The classifiers as a textbook writes them: to read, to extend, and to test the rest against.

Class k has the probability πₖ, and its rows are Normal(μₖ, Σₖ). Bayes' rule then gives
P(k | x) ∝ πₖ p(x | k). There are N complete rows, D features and K classes, labelled 0 to K − 1.
Nothing here is validated or regularised. For float64, call it inside ``jax.enable_x64(True)``.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from jaxtyping import Float, Integer

from bayesgauss.backend import Array
from bayesgauss.core.conjugate import NIW

__all__ = ["fit_maximum_likelihood", "fit_posterior_predictive", "niw_model", "predict_proba"]

type Vector = Float[ArrayLike, " D"]
type Matrix = Float[ArrayLike, "D D"]
type Rows = Float[ArrayLike, "N D"]
type Labels = Integer[ArrayLike, " N"]


def _measure_row(x: Vector, mean: Vector, matrix: Matrix) -> tuple[Array, Array]:
    """Return the squared Mahalanobis distance of one row, and log det ``matrix``."""
    cholesky = jnp.linalg.cholesky(matrix)
    z = solve_triangular(cholesky, jnp.subtract(x, mean), lower=True)
    return z @ z, 2 * jnp.log(jnp.diag(cholesky)).sum()


class Gaussian(NamedTuple):
    mean: Array
    covariance: Array

    def compute_log_density(self, x: Vector) -> Float[Array, ""]:
        distance, log_det = _measure_row(x, self.mean, self.covariance)
        return -(distance + log_det + jnp.size(x) * jnp.log(2 * jnp.pi)) / 2


class StudentT(NamedTuple):
    mean: Array
    scale: Array
    df: Array

    def compute_log_density(self, x: Vector) -> Float[Array, ""]:
        distance, log_det = _measure_row(x, self.mean, self.scale)
        power = (self.df + jnp.size(x)) / 2
        log_volume = log_det + jnp.size(x) * jnp.log(self.df * jnp.pi)
        log_normalizer = gammaln(power) - gammaln(self.df / 2) - log_volume / 2
        return log_normalizer - power * jnp.log1p(distance / self.df)


class Classifier(NamedTuple):
    class_probability: Float[Array, " K"]
    densities: Gaussian | StudentT  # each field has a leading class axis


@jax.jit
def predict_proba(classifier: Classifier, X: Rows) -> Float[Array, "N K"]:
    """Return P(k | x) for the rows of ``X``, by Bayes' rule."""

    def predict_row(x: Vector) -> Float[Array, " K"]:
        log_density = jax.vmap(lambda density: density.compute_log_density(x))(classifier.densities)
        return jax.nn.softmax(jnp.log(classifier.class_probability) + log_density)

    return jax.vmap(predict_row)(X)


def summarize_classes(X: Rows, y: Labels, class_count: int) -> tuple[Array, Array, Array]:
    """Return each class's count n, mean x̄ and scatter S = Σ (x − x̄)(x − x̄)ᵀ."""

    def summarize_class(k: Array) -> tuple[Array, Array, Array]:
        is_member = jnp.equal(k, y)[:, None]
        mean = jnp.mean(X, axis=0, where=is_member)
        residual = jnp.where(is_member, X - mean, 0)
        return is_member.sum(), mean, residual.T @ residual

    return jax.vmap(summarize_class)(jnp.arange(class_count))


def fit_maximum_likelihood(X: Rows, y: Labels, class_count: int) -> Classifier:
    """Return the Gaussian classes of the highest likelihood: π = n / N, μ = x̄ and Σ = S / n."""
    count, mean, scatter = summarize_classes(X, y, class_count)
    return Classifier(count / count.sum(), Gaussian(mean, scatter / count[:, None, None]))


def update_prior(prior: NIW, count: Array, mean: Vector, scatter: Matrix) -> NIW:
    """Return one class's Normal-Inverse-Wishart posterior, given its n, x̄ and S."""
    kappa = prior.kappa + count
    shift = jnp.subtract(mean, prior.mean)
    return NIW(
        mean=prior.mean + count / kappa * shift,
        kappa=kappa,
        df=prior.df + count,
        scale=prior.scale + scatter + prior.kappa * count / kappa * jnp.outer(shift, shift),
    )


def fit_posterior_predictive(X: Rows, y: Labels, class_count: int, prior: NIW) -> Classifier:
    """Return the classes of ``niw_model`` with π, μ and Σ integrated out: each is a Student-t."""

    def fit_class(count: Array, mean: Vector, scatter: Matrix) -> StudentT:
        posterior = update_prior(prior, count, mean, scatter)
        df = jnp.asarray(posterior.df) - jnp.size(mean) + 1
        return StudentT(posterior.mean, posterior.scale * (1 + 1 / posterior.kappa) / df, df)

    count, mean, scatter = summarize_classes(X, y, class_count)
    return Classifier((count + 1) / (count + 1).sum(), jax.vmap(fit_class)(count, mean, scatter))


def niw_model(X: Rows, y: Labels, class_count: int, prior: NIW) -> None:
    """Sample the Bayesian classifier in NumPyro. ``prior`` has a (D,) mean and a (D, D) scale."""
    probability = numpyro.sample("class_probability", dist.Dirichlet(jnp.ones(class_count)))
    with numpyro.plate("class", class_count):
        covariance = numpyro.sample("covariance", dist.InverseWishart(prior.df, prior.scale))
        mean = numpyro.sample("mean", dist.MultivariateNormal(prior.mean, covariance / prior.kappa))
    cholesky = jnp.linalg.cholesky(covariance)
    with numpyro.plate("row", jnp.size(y)):
        numpyro.sample("y", dist.Categorical(probability), obs=y)
        numpyro.sample("x", dist.MultivariateNormal(mean[y], scale_tril=cholesky[y]), obs=X)
