"""Compiled programs, of which a bounded number is kept, and transfers to and from devices."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial, wraps
from typing import Any, NamedTuple

import numpy as np

from bayesgauss.backend import Array, is_jax_array, load_jax_backend, map_leaves

type Signature = tuple[Any, tuple[Any, ...]]  # a pytree's structure, and the types of its leaves

MAX_PROGRAMS = 64  # each holds megabytes and memory maps, of which Linux allows 65,530
_was_jax_running_before_fork = False
_is_forked_from_jax = False


def _is_jax_running() -> bool:
    """Return whether JAX has started its runtime and threads, which importing it does not do.

    JAX has no public query for this, but refuses to change its device count from then on.
    """
    if (jax := sys.modules.get("jax")) is None:
        return False
    device_count = jax.config.jax_num_cpu_devices
    try:
        jax.config.update("jax_num_cpu_devices", -abs(device_count) - 1)  # negative: the default
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", device_count)
    return False


def _record_parent_state() -> None:
    global _was_jax_running_before_fork
    _was_jax_running_before_fork = _is_forked_from_jax or _is_jax_running()


def _record_fork() -> None:
    global _is_forked_from_jax
    _is_forked_from_jax = _was_jax_running_before_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_parent_state, after_in_child=_record_fork)


def can_compile() -> bool:
    """Return False in a forked child of a process that ran JAX, whose threads it lacks."""
    return not _is_forked_from_jax


class Kernel(NamedTuple):
    """A function with its leading arguments, which are part of the compiled program."""

    function: Callable[..., Any]
    static: tuple[Hashable, ...] = ()

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*self.static, *arguments)


@contextmanager
def allow_rank_promotion() -> Iterator[None]:
    """Broadcast as NumPy does in this thread, since the formulas serve both backends."""
    import jax

    with jax.numpy_rank_promotion("allow"):
        yield


@contextmanager
def enable_float64() -> Iterator[None]:
    """Enable float64, and NumPy's broadcasting, in this thread only."""
    import jax

    load_jax_backend()
    with jax.enable_x64(True), allow_rank_promotion():
        yield


@lru_cache(MAX_PROGRAMS)
def compile_kernel(
    kernel: Kernel, *signatures: Signature, chunked: bool = False
) -> Callable[..., Any]:
    """Return ``kernel`` under ``jit``. If ``chunked``, ``signatures`` has one for each argument.

    JAX's caches refer weakly to the function, so a program is freed once it is evicted here.
    """
    import jax

    def run_kernel(*arguments: Any) -> Any:
        return kernel(*arguments)

    program = jax.jit(run_kernel)
    return _compile_serial_program(program, signatures) if chunked else program


def _compile_serial_program(program: Any, signatures: tuple[Signature, ...]) -> Any:
    """Compile ahead of time, so that the program runs even while its caller is being traced.

    Chunks already run on several threads, and dividing their loops too costs up to 28% more CPU
    time. XLA has no public switch for that, so this alone depends on the name of its pass.
    """
    import jax

    lowered = program.lower(*(jax.tree.unflatten(*signature) for signature in signatures))
    return lowered.compile({"xla_disable_hlo_passes": "cpu-parallel-task-assigner"})


def get_signature(tree: Any) -> Signature:
    import jax

    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(jax.typeof, leaves))


class Operand:
    """A pytree of NumPy arrays, with its copy on JAX's default device once that is needed."""

    def __init__(self, tree: Any) -> None:
        self.host = tree
        self.empty_results: dict[Kernel, np.ndarray] = {}  # which give each output's shape

    @cached_property
    def device(self) -> Any:
        return copy_to_device(self.host)

    @cached_property
    def signature(self) -> Signature:
        return get_signature(self.device)


def _copy_leaves_to_device(leaves: list[Any]) -> list[Any]:
    import jax

    # JAX remembers the precision in which it first saw an array, so it gets new views.
    on_host = [np.asarray(leaf).view() for leaf in leaves if not is_jax_array(leaf)]
    copies = iter(jax.device_put(on_host) if on_host else ())
    return [leaf if is_jax_array(leaf) else next(copies) for leaf in leaves]


def copy_to_device(tree: Any) -> Any:
    import jax

    with enable_float64(), jax.ensure_compile_time_eval():  # the copy outlives a caller's trace
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, _copy_leaves_to_device(leaves))


def copy_to_host(tree: Any) -> Any:
    return map_leaves(lambda x: sys.modules["jax"].device_get(x) if is_jax_array(x) else x, tree)


def run_on_device(kernel: Kernel, *arguments: Any) -> Any:
    """Run ``kernel`` compiled, with float64 enabled and only explicit transfers."""
    if not can_compile():
        raise RuntimeError(
            "JAX cannot run in a process that was forked after JAX had started. Start workers "
            "with the 'spawn' method, or with 'forkserver' and no JAX computation at import time."
        )
    import jax

    with enable_float64():
        leaves, structure = jax.tree.flatten(arguments)
        for leaf in leaves:
            if is_jax_array(leaf) and jax.typeof(leaf).sharding.mesh.explicit_axes:
                return _run_on_explicit_mesh(kernel, arguments, leaf.sharding.mesh)
        leaves = _copy_leaves_to_device(leaves)
        signature = structure, tuple(map(jax.typeof, leaves))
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
