"""Compiled programs, of which a bounded number is kept, and transfers to and from devices."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache, partial, wraps
from typing import Any, NamedTuple

import numpy as np

from bayesgauss.backend import Array, is_jax_array, load_jax_backend, map_leaves

MAX_PROGRAMS = 64  # each holds megabytes and memory maps, of which Linux allows 65,530
_CPU_OPTIONS = {
    # XLA would split a program in 32 to compile it in parallel, which is slower for ours.
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_prefer_vector_width": 512,
}
# Chunks already run on several threads, and dividing each of their loops only adds waiting.
_CHUNK_OPTIONS = _CPU_OPTIONS | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_is_forked_from_jax = False


def _record_fork() -> None:
    global _is_forked_from_jax
    _is_forked_from_jax = "jax" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def can_compile() -> bool:
    """Return False in a forked child of a process with JAX, where JAX's threads do not exist."""
    return not _is_forked_from_jax


class Kernel(NamedTuple):
    """A function with its leading arguments, which are part of the compiled program."""

    function: Callable[..., Any]
    static: tuple[Hashable, ...] = ()

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*self.static, *arguments)


def enable_float64() -> AbstractContextManager[Any]:
    """Enable float64 in this thread only."""
    import jax

    load_jax_backend()
    return jax.enable_x64(True)


@lru_cache(MAX_PROGRAMS)
def compile_kernel(
    kernel: Kernel, signature: Hashable, chunked: bool = False
) -> Callable[..., Any]:
    """Return ``kernel`` under ``jit``, for arguments whose shapes ``signature`` identifies.

    JAX's caches refer weakly to the function, so a program is freed once it is evicted here.
    """
    import jax

    def run_kernel(*arguments: Any) -> Any:
        return kernel(*arguments)

    options = _CHUNK_OPTIONS if chunked else _CPU_OPTIONS
    return jax.jit(run_kernel, compiler_options=options if jax.default_backend() == "cpu" else None)


def get_signature(tree: Any) -> Hashable:
    import jax

    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(leaf.aval for leaf in leaves)


class Operand:
    """A pytree of NumPy arrays, with its copy on JAX's default device once that is needed."""

    def __init__(self, tree: Any) -> None:
        self.host = tree
        self.empty_results: dict[Kernel, np.ndarray] = {}  # which give each output's shape

    @cached_property
    def device(self) -> Any:
        return copy_to_device(self.host)

    @cached_property
    def signature(self) -> Hashable:
        return get_signature(self.device)


def _copy_leaves_to_device(leaves: list[Any]) -> list[Array]:
    import jax

    # JAX remembers the precision in which it first saw an array, so it gets new views.
    on_host = [np.asarray(leaf).view() for leaf in leaves if not is_jax_array(leaf)]
    copies = iter(jax.device_put(on_host) if on_host else ())
    return [leaf if is_jax_array(leaf) else next(copies) for leaf in leaves]


def copy_to_device(tree: Any) -> Any:
    import jax

    with enable_float64():
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, _copy_leaves_to_device(leaves))


def copy_to_host(tree: Any) -> Any:
    return map_leaves(lambda x: sys.modules["jax"].device_get(x) if is_jax_array(x) else x, tree)


def run_on_device(kernel: Kernel, *arguments: Any) -> Any:
    """Run ``kernel`` compiled, with float64 enabled and only explicit transfers."""
    if not can_compile():
        raise RuntimeError(
            "JAX arrays cannot be used in a forked process. Pass NumPy arrays, or start workers "
            "with the 'spawn' or 'forkserver' method."
        )
    import jax

    with enable_float64():
        leaves, structure = jax.tree.flatten(arguments)
        for leaf in leaves:
            if is_jax_array(leaf) and leaf.aval.sharding.mesh.explicit_axes:
                return _run_on_explicit_mesh(kernel, arguments, leaf.sharding.mesh)
        leaves = _copy_leaves_to_device(leaves)
        signature = structure, tuple(leaf.aval for leaf in leaves)
        return compile_kernel(kernel, signature)(*jax.tree.unflatten(structure, leaves))


def _run_on_explicit_mesh(kernel: Kernel, arguments: tuple, explicit: Any) -> Any:
    """Let XLA shard the kernel's gathers and sorts, for which explicit axes need annotations."""
    import jax

    def move_to_mesh(mesh: Any, array: Array) -> Array:
        spec = getattr(getattr(array, "sharding", None), "spec", None)
        return array if spec is None else jax.device_put(array, jax.NamedSharding(mesh, spec))

    automatic = jax.sharding.Mesh(explicit.devices, explicit.axis_names)
    with jax.set_mesh(automatic):
        result = run_on_device(kernel, *jax.tree.map(partial(move_to_mesh, automatic), arguments))
        return jax.tree.map(partial(move_to_mesh, explicit), result)


def _bind_keywords(function: Callable[..., Any], keywords: tuple, *arguments: Any) -> Any:
    return function(*arguments, **dict(keywords))


def device_kernel(function: Callable[..., Any], to_host: bool = False) -> Callable[..., Any]:
    """Decorate ``function(X, ...)`` to run compiled if ``X`` is a JAX array, and else eagerly.

    Keyword arguments are part of the compiled program. The result stays on the device.
    """

    @wraps(function)
    def run_kernel(X: Array, *arguments: Any, **static: Hashable) -> Any:
        if not is_jax_array(X):
            return function(X, *arguments, **static)
        kernel = Kernel(_bind_keywords, (function, tuple(static.items())))
        result = run_on_device(kernel, X, *arguments)
        return copy_to_host(result) if to_host else result

    return run_kernel


# For results that the host needs: statistics, indices, scores and sampled rows.
device_reduction = partial(device_kernel, to_host=True)


def match_array_type(array: np.ndarray, template: Any) -> Array:
    """Return ``array`` as a JAX array if ``template`` is one and JAX has such a dtype."""
    is_convertible = is_jax_array(template) and array.dtype.kind in "biuf"
    if is_convertible and array.dtype.kind in "iu":
        is_convertible = (
            np.abs(array).max(initial=0) < 2**31 or sys.modules["jax"].config.jax_enable_x64
        )
    return sys.modules["jax"].device_put(array) if is_convertible else array
