"""Draws of a model's parameters on two features. Import it lazily, because it loads xarray."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from bayesgauss.backend import map_leaves
from bayesgauss.data.arguments import create_seed, validate_integer
from bayesgauss.inference.draw_summaries import shift_draws, summarize_draws
from bayesgauss.inference.draws import (
    Layout,
    Parameters,
    convert_draws_to_discriminant,
    read_parameters,
)
from bayesgauss.inference.export import convert_labels, get_column_names, read_posterior_groups
from bayesgauss.inference.fitted import read_discriminant
from bayesgauss.inference.model_draws import ModelScorer
from bayesgauss.inference.scoring import DrawScorer, PosteriorScorer, Scores
from bayesgauss.plot.marginal import AnyDiscriminant, pad_points, select_columns, select_feature_map
from bayesgauss.plot.plane import Plane


def _marginalize_posterior(plane: Plane, posterior: Any, max_count: int) -> Parameters:
    """Return up to ``max_count`` evenly spaced draws, on ``plane.pair``."""
    validate_integer("draws", max_count, 1)
    draws, constants = read_posterior_groups(posterior)
    in_use = plane.result.summary.statistics.active
    columns = get_column_names(plane.result.schema)
    for dim, names in (("class", convert_labels(plane.classes)), ("feature", columns[in_use])):
        if dim not in draws.coords or draws[dim].values.tolist() != names.tolist():
            raise ValueError(
                f"The posterior and the model differ in their {dim} names. Pass the whole result "
                "of this model's sample_posterior."
            )
    parameters = read_parameters(draws, constants)
    pair = (in_use.cumsum() - 1)[plane.pair].tolist()
    # A draw holds its covariances, whose marginals are submatrices.
    matrix = parameters.matrix[..., pair]
    transform = parameters.layout.transform
    transform = None if transform is None else select_feature_map(transform, pair)
    parameters = dataclasses.replace(
        parameters,
        mean=parameters.mean[..., pair],
        matrix=matrix[..., pair, :] if parameters.structure.dense else matrix,
        layout=Layout(np.ones(2, bool), transform, None, parameters.layout.component_class),
    )
    draw_count = len(parameters.mean)
    indices = np.linspace(0, draw_count - 1, min(max_count, draw_count)).astype(int)
    return map_leaves(lambda values: values[indices], parameters)


def marginalize_draws(plane: Plane, posterior: Any, max_count: int) -> list[AnyDiscriminant]:
    """Return the classifiers of up to ``max_count`` evenly spaced draws, on ``plane.pair``."""
    parameters = _marginalize_posterior(plane, posterior, max_count)
    indices = range(len(parameters.mean))
    return [convert_draws_to_discriminant(parameters.select_draws(index)) for index in indices]


def _summarize_grid(
    plane: Plane,
    scorer: DrawScorer,
    X: Float[np.ndarray, "N columns"],
    calibrated: AnyDiscriminant | None,
    quantity: str,
) -> Float[np.ndarray, "G G"]:
    """Return ``quantity``, after shifting the draws to the probabilities of any ``calibrated``."""

    def compute_quantity(scores: Scores, proba: np.ndarray | None) -> Float[np.ndarray, "n 1"]:
        if proba is not None:
            scores = shift_draws(scores, proba.T)
        return summarize_draws(scores, None, level=0.9)[quantity][:, None]

    proba = None
    if calibrated is not None:
        proba = plane.score_grid("proba", calibrated).reshape(len(X), -1)
    values = np.empty((len(X), 1))
    scorer.fill_scores(values, X, compute_quantity, proba)
    return values.reshape(plane.grid.shape[:2])


def summarize_model_draws(plane: Plane, quantity: str, draw_count: int) -> Float[np.ndarray, "G G"]:
    """Return a variable of ``uncertainty(model, X, draws=draw_count)`` on the grid."""
    draw_count = validate_integer("draws", draw_count, 2)
    select_pair: Any = partial(select_columns, pair=plane.pair)
    scorer = ModelScorer(plane.result, draw_count, create_seed(0), select_pair)
    calibrated = plane.discriminant if plane.result.model.is_calibrated else None
    X = pad_points(plane.discriminant, plane.grid)
    return _summarize_grid(plane, scorer, X, calibrated, quantity)


def summarize_posterior_draws(
    plane: Plane, posterior: Any, quantity: str, max_count: int
) -> Float[np.ndarray, "G G"]:
    """Return a variable of ``uncertainty(posterior, X)`` on the grid."""
    scorer = PosteriorScorer(_marginalize_posterior(plane, posterior, max_count))
    calibrated = None
    if (fitted := read_discriminant(posterior)) is not None and fitted.temperature != 1:
        calibrated = select_columns(fitted, plane.pair)
    return _summarize_grid(plane, scorer, plane.grid.reshape(-1, 2), calibrated, quantity)
