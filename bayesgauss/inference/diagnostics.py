"""The convergence diagnostics that NUTS and the Gibbs sampler share."""

from __future__ import annotations

import warnings

import numpy as np
from jaxtyping import Float

from bayesgauss.data.rows import select_rows
from bayesgauss.inference.checks import compute_pointwise_log_likelihood
from bayesgauss.inference.data import ModelData
from bayesgauss.inference.draws import read_parameters
from bayesgauss.inference.export import create_constant_group, create_parameter_group
from bayesgauss.inference.sites import Draws, Sites, select_group

MAX_R_HAT = 1.01
MIN_ESS_PER_CHAIN = 100
_DIAGNOSED_ROW_COUNT = 64

type _Quantities = Float[np.ndarray, "chain draw size"]


class SamplingWarning(UserWarning):
    """A Gibbs or NUTS run has not converged, has a low effective sample size, or diverged."""


def _compute_invariant_quantities(posterior: Sites, data: ModelData) -> _Quantities:
    """Return the scalar parameters, and the log-likelihood of evenly spaced training rows."""
    assert data.source is not None and data.source.rows is not None
    rows = data.source.rows
    order = np.argsort(rows.labels, kind="stable")
    rows = select_rows(rows, order[:: -(-len(order) // _DIAGNOSED_ROW_COUNT)])
    groups = create_parameter_group(posterior, data), create_constant_group(data, {})
    pointwise = compute_pointwise_log_likelihood(read_parameters(*groups), rows)
    scalars = [value[..., None] for value in posterior.values() if value.ndim == 2]
    return np.concatenate([pointwise.reshape(*posterior["mean"].shape[:2], -1), *scalars], axis=2)


def _flatten_parameters(posterior: Sites, data: ModelData) -> _Quantities:
    """Return the distinct elements of the parameters that are not constant."""
    if data.structure.dense:
        lower = np.tril_indices(len(data.unit))
        posterior = posterior | {data.matrix_name: posterior[data.matrix_name][..., *lower]}
    flat = np.concatenate([x.reshape(*x.shape[:2], -1) for x in posterior.values()], axis=2)
    return flat[..., np.ptp(flat, axis=(0, 1)) != 0]


def _compute_diagnostics(quantities: _Quantities) -> tuple[float, float]:
    """Return the maximum split R-hat and the minimum effective sample size."""
    from arviz_stats.base import array_stats  # slow to import, and exact draws do not need it

    chains, draws, size = quantities.shape
    if draws < 8 or not size:  # ArviZ needs four draws in each half
        return 1.0, chains * draws
    # Split here, because ArviZ does not split a single chain.
    halves = quantities[:, draws % 2 :].transpose(2, 0, 1).reshape(size, 2 * chains, -1)
    with np.errstate(invalid="ignore", divide="ignore"):  # a stuck chain gives NaN
        r_hat = array_stats.rhat(halves, method="identity")
        ess = array_stats.ess(halves, method="identity")
    return np.max(r_hat), np.min(ess)


def warn_if_unreliable(run: Draws, data: ModelData) -> None:
    """Warn of divergences, of chains that disagree, and of too few effective draws.

    It diagnoses NUTS's coordinates, or else the parameters. For a mixture it diagnoses quantities
    that are invariant to label switching.
    """
    posterior = select_group(run, "posterior")
    if data.component_sizes is not None:
        quantities = _compute_invariant_quantities(posterior, data)
    elif ("position", "z") in run:
        quantities = run["position", "z"]
    else:
        quantities = _flatten_parameters(posterior, data)
    chains, draws, _ = quantities.shape
    r_hat, ess = _compute_diagnostics(quantities)

    problems = []
    if divergent := np.sum(run.get(("sample_stats", "diverging"), 0)):
        problems.append(
            f"{divergent} of {chains * draws} NUTS transitions diverged, so the draws may be "
            "biased. Raise target_accept towards 0.99, or use a stronger prior."
        )
    if not r_hat <= MAX_R_HAT:
        problems.append(
            f"The largest R-hat is {r_hat:.3f}, above {MAX_R_HAT}: the chains have not mixed. "
            "Raise warmup and draws."
        )
    if not ess >= MIN_ESS_PER_CHAIN * chains:
        problems.append(
            f"The minimum effective sample size is {ess:.0f}, below {MIN_ESS_PER_CHAIN} per chain, "
            "so intervals are imprecise. Raise draws."
        )
    note = " A mixture with too many or too few components has several modes: change n_components."
    for problem in problems:
        message = problem if data.component_sizes is None else problem + note
        warnings.warn(message, SamplingWarning, stacklevel=4)
