"""Choose a sampler for a fitted classifier, and run it."""

from __future__ import annotations

import numpy as np
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayesgauss.data.arguments import create_seed, validate_integer, validate_probability
from bayesgauss.data.rows import select_rows
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.result import FitResult
from bayesgauss.inference.checks import compute_pointwise_log_likelihood
from bayesgauss.inference.data import (
    ModelData,
    create_model_data,
    describe_latent_variables,
)
from bayesgauss.inference.draws import read_parameters
from bayesgauss.inference.exact import sample_exact_posterior
from bayesgauss.inference.export import (
    create_constant_group,
    create_parameter_group,
)
from bayesgauss.inference.sites import (
    Draws,
    RandomState,
    select_group,
)
from bayesgauss.inference.tree import create_tree, split_chains, validate_request

METHODS = ("auto", "exact", "nuts")
_DIAGNOSED_ROW_COUNT = 64


def sample_posterior(
    result: FitResult,
    X: ArrayLike | None,
    y: ArrayLike | None,
    *,
    sample_weight: ArrayLike | None,
    method: str,
    model: str,
    draws: int,
    chains: int,
    warmup: int,
    target_accept: float,
    predictive_draws: int,
    log_likelihood: bool,
    progress_bar: bool,
    max_gb: float | None,
    random_state: RandomState,
) -> xr.DataTree:
    """Implement the estimators' ``sample_posterior``, which documents the parameters."""
    for name, count in (("draws", draws), ("chains", chains), ("warmup", warmup)):
        validate_integer(name, count, 1)
    validate_probability("target_accept", target_accept)
    if method not in METHODS:
        raise ValueError(f"method is {method!r}. Choose one of {list(METHODS)}.")
    data = create_model_data(result, X, y, sample_weight, model)
    subject = (
        describe_latent_variables(result, model) if model == "conjugate" else f"The {model} model"
    )
    if method == "exact" and subject:
        raise ValueError(f"{subject} has no closed-form posterior to draw from. Use method='nuts'.")
    method = "nuts" if method == "nuts" or subject else "exact"
    validate_request(
        data, chains, draws, method == "nuts", log_likelihood, predictive_draws, max_gb
    )

    seed, export_seed = np.random.SeedSequence(create_seed(random_state)).generate_state(2).tolist()
    if method == "nuts":
        from bayesgauss.inference.nuts import run_nuts, warn_if_unreliable  # imports JAX

        run = run_nuts(data, chains, draws, int(warmup), float(target_accept), seed, progress_bar)
        warn_if_unreliable(
            _pop_diagnosed_quantities(run, data),
            run["sample_stats", "diverging"],
            data.component_sizes is not None,
        )
    else:
        with limit_blas_threads():
            run = split_chains(sample_exact_posterior(data, chains * draws, seed), chains)
    return create_tree(data, run, {}, method, log_likelihood, predictive_draws, export_seed)


def _pop_diagnosed_quantities(run: Draws, data: ModelData) -> Float[np.ndarray, "chain draw size"]:
    """Remove the sampler's coordinates from ``run``, and return the quantities to diagnose.

    They are those coordinates, except for a mixture. There they are invariant to label switching:
    the scalar parameters, and the log-likelihood of evenly spaced training rows.
    """
    position = run.pop(("position", "z"))
    posterior = select_group(run, "posterior")
    if data.component_sizes is None:
        return position
    assert data.source is not None and data.source.rows is not None
    rows = data.source.rows
    order = np.argsort(rows.labels, kind="stable")
    rows = select_rows(rows, order[:: -(-len(order) // _DIAGNOSED_ROW_COUNT)])
    groups = create_parameter_group(posterior, data), create_constant_group(data, {})
    pointwise = compute_pointwise_log_likelihood(read_parameters(*groups), rows)
    scalars = [value[..., None] for value in posterior.values() if value.ndim == 2]
    return np.concatenate([pointwise.reshape(*position.shape[:2], -1), *scalars], axis=2)
