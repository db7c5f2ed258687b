"""The array types, and the operations that both backends provide."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from jaxtyping import Bool, Float, Integer, Shaped
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    import jax

    type Array = np.ndarray | jax.Array
else:
    Array = Any  # jaxtyping then accepts whatever has a shape and a dtype, without importing JAX

type Scalar = float | Float[Array, ""]


class ArrayFunction(Protocol):
    def __call__(
        self, *arguments: Array | float | Sequence | DTypeLike, **options: Any
    ) -> Array: ...


class Backend(Protocol):
    """NumPy's or JAX's namespace, and the operations in which the two differ."""

    inf: float
    nan: float
    finfo: Callable[[DTypeLike], np.finfo]
    max_sweep_size: int  # larger blocks are faster to invert one at a time by LAPACK

    def __getattr__(self, name: str) -> ArrayFunction:
        """Return a function of the namespace, or SciPy's ``digamma`` or ``ndtr``."""

    def stop_gradient(self, value: Array) -> Array:
        """Return ``value`` as a constant for differentiation."""

    def mask_upper_gradient(self, lower: Float[Array, "C D D"]) -> Float[Array, "C D D"]:
        """Keep gradients off the zeros of triangular matrices, so that training preserves them."""

    def cond[T](
        self, predicate: Bool[Array, ""] | np.bool, if_true: Callable[[], T], default: T
    ) -> T:
        """Return ``if_true()`` if ``predicate`` holds, and otherwise ``default``."""

    def is_known_true(self, predicate: Bool[Array, "..."]) -> bool:
        """Return whether every element is true, or False if that is unknown while tracing."""

    def fold[T](self, step: Callable[[int | Array, T], T], step_count: int, state: T) -> T:
        """Apply ``state = step(index, state)`` for each index."""

    def map(self, function: Callable[..., tuple], *stacks: Array) -> tuple:
        """Apply ``function`` along the leading axis of ``stacks``, and stack each result."""

    def map_components(
        self, function: Callable[..., Array], element_count: int, *stacks: Array
    ) -> Array:
        """Return ``function(*stacks)``, whose temporaries have ``element_count`` elements.

        It may be applied to each component along the leading axis in turn, to stay in the cache.
        """

    def set_at(self, array: Array, index: Any, values: Array | float) -> Array:
        """Return ``array`` with ``values`` at ``index``. It may be changed in place."""

    def find_true_columns(self, mask: Bool[Array, "N D"], count: int) -> Integer[Array, "N count"]:
        """Return ``count`` distinct columns of each row, those that are true first."""

    def sum_outer_products(self, a: Float[Array, "I N"], b: Float[Array, "J N"]) -> Array:
        """Return abᵀ, a sum over rows that may be sharded."""

    def transpose_rows(self, X: Shaped[Array, "N D"]) -> Shaped[Array, "D N"]:
        """Return ``X.T``, stored so that a feature's values are adjacent."""

    def find_extremes(
        self, X: Float[Array, "N D"]
    ) -> tuple[Float[Array, " D"], Float[Array, " D"]]:
        """Return the minimum and the maximum of each column."""

    def subtract_max(self, scores: Float[Array, "K N"]) -> tuple[Array, Array]:
        """Return the largest of each column, and ``scores`` less that."""

    def reduce_segments(self, name: str, values: Array, segment: Array, count: int) -> Array:
        """Take the "sum" or "max" of each run of the leading axis. No run may be empty."""

    def sum_by_index(
        self, index: Integer[Array, " N"], values: Float[Array, " N"], count: int
    ) -> Array:
        """Return, for each index below ``count``, the sum of the values that have it."""

    def multiply_by_index(
        self,
        matrices: Float[Array, "C I J"],
        index: Integer[Array, " N"],
        vectors: Float[Array, "N J"],
    ) -> Float[Array, "N I"]:
        """Multiply each vector by ``matrices[index]``, without gathering the matrices."""

    def eigh(self, matrices: Float[Array, "C D D"]) -> tuple[Array, Array]:
        """Return the eigenvalues and the eigenvectors (as columns) of symmetric matrices."""

    def invert_cholesky(self, matrices: Float[Array, "C D D"]) -> Float[Array, "C D D"]:
        """Return inverse lower Cholesky factors; NaN for a matrix that is not positive definite."""

    def invert_lower(self, lower: Float[Array, "C D D"]) -> Float[Array, "C D D"]:
        """Invert lower-triangular matrices."""

    def apply_in_place(self, name: str, values: Array, *arguments: float) -> Array:
        """Return the elementwise function ``name`` of ``values``, which may be overwritten."""

    def compute_arcsinh(self, values: Array) -> Array:
        """Return asinh, with an absolute error near the machine epsilon for small ``values``."""

    def compute_monomials(self, X: Float[Array, "N D"]) -> Float[Array, "T N"]:
        """Return the lower triangle of zzᵀ, row by row, for each z = (1, x)."""

    def compute_triangular_distances(
        self, whitener: Float[Array, "K D D"], offset: Float[Array, "K D"], X: Float[Array, "N D"]
    ) -> Float[Array, "K N"]:
        """Return |Wₖx − offsetₖ|² for lower-triangular Wₖ."""

    def compute_diagonal_distances(
        self, scale: Float[Array, "K D"], offset: Float[Array, "K D"], X: Float[Array, "N D"]
    ) -> Float[Array, "K N"]:
        """Return |scaleₖ ∘ x − offsetₖ|²."""
