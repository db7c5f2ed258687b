"""One generative model: statistics and settings, from which all else is derived on demand."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Integer

from bayesgauss.backend import Array, map_leaves
from bayesgauss.core.conjugate import (
    NIW,
    EstimationMethod,
    Posterior,
    compute_density_shape,
    compute_log_component_weight,
    compute_log_dirichlet_evidence,
    compute_log_evidence,
    compute_log_prior,
    create_discriminant,
    factorize_scale,
    update_prior,
)
from bayesgauss.core.discriminant import MAX_FLOAT32_OFFSET, Discriminant
from bayesgauss.core.features import FeatureMap, LevelEstimator, sum_by_column
from bayesgauss.core.maximum_likelihood import (
    MIN_FLOOR,
    Estimate,
    add_jitter,
    estimate_maximum_likelihood,
    find_singular,
)
from bayesgauss.core.scoring import Scorer, prepare_scorer
from bayesgauss.core.shrinkage import Shrinkage, create_prior
from bayesgauss.core.statistics import ClassStatistics
from bayesgauss.core.structure import Matrices, get_diagonal, replace_zeros, scale_matrices
from bayesgauss.data.limits import convert_to_dense
from bayesgauss.data.rows import LabeledRows, map_to_features
from bayesgauss.execution.threads import limit_blas_threads

type LatentVariable = Literal["missing", "label", "component", "tail"]
type Metric = Literal["diagonal", "pooled", "bimodal"]

# EM approaches a singular covariance without reaching it, so it must be recognised sooner.
_EM_TOLERANCE = 10 * MIN_FLOOR
MIN_THREADED_BLAS_FEATURES = 256
MAX_ITERATIONS = 1000
_ESTIMATES = ("niw", "likelihood_estimate", "_estimate")  # the cached results of factorisations


def get_fields(record: Any) -> dict[str, Any]:
    """Return a dataclass's fields, without what its cached properties have stored."""
    return {each.name: getattr(record, each.name) for each in dataclasses.fields(record)}


class Recipe(NamedTuple):
    """What a member learns from rows beyond statistics, so that a fold can learn it again."""

    component_count: int = 1  # the most in a class
    transform: bool = False
    indicators: bool = False  # whether categorical columns are indicator features, not a factor
    metrics: tuple[Metric, ...] = ("diagonal",)  # of the clustering in each start
    max_iterations: int = MAX_ITERATIONS
    seed: int = 0
    selected_count: int = 0  # if positive, it models the ranks of so many selected columns

    @property
    def feature_key(self) -> tuple[bool, bool, int]:
        """What decides its features."""
        return self.transform, self.indicators, self.selected_count

    @property
    def is_plain(self) -> bool:
        """Whether it gives one Gaussian in each class, of the table's own columns."""
        return self.component_count == 1 and not any(self.feature_key)


@dataclasses.dataclass(frozen=True, eq=False)
class Member:
    """One generative model. It is immutable, so threads may share it."""

    statistics: ClassStatistics  # by component, of the features that ``features`` gives
    method: EstimationMethod
    prior: NIW | Shrinkage | None = None
    temperature: float = 1.0
    latent: frozenset[LatentVariable] = frozenset()  # what the statistics are expectations over
    unit_weight: float = 1.0  # of one independent row, which sizes a maximum-likelihood floor
    component_class: Integer[np.ndarray, " M"] | None = None
    tail_df: float | None = None
    features: FeatureMap | None = None
    level_count: Float[np.ndarray, "K L"] | None = None  # None without a categorical factor
    recipe: Recipe = dataclasses.field(default_factory=Recipe)
    observed_information: float = 1.0  # as a fraction of that of complete, labelled rows
    has_min_floor: Bool[np.ndarray, " C"] | bool = False  # see ``HeldOut.get_fold_member``
    # These keep the predictions of a saved model as they were in the release that saved it.
    adapts_temperature: bool = True
    saved_prior: NIW | None = None  # what that release derived from ``prior``
    floor_statistics: ClassStatistics | None = None  # from which it took any floor

    def __getstate__(self) -> dict[str, Any]:
        return get_fields(self)

    def copy_with(self, **changes: Any) -> Member:
        if {"statistics", "prior"} & changes.keys():
            return dataclasses.replace(self, saved_prior=None, floor_statistics=None, **changes)
        copy = dataclasses.replace(self, **changes)
        if changes.keys() <= {"temperature", "features", "level_count"}:
            vars(copy).update({k: v for k, v in vars(self).items() if k in _ESTIMATES})
        return copy

    def scale_weight(self, factor: float) -> Member:
        """Return the member of rows that carry ``factor`` times the information.

        An automatic prior was estimated from those rows, so it weakens with them.
        """
        if factor == 1:
            return self
        statistics = dataclasses.replace(
            self.statistics,
            count=factor * self.statistics.count,
            scatter=factor * self.statistics.scatter,
            factor=map_leaves(lambda rows: factor**0.5 * rows, self.statistics.factor),
        )
        prior = self.prior
        if isinstance(prior, Shrinkage):
            prior = prior._replace(
                strength=factor * prior.strength, unit_weight=factor * prior.unit_weight
            )
        level_count = None if self.level_count is None else factor * self.level_count
        return self.copy_with(
            statistics=statistics,
            prior=prior,
            level_count=level_count,
            unit_weight=factor * self.unit_weight,
        )

    def to_dense(self) -> Member:
        """Return the same model without the low-rank form."""
        if self.statistics.factor is None:
            return self
        return dataclasses.replace(self, statistics=convert_to_dense(self.statistics))

    @cached_property
    def class_weight(self) -> Float[np.ndarray, " K"]:
        """The total weight of each class."""
        count = self.statistics.count
        return count if self.component_class is None else np.bincount(self.component_class, count)

    def map_to_features(self, rows: LabeledRows) -> LabeledRows:
        """Return rows of the features that the statistics describe."""
        return map_to_features(self.features, rows)

    @property
    def component_classes(self) -> Integer[np.ndarray, " M"]:
        """The class of each component, also where each class has one."""
        classes = self.component_class
        return np.arange(len(self.statistics.count)) if classes is None else classes

    @property
    def is_finite(self) -> bool:
        whitener, correction = self.factorization
        diagonal = get_diagonal(whitener)[:, self.statistics.active]
        is_regular = correction is None or (np.vecdot(correction, correction) < 1).all()
        return bool(is_regular and ((diagonal > 0) & (diagonal < np.inf)).all())

    def _limit_blas_threads(self) -> Any:
        return limit_blas_threads(16 < self.statistics.mean.shape[1] < MIN_THREADED_BLAS_FEATURES)

    @cached_property
    @np.errstate(all="ignore")
    def niw(self) -> Any:
        """The prior, if any, as an NIW whose scale is (D, D) if dense and else (D,)."""
        if not isinstance(self.prior, Shrinkage):
            return self.prior
        return self.saved_prior or create_prior(self.statistics, self.prior)

    @cached_property
    @np.errstate(all="ignore")
    def likelihood_estimate(self) -> Estimate:
        tolerance = _EM_TOLERANCE if "missing" in self.latent else 0.0
        return estimate_maximum_likelihood(
            self.statistics, self.unit_weight, tolerance, self.floor_statistics, self.has_min_floor
        )

    @cached_property
    @np.errstate(all="ignore")
    def _estimate(self) -> tuple[Posterior, tuple[Matrices, Array | None]]:
        with self._limit_blas_threads():
            if self.prior is None:
                return self.likelihood_estimate.posterior, (self.likelihood_estimate.whitener, None)
            posterior = update_prior(self.niw, self.statistics)
            factorization = factorize_scale(posterior)
            if posterior.structure.dense and posterior.factor is None and self.has_proper_prior:
                # Beside a large scatter, rounding error can exceed the prior's scale.
                is_singular = find_singular(posterior.scale, factorization[0])
                if is_singular.any():
                    scale = add_jitter(posterior.scale, is_singular[:, None])
                    posterior = dataclasses.replace(posterior, scale=scale)
                    factorization = factorize_scale(posterior)
            return posterior, factorization

    @property
    def posterior(self) -> Posterior:
        return self._estimate[0]

    @property
    def factorization(self) -> tuple[Matrices, Float[np.ndarray, "M R D"] | None]:
        """The whitener of the posterior's scale, and its low-rank correction."""
        return self._estimate[1]

    @property
    def has_floor(self) -> bool:
        return self.prior is None and bool(self.likelihood_estimate.floor.any())

    @cached_property
    def has_proper_prior(self) -> bool:
        if not isinstance(prior := self.prior, NIW):
            return prior is not None
        structure = self.statistics.structure
        active = self.statistics.active
        variance = (np.diag(prior.scale) if structure.dense else prior.scale)[active]
        if (
            prior.kappa <= 0
            or prior.df <= structure.get_block_size(len(active)) - 1
            or not variance.all()
        ):
            return False
        if not structure.dense or not active.any():
            return True
        unit = np.sqrt(variance)
        return bool(
            np.linalg.eigvalsh(prior.scale[active][:, active] / unit / unit[:, None])[0] > 1e-14
        )

    @property
    def level_estimator(self) -> LevelEstimator:
        return LevelEstimator(float(self.method == "predictive"), self.unit_weight)

    @cached_property
    @np.errstate(all="ignore")
    def discriminant(self) -> Discriminant:
        posterior = self.posterior
        classes = self.component_class
        plain = create_discriminant(posterior, self.method, None, self.factorization, self.tail_df)
        log_weight = level_log_probability = None
        if classes is not None:
            log_weight = compute_log_component_weight(posterior.count, classes)
        if self.level_count is not None:
            weight = self.level_estimator.estimate_weight(self.level_count)
            level_log_probability = np.log(weight / sum_by_column(self.features, weight))  # type: ignore[arg-type]
        offset = np.abs(plain.mean * get_diagonal(plain.whitener))
        features = self.features
        if features is not None and features.center is not None and features.scale is not None:
            relative = np.abs(features.center / replace_zeros(features.scale)) * (
                features.scale > 0
            )
            relative = np.pad(relative, (0, offset.shape[1] - len(relative)))  # for indicators
            offset = offset + relative * np.abs(get_diagonal(plain.whitener))
        return dataclasses.replace(
            plain,
            log_prior=compute_log_prior(self.class_weight, self.method, None),
            temperature=np.asarray(float(self.temperature)),
            component_class=classes,
            log_weight=log_weight,
            features=features,
            level_log_probability=level_log_probability,
            requires_x64=bool(offset.max() > MAX_FLOAT32_OFFSET),
            adapts_temperature=self.adapts_temperature and self.temperature != 1,
        )

    @cached_property
    @np.errstate(all="ignore")
    def scorer(self) -> Scorer:
        return prepare_scorer(self.discriminant)

    @property
    @np.errstate(all="ignore")
    def covariances(self) -> Matrices:
        """By component; posterior means under the predictive method, NaN where there is none."""
        posterior = self.to_dense().posterior
        structure = posterior.structure
        active = posterior.active
        if self.method == "predictive":
            divisor = posterior.df - structure.get_block_size(len(active)) - 1
            factor = 1 / np.where(divisor > 0, divisor, np.nan)
        else:
            _, factor = compute_density_shape(posterior, self.method, posterior.kappa, posterior.df)
        if self.tail_df is not None:  # the covariance of a Student-t exceeds its scale matrix
            factor = factor * (self.tail_df / (self.tail_df - 2) if self.tail_df > 2 else np.nan)
        in_use = np.outer(active, active) if structure.dense else active
        return np.where(in_use, scale_matrices(posterior.scale, factor[: len(posterior.df)]), 0)

    @np.errstate(all="ignore")
    def compute_log_evidence(self, class_prior: Float[np.ndarray, " K"] | None) -> float:
        """Return log p(X, y); NaN if the prior is improper or there are latent variables."""
        if self.latent or not self.has_proper_prior:
            return np.nan
        total = compute_log_evidence(self.niw, self.statistics, class_prior)
        if self.level_count is not None:
            columns = np.split(self.level_count, self.features.sizes.cumsum()[:-1], axis=1)  # type: ignore[union-attr]
            total = total + sum(map(compute_log_dirichlet_evidence, columns))
        return float(total) if np.isfinite(total) else np.nan
