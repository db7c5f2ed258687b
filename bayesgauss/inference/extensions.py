"""Compare the likelihood of a user's NumPyro model with that of the model it extends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpyro import handlers
from numpyro.infer import MCMC
from numpyro.infer.util import compute_log_probs

from bayesgauss.inference.data import ModelData
from bayesgauss.inference.models import MODELS
from bayesgauss.inference.sites import Sites


def has_original_likelihood(run: MCMC, data: ModelData, fixed: Sites) -> bool:
    """Return whether both models have the same observed sites and terms, at the last draw."""
    draw = {name: value[-1] for name, value in run.get_samples().items()} | fixed

    def compute_terms(model: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, float]:
        terms, trace = compute_log_probs(handlers.seed(model, 0), args, kwargs, draw)
        return {
            name: float(terms[name]) for name in terms.keys() - fixed if trace[name]["is_observed"]
        }

    # MCMC has no public record of its arguments. ArviZ's converter reads the same attributes.
    actual = compute_terms(run.sampler.model, run._args, run._kwargs)
    expected = compute_terms(MODELS[data.model], (data,), {})
    return actual.keys() == expected.keys() and all(
        np.isclose(actual[name], expected[name]) for name in expected
    )
