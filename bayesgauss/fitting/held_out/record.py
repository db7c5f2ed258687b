"""What a fitted model keeps of its held-out scores, for the decisions that they calibrate.

A row leaves two numbers, in unrelated orders, from which its values cannot be recovered.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer
from scipy.special import ndtr, ndtri

from bayesgauss.backend import Array, get_backend
from bayesgauss.core.scoring import compute_probabilities
from bayesgauss.fitting.held_out.calibration import fit_temperature
from bayesgauss.fitting.held_out.class_scores import (
    ClassScores,
    compute_class_scores,
    pool_class_scores,
)
from bayesgauss.fitting.held_out.scores import MAX_ROW_COUNT, HeldOut
from bayesgauss.fitting.summaries.sample import compute_design_effect
from bayesgauss.model.model import Model

MAX_CONFUSION_CLASSES = 1000


class HeldOutRecord(NamedTuple):
    labels: Integer[np.ndarray, " n"]
    predicted: Integer[np.ndarray, " n"]  # under ``decision_log_prior``
    log_odds: Float[np.ndarray, " n"]  # of the true class under ``log_prior``, ascending
    weight: Float[np.ndarray, " n"]  # sums to about the number of rows, less their copies
    log_prior: Float[np.ndarray, " K"]  # of the training rows, whatever ``class_prior`` is
    decision_log_prior: Float[np.ndarray, " K"]
    outlier_scores: Float[np.ndarray, " m"]  # ascending
    outlier_quantiles: Float[np.ndarray, " m"]  # the normal quantile of each one's rank
    temperature: float  # that calibrates the model's tempered log-densities
    # Row k is class k's mean calibrated probabilities under equal priors; NaN if it has no rows.
    confusion: Float[np.ndarray, "K K"] | None
    min_observed_fraction: float = 0.0  # a row with fewer observed values is unlike these
    design_effect: float = 1.0  # how many of these rows are worth one independent row
    has_predictions: bool = True  # False if only the outlier scores apply to the model
    class_scores: ClassScores | None = None  # None in older files


def compute_log_odds(logits: Float[Array, "K N"]) -> Float[Array, "K N"]:
    """Return log p − log(1 − p), which still orders rows whose probabilities round to one."""
    xp = get_backend(logits)
    logits = xp.maximum(logits - logits.max(0), -1e30)
    is_best = xp.arange(len(logits))[:, None] == logits.argmax(0)
    others = xp.where(is_best, -1e30, logits)
    second = others.max(0)
    log_others = second + xp.log(xp.exp(others - second).sum(0))
    return xp.where(
        is_best, -log_others, logits - xp.log1p(xp.maximum(xp.exp(log_others) - xp.exp(logits), 0))
    )


def _rank_outlier_scores(scores: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the finite scores, ascending, and the normal quantile of each one's rank."""
    order = np.flatnonzero(np.isfinite(scores))
    order = order[np.argsort(scores[order])]
    rank = weight[order].cumsum() - weight[order] / 2 + 0.5
    return scores[order], ndtri(rank / (weight[order].sum() + 1))


@np.errstate(all="ignore")
def record_held_out(model: Model, held_out: HeldOut) -> HeldOutRecord:
    rows = held_out.select_calibration_rows(model.members[0], 2**20)
    indices = rows.indices
    labels = rows.labels
    weight = rows.weight
    scores = np.ascontiguousarray(held_out.score_model(model, indices)[0].T)
    temperature = fit_temperature(scores, rows._replace(observed_fraction=np.ones(len(labels))))
    log_prior = model.compute_class_log_prior(None)
    confusion = None
    if len(log_prior) <= MAX_CONFUSION_CLASSES:
        confusion = np.zeros((len(log_prior), len(log_prior)))
        np.add.at(confusion, labels, weight[:, None] * compute_probabilities(scores / temperature))
        confusion /= confusion.sum(1, keepdims=True)
    outlier_scores = held_out.score_member(model.members[0], indices, "outlier_score").ravel()
    outlier_scores, quantiles = _rank_outlier_scores(outlier_scores, weight)
    class_log_odds = compute_log_odds(scores + log_prior[:, None])
    log_odds = class_log_odds[labels, np.arange(len(labels))]
    order = np.argsort(log_odds)
    decision_log_prior = model.discriminant.log_prior
    scored = held_out.select_rows(indices)._replace(weight=weight)
    sample = held_out.sample
    return HeldOutRecord(
        labels=labels[order],
        predicted=(scores + decision_log_prior[:, None]).argmax(0)[order],
        log_odds=log_odds[order],
        weight=weight[order],
        log_prior=log_prior,
        decision_log_prior=decision_log_prior,
        outlier_scores=outlier_scores,
        outlier_quantiles=quantiles,
        temperature=temperature,
        confusion=confusion,
        min_observed_fraction=float(rows.observed_fraction.min(initial=1)),
        design_effect=compute_design_effect(np.argsort(order)[:, None], scored),
        class_scores=compute_class_scores(
            class_log_odds, scored, sample.independent_count[indices], sample.class_weight
        ),
    )


def _subsample_sorted(weight: Float[np.ndarray, " n"]) -> tuple[np.ndarray, np.ndarray]:
    """Return a bounded number of evenly spaced indices, and the weight that each stands for."""
    if len(weight) <= MAX_ROW_COUNT:
        return np.arange(len(weight)), weight
    step = weight.sum() / MAX_ROW_COUNT
    picks = np.searchsorted(weight.cumsum()[:-1], step * (np.arange(MAX_ROW_COUNT) + 0.5))
    indices, counts = np.unique(picks, return_counts=True)
    return indices, counts * step


def _recover_outlier_weight(record: HeldOutRecord) -> Float[np.ndarray, " m"]:
    rank = ndtr(record.outlier_quantiles)
    bounds = np.r_[0, (rank[1:] + rank[:-1]) / 2, 1]
    return (record.weight.sum() * np.diff(bounds))[: len(rank)]


@np.errstate(all="ignore")
def pool_records(earlier: HeldOutRecord, later: HeldOutRecord, discount: float) -> HeldOutRecord:
    """Add the record of a stream's later rows, which may be too few to calibrate anything.

    The ``earlier`` scores came from a model of fewer rows, so their weights get a ``discount``.
    """
    records = (earlier, later)
    factors = np.array([discount, 1])

    def sort_together(field: str, weights: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(concatenate_field(field))
        kept, weight = _subsample_sorted(np.concatenate([discount * weights[0], weights[1]])[order])
        return order[kept], weight

    def concatenate_field(field: str) -> np.ndarray:
        return np.concatenate([getattr(record, field) for record in records])

    class_weight = factors[:, None] * [
        np.bincount(record.labels, record.weight, len(later.log_prior)) for record in records
    ]
    confusion = None
    if earlier.confusion is not None and later.confusion is not None:
        stack = class_weight[:, :, None] * np.nan_to_num([earlier.confusion, later.confusion])
        confusion = stack.sum(0) / class_weight.sum(0)[:, None]
    order, weight = sort_together("outlier_scores", list(map(_recover_outlier_weight, records)))
    scores, quantiles = _rank_outlier_scores(concatenate_field("outlier_scores")[order], weight)
    order, weight = sort_together("log_odds", [earlier.weight, later.weight])
    class_scores = None
    if earlier.class_scores is not None and later.class_scores is not None:
        parts = [earlier.class_scores, later.class_scores]
        kept_fraction = len(order) / (len(earlier.labels) + len(later.labels))
        class_scores = pool_class_scores(parts, class_weight, kept_fraction)
    log_temperature = np.log([earlier.temperature, later.temperature])
    return later._replace(
        **{name: concatenate_field(name)[order] for name in ("labels", "predicted", "log_odds")},
        weight=weight,
        outlier_scores=scores,
        outlier_quantiles=quantiles,
        temperature=float(np.exp(np.average(log_temperature, weights=class_weight.sum(1)))),
        confusion=confusion,
        class_scores=class_scores,
    )
