"""Squared Mahalanobis distances from rows to classes."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend import Array, get_backend
from bayesgauss.data.schema import Table
from bayesgauss.model.member import Member
from bayesgauss.model.model import Model
from bayesgauss.model.prediction import get_output_dtype, map_scores


def _compute_distance_factor(member: Member) -> Float[np.ndarray, " #M"]:
    """Return what converts distances under the whitener to those under the covariance."""
    if member.method != "predictive":
        return np.ones(1)
    # The whitener is that of Ψ / ν, and the posterior mean of the covariance is Ψ / (ν − d − 1).
    posterior = member.posterior
    divisor = posterior.df - posterior.structure.get_block_size(len(posterior.active)) - 1
    return np.where(divisor > 0, divisor / posterior.df, np.nan)


def _select_nearest_components(
    squared: Float[Array, "N M"],
    _: Float[Array, "N D"],
    factor: Float[Array, " #M"],
    count: Float[Array, " M"],
    component_class: Integer[Array, " M"],
    class_count: int,
    dtype: str,
) -> Float[Array, "N K"]:
    xp = get_backend(squared)
    negated = xp.where(count > 0, -squared * factor, -xp.inf).T
    return -xp.reduce_segments("max", negated, component_class, class_count).T.astype(dtype)


def compute_class_distances(model: Model, table: Table) -> Float[Array, "N K"]:
    """Return the squared distance to each class's nearest component, under the first member."""
    member = model.members[0]
    return map_scores(
        model,
        table,
        "squared_distance",
        _select_nearest_components,
        _compute_distance_factor(member),
        member.statistics.count,
        member.component_classes,
        class_count=len(model.class_weight),
        dtype=get_output_dtype(model, table.values),
    )
