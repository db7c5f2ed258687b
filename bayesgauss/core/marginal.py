"""Missing values: exact marginal distances, and the conditional moments that EM needs.

With P the precision matrix and S a row's missing features, their conditional mean minimises the
squared distance, the minimum is the marginal distance, and the marginal log-determinant is the
full one plus log det P[S, S]. So any row costs one factorisation of the size of S.

``marginalize`` fills in the conditional mean, so it is accurate for any model. Where an expansion
shows that the digits are kept, ``eliminate_missing`` subtracts the decrease in distance instead.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Integer

from bayesgauss.backend import NUMPY, Array, get_backend
from bayesgauss.backend.numpy_backend import invert_permutation
from bayesgauss.core.discriminant import Discriminant
from bayesgauss.core.expansion import Expansion
from bayesgauss.core.structure import Matrices, compute_log_determinant, get_diagonal, replace_zeros

_BATCH_ELEMENT_COUNT = 2**16
_IMPUTED_ELEMENT_COUNT = 2**20  # of one block's conditional covariances that are held at a time


class MissingIndex(NamedTuple):
    columns: Integer[Array, "S N"]  # padded with observed columns
    is_missing: Bool[Array, "S N"]  # false for the padding


class Marginal(NamedTuple):
    products: Float[Array, "P M B N"]  # the Mahalanobis inner products of residuals
    log_det_change: Float[Array, "C N"]  # the marginal log-determinant less the full one
    dimension: Float[Array, " N"]


def index_missing(missing: Bool[Array, "N D"], max_missing: int) -> MissingIndex:
    xp = get_backend(missing)
    columns = xp.find_true_columns(missing, min(max_missing, missing.shape[1]))
    return MissingIndex(
        xp.transpose_rows(columns), xp.arange(columns.shape[1])[:, None] < missing.sum(1)
    )


def _invert_blocks(blocks: Float[Array, "S S N"]) -> tuple[Array, Float[Array, " N"]]:
    """Return the inverses and the log-determinants of positive definite blocks."""
    xp = get_backend(blocks)
    if len(blocks) > xp.max_sweep_size:
        whitener = xp.invert_cholesky(blocks.transpose(2, 0, 1))
        return xp.matmul(whitener.mT, whitener).transpose(1, 2, 0), compute_log_determinant(
            whitener
        )

    def sweep_pivot(j: int | Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        blocks, log_det = state
        pivot = blocks[j, j]
        column = xp.set_at(blocks[j].copy(), j, -1)
        log_det = log_det + xp.log(pivot)
        ratio = column / pivot
        blocks = xp.set_at(xp.set_at(blocks, j, 0), (slice(None), j), 0)
        return blocks - column[:, None] * ratio, log_det

    swept, log_det = xp.fold(sweep_pivot, len(blocks), (blocks, xp.zeros_like(blocks[0, 0])))
    return -swept, log_det


def condition_on_observed(
    precision: Float[Array, "*B D D"], index: MissingIndex, residual: Float[Array, "G N D"]
) -> tuple[Float[Array, "G N D"], Float[Array, "S S N"], Float[Array, " N"]]:
    """Fill in residuals that are zero where missing, possibly in place.

    A stack of B precision matrices belongs to B equally long runs of the rows.
    Returns them with the conditional means, the conditional covariances, and log det P[S, S].
    """
    xp = get_backend(residual)
    columns, is_missing = index
    both_missing = is_missing & is_missing[:, None]
    identity = xp.eye(len(columns), dtype=precision.dtype)[:, :, None]
    size = residual.shape[2]
    rows = xp.arange(residual.shape[1])
    run_count = 1 if precision.ndim == 2 else len(precision)
    run_length = residual.shape[1] // run_count
    first = 0 if run_count == 1 else rows // run_length * size
    blocks = precision.ravel()[(first + columns) * size + columns[:, None]]
    covariance, log_det = _invert_blocks(xp.where(both_missing, blocks, identity))
    covariance = covariance * both_missing
    elements = (slice(None), rows, columns)
    runs = residual.reshape(len(residual), run_count, run_length, size)
    gradient = xp.matmul(runs, precision).reshape(residual.shape)[elements]
    filled = residual[elements] - xp.einsum("stn,gtn->gsn", covariance, gradient)
    return xp.set_at(residual, elements, filled), covariance, log_det


class Imputer(NamedTuple):
    """Gaussians that fill in rows with at most ``max_missing`` missing values."""

    mean: Float[np.ndarray, "M D"]
    precision: Matrices  # zero for an ignored feature
    max_missing: int

    def fill_residuals(
        self,
        component: Integer[np.ndarray, " B"],
        residual: Float[np.ndarray, "B n D"],
        weight: Float[np.ndarray, "B n"],
    ) -> Matrices:
        """Fill in blocks of residuals from their component's mean, in place.

        Return the weighted sum of each block's conditional covariances.
        """
        is_nan = np.isnan(residual)
        size = residual.shape[2]
        precision = self.precision[component % len(self.precision)]
        missing = is_nan & (get_diagonal(precision)[0] != 0)
        np.putmask(residual, is_nan, 0)
        if precision.ndim == 2:
            return (weight[:, None] @ missing.astype(float))[:, 0] / replace_zeros(precision)
        uncertainty = np.zeros(precision.size)
        step = max(1, _IMPUTED_ELEMENT_COUNT // self.max_missing**2)
        for start in range(0, residual.shape[1], step):
            part = np.s_[:, start : start + step]
            index = index_missing(missing[part].reshape(-1, size), self.max_missing)
            rows = residual[part].reshape(1, -1, size)
            filled, covariance, _ = condition_on_observed(precision, index, rows)
            residual[part] = filled.reshape(len(residual), -1, size)
            first = np.arange(len(residual)).repeat(weight[part].shape[1]) * size
            elements = (first + index.columns) * size + index.columns[:, None]
            terms = covariance * weight[part].ravel()
            uncertainty += np.bincount(elements.ravel(), terms.ravel(), precision.size)
        return uncertainty.reshape(precision.shape)


def eliminate_missing(
    expansion: Expansion, X: Float[np.ndarray, "N D"], missing: Bool[np.ndarray, "N D"]
) -> tuple[Float[np.ndarray, "M N"], Float[np.ndarray, "M N"]]:
    """Return gᵀP[S, S]⁻¹g and log det P[S, S], for centered rows that are zero where missing.

    With g = (P(x − location))[S], the first is the row's squared distance less the minimum. Rows
    are sorted by their missing count, so each elimination step takes a prefix, without padding.
    """
    missing_count = missing.sum(1)
    order = np.argsort(-missing_count)
    missing_count = missing_count[order]
    # Step j takes the j-th missing column of each row that has more than j.
    is_in_step = np.arange(missing_count.max(initial=0))[:, None] < missing_count
    step, row = is_in_step.nonzero()
    columns = np.zeros(is_in_step.shape, np.intp)
    columns.T[is_in_step.T] = np.flatnonzero(missing[order]) % X.shape[1]
    affine = np.ones((len(X), 1 + X.shape[1]))
    affine[:, 1:] = X
    affine = affine.take(order[row], axis=0)
    gradient = NUMPY.multiply_by_index(expansion.gradient, columns[step, row], affine)
    sizes = is_in_step.sum(1).tolist()
    gradients = np.split(gradient, np.cumsum(sizes[:-1], dtype=int))
    correlation = expansion.correlation.reshape(-1, gradient.shape[1])
    lower = [  # row j of the lower triangles, as (j + 1, size, M)
        correlation.take(columns[j, :size] * X.shape[1] + columns[: j + 1, :size], axis=0)
        for j, size in enumerate(sizes)
    ]
    reduction = np.zeros((len(X), gradient.shape[1]))
    determinant = np.ones_like(reduction)
    for j, size in reversed(list(enumerate(sizes))):
        pivot = lower[j][j]
        solution = gradients[j] / pivot
        reduction[:size] += solution * gradients[j]
        determinant[:size] *= pivot
        for i, ratio in enumerate(lower[j][:j] / pivot):
            gradients[i][:size] -= solution * lower[j][i]
            lower[i][:, :size] -= ratio * lower[j][: i + 1]
    inverse = invert_permutation(order)
    coupled_count = np.count_nonzero(missing_count > 1)  # a single pivot is 1
    np.log(determinant[:coupled_count], out=determinant[:coupled_count])
    determinant[coupled_count:] = 0
    log_det = expansion.log_precision @ missing.T.astype(float)
    log_det += determinant.take(inverse, axis=0).T
    return reduction.take(inverse, axis=0).T, log_det


def multiply_pairs(a: Array, b: Array | None = None) -> list[Array]:
    """Return aa, or aa, bb and ab."""
    return [a * a] if b is None else [a * a, b * b, a * b]


def _batch_components(
    component_count: int, row_count: int, feature_count: int, max_missing: int
) -> Integer[np.ndarray, "batches B"]:
    """Group components, so that a few rows meet several at once. Padding repeats the first ones."""
    batch_count = component_count
    if isinstance(row_count, int):  # a symbolic count may be large
        size = row_count * (feature_count + max_missing**2) + feature_count**2
        batch_count = min(component_count, -(-component_count * size // _BATCH_ELEMENT_COUNT))
    batch_size = -(-component_count // batch_count)
    return np.resize(np.arange(component_count), (-(-component_count // batch_size), batch_size))


def marginalize(
    discriminant: Discriminant,
    location: Float[Array, "M D"],
    X: Float[Array, "N D"],
    max_missing: int,
    other: Float[Array, "N D"] | None = None,
) -> Marginal:
    """Measure a = x − location, and optionally a second residual b, over the observed features."""
    xp = get_backend(X)
    structure = discriminant.structure
    whitener = discriminant.whitener
    is_nan = xp.isnan(X)
    missing = is_nan & discriminant.active
    dimension = (discriminant.active & ~missing).sum(1, dtype=whitener.dtype)

    def compute_residuals(location: Float[Array, "... D"]) -> list[Array]:
        return [xp.where(is_nan, 0, each) for each in (X - location, other) if each is not None]

    if not structure.dense:
        whitened = [each * whitener[:, None] for each in compute_residuals(location[:, None])]
        products = xp.stack(multiply_pairs(*whitened)).mT
        products = products.sum(2, keepdims=True) if structure.form == "scalar" else products
        change = 2 * xp.matmul(xp.log(replace_zeros(whitener)), missing.T.astype(whitener.dtype))
        return Marginal(products, change, dimension)

    def sum_products(vectors: Float[Array, "G B N D"], matrix: Float[Array, "*B R D"]) -> Array:
        return xp.stack([each.sum(2) for each in multiply_pairs(*xp.matmul(vectors, matrix.mT))], 1)

    def compute_precision(whitener: Array) -> Array:
        return xp.matmul(whitener.mT, whitener)

    def compute_batch_products(batch: Integer[Array, " B"]) -> tuple[Array, Array]:
        factor = whitener[0] if shared is not None else whitener[batch]
        precision = compute_precision(factor) if shared is None else shared
        if discriminant.correction is not None:
            correction = xp.matmul(discriminant.correction[batch], factor)
            precision = precision - compute_precision(correction)
        shape = batch_size, *X.shape
        residual = xp.stack(
            [xp.broadcast_to(each, shape) for each in compute_residuals(location[batch, None])]
        )
        rows = residual.reshape(len(residual), batch_size * X.shape[0], X.shape[1])
        rows, _, log_det = condition_on_observed(precision, index, rows)
        products = sum_products(residual := rows.reshape(residual.shape), factor)
        if discriminant.correction is not None:
            products = products - sum_products(residual, correction)
        return products, log_det.reshape(shape[:2])

    batches = _batch_components(len(location), X.shape[0], X.shape[1], max_missing)
    batch_size = batches.shape[1]
    index = MissingIndex(
        *(xp.tile(each, batch_size) for each in index_missing(missing, max_missing))
    )
    whitener = xp.mask_upper_gradient(whitener)
    shared = compute_precision(whitener[0]) if len(whitener) == 1 else None
    products, change = (
        each.reshape(batches.size, *each.shape[2:])[: len(location)]
        for each in xp.map(compute_batch_products, batches)
    )
    products = xp.where(missing.sum(1) > max_missing, xp.nan, products)
    return Marginal(products.swapaxes(0, 1)[:, :, None], change, dimension)
