"""Convert the containers that users pass as X to a numeric table, without copying arrays."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Hashable
from numbers import Integral
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from jaxtyping import Float, Integer
from sklearn.utils import check_array

from bayesgauss.backend import Array, get_backend, is_jax_array
from bayesgauss.backend.compilation import device_kernel, device_reduction
from bayesgauss.data.schema import MAX_LEVELS, Schema, Table, sort_levels, validate_columns

_REMEDY = "Encode it as numbers or drop it; use NaN for a missing value."
_CATEGORICAL_REMEDY = "If it is categorical, list it in categorical_features."
_MIN_IDENTIFIER_COUNT = 12  # fewer distinct values may be levels, even if few rows share them

type _Column = Any  # a vector: of NumPy, or of pandas if that factorises it faster


@dataclasses.dataclass(frozen=True)
class _Source:
    """A container's shape and names, with its values as one array or as columns."""

    schema: Schema
    array: Any = None
    columns: list[_Column] | None = None
    text: frozenset[int] = frozenset()  # a frame's columns of strings
    declared: frozenset[int] = frozenset()  # a frame's columns with a categorical dtype

    def get_column(self, index: int) -> _Column:
        """Return a column's values; of one on a device, only the distinct ones."""
        if is_jax_array(self.array):
            return _find_distinct_values(self.array, index)
        return np.asarray(self.array[:, index]) if self.columns is None else self.columns[index]


@device_reduction
def _find_distinct_values(X: Array, index: Array) -> Array:
    """The size exceeds the limit on levels by one, and has room for NaN."""
    return get_backend(X).unique(X[:, index], size=min(len(X), MAX_LEVELS + 2))


def read_training_table(
    X: Any,
    categorical_features: Any = "from_dtype",
    min_rows: int = 1,
    fitted: Schema | None = None,
    owner: str = "the model",
) -> Table:
    """Read rows, and find the levels of their categorical columns.

    A later batch of a stream has the columns of the ``fitted`` schema, and may add levels.
    """
    if isinstance(X, Table):
        return X
    source = _open_source(X, min_rows)
    schema = source.schema
    if fitted is not None:
        validate_columns(schema, fitted, owner)
        schema = fitted
        indices = list(fitted.levels)
    else:
        indices = _select_categorical_columns(source, categorical_features)
    levels = {}
    for index in indices:
        distinct = _find_levels(source.get_column(index))
        levels[index] = sort_levels(schema, index, {*schema.levels.get(index, ()), *distinct})
    return _encode_table(source, dataclasses.replace(schema, levels=levels))


def read_table(X: Any, schema: Schema, owner: str) -> Table:
    """Read rows with the fitted columns. An unseen level becomes a missing value."""
    is_plain = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f"
    if is_plain and X.shape[1] == schema.feature_count and not (schema.columns or schema.levels):
        return mask_isolated_values(Table(X, schema))
    if isinstance(X, Table):
        return X
    source = _open_source(X, 0)
    validate_columns(source.schema, schema, owner)
    if schema.columns is None and source.schema.columns is not None:
        schema = dataclasses.replace(schema, columns=source.schema.columns)
    return mask_isolated_values(_encode_table(source, schema))


@device_kernel
def _replace_by_nan(X: Array, columns: Integer[Array, " I"], values: Float[Array, " I"]) -> Array:
    xp = get_backend(X)
    X = X.astype("float64")
    for index in range(len(values)):
        column = X[:, columns[index]]
        value = values[index]
        rounded = values[index].astype("float32")
        is_equal = (column == value) | (column == rounded) | (column.astype("float32") == value)
        X = xp.set_at(X, (slice(None), columns[index]), xp.where(is_equal, xp.nan, column))
    return X


def mask_isolated_values(table: Table) -> Table:
    """Replace the schema's isolated values by NaN, in a copy."""
    if not table.schema.isolated:
        return table
    pairs = [(j, value) for j, values in table.schema.isolated.items() for value in values]
    columns, values = map(np.array, zip(*pairs, strict=True))
    with np.errstate(over="ignore"):
        return table._replace(values=_replace_by_nan(table.values, columns, values))


def decode_table(table: Table) -> np.ndarray:
    """Replace the codes of categorical columns by their levels, in an array of objects."""
    if not table.schema.levels:
        return table.values
    decoded = table.values.astype(object)
    for index, levels in table.schema.levels.items():
        codes = np.nan_to_num(table.values[:, index], nan=-1).astype(int)
        decoded[:, index] = np.fromiter((*levels, None), object)[codes]
    return decoded


def _open_source(X: Any, min_rows: int) -> _Source:
    if type(X) is not np.ndarray:
        if is_jax_array(X) and X.ndim == 2 and X.size and X.dtype.kind != "c":
            return _Source(Schema(X.shape[1]), X)
        if isinstance(X, pd.DataFrame):
            _validate_names(X.columns)
            if all(isinstance(each, np.dtype) and each.kind in "fiu" for each in X.dtypes.tolist()):
                array = _validate_array(X.to_numpy(), min_rows)
                return _Source(Schema(X.shape[1], tuple(X.columns.tolist())), array)
        if isinstance(frame := nw.from_native(X, pass_through=True), nw.DataFrame):
            return _open_frame(frame, min_rows)
        X = _convert_to_array(X)
    X = _validate_array(X, min_rows)
    return _Source(Schema(X.shape[1]), X)


def _validate_names(names: pd.Index) -> None:
    if not names.is_unique:
        repeated = names[names.duplicated()][0]
        raise ValueError(f"X has two columns named {repeated!r}. Give each its own name.")
    if names.to_flat_index().hasnans:
        raise ValueError("A column of X has a missing name (NaN). Give each its own name.")


def _open_frame(frame: nw.DataFrame, min_rows: int) -> _Source:
    _validate_array(np.broadcast_to(0.0, frame.shape), min_rows)
    columns = []
    text = set()
    declared = set()
    for index, series in enumerate(frame.iter_columns()):
        if series.dtype.is_numeric() or series.dtype == nw.Boolean:
            is_long = series.dtype in (nw.Int64, nw.UInt64)  # Arrow's cast refuses to round them
            values = (series if is_long else series.cast(nw.Float64)).to_numpy()
            columns.append(values.astype(np.float64, copy=False))
            continue
        native = series.to_native()
        native_dtype = getattr(native, "dtype", None)
        if series.dtype in (nw.Categorical, nw.Enum):
            declared.add(index)
            has_codes = isinstance(native_dtype, pd.CategoricalDtype)
            values = native.array if has_codes else np.fromiter(series.to_list(), object)
        elif isinstance(native_dtype, pd.StringDtype) and native.count():
            text.add(index)
            values = native.array
        else:
            values = series.to_numpy()
            if values.dtype.kind in "OUT" and _has_text(values):
                text.add(index)
        columns.append(values)
    schema = Schema(len(columns), tuple(frame.columns))
    return _Source(schema, None, columns, frozenset(text), frozenset(declared))


def _convert_to_array(X: Any) -> Any:
    is_sequence = isinstance(X, list | tuple)
    if isinstance(X, np.ma.MaskedArray) or (is_sequence and X and np.ma.isMA(X[0])):
        X = np.ma.asarray(X)
        return np.where(np.ma.getmaskarray(X), np.nan, X.data)
    if not is_sequence:
        return np.asarray(X) if hasattr(X, "__array__") else X
    try:
        array = np.asarray(X)
    except ValueError:
        raise ValueError(
            "The rows of X differ in length. Give every row each column, with NaN where missing."
        ) from None
    # One text value turns all of them into text, which would hide where it is.
    return np.asarray(X, object) if array.dtype.kind in "US" else array


def _validate_array(X: Any, min_rows: int) -> np.ndarray:
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind != "c" and X.size:
        return X
    # scikit-learn words the errors about shape, sparsity and complex numbers.
    return check_array(
        X, dtype=None, ensure_all_finite=False, ensure_min_samples=min_rows, input_name="X"
    )


def _has_text(values: _Column) -> bool:
    return any(isinstance(value, str | bytes) for value in values)


def _factorize(values: _Column) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index, or −1 if it is missing, into the distinct values as objects."""
    values = values.astype(object) if isinstance(values, np.ndarray) else values
    codes, distinct = pd.factorize(values)
    return codes, np.fromiter(distinct.tolist(), object, len(distinct))


def _find_levels(values: _Column) -> set[Hashable]:
    distinct = _factorize(values)[1]
    return {x.item() if isinstance(x, np.generic) else x for x in distinct if not pd.isna(x)}


def _select_categorical_columns(source: _Source, categorical_features: Any) -> list[int]:
    if categorical_features is None:
        return []
    if isinstance(categorical_features, str) and categorical_features == "from_dtype":
        for index in sorted(source.text):
            _validate_text_column(source, index)
        return sorted(source.text | source.declared)
    if isinstance(categorical_features, str) or not np.iterable(categorical_features):
        raise ValueError(
            f"categorical_features is {categorical_features!r}. Pass 'from_dtype', None, or a list "
            "of column names or indices."
        )
    names = source.schema.columns or ()
    feature_count = source.schema.feature_count
    requested = list(categorical_features)
    if len(requested) == feature_count and all(isinstance(x, bool | np.bool_) for x in requested):
        return np.flatnonzero(requested).tolist()

    def find_column(name: Any) -> int:
        if name in names:
            return names.index(name)
        if isinstance(name, Integral) and 0 <= int(name) < feature_count:
            return int(name)
        raise ValueError(f"categorical_features lists {name!r}, which is not a column of X.")

    return sorted(set(map(find_column, requested)))


def is_numeric_text(levels: _Column, counts: np.ndarray) -> bool:
    """Return whether a text column with these counts of its distinct values is mostly numbers."""
    is_number = pd.notna(pd.to_numeric(levels, errors="coerce"))
    return 2 * counts[is_number].sum() > counts.sum() or 2 * is_number.sum() > len(levels) > 3


def is_identifier(level_count: int, row_count: int) -> bool:
    return level_count >= _MIN_IDENTIFIER_COUNT and 2 * level_count > row_count


def validate_not_identifier(name: str, levels: _Column, row_count: int) -> None:
    """Raise ``ValueError`` if the text column ``name`` has a distinct value in most rows."""
    if is_identifier(len(levels), row_count):
        raise ValueError(
            f"{name} looks like an identifier: it has {len(levels):,} distinct values, such as "
            f"{levels[0]!r}, in {row_count:,} rows. Drop it. {_CATEGORICAL_REMEDY}"
        )


def _validate_text_column(source: _Source, index: int) -> None:
    """Raise ``ValueError`` for numbers with a typo, and for identifiers."""
    codes, levels = _factorize(values := source.get_column(index))
    counts = np.bincount(codes[codes >= 0])
    if is_numeric_text(levels, counts):
        _convert_to_numbers(values, source.schema, index)
    validate_not_identifier(source.schema.describe_column(index), levels, int(counts.sum()))


def _convert_to_numbers(values: _Column, schema: Schema, index: int) -> Float[np.ndarray, " N"]:
    name = schema.describe_column(index)
    values = values if isinstance(values, np.ndarray) else np.asarray(values, object)
    if values.dtype.kind in "mM":
        raise ValueError(f"{name} holds dates or durations, not numbers. {_REMEDY}")
    if values.dtype.kind in "OUST":
        values = values.astype(object)
        if _has_text(values):
            rows = np.flatnonzero([isinstance(value, str | bytes) for value in values])
            row = rows[pd.isna(pd.to_numeric(values[rows], errors="coerce")).argmax()]
            raise ValueError(
                f"{name} holds text: {values[row]!r} in row {row}. {_REMEDY} {_CATEGORICAL_REMEDY}"
            )
        values = np.where(pd.isna(values), np.nan, values)
    is_object = values.dtype == object
    if values.dtype.kind == "c" or (is_object and any(isinstance(x, complex) for x in values)):
        raise ValueError(f"{name} holds complex numbers. Split it into two real columns.")
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} is not numeric: {error}. {_REMEDY}") from None


def _encode_levels(values: _Column, schema: Schema, index: int) -> Float[np.ndarray, " N"]:
    """Return the code of each of a column's values; NaN for an unknown or missing one."""
    inverse, distinct = _factorize(values)
    levels = schema.levels[index]
    is_text = {isinstance(x, str) for x in distinct}
    if is_text and levels and is_text.isdisjoint(isinstance(x, str) for x in levels):
        raise ValueError(
            f"{schema.describe_column(index)} holds {distinct[0]!r}, but its levels are like "
            f"{levels[0]!r}. Convert it to the type that it had in fit."
        )
    # A fraction may come in float32, as in a JAX array, where the fit had float64, or the reverse.
    known = {_round_to_float32(level): code for code, level in enumerate(levels)}
    known |= {level: code for code, level in enumerate(levels)}
    codes = [known.get(x, known.get(_round_to_float32(x), np.nan)) for x in distinct]
    if codes and np.isnan(codes).all():
        warnings.warn(
            f"{schema.describe_column(index)} has none of its training levels, so all of its "
            f"values, such as {distinct[0]!r}, count as missing. Its levels are like {levels[:3]}.",
            stacklevel=2,
        )
    return np.array([*codes, np.nan])[inverse]


def _round_to_float32(level: Any) -> Any:
    is_fraction = isinstance(level, float) and np.isfinite(level) and not level.is_integer()
    return float(np.float32(level)) if is_fraction else level


@device_kernel
def _look_up_levels(X: Array, column: Array, distinct: Array, codes: Array) -> Float[Array, "N D"]:
    """Replace each value in ``column`` by the code of its index among the sorted ``distinct``."""
    xp = get_backend(X)
    X = X.astype("float64")
    index = xp.searchsorted(distinct, X[:, column])
    is_known = distinct[index] == X[:, column]
    return xp.set_at(X, (slice(None), column), xp.where(is_known, codes[index], xp.nan))


def _encode_table(source: _Source, schema: Schema) -> Table:
    array = source.array
    if is_jax_array(array):
        for index in schema.levels:
            padded = np.sort(source.get_column(index).astype(float))
            array = _look_up_levels(array, index, padded, _encode_levels(padded, schema, index))
        return Table(array, schema)
    if array is not None and not schema.levels and array.dtype.kind in "fiub":
        return Table(array, schema)
    values = np.empty((len(source.get_column(0)), schema.feature_count), order="F")
    for index in range(schema.feature_count):
        encode = _encode_levels if index in schema.levels else _convert_to_numbers
        values[:, index] = encode(source.get_column(index), schema, index)
    return Table(values, schema)
