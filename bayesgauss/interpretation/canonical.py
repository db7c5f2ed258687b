"""Canonical discriminant coordinates: the directions in which the class means differ most."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from jaxtyping import Bool, Float

from bayesgauss.backend import Array, get_backend
from bayesgauss.backend.compilation import Kernel, Operand
from bayesgauss.core.conjugate import NIW
from bayesgauss.core.marginal import condition_on_observed, index_missing
from bayesgauss.core.scoring import ScoringOptions
from bayesgauss.core.shrinkage import Shrinkage, compute_prior_target
from bayesgauss.core.statistics import (
    ClassStatistics,
    compute_class_variances,
    compute_pooled_moments,
)
from bayesgauss.core.structure import replace_zeros, scale_matrices
from bayesgauss.data.limits import convert_to_dense
from bayesgauss.data.schema import Table
from bayesgauss.execution.executors import RowCost, map_rows
from bayesgauss.fitting.result import FitResult
from bayesgauss.model.member import Member
from bayesgauss.model.prediction import get_output_dtype, predict_rows, score_rows

MIN_EIGENVALUE = 1e-10  # of a correlation matrix; a smaller one is rounding error


class _Projection(NamedTuple):
    center: Float[Array, " D"]
    active: Bool[Array, " D"]
    scalings: Float[Array, "D A"]
    location: Float[Array, "K D"] | None = None  # the class means less the center
    precision: Float[Array, "D D"] | None = None  # within classes; None if it is diagonal


class Whitening(NamedTuple):
    """The within-class covariance of the P active features, in the unit of each one.

    It has these eigenvalues along ``basis``, and ``complement`` in all other directions.
    """

    unit: Float[np.ndarray, " P"]
    basis: Float[np.ndarray, "P R"]
    eigenvalues: Float[np.ndarray, " R"]
    complement: float

    def apply_power(self, rows: Float[np.ndarray, "N P"], power: float) -> Float[np.ndarray, "N P"]:
        """Multiply by a power of the matrix, which is a pseudo-inverse if it is singular."""
        outside = self.complement**power if self.complement else 0.0
        inside = rows @ self.basis * (self.eigenvalues**power - outside)
        return inside @ self.basis.T + outside * rows

    def shrink_to_diagonal(self, weight: float) -> Whitening:
        """Return the weighted mean of this covariance and that with the variances ``unit²``."""
        return self._replace(
            eigenvalues=(1 - weight) * self.eigenvalues + weight,
            complement=(1 - weight) * self.complement + weight,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class CanonicalAxes:
    """A row has the coordinates ``(x − center) @ scalings``."""

    center: Float[np.ndarray, " D"]
    scalings: Float[np.ndarray, "D A"]
    eigenvalues: Float[np.ndarray, " A"]  # variance between classes over that within, descending
    shrinkage_weight: float  # of the diagonal in the within-class covariance, or 0
    active: Bool[np.ndarray, " D"]
    location: Float[np.ndarray, "K D"]
    whitening: Whitening

    @property
    def names(self) -> list[str]:
        return [f"LD{index + 1}" for index in range(len(self.eigenvalues))]

    @property
    def proportion_of_trace(self) -> Float[np.ndarray, " A"]:
        return self.eigenvalues / self.eigenvalues.sum()

    @cached_property
    def operand(self) -> Operand:
        # An executor finds failed rows by their first output, so there must be one.
        scalings = self.scalings if self.scalings.size else np.zeros((len(self.center), 1))
        return Operand(_Projection(self.center, self.active, scalings))

    @cached_property
    def imputing_operand(self) -> Operand:
        whitening = self.whitening
        precision = None
        if len(whitening.eigenvalues):
            if not whitening.complement and len(whitening.eigenvalues) < len(whitening.unit):
                # Collinear features determine each other, which a small variance expresses.
                whitening = whitening._replace(complement=1e-7)
            inverse = whitening.apply_power(np.eye(len(whitening.unit)), -1)
            precision = np.eye(len(self.center))
            precision[np.ix_(self.active, self.active)] = (
                inverse / whitening.unit / whitening.unit[:, None]
            )
        return Operand(self.operand.host._replace(location=self.location, precision=precision))


def _decompose_within(
    statistics: ClassStatistics, variance: Float[np.ndarray, " D"] | None = None
) -> Whitening:
    """Return the pooled within-class covariance, in the form that the statistics hold.

    ``variance`` is the squared unit of a dense covariance; by default, its own diagonal.
    """
    structure = statistics.structure
    active = statistics.active
    total = statistics.count.sum()
    within = structure.pool_classes(statistics.count) @ compute_class_variances(statistics) / total
    if variance is None:
        variance = np.where(within > 0, within, compute_pooled_moments(statistics).variance)
    variance = variance[active]
    if not structure.dense or not active.any():
        if structure.form == "scalar" and within[active].any():
            variance = np.full_like(variance, within[active].mean())
        return Whitening(np.sqrt(variance), np.empty((len(variance), 0)), np.empty(0), 1.0)
    unit = np.sqrt(variance)
    scale = (within[active] > 0) / unit / np.sqrt(total)
    if statistics.factor is None:
        scatter = statistics.scatter.sum(0)[np.ix_(active, active)]
        eigenvalues, basis = np.linalg.eigh(scatter * scale * scale[:, None])
    else:
        rows = statistics.factor.reshape(-1, len(active))[:, active] * scale
        if len(rows) >= len(unit):
            eigenvalues, basis = np.linalg.eigh(rows.T @ rows)
        else:
            basis, singular_values, _ = np.linalg.svd(rows.T, full_matrices=False)
            eigenvalues = np.square(singular_values)
    is_kept = eigenvalues > MIN_EIGENVALUE
    return Whitening(unit, basis[:, is_kept], eigenvalues[is_kept], 0.0)


def _compute_axes(
    statistics: ClassStatistics, whitening: Whitening, shrinkage_weight: float = 0.0
) -> CanonicalAxes:
    count = statistics.count
    active = statistics.active
    fraction = count / count.sum()
    is_present = count > 0
    center = np.nan_to_num(fraction @ statistics.mean)
    location = np.where(is_present[:, None] & active, statistics.mean - center, 0)
    whitening = whitening.shrink_to_diagonal(shrinkage_weight)
    standardized = location[:, active] / whitening.unit
    between = np.sqrt(fraction)[:, None] * standardized
    outside = np.square(between - whitening.apply_power(between, 0)).sum()
    if outside > 100 * MIN_EIGENVALUE * (1 + np.square(between).sum()):
        # The means differ where no class varies, so the exact ratio of variances is infinite.
        shrinkage_weight = float(active.sum() / (active.sum() + count.sum()))
        whitening = whitening.shrink_to_diagonal(shrinkage_weight)
    _, lengths, directions = np.linalg.svd(whitening.apply_power(between, -0.5), False)
    rank = np.count_nonzero(lengths > 1e-10 * lengths.max(initial=1))
    axis_count = min(int(is_present.sum()) - 1, int(rank))
    weights = whitening.apply_power(directions[:axis_count], -0.5).T
    # This sign depends on neither the order nor the units of the features.
    centroids = standardized @ weights
    first = (np.abs(centroids) > 1e-6 * np.abs(centroids).max(0)).argmax(0)
    sign = -np.sign(centroids[first, np.arange(axis_count)])
    scalings = np.zeros((len(active), axis_count))
    scalings[active] = sign * weights / whitening.unit[:, None]
    eigenvalues = np.square(lengths[:axis_count])
    return CanonicalAxes(
        center, scalings, eigenvalues, float(shrinkage_weight), active, location, whitening
    )


def _compute_shrinkage_weight(member: Member, prior: Shrinkage) -> float:
    """Return the weight of the diagonal target in the posterior covariances, averaged over rows."""
    count = member.statistics.structure.pool_classes(member.statistics.count)
    prior_fraction = np.average(prior.strength / (prior.strength + count), weights=count)
    return float(prior.diagonal_share * prior_fraction)


def _add_prior_scale(statistics: ClassStatistics, prior: NIW) -> ClassStatistics:
    """Return dense statistics whose covariances include the scale of an explicit prior."""
    statistics = convert_to_dense(statistics)
    count = statistics.structure.pool_classes(statistics.count)
    prior_count = max(prior.df - len(statistics.active) - 1, 0)
    factor = count / replace_zeros(count + prior_count)
    scatter = scale_matrices(statistics.scatter + prior.scale, factor)
    return dataclasses.replace(statistics, scatter=scatter)


_sample_axes_cache: WeakKeyDictionary[ClassStatistics, CanonicalAxes] = WeakKeyDictionary()
_axes_cache: WeakKeyDictionary[FitResult, CanonicalAxes] = WeakKeyDictionary()


@np.errstate(all="ignore")
def get_sample_axes(statistics: ClassStatistics) -> CanonicalAxes:
    """Return the axes of the statistics alone, without a prior. They are computed on first use."""
    if (axes := _sample_axes_cache.get(statistics)) is None:
        axes = _compute_axes(statistics, _decompose_within(statistics))
        _sample_axes_cache[statistics] = axes
    return axes


@np.errstate(all="ignore")
def _compute_model_axes(result: FitResult) -> CanonicalAxes:
    statistics = result.summary.statistics
    member = result.best_member
    prior = member.prior
    if statistics.structure.dense and isinstance(prior, Shrinkage):
        # The target is recomputed in the data's units, since the member may transform them.
        target = compute_prior_target(statistics, prior.by_range, prior.unit_weight)
        whitening = _decompose_within(statistics, target.variance)
        return _compute_axes(statistics, whitening, _compute_shrinkage_weight(member, prior))
    if statistics.structure.dense and isinstance(prior, NIW) and not member.recipe.transform:
        statistics = _add_prior_scale(statistics, prior)
    return get_sample_axes(statistics)


def get_canonical_axes(result: FitResult) -> CanonicalAxes:
    """Return the axes under the model's pooled covariance, which are computed on first use."""
    if (axes := _axes_cache.get(result)) is None:
        axes = _axes_cache[result] = _compute_model_axes(result)
    return axes


def _project_rows(projection: _Projection, X: Float[Array, "N D"]) -> Float[Array, "N A"]:
    """Return coordinates; NaN for a row with an infinity, or with a missing value that matters."""
    xp = get_backend(X)
    centered = xp.where(xp.isnan(X) & ~projection.active, 0, X - projection.center)
    return xp.matmul(centered, projection.scalings) + (0 * centered).sum(1, keepdims=True)


def _project_incomplete_rows(
    _: None,
    options: ScoringOptions,
    projection: _Projection,
    X: Float[Array, "N D"],
    proba: Float[Array, "N K"],
) -> Float[Array, "N A"]:
    """Return expected coordinates, given the observed values and the class probabilities."""
    if not options.max_missing:
        return _project_rows(projection, X)
    assert projection.location is not None
    xp = get_backend(X)
    is_nan = xp.isnan(X)
    expected = xp.matmul(proba, projection.location)
    residual = xp.where(is_nan | ~projection.active, 0, X - projection.center - expected)
    if projection.precision is not None:
        index = index_missing(is_nan & projection.active, options.max_missing)
        residual = condition_on_observed(projection.precision, index, residual[None])[0][0]
    return xp.matmul(expected + residual, projection.scalings)


@np.errstate(all="ignore")
def transform_rows(result: FitResult, table: Table) -> Float[Array, "N A"]:
    """Return the canonical coordinates of rows."""
    axes = get_canonical_axes(result)
    dtype = get_output_dtype(result.model, table.values)
    cost = RowCost(len(axes.center) + len(axes.location), 64)
    coordinates, failed = map_rows(
        Kernel(_project_rows), axes.operand, table.values, cost=cost, dtype=dtype
    )
    if len(failed):
        operand = axes.imputing_operand
        coordinates = score_rows(
            _project_incomplete_rows,
            None,
            (None, operand),
            table,
            predict_rows(result.model, table, "proba", "float64"),
            cost=cost,
            dense=operand.host.precision is not None,
            dtype=dtype,
        )
    return coordinates if axes.scalings.size else coordinates[:, :0]
