"""Weight candidate models' class log-densities by held-out log loss."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from bayesgauss.data.labels import Labels
from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Table
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.conjugate import fit_rows
from bayesgauss.fitting.held_out.calibration import CalibrationRows, Pooling, fit_pooling
from bayesgauss.fitting.latent.clustering import count_components
from bayesgauss.fitting.result import FitResult
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.stack.candidates import Candidate, CandidateFitter
from bayesgauss.model.member import MIN_THREADED_BLAS_FEATURES

# A member goes if that raises the log loss by less than this fraction, for each factor of e by
# which it lowers the cost of scoring.
_LOSS_PER_COST = 0.02
_FIXED_COST = 6000  # multiplications that take as long as the rest of a row's prediction
_LOSS_OFFSET = 0.005  # so that relative changes of a negligible log loss do not count
_OUTLIER_PSEUDOCOUNT = 1 / 32  # rows of a class that are allowed for wherever another is likely


def _select_members(candidates: list[Candidate], rows: CalibrationRows) -> Pooling:
    """Pool the candidates that are worth their cost, by backward elimination."""
    scores = np.stack([each.scores for each in candidates])
    costs = np.array([each.cost for each in candidates])
    weights, offset = fit_pooling(scores, rows)

    def compute_objective(weights: np.ndarray) -> float:
        loss = Pooling(weights, offset).compute_loss(scores, rows)[0] / rows.weight.sum()
        cost = _FIXED_COST + costs @ (weights > 0)
        return round(np.log(loss + _LOSS_OFFSET) + _LOSS_PER_COST * np.log(cost), 7)

    while np.count_nonzero(weights) > 1:
        trials = weights * (1 - np.eye(len(weights))[weights > 0])
        trials *= weights.sum() / trials.sum(1, keepdims=True)
        objectives = [*map(compute_objective, trials)]
        if min(objectives) > compute_objective(weights):
            break
        weights = trials[np.argmin(objectives)]
    if (is_kept := weights > 0).any():
        weights[is_kept], offset = fit_pooling(scores[is_kept], rows)
    return Pooling(weights.round(3), offset.round(3))


def _describe_candidates(
    candidates: list[Candidate], weights: np.ndarray, row_count: int
) -> dict[str, list[Any]]:
    """``row_count`` is that of the largest class."""
    settings = [each.settings for each in candidates]
    return {
        "n_components": [
            int(count_components(row_count, each.component_count)) for each in settings
        ],
        "tail_df": [each.tail_df or np.inf for each in settings],
        "feature_transform": [
            "rank" if each.selected_count else "asinh" if each.transform else None
            for each in settings
        ],
        "n_selected": [each.selected_count for each in settings],
        "covariance_type": [each.covariance_type for each in settings],
        "indicators": [each.indicators for each in settings],
        "error": [each.error for each in candidates],
        "log_loss": [each.log_loss for each in candidates],
        "temperature": [each.template.temperature for each in candidates],
        "weight": weights.tolist(),
    }


def _rank_candidate(candidate: Candidate) -> tuple[bool, float]:
    """The first must be a density over the table's own columns, as a mixture classifier is."""
    settings = candidate.settings
    is_density = not (settings.indicators or settings.selected_count)
    return not (is_density and settings.covariance_type == "full"), candidate.log_loss


def _compute_min_likelihood_ratio(result: FitResult) -> Float[np.ndarray, " K"]:
    """A class's n rows cannot rule out that a fraction of about 1/n of it looks like another."""
    assert result.sample is not None
    count = result.model.class_weight / min(1.0, result.sample.unit_weight)
    return np.where(count > 0, _OUTLIER_PSEUDOCOUNT / np.maximum(count, 1), 0)


@np.errstate(all="ignore")
def fit_stack(
    settings: Settings, seed: int, classes: Labels, table: Table, rows: LabeledRows
) -> FitResult:
    result = fit_rows(settings, classes, table, rows)
    assert result.sample is not None
    with limit_blas_threads(table.schema.feature_count < MIN_THREADED_BLAS_FEATURES):
        fitter = CandidateFitter(result.best_member, result.sample, seed)
        candidates = sorted(fitter.fit_candidates(), key=_rank_candidate)
        weights = np.ones(1)
        offset = min_ratio = None  # with no row to hold out, the conjugate model stays
        if len(fitter.rows.indices):
            weights, offset = _select_members(candidates, fitter.rows)
            min_ratio = _compute_min_likelihood_ratio(result)
        kept = [index for index, weight in enumerate(weights) if weight > 0 or index == 0]
        members = tuple(fitter.fit_final_member(candidates[index]) for index in kept)
    model = result.model.copy_with(
        members=members,
        weights=tuple(weights[kept].tolist()),
        min_likelihood_ratio=min_ratio,
        class_offset=offset,
        candidates=_describe_candidates(candidates, weights, fitter.class_sizes.max()),
    )
    return dataclasses.replace(result, model=model)
