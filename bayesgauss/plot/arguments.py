"""Validate the arguments that several plots take."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.data.labels import Labels, encode_labels, find_classes, read_labels
from bayesgauss.data.rows import count_missing_values
from bayesgauss.data.schema import Table
from bayesgauss.fitting.result import FitResult, get_fit_result
from bayesgauss.plot.style import MAX_STYLES


def validate_series_count(count: int, noun: str) -> None:
    if count > MAX_STYLES:
        raise ValueError(
            f"There are {count:,} {noun}, and one plot has only {MAX_STYLES} distinct styles. "
            "Plot fewer at a time."
        )


def read_fit_result(model: Any) -> FitResult:
    """Return the state of a fitted classifier whose classes one plot can distinguish."""
    try:
        result = get_fit_result(model)
    except TypeError:
        raise ValueError(
            f"Cannot draw the classes of a {type(model).__name__}. Pass a fitted bayesgauss "
            "classifier; from a pipeline, pass its last step and the transformed rows."
        ) from None
    validate_series_count(len(result.classes), "classes")
    return result


def read_rows(
    result: FitResult, X: Any, y: Any
) -> tuple[Float[np.ndarray, "N D"], Integer[np.ndarray, " N"]]:
    """Return rows on the host, and their class indices; K for a row without a label."""
    if X is None:
        if y is not None:
            raise ValueError("y was given without X. Pass both, or neither.")
        return np.empty((0, result.schema.feature_count)), np.empty(0, int)
    if y is None:
        values = result.read_table(X).values
        labels = np.full(len(values), len(result.classes))
    else:
        values, labels, *_ = result.read_labeled_rows(X, y)
    values = copy_to_host(values)
    count_missing_values(Table(values, result.schema))  # raises for an infinite value
    return values, labels


def read_named_models(models: Any, method: str) -> dict[str, Any]:
    """Return a classifier, or a mapping of them, as a dict by name. Each must have ``method``."""
    named = models if isinstance(models, Mapping) else {type(models).__name__: models}
    if not named or not all(hasattr(model, method) for model in named.values()):
        raise ValueError(
            f"Pass a classifier that has {method}, or several as a dict: {{'name': classifier}}."
        )
    validate_series_count(len(named), "models")
    return {str(name): model for name, model in named.items()}


def validate_label_count(row_count: int, labels: Sized) -> None:
    if not 0 < row_count == len(labels):
        raise ValueError(
            f"X has {row_count} rows and y has {len(labels)} labels. Give rows with one label each."
        )


def read_class_indices(classes: Labels, y: Any, row_count: int) -> Integer[np.ndarray, " N"]:
    """Return the index of each row's label among the sorted ``classes``."""
    actual, codes = find_classes(read_labels(y))
    validate_label_count(row_count, codes)
    return encode_labels(classes, actual, "Pass rows of the classes that it was fitted on.")[codes]


def get_class_index(classes: Labels, label: Any) -> int:
    known = classes.tolist()
    if np.ndim(label) or label not in known:
        raise ValueError(f"label is {label!r}. Choose one of the model's classes: {known}.")
    return known.index(label)


def select_positive_class(classes: Labels, label: Any) -> int | None:
    """Return the index of ``label``; by default the second of two classes, and else None."""
    if label is not None:
        return get_class_index(classes, label)
    return 1 if len(classes) == 2 else None
