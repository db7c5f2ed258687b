"""Assemble the ArviZ object, from the library's draws or from a user's own NumPyro run."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from jaxtyping import Shaped
from numpy.typing import ArrayLike

from bayesgauss.data.arguments import create_seed, validate_integer
from bayesgauss.data.rows import select_rows
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.inference.checks import (
    compute_pointwise_log_likelihood,
    count_repeats,
    sample_predictive,
)
from bayesgauss.inference.data import (
    ModelData,
    Source,
)
from bayesgauss.inference.draws import read_parameters
from bayesgauss.inference.exact import sample_prior
from bayesgauss.inference.export import (
    SAMPLE_DIMS,
    convert_labels,
    convert_sample_stats,
    create_constant_group,
    create_group,
    create_parameter_group,
)
from bayesgauss.inference.fitted import create_discriminant_group
from bayesgauss.inference.memory import validate_memory
from bayesgauss.inference.priors import (
    STANDARDIZED_SITES,
    convert_to_data_units,
)
from bayesgauss.inference.sites import (
    Draws,
    RandomState,
    Sites,
    compute_in_blocks,
    label_group,
    select_group,
)

if TYPE_CHECKING:
    from numpyro.infer import MCMC

_MAX_REPEATED_ROWS = 10_000  # 320 MB of log-likelihood for the default draws


def to_arviz(
    run: MCMC | Mapping[str, ArrayLike],
    data: ModelData,
    *,
    fixed: Mapping[str, ArrayLike] | None = None,
    log_likelihood: bool | None = None,
    predictive_draws: int = 0,
    max_gb: float | None = None,
    random_state: RandomState = None,
) -> xr.DataTree:
    """Convert a NumPyro run to the object that ``sample_posterior`` returns.

    It has no ``prior`` or ``log_prior`` group: the model that was run may have another prior.

    Parameters
    ----------
    run : numpyro.infer.MCMC or mapping
        A finished run of one of the models or of an extension, or its samples by site name, each
        beginning with (chain, draw). Other sites are exported unchanged.
    data : ModelData
        The argument that the model was run with.
    fixed : mapping, optional
        The values of the sites that were conditioned on.
    log_likelihood : bool, optional
        Whether to export the pointwise log-likelihood of the class densities, if ``data`` has rows.
        By default it is omitted, with a warning, if the model that was run has another likelihood.
        Samples in a mapping cannot be checked for that, so they get it with a warning.
    predictive_draws, max_gb, random_state
        As in ``sample_posterior``. Predictive draws come from the class densities.

    Returns
    -------
    xarray.DataTree
        The draws in the data's units. The extra fields of ``run`` are in ``sample_stats``, under
        ArviZ's names.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> data = bg.inference.model_data(bg.BayesianGaussianClassifier().fit(X, y))
    >>> import jax
    >>> from numpyro.infer import MCMC, NUTS
    >>> kernel = NUTS(bg.inference.conjugate_model)
    >>> mcmc = MCMC(kernel, num_warmup=100, num_samples=100, progress_bar=False)
    >>> mcmc.run(jax.random.key(0), data)
    >>> bg.inference.to_arviz(mcmc, data).posterior["mean"].shape
    (1, 100, 3, 4)
    """
    if isinstance(run, Mapping):
        samples = run
        stats = {}
    else:
        samples = run.get_samples(group_by_chain=True)
        stats = convert_sample_stats(run.get_extra_fields(group_by_chain=True))
    constants = {name: np.asarray(value, np.float64) for name, value in (fixed or {}).items()}
    required = ["location", "whitener"]
    required += data.simplexes
    if data.model == "student_t":
        required.append("tail_df")
    for name in required:
        if name not in samples and name not in constants:
            raise ValueError(
                f"The run has no site {name!r}. If you conditioned on it, pass its value in fixed=."
            )
    first = next((name for name in required[:2] if name in samples), None)
    axis_count = data.prior.scale.ndim if first == "whitener" else 2
    if first is None or np.ndim(samples[first]) != 2 + axis_count:
        raise ValueError(
            "The samples must hold location or whitener, with leading (chain, draw) axes. Pass the "
            "MCMC object, or get_samples(group_by_chain=True)."
        )
    chains, draws = np.shape(samples[first])[:2]
    if log_likelihood is None:
        log_likelihood = _should_export_log_likelihood(run, data, constants)
    validate_request(data, chains, draws, "numpyro", log_likelihood, predictive_draws, max_gb)

    sites = {name: np.asarray(value) for name, value in samples.items() if name not in constants}
    sites = _convert_samples(sites, data, chains)
    constants = convert_to_data_units(constants, data)
    posterior = {name: sites[name] for name in sites if name not in constants}
    labeled = label_group("posterior", posterior) | label_group("sample_stats", stats)
    seed = create_seed(random_state)
    return create_tree(data, labeled, constants, "numpyro", log_likelihood, predictive_draws, seed)


def _should_export_log_likelihood(
    run: MCMC | Mapping[str, ArrayLike], data: ModelData, fixed: Sites
) -> bool:
    """Return the default of ``log_likelihood``. Warn unless the run's likelihood is unchanged."""
    assert data.source is not None
    if data.source.rows is None:
        return False
    if isinstance(run, Mapping) or getattr(run.sampler, "model", None) is None:
        warnings.warn(
            "run has no model, so its likelihood cannot be checked. Pass log_likelihood=True if it "
            f"is that of {data.model}_model, and log_likelihood=False if you changed it.",
            stacklevel=3,
        )
        return True
    from bayesgauss.inference.extensions import has_original_likelihood  # imports JAX

    if has_original_likelihood(run, data, fixed):
        return True
    warnings.warn(
        f"The likelihood of run differs from that of {data.model}_model, so the log_likelihood "
        "group is omitted. Pass log_likelihood=False, or True if the change is part of the prior.",
        stacklevel=3,
    )
    return False


def _convert_samples(samples: Sites, data: ModelData, chains: int) -> Sites:
    """Recompute the deterministic sites in float64: the run may have used float32."""
    others = dict(samples)
    flat = {
        name: others.pop(name).reshape(math.prod(samples[name].shape[:2]), *samples[name].shape[2:])
        for name in STANDARDIZED_SITES
        if name in samples
    }

    def convert_block(block: slice) -> Sites:
        return convert_to_data_units({name: flat[name][block].astype(float) for name in flat}, data)

    draw_count = len(next(iter(flat.values())))
    converted = compute_in_blocks(convert_block, draw_count, data.elements_per_draw)
    return others | split_chains(converted, chains)


def validate_request(
    data: ModelData,
    chains: int,
    draws: int,
    method: str,
    log_likelihood: bool,
    predictive_draws: int,
    max_gb: float | None,
) -> None:
    assert data.source is not None
    validate_integer("predictive_draws", predictive_draws, 0)
    if predictive_draws and data.source.rows is None:
        raise ValueError("Predictive draws replicate the training rows. Pass X and y.")
    if predictive_draws > draws:
        raise ValueError(f"predictive_draws is {predictive_draws}. Ask for at most draws={draws}.")
    rows = data.source.rows
    row_count = 0 if rows is None else int(count_repeats(rows.weights, _MAX_REPEATED_ROWS).sum())
    chains = int(chains)
    draws = int(draws)
    per_draw = data.elements_per_draw
    simpler = ", fewer features, or a simpler covariance_type"
    # The diagnostics copy the draws' free elements, and each chain holds a few dozen states.
    is_markov_chain = method in ("gibbs", "nuts")
    stored_draws = (chains + 1) * draws + (chains * (draws // 2 + 100) if is_markov_chain else 0)
    gradient_size = sum(
        b.components.shape[1] * (4 * b.values.size + b.weight.size * (b.max_missing + 2) ** 3)
        for b in data.blocks
    )
    # A sweep holds a few copies of each repeated row, and of its conditional covariance.
    sweep_size = sum(
        4 * b.components.shape[1] * b.weight.sum() * (2 * len(data.unit) + b.max_missing**2 + 1)
        for b in data.blocks
    )
    element_counts = {
        ("the draws", f"Use fewer draws or chains{simpler}"): stored_draws * per_draw,
        ("the gradient over rows", "Use fewer chains or rows, or drop incomplete columns"): (
            chains * gradient_size if method == "nuts" else 0
        ),
        ("the rows' latent variables", "Use fewer chains, or method='nuts' for large weights"): (
            chains * float(sweep_size) if method == "gibbs" else 0
        ),
        ("the pointwise log-likelihood", "Pass log_likelihood=False, or use fewer draws"): (
            row_count * chains * draws if log_likelihood else 0
        ),
        ("the predictive draws", "Lower predictive_draws"): (
            row_count
            * (len(data.unit) + len(data.level_sizes))
            * (chains + 1)
            * int(predictive_draws)
        ),
    }
    validate_memory(element_counts, max_gb)


def split_chains[Key](sites: dict[Key, np.ndarray], chains: int) -> dict[Key, np.ndarray]:
    return {key: x.reshape(chains, len(x) // chains, *x.shape[1:]) for key, x in sites.items()}


@limit_blas_threads()
def create_tree(
    data: ModelData,
    draws: Draws,
    fixed: Sites,
    method: str,
    log_likelihood: bool,
    predictive_draws: int,
    seed: int,
) -> xr.DataTree:
    assert data.source is not None
    posterior = create_parameter_group(select_group(draws, "posterior"), data).assign_attrs(
        model=data.model, method=method
    )
    groups = {"posterior": posterior, "constant_data": create_constant_group(data, fixed)}
    prior_seed, *seeds = np.random.SeedSequence(seed).generate_state(3).tolist()
    if stats := select_group(draws, "sample_stats"):
        groups["sample_stats"] = create_parameter_group(stats, data)
    if log_prior := select_group(draws, "log_prior"):
        variables = {name: (SAMPLE_DIMS, value) for name, value in log_prior.items()}
        groups["log_prior"] = create_group(variables, data.source)
    if data.model == "conjugate" and method != "numpyro":
        group = create_discriminant_group(data.source.discriminant)
        groups["discriminant"] = group.assign_coords(fitted_class=posterior["class"].values)
    if data.proper and method != "numpyro":
        drawn = sample_prior(data, posterior.sizes["draw"], prior_seed)
        groups["prior"] = create_parameter_group(split_chains(drawn, 1), data)
    if data.source.rows is not None and (log_likelihood or predictive_draws):
        groups |= _create_row_groups(data.source, groups, log_likelihood, predictive_draws, seeds)
    return xr.DataTree.from_dict(groups)


def _decode_labels(source: Source, labels: np.ndarray) -> Shaped[np.ndarray, " N"]:
    """Convert class indices to labels, with ``unlabeled_value`` for the index K."""
    classes = convert_labels(source.classes)
    unlabeled = source.unlabeled_value
    if labels.max() < len(classes):
        return classes[labels]
    if classes.dtype.kind in "iuf" and isinstance(unlabeled, Real):
        return np.append(classes, [unlabeled])[labels]
    return convert_labels([*classes.tolist(), unlabeled])[labels]


def _create_row_groups(
    source: Source,
    groups: dict[str, xr.Dataset],
    log_likelihood: bool,
    predictive_draws: int,
    seeds: list[int],
) -> dict[str, xr.Dataset]:
    """Return the groups that have a ``row`` dimension, in which a weight repeats its row."""
    assert source.rows is not None and source.row_index is not None
    repeats = count_repeats(source.rows.weights, _MAX_REPEATED_ROWS)
    rows = source.rows._replace(weight=source.rows.weights / repeats)
    rows = select_rows(rows, np.repeat(np.arange(len(repeats)), repeats))
    row_index = convert_labels(source.row_index).repeat(repeats)
    constants = groups["constant_data"]
    last_dims = {"x": ["feature"], "x_code": ["categorical_feature"]}

    def label_rows(arrays: Sites, leading_dims: tuple[str, ...] = ()) -> xr.Dataset:
        variables = {
            name: ([*leading_dims, "row", *last_dims.get(name, [])], values)
            for name, values in arrays.items()
            if values.size
        }
        return create_group(variables, source, row=row_index)

    masks = {"x": source.in_use, "x_code": source.schema.is_categorical}
    observed = {
        name: rows.values[:, mask].astype(float, copy=False) for name, mask in masks.items()
    }
    row_groups = {
        "observed_data": label_rows(observed),
        "constant_data": constants.assign(label_rows({"y": _decode_labels(source, rows.labels)})),
    }
    if log_likelihood:
        posterior = groups["posterior"]
        pointwise = compute_pointwise_log_likelihood(read_parameters(posterior, constants), rows)
        sites = split_chains({"joint": pointwise}, posterior.sizes["chain"])
        joint = sites["joint"]
        # az.loo_pit looks up the log-likelihood by each observed variable's name and shape, while
        # az.loo needs a single data variable. Views that are coordinates satisfy both.
        if predictive_draws == posterior.sizes["draw"]:
            for name, values in observed.items():
                sites[name] = np.broadcast_to(joint[..., None], joint.shape[:2] + values.shape)
        group = label_rows(sites, SAMPLE_DIMS)
        row_groups["log_likelihood"] = group.set_coords(observed.keys() & group.keys())
    for name, seed in zip(("posterior", "prior"), seeds, strict=True):
        if predictive_draws and name in groups:
            first = groups[name].isel(draw=slice(predictive_draws))
            replicas = sample_predictive(read_parameters(first, constants), rows.labels, seed)
            sites = split_chains(replicas, first.sizes["chain"])
            row_groups[f"{name}_predictive"] = label_rows(sites, SAMPLE_DIMS)
    return row_groups
