"""Probability vectors that lie end to end along the last axis, in segments of given ``sizes``.

Class probabilities are one segment. Component weights have one for each class, and level
probabilities one for each categorical feature. Each segment has a Dirichlet(1) prior.
"""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float, Int

from bayesgauss.backend import Array, get_backend

type Sizes = tuple[int, ...]


def get_segment_indices(sizes: Sizes) -> Int[np.ndarray, " L"]:
    """Return the segment of each element."""
    return np.repeat(np.arange(len(sizes)), sizes)


def normalize_segments(weight: Float[Array, "*batch L"], sizes: Sizes) -> Float[Array, "*batch L"]:
    """Scale each segment to sum to one. Gamma variables become Dirichlet variables."""
    segment = get_segment_indices(sizes)
    totals = get_backend(weight).reduce_segments("sum", weight.T, segment, len(sizes))
    return weight / totals[segment].T


def compute_uniform_log_density(event_shape: tuple[int, ...], sizes: Sizes) -> float:
    """Return the constant log density of Dirichlet(1) segments."""
    return math.prod(event_shape[:-1]) * sum(map(math.lgamma, sizes))
