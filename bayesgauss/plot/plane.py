"""A fitted model on two of its features, with the others marginalised exactly."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from bayesgauss.data.schema import Schema
from bayesgauss.fitting.result import FitResult
from bayesgauss.plot import style
from bayesgauss.plot.arguments import read_fit_result, read_rows
from bayesgauss.plot.marginal import AnyDiscriminant, score_points, select_columns

GRID_SIZE = 200  # grid points along each axis
_MARGIN = 0.15  # of the data's range, on each side

type Limits = Float[np.ndarray, "2 2"]  # (low, high) for each axis


def _select_pair(result: FitResult, features: Any) -> list[int]:
    """Return the indices of two columns, given by name or index, or the first two in use."""
    schema = result.schema
    in_use = np.flatnonzero(result.summary.statistics.active & ~schema.is_categorical).tolist()
    if len(in_use) < 2:
        raise ValueError(
            f"This plot needs two columns that vary, and the model has {len(in_use)}"
            f"{', besides its categorical ones' * bool(schema.levels)}. "
            "Fit it to more numeric columns."
        )
    if features is None:
        return in_use[:2]
    chosen = [features] if isinstance(features, str) or not np.iterable(features) else [*features]
    pair = [_get_column_index(schema, feature) for feature in chosen]
    if len(pair) != 2 or pair[0] == pair[1]:
        raise ValueError(f"features is {features!r}. Choose two different columns.")
    for column in pair:
        if column in schema.levels:
            raise ValueError(
                f"{schema.describe_column(column)} is categorical, so it has no numeric axis. "
                "Choose two numeric columns as features."
            )
        if column not in in_use:
            raise ValueError(
                f"{schema.describe_column(column)} was constant in training, so the model ignores "
                "it. Choose a column that is not in ignored_features_."
            )
    return pair


def _get_column_index(schema: Schema, feature: Hashable) -> int:
    names = schema.columns or ()
    feature_count = schema.feature_count
    if feature in names:
        return names.index(feature)
    # Where columns are named by numbers, a number is never a position.
    is_numbered = any(isinstance(name, int) for name in names)
    if isinstance(feature, int | np.integer) and not is_numbered and 0 <= feature < feature_count:
        return int(feature)
    choices = [f"a position from 0 to {feature_count - 1}"] * (not is_numbered)
    choices += [f"a name, such as {names[0]!r}"] if names else []
    raise ValueError(f"The model has no column {feature!r}. Give {' or '.join(choices)}.")


def _validate_limits(limits: Any) -> Limits:
    try:
        bounds = np.broadcast_to(np.asarray(limits, float), (2, 2))
    except (TypeError, ValueError):
        bounds = np.zeros((2, 2))
    if not (np.isfinite(bounds).all() and (bounds[:, 0] < bounds[:, 1]).all()):
        raise ValueError(
            f"limits is {limits!r}. Give (low, high) for both axes, or one such pair for each."
        )
    return bounds


def compute_limits(points: Float[np.ndarray, "N 2"]) -> Limits:
    margin = _MARGIN * np.ptp(points, axis=0)
    return np.column_stack([points.min(0) - margin, points.max(0) + margin])


def create_grid(limits: Limits) -> Float[np.ndarray, "G G 2"]:
    """Return the centres of an image's pixels, with the second feature along the first axis."""
    low, high = limits.T[..., None]
    return np.stack(np.meshgrid(*low + (high - low) * (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE), -1)


class Plane:
    """The validated inputs of a two-feature plot. Nothing is drawn until all are accepted."""

    def __init__(self, model: Any, X: Any, y: Any, features: Any, limits: Any) -> None:
        self.result = read_fit_result(model)
        self.classes = self.result.classes
        self.pair = _select_pair(self.result, features)
        self.discriminant = select_columns(self.result.model.discriminant, self.pair)
        values, labels = read_rows(self.result, X, y)
        points = values[:, self.pair].astype(float)
        is_complete = ~np.isnan(points).any(1)
        self.points = points[is_complete]
        self.labels = labels[is_complete]
        statistics = self.result.summary.statistics
        extremes = [statistics.minimum[self.pair], statistics.maximum[self.pair], self.points]
        self.limits = (
            compute_limits(np.vstack(extremes)) if limits is None else _validate_limits(limits)
        )
        self.grid = create_grid(self.limits)

    def require_several_classes(self) -> None:
        if len(self.classes) < 2:
            raise ValueError("The model has one class, so it decides nothing. Fit two or more.")

    def marginalize_reference(self, reference: FitResult) -> AnyDiscriminant:
        """Return another model of the same columns, on the same two."""
        schema = self.result.schema
        other = reference.schema
        names = {schema.columns, other.columns} - {None}
        if other.feature_count != schema.feature_count or len(names) > 1:
            raise ValueError("The two models have different columns. Fit both to the same ones.")
        features = [other.columns[j] for j in self.pair] if other.columns else self.pair
        return select_columns(reference.model.discriminant, _select_pair(reference, features))

    def score_grid(
        self, output: str, discriminant: AnyDiscriminant | None = None
    ) -> Float[np.ndarray, "G G ..."]:
        """Return one of the core's ``OUTPUTS``, for this model or another of the same pair."""
        return score_points(discriminant or self.discriminant, self.grid, output)

    def draw_image(self, ax: Axes, values: np.ndarray, title: str = "", **options: Any) -> None:
        """Draw a value for each grid point, with a colour bar if there is a ``title`` for it."""
        extent: Any = tuple(self.limits.ravel())
        image = ax.imshow(values, origin="lower", extent=extent, aspect="auto", **options)
        if title:
            ax.figure.colorbar(image, ax=ax).set_label(title, **style.PLAIN_TEXT)

    def draw_rows(self, ax: Axes) -> list[style.LegendEntry]:
        return style.draw_points(ax, self.points, self.labels, self.classes)

    def configure_axes(self, ax: Axes, entries: Sequence[style.LegendEntry] = ()) -> None:
        """Set the limits, label the axes with the column names, and add a legend of ``entries``."""
        columns = self.result.schema.columns
        names = [column if columns is None else columns[column] for column in self.pair]
        style.label_axes(ax, *(f"Feature {n}" if isinstance(n, int) else str(n) for n in names))
        ax.set(xlim=self.limits[0], ylim=self.limits[1])
        style.add_legend(ax, entries)
