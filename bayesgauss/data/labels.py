"""Labels, weights and groups: validated, and encoded as indices."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Integer, Shaped, UInt64
from sklearn.utils import column_or_1d

from bayesgauss.backend import Array, is_jax_array
from bayesgauss.backend.compilation import copy_to_host, device_kernel, match_array_type
from bayesgauss.data.rows import LabeledRows, split_rows
from bayesgauss.data.schema import Table

MAX_CLASSES = 10_000
FOLD_COUNT = 5

type Labels = Shaped[np.ndarray, " _"]


def _copy_to_host(vector: Any) -> Any:
    return copy_to_host(vector) if is_jax_array(vector) else vector


def _convert_to_vector(y: Any) -> Labels:
    if y is None:
        raise ValueError("This classifier requires y to be passed, but the target y is None.")
    if isinstance(y, np.ma.MaskedArray) and y.mask.any():
        y = y.tolist()  # masked entries become None
    # With a missing value, pandas's nullable integers would become floats.
    is_nullable = isinstance(getattr(y, "dtype", None), pd.api.extensions.ExtensionDtype)
    needs_objects = isinstance(y, list | tuple) or (is_nullable and pd.isna(y).any())
    labels = np.asarray(_copy_to_host(y), object if needs_objects else None)
    return labels if labels.ndim == 1 else column_or_1d(labels, warn=True)


def read_labels(y: Any) -> Labels:
    """Return a vector of labels of one type, none of them missing."""
    labels = _convert_to_vector(y)
    if labels.dtype.kind in "OfmM" and pd.isna(labels).any():
        raise ValueError(
            f"The label in row {pd.isna(labels).argmax()} is missing (NaN or None). Drop "
            "unlabelled rows, give them a class, or set unlabeled_value=np.nan."
        )
    if labels.dtype != object:
        return labels
    inferred = pd.api.types.infer_dtype(labels, skipna=False)
    if inferred in ("mixed", "mixed-integer") and len(types := set(map(type, labels))) > 1:
        names = " and ".join(sorted(each.__name__ for each in types))
        raise ValueError(f"The labels mix {names}. Convert them all to one type.")
    is_numeric = inferred in ("integer", "floating", "mixed-integer-float", "boolean")
    if is_numeric or (inferred == "string" and isinstance(y, list | tuple)):
        converted = np.array(labels.tolist())
        # Integers that no one dtype holds become floats, which would merge some of them.
        is_exact = converted.tolist() == labels.tolist()
        is_demoted = inferred == "integer" and converted.dtype.kind == "f"
        return converted if is_exact and not is_demoted else labels
    return labels


def find_classes(labels: Labels) -> tuple[Shaped[np.ndarray, " K"], Integer[np.ndarray, " N"]]:
    """Return the sorted classes, and each row's index into them."""
    is_integer = labels.dtype.kind in "iu" and len(labels) > 0
    if is_integer and labels.min() >= 0 and labels.max() < MAX_CLASSES:
        codes = labels.astype(np.uint16)
        is_present = np.zeros(int(codes.max()) + 1, bool)
        is_present[codes[:: 1 + len(codes) // 4096]] = True  # these usually show every class
        if not is_present.all():
            is_present[codes] = True
            codes = (is_present.cumsum() - 1).astype(np.uint16).take(codes)
        return np.flatnonzero(is_present).astype(labels.dtype), codes
    codes = np.empty(len(labels), np.uint16)
    classes = labels[:0]
    dtype = object if labels.dtype.kind == "T" else labels.dtype.newbyteorder("=")
    for block in split_rows(len(labels), 1):
        local, distinct = pd.factorize(labels[block].astype(dtype, copy=False))
        distinct = distinct.astype(labels.dtype)
        if (
            distinct.dtype.kind == "f"
            and not (np.isfinite(distinct) & (distinct == np.round(distinct))).all()
        ):
            raise ValueError(
                "Unknown label type: y is continuous. Pass classes as integers or strings."
            )
        merged = merge_classes(classes, distinct)
        if len(merged) > len(classes) > 0:
            codes[: block.start] = np.searchsorted(merged, classes)[codes[: block.start]]
        classes = merged
        codes[block] = np.searchsorted(classes, distinct).astype(np.uint16).take(local)
    return classes, codes


def merge_classes(a: Labels, b: Labels) -> Labels:
    """Return the sorted union of two sets of classes, of which ``a`` is sorted."""
    if len({_get_label_type(classes) for classes in (a, b) if len(classes)}) > 1:
        raise ValueError(
            f"The labels mix types: {a[:1].tolist()[0]!r} and {b[:1].tolist()[0]!r}. "
            "Convert them all to one type."
        )
    if len(a) and a.dtype.kind in "iu" and np.result_type(a, b).kind == "f" and b.dtype.kind != "f":
        a = a.astype(object)  # int64 beside uint64 would become float64
    try:
        classes = np.unique(b) if not len(a) else np.union1d(a, b) if len(b) else a
    except TypeError:
        raise ValueError(f"Labels like {b[0]!r} cannot be sorted. Use text or integers.") from None
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has more than the limit of {MAX_CLASSES:,} classes. Check that it is not an "
            "identifier or a measurement, or group rare classes."
        )
    return a if len(classes) == len(a) > 0 else classes


def _get_label_type(classes: Labels) -> type:
    first = classes[:1].tolist()[0]
    return str if isinstance(first, str) else int if isinstance(first, float) else type(first)


def encode_labels(classes: Labels, labels: Labels, remedy: str) -> Integer[np.ndarray, " N"]:
    """Return the index of each of ``labels`` among ``classes``."""
    merged = merge_classes(classes, labels)
    if len(merged) > len(classes):
        unknown = np.setdiff1d(merged, classes).tolist()[0]
        raise ValueError(f"The label {unknown!r} is unknown to this model. {remedy}")
    return np.searchsorted(classes, labels).astype(np.uint16)


@device_kernel
def _take_elements(indices: Array, array: Array) -> Array:
    return array[indices]


def take_labels(labels: Labels, indices: Integer[Array, " N"]) -> Shaped[Array, " N"]:
    """Look up labels, on the device of ``indices`` if JAX has their dtype."""
    if is_jax_array(converted := match_array_type(labels, indices)):
        return _take_elements(indices, converted)
    return labels.take(copy_to_host(indices))


def _read_weights(sample_weight: Any, row_count: int) -> Float[np.ndarray, " N"]:
    if isinstance(sample_weight, str | dict):
        raise ValueError(
            f"sample_weight is {sample_weight!r}. Give a number for each row, or use class_prior."
        )
    weight = np.asarray(_copy_to_host(sample_weight), np.float64)
    if np.ma.is_masked(sample_weight):
        weight = np.where(sample_weight.mask, np.nan, weight)
    weight = np.full(row_count, weight) if weight.ndim == 0 else weight
    if weight.shape != (row_count,):
        raise ValueError(
            f"sample_weight has shape {weight.shape}. Give one weight for each of {row_count} rows."
        )
    is_valid = (weight >= 0) & (weight <= 1e100)
    if not is_valid.all():
        row = is_valid.argmin()
        raise ValueError(
            f"sample_weight is {weight[row]} in row {row}. Weights must be finite (at most 1e100) "
            "and not negative; use 0 to leave a row out."
        )
    return weight


def _read_groups(groups: Any, row_count: int) -> UInt64[np.ndarray, " N"]:
    """Return a hash of each row's group, which is the same in every part of the data."""
    groups = np.asarray(_copy_to_host(groups))
    if groups.shape != (row_count,):
        raise ValueError(f"groups has shape {groups.shape}. Give one for each of {row_count} rows.")
    codes, names = pd.factorize(groups)
    if (codes < 0).any():
        raise ValueError(f"groups is missing in row {codes.argmin()}. Give every row a group.")
    if len(names) < 2:
        raise ValueError("groups has one value, so nothing can be held out. Pass two or more.")
    return pd.util.hash_array(names.astype(object))[codes]


def assign_folds(
    units: np.ndarray, labels: Integer[np.ndarray, " N"], fold_count: int = FOLD_COUNT
) -> Integer[np.ndarray, " N"]:
    """Assign whole units to pseudorandom folds, so that each class's units are spread over them."""
    codes = pd.factorize(units)[0]
    mean_label = np.bincount(codes, labels) / np.bincount(codes)
    order = np.lexsort((np.random.default_rng(0).random(len(mean_label)), mean_label))
    return (np.argsort(order) % fold_count)[codes]


def _find_unlabeled(labels: Labels, unlabeled_value: Any) -> Bool[np.ndarray, " N"]:
    """Flag the labels that equal ``unlabeled_value``, or its text in an array of text."""
    if pd.isna(unlabeled_value):
        return pd.isna(labels) | (labels.dtype.kind == "U" and labels == "nan")
    return pd.Series(labels).isin([unlabeled_value, str(unlabeled_value)]).to_numpy()


def label_rows(
    table: Table,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    groups: Any = None,
    unlabeled_value: Any = None,
) -> tuple[Labels, LabeledRows]:
    """Pair ``table``, read from ``X``, with labels and weights; return the classes and the rows."""
    labels = read_labels(y) if unlabeled_value is None else _convert_to_vector(y)
    if len(labels) != len(table.values):
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {len(table.values)} and "
            f"{len(labels)}. Give one label for each row."
        )
    for name, other in (("y", y), ("sample_weight", sample_weight), ("groups", groups)):
        is_indexed = isinstance(X, pd.DataFrame) and isinstance(other, pd.Series | pd.DataFrame)
        if is_indexed and not X.index.equals(other.index):
            warnings.warn(
                f"X and {name} have different indexes, and are paired by position. To pair them "
                f"by index, pass {name}.loc[X.index].",
                stacklevel=4,
            )
    if unlabeled_value is None:
        classes, codes = find_classes(labels)
    else:
        is_labeled = ~_find_unlabeled(labels, unlabeled_value)
        known = labels[is_labeled]
        classes, known_codes = find_classes(
            read_labels(known.tolist() if isinstance(y, list) else known)
        )
        codes = np.full(len(labels), len(classes), np.uint16)
        codes[is_labeled] = known_codes
    weight = None if sample_weight is None else _read_weights(sample_weight, len(labels))
    groups = None if groups is None else _read_groups(groups, len(labels))
    return classes, LabeledRows(table.values, codes, weight, groups)
