"""BLAS's triangular product, called so that other threads can run meanwhile.

NumPy has none, and ``scipy.linalg.blas`` holds the interpreter lock. SciPy's Cython interface
exports the same routines as C function pointers, which ``ctypes`` calls without the lock.
Without it, scoring few classes of many float32 features takes about 20% longer.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from jaxtyping import Float
from scipy import LowLevelCallable
from scipy.linalg import cython_blas


@cache
def _load_routine(name: str) -> Callable[..., None]:
    routine = LowLevelCallable.from_cython(cython_blas, name)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    address = get_pointer(routine.function, routine.signature.encode())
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
