"""The backend's operations in NumPy and BLAS. ``Backend`` documents them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Integer, Shaped
from scipy import special
from scipy.linalg import lapack

from bayesgauss.backend.blas import multiply_lower_in_place
from bayesgauss.backend.protocol import Array, Backend

_SMALL_MATRIX_SIZE = 24  # up to here, one batched NumPy call beats LAPACK calls from Python
_CACHED_ELEMENT_COUNT = 2**16  # whitened values that stay in a core's cache
_MIN_BAND_ROWS = 32  # with fewer, copying the bands costs more than skipping their zeros saves
_MIN_BAND_SCORES = 2**10
_MIN_BAND_ELEMENTS = 2**15  # whitened values that repay the calls for one band
_MIN_BAND_SIZE = 20
_MIN_TRIANGULAR_WORK = 2**22  # multiplications that repay a call for each class
_MIN_LOOP_ELEMENTS = 512  # NumPy is slow where its innermost loop is shorter
_MAX_BAND_FEATURES = {4: 96, 8: 384}  # by item size; with more, BLAS's triangular product is faster


def split_bands(feature_count: int, band_count: int) -> list[tuple[int, int]]:
    """Split a triangular matrix's rows into bands, whose products skip the zeros to their right."""
    return list(pairwise(feature_count * band // band_count for band in range(band_count + 1)))


def invert_permutation(order: Integer[np.ndarray, " N"]) -> Integer[np.ndarray, " N"]:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse


class NumpyBackend:
    max_sweep_size = 8
    digamma = staticmethod(special.digamma)
    ndtr = staticmethod(special.ndtr)

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, getattr(np, name))
        return getattr(self, name)

    def stop_gradient(self, value: Array) -> Array:
        return value

    def mask_upper_gradient(self, lower: Float[Array, "C D D"]) -> Float[Array, "C D D"]:
        return lower

    def cond[T](
        self, predicate: Bool[Array, ""] | np.bool, if_true: Callable[[], T], default: T
    ) -> T:
        return if_true() if predicate else default

    def is_known_true(self, predicate: Bool[Array, "..."]) -> bool:
        return bool(predicate.all())

    def fold[T](self, step: Callable[[int | Array, T], T], step_count: int, state: T) -> T:
        for index in range(step_count):
            state = step(index, state)
        return state

    def map(self, function: Callable[..., tuple], *stacks: Array) -> tuple:
        results = [function(*items) for items in zip(*stacks, strict=True)]
        return tuple(np.stack(parts) for parts in zip(*results, strict=True))

    def map_components(
        self, function: Callable[..., Array], element_count: int, *stacks: Array
    ) -> Array:
        return function(*stacks)  # NumPy's kernels split their work themselves

    def set_at(self, array: Array, index: Any, values: Array | float) -> Array:
        array[index] = values
        return array

    def find_true_columns(self, mask: Bool[Array, "N D"], count: int) -> Integer[Array, "N count"]:
        return np.argsort(~mask, axis=1, kind="stable")[:, :count]

    def sum_outer_products(self, a: Float[Array, "I N"], b: Float[Array, "J N"]) -> Array:
        return a @ b.T

    def transpose_rows(self, X: Shaped[Array, "N D"]) -> Shaped[Array, "D N"]:
        return np.ascontiguousarray(X.T)

    def find_extremes(
        self, X: Float[Array, "N D"]
    ) -> tuple[Float[Array, " D"], Float[Array, " D"]]:
        run = max(1, min(_MIN_LOOP_ELEMENTS // X.shape[1], math.isqrt(len(X))))
        stop = len(X) // run * run
        runs = X[:stop].reshape(-1, run * X.shape[1])
        minimum, maximum = (
            reduce(np.concatenate([reduce(runs).reshape(run, -1), X[stop:]]))
            for reduce in (np.minimum.reduce, np.maximum.reduce)
        )
        return minimum, maximum

    def subtract_max(self, scores: Float[Array, "K N"]) -> tuple[Array, Array]:
        largest = scores.max(0)
        return largest, scores - largest

    def reduce_segments(self, name: str, values: Array, segment: Array, count: int) -> Array:
        starts = np.searchsorted(segment, np.arange(count + 1))
        operation = np.add if name == "sum" else np.maximum
        if values.size < _MIN_LOOP_ELEMENTS:  # reduceat saves calls, but is slow for each element
            return operation.reduceat(values, starts[:-1])
        result = np.empty((count, *values.shape[1:]), values.dtype)
        for index, (start, stop) in enumerate(pairwise(starts.tolist())):
            operation.reduce(values[start:stop], out=result[index, ...])
        return result

    def sum_by_index(
        self, index: Integer[Array, " N"], values: Float[Array, " N"], count: int
    ) -> Array:
        return np.bincount(index, values, count)

    def multiply_by_index(
        self,
        matrices: Float[Array, "C I J"],
        index: Integer[Array, " N"],
        vectors: Float[Array, "N J"],
    ) -> Float[Array, "N I"]:
        order = np.argsort(index)
        starts = np.searchsorted(index[order], np.arange(len(matrices) + 1)).tolist()
        vectors = vectors.take(order, axis=0)
        products = np.empty((len(index), matrices.shape[1]))
        for matrix, (start, stop) in zip(matrices, pairwise(starts), strict=True):
            np.matmul(vectors[start:stop], matrix.T, out=products[start:stop])
        return products.take(invert_permutation(order), axis=0)

    def eigh(self, matrices: Float[Array, "C D D"]) -> tuple[Array, Array]:
        result = np.linalg.eigh(np.nan_to_num(matrices))
        return result.eigenvalues, result.eigenvectors

    def invert_cholesky(self, matrices: Float[Array, "C D D"]) -> Float[Array, "C D D"]:
        if matrices.shape[-1] <= _SMALL_MATRIX_SIZE:
            with suppress(np.linalg.LinAlgError):
                return self.invert_lower(np.linalg.cholesky(matrices))
        inverse = np.array(matrices, np.float64, order="C")
        for matrix in inverse:
            if lapack.dpotrf(matrix.T, overwrite_a=True)[1]:
                matrix[:] = np.nan
            lapack.dtrtri(matrix.T, overwrite_c=True)
        return inverse

    def invert_lower(self, lower: Float[Array, "C D D"]) -> Float[Array, "C D D"]:
        if lower.shape[-1] <= _SMALL_MATRIX_SIZE:
            # An upper triangle needs no pivoting, so this is back substitution.
            return np.ascontiguousarray(np.linalg.inv(lower.mT).mT)
        inverse = np.array(lower, np.float64, order="C")
        for matrix in inverse:  # LAPACK is column-major, so it sees upper triangles
            lapack.dtrtri(matrix.T, overwrite_c=True)
        return inverse

    def apply_in_place(self, name: str, values: Array, *arguments: float) -> Array:
        return getattr(np, name)(values, *arguments, out=values)

    def compute_arcsinh(self, values: Array) -> Array:
        size = np.abs(values)
        if values.size < _MIN_LOOP_ELEMENTS or (size > np.finfo(size.dtype).max ** 0.5 / 2).any():
            return np.arcsinh(values)
        # log(|x| + sqrt(x² + 1)) takes half the time of the C library's asinh.
        result = np.square(size)
        result += 1
        np.sqrt(result, out=result)
        result += size
        np.log(result, out=result)
        return np.copysign(result, values, out=result)

    def compute_monomials(self, X: Float[Array, "N D"]) -> Float[Array, "T N"]:
        size = X.shape[1] + 1
        factors = np.ones((size, len(X)), X.dtype)
        factors[1:] = X.T
        monomials = np.empty((size * (size + 1) // 2, len(X)), X.dtype)
        for index, factor in enumerate(factors):
            start = index * (index + 1) // 2
            np.multiply(factors[: index + 1], factor, out=monomials[start : start + index + 1])
        return monomials

    def compute_triangular_distances(
        self, whitener: Float[Array, "K D D"], offset: Float[Array, "K D"], X: Float[Array, "N D"]
    ) -> Float[Array, "K N"]:
        row_count, feature_count = X.shape
        if row_count >= _MIN_BAND_ROWS and row_count * len(offset) >= _MIN_BAND_SCORES:
            is_short = row_count < 256 and feature_count <= 256
            if is_short or feature_count <= _MAX_BAND_FEATURES[X.itemsize]:
                return _compute_distances_in_bands(whitener, offset, X)
        if row_count >= 8 and row_count * feature_count**2 >= _MIN_TRIANGULAR_WORK:
            return _compute_distances_by_class(whitener, offset, X)
        stacked = whitener.reshape(-1, feature_count)
        # A matrix product first repacks the whiteners, which takes as long as several rows do.
        whitened = np.matvec(stacked, X) if row_count <= 4 else X @ stacked.T
        whitened -= offset.ravel()
        whitened = whitened.reshape(row_count, *offset.shape)
        return np.ascontiguousarray(np.vecdot(whitened, whitened).T)

    def compute_diagonal_distances(
        self, scale: Float[Array, "K D"], offset: Float[Array, "K D"], X: Float[Array, "N D"]
    ) -> Float[Array, "K N"]:
        columns = self.transpose_rows(X)
        total = np.empty((len(offset), len(X)), X.dtype)
        for classes in _split_classes(len(offset), X.size):
            whitened = scale[classes, :, None] * columns
            whitened -= offset[classes, :, None]
            np.einsum("kdn,kdn->kn", whitened, whitened, out=total[classes])
        return total


def _split_classes(class_count: int, element_count: int, multiple: int = 1) -> Iterator[slice]:
    """Split classes of ``element_count`` whitened values each into sets that fit the cache."""
    step = max(1, multiple * _CACHED_ELEMENT_COUNT // max(1, element_count))
    return (slice(first, first + step) for first in range(0, class_count, step))


def _compute_distances_in_bands(whitener: Array, offset: Array, X: Array) -> Array:
    """Multiply by a band of rows of many whiteners at once, skipping the zeros to its right."""
    class_count, feature_count = offset.shape
    row_count = len(X)
    rows = np.empty_like(X, shape=(row_count, 1 + feature_count))  # in the memory order of X
    rows[:, 0] = -1
    rows[:, 1:] = X  # so that the product subtracts the offset
    total = np.zeros((class_count, row_count), X.dtype)
    band_count = min(
        feature_count // _MIN_BAND_SIZE + 1, total.size * feature_count // _MIN_BAND_ELEMENTS
    )
    # Long products are bound by arithmetic, and gain more from fewer calls than from the cache.
    multiple = 2 if band_count > 1 else 1
    for start, stop in split_bands(feature_count, max(1, band_count)):
        for classes in _split_classes(class_count, row_count * (stop - start), multiple):
            parts = offset[classes, start:stop, None], whitener[classes, start:stop, :stop]
            whitened = np.concatenate(parts, 2).reshape(-1, 1 + stop) @ rows.T[: 1 + stop]
            whitened = whitened.reshape(-1, stop - start, row_count)
            total[classes] += np.einsum("kdn,kdn->kn", whitened, whitened)
    return total


def _compute_distances_by_class(whitener: Array, offset: Array, X: Array) -> Array:
    total = np.empty((len(offset), len(X)), X.dtype)
    whitened = np.empty(X.shape, X.dtype)
    for index in range(len(offset)):
        whitened[:] = X
        multiply_lower_in_place(whitener[index], whitened)
        whitened -= offset[index]
        np.vecdot(whitened, whitened, out=total[index])
    return total


NUMPY: Backend = NumpyBackend()
