"""Data, priors and closed-form references that the inference tests share."""

from contextlib import contextmanager

import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density
from scipy import special, stats
from sklearn.datasets import load_iris

import bayesgauss as bg

QUIET = {"progress_bar": False, "random_state": 0}
# For tests that compile one program per covariance type.
SLOW_UNLESS_FULL = [
    "full",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("tied", "diag", "spherical")),
]


def stack_chains(variable):
    return variable.values.reshape(-1, *variable.shape[2:])


def assert_follows(draws, distribution):
    """Compare five quantiles, within 4.5 standard errors at an effective sample size of half."""
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])[:, None]
    ranks = distribution.cdf(draws).reshape(len(draws), 1, -1)
    error = np.sqrt(levels * (1 - levels) / (len(draws) / 2))
    assert (np.abs((ranks < levels).mean(0) - levels) < 4.5 * error).all()


@contextmanager
def record_compilations():
    """Yield a list that receives the duration of each XLA compilation."""
    durations = []

    def record_event(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def evaluate_model(data, values):
    """Return the likelihood factors and every site's value, given those of the sample sites."""

    @jax.jit
    def trace_model(data, values):
        sites = log_density(getattr(bg.inference, f"{data.model}_model"), (data,), {}, values)[1]
        names = sites.keys() & {"labels", "levels", "rows"}
        factors = {name: sites[name]["fn"].log_factor for name in names}
        return factors, {name: site["value"] for name, site in sites.items()}

    with jax.enable_x64(True):
        return jax.device_get(trace_model(data, values))


def load_iris_subset(offset=0.0):
    """Return two iris columns with 12, 8 and 10 rows per class, so that the prior matters."""
    X, y = load_iris(return_X_y=True)
    rows = np.r_[:12, 50:58, 100:110]
    return X[rows, :2] + offset, y[rows]


def create_prior(offset=0.0):
    return bg.NIW(np.array([5.0, 3.0]) + offset, 2.0, 9.0, np.array([[1.2, 0.3], [0.3, 0.6]]))


def compute_closed_form(X, y, prior, covariance_type):
    """Return SciPy's posterior of each class's first variance and first mean."""
    groups = [X[y == k] for k in np.unique(y)]
    n = np.array([len(group) for group in groups])
    kappa = prior.kappa + n
    mean_difference = np.array([group.mean(0) for group in groups]) - prior.mean
    scatter = np.array([group.var(0) for group in groups]) * n[:, None]
    scatter += (prior.kappa * n / kappa)[:, None] * mean_difference**2
    df, scale = {
        "full": (prior.df + n - 1, prior.scale[0, 0] + scatter[:, 0]),
        "tied": (prior.df + n.sum() - 1, prior.scale[0, 0] + scatter[:, 0].sum()),
        "diag": (prior.df + n, prior.scale[0, 0] + scatter[:, 0]),
        "spherical": (prior.df + 2 * n, np.diag(prior.scale).mean() + scatter.sum(1)),
    }[covariance_type]
    center = prior.mean[0] + n / kappa * mean_difference[:, 0]
    return stats.invgamma(df / 2, scale=scale / 2), stats.t(df, center, np.sqrt(scale / df / kappa))


def estimate_predictive(posterior, X):
    """Return the class probabilities that the draws' mean joint density gives."""
    scores = stack_chains(bg.inference.joint_log_proba(posterior, X))
    return special.softmax(special.logsumexp(scores, 0), 1)
