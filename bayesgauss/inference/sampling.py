"""Choose a sampler for a fitted classifier, and run it."""

from __future__ import annotations

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayesgauss.data.arguments import create_seed, validate_integer, validate_probability
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.result import FitResult
from bayesgauss.inference.data import (
    ModelData,
    create_model_data,
    describe_latent_variables,
)
from bayesgauss.inference.diagnostics import warn_if_unreliable
from bayesgauss.inference.exact import sample_exact_posterior
from bayesgauss.inference.sites import RandomState
from bayesgauss.inference.tree import create_tree, split_chains, validate_request

METHODS = ("auto", "exact", "gibbs", "nuts")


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
    method = _choose_method(method, result, data)
    validate_request(data, chains, draws, method, log_likelihood, predictive_draws, max_gb)

    seed, export_seed = np.random.SeedSequence(create_seed(random_state)).generate_state(2).tolist()
    if method == "nuts":
        from bayesgauss.inference.nuts import run_nuts  # imports JAX

        run = run_nuts(data, chains, draws, int(warmup), float(target_accept), seed, progress_bar)
    elif method == "gibbs":
        from bayesgauss.inference.gibbs import run_gibbs  # imports scikit-learn's clustering

        with limit_blas_threads():
            run = run_gibbs(data, int(chains), int(draws), int(warmup), seed, progress_bar)
    else:
        with limit_blas_threads():
            run = split_chains(sample_exact_posterior(data, chains * draws, seed), chains)
    tree = create_tree(data, run, {}, method, log_likelihood, predictive_draws, export_seed)
    if method != "exact":
        # Last, because ArviZ registers JAX as a lazy module, which the backend would then load.
        warn_if_unreliable(run, data)
    return tree


def _describe_nuts_requirement(result: FitResult, data: ModelData) -> str | None:
    """Return why a Gibbs sampler would not be exact, as a sentence's subject; None if it would."""
    if data.model != "conjugate":
        return f"The {data.model} model"
    assert data.source is not None and data.source.rows is not None
    if result.summary.design_effect != 1:
        return "A fit with groups, whose rows count for a fraction each,"
    if (data.source.rows.weights % 1).any():
        return "A fit with a fractional sample_weight"
    if not data.proper and result.best_member.latent & {"component", "label"}:
        return "An improper prior, under which a sweep may leave a Gaussian too few rows,"
    return None


def _choose_method(method: str, result: FitResult, data: ModelData) -> str:
    """Return the sampler to run. Raise ``ValueError`` if ``method`` does not apply."""
    subject = describe_latent_variables(result, data.model)
    if method == "nuts":
        return method
    if data.model == "conjugate" and subject is None:
        return "exact"  # which is a Gibbs sampler with nothing latent to draw
    requirement = _describe_nuts_requirement(result, data)
    if method == "exact":
        subject = subject if data.model == "conjugate" else requirement
        remedy = "method='nuts'" if requirement else "method='gibbs' or method='nuts'"
        raise ValueError(f"{subject} has no closed-form posterior to draw from. Use {remedy}.")
    if method == "gibbs" and requirement:
        raise ValueError(f"{requirement} has no exact Gibbs sampler. Use method='nuts'.")
    return "nuts" if requirement else "gibbs"
