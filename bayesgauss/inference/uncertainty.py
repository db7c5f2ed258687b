"""Intervals of class probabilities, and their aleatoric and epistemic uncertainty."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Hashable
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.data.arguments import create_seed, validate_integer, validate_probability
from bayesgauss.data.rows import count_missing_values
from bayesgauss.data.schema import Schema
from bayesgauss.data.tables import read_table, read_training_table
from bayesgauss.fitting.result import FitResult, get_fit_result
from bayesgauss.inference.data import get_row_index
from bayesgauss.inference.draw_summaries import PER_CLASS, PER_ROW, shift_draws, summarize_draws
from bayesgauss.inference.draws import get_sample_dims, read_parameters
from bayesgauss.inference.export import convert_labels, encode_level, read_posterior_groups
from bayesgauss.inference.fitted import predict_proba, read_discriminant
from bayesgauss.inference.memory import validate_memory
from bayesgauss.inference.model_draws import ModelScorer
from bayesgauss.inference.scoring import DrawScorer, PosteriorScorer, Scores, flatten_scores
from bayesgauss.inference.sites import RandomState
from bayesgauss.model.prediction import predict_rows

_OWNER = "the posterior"
_DRAW_COUNT = 1000
_BOOTSTRAP_DRAW_COUNT = 200  # each is a refit


class _Inputs(NamedTuple):
    scorer: DrawScorer
    values: Float[np.ndarray, "N columns"]
    coords: dict[str, np.ndarray]  # of the classes, then of the draws' dimensions
    proba: Float[np.ndarray, "N K"] | None = None  # the model's own, if that is known
    is_calibrated: bool = False
    interval: str = "credible"


def uncertainty(
    model: Any,
    X: ArrayLike,
    level: float = 0.9,
    *,
    draws: int | None = None,
    random_state: RandomState = 0,
    per_draw: bool = False,
    max_gb: float | None = None,
) -> xr.Dataset:
    """Return class probabilities with intervals, and the sources of their uncertainty.

    The intervals are credible intervals for a Bayesian classifier, and bootstrap confidence
    intervals for a ``GaussianClassifier``. Neither needs the training rows or MCMC.

    Parameters
    ----------
    model : fitted bayesgauss classifier, or xarray.DataTree
        A tree is from ``sample_posterior`` or ``bayesgauss.inference.to_arviz``, or read back from
        netCDF.
    X : array-like of shape (N, D)
        Rows with the fitted columns. Missing values (NaN) and unknown levels are marginalised.
    level : float
        The probability inside each equal-tailed interval.
    draws : int, optional
        For a classifier, the number of draws: by default 1,000, or 200 bootstrap refits.
    random_state : int, Generator, RandomState or None
        Seeds a classifier's draws. With an integer, a row's result does not depend on the others.
    per_draw : bool
        Also return every draw's probabilities. Otherwise memory does not grow with draws × rows.
    max_gb : float, optional
        Raise ``ValueError`` for a larger result. The default is half of the free memory.

    Returns
    -------
    xarray.Dataset
        Over (row, class):

        - ``probability``: ``predict_proba``. For the draws of another model than the classifier's
          own, p(x, k | θ) averaged over them and then normalised.
        - ``mean_probability``, ``lower``, ``upper``: the mean and interval of p(k | x, θ). The
          interval is extended to include ``probability``.
        - ``best_probability``: the fraction of draws in which the class is the most probable.

        Over row, in nats: ``entropy`` of ``mean_probability``, which is the sum of
        ``aleatoric_entropy`` (the classes overlap) and ``mutual_information`` (epistemic
        uncertainty). If ``per_draw``, ``draw_probability`` over (chain, draw, row, class). The
        attribute ``interval`` is "credible" or "bootstrap confidence".

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> result = bg.uncertainty(bg.AutoGaussianClassifier().fit(X, y), X[:5], level=0.9)
    >>> result["lower"].shape, result.interval
    ((5, 3), 'credible')
    """
    validate_probability("level", level)
    if not isinstance(model, xr.DataTree):
        inputs = _read_classifier(get_fit_result(model), X, draws, create_seed(random_state))
    elif draws is None:
        inputs = _attach_predictions(_read_posterior(model, X), model)
    else:
        raise ValueError("draws is for a classifier. To use fewer of a posterior's, call its isel.")
    scorer = inputs.scorer

    def pack_summary(scores: Scores, proba: np.ndarray | None) -> Float[np.ndarray, "N width"]:
        proba = None if proba is None else proba.T
        if inputs.is_calibrated and proba is not None:
            scores = shift_draws(scores, proba)
        summary = summarize_draws(scores, proba, level)
        columns = [np.atleast_2d(summary[name]).T for name in PER_CLASS + PER_ROW]
        if per_draw:
            columns.append(flatten_scores(summary["draw_probability"]))
        return np.concatenate(columns, axis=1)

    widths = [scorer.class_count] * len(PER_CLASS) + [1] * len(PER_ROW)
    width = sum(widths) + (scorer.class_count * scorer.draw_count if per_draw else 0)
    out = _allocate_output(len(inputs.values), width, max_gb)
    scorer.fill_scores(out, inputs.values, pack_summary, inputs.proba)
    *parts, draw_probability = np.split(out, np.cumsum(widths), axis=1)
    result = xr.Dataset(coords={"row": get_row_index(X, len(out)), "class": inputs.coords["class"]})
    for name, part in zip(PER_CLASS + PER_ROW, parts, strict=True):
        result[name] = (("row", "class"), part) if name in PER_CLASS else ("row", part[:, 0])
    if per_draw:
        result["draw_probability"] = _label_draws(draw_probability, inputs.coords)
    return result.assign_attrs(level=float(level), interval=inputs.interval)


def joint_log_proba(
    posterior: xr.DataTree, X: ArrayLike, *, max_gb: float | None = None
) -> xr.DataArray:
    """Return every draw's log P(k) + log p(x | k), over (chain, draw, row, class).

    Parameters
    ----------
    posterior : xarray.DataTree
    X, max_gb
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
    scorer, values, coords, *_ = _read_posterior(posterior, X)
    out = _allocate_output(len(values), scorer.class_count * scorer.draw_count, max_gb)
    scorer.fill_scores(out, values, flatten_scores)
    return (
        _label_draws(out, coords)
        .assign_coords(row=get_row_index(X, len(out)))
        .rename("joint_log_proba")
    )


def _read_classifier(result: FitResult, X: ArrayLike, draw_count: int | None, seed: int) -> _Inputs:
    is_bootstrap = result.best_member.prior is None
    if draw_count is None:
        draw_count = _BOOTSTRAP_DRAW_COUNT if is_bootstrap else _DRAW_COUNT
    draw_count = validate_integer("draws", draw_count, 2)
    table = result.read_table(X)
    table = table._replace(values=copy_to_host(table.values))
    proba = predict_rows(result.model, table, "proba").astype(np.float64)
    coords = {
        "class": convert_labels(result.classes),
        "chain": np.arange(1),
        "draw": np.arange(draw_count),
    }
    return _Inputs(
        ModelScorer(result, draw_count, seed),
        table.values,
        coords,
        proba,
        result.model.is_calibrated,
        "bootstrap confidence" if is_bootstrap else "credible",
    )


def _read_posterior(posterior: xr.DataTree, X: ArrayLike) -> _Inputs:
    draws, constants = read_posterior_groups(posterior)
    parameters = read_parameters(draws, constants)
    table = read_table(X, _read_schema(constants, X), _OWNER)
    table = table._replace(values=copy_to_host(table.values))
    count_missing_values(table)  # raises for an infinite value
    coords = {dim: draws[dim].values for dim in ("class", *get_sample_dims(draws))}
    return _Inputs(PosteriorScorer(parameters), table.values, coords)


def _attach_predictions(inputs: _Inputs, posterior: xr.DataTree) -> _Inputs:
    """Add ``predict_proba``, if the draws are of a classifier's own model, with all classes."""
    if (discriminant := read_discriminant(posterior)) is None:
        return inputs
    classes = posterior["discriminant"].coords["fitted_class"].values
    if not np.array_equal(classes, inputs.coords["class"]):
        return inputs
    proba = predict_proba(discriminant, inputs.values)
    return inputs._replace(proba=proba, is_calibrated=bool(discriminant.temperature != 1))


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


def _label_draws(flat: Float[np.ndarray, "N width"], coords: dict[str, np.ndarray]) -> xr.DataArray:
    """Return ``flat`` over (chain, draw, row, class)."""
    values = flat.reshape(len(flat), *map(len, coords.values()))
    return xr.DataArray(values, coords, ["row", *coords]).transpose(..., "row", "class")
