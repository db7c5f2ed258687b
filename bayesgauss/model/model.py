"""A fitted model: class priors, and a weighted sum of one or more members' log-densities."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from bayesgauss.backend import map_leaves
from bayesgauss.backend.compilation import Operand
from bayesgauss.core.conjugate import compute_log_prior
from bayesgauss.core.discriminant import Discriminant, StackedDiscriminant
from bayesgauss.core.scoring import (
    Scorer,
    StackedScorer,
    get_member_scorers,
    optimize_scorer,
    prepare_any_scorer,
)
from bayesgauss.core.structure import get_diagonal
from bayesgauss.model.member import Member, get_fields


def _convert_to_float32(scorer: Any) -> Any:
    single = map_leaves(lambda x: x.astype(np.float32) if x.dtype.kind == "f" else x, scorer)
    if isinstance(scorer, StackedScorer):
        members = tuple(map(_convert_to_float32, scorer.members))
        return dataclasses.replace(single, members=members, features=scorer.features)
    # Rows are transformed and centered in float64.
    discriminant = dataclasses.replace(single.discriminant, features=scorer.discriminant.features)
    return dataclasses.replace(
        single, center=scorer.center, discriminant=discriminant, expansion=None
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """The first member provides densities and samples. It is immutable, so threads may share it."""

    members: tuple[Member, ...]
    class_weight: Float[np.ndarray, " K"]  # the weight of each class, over all training rows
    class_prior: Float[np.ndarray, " K"] | None = None
    dtype: str = "float64"
    weights: tuple[float, ...] = (1.0,)  # of the members' tempered log-densities
    min_likelihood_ratio: Float[np.ndarray, " K"] | None = None
    class_offset: Float[np.ndarray, " K"] | None = None  # which normalises their weighted sum
    candidates: dict[str, list[Any]] | None = None  # of a stack: the columns of a table of them

    def __getstate__(self) -> dict[str, Any]:
        return get_fields(self)

    def copy_with(self, **changes: Any) -> Model:
        return dataclasses.replace(self, **changes)

    def with_member(self, member: Member) -> Model:
        """Return the model of ``member`` alone, with the same class priors and precision."""
        return Model((member,), self.class_weight, self.class_prior, self.dtype)

    @property
    def is_stack(self) -> bool:
        return self.candidates is not None

    @property
    def is_calibrated(self) -> bool:
        """Whether its probabilities are other than those of one generative model."""
        return self.is_stack or self.members[0].temperature != 1

    @np.errstate(all="ignore")
    def compute_class_log_prior(self, class_prior: np.ndarray | None) -> Float[np.ndarray, " K"]:
        return compute_log_prior(self.class_weight, self.members[0].method, class_prior)

    @cached_property
    def discriminant(self) -> Discriminant | StackedDiscriminant:
        log_prior = self.compute_class_log_prior(self.class_prior)
        members = tuple(
            dataclasses.replace(member.discriminant, log_prior=log_prior) for member in self.members
        )
        if not self.is_stack:
            return members[0]
        weights = np.divide(self.weights, [member.temperature for member in self.members])
        return StackedDiscriminant(
            log_prior, members, weights, self.min_likelihood_ratio, self.class_offset
        )

    @cached_property
    @np.errstate(all="ignore")
    def scorer(self) -> Scorer | StackedScorer:
        scorer = prepare_any_scorer(self.discriminant)
        return optimize_scorer(scorer) if self.is_stack else scorer

    @cached_property
    def operand(self) -> Operand:
        return Operand(self.scorer)

    @cached_property
    @np.errstate(all="ignore")
    def marginal_operand(self) -> Operand:
        """The scorer for rows with missing values, where an expansion speeds up one member too."""
        return self.operand if self.is_stack else Operand(optimize_scorer(self.scorer))

    @cached_property
    def fast_operand(self) -> Operand | None:
        """The scorer for the fast path, in ``dtype`` if that holds it; None if it would cancel."""
        is_single = self.dtype == "float32"
        for member in get_member_scorers(self.scorer):
            discriminant = member.discriminant
            if is_single:
                scale = np.abs(get_diagonal(discriminant.whitener))[:, discriminant.active]
                is_in_range = ((scale > 1e-15) & (scale < 1e15)).all()
                is_single = discriminant.correction is None and bool(is_in_range)
            if discriminant.structure.shared:
                distance = np.square(member.offset).sum(1).max()
                if distance > 1e6:
                    return None
                is_single = is_single and bool(distance < 1e3)
        return Operand(_convert_to_float32(self.scorer)) if is_single else self.operand

    @cached_property
    def log_evidence(self) -> float:
        """log p(X, y); NaN for a stack, an improper prior or latent variables."""
        return np.nan if self.is_stack else self.members[0].compute_log_evidence(self.class_prior)
