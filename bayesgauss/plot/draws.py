"""Posterior draws on the two features of a plot."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from bayesgauss.data.arguments import validate_integer
from bayesgauss.plot.marginal import AnyDiscriminant, select_feature_map
from bayesgauss.plot.plane import Plane


def marginalize_draws(plane: Plane, posterior: Any, max_count: int) -> list[AnyDiscriminant]:
    """Return the classifiers of up to ``max_count`` evenly spaced draws, on ``plane.pair``."""
    # These load xarray, which the other plots do not need.
    from bayesgauss.inference.draws import create_discriminant, read_parameters
    from bayesgauss.inference.export import convert_labels, get_column_names, read_posterior_groups

    validate_integer("draws", max_count, 1)
    draws, constants = read_posterior_groups(posterior)
    in_use, columns = plane.result.summary.statistics.active, get_column_names(plane.result.schema)
    for dim, names in (("class", convert_labels(plane.classes)), ("feature", columns[in_use])):
        if dim not in draws.coords or draws[dim].values.tolist() != names.tolist():
            raise ValueError(
                f"The posterior and the model differ in their {dim} names. Pass the whole result "
                "of this model's sample_posterior."
            )
    parameters, pair = read_parameters(draws, constants), (in_use.cumsum() - 1)[plane.pair].tolist()
    # A draw holds its covariances, whose marginals are submatrices.
    matrix, transform = parameters.matrix[..., pair], parameters.layout.transform
    transform = None if transform is None else select_feature_map(transform, pair)
    parameters = dataclasses.replace(
        parameters,
        mean=parameters.mean[..., pair],
        matrix=matrix[..., pair, :] if parameters.structure.dense else matrix,
        layout=dataclasses.replace(parameters.layout, transform=transform),
    )
    draw_count = len(parameters.mean)
    indices = np.linspace(0, draw_count - 1, min(max_count, draw_count)).astype(int).tolist()
    return [create_discriminant(parameters.select_draws(index)) for index in indices]
