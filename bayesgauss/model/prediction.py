"""Score any number of rows, and draw new ones.

Every row first takes the fast path, which validates nothing. The few that come out as NaN hold an
infinity, a missing value or an extreme one, and take the fallback path in float64.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend import Array, is_jax_array
from bayesgauss.backend.compilation import Kernel, Operand, device_kernel
from bayesgauss.core.discriminant import get_members
from bayesgauss.core.expansion import MAX_EXPANDED_FEATURES
from bayesgauss.core.sampling import NoiseSource, sample_rows
from bayesgauss.core.scoring import MAX_ELIMINATED_VALUES, OUTPUTS, ScoringOptions
from bayesgauss.core.structure import STRUCTURES
from bayesgauss.data.rows import (
    count_missing_values,
    group_by_missing_count,
    round_up_to_power_of_two,
    split_rows,
)
from bayesgauss.data.schema import Table
from bayesgauss.execution.executors import RowCost, map_rows
from bayesgauss.model.member import Member
from bayesgauss.model.model import Model

MAX_COMPILED_FEATURES = 72  # with more, BLAS is faster than XLA's fused loops
_CHUNK_ELEMENT_COUNT = 2**18  # amortises the many NumPy calls of a stack, or of an elimination
_SAMPLE_ROW_COUNT = 64  # if these have a missing value, incomplete rows skip the fast path
_FAST = ScoringOptions()
_OVERFLOW_SAFE = ScoringOptions(True)


@np.errstate(all="ignore")
def score_rows(
    function: Callable[..., Array],
    static: Hashable,
    operands: tuple[Operand | None, Operand],
    table: Table,
    *extras: Any,
    cost: RowCost,
    dense: bool,
    dtype: str | None = None,
    has_indicators: bool = False,
    get_marginal_operand: Callable[[], Operand] | None = None,
) -> Array:
    """Map ``function(static, options, operand, X, *extras)`` over rows.

    The first of ``operands`` is for the fast path, or None to skip it; the second is in float64.
    With ``has_indicators``, a missing level is a missing value for each level of its column.
    ``get_marginal_operand`` replaces the second operand for host rows with missing values.
    """
    X = table.values
    fast, exact = operands
    kernel = Kernel(function, (static, _FAST if fast else _OVERFLOW_SAFE))
    map_fast = partial(map_rows, kernel, fast or exact, X, *extras, cost=cost, dtype=dtype)
    if len(X) > _SAMPLE_ROW_COUNT and not is_jax_array(X) and np.isnan(X[:_SAMPLE_ROW_COUNT]).any():
        is_incomplete = count_missing_values(table, None, has_indicators) > 0
        result, failed = map_fast(indices=np.flatnonzero(~is_incomplete))
        failed = np.concatenate([failed, np.flatnonzero(is_incomplete)])
    else:
        result, failed = map_fast()
    if not len(failed):
        return result
    feature_count = X.shape[1]
    missing_count = count_missing_values(table, failed, has_indicators)
    for max_missing, group in group_by_missing_count(missing_count, dense, is_jax_array(X)):
        operand = exact
        fallback_cost = _estimate_fallback_cost(cost, feature_count, max_missing, dense)
        is_eliminated = dense and 0 < max_missing <= MAX_ELIMINATED_VALUES and not is_jax_array(X)
        if is_eliminated and get_marginal_operand and feature_count <= MAX_EXPANDED_FEATURES:
            operand = get_marginal_operand()
            chunk_rows = _CHUNK_ELEMENT_COUNT // (cost.element_count + max_missing**2)
            fallback_cost = RowCost(cost.element_count * (1 + max_missing**2 // 2), chunk_rows)
        kernel = Kernel(function, (static, ScoringOptions(True, max_missing)))
        result, _ = map_rows(
            kernel,
            operand,
            X,
            *extras,
            cost=fallback_cost,
            dtype=dtype,
            indices=failed[group],
            output=result,
        )
    return result


def _estimate_fallback_cost(
    cost: RowCost, feature_count: int, max_missing: int, dense: bool
) -> RowCost:
    size = cost.element_count + 2 * feature_count
    size = size + max_missing**2 if dense else max(size, cost.device_element_count)
    return RowCost(size, max(cost.min_chunk_rows, feature_count), 0, cost.device_element_count)


@lru_cache(256)
def _estimate_cost(shape: tuple[int, int], rank: int, covariance_type: str, method: str) -> RowCost:
    """``shape`` is that of the means, and ``rank`` that of the low-rank form, or 0."""
    component_count, feature_count = shape
    structure = STRUCTURES[covariance_type]
    size = component_count * feature_count
    tile_rows = min(max(128, 6000 / (component_count + feature_count)), 2**21 / size)
    tile_rows = round_up_to_power_of_two(tile_rows)
    if not structure.dense:
        return RowCost(feature_count + size, 1, tile_rows, size if method == "predictive" else 0)
    if rank:
        return RowCost(feature_count + component_count * rank, 128)
    if feature_count > MAX_COMPILED_FEATURES:
        tile_rows = 0
    return RowCost(feature_count + component_count, 384, tile_rows, 0 if structure.shared else size)


def _estimate_member_cost(member: Member) -> RowCost:
    statistics = member.statistics
    rank = 0 if statistics.factor is None else statistics.factor.shape[1]
    return _estimate_cost(statistics.mean.shape, rank, statistics.covariance_type, member.method)


def estimate_cost(model: Model) -> RowCost:
    cost = max(map(_estimate_member_cost, model.members))
    if not model.is_stack:
        return cost
    # The members of a stack would compile for many seconds, and gain little.
    chunk_rows = max(cost.min_chunk_rows, _CHUNK_ELEMENT_COUNT // cost.element_count)
    return cost._replace(min_chunk_rows=chunk_rows, tile_rows=0)


def _compute_output(output: str, options: ScoringOptions, scorer: Any, X: Array) -> Array:
    return OUTPUTS[output](scorer, X, options)


def get_output_dtype(model: Model, X: Array) -> str:
    """Return the model's dtype, unless ``X`` is a JAX array and the caller has float64 off."""
    is_single = is_jax_array(X) and not sys.modules["jax"].config.jax_enable_x64
    return "float32" if is_single else model.dtype


def predict_rows(
    model: Model, table: Table, output: str, dtype: str | None = None, cost: RowCost | None = None
) -> Array:
    """Return one of the core's ``OUTPUTS`` for every row."""
    return score_rows(
        _compute_output,
        output,
        (model.fast_operand, model.operand),
        table,
        cost=cost or estimate_cost(model),
        dense=model.members[0].statistics.structure.dense,
        dtype="int32" if output == "label" else dtype or get_output_dtype(model, table.values),
        has_indicators=any(member.recipe.indicators for member in model.members),
        get_marginal_operand=lambda: model.marginal_operand,
    )


@np.errstate(all="ignore")
def map_scores(
    model: Model,
    table: Table,
    output: str,
    function: Callable[..., Array],
    *arguments: Any,
    **static: Any,
) -> Array:
    """Apply ``function(scores, X, *arguments)``, which maps rows to rows, to one of the outputs."""
    scores = predict_rows(model, table, output, "float64")
    kernel = device_kernel(function)
    if is_jax_array(scores) or not len(scores):
        return kernel(scores, table.values, *arguments, **static)
    blocks = split_rows(len(scores), scores.shape[1] + table.schema.feature_count)
    return np.concatenate(
        [kernel(scores[block], table.values[block], *arguments, **static) for block in blocks]
    )


def score_under_member(member: Member, table: Table, output: str) -> np.ndarray:
    """Return the "log_density" or "outlier_score" of rows on the host, without compiling."""
    model = Model((member,), member.class_weight)
    cost = _estimate_member_cost(member)._replace(tile_rows=0)
    scores = predict_rows(model, table, output, cost=cost)
    if output == "outlier_score":
        return np.where(member.statistics.count > 0, scores, np.inf)
    return scores


def create_noise_source(rng: np.random.Generator) -> NoiseSource:
    return NoiseSource(rng.random, rng.standard_normal, rng.standard_gamma)


@np.errstate(all="ignore")
def simulate_rows(
    model: Model, row_count: int, seed: int
) -> tuple[Float[np.ndarray, "N D"], Integer[np.ndarray, " N"]]:
    """Draw rows and their class indices."""
    discriminant = get_members(model.discriminant)[0]
    noise = create_noise_source(np.random.default_rng(seed))
    feature_count = discriminant.mean.shape[1]
    X = np.empty((row_count, feature_count))
    labels = np.empty(row_count, np.intp)
    for block in split_rows(row_count, max(1, feature_count // 8)):
        X[block], labels[block] = sample_rows(discriminant, noise, len(labels[block]))
    return X, labels
