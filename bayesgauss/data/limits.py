"""The sizes and magnitudes that a fit accepts."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float

from bayesgauss.core.statistics import ClassStatistics, expand_factor
from bayesgauss.core.structure import STRUCTURES
from bayesgauss.data.schema import Schema

MAX_COVARIANCE_ENTRIES = 10**8
MAX_VALUE = 1e100
MIN_RANGE = 1e-100


def validate_size(class_count: int, feature_count: int, covariance_type: str) -> None:
    """Raise ``ValueError``, before any allocation, for matrices that would not fit in memory."""
    structure = STRUCTURES[covariance_type]
    shape = structure.get_stack_shape(class_count, feature_count)
    entry_count = max(class_count * feature_count, math.prod(shape))
    if entry_count > MAX_COVARIANCE_ENTRIES:
        simpler = "'diag'" if feature_count**2 > MAX_COVARIANCE_ENTRIES else "'tied' or 'diag'"
        raise ValueError(
            f"A {covariance_type!r} model of {class_count:,} classes and {feature_count:,} "
            f"features has {entry_count:,} covariance entries, over the limit of "
            f"{MAX_COVARIANCE_ENTRIES:,}. "
            + (f"Use covariance_type={simpler}, or reduce" if structure.dense else "Reduce")
            + " the features first, for example with PCA."
        )


def convert_to_dense(statistics: ClassStatistics) -> ClassStatistics:
    validate_size(len(statistics.count), len(statistics.minimum), statistics.covariance_type)
    return expand_factor(statistics)


def validate_magnitudes(
    minimum: Float[np.ndarray, " D"], maximum: Float[np.ndarray, " D"], schema: Schema
) -> None:
    """Raise ``ValueError`` for a feature whose variance float64 cannot hold."""
    is_large = (maximum > MAX_VALUE) | (minimum < -MAX_VALUE)
    if is_large.any():
        raise ValueError(
            f"{schema.describe_column(int(is_large.argmax()))} has values beyond ±{MAX_VALUE:g}, "
            "too large to square. Rescale it, or use NaN for a missing value."
        )
    is_small = (maximum > minimum) & (maximum - minimum < MIN_RANGE)
    if is_small.any():
        raise ValueError(
            f"{schema.describe_column(int(is_small.argmax()))} varies by less than {MIN_RANGE:g}, "
            "too little to square. Rescale it."
        )
