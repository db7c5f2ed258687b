"""Array operations for NumPy and for JAX, so that the maths is written once.

``xp = get_backend(*arrays)`` is NumPy's or JAX's namespace, extended by the operations of
``Backend``. JAX is imported only when a JAX array arrives or a kernel is compiled.
"""

import sys
from functools import cache
from typing import cast

import numpy as np

from bayesgauss.backend.numpy_backend import NUMPY
from bayesgauss.backend.protocol import Array, Backend, Scalar
from bayesgauss.backend.pytree import (
    map_leaves,
    pytree,
    register_pytrees,
    static,
)

__all__ = [
    "NUMPY",
    "Array",
    "Backend",
    "Scalar",
    "get_backend",
    "is_jax_array",
    "load_jax_backend",
    "map_leaves",
    "pytree",
    "register_pytrees",
    "static",
]


def is_jax_array(value: object) -> bool:
    """Return whether ``value`` is a JAX array or tracer."""
    if type(value) is np.ndarray:
        return False
    # Another thread may be part of the way through importing JAX.
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


@cache
def load_jax_backend() -> Backend:
    from bayesgauss.backend.jax_backend import JaxBackend

    register_pytrees()
    return cast(Backend, JaxBackend())  # its operations also accept NumPy arrays


def get_backend(*arrays: Array | float | None) -> Backend:
    """Return JAX's operations if any of ``arrays`` belongs to JAX, and otherwise NumPy's."""
    for array in arrays:
        if type(array) is not np.ndarray and is_jax_array(array):
            return load_jax_backend()
    return NUMPY
