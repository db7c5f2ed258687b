"""Array operations for NumPy and for JAX, so that the maths is written once.

``xp = get_backend(*arrays)`` is NumPy's or JAX's namespace, extended by the operations of
``NumpyBackend``. JAX is imported only when a JAX array arrives or a kernel is compiled.
"""

import sys
from functools import cache
from typing import Any

from bayesgauss.backend.numpy_backend import NUMPY
from bayesgauss.backend.protocol import Array
from bayesgauss.backend.pytree import (
    map_leaves,
    pytree,
    register_if_jax_is_imported,
    register_pytrees,
    static,
)

__all__ = [
    "NUMPY",
    "Array",
    "get_backend",
    "is_jax_array",
    "load_jax_backend",
    "map_leaves",
    "pytree",
    "register_if_jax_is_imported",
    "register_pytrees",
    "static",
]


def is_jax_array(value: object) -> bool:
    """Return whether ``value`` is a JAX array or tracer."""
    if type(value) is NUMPY.ndarray:
        return False
    # Another thread may be part of the way through importing JAX.
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


@cache
def load_jax_backend() -> Any:
    from bayesgauss.backend.jax_backend import JaxBackend

    register_pytrees()
    return JaxBackend()


def get_backend(*arrays: Array) -> Any:
    """Return JAX's operations if any of ``arrays`` belongs to JAX, and otherwise NumPy's."""
    for array in arrays:
        if type(array) is not NUMPY.ndarray and is_jax_array(array):
            return load_jax_backend()
    return NUMPY
