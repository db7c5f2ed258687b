"""Forward selection of features by Wilks' lambda."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.core.structure import replace_zeros


def select_forward(
    X: Float[np.ndarray, "N D"],
    labels: Integer[np.ndarray, " N"],
    weight: Float[np.ndarray, " N"],
    count: int,
    ridge: float,
) -> Integer[np.ndarray, " count"]:
    """Return ``count`` columns, each the one that most lowers det(within) / det(total) scatter.

    ``ridge`` times each column's total scatter is added to both. Only the selected columns of the
    two Cholesky factors are formed, so the cost is linear in D.
    """
    membership = (labels == np.unique(labels)[:, None]) * weight
    class_mean = membership @ X / replace_zeros(membership.sum(1))[:, None]
    within = X - class_mean[np.unique(labels, return_inverse=True)[1]]
    residuals = np.stack([within, X - np.average(X, 0, weight)]) * np.sqrt(weight)[:, None]
    residuals /= replace_zeros(np.linalg.norm(residuals[1], axis=0))
    remaining = np.einsum("snd,snd->sd", residuals, residuals) + ridge
    factors = np.zeros((2, count, X.shape[1]))
    selected: list[int] = []
    for step in range(count):
        ratio = (remaining[0] / remaining[1]).astype(np.float32)  # rounding error breaks no tie
        ratio[selected] = np.inf
        selected.append(column := int(ratio.argmin()))
        products = np.vecmat(residuals[:, :, column], residuals)
        products -= np.vecmat(factors[:, :, column], factors)
        factors[:, step] = products / np.sqrt(remaining[:, column, None])
        remaining = np.maximum(remaining - np.square(factors[:, step]), ridge)
    return np.array(selected)
