"""How well each setting of the automatic prior predicts held-out rows, for either backend."""

from __future__ import annotations

from functools import cache

import numpy as np
from jaxtyping import Float, Integer
from scipy.interpolate import CubicSpline

from bayesgauss.backend import Array, Scalar, get_backend
from bayesgauss.core.leave_one_out import Downdate, Removal, compute_held_out_log_densities
from bayesgauss.core.scoring import ScoringOptions
from bayesgauss.core.structure import Structure, replace_zeros

STRENGTH_COUNT = 16
DIAGONAL_SHARES = (0.001, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0)
# The prior covariance is estimated from the rows. Were it worth far more rows than there are,
# the posterior would treat it as known.
_MAX_STRENGTH_PER_ROW = 3
MAX_LOG_LOSS = 36  # −log of float64's epsilon, so that one outlier cannot decide
# With a few rows a class, leave-one-out is too noisy, and the choice shrinks to this default.
_DEFAULT_STRENGTH = 20
_MAX_FEW_ROWS = 10


def get_targets(structure: Structure) -> tuple[int, ...]:
    """Return the values of ``by_range`` under which γ is worth searching.

    A diagonal W is much the same as the variance target, and a scalar one as either.
    """
    return {"dense": (0, 1), "diagonal": (1,), "scalar": ()}[structure.form]


def list_settings(structure: Structure) -> list[tuple[float, int]]:
    """Return every (γ, by_range) that a search may try."""
    searched = [(share, target) for target in get_targets(structure) for share in DIAGONAL_SHARES]
    return list(dict.fromkeys([(1.0, 0), *searched]))


@cache
def _get_interpolation(count: int) -> Float[np.ndarray, "F L"]:
    """Return the matrix that interpolates the strengths' losses onto a finer grid."""
    knots = np.arange(count)
    return CubicSpline(knots, np.eye(count))(np.linspace(0, knots[-1], 8 * knots[-1] + 1))


def score_held_out_rows(
    downdate: Downdate,
    X: Float[Array, "N D"],
    labels: Integer[Array, " N"],
    removal: Removal | None,
    offset: Float[Array, "N K"],
) -> Float[Array, "N 4 L"]:
    """Reduce held-out discriminants to the four terms that ``compute_criterion`` needs.

    They are the true class's score, the others' log-sum-exp, the sum of the others' squared
    proportions, and the fraction of its own covariance's weight that the row takes with it.
    ``offset`` adds class priors and categorical factors.
    """
    xp = get_backend(X)
    posterior = downdate.posterior
    scores = compute_held_out_log_densities(ScoringOptions(), downdate, X, removal).T
    scores = scores + offset.T[:, None]
    true_class = (labels, slice(None), xp.arange(X.shape[0]))
    true_score = scores[true_class]
    others = xp.set_at(scores, true_class, -xp.inf)
    largest = others.max(0)
    odds = xp.exp(others - xp.where(largest > -xp.inf, largest, 0))
    total = odds.sum(0)
    concentration = xp.einsum("kln,kln->ln", odds, odds) / replace_zeros(total * total)
    removed = xp.zeros_like(true_score)
    if removal is not None and not posterior.structure.shared:
        removed += (removal.weight / replace_zeros(posterior.count)[labels])[:, None]
    return xp.stack([true_score, (largest + xp.log(total)).T, concentration.T, removed], axis=1)


def compute_criterion(
    scores: Float[Array, "N 4 L"], weight: Float[Array, " N"], dimension: Array, benchmark: Scalar
) -> tuple[Float[Array, " L"], Array]:
    """Return Brier + log loss / 2 + NLL / (2 d √m) by strength, and the least NLL.

    NLL is the mean negative log-likelihood −log p(x, y); ``benchmark`` is one that other settings
    reach.
    """
    xp = get_backend(scores)
    fraction = weight / weight.sum()
    true_score, other_classes, concentration, removed_fraction = scores.swapaxes(0, 1)
    min_score = -1e300 if weight.dtype == "float64" else -1e30
    true_score = xp.where(xp.isfinite(true_score), true_score, min_score)
    typical = xp.sort(true_score, axis=0)[len(true_score) // 2]
    negative_log_likelihood = -xp.matmul(
        fraction, xp.maximum(true_score, typical - 100 - 20 * dimension)
    )
    # Under too weak a prior each row of a class lowers its density elsewhere, so the class that
    # has just lost a row wins for that reason alone. Take that advantage back.
    stronger = xp.minimum.accumulate(negative_log_likelihood[::-1])[::-1]  # type: ignore[attr-defined]
    excess = negative_log_likelihood - xp.minimum(stronger, benchmark)
    margin = other_classes - true_score + 2 * excess * removed_fraction
    log_loss = xp.logaddexp(0, xp.clip(xp.nan_to_num(margin), -2 * MAX_LOG_LOSS, MAX_LOG_LOSS))
    brier = xp.square(xp.expm1(-log_loss)) * (1 + xp.nan_to_num(concentration))
    density_term = negative_log_likelihood / (2 * xp.maximum(dimension, 1) * xp.sqrt(weight.sum()))
    return xp.matmul(fraction, brier + log_loss / 2) + density_term, negative_log_likelihood.min()


class StrengthGrid:
    """The strengths to try for classes of these weights, given that of one independent row."""

    def __init__(
        self, class_weight: Array, row_weight: Scalar, count: int = STRENGTH_COUNT
    ) -> None:
        xp = get_backend(class_weight)
        total = class_weight.sum()
        self.class_size = total / (class_weight > 0).sum() / row_weight
        self.unit_weight = xp.maximum(row_weight, 1)
        ratio = xp.maximum(_MAX_STRENGTH_PER_ROW * total / self.unit_weight, 1) / 0.1
        exponents = np.linspace(0, 1, count, dtype=total.dtype)
        self.strengths = 0.1 * self.unit_weight * ratio**exponents
        self.interpolation = _get_interpolation(count)

    def refine_losses(
        self, losses: Float[Array, " L"], setting: Array | tuple[float, int], row_count: Scalar
    ) -> Float[Array, " F"]:
        """Penalise distance from the default prior, and interpolate onto a finer grid."""
        xp = get_backend(losses)
        diagonal_share, by_range = setting
        log_ratio = xp.log10(self.strengths / self.unit_weight / _DEFAULT_STRENGTH)
        distance = xp.square(log_ratio) + 1 - diagonal_share + 1 - by_range
        penalty = 30 * xp.square(xp.maximum(_MAX_FEW_ROWS / self.class_size - 1, 0)) * distance
        losses = xp.where(xp.isfinite(losses), losses + penalty / row_count, 1e9)
        return xp.matmul(self.interpolation, xp.minimum(losses, losses.min() + 1))

    def average_strengths(self, curve: Float[Array, " F"], row_count: Scalar) -> Array:
        """Return the middle of the strengths that do about equally well: steadier than the best."""
        xp = get_backend(curve)
        support = xp.exp((curve.min() - curve) * row_count)
        log_strengths = xp.matmul(self.interpolation, xp.log10(self.strengths))
        return 10 ** xp.round((support * log_strengths).sum() / support.sum(), 2)
