"""Draws as labelled xarray groups, in ArviZ's schema."""

from __future__ import annotations

import json
from collections.abc import Collection, Hashable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from bayesgauss.backend import Array, is_jax_array
from bayesgauss.data.schema import Schema
from bayesgauss.inference.data import ModelData, Source
from bayesgauss.inference.sites import Sites

SAMPLE_DIMS = ("chain", "draw")
_MATRICES = ("covariance", "scale", "shared_scale")
# The fields of NumPyro's HMCState that ArviZ names differently.
_STAT_NAMES = {
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
    "num_steps": "n_steps",
}


def read_posterior_groups(posterior: object) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the ``posterior`` and ``constant_data`` groups of an exported DataTree."""
    groups = posterior.children if isinstance(posterior, xr.DataTree) else {}
    if "posterior" not in groups or "in_use" not in groups.get("constant_data", ()):
        raise ValueError(
            f"Cannot take posterior draws from this {type(posterior).__name__}. Pass the whole "
            "result of sample_posterior, or of bayesgauss.inference.to_arviz for a NumPyro run."
        )
    return groups["posterior"].to_dataset(), groups["constant_data"].to_dataset()


def convert_sample_stats(fields: Mapping[str, Array]) -> Sites:
    """Convert fields of NumPyro's HMCState. Like ArviZ, omit those that are not numeric arrays."""
    stats = {
        _STAT_NAMES.get(name, name): np.asarray(value)
        for name, value in fields.items()
        if (isinstance(value, np.ndarray) or is_jax_array(value))
        and isinstance(value.dtype, np.dtype)  # a random key's is not
    }
    if "potential_energy" in stats:
        stats["lp"] = -stats.pop("potential_energy")
    if "n_steps" in stats:
        stats["tree_depth"] = np.log2(stats["n_steps"]).astype(int) + 1
    return stats


def convert_labels(labels: Collection[Hashable]) -> np.ndarray:
    """Return ``labels`` unchanged if netCDF supports their dtype, and as strings otherwise."""
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "biufM":
        return labels
    dtype = pd.api.types.infer_dtype(list(labels), skipna=False)
    return np.array(labels if dtype in ("integer", "floating", "boolean") else [*map(str, labels)])


def encode_level(level: Hashable) -> str:
    """Return ``level`` as JSON: a scalar, or for any other type a list that holds its text."""
    return json.dumps(level if isinstance(level, str | int | float) else [str(level)])


def get_column_names(schema: Schema) -> np.ndarray:
    return convert_labels(schema.columns or np.arange(schema.feature_count))


def _list_levels(source: Source) -> list[tuple[int, Hashable]]:
    """Return each level with its column index. A column without observed values has one, None."""
    columns = sorted(source.schema.levels.items())
    return [(index, level) for index, levels in columns for level in levels or [None]]


def create_group(
    variables: Mapping[str, tuple[Collection[str], Array]], source: Source, **coords: np.ndarray
) -> xr.Dataset:
    """Attach class and feature names, and positions along the other dimensions."""
    sizes = {
        dim: size
        for dims, values in variables.values()
        for dim, size in zip(dims, np.shape(values), strict=True)
    }
    columns = get_column_names(source.schema)
    features = columns[source.in_use]
    coords |= {
        "class": convert_labels(source.classes),
        "feature": features,
        "other_feature": features,
        "column": columns,
        "categorical_feature": columns[source.schema.is_categorical],
        "level": np.array([f"{columns[index]}={level}" for index, level in _list_levels(source)]),
    }
    named = {dim: coords.get(dim, np.arange(size)) for dim, size in sizes.items()}
    if "mean" in variables:  # a mixture with a fixed class prior has no variable over classes
        named["class"] = coords["class"]
    return xr.Dataset(variables, named)


def _label_parameters(
    sites: Sites, data: ModelData, leading_dims: tuple[str, ...]
) -> dict[str, tuple[list[str], Array]]:
    """Name the dimensions of a model's sites, which begin with ``leading_dims``."""
    structure = data.structure
    variables = {}
    component = "class" if data.component_sizes is None else "component"
    known_dims = {
        "mean": [component, "feature"],
        "class_probability": ["class"],
        "component_weight": ["component"],
        "level_probability": ["class", "level"],
    }
    for name, value in sites.items():
        if not value.size:  # the means and covariances of a table without numeric features
            continue
        shape = value.shape[len(leading_dims) :]
        dims = known_dims.get(name, [f"{name}_dim_{axis}" for axis in range(len(shape))])
        if name in _MATRICES:
            dims = [] if structure.shared or name == "shared_scale" else [component]
            dims += ["feature", "other_feature"][: (structure.form != "scalar") + structure.dense]
            event_shape = shape[component not in dims :][: len(dims)]
            value = value.reshape(value.shape[: len(leading_dims)] + event_shape)
        variables[name] = ([*leading_dims, *dims], value)
    return variables


def create_parameter_group(sites: Sites, data: ModelData) -> xr.Dataset:
    """Label the draws of a model's sites."""
    assert data.source is not None
    return create_group(_label_parameters(sites, data, SAMPLE_DIMS), data.source)


def create_constant_group(data: ModelData, fixed: Sites) -> xr.Dataset:
    """Return the fixed parameters and the description of the columns, for scoring new rows."""
    source = data.source
    assert source is not None
    given = {"class_probability": data.class_prior, "tail_df": data.tail_df}
    fixed = fixed | {name: np.asarray(value) for name, value in given.items() if value is not None}
    variables: dict[str, tuple] = {"in_use": (["column"], source.in_use)}
    if data.component_sizes is not None:
        labels = convert_labels(source.classes)[data.component_class]
        variables["component_class"] = (["component"], labels)
    if (features := source.features) is not None and features.scale is not None:
        variables["transform_center"] = (["column"], np.array(features.center))
        variables["transform_scale"] = (["column"], np.array(features.scale))
    if features is not None and data.level_sizes:
        variables["level_count"] = (["column"], np.array(features.level_counts))
        variables["level_value"] = (["level"], [encode_level(x) for _, x in _list_levels(source)])
    group = create_group(_label_parameters(fixed, data, ()) | variables, source)
    return group.assign_attrs(
        named_columns=int(source.schema.columns is not None),
        isolated_values=json.dumps(list(source.schema.isolated.items())),
    )
