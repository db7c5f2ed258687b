"""Fit and predict on Dask arrays and data frames, one partition at a time."""

import dataclasses
import itertools
import re
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayesgauss.data.labels import label_rows
from bayesgauss.data.schema import MAX_LEVELS, Schema, sort_levels
from bayesgauss.data.tables import is_numeric_text, read_training_table, validate_not_identifier
from bayesgauss.estimators.base import BaseClassifier
from bayesgauss.estimators.streaming import StreamingClassifier
from bayesgauss.fitting.conjugate import validate_finite
from bayesgauss.fitting.result import FitResult, get_fit_result
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.streaming import fit_batch
from bayesgauss.fitting.summaries.intake import Batch, merge_batches, summarize_batch
from bayesgauss.model.prediction import predict_rows

try:
    import dask
    import dask.array as da
    from dask.delayed import Delayed
except ModuleNotFoundError as error:
    error.add_note("bayesgauss.distributed needs Dask. Install bayesgauss with its [dask] extra.")
    raise

__all__ = ["fit", "predict_proba"]

_FAN_IN = 4  # summaries that one merge task holds at once


def fit[Classifier: StreamingClassifier](
    estimator: Classifier, X: Any, y: Any, sample_weight: Any = None
) -> Classifier:
    """Fit a classifier to partitioned rows, on the current Dask scheduler.

    Each partition is reduced to sufficient statistics, which are merged in a tree. The driver
    receives only the merged statistics, with a bounded sample of rows for tuning and calibration.

    Parameters
    ----------
    estimator : GaussianClassifier or BayesianGaussianClassifier
        Fitted in place. It is unchanged if the call raises.
    X : Dask array or data frame, (N, D)
        Rows without missing numeric values. Partitions may have different categorical levels.
    y : Dask array or series, or an array or series in memory, (N,)
        Labels. A series must have the index of a data frame ``X``. After a shuffle, sort or
        merge, select ``X`` and ``y`` from the same Dask data frame, without ``.values``.
    sample_weight : like ``y``, optional
        A weight of 2 is the same as repeating the row, and 0 as omitting it.

    Returns
    -------
    GaussianClassifier or BayesianGaussianClassifier
        ``estimator``, fitted.

    Raises
    ------
    TypeError
        For a mixture or a stack, whose fit revisits every row.
    ValueError
        If ``y`` or ``sample_weight`` may be in a different row order from ``X``.

    Examples
    --------
    >>> import dask.dataframe as dd
    >>> from sklearn.datasets import load_iris
    >>> import bayesgauss as bg
    >>> iris = dd.from_pandas(load_iris(as_frame=True).frame, npartitions=3)
    >>> X, y = iris.drop(columns="target"), iris["target"]
    >>> bg.distributed.fit(bg.GaussianClassifier(), X, y).classes_
    array([0, 1, 2])
    """
    _validate_classifier(estimator)
    settings = estimator.read_settings()
    X = _partition_by_rows(X)
    categorical = _select_categorical_columns(X, estimator.categorical_features)
    summarize = dask.delayed(
        partial(_summarize_partition, settings, categorical, estimator.unlabeled_value)
    )
    partitions = _align_partitions(X, y=y, sample_weight=sample_weight)
    batches = [summarize(index, *parts) for index, parts in enumerate(partitions)]
    result = fit_batch(settings, _reduce_in_tree(partial(merge_batches, settings), batches))
    validate_finite(result.best_member, result.summary)
    estimator._set_result(result)
    return estimator


def predict_proba(model: BaseClassifier, X: Any) -> Any:
    """Return class probabilities lazily, partitioned like the rows of ``X``.

    Parameters
    ----------
    model : classifier
        A fitted bayesgauss classifier. Refitting it afterwards does not change the result.
    X : Dask array or data frame, (N, D)
        Missing values are marginalised exactly.

    Returns
    -------
    Dask array or data frame, (N, K)
        Of the same type as ``X``. A frame has the index of ``X`` and ``model.classes_`` as columns.

    Examples
    --------
    >>> import dask.array as da
    >>> from sklearn.datasets import load_iris
    >>> import bayesgauss as bg
    >>> X, y = load_iris(return_X_y=True)
    >>> model = bg.GaussianClassifier().fit(X, y)
    >>> bg.distributed.predict_proba(model, da.from_array(X, chunks=50)).compute().shape
    (150, 3)
    """
    result = get_fit_result(model)
    X = _partition_by_rows(X)
    # Without its sample of rows, the result is pickled without computing held-out scores.
    summary = dataclasses.replace(result.summary, reservoir=None)
    result = dataclasses.replace(result, summary=summary)
    delayed_result = dask.delayed(result, traverse=False)  # sent once to each worker
    # Predicting zero rows validates the columns now, and gives Dask the result's metadata.
    if isinstance(X, da.Array):
        meta = _predict_partition(np.empty((0, X.shape[1])), result)
        chunks = (X.chunks[0], meta.shape[1:])
        return X.map_blocks(_predict_partition, delayed_result, chunks=chunks, meta=meta)
    from dask.dataframe.utils import make_meta  # needs PyArrow, which arrays do not

    meta = _predict_partition(make_meta(X), result)
    return X.map_partitions(_predict_partition, delayed_result, meta=meta)


def _validate_classifier(estimator: object) -> None:
    if isinstance(estimator, StreamingClassifier):
        return
    name = type(estimator).__name__
    message = (
        "The first argument must be a GaussianClassifier or a BayesianGaussianClassifier, "
        f"not {name}."
    )
    if isinstance(estimator, BaseClassifier):
        message += (
            f" {name} revisits every row during clustering and EM, so its partitions cannot be "
            "fitted separately. Fit it on a sample in memory; distributed.predict_proba takes it."
        )
    raise TypeError(message)


def _reduce_in_tree(merge: Callable[[Any, Any], Any], parts: list[Delayed]) -> Any:
    while len(parts) > 1:
        groups = itertools.batched(parts, _FAN_IN)
        parts = [dask.delayed(reduce)(merge, group) for group in groups]
    return parts[0].compute()


# The work on one partition.


def _summarize_partition(
    settings: Settings,
    categorical_features: Any,
    unlabeled_value: Any,
    index: int,
    X: Any,
    y: Any,
    sample_weight: Any,
) -> Batch:
    try:
        _validate_indexes(X=X, y=y, sample_weight=sample_weight)
        table = read_training_table(X, categorical_features, min_rows=0)
        classes, rows = label_rows(table, X, y, sample_weight, None, unlabeled_value)
        summary, isolated = summarize_batch(settings, classes, table.schema, rows)
    except ValueError as error:
        raise ValueError(f"In partition {index}: {error}") from None
    located = [each._replace(location=f"{each.location} of partition {index}") for each in isolated]
    return Batch(summary, located)


def _predict_partition(X: Float[np.ndarray, "N D"] | pd.DataFrame, result: FitResult) -> Any:
    probabilities = predict_rows(result.model, result.read_table(X), "proba")
    if isinstance(X, pd.DataFrame):
        return pd.DataFrame(probabilities, X.index, result.classes, copy=False)
    return probabilities


# Categorical columns.


def _select_categorical_columns(X: Any, categorical_features: Any) -> Any:
    """Replace "from_dtype" by a mask, decided from all rows since a partition may be atypical."""
    is_automatic = isinstance(categorical_features, str) and categorical_features == "from_dtype"
    if not is_automatic or isinstance(X, da.Array):
        return categorical_features
    schema = Schema(len(X.columns), tuple(X.columns))
    mask = [isinstance(dtype, pd.CategoricalDtype) for dtype in X.dtypes]
    indices = np.flatnonzero(list(map(pd.api.types.is_string_dtype, X.dtypes)))
    if len(indices):
        parts = list(map(dask.delayed(_count_values), X[list(X.columns[indices])].to_delayed()))
        for index, counts in zip(indices, _reduce_in_tree(_merge_counts, parts), strict=True):
            mask[index] = any(isinstance(value, str | bytes) for value in counts.index)
            if mask[index]:
                _validate_text_column(schema, int(index), counts)
    return mask


def _count_values(X: pd.DataFrame) -> list[pd.Series]:
    return [_truncate_counts(column.value_counts(sort=False)) for _, column in X.items()]


def _merge_counts(a: list[pd.Series], b: list[pd.Series]) -> list[pd.Series]:
    joined = map(pd.concat, zip(a, b, strict=True))
    return [_truncate_counts(counts.groupby(level=0, sort=False).sum()) for counts in joined]


def _truncate_counts(counts: pd.Series) -> pd.Series:
    """Put text before numbers, and keep enough values to show that there are too many levels."""
    is_number = pd.notna(pd.to_numeric(counts.index.to_numpy(object), errors="coerce"))
    return counts.iloc[np.argsort(is_number, kind="stable")[: MAX_LEVELS + 1]]


def _validate_text_column(schema: Schema, index: int, counts: pd.Series) -> None:
    """Raise ``ValueError`` for numbers with a typo, and for identifiers."""
    name = schema.describe_column(index)
    levels = counts.index.to_numpy(object)
    if is_numeric_text(levels, counts.to_numpy(int)):
        raise ValueError(
            f"{name} is mostly numbers, but holds text such as {levels[0]!r}. Convert it to "
            "numbers or drop it. If it is categorical, list it in categorical_features."
        )
    sort_levels(schema, index, set(levels))  # raises if the counts were truncated
    validate_not_identifier(name, levels, int(counts.sum()))


# Alignment of per-row vectors with X.


def _validate_indexes(**parts: Any) -> None:
    """Raise for unequal pandas indexes. A warning would appear only in a worker's log."""
    names = [name for name, part in parts.items() if isinstance(part, pd.Series | pd.DataFrame)]
    for first, second in itertools.pairwise(names):
        if not parts[first].index.equals(parts[second].index):
            raise ValueError(
                f"{first} and {second} have different indexes. Select both from one data frame, "
                f"or put {second} in the row order of {first} and pass it as an array."
            )


def _align_partitions(X: Any, **vectors: Any) -> list[tuple[Any, ...]]:
    """Return each partition of ``X`` with the same rows of every vector.

    Raise ``ValueError`` if their row orders may differ.
    """
    partitions: list[list[Any]] = [_split_collection(X)]
    shuffles = _find_shuffles(X)
    count_rows = cache(partial(_count_partition_rows, X))
    for name, vector in vectors.items():
        if vector is None or np.isscalar(vector):
            partitions.append([vector] * X.npartitions)
            continue
        # The row order within a shuffled partition depends on task scheduling, so two collections
        # have the same order only if they read the same shuffle tasks. `.values` optimises its
        # frame alone, which gives it a shuffle of its own.
        if _find_shuffles(vector) != shuffles:
            raise ValueError(
                f"X and {name} do not come from the same shuffle, so their row orders can differ. "
                "After shuffle, sort_values, set_index or merge, select both from one Dask data "
                "frame, without .values or .to_dask_array(), or call persist() on that frame first."
            )
        partitions.append(_split_vector(vector, name, X.npartitions, count_rows))
    return list(zip(*partitions, strict=True))


def _split_vector(
    vector: Any, name: str, partition_count: int, count_rows: Callable[[], tuple[int, ...]]
) -> list[Delayed]:
    """Split ``vector`` like ``X``, whose partitions have the lengths ``count_rows()``."""
    if not (dask.is_dask_collection(vector) or isinstance(vector, pd.Series | pd.DataFrame)):
        vector = np.asanyarray(vector, object if isinstance(vector, list | tuple) else None)
    if _is_dask_frame(vector) or np.isnan(vector.shape[0]):
        if vector.npartitions != partition_count:
            raise ValueError(
                f"X has {partition_count} partitions and {name} has {vector.npartitions}. Select "
                f"both from one data frame, or pass {name} as an array with known chunk sizes."
            )
        return _split_collection(vector)
    row_counts = count_rows()
    if len(vector) != sum(row_counts):
        raise ValueError(
            f"X has {sum(row_counts):,} rows and {name} has {len(vector):,}. Give one for each row."
        )
    if isinstance(vector, da.Array):
        return _split_collection(vector.rechunk((row_counts, *vector.shape[1:])))
    rows = getattr(vector, "iloc", vector)
    bounds = itertools.pairwise(itertools.accumulate(row_counts, initial=0))
    return [dask.delayed(rows[start:stop], traverse=False) for start, stop in bounds]


def _find_shuffles(collection: Any) -> set[str]:
    """Return the names of the data frame shuffles in the task graph of ``collection``.

    Dask has no public query for these, so this alone depends on how it names its tasks.
    """
    if not dask.is_dask_collection(collection):
        return set()
    # The output tasks of a data frame's shuffles. Indexing or rechunking an array does not match.
    pattern = re.compile(r"((disk|p2p|simple|task)shuffle|hashjoinp2p)-[0-9a-f]+")
    names = {str(key[0]) for key in collection.__dask_graph__() if isinstance(key, tuple)}
    return {match[0] for match in map(pattern.search, names) if match}


def _count_partition_rows(X: Any) -> tuple[int, ...]:
    if isinstance(X, da.Array) and not np.isnan(X.shape[0]):
        return X.chunks[0]
    return dask.compute(*map(dask.delayed(len), _split_collection(X)))


def _split_collection(collection: Any) -> list[Delayed]:
    # Optimised separately, X and y would each repeat the reading or shuffling that they share,
    # and could differ in their partitions or row orders.
    partitions = collection.to_delayed(optimize_graph=False)
    return list(partitions.flat) if isinstance(partitions, np.ndarray) else partitions


def _partition_by_rows(X: Any) -> Any:
    """Validate ``X``, and return it with all of a row's columns in one partition."""
    if not (isinstance(X, da.Array) or _is_dask_frame(X)):
        raise TypeError(
            f"X is a {type(X).__name__}, not a Dask array or data frame. For rows in memory, "
            "call the classifier's own method."
        )
    if X.ndim != 2:
        raise ValueError(f"X has {X.ndim} dimensions, expected 2: rows and features.")
    return X.rechunk({1: -1}) if isinstance(X, da.Array) else X


def _is_dask_frame(collection: Any) -> bool:
    return dask.is_dask_collection(collection) and hasattr(collection, "divisions")
