"""The columns of a table: their names, and the levels of the categorical ones."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bayesgauss.backend import Array
from bayesgauss.core.features import FeatureMap

MAX_LEVELS = 10_000


@dataclasses.dataclass(frozen=True)
class Schema:
    feature_count: int
    columns: tuple[Hashable, ...] | None = None
    # The sorted levels of each categorical column, by column index. A code indexes them.
    levels: dict[int, tuple[Hashable, ...]] = dataclasses.field(default_factory=dict)
    # The isolated training values of each column that has any. They stand for missing values.
    isolated: dict[int, tuple[float, ...]] = dataclasses.field(default_factory=dict)

    @property
    def is_categorical(self) -> Bool[np.ndarray, " D"]:
        return np.bincount(np.fromiter(self.levels, int), minlength=self.feature_count) > 0

    @property
    def features(self) -> FeatureMap | None:
        """The map that masks the categorical columns from the Gaussians, if there are any."""
        if not self.levels:
            return None
        # A column without observed levels keeps one, so that it is still marked as categorical.
        counts = {index: max(1, len(levels)) for index, levels in self.levels.items()}
        return FeatureMap(tuple(counts.get(index, 0) for index in range(self.feature_count)))

    def add_isolated(self, isolated: dict[int, tuple[float, ...]]) -> Schema:
        merged = {
            j: tuple(sorted({*each, *self.isolated.get(j, ())})) for j, each in isolated.items()
        }
        return dataclasses.replace(self, isolated=self.isolated | merged)

    def describe_column(self, index: int) -> str:
        """Name a column, for the start of an error message."""
        if self.columns is None:
            return f"Column {index}"
        return f"Column {self.columns[index]!r} (column {index})"


class Table(NamedTuple):
    """Numeric rows, with NaN for a missing value and codes in the categorical columns."""

    values: Float[Array, "N D"]
    schema: Schema


def sort_levels(schema: Schema, index: int, levels: set[Hashable]) -> tuple[Hashable, ...]:
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"{schema.describe_column(index)} has more than the limit of {MAX_LEVELS:,} levels. "
            "Drop it, or group its rare levels."
        )
    return tuple(sorted(levels, key=lambda level: (str(type(level)), level)))


def merge_schemas(a: Schema, b: Schema) -> Schema:
    """Return the schema with the levels of both."""
    if a == b:
        return a
    validate_columns(dataclasses.replace(b, columns=b.columns or a.columns), a, "the model")
    if differing := a.levels.keys() ^ b.levels.keys():
        raise ValueError(
            f"{a.describe_column(min(differing))} is categorical in one part and numeric in "
            "another. Give it one dtype, or list it in categorical_features."
        )
    levels = {j: sort_levels(a, j, {*a.levels[j], *b.levels[j]}) for j in a.levels}
    merged = Schema(a.feature_count, a.columns or b.columns, levels, a.isolated)
    return merged.add_isolated(b.isolated)


def validate_columns(given: Schema, fitted: Schema, owner: str) -> None:
    """Raise ``ValueError`` unless the ``given`` columns are the ``fitted`` ones."""
    names = given.columns
    expected = fitted.columns
    if names is not None and expected is not None and names != expected:
        message = "The feature names should match those that were passed during fit.\n"
        for title, difference in (
            ("unseen at fit time", set(names) - set(expected)),
            ("seen at fit time, yet now missing", set(expected) - set(names)),
        ):
            listed = sorted(map(str, difference))
            lines = listed[:5] + ["..."] * (len(listed) > 5)
            message += f"Feature names {title}:\n" * bool(lines)
            message += "".join(f"- {line}\n" for line in lines)
        if set(names) == set(expected):
            message += "Feature names must be in the same order as they were in fit.\n"
        raise ValueError(message + "Select the fitted columns, in their fitted order.")
    if given.feature_count != fitted.feature_count:
        raise ValueError(
            f"X has {given.feature_count} features, but {owner} is expecting "
            f"{fitted.feature_count} features as input. Pass the columns that it was fitted on."
        )
    if names is None and expected is not None and all(isinstance(name, str) for name in expected):
        warnings.warn(
            f"X does not have valid feature names, but {owner} was fitted with feature names. "
            "Its columns are taken in the fitted order.",
            stacklevel=5,
        )
