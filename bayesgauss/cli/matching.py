"""Match the columns and values of a file to those of a fitted model."""

from __future__ import annotations

import unicodedata
import warnings
from argparse import Namespace
from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from bayesgauss.data.schema import Schema
from bayesgauss.io.reader import TableReader, format_values


def get_column_names(schema: Schema) -> list[str]:
    """Return the model's column names as text; none after a fit on an array."""
    return [str(column) for column in schema.columns or ()]


def _match_values(
    column: pd.Series, known: Sequence[Hashable]
) -> tuple[Shaped[np.ndarray, " N"], list[str]]:
    """Return the ``known`` value that each field spells, or None, and the unmatched fields."""
    by_text = {unicodedata.normalize("NFC", str(value)).strip(): value for value in known}
    by_number = {value: value for value in known}  # 1.0 is the same key as 1 and True

    def find_value(text: str) -> Hashable:
        if text not in by_text:
            with suppress(ValueError):
                number = {"true": "1", "false": "0"}.get(text.lower(), text)
                return by_number.get(float(number.replace(",", ".")))
        return by_text.get(text)

    codes, fields = pd.factorize(column)
    matches = {text: find_value(text.strip()) for text in map(str, fields)}
    unknown = [text for text, value in matches.items() if value is None]
    return np.fromiter([*matches.values(), None], object)[codes], unknown


class FeatureMatcher:
    """Finds a model's features in a file, and converts rows to what the model takes."""

    def __init__(self, schema: Schema, reader: TableReader, arguments: Namespace) -> None:
        self._schema = schema
        self._reader = reader
        self._indices = self._find_features(arguments)  # of the file's column, by feature
        self._warned_features: set[int] = set()
        self.names = {j: reader.names[index] for j, index in self._indices.items()}  # by feature
        self.columns = list(self._indices.values())
        self.categorical_columns = [self._indices[j] for j in self._indices if j in schema.levels]

    def _find_features(self, arguments: Namespace) -> dict[int, int]:
        reader = self._reader
        ignored = arguments.ignore
        names = get_column_names(self._schema)
        if names and (arguments.has_header or all(map(str.isdecimal, names))):
            used = {feature: name for feature, name in enumerate(names) if name not in ignored}
            other_names = [name for name in ignored if name not in names]  # checked for typos
            indices = reader.find_columns([*used.values(), *other_names])
            return dict(zip(used, indices, strict=False))
        groups = [] if arguments.groups is None else [arguments.groups]
        indices = reader.find_other_columns([*arguments.id, *groups, *ignored])
        indices = [index for index in indices if reader.names[index]]
        if len(indices) != self._schema.feature_count:
            actual = format_values([reader.names[index] for index in indices])
            raise ValueError(
                f"Without column names the model takes {self._schema.feature_count} columns in "
                f"order, but {reader.path} has {len(indices)}: {actual}. Pass any others to --id "
                "or --ignore."
            )
        return dict(enumerate(indices))

    def convert_rows(self, X: pd.DataFrame) -> pd.DataFrame | Shaped[np.ndarray, "N D"]:
        """Convert a batch of ``columns``. An ignored feature becomes missing values."""
        schema = self._schema
        X = X.set_axis(list(self._indices), axis=1).reindex(columns=range(schema.feature_count))
        for feature, levels in schema.levels.items():
            values, unknown = _match_values(X[feature], levels)
            X[feature] = pd.Series(values, X.index, object)
            if unknown and feature not in self._warned_features:
                self._warned_features.add(feature)
                warnings.warn(
                    f"Column {self._reader.names[self._indices[feature]]!r} has values absent from "
                    f"training, which count as missing: {format_values(unknown)}.",
                    stacklevel=1,
                )
        return X.set_axis(list(schema.columns), axis=1) if schema.columns else X.to_numpy()
