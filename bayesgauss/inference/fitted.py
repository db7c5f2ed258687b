"""The fitted discriminant as a group of the ArviZ object, which so knows ``predict_proba``."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float

from bayesgauss.core.discriminant import Discriminant
from bayesgauss.core.features import FeatureMap
from bayesgauss.core.scoring import OUTPUTS, prepare_scorer
from bayesgauss.data.rows import split_rows
from bayesgauss.inference.scoring import select_options
from bayesgauss.model.member import get_fields


def create_discriminant_group(discriminant: Discriminant) -> xr.Dataset:
    """Return the arrays as variables, and the other fields as an attribute."""
    fields = get_fields(discriminant)
    if (features := fields.pop("features")) is not None:
        fields |= get_fields(features)
    variables = {
        name: ([f"{name}_dim_{axis}" for axis in range(value.ndim)], value.copy())
        for name, value in fields.items()
        if isinstance(value, np.ndarray)
    }
    others = {name: fields[name] for name in fields if name not in variables}
    return xr.Dataset(variables, attrs={"fields": json.dumps(others)})


def read_discriminant(posterior: xr.DataTree) -> Discriminant | None:
    """Return the fitted discriminant, or None if the draws are of another model."""
    if "discriminant" not in posterior.children:
        return None
    group = posterior["discriminant"].to_dataset()
    fields: dict[Any, Any] = json.loads(group.attrs["fields"])
    fields |= {name: variable.values for name, variable in group.items()}
    if "level_counts" in fields:
        fields["level_counts"] = tuple(fields["level_counts"])
        names = [each.name for each in dataclasses.fields(FeatureMap)]
        fields["features"] = FeatureMap(**{name: fields.pop(name) for name in names})
    return Discriminant(**fields)


@np.errstate(all="ignore")
def predict_proba(
    discriminant: Discriminant, X: Float[np.ndarray, "N columns"]
) -> Float[np.ndarray, "N K"]:
    scorer = prepare_scorer(discriminant)
    proba = np.empty((len(X), len(discriminant.log_prior)))
    for block in split_rows(len(X), discriminant.mean.size + X.shape[1] ** 2):
        rows = X[block].astype(np.float64)
        proba[block] = OUTPUTS["proba"](scorer, rows, select_options(rows))
    return proba
