"""Credible intervals of class probabilities, and their aleatoric and epistemic uncertainty."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Hashable

import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import entr

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.data.arguments import validate_probability
from bayesgauss.data.rows import count_missing_values
from bayesgauss.data.schema import Schema
from bayesgauss.data.tables import read_table, read_training_table
from bayesgauss.inference.data import get_row_index
from bayesgauss.inference.draws import get_sample_dims, read_parameters
from bayesgauss.inference.export import convert_labels, encode_level, read_posterior_groups
from bayesgauss.inference.memory import validate_memory
from bayesgauss.inference.scoring import DrawScorer, flatten_scores

_PER_CLASS = ("probability", "mean_probability", "lower", "upper", "best_probability")
_PER_ROW = ("entropy", "aleatoric_entropy", "mutual_information")
_MIN_LOG_ODDS = -746  # its exponential is zero, and its product with zero is not NaN
_OWNER = "the posterior"


def uncertainty(
    posterior: xr.DataTree,
    X: ArrayLike,
    level: float = 0.9,
    *,
    per_draw: bool = False,
    max_gb: float | None = None,
) -> xr.Dataset:
    """Return class probabilities with credible intervals, and the sources of their uncertainty.

    Parameters
    ----------
    posterior : xarray.DataTree
        From ``sample_posterior`` or ``bayesgauss.inference.to_arviz``, or read back from netCDF.
    X : array-like of shape (N, D)
        Rows with the fitted columns. Missing values (NaN) and unseen levels are marginalised
        exactly.
    level : float
        The probability inside each equal-tailed interval.
    per_draw : bool
        Also return every draw's probabilities. Otherwise memory does not grow with draws × rows.
    max_gb : float, optional
        Raise ``ValueError`` for a larger result. The default is half of the free memory.

    Returns
    -------
    xarray.Dataset
        Over (row, class):

        - ``probability``: the posterior predictive, which averages p(x, k | θ) over the draws and
          then normalises. It converges to the uncalibrated ``predict_proba``.
        - ``mean_probability``, ``lower``, ``upper``: the mean and interval of p(k | x, θ).
        - ``best_probability``: the fraction of draws in which the class is the most probable.

        Over row, in nats: ``entropy`` of ``mean_probability``, which is the sum of
        ``aleatoric_entropy`` (the classes overlap) and ``mutual_information`` (epistemic
        uncertainty). If ``per_draw``, ``draw_probability`` over (chain, draw, row, class).

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> posterior = bg.BayesianGaussianClassifier().fit(X, y).sample_posterior(random_state=0)
    >>> bg.uncertainty(posterior, X[:5], level=0.9)["lower"].shape
    (5, 3)
    """
    validate_probability("level", level)
    draws, scorer, values = _prepare_inputs(posterior, X)
    class_count = scorer.class_count
    tails = np.array([1 - level, 1 + level]) / 2

    def pack_summary(scores: Float[np.ndarray, "K N S"]) -> Float[np.ndarray, "N width"]:
        summary = _summarize_draws(scores, tails)
        columns = [np.atleast_2d(summary[name]).T for name in _PER_CLASS + _PER_ROW]
        if per_draw:
            columns.append(flatten_scores(summary["draw_probability"]))
        return np.concatenate(columns, axis=1)

    widths = [class_count] * len(_PER_CLASS) + [1] * len(_PER_ROW)
    width = sum(widths) + bool(per_draw) * class_count * scorer.draw_count
    out = _allocate_output(len(values), width, max_gb)
    scorer.fill_scores(out, values, pack_summary)
    *parts, draw_probability = np.split(out, np.cumsum(widths), axis=1)
    result = xr.Dataset(coords={"row": get_row_index(X, len(out)), "class": draws["class"].values})
    for name, part in zip(_PER_CLASS + _PER_ROW, parts, strict=True):
        result[name] = (("row", "class"), part) if name in _PER_CLASS else ("row", part[:, 0])
    if per_draw:
        result["draw_probability"] = _label_draws(draw_probability, draws)
    return result.assign_attrs(level=float(level))


def joint_log_proba(
    posterior: xr.DataTree, X: ArrayLike, *, max_gb: float | None = None
) -> xr.DataArray:
    """Return every draw's log P(k) + log p(x | k), over (chain, draw, row, class).

    Parameters
    ----------
    posterior, X, max_gb
        As in ``uncertainty``.

    Returns
    -------
    xarray.DataArray
        The joint log densities, in the data's units.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> posterior = bg.BayesianGaussianClassifier().fit(X, y).sample_posterior(random_state=0)
    >>> bg.inference.joint_log_proba(posterior, X[:5]).shape
    (4, 1000, 5, 3)
    """
    draws, scorer, values = _prepare_inputs(posterior, X)
    out = _allocate_output(len(values), scorer.class_count * scorer.draw_count, max_gb)
    scorer.fill_scores(out, values, flatten_scores)
    return (
        _label_draws(out, draws)
        .assign_coords(row=get_row_index(X, len(out)))
        .rename("joint_log_proba")
    )


def _prepare_inputs(
    posterior: xr.DataTree, X: ArrayLike
) -> tuple[xr.Dataset, DrawScorer, Float[np.ndarray, "N columns"]]:
    draws, constants = read_posterior_groups(posterior)
    parameters = read_parameters(draws, constants)
    table = read_table(X, _read_schema(constants, X), _OWNER)
    table = table._replace(values=copy_to_host(table.values))
    count_missing_values(table)  # raises for an infinite value
    return draws, DrawScorer(parameters), table.values


def _read_schema(constants: xr.Dataset, X: ArrayLike) -> Schema:
    """Return the fitted schema. Names and levels that were exported as text are found in ``X``."""
    exported = constants["column"].values.tolist()
    schema = Schema(len(exported), tuple(exported) if constants.attrs["named_columns"] else None)
    schema = schema.add_isolated(dict(json.loads(constants.attrs.get("isolated_values", "[]"))))
    frame = X if isinstance(X, pd.DataFrame) else nw.from_native(X, pass_through=True)  # type: ignore[call-overload]
    is_frame = isinstance(frame, pd.DataFrame | nw.DataFrame)
    if is_frame and schema.columns and convert_labels(list(frame.columns)).tolist() == exported:
        schema = dataclasses.replace(schema, columns=tuple(frame.columns))
    if "level_count" not in constants:
        return schema
    counts = constants["level_count"].values
    parts = np.split(constants["level_value"].values, counts.cumsum()[:-1])
    encoded = {index: part.tolist() for index, part in enumerate(parts) if counts[index]}
    given: dict[int, tuple[Hashable, ...]] = dict.fromkeys(encoded, ())
    if any(text.startswith("[") for part in encoded.values() for text in part):
        fitted = dataclasses.replace(schema, levels=given)
        given = read_training_table(X, min_rows=0, fitted=fitted, owner=_OWNER).schema.levels

    def decode_levels(index: int) -> tuple[Hashable, ...]:
        if encoded[index] == [encode_level(None)]:  # no value was observed in training
            return ()
        known = {encode_level(level): level for level in given[index]}
        levels = (known.get(text, json.loads(text)) for text in encoded[index])
        return tuple(tuple(level) if isinstance(level, list) else level for level in levels)

    return dataclasses.replace(schema, levels={index: decode_levels(index) for index in encoded})


def _allocate_output(
    row_count: int, width: int, max_gb: float | None
) -> Float[np.ndarray, "N width"]:
    remedy = "Pass fewer rows at a time, or do without the values of every draw"
    validate_memory({("the result", remedy): row_count * width}, max_gb)
    return np.empty((row_count, width))


def _summarize_draws(
    scores: Float[np.ndarray, "K N S"], tails: Float[np.ndarray, " 2"]
) -> dict[str, np.ndarray]:
    """Return the variables of ``uncertainty`` from log joint densities, which are overwritten."""
    largest = scores.max(0)
    draw_count = scores.shape[2]
    scores -= largest
    odds = np.exp(np.maximum(scores, _MIN_LOG_ODDS, out=scores))
    joint = np.vecdot(odds, np.exp(largest - largest.max(1, keepdims=True)))
    total = odds.sum(0)
    is_best = scores == 0
    probability = np.divide(odds, total, out=odds)
    mean = probability.mean(2)
    entropy = entr(mean).sum(0)
    aleatoric = np.log(total).mean(1) - np.vecdot(probability, scores).sum(0) / draw_count
    lower, upper = _compute_quantiles(probability, tails)
    return {
        "draw_probability": probability,
        "probability": joint / joint.sum(0),
        "mean_probability": mean,
        "lower": lower,
        "upper": upper,
        "best_probability": np.vecdot(is_best, 1 / is_best.sum(0, np.int32)) / draw_count,
        "entropy": entropy,
        "aleatoric_entropy": aleatoric,
        "mutual_information": np.maximum(entropy - aleatoric, 0),
    }


def _compute_quantiles(
    values: Float[np.ndarray, "K N S"], levels: Float[np.ndarray, " Q"]
) -> Float[np.ndarray, "Q K N"]:
    """Interpolate as np.quantile does along the last axis; a full sort is several times faster."""
    ordered = np.sort(values)
    index = levels * (values.shape[-1] - 1)
    below = ordered[..., np.floor(index).astype(int)]
    above = ordered[..., np.ceil(index).astype(int)]
    return np.moveaxis(below + (above - below) * (index % 1), -1, 0)


def _label_draws(flat: Float[np.ndarray, "N width"], draws: xr.Dataset) -> xr.DataArray:
    """Return ``flat`` over (chain, draw, row, class)."""
    leading_dims = get_sample_dims(draws)
    dims = ["row", "class", *leading_dims]
    values = flat.reshape(len(flat), *(draws.sizes[dim] for dim in dims[1:]))
    coords = {dim: draws[dim].values for dim in dims[1:]}
    return xr.DataArray(values, coords, dims).transpose(*leading_dims, "row", "class")
