"""One EM loop, for missing values, mixture components, Student-t weights and unlabelled rows."""

from __future__ import annotations

import dataclasses
from functools import cached_property, reduce

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend import Array
from bayesgauss.core.features import FeatureMap
from bayesgauss.core.marginal import Imputer
from bayesgauss.core.statistics import ClassStatistics, find_varying_features
from bayesgauss.core.structure import Matrices, get_diagonal, replace_zeros, scale_matrices
from bayesgauss.data.rows import (
    LabeledRows,
    count_missing_values,
    group_by_missing_count,
    map_to_features,
)
from bayesgauss.data.schema import Schema, Table
from bayesgauss.execution.progress import track_progress
from bayesgauss.fitting.latent.assignment import Assignment, assign_rows
from bayesgauss.fitting.latent.clustering import MIN_COMPONENT_ROWS
from bayesgauss.fitting.latent.imputation import (
    ObservedMoments,
    compute_observed_moments,
    describe_unobserved,
)
from bayesgauss.fitting.summaries.accumulate import (
    accumulate_statistics,
    count_levels,
    merge_any_statistics,
)
from bayesgauss.model.member import Member

# In standard deviations. A posterior built on expected statistics is no more accurate than this.
DEFAULT_TOLERANCE = 1e-3
_MAX_STEP_LENGTH = 16  # of an extrapolation; 1 gives two plain EM steps

type _Gaussians = tuple[Float[np.ndarray, "M D"], Matrices]  # means and whiteners


class ExpectationStep:
    """Training rows on the host, mapped to Gaussian features once for every step."""

    def __init__(self, source: LabeledRows, features: FeatureMap | None, class_count: int) -> None:
        self.source = source._replace(weight=source.weights)
        self.rows = map_to_features(features, self.source)
        self.features = features
        self.class_count = class_count
        values = self.rows.values
        self.missing_count = count_missing_values(Table(values, Schema(values.shape[1])))
        self.has_missing = bool(self.missing_count[self.rows.weights > 0].any())

    @cached_property
    def observed(self) -> ObservedMoments:
        return compute_observed_moments(self.rows, self.class_count)

    def estimate_information(self, member: Member) -> float:
        """Return about what fraction of the complete, labelled rows' information was observed.

        A covariance needs two values of a row, and an unlabelled row counts for nothing.
        """
        fraction = 1 - self.missing_count / max(1, member.statistics.active.sum())
        is_labeled = self.rows.labels < self.class_count
        information = np.square(np.maximum(fraction, 0)) * is_labeled
        return float(np.average(information, weights=self.rows.weights)) or 1.0

    def start(self, member: Member, assignment: Assignment) -> Member:
        """Return ``member`` with statistics that depend on these rows alone.

        Missing values are filled in from independent Gaussians fitted to the observed ones.
        """
        if not self.has_missing:
            return self.accumulate(member, assignment)
        observed = self.observed
        is_varying = find_varying_features(observed.minimum, observed.maximum)
        scale = is_varying / np.sqrt(replace_zeros(observed.within))
        whitener = np.diag(scale) if member.statistics.structure.dense else scale
        gaussians = observed.mean[member.component_classes], whitener[None]
        return self.accumulate(member, assignment, gaussians)

    def assign(self, member: Member) -> Assignment:
        """Divide each row among the components that its label allows, by their probability."""
        return assign_rows(member, self.rows, self.source.values, self.missing_count)

    def accumulate(
        self, member: Member, assignment: Assignment, gaussians: _Gaussians | None = None
    ) -> Member:
        """Return ``member`` with the expected statistics of these rows.

        Missing values are filled in from ``gaussians``, or else from ``member``.
        """
        indices, components, responsibility, tail_weight = assignment
        weight = self.rows.weights[indices] * responsibility
        classes = member.component_classes
        rows = LabeledRows(self.rows.values, components, weight * tail_weight)
        if self.has_missing:
            statistics = self._impute(member, rows, indices, gaussians or _get_gaussians(member))
        else:
            covariance_type = member.statistics.covariance_type
            factor = member.statistics.factor
            statistics = accumulate_statistics(
                rows, len(classes), covariance_type, indices, allow_low_rank=factor is not None
            )
        if member.level_count is None:
            return member.copy_with(statistics=statistics)
        rows = LabeledRows(self.source.values[indices], classes[components], weight)
        level_count = count_levels(self.features, rows, self.class_count)
        return member.copy_with(statistics=statistics, level_count=level_count)

    def iterate(self, member: Member) -> Member:
        """Take one EM step, after dropping any component that has too few rows."""
        assignment = self.assign(member)
        while (classes := member.component_class) is not None:
            sizes = np.bincount(assignment.component, assignment.responsibility, len(classes))
            sizes = np.where(np.bincount(classes)[classes] == 1, np.inf, sizes)
            if sizes.min() >= MIN_COMPONENT_ROWS:
                break
            member = _drop_component(member, int(sizes.argmin()))
            assignment = self.assign(member)
        return self.accumulate(member, assignment)

    def _impute(
        self,
        member: Member,
        rows: LabeledRows,
        indices: Integer[np.ndarray, " n"],
        gaussians: _Gaussians,
    ) -> ClassStatistics:
        """Return the expected statistics of ``rows.values[indices]``, by component."""
        classes = member.component_classes
        covariance_type = member.statistics.covariance_type
        dense = member.statistics.structure.dense
        mean, whitener = gaussians
        precision = whitener.mT @ whitener if dense else np.square(whitener)

        def accumulate_group(max_missing: int, group: np.ndarray) -> ClassStatistics:
            part = LabeledRows(rows.values, rows.labels[group], rows.weights[group])
            imputer = Imputer(mean, precision, max_missing) if max_missing else None
            return accumulate_statistics(
                part, len(classes), covariance_type, indices[group], imputer
            )

        groups = list(group_by_missing_count(self.missing_count[indices], dense))
        parts = (accumulate_group(*group) for group in groups or [(0, indices)])
        return describe_unobserved(reduce(merge_any_statistics, parts), self.observed, classes)


def _get_gaussians(member: Member) -> _Gaussians:
    if member.prior is None:  # a full floor would feed back through the filled values
        member = member.copy_with(unit_weight=0.0)
    return member.discriminant.mean, member.discriminant.whitener


def _drop_component(member: Member, index: int) -> Member:
    statistics = member.statistics
    names = ["count", "mean"] if statistics.structure.shared else ["count", "mean", "scatter"]
    changes = {name: np.delete(getattr(statistics, name), index, 0) for name in names}
    return member.copy_with(
        statistics=dataclasses.replace(statistics, **changes),
        component_class=np.delete(member.component_classes, index),
    )


def run_em(
    member: Member, step: ExpectationStep, max_iterations: int, tolerance: float = DEFAULT_TOLERANCE
) -> tuple[Member, float]:
    """Iterate until means and covariances stop moving. Also return their last change."""
    # With unknown labels or components, extrapolation may reach another local maximum.
    extrapolates = member.prior is None and member.latent == {"missing"}
    history: list[ClassStatistics] = []
    change = 0.0
    for _ in track_progress(range(max_iterations if member.latent else 0), "EM"):
        if len(history) == 3:
            member = _extrapolate_statistics(member, *history)
            history.clear()
        before = member
        member = step.iterate(member)
        change = float(np.abs(_compute_changes(before.statistics, member.statistics)).max())
        if not change > tolerance:
            break
        if extrapolates:
            history.append(member.statistics)
    return member, change


def _extrapolate_statistics(
    member: Member, first: ClassStatistics, second: ClassStatistics, third: ClassStatistics
) -> Member:
    """Extrapolate from three successive estimates by SQUAREM (Varadhan and Roland, 2008)."""
    velocity = _compute_changes(first, second)
    acceleration = _compute_changes(second, third) - velocity
    length = np.clip(np.linalg.norm(velocity) / np.linalg.norm(acceleration), 1, _MAX_STEP_LENGTH)

    def extrapolate_array(a: Array, b: Array, c: Array) -> Array:
        return a + 2 * length * (b - a) + length**2 * ((c - b) - (b - a))

    statistics = dataclasses.replace(
        third,
        mean=extrapolate_array(first.mean, second.mean, third.mean),
        scatter=extrapolate_array(first.scatter, second.scatter, third.scatter),
    )
    extrapolated = member.copy_with(statistics=statistics)
    # EM could not leave a singular covariance again.
    return member if extrapolated.has_floor else extrapolated


def _compute_covariances(statistics: ClassStatistics) -> Matrices:
    count = statistics.structure.pool_classes(statistics.count)
    return scale_matrices(statistics.scatter, 1 / replace_zeros(count))


def _compute_changes(before: ClassStatistics, after: ClassStatistics) -> Float[np.ndarray, " P"]:
    """Return the change of each mean and covariance, in its component's standard deviations."""
    if before.scatter.shape != after.scatter.shape or len(before.count) != len(after.count):
        return np.array([np.inf])
    covariance = _compute_covariances(after)
    variance = get_diagonal(covariance)
    span = after.maximum - after.minimum
    variance = variance + np.median(variance, axis=0) + 1e-24 * np.square(span)
    deviation = np.where(after.active, np.sqrt(variance), np.inf)
    unit = deviation[:, :, None] * deviation[:, None] if covariance.ndim == 3 else deviation**2
    covariance_change = (covariance - _compute_covariances(before)) / unit
    mean_change = (after.mean - before.mean) / deviation
    is_present = after.count > 1e-3 * after.count.mean()  # a vanishing component moves freely
    covariance_change = covariance_change[after.structure.pool_classes(is_present) > 0]
    return np.append(covariance_change, mean_change[is_present])
