"""Draws of the discriminants of any fitted classifier, which need neither its rows nor MCMC."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float

from bayesgauss.core.conjugate import create_discriminant
from bayesgauss.core.discriminant import Discriminant
from bayesgauss.core.features import map_features
from bayesgauss.core.scoring import (
    Scorer,
    compute_component_log_densities,
    compute_row_distances,
    prepare_scorer,
)
from bayesgauss.execution.executors import RowCost
from bayesgauss.execution.progress import track_progress
from bayesgauss.fitting.result import FitResult
from bayesgauss.inference.bootstrap import iterate_refits
from bayesgauss.inference.scalar_draws import ScalarDraws
from bayesgauss.inference.scoring import (
    DiscreteDraws,
    DrawScorer,
    Scores,
    create_discrete_draws,
    select_options,
)
from bayesgauss.inference.simplex import normalize_segments
from bayesgauss.model.member import Member
from bayesgauss.model.model import Model

# Restricts a discriminant to some of its columns.
type ColumnSelector = Callable[[Discriminant], Discriminant]


def _select_all_columns(discriminant: Discriminant) -> Discriminant:
    return discriminant


def _sample_discrete(
    member: Member, class_weight: Float[np.ndarray, "S K"], rng: np.random.Generator
) -> DiscreteDraws:
    """Draw Dirichlet variables. Under maximum likelihood that is the Bayesian bootstrap."""
    draw_count = len(class_weight)

    def sample_simplex(count: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        weight = rng.gamma(count, size=(draw_count, *count.shape))
        return normalize_segments(np.maximum(weight, np.finfo(float).tiny), tuple(sizes))

    component_weight = level_probability = None
    if member.component_class is not None:
        sizes = np.bincount(member.component_class)
        component_weight = sample_simplex(member.statistics.count + 1, sizes)
    if member.level_count is not None and member.features is not None:
        count = member.level_estimator.estimate_weight(member.level_count)
        level_probability = sample_simplex(count, member.features.sizes)
    return create_discrete_draws(class_weight, component_weight, level_probability)


class _MemberScorer(DrawScorer):
    """Draws from one member's conjugate posterior, given its assignments, or bootstrap refits."""

    def __init__(
        self, member: Member, class_weight: np.ndarray, seed: int, select_columns: ColumnSelector
    ) -> None:
        rng = np.random.default_rng(seed)
        self.member = member
        self.select_columns = select_columns
        self.draw_count, self.class_count = class_weight.shape
        self.seed = int(rng.integers(2**31))
        self.discrete = _sample_discrete(member, class_weight, rng)
        self.features = select_columns(member.discriminant).features
        self.scalar_draws = None
        self.refits: list[Scorer] = []
        # Every chunk repeats the refits, so it should be as long as memory allows.
        self.cost = RowCost(self.class_count * self.draw_count, 2**20)
        if member.prior is not None:
            posterior = member.posterior
            predictive = create_discriminant(posterior, "predictive", None, member.factorization)
            predictive = select_columns(dataclasses.replace(predictive, features=member.features))
            self.scalar_draws = ScalarDraws(
                predictive, posterior.kappa, member.tail_df, self.draw_count, self.seed
            )
            self.cost = RowCost(self.scalar_draws.row_size, predictive.mean.shape[1] // 16 + 8)
        elif select_columns is not _select_all_columns:  # refits on a few columns fit in memory
            self.refits = list(self._iterate_refits())

    def _iterate_refits(self) -> Iterator[Scorer]:
        refits = iterate_refits(self.member, self.draw_count, self.seed)
        for _ in track_progress(range(self.draw_count), "Bootstrap"):
            yield prepare_scorer(self.select_columns(next(refits).discriminant))

    def _score_refits(self, X: Float[np.ndarray, "N D"]) -> Scores:
        scores = np.empty((self.class_count, len(X), self.draw_count))
        options = select_options(X)
        for draw, scorer in enumerate(self.refits or self._iterate_refits()):
            distances = compute_row_distances(scorer, X, options)
            scores[:, :, draw] = compute_component_log_densities(distances, overflow_safe=True)
        return scores

    def compute_log_joint(self, X: Float[np.ndarray, "N columns"]) -> Scores:
        mapped = X if self.features is None else map_features(self.features, X)[0]
        if self.scalar_draws is None:
            scores = self._score_refits(mapped)
        else:
            scores = self.scalar_draws.compute_log_densities(mapped)
        return self.discrete.compute_log_joint(
            scores, self.member.component_class, self.features, X
        )


def _divide_draws(model: Model, draw_count: int) -> np.ndarray:
    """Return the indices at which to split the draws among the members, by their weights."""
    weights = np.array(model.weights) if any(model.weights) else np.ones(len(model.weights))
    return np.round(draw_count * weights.cumsum()[:-1] / weights.sum()).astype(int)


class ModelScorer(DrawScorer):
    """Each draw takes one member by its weight, and draws from that without its temperature."""

    @np.errstate(all="ignore")
    def __init__(
        self,
        result: FitResult,
        draw_count: int,
        seed: int,
        select_columns: ColumnSelector = _select_all_columns,
    ) -> None:
        model = result.model
        rng = np.random.default_rng(seed)
        self.draw_count = draw_count
        self.class_count = len(result.classes)
        fraction = result.best_member.observed_information / result.summary.design_effect
        class_weight = np.exp(model.discriminant.log_prior) * np.ones((draw_count, 1))
        if model.class_prior is None:
            count = fraction * model.class_weight + (result.best_member.prior is not None)
            class_weight = rng.gamma(count, size=class_weight.shape)
        parts = np.split(class_weight, _divide_draws(model, draw_count))
        self.scorers = [
            _MemberScorer(
                member.scale_weight(fraction), part, int(rng.integers(2**31)), select_columns
            )
            for member, part in zip(model.members, parts, strict=True)
            if len(part)
        ]
        costs = [each.cost for each in self.scorers]
        self.cost = RowCost(
            max(self.class_count * draw_count, *(each.element_count for each in costs)),
            max(each.min_chunk_rows for each in costs),
        )

    def compute_log_joint(self, X: Float[np.ndarray, "N columns"]) -> Scores:
        return np.concatenate([each.compute_log_joint(X) for each in self.scorers], axis=2)
