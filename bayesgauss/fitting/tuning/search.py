"""Choose the automatic prior's settings by held-out prediction on a bounded sample of rows."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayesgauss.backend import Scalar
from bayesgauss.backend.compilation import Kernel, Operand
from bayesgauss.core.leave_one_out import Removal, prepare_strengths
from bayesgauss.core.shrinkage import PriorTarget, Shrinkage, compute_prior_target
from bayesgauss.core.statistics import ClassStatistics
from bayesgauss.data.labels import FOLD_COUNT
from bayesgauss.data.rows import LabeledRows, round_up_to_power_of_two
from bayesgauss.execution.executors import RowCost, map_rows
from bayesgauss.fitting.held_out.leave_one_out import compute_level_terms
from bayesgauss.fitting.held_out.scores import HeldOut
from bayesgauss.fitting.latent.assignment import Assignment, assign_by_label
from bayesgauss.fitting.latent.em import ExpectationStep
from bayesgauss.fitting.latent.learner import Learner
from bayesgauss.fitting.tuning.criterion import (
    DIAGONAL_SHARES,
    STRENGTH_COUNT,
    StrengthGrid,
    compute_criterion,
    get_targets,
    list_settings,
    score_held_out_rows,
)
from bayesgauss.model.member import Member, Recipe

SEARCH_ROW_COUNT = 1536

type Setting = tuple[float, int]  # γ, and by_range


class SearchHistory(NamedTuple):
    """The criterion over a stream's earlier rows, which are no longer available."""

    losses: Float[np.ndarray, "settings L"]
    strengths: Float[np.ndarray, " L"]
    row_count: float  # the number of scores behind it
    total_weight: float  # of the stream, when it was computed


class _Fit(NamedTuple):
    """A member, with the sample in its features and the assignment behind its statistics."""

    member: Member
    step: ExpectationStep
    assignment: Assignment


class _Fold(NamedTuple):
    """Statistics, and the rows to score under them."""

    member: Member
    target: PriorTarget
    null_space: tuple[Scalar, Scalar]
    rows: LabeledRows  # ``weight`` is that of each score
    removal: Removal | None  # None if the statistics are of other rows
    offset: Float[np.ndarray, "N K"]


def _fit_member(learner: Learner, template: Member, iteration_count: int) -> _Fit:
    member, assignment = learner.start_member(template, template.recipe.metrics[0])
    step = learner.get_step(template.recipe)
    for _ in range(iteration_count):
        assignment = step.assign(member)
        member = step.accumulate(member, assignment)
    return _Fit(member, step, assignment)


def _fit_single_gaussians(learner: Learner, member: Member) -> _Fit:
    """Return a fit from which the sample's rows can be removed: the member itself, if possible."""
    if member.latent or not member.recipe.is_plain:
        return _fit_member(learner, member.copy_with(recipe=Recipe()), 0)
    step = learner.get_step(member.recipe)
    return _Fit(member, step, assign_by_label(step.rows, step.class_count))


def _project_on_span(
    fit: _Fit, target: PriorTarget
) -> tuple[np.ndarray, ClassStatistics, PriorTarget, tuple[Scalar, Scalar]]:
    """Restate wide rows in an orthonormal basis of their span, scaled so that D is I."""
    rows = fit.step.rows
    active = fit.member.statistics.active
    standardized = (rows.values - target.mean) / np.sqrt(target.variance)
    values = np.ascontiguousarray(np.linalg.qr(standardized[:, active].T, mode="r").T)
    step = ExpectationStep(rows._replace(values=values), None, fit.step.class_count)
    statistics = step.accumulate(fit.member.copy_with(level_count=None), fit.assignment).statistics
    null_space = active.sum() - statistics.active.sum(), np.log(target.variance[active]).sum()
    target = target._replace(mean=np.zeros(values.shape[1]), variance=np.ones(values.shape[1]))
    return values, statistics, target, null_space


class PriorSearch:
    """The criterion as a function of γ and the target, each value a curve over λ.

    Missing values are filled with medians, since EM's would reveal the label. The members are
    those after ``iteration_count`` steps of EM, fitted for the first ``fold_count`` folds.
    """

    def __init__(
        self,
        member: Member,
        held_out: HeldOut,
        history: SearchHistory | None = None,
        iteration_count: int = 0,
        fold_count: int = FOLD_COUNT,
        row_limit: int = SEARCH_ROW_COUNT,
        strength_count: int = STRENGTH_COUNT,
    ) -> None:
        self.held_out = held_out.completed
        self.sample = held_out.completed.sample
        self.history = history
        self.row_limit = row_limit
        self.structure = member.statistics.structure
        self.fits: dict[int | None, _Fit] = {}
        labeled = member.copy_with(latent=member.latent - {"missing", "label"})
        if iteration_count or not self.held_out.has_closed_form(labeled):
            for fold in self.held_out.list_testable_folds()[:fold_count]:
                self.fits[fold] = _fit_member(self.held_out.learners[fold], member, iteration_count)
        if not self.fits:
            self.fits[None] = _fit_single_gaussians(self.held_out.learner, member)
        self.class_weight = np.max([fit.member.class_weight for fit in self.fits.values()], axis=0)
        self.grid = StrengthGrid(self.class_weight, self.sample.unit_weight, strength_count)
        self.dimension = next(iter(self.fits.values())).member.statistics.active.sum()
        self.is_wide = self.structure.dense and len(self.sample.removed) < self.dimension
        # The wide form refits on the sample, which in a resumed stream lacks the earlier rows.
        self.is_wide &= self.sample.has_all_rows
        self.benchmark: Scalar = np.inf
        self.losses = dict[Setting, np.ndarray]()
        self._folds: dict[tuple[int, int], list[_Fold]] = {}

    def _create_folds(self, by_range: int, row_limit: int) -> list[_Fold]:
        sample = self.sample
        held_out = self.held_out
        by_fold = None not in self.fits
        component_count, feature_count = next(iter(self.fits.values())).member.statistics.mean.shape
        cost = component_count * max(
            1, feature_count / (8 if self.structure.form == "diagonal" else 64)
        )
        row_limit = min(row_limit, round_up_to_power_of_two(max(128, 2**18 / cost)))
        is_eligible = np.isin(sample.folds, np.array([*self.fits])) if by_fold else True
        all_indices, weight = sample.select_scored_rows(row_limit, is_eligible)
        # Rare classes are oversampled, and their priors must match.
        proportion = np.bincount(sample.rows.labels[all_indices], weight, len(self.class_weight))
        boost = proportion / weight.sum() * sample.class_weight.sum() / sample.class_weight
        folds = []
        for fold, fit in self.fits.items():
            is_scored = sample.folds[all_indices] == fold if by_fold else ...
            if not len(indices := all_indices[is_scored]):
                continue
            member = fit.member
            values = fit.step.rows.values
            null_space: tuple[Scalar, Scalar] = (0.0, 0.0)
            rows = held_out.select_rows(indices)
            count = held_out.count_remaining(indices, by_fold)
            removal = None if by_fold else Removal(rows.labels, rows.weights)
            offset = np.log1p(count) + np.log(np.where(boost > 0, boost, 1))
            offset += compute_level_terms(
                member, rows._replace(weight=0 * rows.weights) if by_fold else rows
            )
            offset[:, member.class_weight == 0] = -np.inf
            target = compute_prior_target(member.statistics, by_range, self.grid.unit_weight)
            if self.is_wide and member.statistics.active.any():
                values, statistics, target, null_space = _project_on_span(fit, target)
                member = member.copy_with(statistics=statistics)
            rows = LabeledRows(values[indices], rows.labels, weight[is_scored])
            folds.append(_Fold(member, target, null_space, rows, removal, offset))
        return folds

    def _score_fold(self, fold: _Fold, diagonal_share: float) -> np.ndarray:
        member = fold.member
        strength_count = len(self.grid.strengths)
        arguments = self.grid.strengths, diagonal_share, self.grid.unit_weight, fold.null_space
        downdate = dataclasses.replace(
            prepare_strengths(member.statistics, fold.target, *arguments),
            tail_df=member.tail_df,
            component_class=member.component_class,
        )
        component_count = len(downdate.location)
        rank = downdate.precision.shape[2]
        is_diagonal = self.structure.form == "diagonal"
        size = rank * strength_count if is_diagonal else max(rank, strength_count)
        max_rows = 1 + 2**19 // (component_count * strength_count)  # a dozen such arrays live
        cost = RowCost(component_count * size, min(rank, max_rows))
        extras = fold.rows.labels, fold.removal, fold.offset
        kernel = Kernel(score_held_out_rows)
        operand = Operand(downdate)
        return map_rows(kernel, operand, fold.rows.values, *extras, cost=cost)[0]

    def _evaluate(self, setting: Setting, row_limit: int) -> tuple[np.ndarray, float]:
        """Return the loss under each strength, and the number of scores behind it."""
        diagonal_share, by_range = setting
        if (by_range, row_limit) not in self._folds:
            self._folds[by_range, row_limit] = self._create_folds(by_range, row_limit)
        folds = self._folds[by_range, row_limit]
        scores = np.concatenate([self._score_fold(fold, diagonal_share) for fold in folds])
        weight = np.concatenate([fold.rows.weights for fold in folds])
        losses, min_loss = compute_criterion(scores, weight, self.dimension, self.benchmark)
        if not self.losses and np.isfinite(min_loss):
            self.benchmark = min_loss
        if self.history is None:
            return losses, weight.sum()
        earlier = self.history.losses[list_settings(self.structure).index(setting)]
        earlier = np.interp(np.log(self.grid.strengths), np.log(self.history.strengths), earlier)
        # Scores from when the stream was shorter say less about what suits it now.
        earlier_count = self.history.row_count * self.history.total_weight / self.class_weight.sum()
        row_count = earlier_count + weight.sum()
        return (earlier_count * earlier + weight.sum() * losses) / row_count, row_count

    def get_loss(self, setting: Setting) -> float:
        """Return the least loss over λ, rounded so that equal settings tie alike in any units."""
        if setting not in self.losses:
            self.losses[setting], self.row_count = self._evaluate(setting, self.row_limit)
        baseline = np.nanmin(next(iter(self.losses.values())))
        curve = self.grid.refine_losses(self.losses[setting], setting, self.row_count)
        return round(curve.min() - baseline, 9)

    def _descend(self, diagonal_share: float, by_range: int) -> float:
        start = DIAGONAL_SHARES.index(diagonal_share)
        for path in (DIAGONAL_SHARES[start + 1 :], DIAGONAL_SHARES[:start][::-1]):
            for step in path:
                if self.get_loss((step, by_range)) >= self.get_loss((diagonal_share, by_range)):
                    break
                diagonal_share = step
            if diagonal_share != DIAGONAL_SHARES[start]:
                break
        return diagonal_share

    def choose_strength(self, setting: Setting, more_rows: bool = False) -> Shrinkage:
        self.get_loss(setting)
        losses = self.losses[setting]
        row_count = self.row_count
        if more_rows and row_count > self.row_limit / 2:
            losses, row_count = self._evaluate(setting, 4 * self.row_limit)
        curve = self.grid.refine_losses(losses, setting, self.row_count)
        strength = self.grid.average_strengths(curve, row_count)
        return Shrinkage(*map(float, (strength, *setting, self.grid.unit_weight)))

    def choose_setting(self) -> Setting:
        settings = [(1.0, 0)]
        diagonal_share = 0.1
        self.get_loss(settings[0])
        for by_range in get_targets(self.structure):
            diagonal_share = self._descend(diagonal_share, by_range)
            settings.append((diagonal_share, by_range))
        return min(settings, key=self.get_loss)

    def choose_shrinkage(self, setting: Setting | None = None) -> Shrinkage:
        # λ matters most, so it gets more rows.
        more_rows = len(self.sample.removed) > 2 * self.row_limit
        return self.choose_strength(setting or self.choose_setting(), more_rows)

    def record_history(self) -> SearchHistory:
        settings = list_settings(self.structure)
        for setting in settings:
            self.get_loss(setting)
        losses = np.nan_to_num([self.losses[setting] for setting in settings], nan=1e9)
        return SearchHistory(
            losses, self.grid.strengths, float(self.row_count), float(self.class_weight.sum())
        )
