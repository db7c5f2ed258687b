"""The candidate members of a stack: which are fitted, and their held-out scores."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from bayesgauss.core.scoring import interpolate_temperature
from bayesgauss.core.shrinkage import Shrinkage
from bayesgauss.core.statistics import pool_statistics
from bayesgauss.data.limits import MAX_COVARIANCE_ENTRIES
from bayesgauss.execution.progress import track_progress
from bayesgauss.fitting.held_out.calibration import compute_row_losses, fit_temperature
from bayesgauss.fitting.held_out.scores import HeldOut
from bayesgauss.fitting.latent.clustering import count_components
from bayesgauss.fitting.summaries.sample import TrainingSample
from bayesgauss.fitting.tuning.criterion import MAX_LOG_LOSS
from bayesgauss.fitting.tuning.search import PriorSearch
from bayesgauss.model.member import Member, Metric, Recipe

_TAIL_DF = 5.0
_ITERATION_COUNT = 2  # of EM, for tails, missing values and unlabelled rows
_NEGLIGIBLE_LOG_LOSS = 0.002
_DENSITY_COST = 150  # multiplications that take as long as a logarithm and an exponential
_MAX_COST = 2e10  # multiplications for one candidate, unless the conjugate fit needs more
_MISSING_VALUE_COST = 4e8  # for each component
_MAX_COVARIANCE_ENTRIES = MAX_COVARIANCE_ENTRIES // 8
_MAX_INDICATOR_COUNT = 200  # a missing level costs the cube of its column's
_SEARCH_ROW_COUNT = 256
_SEARCH_FOLD_COUNT = 2
_SCORED_ROW_COUNT = 2048


class CandidateSettings(NamedTuple):
    component_count: int = 1
    tail_df: float | None = None
    transform: bool = False
    covariance_type: str = "full"
    indicators: bool = False
    metric: Metric = "diagonal"
    selected_count: int = 0


class Candidate(NamedTuple):
    settings: CandidateSettings
    template: Member  # with the tuned prior and temperature
    scores: Float[np.ndarray, "K N"]  # held-out class log-densities, over the temperature
    log_loss: float
    error: float
    cost: float  # of scoring a row, in multiplications


class CandidateFitter:
    """Tunes candidates on the sample of a conjugate fit, and scores them all on the same rows."""

    def __init__(self, base: Member, sample: TrainingSample, seed: int) -> None:
        self.base = base
        self.rng = np.random.default_rng(seed)
        self.held_out = HeldOut(sample)
        self.class_sizes = sample.class_sizes
        score_count = min(2**15, _SCORED_ROW_COUNT * len(self.class_sizes))
        self.rows = self.held_out.select_calibration_rows(base, score_count)
        self.candidates: list[Candidate] = []
        self._attempted: set[CandidateSettings] = set()
        self._add_candidate(CandidateSettings(), base)

    def _add_candidate(self, settings: CandidateSettings, template: Member) -> Candidate:
        rows = self.rows
        scores = np.ascontiguousarray(self.held_out.score_member(template, rows.indices)[0].T)
        self.held_out.release_members()
        temperature = fit_temperature(scores, rows)
        scores /= interpolate_temperature(temperature, rows.observed_fraction)
        losses, proba = compute_row_losses(scores, rows)
        fraction = rows.weight / rows.weight.sum()
        log_loss = round(float(fraction @ np.minimum(losses, MAX_LOG_LOSS)), 9)
        error = float(fraction @ (proba.argmax(0) != rows.labels))
        template = template.copy_with(temperature=temperature)
        self.candidates.append(
            Candidate(
                settings, template, scores, log_loss, error, self._estimate_scoring_cost(settings)
            )
        )
        return self.candidates[-1]

    def _count_components(self, settings: CandidateSettings) -> int:
        return int(count_components(self.class_sizes, settings.component_count).sum())

    def _count_features(self, settings: CandidateSettings) -> int:
        count = settings.selected_count or self.base.statistics.mean.shape[1]
        if settings.indicators and self.base.level_count is not None:
            count += self.base.level_count.shape[1]
        return count

    def _estimate_scoring_cost(self, settings: CandidateSettings) -> float:
        component_count = self._count_components(settings)
        matrix_count = component_count if settings.covariance_type == "full" else 1
        return (
            matrix_count * self._count_features(settings) ** 2 / 2 + component_count * _DENSITY_COST
        )

    def _is_redundant(self, settings: CandidateSettings) -> bool:
        """Return whether a candidate equals a simpler one, or has nothing to add to the others."""
        is_mixture = self._count_components(settings) > len(self.class_sizes)
        return (
            min(each.log_loss for each in self.candidates) < _NEGLIGIBLE_LOG_LOSS
            or (settings.transform and self.held_out.learner.transform is None)
            or (settings.component_count > 1 and not is_mixture and not settings.selected_count)
        )

    def _exceeds_cost_limit(self, settings: CandidateSettings) -> bool:
        component_count = self._count_components(settings)
        feature_count = self._count_features(settings)
        if settings.indicators and self.base.level_count is not None:
            if self.base.level_count.shape[1] > _MAX_INDICATOR_COUNT:
                return True
        elif settings.component_count == 1:
            return False  # it costs no more than the conjugate fit did
        matrix_count = component_count if settings.covariance_type == "full" else 1
        entry_count = matrix_count * feature_count**2
        row_count = _SEARCH_ROW_COUNT + len(self.rows.indices)
        cost: float = entry_count * (15 * feature_count + 4 * row_count)
        cost += 1000 * component_count * row_count
        if "missing" in self.base.latent:
            cost += _MISSING_VALUE_COST * component_count
        return entry_count > _MAX_COVARIANCE_ENTRIES or cost > _MAX_COST

    def _create_template(self, settings: CandidateSettings, prior: Any) -> Member:
        base = self.base
        has_tail = settings.tail_df is not None
        recipe = Recipe(
            settings.component_count,
            settings.transform,
            settings.indicators,
            (settings.metric,),
            _ITERATION_COUNT if has_tail or base.latent else 0,
            int(self.rng.integers(2**31)),
            settings.selected_count,
        )
        latent = base.latent | {"tail"} if has_tail else base.latent
        template = base.copy_with(
            prior=prior, recipe=recipe, tail_df=settings.tail_df, latent=latent
        )
        if settings.covariance_type == base.statistics.covariance_type:
            return template
        return template.copy_with(statistics=pool_statistics(base.statistics))

    def fit_candidate(self, settings: CandidateSettings, source: Candidate) -> Candidate | None:
        """Tune and score a variant of ``source``, or skip it."""
        # Small classes give the same components under several settings.
        key = settings._replace(component_count=self._count_components(settings))
        if key in self._attempted or self._is_redundant(settings):
            return None
        if self._exceeds_cost_limit(settings):
            return None
        self._attempted.add(key)
        prior = source.template.prior
        assert isinstance(prior, Shrinkage)
        template = self._create_template(settings, prior)
        search = PriorSearch(
            template,
            self.held_out,
            fold_count=_SEARCH_FOLD_COUNT,
            row_limit=_SEARCH_ROW_COUNT,
            strength_count=6,
        )
        setting = float(prior.diagonal_share), int(prior.by_range)
        if settings.indicators and settings.component_count == 1:
            setting = search.choose_setting()
        return self._add_candidate(
            settings, template.copy_with(prior=search.choose_strength(setting))
        )

    def fit_candidates(self) -> list[Candidate]:
        raw = self.candidates[0]
        transformed = self.fit_candidate(CandidateSettings(transform=True), raw)
        best, other = sorted([raw, transformed or raw], key=lambda each: each.log_loss)
        # Mixtures alternate between the feature sets and the clustering metrics, for variety.
        plan: list[tuple[Candidate, dict[str, Any]]] = [
            (best, {"tail_df": _TAIL_DF}),
            (best, {"covariance_type": "tied"}),
            (other, {"covariance_type": "tied"}),
            (best, {"component_count": 2}),
            (best, {"component_count": 4, "tail_df": _TAIL_DF}),
            (other, {"component_count": 8}),
            (best, {"component_count": 16, "metric": "pooled"}),
            (other, {"component_count": 48}),
            (best, {"component_count": 48}),
            (best, {"component_count": 48, "metric": "pooled"}),
        ]
        # Mixtures of the ranks of a few features find thresholds, and are cheap to score.
        if varying_count := int(self.base.statistics.active.sum()):
            plan += [
                (raw, {"selected_count": min(count, varying_count), "component_count": components})
                for count, components in ((4, 16), (8, 16), (16, 4))
            ]
        if self.base.level_count is not None:
            plan += [
                (best, {"indicators": True, "covariance_type": "tied"}),
                (other, {"indicators": True, "covariance_type": "tied"}),
                (best, {"indicators": True}),
                (best, {"indicators": True, "component_count": 8}),
            ]
        for source, changes in track_progress(plan, "Candidates"):
            self.fit_candidate(source.settings._replace(**changes), source)
        return self.candidates

    def fit_final_member(self, candidate: Candidate) -> Member:
        """Return what was scored: a single Gaussian of all rows, or the recipe on the sample."""
        template = candidate.template
        is_conjugate = candidate.settings == CandidateSettings()
        if is_conjugate or self.held_out.has_closed_form(template):
            return template
        return self.held_out.learner.fit_member(template)
