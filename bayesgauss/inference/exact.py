"""Independent draws from the conjugate posterior and from the models' priors.

They use NumPy: compiling JAX's gamma sampler takes many times longer than sampling does.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bayesgauss.core.conjugate import Posterior
from bayesgauss.inference.data import ModelData
from bayesgauss.inference.niw import InverseWishart, create_inverse_wishart
from bayesgauss.inference.priors import (
    LOG_STRENGTH_MEAN,
    LOG_STRENGTH_STD,
    TAIL_DF_RATE,
    TAIL_DF_SHAPE,
    convert_draws,
    convert_to_data_units,
    create_conditional_normal,
    create_hierarchical_prior,
    create_top_level_prior,
)
from bayesgauss.inference.simplex import normalize_segments
from bayesgauss.inference.sites import Draws, Sites, compute_in_blocks


def sample_sites(
    data: ModelData, niw: Posterior, wishart: InverseWishart, size: int, rng: np.random.Generator
) -> Sites:
    """Draw the sample sites of ``data.model`` ``size`` times, ancestrally from ``wishart``.

    ``niw`` is ``data.prior``, or the posterior ``data.approximation``.
    """
    sites: dict = {}
    samplers = rng.chisquare, rng.standard_normal
    for name, simplex in data.simplexes.items():
        concentration = 1 if niw is data.prior else 1 + simplex.count
        weight = rng.standard_gamma(concentration, (size, *simplex.shape))
        sites[name] = normalize_segments(weight, simplex.sizes)
    if data.model == "student_t":
        sites["tail_df"] = rng.gamma(TAIL_DF_SHAPE, 1 / TAIL_DF_RATE, size)
    if data.model == "hierarchical":
        sites["strength"] = rng.lognormal(LOG_STRENGTH_MEAN, LOG_STRENGTH_STD, size)
        sites["shared_whitener"] = wishart.sample_whitener((size,), *samplers)
        wishart = create_hierarchical_prior(data, sites["strength"], sites["shared_whitener"])
    sites["whitener"] = wishart.sample_whitener((size,), *samplers)
    normal = create_conditional_normal(niw, sites["whitener"])
    sites["location"] = normal.transform_noise(rng.standard_normal((size, *niw.mean.shape)))
    return sites


def _sample_in_blocks[Key](
    data: ModelData,
    niw: Posterior,
    wishart: InverseWishart,
    convert: Callable[[Sites, ModelData], dict[Key, np.ndarray]],
    draw_count: int,
    seed: int,
) -> dict[Key, np.ndarray]:
    def sample_block(block: slice) -> dict[Key, np.ndarray]:
        rng = np.random.default_rng([seed, block.start])
        return convert(sample_sites(data, niw, wishart, block.stop - block.start, rng), data)

    return compute_in_blocks(sample_block, draw_count, data.elements_per_draw)


def sample_prior(data: ModelData, draw_count: int, seed: int) -> Sites:
    """Draw from the prior of ``data.model``, which must be proper."""
    wishart = create_top_level_prior(data)
    return _sample_in_blocks(data, data.prior, wishart, convert_to_data_units, draw_count, seed)


def sample_exact_posterior(data: ModelData, draw_count: int, seed: int) -> Draws:
    """Draw from the conjugate model's posterior."""
    niw = data.approximation
    wishart = create_inverse_wishart(niw.df, niw.scale, data.structure)
    return _sample_in_blocks(data, niw, wishart, convert_draws, draw_count, seed)
