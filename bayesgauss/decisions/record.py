"""The held-out record of a fit, as the decisions need it."""

from __future__ import annotations

import warnings

import numpy as np

from bayesgauss.fitting.held_out.record import HeldOutRecord
from bayesgauss.fitting.result import FitResult


def require_record(result: FitResult, purpose: str, consequence: str) -> HeldOutRecord:
    """Return the held-out record. Warn of the ``consequence`` if no row could be held out."""
    if (record := result.held_out) is None or not record.has_predictions:
        raise ValueError(
            f"{purpose} needs held-out scores, which this model lacks: it was saved in format "
            "1, or derived or merged from loaded models without X and y. Fit it again."
        )
    if not len(record.labels):
        warnings.warn(
            f"{purpose} needs held-out rows, but every class has too few rows or groups to hold "
            f"one out, so {consequence}. Fit at least three rows of each class.",
            stacklevel=4,
        )
    return record


def find_absent_classes(result: FitResult, record: HeldOutRecord) -> np.ndarray:
    """Flag the classes that have training rows but no held-out ones."""
    count = result.model.class_weight
    return (count > 0) & (np.bincount(record.labels, minlength=len(count)) == 0)
