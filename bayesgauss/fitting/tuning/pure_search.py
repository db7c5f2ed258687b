"""The automatic prior as a pure JAX function, whose shapes do not depend on the values."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Integer

from bayesgauss.backend import Array, register_pytrees
from bayesgauss.backend.compilation import allow_rank_promotion
from bayesgauss.core.conjugate import NIW
from bayesgauss.core.leave_one_out import Removal, prepare_strengths
from bayesgauss.core.shrinkage import Shrinkage, compute_prior_target, create_prior
from bayesgauss.core.statistics import ClassStatistics
from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Schema
from bayesgauss.fitting.summaries.repeats import merge_repeats
from bayesgauss.fitting.tuning.criterion import (
    StrengthGrid,
    compute_criterion,
    list_settings,
    score_held_out_rows,
)

register_pytrees()

_MAX_ROW_COUNT = 512


def _compute_removed_weight(X: Array, labels: Array, weight: Array) -> np.ndarray:
    """Return the weight held out with each row, on the host, as the estimators define it."""
    rows = LabeledRows(np.asarray(X), np.asarray(labels), np.asarray(weight, float))
    _, removed, inverse = merge_repeats(rows, Schema(X.shape[1]))
    return np.where(removed > 0, removed, 1)[inverse].astype(weight.dtype)


@allow_rank_promotion()
def automatic_prior(
    statistics: ClassStatistics,
    X: Float[ArrayLike, "N D"],
    y: Integer[ArrayLike, " N"],
    sample_weight: Float[ArrayLike, " N"] | None = None,
) -> NIW:
    """Choose a prior by empirical Bayes, under ``jit`` and ``vmap``.

    It has the criterion of ``prior="auto"``, but tries every setting where the estimator descends
    to a local minimum, and scores at most 512 evenly spaced rows.

    Parameters
    ----------
    statistics : ClassStatistics
        From ``class_statistics`` of the same rows.
    X : (N, D)
    y : (N,)
        Class indices.
    sample_weight : (N,), optional
        Zero for a row that only pads a task.

    Returns
    -------
    NIW

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> statistics = bg.class_statistics(X, y, 3)
    >>> bg.automatic_prior(statistics, X, y).scale.shape
    (4, 4)
    """
    statistics = jax.tree.map(jnp.asarray, statistics)
    count = statistics.count
    rows = jnp.asarray(X, count.dtype)
    labels = jnp.asarray(y).astype(jnp.int32)
    weight = jnp.ones(labels.shape) if sample_weight is None else sample_weight
    weight = jnp.asarray(weight, count.dtype)
    if not rows.shape == (*labels.shape, statistics.mean.shape[1]) or weight.shape != labels.shape:
        raise ValueError(
            f"X, y and the weights have shapes {rows.shape}, {labels.shape} and {weight.shape}. "
            "Pass the rows that the statistics were computed from."
        )
    rows = jnp.where(weight[:, None] > 0, rows, statistics.mean[labels])
    scored = slice(None, None, -(-len(rows) // _MAX_ROW_COUNT))
    arguments = jax.lax.stop_gradient((rows, labels, weight))
    removed = jax.pure_callback(
        _compute_removed_weight,
        jax.ShapeDtypeStruct(weight.shape, weight.dtype),
        *arguments,
        vmap_method="sequential",
    )[scored]
    rows = rows[scored]
    labels = labels[scored]
    weight = weight[scored]
    grid = StrengthGrid(count, jnp.nanmedian(jnp.where(weight > 0, removed, jnp.nan)))
    strengths = grid.strengths
    unit_weight = grid.unit_weight
    weight = weight * weight.sum() / (weight * removed).sum()
    is_true_class = labels[:, None] == jnp.arange(len(count))
    remaining = jnp.maximum(count - is_true_class * removed[:, None], 0)
    offset = jnp.where(count > 0, jnp.log1p(remaining), -jnp.inf)

    def evaluate_setting(benchmark: Array, setting: Array) -> tuple[Array, Array]:
        target = compute_prior_target(statistics, setting[1], unit_weight)
        downdate = prepare_strengths(statistics, target, strengths, setting[0], unit_weight)
        scores = score_held_out_rows(downdate, rows, labels, Removal(labels, removed), offset)
        losses, min_loss = compute_criterion(scores, weight, downdate.dimension, benchmark)
        benchmark = jnp.where(jnp.isfinite(benchmark), benchmark, min_loss)
        return benchmark, grid.refine_losses(losses, setting, weight.sum())

    settings = jnp.asarray(np.array(list_settings(statistics.structure)), count.dtype)
    benchmark: Array = jnp.asarray(jnp.inf, count.dtype)
    _, curves = jax.lax.scan(evaluate_setting, benchmark, settings)
    best = curves.min(1).argmin()
    strength = grid.average_strengths(curves[best], weight.sum()).astype(count.dtype)
    diagonal_share, by_range = settings[best]
    shrinkage = jax.lax.stop_gradient(Shrinkage(strength, diagonal_share, by_range, unit_weight))
    return create_prior(statistics, shrinkage)
