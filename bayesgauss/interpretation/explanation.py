"""Conditional Shapley values of the class log-probabilities."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Integer
from scipy.special import comb

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.core.discriminant import get_members
from bayesgauss.data.arguments import create_seed, validate_integer
from bayesgauss.data.rows import count_missing_values, split_rows
from bayesgauss.data.schema import Schema, Table
from bayesgauss.execution.progress import track_progress
from bayesgauss.fitting.result import get_fit_result
from bayesgauss.interpretation.prefixes import (
    PrefixScorer,
    find_source_columns,
    has_imputed_indicators,
)
from bayesgauss.interpretation.report import get_feature_index
from bayesgauss.model.model import Model
from bayesgauss.model.prediction import estimate_cost, predict_rows

_MAX_EXACT_FEATURES = 20
_MAX_CONTRIBUTION_COUNT = 5 * 10**7
_MAX_OPERATION_COUNT = 10**13  # about ten minutes of one core
# The time of what is not a matrix product, in floating-point operations of one.
_DENSITY_OPERATION_COUNT = 500  # for each component, row and feature
_CALL_OPERATION_COUNT = 5 * 10**6  # for each member and call

type _Columns = Integer[np.ndarray, " P"]
type _PrefixPredictor = Callable[[Float[np.ndarray, "N D"], _Columns], Float[np.ndarray, "N P+1 K"]]


def explain(
    model: Any,
    X: Any,
    *,
    n_permutations: int = 32,
    max_exact_features: int = 10,
    random_state: Any = 0,
) -> xr.Dataset:
    """Return each feature's conditional Shapley contribution to each class's log-probability.

    A contribution is the change in log P(class | observed features) on observing that feature, less
    the mean change over the classes, averaged over the orders in which features can be observed.
    Unobserved features are marginalised exactly, so no background data is needed.

    Parameters
    ----------
    model : fitted bayesgauss classifier
    X : array or data frame, (N, D)
        NaN marks a missing value, whose contribution is zero.
    n_permutations : int
        The number of random orders if the result is not exact: even, since each order is paired
        with its reverse, and at least 4. The standard error falls with its square root.
    max_exact_features : int
        If the model has at most this many non-constant features, all subsets are enumerated.
        At most 20; each further feature doubles the time.
    random_state : int, Generator or None
        Seeds the orders. All rows use the same ones, so a row's result does not depend on others.

    Returns
    -------
    xarray.Dataset
        ``contribution`` (row, feature, class), its Monte Carlo ``standard_error``, and ``baseline``
        (row, class), the log-probability without any feature. The baseline and the contributions
        sum to ``predict_log_proba``, up to a constant in each row. The attribute ``method`` is
        "exact" or "permutation".

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> result = bg.explain(bg.BayesianGaussianClassifier().fit(X, y), X)
    >>> result.contribution.sel({"row": 60, "class": 1}).to_series().abs().idxmax()
    'petal length (cm)'
    """
    if validate_integer("n_permutations", n_permutations, 4) % 2:
        raise ValueError(f"n_permutations is {n_permutations}. Pass an even number.")
    if validate_integer("max_exact_features", max_exact_features, 0) > _MAX_EXACT_FEATURES:
        raise ValueError(
            f"max_exact_features is {max_exact_features}. Pass {_MAX_EXACT_FEATURES} or less."
        )
    rng = np.random.default_rng(create_seed(random_state))
    result = get_fit_result(model)
    table = result.read_table(X, type(model).__name__)
    shape = (*table.values.shape, len(result.classes))
    if np.prod(shape) > _MAX_CONTRIBUTION_COUNT:
        raise ValueError(
            f"The result would have the shape {shape}, over the limit of "
            f"{_MAX_CONTRIBUTION_COUNT:,} contributions. Pass fewer rows of X at a time."
        )
    count_missing_values(table)  # raises for an infinity
    values = np.asarray(copy_to_host(table.values), float)
    explainer = _Explainer(result.model, result.schema)
    is_exact = len(explainer.columns) <= max_exact_features
    with np.errstate(all="ignore"):
        if is_exact:
            contribution = explainer.enumerate_subsets(values)
            standard_error = np.zeros(shape)
        else:
            contribution, standard_error = explainer.sample_orders(values, n_permutations, rng)
        baseline = explainer.predict_baseline(values)
    contribution[np.isnan(values)] = 0  # enumeration can leave a rounding error
    dimensions = ("row", "feature", "class")
    rows = X.index.to_flat_index() if hasattr(X, "iloc") else np.arange(len(values))
    features = get_feature_index(result).to_flat_index()
    return xr.Dataset(
        {
            "contribution": (dimensions, contribution),
            "standard_error": (dimensions, standard_error),
            "baseline": (("row", "class"), baseline),
        },
        {"row": np.asarray(rows), "feature": np.asarray(features), "class": result.classes},
        {"method": "exact" if is_exact else "permutation"},
    )


def _validate_operation_count(operation_count: float, parameter: str) -> None:
    if operation_count > _MAX_OPERATION_COUNT:
        raise ValueError(
            f"The explanation needs about {operation_count:.1e} operations, over the limit of "
            f"{_MAX_OPERATION_COUNT:.0e}. Pass fewer rows of X at a time, lower {parameter}, or "
            "fit a model with fewer features."
        )


class _Explainer:
    """Averages increments of the log-probability over subsets or orders of ``columns``."""

    def __init__(self, model: Model, schema: Schema) -> None:
        self.model = model if model.dtype == "float64" else model.copy_with(dtype="float64")
        self.schema = schema
        self.members = get_members(self.model.discriminant)
        self.has_imputed_indicators = any(map(has_imputed_indicators, self.members))
        self.class_count = len(model.class_weight)
        # A constant column is never masked, and so contributes exactly zero.
        self.is_constant = np.ones(schema.feature_count, bool)
        for member in self.members:
            self.is_constant[find_source_columns(member)[member.active]] = False
        for column, levels in schema.levels.items():
            self.is_constant[column] = len(levels) < 2
        self.columns = np.flatnonzero(~self.is_constant)

    @cached_property
    def _predict_prefixes(self) -> _PrefixPredictor:
        if self.has_imputed_indicators:
            return self._predict_masked_prefixes
        return PrefixScorer(self.model.discriminant).predict_log_proba

    def _split_by_pattern(self, is_observed: Bool[np.ndarray, "N D"]) -> list[np.ndarray]:
        """Return blocks of row indices, each with one pattern of missing values."""
        _, pattern = np.unique(np.packbits(is_observed, axis=1), axis=0, return_inverse=True)
        groups = np.split(np.argsort(pattern), np.bincount(pattern).cumsum())
        # Four times the usual block size, since each block repeats the factorisations.
        row_size = max(member.mean.size for member in self.members) // 4 + 1
        return [rows[block] for rows in groups for block in split_rows(len(rows), row_size)]

    def predict_baseline(self, X: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N K"]:
        """Score the constant columns alone. Masking the others would factorise for each row."""
        is_visible = self.is_constant & ~np.isnan(X)
        baseline = np.empty((len(X), self.class_count))
        for rows in self._split_by_pattern(is_visible):
            columns = np.flatnonzero(is_visible[rows[0]])
            baseline[rows] = self._predict_prefixes(X[rows], columns)[:, -1]
        return baseline

    def _center_classes(self, log_proba: Float[np.ndarray, "*B K"]) -> Float[np.ndarray, "*B K"]:
        """Subtract the mean over the classes. A class with a prior of zero gets zero.

        Uncentered, the predicted class saturates at 0, and only an order's first features count.
        """
        is_possible = np.isfinite(self.model.discriminant.log_prior)
        mean = log_proba.mean(-1, keepdims=True, where=is_possible)
        return np.where(is_possible, log_proba - mean, 0)

    def predict_masked(
        self, X: Float[np.ndarray, "N D"], is_visible: Bool[np.ndarray, "S D"]
    ) -> Float[np.ndarray, "N S K"]:
        """Return each row's log-probabilities given each subset of its columns."""
        cost = estimate_cost(self.model)._replace(tile_rows=0)  # compiling would take longer
        log_proba = np.empty((len(X) * len(is_visible), self.class_count))
        for block in split_rows(len(log_proba), X.shape[1]):
            rows, subsets = np.divmod(np.arange(*block.indices(len(log_proba))), len(is_visible))
            table = Table(np.where(is_visible[subsets], X[rows], np.nan), self.schema)
            log_proba[block] = predict_rows(self.model, table, "log_proba", "float64", cost)
        return log_proba.reshape(len(X), len(is_visible), self.class_count)

    def _predict_masked_prefixes(
        self, X: Float[np.ndarray, "N D"], order: _Columns
    ) -> Float[np.ndarray, "N P+1 K"]:
        rank = np.full(X.shape[1], len(order))
        rank[order] = np.arange(len(order))
        return self.predict_masked(X, rank < np.arange(len(order) + 1)[:, None])

    def _count_masked_operations(self) -> int:
        """Estimate the cost of one masked row, which has its own factorisation if dense."""
        total = 0
        for member in self.members:
            size = member.mean.shape[1]
            total += member.mean.size * (
                _DENSITY_OPERATION_COUNT + member.structure.dense * size**2
            )
        return total

    def _count_prefix_operations(self, row_count: int, block_count: int) -> int:
        """Estimate the cost of one order, in which each block of rows has a factorisation."""
        total = 0
        for member in self.members:
            size = member.mean.shape[1] * member.structure.dense
            total += block_count * (_CALL_OPERATION_COUNT + len(member.whitener) * size**3)
            total += row_count * member.mean.size * (_DENSITY_OPERATION_COUNT + size)
        return total

    def enumerate_subsets(self, X: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N D K"]:
        count = len(self.columns)
        operation_count = len(X) * 2**count * self._count_masked_operations()
        _validate_operation_count(operation_count, "max_exact_features")
        subsets = np.arange(2**count)
        is_visible = np.tile(self.is_constant, (len(subsets), 1))
        for bit, column in enumerate(self.columns):
            is_visible[:, column] = subsets >> bit & 1
        weight = 1 / (count * comb(count - 1, np.bitwise_count(subsets)))
        contribution = np.zeros((*X.shape, self.class_count))
        blocks = list(split_rows(len(X), len(subsets) * self.class_count))
        for block in track_progress(blocks, "Explanations"):
            log_proba = self._center_classes(self.predict_masked(X[block], is_visible))
            for column in self.columns:
                is_included = is_visible[:, column]
                increments = log_proba[:, is_included] - log_proba[:, ~is_included]
                contribution[block, column] = weight[~is_included] @ increments
        return contribution

    def sample_orders(
        self, X: Float[np.ndarray, "N D"], permutation_count: int, rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, "N D K"], Float[np.ndarray, "N D K"]]:
        """Return the contributions and their standard errors."""
        blocks = self._split_by_pattern(~np.isnan(X))
        operation_count = self._count_prefix_operations(len(X), len(blocks))
        _validate_operation_count(permutation_count * operation_count, "n_permutations")
        # The same seed for each block gives every row the same orders.
        average = partial(self._average_increments, permutation_count // 2, rng.integers(2**31))
        estimates = np.zeros((2, *X.shape, self.class_count))
        is_accurate = np.zeros(len(X), bool)
        if not self.has_imputed_indicators:
            for rows in track_progress(blocks, "Explanations"):
                estimates[:, rows] = average(self._predict_prefixes, X[rows])
            is_accurate = self._check_totals(X, estimates[0])
        # Outliers overflow or cancel in the factorised form, but not in the prediction's.
        subset_count = int((~is_accurate).sum()) * permutation_count * (X.shape[1] + 1)
        _validate_operation_count(subset_count * self._count_masked_operations(), "n_permutations")
        for rows in blocks:
            if len(failed := rows[~is_accurate[rows]]):
                estimates[:, failed] = average(self._predict_masked_prefixes, X[failed])
        return estimates[0], estimates[1]

    def _check_totals(
        self, X: Float[np.ndarray, "N D"], contribution: Float[np.ndarray, "N D K"]
    ) -> Bool[np.ndarray, " N"]:
        """Return whether each row's contributions sum to its prediction less the baseline."""
        log_proba = self.predict_masked(X, np.ones((1, X.shape[1]), bool))[:, 0]
        expected = self._center_classes(log_proba - self.predict_baseline(X))
        error = np.abs(contribution.sum(1) - expected).max(1)
        return error <= 1e-6 * (1 + np.abs(expected).max(1))

    def _average_increments(
        self, pair_count: int, seed: Any, predict: _PrefixPredictor, X: Float[np.ndarray, "N D"]
    ) -> Float[np.ndarray, "2 N D K"]:
        """Return the mean and its standard error, for rows with the same missing values."""
        rng = np.random.default_rng(seed)
        is_observed = ~np.isnan(X[0])
        constant = np.flatnonzero(self.is_constant & is_observed)
        mean = np.zeros((*X.shape, self.class_count))
        sum_of_squares = np.zeros_like(mean)
        for count in range(1, pair_count + 1):
            forward = rng.permutation(self.columns)
            forward = forward[is_observed[forward]]
            pair_mean = np.zeros_like(mean)
            for order in (forward, forward[::-1]):
                log_proba = predict(X, np.concatenate([constant, order]))[:, len(constant) :]
                pair_mean[:, order] += np.diff(self._center_classes(log_proba), axis=1) / 2
            deviation = pair_mean - mean  # Welford's update
            mean += deviation / count
            sum_of_squares += deviation * (pair_mean - mean)
        return np.stack([mean, np.sqrt(sum_of_squares / (pair_count * (pair_count - 1)))])
