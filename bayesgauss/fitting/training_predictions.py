"""Held-out predictions of the rows that users pass as the training rows."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.core.scoring import compute_probabilities
from bayesgauss.data.rows import LabeledRows, select_rows
from bayesgauss.data.schema import Table
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.held_out.scores import HeldOut
from bayesgauss.fitting.result import FitResult
from bayesgauss.fitting.summaries.repeats import hash_rows
from bayesgauss.fitting.summaries.sample import create_sample
from bayesgauss.fitting.summaries.training_rows import has_all_rows, restore_groups
from bayesgauss.model.member import MIN_THREADED_BLAS_FEATURES
from bayesgauss.model.prediction import predict_rows

_MAX_OVERLAP = 0.5  # the fraction of new rows that may equal training rows by chance


def hold_out_training_rows(
    result: FitResult, rows: LabeledRows, max_refit_count: int | None = None
) -> tuple[HeldOut, Integer[np.ndarray, " N"]]:
    """Validate training rows. Return their scorer, and each one's index in its sample.

    The index is −1 for a row whose label the fit did not use.
    """
    rows = restore_groups(result.summary, result.validate_training_rows(rows))
    is_used = rows.weights > 0
    used = rows if is_used.all() else select_rows(rows, np.flatnonzero(is_used))
    sample, inverse = create_sample(used, result.model.class_weight, result.schema)
    held_out = HeldOut(sample, max_refit_count)
    is_plain = all(each.recipe.is_plain and not each.latent for each in result.model.members)
    if not (is_plain or has_all_rows(result.summary, rows)):
        raise ValueError(
            "These are not the rows that the model was fitted on: all of its rows are needed to "
            "refit it in folds. Pass the training X, y and sample_weight."
        )
    indices = np.full(len(is_used), -1)
    indices[is_used] = np.where(used.labels < len(result.classes), inverse, -1)
    return held_out, indices


@np.errstate(all="ignore")
def predict_held_out(result: FitResult, rows: LabeledRows) -> Float[np.ndarray, "N K"]:
    """Return each training row's class probabilities without it, its copies and its group."""
    held_out, indices = hold_out_training_rows(result, rows)
    proba = np.empty((len(indices), len(result.classes)))
    labeled = np.arange(held_out.sample.class_sizes.sum())  # they come first in the sample
    with limit_blas_threads(result.schema.feature_count < MIN_THREADED_BLAS_FEATURES):
        logits = held_out.predict_logits(result.model, labeled)[0]
    proba[indices >= 0] = compute_probabilities(logits)[indices[indices >= 0]]
    unused = Table(rows.values[indices < 0], result.schema)
    proba[indices < 0] = predict_rows(result.model, unused, "proba", "float64")
    return proba


def detect_training_rows(result: FitResult, rows: LabeledRows) -> bool:
    """Return whether these are the training rows or new ones. Raise ``ValueError`` if unclear."""
    summary = result.summary
    sample = result.sample
    try:
        if has_all_rows(summary, result.validate_training_rows(rows)):
            return True
        is_consistent = True
    except ValueError:
        is_consistent = False
    if sample is None or summary.covered_fraction < 1 / 2:
        # There are no rows to look up, so only the statistics can rule them out.
        is_unclear = is_consistent or len(rows.labels) == summary.row_count
    else:
        keys, known = (hash_rows(each._replace(groups=None)) for each in (rows, sample.rows))
        coverage = sample.rows.weights.sum() / sample.class_weight.sum()
        is_discrete = (sample.independent_count > 1).mean() > 0.1
        is_unclear = np.isin(keys, known).mean() > _MAX_OVERLAP * coverage
        is_unclear &= is_consistent or not is_discrete
    if is_unclear:
        raise ValueError(
            "X may hold training rows, but X, y and sample_weight are not exactly those of fit. "
            "Pass training_rows=True if the model was fitted on these rows, or training_rows=False "
            "if they are new."
        )
    return False
