"""The models' priors, and the conversion of their sites to the units of the data."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from scipy import stats

from bayesgauss.backend import Array, get_backend
from bayesgauss.core.conjugate import Posterior
from bayesgauss.core.shrinkage import compute_prior_df
from bayesgauss.core.structure import Matrices, scale_matrices
from bayesgauss.inference.data import ModelData
from bayesgauss.inference.niw import (
    ConditionalNormal,
    InverseWishart,
    compute_covariance,
    create_inverse_wishart,
)
from bayesgauss.inference.sites import Draws, Sites, label_group

LOG_STRENGTH_MEAN = 3.0
LOG_STRENGTH_STD = 2.0  # 95% of strength is between 0.4 and 1,000
TAIL_DF_SHAPE = 2.0
TAIL_DF_RATE = 0.1  # of a gamma distribution
STANDARDIZED_SITES = ("location", "whitener", "shared_whitener")


def create_top_level_prior(data: ModelData) -> InverseWishart:
    """Return the inverse Wishart of the shared scale if hierarchical, else of the covariances."""
    prior = data.prior
    stack = slice(1 if data.model == "hierarchical" else None)
    return create_inverse_wishart(prior.df[stack], prior.scale[stack], data.structure, data.proper)


def compute_hierarchical_df(
    data: ModelData, strength: Float[Array, "*batch"]
) -> Float[Array, "*batch C"]:
    """Return the degrees of freedom ν of each covariance's prior."""
    xp = get_backend(strength)
    df = compute_prior_df(data.prior, xp.asarray(strength)[..., None])
    return df + xp.zeros_like(data.prior.df)


def create_hierarchical_prior(
    data: ModelData, strength: Float[Array, "*batch"], shared_whitener: Matrices
) -> InverseWishart:
    """Return InverseWishart(ν, νT) for each covariance, given the whitener of T."""
    df = compute_hierarchical_df(data, strength)
    dense = data.structure.dense
    scale = scale_matrices(compute_covariance(shared_whitener, dense), df)
    return InverseWishart(df, scale, scale_matrices(shared_whitener, df**-0.5), dense, True)


def create_conditional_normal(niw: Posterior, whitener: Matrices) -> ConditionalNormal:
    return ConditionalNormal(niw.mean, niw.kappa, whitener, niw.structure.dense)


def convert_to_data_units(sites: Mapping[str, Array], data: ModelData) -> dict[str, Array]:
    """Replace the ``STANDARDIZED_SITES`` in ``sites`` by means and matrices in the data's units."""
    dense = data.structure.dense
    converted: dict = {name: sites[name] for name in sites if name not in STANDARDIZED_SITES}
    if "location" in sites:
        converted["mean"] = data.center + data.unit * sites["location"]
    for site, name in (("whitener", data.matrix_name), ("shared_whitener", "shared_scale")):
        if site in sites:
            unit = data.unit[: sites[site].shape[-1]]
            unit_product = unit * (unit[:, None] if dense else unit)
            converted[name] = compute_covariance(sites[site], dense)
            converted[name] *= unit_product
    return converted


def compute_site_log_priors(sites: Sites, data: ModelData) -> Sites:
    """Return the (S,) log prior density of each exported variable, conditional on its parents."""
    log_prior: dict = {}
    wishart = create_top_level_prior(data)
    for name, simplex in data.simplexes.items():
        log_prior[name] = simplex.compute_log_density(sites[name])
    if not len(data.unit):
        return log_prior
    if data.model == "student_t":
        tail_df = sites["tail_df"]
        log_prior["tail_df"] = stats.gamma.logpdf(tail_df, TAIL_DF_SHAPE, scale=1 / TAIL_DF_RATE)
    if data.model == "hierarchical":
        strength = sites["strength"]
        shared = sites["shared_whitener"]
        median = math.exp(LOG_STRENGTH_MEAN)
        log_prior["strength"] = stats.lognorm.logpdf(strength, LOG_STRENGTH_STD, scale=median)
        log_prior["shared_scale"] = wishart.compute_covariance_log_density(shared, data.unit)
        wishart = create_hierarchical_prior(data, strength, shared)
    whitener = sites["whitener"]
    log_prior[data.matrix_name] = wishart.compute_covariance_log_density(whitener, data.unit)
    normal = create_conditional_normal(data.prior, whitener)
    log_jacobian = len(data.prior.mean) * np.log(data.unit).sum()
    log_prior["mean"] = normal.compute_log_density(sites["location"]) - log_jacobian
    return log_prior


def convert_draws(sites: Sites, data: ModelData) -> Draws:
    """Convert S draws of a model's sample sites for export."""
    return {
        **label_group("posterior", convert_to_data_units(sites, data)),
        **label_group("log_prior", compute_site_log_priors(sites, data)),
    }
