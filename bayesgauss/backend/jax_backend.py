"""The backend's operations in JAX, with every workaround that XLA needs.

``Backend`` documents what each operation computes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float, Integer, Shaped

from bayesgauss.backend.numpy_backend import split_bands

_MIN_LOOP_ROWS = 32  # below this, a loop's overhead outweighs what it saves
_MAX_UNROLLED_FEATURES = 4  # up to here a fused loop beats a matrix product
_FEATURES_PER_PASS = 8  # features that one pass adds to the running distances
_MAX_CACHED_ELEMENTS = 2**22  # a larger temporary costs more in page faults than in arithmetic
_MAX_STACKED_FEATURES = 96  # up to here all classes share each matrix product


@jax.custom_jvp
def _mask_upper_gradient(lower: Array) -> Array:
    return lower


_mask_upper_gradient.defjvps(lambda tangent, *_: jnp.tril(tangent))


def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _has_fewer_rows(X: Array, row_count: int) -> bool:
    """Return False for a symbolic row count, which ``jax.export`` cannot compare."""
    return isinstance(X.shape[0], int) and X.shape[0] < row_count


def _apply_sequentially(function: Callable[[Array], Any], matrices: Array) -> Any:
    """Apply a LAPACK routine to each matrix of a stack.

    Given the whole stack, JAX divides it among its CPU threads and blocks one of them waiting.
    Two such calls at once, as from two threads, can then deadlock.
    """
    if matrices.shape[0] == 1 or not _is_cpu():
        return jax.vmap(function)(matrices)
    return lax.map(function, matrices)


def _invert_lower(lower: Array) -> Array:
    return solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True)


class JaxBackend:
    max_sweep_size = 32
    digamma = staticmethod(jax.scipy.special.digamma)
    ndtr = staticmethod(jax.scipy.special.ndtr)
    stop_gradient = staticmethod(lax.stop_gradient)
    mask_upper_gradient = staticmethod(_mask_upper_gradient)
    # Accelerators default to fewer bits.
    einsum = staticmethod(partial(jnp.einsum, precision="highest"))
    matmul = staticmethod(partial(jnp.matmul, precision="highest"))

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def cond[T](self, predicate: Bool[Array, ""], if_true: Callable[[], T], default: T) -> T:
        return lax.cond(predicate, if_true, lambda: default)

    def is_known_true(self, predicate: Bool[Array, "..."]) -> bool:
        return False

    def fold[T](self, step: Callable[[Array, T], T], step_count: int, state: T) -> T:
        return lax.fori_loop(0, step_count, step, state)

    def map(self, function: Callable[..., tuple], *stacks: Array) -> tuple:
        return lax.map(lambda items: function(*items), stacks)

    def map_components(
        self, function: Callable[..., Array], element_count: int, *stacks: Array
    ) -> Array:
        is_large = isinstance(element_count, int) and element_count > _MAX_CACHED_ELEMENTS
        if not (is_large and _is_cpu()):
            return function(*stacks)
        return lax.map(lambda items: function(*(item[None] for item in items))[0], stacks)

    def set_at(self, array: Array, index: Any, values: Array) -> Array:
        return jnp.asarray(array).at[index].set(values)

    def find_true_columns(self, mask: Bool[Array, "N D"], count: int) -> Integer[Array, "N count"]:
        return lax.top_k(mask.astype(jnp.float32), count)[1]

    def sum_outer_products(self, a: Float[Array, "I N"], b: Float[Array, "J N"]) -> Array:
        sharding = jax.typeof(a).sharding  # an explicit mesh axis needs the output's sharding
        replicated = sharding.update(spec=jax.P()) if any(sharding.spec) else None
        return self.einsum("in,jn->ij", a, b, out_sharding=replicated)

    def transpose_rows(self, X: Shaped[Array, "N D"]) -> Shaped[Array, "D N"]:
        if not _is_cpu() or not jnp.issubdtype(X.dtype, jnp.floating):
            return X.T
        # XLA would fuse a bare transpose into each use and read with a stride, but not a division.
        return X.T / lax.optimization_barrier(jnp.ones_like(X.T))

    def find_extremes(
        self, X: Float[Array, "N D"]
    ) -> tuple[Float[Array, " D"], Float[Array, " D"]]:
        return X.min(0), X.max(0)

    def subtract_max(self, scores: Float[Array, "K N"]) -> tuple[Array, Array]:
        largest = lax.stop_gradient(scores.max(0))
        # XLA may compute a score twice, rounding differently, and exp of the difference could
        # overflow for an extreme row. So scores within rounding error of the largest are ties.
        ulp = jnp.finfo(scores.dtype).eps * jnp.abs(largest)
        tie_tolerance = jnp.where(ulp > 1 / 16, 1024 * ulp, 0)
        return largest, jnp.where(jnp.abs(scores - largest) < tie_tolerance, 0, scores - largest)

    def reduce_segments(self, name: str, values: Array, segment: Array, count: int) -> Array:
        reduce_by_segment = jax.ops.segment_sum if name == "sum" else jax.ops.segment_max
        return reduce_by_segment(values, segment, count, indices_are_sorted=True)

    def sum_by_index(
        self, index: Integer[Array, " N"], values: Float[Array, " N"], count: int
    ) -> Array:
        return jax.ops.segment_sum(values, index, count)

    def multiply_by_index(
        self,
        matrices: Float[Array, "C I J"],
        index: Integer[Array, " N"],
        vectors: Float[Array, "N J"],
    ) -> Float[Array, "N I"]:
        return lax.map(
            lambda row: self.matmul(matrices[row[0]], row[1]),
            (index, vectors),
            batch_size=max(1, 2**17 // matrices[0].size),
        )

    def eigh(self, matrices: Float[Array, "C D D"]) -> tuple[Array, Array]:
        return _apply_sequentially(partial(jnp.linalg.eigh, symmetrize_input=False), matrices)

    def invert_cholesky(self, matrices: Float[Array, "C D D"]) -> Float[Array, "C D D"]:
        factorize = partial(lax.linalg.cholesky, symmetrize_input=False)
        return _apply_sequentially(lambda matrix: _invert_lower(factorize(matrix)), matrices)

    def invert_lower(self, lower: Float[Array, "C D D"]) -> Float[Array, "C D D"]:
        return _apply_sequentially(_invert_lower, lower)

    def apply_in_place(self, name: str, values: Array, *arguments: float) -> Array:
        return getattr(jnp, name)(values, *arguments)

    def compute_arcsinh(self, values: Array) -> Array:
        return jnp.arcsinh(values)

    def compute_monomials(self, X: Float[Array, "N D"]) -> Float[Array, "T N"]:
        factors = jnp.pad(self.transpose_rows(X), ((1, 0), (0, 0)), constant_values=1)
        rows, columns = jnp.tril_indices(len(factors))
        return factors[rows] * factors[columns]

    def compute_triangular_distances(
        self, whitener: Float[Array, "K D D"], offset: Float[Array, "K D"], X: Float[Array, "N D"]
    ) -> Float[Array, "K N"]:
        class_count, feature_count = offset.shape
        total = jnp.zeros((), X.dtype)
        if feature_count <= _MAX_UNROLLED_FEATURES:
            columns = self.transpose_rows(X)  # strided loads would not vectorise
            for i in range(feature_count):
                whitened = sum(whitener[:, i, j, None] * columns[j] for j in range(i + 1))
                total = total + jnp.square(whitened - offset[:, i, None])
            return total
        if _has_fewer_rows(X, max(_MIN_LOOP_ROWS, min(128, 2 * feature_count))):
            return jnp.square(self.einsum("kij,nj->kin", whitener, X) - offset[:, :, None]).sum(1)
        if feature_count > _MAX_STACKED_FEATURES:
            bands = split_bands(feature_count, 8 if feature_count >= 256 else 4)
            prefixes = [X[:, :stop] for _, stop in bands]

            def compute_class(whitener: Array, offset: Array) -> tuple[Array]:
                parts = (
                    self.einsum("nj,ij->ni", rows, whitener[start:stop, :stop]) - offset[start:stop]
                    for (start, stop), rows in zip(bands, prefixes, strict=True)
                )
                return (reduce(jnp.add, (jnp.square(part).sum(1) for part in parts)),)

            return self.map(compute_class, whitener, offset)[0]
        columns = self.transpose_rows(X)
        for start, stop in split_bands(feature_count, min(4, -(-feature_count // 10))):
            band = whitener[:, start:stop, :stop].swapaxes(0, 1).reshape(-1, stop)
            whitened = self.matmul(band, columns[:stop]).reshape(stop - start, class_count, -1)
            # Written out, the sum fuses into one pass; as a reduction it takes three.
            for i in range(start, stop):
                total = total + jnp.square(whitened[i - start] - offset[:, i, None])
        return total

    def compute_diagonal_distances(
        self, scale: Float[Array, "K D"], offset: Float[Array, "K D"], X: Float[Array, "N D"]
    ) -> Float[Array, "K N"]:
        columns = self.transpose_rows(X)
        if _has_fewer_rows(X, _MIN_LOOP_ROWS) or not _is_cpu():
            return jnp.square(scale[:, :, None] * columns - offset[:, :, None]).sum(1)

        # A few features at a time, so that no (K, D, N) temporary is stored.
        def sum_squares(start: Array | int, size: int) -> Array:
            a, b, x = (
                lax.dynamic_slice_in_dim(each, start, size) for each in (scale.T, offset.T, columns)
            )
            squares = (jnp.square(a[j, :, None] * x[j] - b[j, :, None]) for j in range(size))
            return reduce(jnp.add, squares)

        def add_pass(index: Array, total: Array) -> Array:
            return total + sum_squares(last + 1 + index * _FEATURES_PER_PASS, _FEATURES_PER_PASS)

        pass_count, last = divmod(len(columns) - 1, _FEATURES_PER_PASS)
        total = sum_squares(0, last + 1)
        return self.fold(add_pass, pass_count, total) if pass_count else total
