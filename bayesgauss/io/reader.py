"""From the columns of a file to the features, labels and ids that the library takes."""

from __future__ import annotations

import difflib
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesgauss.data.tables import is_identifier
from bayesgauss.io.files import TEXT, Batch, ReadOptions, normalize_name, open_file
from bayesgauss.io.numbers import MISSING_TEXT, NumberParser, is_mostly_numeric

BATCH_FIELD_COUNT = 2**18
MAX_REPORTED_ERRORS = 20
ID_NAMES = ("id", "rownames", "row.names", "row_names", "unnamed: 0")
TOTALS_TITLE = r"(grand )?(total[es]?|sums?|summe)\b"


def format_values(values: Sequence[object], max_count: int = 8) -> str:
    """Return the first ``max_count`` values, for a one-line message."""
    return ", ".join(map(repr, values[:max_count])) + (", ..." if len(values) > max_count else "")


class TableReader:
    """Reads a data file whose header should contain ``expected_names``.

    Columns are identified by index, since a file may repeat or omit a name. A ``ValueError`` for
    several columns has the first error as its message and the others as its notes.

    Features are returned as data frames. A numeric column is float64. A column inferred to be
    text has the ``str`` dtype, and one that is declared categorical has the ``category`` dtype.
    """

    def __init__(self, path: Path, expected_names: Sequence[str], options: ReadOptions) -> None:
        self.path = path
        self.file = open_file(path, expected_names, options)
        self.names = self.file.names
        self._options = options
        decimal = "point" if self.file.is_arff else options.decimal
        self._parser = NumberParser(decimal, self.file.separator)
        self._batch_rows = max(1, BATCH_FIELD_COUNT // max(1, len(self.names)))
        self._errors: dict[int, str] = {}  # the first error of each column
        self._indices_by_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._indices_by_name.setdefault(normalize_name(name), []).append(index)

    def find_columns(self, names: Sequence[str]) -> list[int]:
        """Return the index of each name. Case matters only where it distinguishes two columns."""
        indices = []
        errors = []
        for name in names:
            similar = self._indices_by_name.get(normalize_name(name), [])
            matches = [index for index in similar if self.names[index] == name] or similar
            indices += matches
            if len(matches) > 1:
                errors.append(f"{self.path} has {len(matches)} columns {name!r}. Rename them.")
            elif not matches:
                errors.append(f"{self.path} has no column {name!r}.")
                if len(errors) <= MAX_REPORTED_ERRORS:
                    suggestions = difflib.get_close_matches(name, self.names, n=1)
                    errors[-1] += "".join(f" Is {text!r} meant?" for text in suggestions)
                if len(errors) == 1:
                    errors[0] += (
                        f" Its header is {format_values([text[:40] for text in self.names])}; "
                        "if that is a row of data, pass --no-header."
                    )
        _raise_errors(errors)
        return indices

    def find_id_columns(self, names: Sequence[str] = ()) -> list[int]:
        """Return the columns in ``names`` or, by default, the index and those in ``ID_NAMES``."""
        named = [index for name in ID_NAMES for index in self._indices_by_name.get(name, [])]
        return self.find_columns(names) or sorted({*self.file.index_columns, *named})

    def find_other_columns(self, names: Sequence[str]) -> list[int]:
        """Return the columns that are neither in ``names`` nor ids by default."""
        excluded = {*self.find_columns(names), *self.find_id_columns()}
        return [index for index in range(len(self.names)) if index not in excluded]

    def read_batches(
        self, features: Sequence[int], categorical: Sequence[int], ids: Sequence[int], max_rows: int
    ) -> Iterator[tuple[pd.DataFrame, list[pa.Array]]]:
        """Yield the ``features`` and the ``ids`` columns, with one row for each record."""
        for X, batch in self._convert_batches(features, categorical, max_rows):
            id_columns = [self._read_scalars(batch, index) for index in ids]
            if not self._errors:  # otherwise continue, to find the errors of other columns
                yield X, id_columns
        _raise_errors(list(self._errors.values()))

    def read_labeled(
        self,
        label: str,
        features: Sequence[str] = (),
        ignored: Sequence[str] = (),
        categorical: Sequence[str] = (),
        *,
        groups: str | None = None,
        is_training: bool = True,
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the features and labels of the whole file, without its blank rows.

        ``features`` defaults to every column but the label, the ids and ``ignored``. With
        ``is_training``, text columns are inferred and empty columns are left out. The column
        ``groups``, if named, follows the features.
        """
        label_index, *_ = self.find_columns([label, *features, *ignored, *categorical])
        group_indices = self.find_columns([] if groups is None else [groups])
        excluded = {label_index, *group_indices, *self.find_columns(ignored)}
        selected = self.find_columns(features) or self.find_other_columns(ignored)
        indices = [index for index in dict.fromkeys(selected) if index not in excluded]
        indices += group_indices
        declared = self.find_columns(categorical) + group_indices
        declared += self.file.categorical_columns if is_training else []
        text_columns = declared + (self._infer_text_columns(indices) if is_training else [])

        distinct_labels = self._options.distinct_labels or self.file.is_arff
        drop_unlabeled = self._options.drop_unlabeled
        frames = []
        labels = []
        line_numbers = []
        for X, batch in self._convert_batches(indices, text_columns, self._batch_rows):
            frames.append(X)
            # A copy, since a slice would keep the text of the whole batch in memory.
            labels.append(pa.concat_arrays([self._read_scalars(batch, label_index)]))
            line_numbers.append(np.asarray(batch.line_numbers))
        X = pd.concat(frames, ignore_index=True)
        y = pa.chunked_array(labels)
        is_missing = y.is_null(nan_is_null=True).to_numpy()
        if y.type == TEXT:
            has_markers = not self.file.has_nulls and (drop_unlabeled or not distinct_labels)
            is_missing |= pc.is_in(y, pa.array(MISSING_TEXT if has_markers else [""])).to_numpy()
        is_blank = is_missing & X.isna().all(axis=1).to_numpy()
        is_kept = ~(is_missing if drop_unlabeled else is_blank)
        lines = np.concatenate(line_numbers)
        for row in np.flatnonzero(is_missing & is_kept)[:1]:
            problem = "the label is missing. Fill it in, or skip such rows with --drop-unlabeled."
            if isinstance(marker := y[row].as_py(), str) and marker:
                problem += f" If {marker!r} is a class, pass --distinct-labels."
            self._add_error(label_index, lines[row], problem)
        if not is_kept.all():
            X = X[is_kept].reset_index(drop=True)
            y = y.filter(is_kept)
            lines = lines[is_kept]
        if y.type == TEXT:
            y = pc.utf8_normalize(y, "NFC")
            if not distinct_labels and (duplicate := _find_near_duplicate(y)):
                remedy = "Spell them alike or, if they are two classes, pass --distinct-labels."
                self._add_error(label_index, lines[duplicate[0]], f"{duplicate[1]} {remedy}")
        if group_indices and (has_no_group := X.iloc[:, -1].isna()).any():
            problem = "the group is missing. Give every row a group."
            self._add_error(group_indices[0], lines[has_no_group.argmax()], problem)
        for column in np.flatnonzero(np.isin(indices, declared)):
            X.isetitem(column, X.iloc[:, column].astype("category"))
        if is_training:
            X = self._validate_features(X, indices, lines)
        _raise_errors(list(self._errors.values()))
        self.find_columns(list(dict.fromkeys(X)))  # raises for a repeated name
        if not len(X) or X.shape[1] <= len(group_indices):
            raise ValueError(f"{self.path} has no labeled rows with features beside {label!r}.")
        return X, y.to_numpy()

    def _infer_text_columns(self, indices: Sequence[int]) -> list[int]:
        """Return the columns that are mostly text in the first batch where they have values."""
        is_numeric: dict[int, bool | None] = dict.fromkeys(indices)
        for batch in self.file.read_batches(self._batch_rows):
            for index, column in enumerate(batch.columns):
                if is_numeric.get(index, True) is None:
                    is_numeric[index] = column.type != TEXT or is_mostly_numeric(column)
            if None not in is_numeric.values():
                break
        return [index for index in indices if is_numeric[index] is False]

    def _convert_batches(
        self, features: Sequence[int], text_columns: Sequence[int], max_rows: int
    ) -> Iterator[tuple[pd.DataFrame, Batch]]:
        """Yield each batch with its ``features``. Record the errors in ``self._errors``."""
        text_indices = set(text_columns)
        sums = np.zeros(len(features))
        batch = totals_line = None
        for batch in self.file.read_batches(min(max_rows, self._batch_rows)):
            values = self._convert_numbers(batch, features, text_indices)
            X = pd.DataFrame(values, columns=[self.names[index] for index in features], copy=False)
            for column, index in enumerate(features):
                if index in text_indices:
                    text = self._read_scalars(batch, index).cast(TEXT)
                    markers = pa.array([""] if self.file.has_nulls else MISSING_TEXT)
                    text = pc.utf8_normalize(pc.if_else(pc.is_in(text, markers), None, text), "NFC")
                    X.isetitem(column, pd.array(text, dtype="str"))
            sums += np.nansum(values, axis=0)
            for row in np.flatnonzero(~np.isnan(values).all(axis=1))[-1:].tolist():
                is_totals_row = _is_totals_row(batch, row, values[row], sums)
                totals_line = batch.line_numbers[row] if is_totals_row else None
            yield X, batch
        if batch is None:
            raise ValueError(f"{self.path} has a header but no rows of data.")
        if totals_line:
            location = f"{self.file.line_term} {totals_line}"
            raise ValueError(f"{self.path}, {location} is a row of totals. Delete it.")

    def _convert_numbers(
        self, batch: Batch, features: Sequence[int], text_indices: set[int]
    ) -> np.ndarray:
        """Return ``features`` as a float64 (rows, features) array, with NaN in text columns."""
        values = np.full((len(features), len(batch.line_numbers)), np.nan)
        unparsed = {}
        for column, index in enumerate(features):
            if index in text_indices:
                continue
            if (array := batch.columns[index]).type == TEXT:
                unparsed[column] = array
                continue
            try:
                values[column] = array.cast(pa.float64(), safe=False)
            except pa.ArrowException:
                problem = f"the type {array.type} is not supported. Leave it out with --ignore."
                self._add_error(index, batch.line_numbers[0], problem)
        if unparsed:  # one call for all columns, since they have the same decimal mark
            numbers = self._parser.parse(pa.concat_arrays(list(unparsed.values())))
            values[list(unparsed)] = numbers.reshape(len(unparsed), -1)
        is_invalid = np.isinf(values)
        for column in np.flatnonzero(is_invalid.any(axis=1)).tolist():
            index = features[column]
            row = int(is_invalid[column].argmax())
            problem = self._parser.describe_error(str(batch.columns[index][row].as_py()).strip())
            self._add_error(index, batch.line_numbers[row], problem)
        values[is_invalid] = 0  # a placeholder: the recorded errors are raised before any use
        return values.T

    def _read_scalars(self, batch: Batch, index: int) -> pa.Array:
        """Return a label, id or categorical column: text, or a primitive type."""
        array = batch.columns[index]
        try:
            return array if pa.types.is_primitive(array.type) else array.cast(TEXT)
        except pa.ArrowException:
            problem = (
                f"the type {array.type} cannot be a label, id or category. Convert it to text."
            )
            self._add_error(index, batch.line_numbers[0], problem)
            return pa.nulls(len(array), TEXT)

    def _validate_features(
        self, X: pd.DataFrame, indices: Sequence[int], lines: np.ndarray
    ) -> pd.DataFrame:
        """Return ``X`` without its empty columns. Record naming errors, and warn of likely ones."""
        has_values = X.notna().any().to_numpy()
        for index, is_filled, (name, values) in zip(indices, has_values, X.items(), strict=True):
            problem = None
            if index in self._errors or not (name or is_filled) or not len(X):
                continue
            if not name:
                self._add_error(index, lines[0], "it has values but no name. Name it or delete it.")
            elif not is_filled:
                problem = "is empty and is left out."
            elif values.dtype == "str" and is_identifier(values.nunique(), values.count()):
                self._errors[index] = (
                    f"{self.path}, column {name!r} looks like an identifier: it has "
                    f"{values.nunique():,} distinct values, such as {values.dropna().iloc[0]!r}, "
                    f"in {values.count():,} rows. Pass it to --id, --ignore or --categorical."
                )
            elif values.dtype != np.float64:
                if duplicate := _find_near_duplicate(pa.array(values.astype("str"))):
                    problem = f"has near-duplicate categories: {duplicate[1]}"
            elif len(X) >= 10 and (np.diff(values) == 1).all():
                problem = "counts the rows. If it is not a feature, pass it to --id."
            if problem:
                warnings.warn(f"Column {name!r} {problem}", stacklevel=1)
        return X if has_values.all() else X.loc[:, has_values]

    def _add_error(self, index: int, line_number: int, problem: str) -> None:
        location = f"{self.file.line_term} {line_number}, column {self.names[index] or index + 1!r}"
        self._errors.setdefault(index, f"{self.path}, {location}: {problem}")


def _raise_errors(messages: Sequence[str]) -> None:
    if messages:
        error = ValueError(messages[0])
        for message in messages[1:MAX_REPORTED_ERRORS]:
            error.add_note(message)
        if len(messages) > MAX_REPORTED_ERRORS:
            error.add_note(f"{len(messages) - MAX_REPORTED_ERRORS} more columns have errors.")
        raise error


def _find_near_duplicate(text: pa.Array) -> tuple[int, str] | None:
    """Return the row and a description of the first pair like "Oak" and "oak.", or 1 and 1.0."""
    first_spellings: dict[str, str] = {}
    for value in text.drop_null().unique().to_pylist():
        key = re.sub(r"^([-+]?\d+)[.,]0+$|\.$", r"\1", normalize_name(value))
        if (earlier := first_spellings.setdefault(key, value)) != value:
            return pc.index(text, value).as_py(), f"{value!r} is nearly the earlier {earlier!r}."
    return None


def _is_totals_row(batch: Batch, row: int, values: np.ndarray, sums: np.ndarray) -> bool:
    """Return whether ``row`` is titled as a total and its ``values`` sum the earlier rows."""
    is_nonzero = np.nan_to_num(values).any()  # zero is also the sum of no rows
    is_sum = is_nonzero and np.isclose(2 * values, sums, 1e-3, 0)[~np.isnan(values)].all()
    titles = (normalize_name(str(column[row])) for column in batch.columns)
    return bool(is_sum) and any(re.match(TOTALS_TITLE, title) for title in titles)
