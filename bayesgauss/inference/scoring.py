"""Score rows under many draws at once, on NumPy and in bounded memory.

A squared Mahalanobis distance is linear in the products of a row's coordinates. So one matrix
product of those with every draw's coefficients scores all draws, with half the multiplications of
whitening. Rows are first centered and whitened by a reference draw, or the terms would cancel.

Draws lie along the last axis here, so that every elementwise loop is long and contiguous.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from bayesgauss.backend.compilation import Kernel, Operand
from bayesgauss.core.density import (
    LogDensityCoefficients,
    compute_coefficients,
    compute_log_density_drop,
)
from bayesgauss.core.discriminant import sum_components
from bayesgauss.core.features import find_levels, map_features
from bayesgauss.core.marginal import condition_on_observed, index_missing
from bayesgauss.core.scoring import center_rows, prepare_scorer
from bayesgauss.core.structure import Matrices, get_diagonal, invert_factors, whiten_vectors
from bayesgauss.data.rows import split_rows
from bayesgauss.execution.executors import RowCost, map_rows
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.inference.blocks import compute_in_blocks
from bayesgauss.inference.draws import Parameters, convert_draws_to_discriminant

_MAX_CHUNK_ELEMENTS = 2**21

type Scores = Float[np.ndarray, "K N S"]


class _Components:
    """The Gaussian or Student-t components of every draw, relative to those of the first."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.structure = parameters.structure
        self.draw_count, self.component_count, self.feature_count = parameters.mean.shape
        self.reference = prepare_scorer(convert_draws_to_discriminant(parameters.select_draws(0)))
        self.whitener = self.reference.discriminant.whitener
        self.factor = invert_factors(self.whitener, self.structure.dense)
        # A scale for each feature, so that precision matrices neither overflow nor underflow.
        self.unit = get_diagonal(self.factor)
        self.is_product = self.structure.form == "diagonal" and parameters.tail_df is not None
        self.lower_indices = np.tril_indices(self.feature_count + 1 if self.structure.dense else 0)
        self.terms = self._map_draws(self._compute_distance_terms)
        self.log_determinant = self.terms["log_diagonal"].sum(1, keepdims=True)

    def _map_draws(
        self, function: Callable[[Matrices, Float[np.ndarray, "S M D"]], dict[str, np.ndarray]]
    ) -> dict[str, np.ndarray]:
        """Apply ``function`` to whiteners, and to means less the reference's."""
        mean = self.parameters.mean
        matrix = self.parameters.matrix
        dense = self.structure.dense
        return compute_in_blocks(
            lambda block: function(
                invert_factors(matrix[block], dense, factorize=True), mean[block] - mean[0]
            ),
            self.draw_count,
            mean[0].size * (self.feature_count if dense else 1),
            draws_last=True,
        )

    def _compute_distance_terms(
        self, whitener: Matrices, shift: Float[np.ndarray, "S M D"]
    ) -> dict[str, np.ndarray]:
        dense = self.structure.dense
        offset = whiten_vectors(whitener, shift, dense)
        terms = {"log_diagonal": np.log(get_diagonal(whitener, dense))}
        if not dense:
            relative = whitener * self.factor
            if self.is_product:
                return terms | {"relative": relative, "offset": offset}
            parts = [relative**2, -2 * relative * offset, offset**2]
            return terms | {"coefficients": np.concatenate(parts, axis=2)}
        size = self.feature_count + 1
        affine = np.empty((*offset.shape, size))
        affine[..., :-1] = whitener @ self.factor
        affine[..., -1] = -offset
        rows, columns = self.lower_indices
        gram = (affine.mT.copy() @ affine).reshape(*offset.shape[:2], -1)
        return terms | {
            "coefficients": gram.take(rows * size + columns, 2) * (1 + (rows != columns))
        }

    @cached_property
    def precision_terms(self) -> dict[str, np.ndarray]:
        """The precision matrices P and P(μ − μ₀), with each feature in units of ``unit``."""

        def compute_terms(whitener: Matrices, shift: np.ndarray) -> dict[str, np.ndarray]:
            scaled = whitener * self.unit[:, None]
            offset = whiten_vectors(whitener, shift, dense=True)
            shifted = whiten_vectors(scaled.mT, offset, dense=True)
            return {"precision": scaled.mT.copy() @ scaled, "shift": shifted}

        return self._map_draws(compute_terms)

    def prepare_group(self, missing_count: int) -> tuple[LogDensityCoefficients, RowCost]:
        """Return the density's coefficients and the cost for rows with ``missing_count``."""
        dimension = np.float64(self.feature_count - missing_count)
        tail_df = self.parameters.tail_df
        coefficients = compute_coefficients(self.structure, tail_df, np.ones(1), dimension)
        width = self.feature_count
        product_count = 0
        if not self.is_product:
            width = 1
            product_count = self.terms["coefficients"].shape[1]
        if missing_count and self.structure.dense:
            width = missing_count**2
            _ = self.precision_terms  # computed once, before the threads start
        size = self.component_count * (self.draw_count * width + product_count)
        # Coefficients are read from memory once per chunk, so long ones need more rows.
        return coefficients, RowCost(
            size, min(product_count // 2, 256, _MAX_CHUNK_ELEMENTS // size)
        )

    def compute_log_densities(
        self, X: Float[np.ndarray, "N D"], coefficients: LogDensityCoefficients
    ) -> Float[np.ndarray, "M N S"]:
        """Score rows that all have the same number of missing values."""
        missing = np.isnan(X)
        log_determinant = self.log_determinant
        residual = center_rows(self.reference, X, True) - self.reference.location[:, None]
        residual[:, missing] = 0
        if not self.structure.dense:
            squared = self._compute_diagonal_distances(residual, ~missing)
            if missing.any():
                log_determinant = ~missing @ self.terms["log_diagonal"]
        elif missing.any():
            squared, log_determinant = self._compute_incomplete_distances(residual, missing)
        else:
            squared = self._compute_dense_distances(residual)
        squared = squared if self.is_product else np.maximum(squared, 0, out=squared)[:, :, None]
        drop = compute_log_density_drop(coefficients, squared, overflow_safe=True)
        return np.subtract(coefficients.constant + log_determinant, drop, out=drop)

    def _compute_diagonal_distances(
        self, residual: Float[np.ndarray, "M N D"], is_observed: Bool[np.ndarray, "N D"]
    ) -> Float[np.ndarray, "M N S"] | Float[np.ndarray, "M N D S"]:
        whitened = residual * self.whitener[:, None]
        if self.is_product:
            relative = self.terms["relative"][:, None]
            offset = self.terms["offset"][:, None]
            return np.square(whitened[..., None] * relative - offset) * is_observed[..., None]
        products = [np.square(whitened), whitened, np.broadcast_to(is_observed, whitened.shape)]
        return np.concatenate(products, axis=2) @ self.terms["coefficients"]

    def _compute_dense_distances(
        self, residual: Float[np.ndarray, "M N D"]
    ) -> Float[np.ndarray, "M N S"]:
        whitened = np.concatenate([residual @ self.whitener.mT, np.ones_like(residual[..., :1])], 2)
        rows, columns = self.lower_indices
        return (whitened.take(rows, 2) * whitened.take(columns, 2)) @ self.terms["coefficients"]

    def _compute_incomplete_distances(
        self, residual: Float[np.ndarray, "M N D"], missing: Bool[np.ndarray, "N D"]
    ) -> tuple[Float[np.ndarray, "M N S"], Float[np.ndarray, "C N S"]]:
        """Return marginal squared distances and log-determinants of whiteners.

        The reference draw fills in the missing values. Each draw then minimises the distance over
        them, by eliminating one at a time from its precision matrix (see ``core.marginal``).
        """
        index = index_missing(missing, int(missing[0].sum()))
        columns = index.columns
        unit = self.unit
        residual /= unit[:, None]
        parts = np.split(residual, len(unit))  # views: each component, or all if they are tied
        for whitener, part in zip(self.whitener * unit[:, None], parts, strict=True):
            condition_on_observed(whitener.T @ whitener, index, part)
        squared = self._compute_dense_distances(residual * unit[:, None])

        precision = self.precision_terms["precision"]
        shift = self.precision_terms["shift"]
        gradient = np.empty((len(residual), *columns.shape, self.draw_count))
        for column in np.unique(columns):
            slots, rows = np.nonzero(columns == column)
            products = residual[:, rows] @ precision[:, column]
            gradient[:, slots, rows] = np.subtract(products, shift[:, column, None], out=products)

        # Rows with the same missing columns share a factorisation.
        patterns, pattern_index = np.unique(columns, axis=1, return_inverse=True)
        block = precision[:, patterns[:, None], patterns]
        log_determinant = self.log_determinant + np.log(unit)[:, patterns, None].sum(1)
        for _ in columns:
            pivot = block[:, 0, 0]
            pivot_row = block[:, 0, 1:]
            log_determinant -= np.log(pivot) / 2
            step = gradient[:, 0] / pivot[:, pattern_index]
            squared -= step * gradient[:, 0]
            gradient = gradient[:, 1:] - pivot_row[:, :, pattern_index] * step[:, None]
            block = block[:, 1:, 1:] - (pivot_row / pivot[:, None])[:, None] * pivot_row[:, :, None]
        return squared, log_determinant[:, pattern_index]


class DrawScorer:
    """Applies every draw to rows, a chunk at a time."""

    @np.errstate(all="ignore")
    def __init__(self, parameters: Parameters) -> None:
        self.layout = parameters.layout
        self.draw_count, self.class_count = parameters.probability.shape
        self.components = _Components(parameters) if parameters.mean.size else None
        self.log_prior = np.log(parameters.probability.T.copy())[:, None]
        if (weight := parameters.component_weight) is not None:
            self.log_weight = np.log(weight.T.copy())[:, None]
        if (probability := parameters.level_probability) is not None:
            # The last level stands for a missing value.
            self.level_terms = np.zeros(
                (self.class_count, probability.shape[2] + 1, self.draw_count)
            )
            np.log(probability.transpose(1, 2, 0), out=self.level_terms[:, :-1])

    def _compute_log_joint(
        self, X: Float[np.ndarray, "N columns"], coefficients: LogDensityCoefficients | None
    ) -> Scores:
        layout = self.layout
        X = X.astype(np.float64, copy=False)
        numeric = X[:, layout.in_use]
        log_jacobian = None
        if layout.transform is not None:
            numeric, log_jacobian = map_features(layout.transform, numeric)
        if self.components is None or coefficients is None:
            scores = np.zeros((self.class_count, len(X), self.draw_count))
        else:
            scores = self.components.compute_log_densities(numeric, coefficients)
            if layout.component_class is not None:
                scores += self.log_weight
                scores = sum_components(scores, layout.component_class, self.class_count)
        if log_jacobian is not None:
            scores += log_jacobian[:, None]
        if layout.categorical is not None:
            for levels in find_levels(layout.categorical, X).T:
                scores += self.level_terms[:, levels]
        return np.add(scores, self.log_prior, out=scores)

    @limit_blas_threads()
    @np.errstate(all="ignore")
    def fill_scores(
        self,
        output: Float[np.ndarray, "N width"],
        X: Float[np.ndarray, "N columns"],
        reduce: Callable[[Scores], Float[np.ndarray, "n width"]],
        row_indices: Int[np.ndarray, " n"] | None = None,
    ) -> None:
        """Fill ``output``, or its ``row_indices``, with ``reduce`` of the log joint densities."""
        row_indices = np.arange(len(X)) if row_indices is None else row_indices
        missing_count = np.empty(len(row_indices), int)
        for block in split_rows(len(row_indices), X.shape[1]):
            missing_count[block] = np.isnan(X[row_indices[block]][:, self.layout.in_use]).sum(1)
        kernel = Kernel(lambda shape, rows: reduce(self._compute_log_joint(rows, shape)))
        for count in np.unique(missing_count).tolist():
            indices = row_indices[missing_count == count]
            coefficients = None
            cost = RowCost(self.class_count * self.draw_count)
            if self.components is not None:
                coefficients, cost = self.components.prepare_group(count)
            if count:  # rows with the same missing columns go into the same chunk
                indices = indices[np.lexsort(np.packbits(np.isnan(X[indices]), axis=1).T)]
            map_rows(kernel, Operand(coefficients), X, cost=cost, indices=indices, output=output)


def flatten_scores(scores: Scores) -> Float[np.ndarray, "N K*S"]:
    return scores.swapaxes(0, 1).reshape(scores.shape[1], -1)
