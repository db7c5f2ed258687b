"""Undo label switching: permute each draw's components to match those of the fit."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment

from bayesgauss.core.structure import compute_log_determinant, scale_matrices
from bayesgauss.inference.data import ModelData
from bayesgauss.inference.sites import Sites

_COMPONENT_SITES = ("component_weight", "location", "whitener")


def _compute_matching_costs(
    sites: Sites, data: ModelData, components: slice
) -> Float[np.ndarray, "S fitted drawn"]:
    """Return each fitted component's expected negative log-likelihood under each drawn one."""
    weight, location, whitener = (sites[name][:, components] for name in _COMPONENT_SITES)
    fit = data.approximation
    covariance = scale_matrices(fit.scale, 1 / np.maximum(fit.df, 1))[components]
    residual = (fit.mean[components] - location[:, :, None]) @ whitener.mT  # (S, drawn, fitted, D)
    trace = np.einsum("fij,sdij->sdf", covariance, whitener.mT @ whitener, optimize=True)
    log_scale = np.log(weight) - compute_log_determinant(whitener, dense=True) / 2
    costs = (np.square(residual).sum(3) + trace) / 2 - log_scale[:, :, None]
    return np.nan_to_num((1 + fit.count[components, None]) * costs.mT)


def relabel_components(sites: Sites, data: ModelData) -> Sites:
    """Permute, within each class, the components of S draws of a mixture with full covariances.

    The prior and the likelihood are invariant to such permutations.
    """
    if data.component_sizes is None:
        return sites
    orders = []
    for size, stop in zip(data.component_sizes, np.cumsum(data.component_sizes), strict=True):
        costs = _compute_matching_costs(sites, data, slice(stop - size, stop))
        orders.append(stop - size + np.array([linear_sum_assignment(each)[1] for each in costs]))
    order = np.concatenate(orders, axis=1)
    index = np.arange(len(order))[:, None], order
    return sites | {name: sites[name][index] for name in _COMPONENT_SITES}
