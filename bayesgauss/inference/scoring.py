"""Score rows under many draws at once, on NumPy and in bounded memory.

The draws' components are those of one large discriminant. Scores have the draws along their last
axis, so that every summary over draws is a long and contiguous loop.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend.compilation import Kernel, Operand
from bayesgauss.core.discriminant import sum_components
from bayesgauss.core.features import find_levels, map_features
from bayesgauss.core.scoring import (
    ScoringOptions,
    compute_component_log_densities,
    compute_row_distances,
    prepare_scorer,
)
from bayesgauss.data.rows import group_by_missing_count, split_rows
from bayesgauss.execution.executors import RowCost, map_rows
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.inference.draws import Parameters, convert_draws_to_discriminant

type Scores = Float[np.ndarray, "K N S"]


class DrawScorer:
    """Applies every draw to rows, a chunk at a time."""

    @np.errstate(all="ignore")
    def __init__(self, parameters: Parameters) -> None:
        self.layout = parameters.layout
        self.draw_count, self.class_count = parameters.probability.shape
        self.scorer = None
        self.cost = RowCost(self.class_count * self.draw_count)
        if parameters.mean.size:
            self.scorer = prepare_scorer(convert_draws_to_discriminant(parameters))
            component_count, feature_count = self.scorer.location.shape
            # The draws are read from memory once for each chunk, so a chunk needs several rows.
            width = 1 if parameters.structure.dense else feature_count
            self.cost = RowCost(component_count * width, max(32, 2 * feature_count))
        self.log_prior = np.log(parameters.probability.T.copy())[:, None]
        if (weight := parameters.component_weight) is not None:
            self.log_weight = np.log(weight.T.copy())[:, None]
        if (probability := parameters.level_probability) is not None:
            # The last level stands for a missing value.
            self.level_terms = np.zeros(
                (self.class_count, probability.shape[2] + 1, self.draw_count)
            )
            np.log(probability.transpose(1, 2, 0), out=self.level_terms[:, :-1])

    def _compute_log_joint(self, X: Float[np.ndarray, "N columns"], max_missing: int) -> Scores:
        layout = self.layout
        X = X.astype(np.float64, copy=False)
        numeric = X[:, layout.in_use]
        log_jacobian: Any = None
        if layout.transform is not None:
            numeric, log_jacobian = map_features(layout.transform, numeric)
        if self.scorer is None:
            scores = np.zeros((self.class_count, len(X), self.draw_count))
        else:
            distances = compute_row_distances(
                self.scorer, numeric, ScoringOptions(True, max_missing)
            )
            scores = compute_component_log_densities(distances, overflow_safe=True)
            scores = scores.reshape(self.draw_count, -1, len(X)).transpose(1, 2, 0).copy()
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
        row_indices: Integer[np.ndarray, " n"] | None = None,
    ) -> None:
        """Fill ``output``, or its ``row_indices``, with ``reduce`` of the log joint densities."""
        row_indices = np.arange(len(X)) if row_indices is None else row_indices
        missing_count = np.empty(len(row_indices), int)
        for block in split_rows(len(row_indices), X.shape[1]):
            missing_count[block] = np.isnan(X[row_indices[block]][:, self.layout.in_use]).sum(1)
        kernel = Kernel(
            lambda max_missing, rows: reduce(self._compute_log_joint(rows, max_missing))
        )
        for max_missing, group in group_by_missing_count(missing_count, dense=True):
            indices = row_indices[group]
            map_rows(
                kernel, Operand(max_missing), X, cost=self.cost, indices=indices, output=output
            )


def flatten_scores(scores: Scores) -> Float[np.ndarray, "N width"]:
    return scores.swapaxes(0, 1).reshape(scores.shape[1], -1)
