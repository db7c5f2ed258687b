"""Score rows under many draws at once, on NumPy and in bounded memory.

Scores have the draws along their last axis, so that every summary over draws is a long and
contiguous loop.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend.compilation import Kernel, Operand
from bayesgauss.core.discriminant import sum_components
from bayesgauss.core.features import FeatureMap, find_levels, map_features
from bayesgauss.core.scoring import (
    ScoringOptions,
    compute_component_log_densities,
    compute_row_distances,
    prepare_scorer,
)
from bayesgauss.data.rows import split_rows
from bayesgauss.execution.executors import RowCost, map_rows
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.inference.draws import Parameters, convert_draws_to_discriminant

type Scores = Float[np.ndarray, "_ N S"]  # by class or by component


def select_options(X: Float[np.ndarray, "N D"]) -> ScoringOptions:
    """Return the options under which every row of Gaussian features gets a finite score."""
    return ScoringOptions(True, int(np.isnan(X).sum(1).max(initial=0)))


class DrawScorer(ABC):
    """Applies S draws of a classifier to rows, a chunk at a time."""

    class_count: int
    draw_count: int
    cost: RowCost

    @abstractmethod
    def compute_log_joint(self, X: Float[np.ndarray, "N columns"]) -> Scores:
        """Return each draw's discriminants."""

    @limit_blas_threads()
    @np.errstate(all="ignore")
    def fill_scores(
        self,
        output: Float[np.ndarray, "N width"],
        X: Float[np.ndarray, "N columns"],
        reduce: Callable[..., Float[np.ndarray, "n width"]],
        *extras: np.ndarray | None,
        row_indices: Integer[np.ndarray, " n"] | None = None,
    ) -> None:
        """Fill ``output``, or its ``row_indices``, with ``reduce(scores, *extras)``."""
        row_indices = np.arange(len(X)) if row_indices is None else row_indices
        missing_count = np.empty(len(row_indices), int)
        for block in split_rows(len(row_indices), X.shape[1]):
            missing_count[block] = np.isnan(X[row_indices[block]]).sum(1)

        def score_chunk(_: None, rows: np.ndarray, *parts: np.ndarray | None) -> np.ndarray:
            return reduce(self.compute_log_joint(rows.astype(np.float64, copy=False)), *parts)

        # A chunk costs as much as its row with the most missing values.
        indices = row_indices[np.argsort(missing_count, kind="stable")]
        kernel = Kernel(score_chunk)
        map_rows(kernel, Operand(None), X, *extras, cost=self.cost, indices=indices, output=output)


class DiscreteDraws(NamedTuple):
    """Draws of the logarithms of all probabilities, beside the components' densities."""

    log_prior: Float[np.ndarray, "K 1 S"]
    log_weight: Float[np.ndarray, "M 1 S"] | None
    level_terms: Float[np.ndarray, "K levels S"] | None  # the last is zero, for a missing value

    def compute_log_joint(
        self,
        scores: Scores,
        component_class: Integer[np.ndarray, " M"] | None,
        features: FeatureMap | None,
        X: Float[np.ndarray, "N columns"],
    ) -> Scores:
        """Add these to the log-densities of the components, which are overwritten."""
        if self.log_weight is not None and component_class is not None:
            scores += self.log_weight
            scores = sum_components(scores, component_class, len(self.log_prior))
        if self.level_terms is not None and features is not None:
            for levels in find_levels(features, X).T:
                scores += self.level_terms[:, levels]
        return np.add(scores, self.log_prior, out=scores)


@np.errstate(divide="ignore")
def create_discrete_draws(
    probability: Float[np.ndarray, "S K"],
    component_weight: Float[np.ndarray, "S M"] | None,
    level_probability: Float[np.ndarray, "S K L"] | None,
) -> DiscreteDraws:
    log_weight = level_terms = None
    if component_weight is not None:
        log_weight = np.log(component_weight.T.copy())[:, None]
    if level_probability is not None:
        level_terms = np.pad(np.log(level_probability.transpose(1, 2, 0)), ((0, 0), (0, 1), (0, 0)))
    return DiscreteDraws(np.log(probability.T.copy())[:, None], log_weight, level_terms)


class PosteriorScorer(DrawScorer):
    """Scores under drawn means and matrices, as the components of one large discriminant."""

    @np.errstate(all="ignore")
    def __init__(self, parameters: Parameters) -> None:
        self.layout = parameters.layout
        self.draw_count, self.class_count = parameters.probability.shape
        self.discrete = create_discrete_draws(
            parameters.probability, parameters.component_weight, parameters.level_probability
        )
        self.scorer = None
        self.cost = RowCost(self.class_count * self.draw_count)
        if parameters.mean.size:
            self.scorer = prepare_scorer(convert_draws_to_discriminant(parameters))
            component_count, feature_count = self.scorer.location.shape
            # The draws are read from memory once for each chunk, so a chunk needs several rows.
            width = 1 if parameters.structure.dense else feature_count
            self.cost = RowCost(component_count * width, max(32, 2 * feature_count))

    def compute_log_joint(self, X: Float[np.ndarray, "N columns"]) -> Scores:
        layout = self.layout
        numeric = X[:, layout.in_use]
        log_jacobian: np.ndarray | float = 0.0
        if layout.transform is not None:
            numeric, log_jacobian = map_features(layout.transform, numeric)
        if self.scorer is None:
            component_count = len(
                self.discrete.log_prior
                if layout.component_class is None
                else layout.component_class
            )
            scores = np.zeros((component_count, len(X), self.draw_count))
        else:
            distances = compute_row_distances(self.scorer, numeric, select_options(numeric))
            scores = compute_component_log_densities(distances, overflow_safe=True) + log_jacobian
            scores = scores.reshape(self.draw_count, -1, len(X)).transpose(1, 2, 0).copy()
        return self.discrete.compute_log_joint(
            scores, layout.component_class, layout.categorical, X
        )


def flatten_scores(scores: Scores) -> Float[np.ndarray, "N width"]:
    return scores.swapaxes(0, 1).reshape(scores.shape[1], -1)
