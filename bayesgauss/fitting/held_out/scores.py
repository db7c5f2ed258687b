"""The one held-out mechanism: a row is scored by a model that learned nothing from it or its group.

For one Gaussian in each class that is closed-form leave-one-out. Whatever else is learned from rows
is learned again in each fold. So are a stack's weights. Only the prior's settings and the
temperatures stay.
"""

from __future__ import annotations

import dataclasses
from functools import cached_property
from itertools import compress

import numpy as np
from jaxtyping import Bool, Float, Integer
from scipy.special import log_softmax, logsumexp

from bayesgauss.core.conjugate import compute_log_class_weight
from bayesgauss.core.leave_one_out import subtract_weight
from bayesgauss.core.scoring import (
    bound_likelihood_ratios,
    compute_observed_fraction,
    interpolate_temperature,
)
from bayesgauss.core.shrinkage import Shrinkage
from bayesgauss.data.labels import FOLD_COUNT
from bayesgauss.data.rows import LabeledRows, fill_with_medians, select_rows
from bayesgauss.data.schema import Table
from bayesgauss.fitting.held_out.calibration import (
    CalibrationRows,
    Pooling,
    fit_pooling,
    fit_temperature,
)
from bayesgauss.fitting.held_out.leave_one_out import count_refits, score_without_rows
from bayesgauss.fitting.latent.em import DEFAULT_TOLERANCE
from bayesgauss.fitting.latent.learner import Learner
from bayesgauss.fitting.summaries.sample import TrainingSample
from bayesgauss.model.member import Member
from bayesgauss.model.model import Model
from bayesgauss.model.prediction import score_under_member

_MAX_SCORE_RANGE = 1e6
# Of EM, in standard deviations. Removing a fold moves a mean of under 2,500 rows by more than this.
_FOLD_TOLERANCE = 1e-2
MAX_ROW_COUNT = 6144

type Indices = Integer[np.ndarray, " n"]


def _normalize_scores(scores: Float[np.ndarray, "... K"]) -> Float[np.ndarray, "... K"]:
    """Make log-densities finite, and relative to each row's largest."""
    scores = np.nan_to_num(scores, nan=-1e300, neginf=-1e300, posinf=1e300)
    return np.maximum(scores - scores.max(-1, keepdims=True), -_MAX_SCORE_RANGE)


class HeldOut:
    """Scores the labelled rows of a sample, which stands for all training rows."""

    def __init__(self, sample: TrainingSample, max_refit_count: int | None = None) -> None:
        self.sample = sample
        self.max_refit_count = max_refit_count  # where a floor leaves rows without a closed form
        self._fold_members: dict[tuple[Member, int], Member] = {}
        self._poolings: dict[Model, list[Pooling]] = {}

    @cached_property
    def learner(self) -> Learner:
        return Learner(self.sample)

    @cached_property
    def learners(self) -> list[Learner]:
        """For each fold, a learner of the other rows."""
        return [Learner(self.sample.exclude_fold(fold)) for fold in range(FOLD_COUNT)]

    @cached_property
    def completed(self) -> HeldOut:
        """The same rows and folds, with medians for the missing numeric values."""
        sample = self.sample
        X = self.sample.rows.values
        if not self._has_missing_values.any():
            return self
        X = np.where(sample.schema.is_categorical, X, fill_with_medians(X))
        return HeldOut(dataclasses.replace(sample, rows=sample.rows._replace(values=X)))

    @cached_property
    def _has_missing_values(self) -> Bool[np.ndarray, " D"]:
        return np.isnan(self.sample.rows.values).any(0) & ~self.sample.schema.is_categorical

    def has_closed_form(self, member: Member) -> bool:
        if self.sample.rows.groups is not None or not member.recipe.is_plain:
            return False
        if member.latent == {"missing"}:
            return not (self._has_missing_values & member.statistics.active).any()
        return not member.latent

    def leaves_one_out(self, member: Member) -> bool:
        """Return whether a row is scored without only itself, not its fold.

        That includes missing values. EM's expectations then come from the other folds, and under
        them the closed form is exact for the row's observed features.
        """
        is_plain = self.sample.rows.groups is None and member.recipe.is_plain
        is_imputed = member.latent == {"missing"} and not member.has_floor
        return self.has_closed_form(member) or (is_plain and is_imputed)

    def describe_scheme(self, model: Model) -> str:
        if all(map(self.leaves_one_out, model.members)):
            is_limited = model.members[0].has_floor and self.max_refit_count is not None
            return f"{self.max_refit_count}-fold" if is_limited else "leave-one-out"
        scheme = f"{len(np.unique(self.sample.folds))}-fold"
        return scheme if self.sample.rows.groups is None else f"{scheme} by group"

    def select_rows(self, indices: Indices) -> LabeledRows:
        """Return rows, each with the weight that leave-one-out removes."""
        return select_rows(self.sample.rows._replace(weight=self.sample.removed), indices)

    def count_remaining(self, indices: Indices, by_fold: bool) -> Float[np.ndarray, "n K"]:
        """Return the weight of each class while each row, or its fold, is held out."""
        sample = self.sample
        if by_fold:
            count = np.stack([each.sample.class_weight for each in self.learners])
            return count[sample.folds[indices]]
        count = np.tile(sample.class_weight, (len(indices), 1))
        true_class = np.arange(len(indices)), sample.rows.labels[indices]
        count[true_class] = subtract_weight(count[true_class], sample.removed[indices])
        return count

    def _find_scorable_rows(self, member: Member) -> Bool[np.ndarray, " N"]:
        """Flag the rows without which their class still has rows to be fitted to.

        Maximum likelihood needs two: with one, the class would have a floor for a covariance.
        """
        sample = self.sample
        class_count = len(self.sample.class_weight)
        labels = sample.rows.labels
        count = sample.independent_count
        remaining = np.bincount(labels, count)[labels] - 1
        if sample.rows.groups is not None:
            pairs = labels.astype(int) * FOLD_COUNT + sample.folds
            remaining += 1 - np.bincount(pairs, count)[pairs]
        if not sample.has_all_rows:
            sampled = np.bincount(labels, sample.rows.weights, class_count + 1)
            unsampled = subtract_weight(np.append(sample.class_weight, 0), sampled)
            remaining += unsampled[labels] / sample.unit_weight
        return (labels < class_count) & (remaining > (member.prior is None))

    def select_calibration_rows(self, member: Member, score_count: int = 2**18) -> CalibrationRows:
        """Select the rows for about ``score_count`` scores of a row under a class."""
        sample = self.sample
        class_count = len(sample.class_weight)
        limit = max(256, min(MAX_ROW_COUNT, score_count // class_count))
        indices, weight = sample.select_scored_rows(limit, self._find_scorable_rows(member))
        labels = sample.rows.labels[indices]
        # A class without a selected row still competes, with its proportion of the training rows.
        proportion = np.bincount(labels, weight, class_count) / weight.sum()
        proportion = np.where(
            proportion > 0, proportion, sample.class_weight / sample.class_weight.sum()
        )
        log_prior = np.maximum(np.log(proportion), -_MAX_SCORE_RANGE)[:, None]
        fraction = compute_observed_fraction(member.discriminant, sample.rows.values[indices])
        return CalibrationRows(indices, labels, weight, log_prior, fraction)

    def list_testable_folds(self) -> list[int]:
        """Return the folds that have labelled rows, and leave some to be fitted to."""
        sample = self.sample
        folds = np.unique(sample.folds[sample.rows.labels < len(sample.class_weight)]).tolist()
        return [fold for fold in folds if self.learners[fold].sample.class_weight.any()]

    def get_fold_member(self, member: Member, fold: int) -> Member:
        if (member, fold) not in self._fold_members:
            # Without a prior, or with unlabelled rows, stopping early makes the scores optimistic.
            is_sensitive = member.prior is None or "label" in member.latent
            tolerance = DEFAULT_TOLERANCE if is_sensitive else _FOLD_TOLERANCE
            fitted = self.learners[fold].fit_member(member, tolerance)
            if self.leaves_one_out(member):
                assignment = self.learner.partition(member, member.recipe.metrics[0])[0]
                fitted = self.learner.get_step(member.recipe).accumulate(fitted, assignment)
            elif member.prior is None:
                # A full floor would regularise a class whose final estimate is nearly singular.
                fitted = fitted.copy_with(has_min_floor=member.likelihood_estimate.is_exact)
            self._fold_members[member, fold] = fitted
        return self._fold_members[member, fold]

    def release_members(self) -> None:
        self._fold_members.clear()

    def score_member(
        self,
        member: Member,
        indices: Indices,
        output: str = "log_density",
        masked: Float[np.ndarray, "V n D"] | None = None,
    ) -> Float[np.ndarray, "V n K"]:
        """Return each class's "log_density", or in a column of one the least "outlier_score".

        ``masked`` holds variants of the rows with at most one column masked; by default, the rows.
        Log-densities are relative to each row's largest.
        """
        scores = self._score_unnormalized(member, indices, output, masked)
        return _normalize_scores(scores) if output == "log_density" else scores

    def _score_unnormalized(
        self,
        member: Member,
        indices: Indices,
        output: str = "log_density",
        masked: Float[np.ndarray, "V n D"] | None = None,
    ) -> Float[np.ndarray, "V n K"]:
        rows = self.select_rows(indices)
        class_count = len(self.sample.class_weight)
        masked = rows.values[None] if masked is None else masked

        def score_rows(fitted: Member, selected: Indices) -> np.ndarray:
            X = masked[:, selected]
            if self.leaves_one_out(member):
                part = select_rows(rows, selected)
                scores = score_without_rows(fitted, part, output, X, self.max_refit_count)
            else:
                table = Table(X.reshape(-1, X.shape[2]), self.sample.schema)
                scores = score_under_member(fitted, table, output).reshape(*X.shape[:2], -1)
            return scores if output == "log_density" else scores.min(-1)[..., None]

        if self.has_closed_form(member):
            return score_rows(member, np.arange(len(indices)))
        scores = np.zeros((*masked.shape[:2], class_count if output == "log_density" else 1))
        for fold in self.list_testable_folds():
            if len(selected := np.flatnonzero(self.sample.folds[indices] == fold)):
                scores[:, selected] = score_rows(self.get_fold_member(member, fold), selected)
        return scores

    def calibrate_member(self, member: Member, default: float = 1.0) -> Member:
        """Return ``member`` with the temperature that suits its held-out scores."""
        rows = self.select_calibration_rows(member)
        scores = np.ascontiguousarray(self.score_member(member, rows.indices)[0].T)
        temperature = fit_temperature(scores, rows, default)
        return member.copy_with(temperature=temperature, adapts_temperature=True)

    def _compute_observed_fraction(
        self, member: Member, indices: Indices, masked: Float[np.ndarray, "V n D"] | None
    ) -> Float[np.ndarray, "V n 1"]:
        masked = self.sample.rows.values[None, indices] if masked is None else masked
        fraction = compute_observed_fraction(member.discriminant, np.concatenate(masked))
        return fraction.reshape(*masked.shape[:2], 1)

    def _score_tempered(
        self, member: Member, indices: Indices, masked: Float[np.ndarray, "V n D"] | None = None
    ) -> Float[np.ndarray, "V n K"]:
        scores = self.score_member(member, indices, masked=masked)
        if not member.adapts_temperature or member.temperature == 1:
            return scores / member.temperature
        fraction = self._compute_observed_fraction(member, indices, masked)
        return scores / interpolate_temperature(member.temperature, fraction)

    def _fit_poolings(self, model: Model, members: list[Member]) -> list[Pooling]:
        """Return, for each fold, how the other folds would pool a stack's members."""
        rows = self.select_calibration_rows(model.members[0], 2**15)
        scores = np.stack([self._score_tempered(each, rows.indices)[0].T for each in members])
        poolings = []
        for fold in range(FOLD_COUNT):
            weight = np.where(self.sample.folds[rows.indices] == fold, 0, rows.weight)
            weights, offset = fit_pooling(scores, rows._replace(weight=weight))
            # Their sum is a temperature, which must stay for thresholds to carry over to new rows.
            scale = sum(model.weights) / (weights.sum() or 1)
            poolings.append(Pooling(scale * weights, min(scale, 1) * offset))
        return poolings

    def score_model(
        self, model: Model, indices: Indices, masked: Float[np.ndarray, "V n D"] | None = None
    ) -> Float[np.ndarray, "V n K"]:
        """Return the weighted sum of the members' tempered log-densities."""
        members = list(compress(model.members, model.weights))
        if (model.class_offset is None and len(model.members) == 1) or not members:
            return model.weights[0] * self._score_tempered(model.members[0], indices, masked)
        if model not in self._poolings:
            self._poolings[model] = self._fit_poolings(model, members)
        folds = self.sample.folds[indices]
        weights, offset = (
            np.array(each)[folds] for each in zip(*self._poolings[model], strict=True)
        )
        total = offset * self._compute_observed_fraction(model.members[0], indices, masked)
        for weight, member in zip(weights.T, members, strict=True):
            total += weight[:, None] * self._score_tempered(member, indices, masked)
        return total

    def _compute_log_class_weight(
        self, model: Model, indices: Indices
    ) -> Float[np.ndarray, "#n K"]:
        """Return the unnormalised log class priors without each row."""
        by_fold = model.is_stack or not self.leaves_one_out(model.members[0])
        count = self.count_remaining(indices, by_fold)
        log_weight = compute_log_class_weight(count, model.members[0].method, model.class_prior)
        # A row that was the only support of every possible class leaves the fitted priors.
        is_possible = np.isfinite(log_weight).any(-1, keepdims=True)
        return np.atleast_2d(np.where(is_possible, log_weight, model.discriminant.log_prior))

    def compute_log_marginal(self, model: Model, indices: Indices) -> Float[np.ndarray, " n"]:
        """Return log p(x) without each row, in the data's units, under the first member."""
        log_prior = log_softmax(self._compute_log_class_weight(model, indices), -1)
        member = model.members[0]
        # The closed form keeps the automatic prior's diagonal target, which every row contributed
        # to. That nearly cancels between classes, but adds about D/N to a row's log-density.
        if self.leaves_one_out(member) and isinstance(member.prior, Shrinkage):
            scores = self._score_by_refitting(member, indices)
        else:
            scores = self._score_unnormalized(member, indices)[0]
        return logsumexp(log_prior + scores, -1)

    def _score_by_refitting(self, member: Member, indices: Indices) -> Float[np.ndarray, "n K"]:
        """Return log-densities from a refit for each row, or past a cost limit for each fold."""
        sample = self.sample
        statistics = member.statistics
        matrices = statistics.scatter if statistics.factor is None else statistics.factor
        refit_cost = matrices[0].size * (len(sample.removed) + statistics.mean.size)
        max_refit_count = FOLD_COUNT if member.latent else self.max_refit_count  # EM iterates
        fold_count = count_refits(len(indices), refit_cost, max_refit_count)
        scores = np.empty((len(indices), len(sample.class_weight)))
        for fold in range(fold_count):
            selected = indices[fold::fold_count]
            weight = sample.rows.weights.copy()
            weight[selected] -= sample.removed[selected]
            remaining = dataclasses.replace(sample, rows=sample.rows._replace(weight=weight))
            table = Table(sample.rows.values[selected], sample.schema)
            refitted = Learner(remaining).fit_member(member)
            scores[fold::fold_count] = score_under_member(refitted, table, "log_density")
        return scores

    def predict_logits(
        self, model: Model, indices: Indices, masked: Float[np.ndarray, "V n D"] | None = None
    ) -> Float[np.ndarray, "V K n"]:
        """Return what the model's discriminants would be without each row."""
        log_weight = self._compute_log_class_weight(model, indices)
        variants = self.score_model(model, indices, masked).mT
        min_ratio = model.min_likelihood_ratio
        return (
            np.stack([bound_likelihood_ratios(each, min_ratio) for each in variants]) + log_weight.T
        )
