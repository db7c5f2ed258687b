"""NumPyro's NUTS as one compiled program, which later runs of the same shape reuse."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import lru_cache, partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.initialization import init_to_feasible
from numpyro.infer.util import constrain_fn, potential_energy
from tqdm import tqdm

from bayesgauss.backend import Array
from bayesgauss.backend.compilation import (
    MAX_PROGRAMS,
    Kernel,
    copy_to_device,
    enable_float64,
    get_signature,
    run_on_device,
)
from bayesgauss.execution.threads import run_tasks
from bayesgauss.inference.data import ModelData
from bayesgauss.inference.export import convert_sample_stats
from bayesgauss.inference.models import MODELS
from bayesgauss.inference.priors import convert_draws
from bayesgauss.inference.relabeling import relabel_components
from bayesgauss.inference.sites import Draws, label_group

_STEPS_PER_CALL = 25  # between updates of the progress bar, and checks for an interrupt
_RECORDED_FIELDS = (
    "accept_prob",
    "adapt_state.step_size",
    "diverging",
    "energy",
    "num_steps",
    "potential_energy",
    "z",
)

type _Record = dict[str, Array]
type _SiteShapes = tuple[tuple[str, tuple[int, ...]], ...]


def _create_origin(data: ModelData) -> dict[str, Array]:
    """Return zero in the sampler's coordinates, site by site."""
    model = handlers.substitute(
        handlers.seed(MODELS[data.model], 0), substitute_fn=init_to_feasible
    )
    sites = handlers.trace(model).get_trace(data)
    return {
        name: jnp.zeros(biject_to(site["fn"].support).inverse_shape(site["value"].shape))
        for name, site in sites.items()
        if site["type"] == "sample" and not site["is_observed"]
    }


@lru_cache(MAX_PROGRAMS)
def _trace_site_shapes(signature: tuple) -> _SiteShapes:
    """Return the shapes of the sampler's coordinates for data of ``signature``, by tracing."""
    structure, leaves = signature
    data = structure.unflatten(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    with enable_float64():
        # A new function, or JAX would keep its trace for as long as this module exists.
        origin = jax.eval_shape(lambda data: _create_origin(data), data)
    return tuple((name, site.shape) for name, site in origin.items())


def _create_kernel(
    potential: Callable[[Array], Array], size: int, warmup: int, target_accept: float, seed: int
) -> tuple[HMCState, Callable[[HMCState], HMCState]]:
    """Return a chain's first state, dispersed more widely than the posterior, and its step."""
    start, step = hmc(potential)
    position_key, key = jax.random.split(jax.random.key(seed))
    position = jax.random.uniform(position_key, (size,), minval=-2, maxval=2)
    options = {"target_accept_prob": target_accept, "trajectory_length": None, "rng_key": key}
    return start(position, warmup, **options), step


def _record_state(state: HMCState) -> _Record:
    return {name: attrgetter(name)(state) for name in _RECORDED_FIELDS}


def _advance_chain(
    warmup: int,
    shapes: _SiteShapes,
    data: ModelData,
    target_accept: float,
    seed: int,
    state: HMCState,
    step_count: int,
) -> tuple[HMCState, _Record, _Record]:
    """Take up to ``_STEPS_PER_CALL`` steps of one chain, initialising a ``state`` at step zero.

    Return the last state, and the sample sites and recorded fields of every step.
    """
    model = MODELS[data.model]
    origin, split = ravel_pytree({name: jnp.zeros(shape) for name, shape in shapes})
    # Jitted so that the model is traced and differentiated once, though NUTS calls it twice.
    potential = jax.jit(lambda z: potential_energy(model, (data,), {}, split(z)))
    initial, step = _create_kernel(potential, len(origin), warmup, target_accept, seed)
    state = jax.tree.map(partial(jax.lax.select, state.i == 0), initial, state)

    def take_step(i: Array, carry: tuple[HMCState, _Record]) -> tuple[HMCState, _Record]:
        state = step(carry[0])
        return state, jax.tree.map(lambda out, x: out.at[i].set(x), carry[1], _record_state(state))

    def constrain_position(z: Float[jax.Array, " size"]) -> _Record:
        return constrain_fn(model, (data,), {}, split(z))

    empty = jax.tree.map(
        lambda x: jnp.zeros((_STEPS_PER_CALL, *x.shape), x.dtype), _record_state(state)
    )
    state, fields = jax.lax.fori_loop(0, step_count, take_step, (state, empty))
    return state, jax.lax.map(constrain_position, fields["z"]), fields


@lru_cache(MAX_PROGRAMS)
def _create_empty_state(size: int) -> HMCState:
    """Return a state of the right shapes, without compiling anything."""

    def create_zeros(template: jax.ShapeDtypeStruct) -> np.ndarray | Array:
        is_key = jnp.issubdtype(template.dtype, jax.dtypes.prng_key)
        return jax.random.key(0) if is_key else np.zeros(template.shape, template.dtype)

    with enable_float64():
        return jax.tree.map(
            create_zeros, jax.eval_shape(lambda: _create_kernel(jnp.sum, size, 1, 0.8, 0)[0])
        )


def run_nuts(
    data: ModelData,
    chains: int,
    draws: int,
    warmup: int,
    target_accept: float,
    seed: int,
    progress_bar: bool,
) -> Draws:
    """Run the chains concurrently on threads. Every array of the result begins with (chain, draw).

    The sampler's coordinates are under ("position", "z").
    """
    data = dataclasses.replace(data, source=None)  # names must not cause a compilation
    device_data = copy_to_device(data)
    shapes = _trace_site_shapes(get_signature(device_data))
    kernel = Kernel(_advance_chain, (warmup, shapes))
    states = [_create_empty_state(sum(math.prod(shape) for _, shape in shapes))] * chains
    seeds = np.random.SeedSequence(seed).generate_state(chains).tolist()

    def advance_chain(step_count: int, keep_draws: bool, chain: int) -> Draws:
        states[chain], *records = run_on_device(
            kernel, device_data, target_accept, seeds[chain], states[chain], step_count
        )
        sites, fields = jax.tree.map(lambda x: np.asarray(x)[:step_count], records)
        if not keep_draws:
            return {}
        return {
            ("position", "z"): fields.pop("z"),
            **convert_draws(relabel_components(sites, data), data),
            **label_group("sample_stats", convert_sample_stats(fields)),
        }

    run: Draws = {}
    with tqdm(total=warmup + draws, desc="Compiling", disable=not progress_bar) as bar:
        advance_chain(0, False, 0)  # compile once, before the threads start
        for start in (*range(-warmup, 0, _STEPS_PER_CALL), *range(0, draws, _STEPS_PER_CALL)):
            step_count = min(_STEPS_PER_CALL, -start if start < 0 else draws - start)
            parts = run_tasks(partial(advance_chain, step_count, start >= 0), range(chains))
            bar.set_description("Warming up" if start < 0 else "Sampling", refresh=False)
            bar.update(step_count)
            for key, value in parts[0].items():
                if key not in run:
                    run[key] = np.empty((chains, draws, *value.shape[1:]), value.dtype)
                run[key][:, start : start + step_count] = [part[key] for part in parts]
    return run
