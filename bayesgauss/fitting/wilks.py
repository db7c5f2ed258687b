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
    widths: Integer[np.ndarray, " F"] | None = None,
) -> Integer[np.ndarray, " count"]:
    """Return ``count`` features, each the one that most lowers det(within) / det(total) scatter.

    ``ridge`` times each column's total scatter is added to both. Only the selected columns of the
    two Cholesky factors are formed, so the cost is linear in D.

    A feature is one column or, given ``widths``, that many adjacent columns, which enter together.
    Akaike's penalty for its further columns keeps a wide feature from being selected by chance.
    """
    widths = np.ones(X.shape[1], int) if widths is None else widths
    stops = widths.cumsum()
    starts = stops - widths
    membership = (labels == np.unique(labels)[:, None]) * weight
    class_mean = membership @ X / replace_zeros(membership.sum(1))[:, None]
    within = X - class_mean[np.unique(labels, return_inverse=True)[1]]
    residuals = np.stack([within, X - np.average(X, 0, weight)]) * np.sqrt(weight)[:, None]
    residuals /= replace_zeros(np.linalg.norm(residuals[1], axis=0))
    remaining = np.einsum("snd,snd->sd", residuals, residuals) + ridge
    factors = np.zeros((2, np.sort(widths)[::-1][:count].sum(), X.shape[1]))
    block_scatters = {}
    for feature in np.flatnonzero(widths > 1).tolist():
        block = residuals[:, :, starts[feature] : stops[feature]]
        block_scatters[feature] = block.mT @ block + ridge * np.eye(widths[feature])
    class_count = len(membership)
    selected: list[int] = []
    rank = 0
    for _ in range(count):
        ratio = (remaining[0] / remaining[1])[starts]
        for feature, scatter in block_scatters.items():
            block = factors[:, :rank, starts[feature] : stops[feature]]
            log_within, log_total = np.linalg.slogdet(scatter - block.mT @ block).logabsdet
            degrees_of_freedom = max(weight.sum() - class_count - rank - widths[feature], 1)
            penalty = 2 * (widths[feature] - 1) * (class_count - 1) / degrees_of_freedom
            ratio[feature] = np.exp(min(log_within - log_total + penalty, 0))
        ratio[selected] = np.inf
        feature = int(ratio.astype(np.float32).argmin())  # rounding error breaks no tie
        selected.append(feature)
        block_scatters.pop(feature, None)
        for column in range(starts[feature], stops[feature]):
            products = np.vecmat(residuals[:, :, column], residuals)
            products -= np.vecmat(factors[:, :, column], factors)
            factors[:, rank] = products / np.sqrt(remaining[:, column, None])
            remaining = np.maximum(remaining - np.square(factors[:, rank]), ridge)
            rank += 1
    return np.array(selected)
