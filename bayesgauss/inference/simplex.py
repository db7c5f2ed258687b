"""Probability vectors that lie end to end along the last axis, in segments of given ``sizes``.

Class probabilities are one segment. Component weights have one for each class, and level
probabilities one for each categorical feature. Each segment has a Dirichlet(1) prior.
"""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend import Array, get_backend, pytree, static

type Sizes = tuple[int, ...]


def get_segment_indices(sizes: Sizes) -> Integer[np.ndarray, " L"]:
    """Return the segment of each element."""
    return np.repeat(np.arange(len(sizes)), sizes)


def normalize_segments(weight: Float[Array, "*batch L"], sizes: Sizes) -> Float[Array, "*batch L"]:
    """Scale each segment to sum to one. Gamma variables become Dirichlet variables."""
    segment = get_segment_indices(sizes)
    totals = get_backend(weight).reduce_segments("sum", weight.T, segment, len(sizes))
    return weight / totals[segment].T


@pytree
class Simplex:
    """A site of probability vectors: the weight of rows behind each element, and the segments."""

    count: Float[Array, "... L"]
    sizes: Sizes = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count.shape

    def compute_log_density(self, value: Float[Array, "... L"]) -> Float[Array, "*batch"]:
        """Return the log density of the prior, which is constant."""
        log_density = math.prod(self.shape[:-1]) * sum(map(math.lgamma, self.sizes))
        return get_backend(value).full(value.shape[: -len(self.shape)], log_density)
