"""BLAS's triangular product, called so that other threads can run meanwhile.

NumPy has none, and ``scipy.linalg.blas`` holds the interpreter lock. SciPy's Cython interface
exports the same routines as C function pointers, which ``ctypes`` calls without the lock.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from jaxtyping import Float
from scipy.linalg import cython_blas


@cache
def _load_routine(name: str) -> Callable[..., None]:
    capsule = cython_blas.__pyx_capi__[name]
    api = ctypes.pythonapi
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get_pointer(("PyCapsule_GetPointer", api))(capsule, get_name(capsule))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 11)(address)


def multiply_lower_in_place(
    lower: Float[np.ndarray, "D D"], rows: Float[np.ndarray, "N D"]
) -> None:
    """Overwrite C-contiguous float32 or float64 ``rows`` with ``rows @ lower.T``."""
    name, scalar = {"f": ("strmm", ctypes.c_float), "d": ("dtrmm", ctypes.c_double)}[
        rows.dtype.char
    ]
    lower = np.ascontiguousarray(lower, rows.dtype)
    if not rows.flags.carray or lower.shape != 2 * rows.shape[1:]:
        raise ValueError(f"Expected contiguous rows for a {lower.shape} matrix, got {rows.shape}.")
    row_count, size = (ctypes.byref(ctypes.c_int(length)) for length in rows.shape)
    # BLAS is column-major, so it sees an upper triangle, and one row in each column.
    _load_routine(name)(
        *(b"L", b"U", b"T", b"N", size, row_count, ctypes.byref(scalar(1))),
        *(lower.ctypes.data, size, rows.ctypes.data, size),
    )
