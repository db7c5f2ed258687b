"""Coordinates in which a posterior is close to a standard normal.

NumPyro's samplers move in the domain of the transform that is registered for a site's support.
Deriving that transform from an approximate posterior changes no density, so a poor approximation
only costs time. Every transform accepts leading batch axes.
"""

from __future__ import annotations

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Integer

# Before `from numpyro.distributions`: ArviZ loads NumPyro lazily, and that would load it twice.
from numpyro import distributions as dist
from numpyro.distributions import biject_to, constraints, transforms

from bayesgauss.backend import Array, get_backend
from bayesgauss.core.structure import ClassVectors, Matrices, get_diagonal, invert_factors
from bayesgauss.inference.niw import ConditionalNormal, InverseWishart
from bayesgauss.inference.simplex import Simplex, Sizes, get_segment_indices, normalize_segments

type PriorFactor = InverseWishart | ConditionalNormal | Simplex
type Unconstrained = Float[Array, "*batch size"]


class WhitenerTransform(transforms.Transform):
    """From a standard normal vector to whiteners that approximately follow ``wishart``."""

    domain = constraints.real_vector

    def __init__(self, wishart: InverseWishart) -> None:
        self.wishart = wishart

    @property
    def codomain(self) -> constraints.Constraint:
        if self.wishart.dense:
            return constraints.independent(constraints.lower_cholesky, 1)
        return constraints.independent(constraints.positive, 2)

    def __call__(self, x: Unconstrained) -> Matrices:
        df = self.wishart.bartlett_df
        batch_shape = x.shape[:-1]
        diagonal = x[..., : df.size].reshape(*batch_shape, *df.shape)
        lower = x[..., df.size :].reshape(*batch_shape, len(df), self.wishart.lower_counts.sum())
        diagonal = jnp.sqrt(df) * jnp.exp(diagonal / jnp.sqrt(2 * df))
        return self.wishart.compose_whitener(diagonal, lower)

    def _inverse(self, y: Matrices) -> Unconstrained:
        df = self.wishart.bartlett_df
        dense = self.wishart.dense
        factor = invert_factors(self.wishart.scale_whitener, dense)
        bartlett = get_backend(y, factor).matmul(y, factor) if dense else y * factor
        parts = [jnp.log(get_diagonal(bartlett, dense) / jnp.sqrt(df)) * jnp.sqrt(2 * df)]
        if dense:
            parts.append(jnp.asarray(bartlett)[..., *np.tril_indices(y.shape[-1], -1)])
        flat = [part.reshape(*part.shape[:-2], math.prod(part.shape[-2:])) for part in parts]
        return jnp.concatenate(flat, axis=-1)

    def log_abs_det_jacobian(
        self, x: Unconstrained, y: Matrices, intermediates: object = None
    ) -> Float[Array, "*batch"]:
        wishart = self.wishart
        # Diagonal element j of scale_whitener multiplies column j of the Bartlett factor.
        log_scale = jnp.log(get_diagonal(wishart.scale_whitener, wishart.dense))
        terms = jnp.log(get_diagonal(y, wishart.dense)) + log_scale * wishart.lower_counts
        return (terms - jnp.log(2 * wishart.bartlett_df) / 2).sum((-2, -1))

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:-1] + self.wishart.shape

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        event_shape = self.wishart.shape
        size = event_shape[0] * (event_shape[-1] + int(self.wishart.lower_counts.sum()))
        return (*shape[: -len(event_shape)], size)

    def tree_flatten(self) -> tuple:
        return (self.wishart,), (("wishart",), {})


class LocationTransform(transforms.Transform):
    """From standard normal noise to class means that follow ``normal``."""

    domain = codomain = constraints.real_matrix

    def __init__(self, normal: ConditionalNormal) -> None:
        self.normal = normal

    def __call__(self, x: ClassVectors) -> ClassVectors:
        return self.normal.transform_noise(x)

    def _inverse(self, y: ClassVectors) -> ClassVectors:
        return self.normal.compute_noise(y)

    def log_abs_det_jacobian(
        self, x: ClassVectors, y: ClassVectors, intermediates: object = None
    ) -> Float[Array, "*batch"]:
        return jnp.broadcast_to(-self.normal.compute_log_jacobian(), x.shape[:-2])

    def tree_flatten(self) -> tuple:
        return (self.normal,), (("normal",), {})


class SimplexTransform(transforms.Transform):
    """From standard normal noise to segments that are approximately Dirichlet(``concentration``).

    It is stick-breaking: each element but a segment's last takes a logistic fraction of the rest.
    """

    def __init__(self, concentration: Float[Array, "... L"], sizes: Sizes) -> None:
        self.concentration = concentration
        self.sizes = sizes

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.concentration.ndim)

    @property
    def codomain(self) -> constraints.Constraint:
        return constraints.independent(constraints.unit_interval, self.concentration.ndim)

    @property
    def _free_indices(self) -> Integer[np.ndarray, " free"]:
        return np.delete(np.arange(sum(self.sizes)), np.cumsum(self.sizes) - 1)

    def _compute_log_odds(self, weight: Float[Array, "... L"]) -> tuple[Array, Array]:
        """Return the log odds of each free element against the later ones, and their variance."""
        free = self._free_indices
        total = jnp.cumsum(weight, -1)
        last = (np.cumsum(self.sizes) - 1)[get_segment_indices(self.sizes)]
        head = weight[..., free]
        tail = total[..., last[free]] - total[..., free]
        return jnp.log(head / tail), 1 / head + 1 / tail

    def _compute_logits(self, x: Unconstrained) -> tuple[Array, Array]:
        """Return the logit of each free element's fraction, and its derivative in ``x``."""
        mean, variance = self._compute_log_odds(self.concentration)
        return mean + jnp.sqrt(variance) * x, jnp.sqrt(variance)

    def __call__(self, x: Unconstrained) -> Float[Array, "... L"]:
        logits = self._compute_logits(x)[0]
        free = self._free_indices
        zeros = jnp.zeros(self.forward_shape(x.shape), logits.dtype)
        log_fraction = zeros.at[..., free].set(jax.nn.log_sigmoid(logits))
        log_rest = jnp.cumsum(zeros.at[..., free + 1].set(jax.nn.log_sigmoid(-logits)), -1)
        first = (np.cumsum(self.sizes) - self.sizes)[get_segment_indices(self.sizes)]
        return jnp.exp(log_fraction + log_rest - log_rest[..., first])

    def _inverse(self, y: Float[Array, "... L"]) -> Unconstrained:
        mean, variance = self._compute_log_odds(self.concentration)
        return (self._compute_log_odds(y)[0] - mean) / jnp.sqrt(variance)

    def log_abs_det_jacobian(
        self, x: Unconstrained, y: Float[Array, "... L"], intermediates: object = None
    ) -> Float[Array, "*batch"]:
        logits, slope = self._compute_logits(x)
        terms = jnp.log(y[..., self._free_indices] * slope) + jax.nn.log_sigmoid(-logits)
        return terms.sum(tuple(range(-self.concentration.ndim, 0)))

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] + len(self.sizes))

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] - len(self.sizes))

    def tree_flatten(self) -> tuple:
        return (self.concentration,), (("concentration",), {"sizes": self.sizes})


class _Codomain(constraints.Constraint):
    """The codomain of ``transform``, for which ``biject_to`` returns ``transform``."""

    def __init__(self, transform: transforms.Transform) -> None:
        self.transform = transform

    @property
    def event_dim(self) -> int:  # type: ignore[override]
        return self.transform.codomain.event_dim

    def __call__(self, x: ArrayLike) -> ArrayLike:
        return self.transform.codomain(x)

    def feasible_like(self, prototype: ArrayLike) -> ArrayLike:
        return self.transform.codomain.feasible_like(prototype)

    def tree_flatten(self) -> tuple:
        return (self.transform,), (("transform",), {})


biject_to.register(_Codomain, lambda codomain: codomain.transform)


class Preconditioned(dist.Distribution):
    """One factor of the prior, as a single event, which samplers explore through ``transform``."""

    pytree_data_fields = ("prior", "transform")
    pytree_aux_fields = ("proper",)

    def __init__(
        self, prior: PriorFactor, transform: transforms.Transform, proper: bool = True
    ) -> None:
        self.prior = prior
        self.transform = transform
        self.proper = proper
        super().__init__(event_shape=prior.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return _Codomain(self.transform)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        if not self.proper:  # NumPyro's initialisation strategies then use init_to_uniform
            raise NotImplementedError("An improper prior cannot be sampled. Use a proper NIW.")
        assert key is not None
        prior = self.prior
        shape = sample_shape + self.event_shape
        if isinstance(prior, Simplex):
            return normalize_segments(jax.random.exponential(key, shape), prior.sizes)
        if isinstance(prior, ConditionalNormal):
            return prior.transform_noise(jax.random.normal(key, shape))
        diagonal_key, lower_key = jax.random.split(key)
        sample_chi_square = partial(jax.random.chisquare, diagonal_key)
        sample_normal = partial(jax.random.normal, lower_key)
        return prior.sample_whitener(sample_shape, sample_chi_square, sample_normal)

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Float[Array, "*batch"]:
        return self.prior.compute_log_density(jnp.asarray(value))
