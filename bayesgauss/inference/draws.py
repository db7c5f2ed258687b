"""Read the draws of an ArviZ object as arrays, and as discriminants."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float, Integer

from bayesgauss.backend import map_leaves, pytree, static
from bayesgauss.core.discriminant import Discriminant
from bayesgauss.core.features import FeatureMap
from bayesgauss.core.structure import Structured, invert_factors
from bayesgauss.inference.export import SAMPLE_DIMS


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """What all draws share: the role of each column, and the class of each component."""

    in_use: Bool[np.ndarray, " columns"]
    transform: FeatureMap | None  # of the D columns in use
    categorical: FeatureMap | None  # of all columns
    component_class: Integer[np.ndarray, " M"] | None


@pytree
class Parameters(Structured):
    """Draws in the data's units after any transform, along a leading axis."""

    probability: Float[np.ndarray, "S K"]
    mean: Float[np.ndarray, "S M D"]
    matrix: Float[np.ndarray, "S C D D"] | Float[np.ndarray, "S M D"]  # covariance or scale
    tail_df: Float[np.ndarray, " S"] | None
    component_weight: Float[np.ndarray, "S M"] | None
    level_probability: Float[np.ndarray, "S K L"] | None
    layout: Layout = static()
    covariance_type: str = static()

    def select_class(self, k: int) -> Parameters:
        """Return class ``k`` alone, whose probability is not normalised."""
        classes = components = slice(k, k + 1)
        layout = self.layout
        weight = self.component_weight
        levels = self.level_probability
        if layout.component_class is not None:
            components = slice(*np.searchsorted(layout.component_class, [k, k + 1]))
            layout = dataclasses.replace(
                layout, component_class=layout.component_class[components] - k
            )
        return Parameters(
            self.probability[:, classes],
            self.mean[:, components],
            self.matrix if self.structure.shared else self.matrix[:, components],
            self.tail_df,
            None if weight is None else weight[:, components],
            None if levels is None else levels[:, classes],
            layout,
            self.covariance_type,
        )

    def select_draws(self, index: int | slice) -> Parameters:
        return map_leaves(lambda values: values[index], self)


def get_sample_dims(draws: xr.Dataset) -> list[str]:
    """Return the chain and draw dimensions, except any that a selection has dropped."""
    return [dim for dim in SAMPLE_DIMS if dim in draws.dims]


def _read_layout(draws: xr.Dataset, constants: xr.Dataset) -> Layout:
    """Raise ``ValueError`` if a selection has made ``draws`` inconsistent with ``constants``."""
    in_use = constants["in_use"].values
    transform = categorical = component_class = None
    expected = {"feature": constants["column"].values[in_use]}
    if "transform_scale" in constants:
        center, scale = (
            constants[f"transform_{name}"].values[in_use] for name in ("center", "scale")
        )
        transform = FeatureMap((0,) * len(scale), center, scale)
    if "level_count" in constants and constants["level_count"].any():
        categorical = FeatureMap(tuple(constants["level_count"].values.tolist()))
        expected["level"] = constants["level"].values
    if "component_class" in constants:
        component_class, expected["class"] = pd.factorize(constants["component_class"].values)
        expected["component"] = constants["component"].values
    for dim, names in expected.items():
        if dim in draws.coords and not np.array_equal(draws[dim].values, names):
            raise ValueError(
                f"The posterior's {dim} coordinate has been selected or reordered. Pass it whole; "
                "to leave a feature out, set its column of X to NaN."
            )
    return Layout(in_use, transform, categorical, component_class)


def read_parameters(draws: xr.Dataset, constants: xr.Dataset) -> Parameters:
    """Concatenate the chains of a posterior or prior group, without copying where possible."""
    layout = _read_layout(draws, constants)
    sizes = {dim: draws.sizes[dim] for dim in get_sample_dims(draws)}

    def read_variable(name: str, *dims: str) -> np.ndarray:
        variable = (draws if name in draws else constants)[name].variable
        variable = variable.set_dims(sizes | {dim: variable.sizes.get(dim, 1) for dim in dims})
        values = np.asarray(variable.values, np.float64)
        return values.reshape(math.prod(sizes.values()), *values.shape[len(sizes) :])

    probability = read_variable("class_probability", "class")
    tail_df = read_variable("tail_df") if "tail_df" in draws or "tail_df" in constants else None
    name = "covariance" if tail_df is None else "scale"
    component = "class" if layout.component_class is None else "component"
    weight = None if component == "class" else read_variable("component_weight", component)
    levels = read_variable("level_probability", "class", "level") if layout.categorical else None
    if not layout.in_use.any():
        mean = matrix = np.empty((*(probability if weight is None else weight).shape, 0))
        return Parameters(probability, mean, matrix, tail_df, weight, levels, layout, "diag")
    dims = (draws if name in draws else constants)[name].dims
    mean = read_variable("mean", component, "feature")
    if "other_feature" in dims:
        covariance_type = "full" if component in dims else "tied"
        matrix = read_variable(name, component, "feature", "other_feature")
    else:
        covariance_type = "diag" if "feature" in dims else "spherical"
        matrix = np.broadcast_to(read_variable(name, component, "feature"), mean.shape)
    return Parameters(probability, mean, matrix, tail_df, weight, levels, layout, covariance_type)


@np.errstate(divide="ignore")
def convert_draws_to_discriminant(draw: Parameters) -> Discriminant:
    """Convert a single draw to a classifier of the numeric columns in use.

    Given S draws, class k of draw s becomes class s·K + k of one discriminant.
    """
    class_count = draw.probability.shape[-1]
    component_count, feature_count = draw.mean.shape[-2:]
    draw_count = draw.probability.size // class_count
    dense = draw.structure.dense
    whitener = invert_factors(draw.matrix, dense, factorize=True)
    covariance_type = draw.covariance_type
    if draw.structure.shared and draw_count > 1:
        whitener = whitener.repeat(component_count, axis=1)
        covariance_type = "full"
    classes = draw.layout.component_class
    weight = draw.component_weight
    if classes is not None:
        classes = (classes + class_count * np.arange(draw_count)[:, None]).ravel()
    return Discriminant(
        log_prior=np.log(draw.probability).ravel(),
        mean=draw.mean.reshape(-1, feature_count),
        whitener=whitener.reshape(-1, *whitener.shape[-2 if dense else -1 :]),
        spread=np.ones(draw_count * component_count),
        df=None if draw.tail_df is None else np.repeat(draw.tail_df, component_count),
        temperature=np.ones(()),
        covariance_type=covariance_type,
        component_class=classes,
        log_weight=None if weight is None else np.log(weight).ravel(),
        features=draw.layout.transform,
    )
