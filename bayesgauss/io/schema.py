"""The schema of a model file: how each record and value is written as JSON.

The names here are the file format. If a class or an attribute is renamed, change only what it is
mapped to.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesgauss.core.conjugate import NIW
from bayesgauss.core.features import FeatureMap
from bayesgauss.core.shrinkage import Shrinkage
from bayesgauss.core.statistics import ClassStatistics
from bayesgauss.data.schema import Schema
from bayesgauss.fitting.held_out.class_scores import ClassScores
from bayesgauss.fitting.held_out.record import HeldOutRecord
from bayesgauss.fitting.result import FitResult, StreamState
from bayesgauss.fitting.summaries.summary import Summary
from bayesgauss.fitting.tuning.search import SearchHistory
from bayesgauss.io.archive import Arrays
from bayesgauss.model.member import Member, Recipe
from bayesgauss.model.model import Model


class Record(NamedTuple):
    """A class, and the attribute behind each key of its JSON object."""

    type: type
    attributes: dict[str, str]


def _define_record(record_type: type, keys: str, **renamed: str) -> Record:
    return Record(record_type, {key: key for key in keys.split()} | renamed)


RECORDS = {
    "FitResult": _define_record(
        FitResult, "summary model stream unlabeled_value", held_out="saved_held_out"
    ),
    "Summary": _define_record(
        Summary, "classes schema statistics level_count row_count groups design_effect"
    ),
    "Schema": _define_record(Schema, "feature_count columns levels isolated"),
    "ClassStatistics": _define_record(
        ClassStatistics, "count mean scatter minimum maximum covariance_type factor"
    ),
    "Model": _define_record(
        Model,
        "members class_prior dtype weights min_likelihood_ratio class_offset candidates",
        class_count="class_weight",
    ),
    "Member": _define_record(
        Member,
        "statistics method prior temperature latent unit_weight component_class tail_df features "
        "level_count recipe observed_information has_min_floor adapts_temperature floor_statistics",
        derived_prior="saved_prior",
    ),
    "Recipe": _define_record(
        Recipe, "component_count transform indicators metrics max_iterations seed selected_count"
    ),
    "NIW": _define_record(NIW, "mean kappa df scale"),
    "Shrinkage": _define_record(Shrinkage, "strength diagonal_share by_range unit_weight"),
    "FeatureMap": _define_record(
        FeatureMap, "level_counts center scale level_frequency columns knots knot_scores"
    ),
    "StreamState": _define_record(
        StreamState, "tuned_at is_calibrated is_stream open_classes history"
    ),
    "SearchHistory": _define_record(SearchHistory, "losses strengths row_count total_weight"),
    "HeldOutRecord": _define_record(
        HeldOutRecord,
        "labels predicted log_odds weight log_prior outlier_scores outlier_quantiles "
        "temperature confusion decision_log_prior min_observed_fraction design_effect "
        "has_predictions class_scores",
    ),
    "ClassScores": _define_record(ClassScores, "auc positive_size negative_size"),
}
_RECORD_NAMES = {record.type: name for name, record in RECORDS.items()}


class _Codec(NamedTuple):
    """Converts values of a type that JSON lacks to simpler values, and back."""

    type: Any
    simplify: Callable[[Any], Any]
    restore: Callable[[Any], Any]


# A subclass comes before its base class.
_CODECS = {
    "float": _Codec(float, repr, float),  # NaN and the infinities
    "bytes": _Codec(bytes, list, lambda items: bytes(iter(items))),
    "tuple": _Codec(tuple, list, tuple),
    "set": _Codec(set | frozenset, lambda items: sorted(items, key=repr), frozenset),
    "mapping": _Codec(dict, lambda mapping: [list(pair) for pair in mapping.items()], dict),
    "objects": _Codec(np.ndarray, np.ndarray.tolist, lambda items: np.fromiter(items, object)),
    "series": _Codec(pd.Series, pd.Series.to_dict, pd.Series),
    "na": _Codec(type(pd.NA), lambda _: None, lambda _: pd.NA),
    "interval": _Codec(
        pd.Interval,
        lambda interval: [interval.left, interval.right, interval.closed],
        lambda fields: pd.Interval(*fields),
    ),
    "timestamp": _Codec(datetime.datetime, lambda time: time.isoformat(), pd.Timestamp),
    "date": _Codec(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "decimal": _Codec(Decimal, str, Decimal),
}


def encode_value(value: Any, arrays: Arrays) -> Any:
    """Return a JSON value, and add its numeric arrays to ``arrays``.

    A value that JSON would alter becomes an object with one key, which names its type.
    """
    if name := _RECORD_NAMES.get(type(value)):
        attributes = RECORDS[name].attributes.items()
        return {name: {key: encode_value(getattr(value, each), arrays) for key, each in attributes}}
    if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
        value = float(value) if isinstance(value, np.floating) else value.item()
    is_finite = isinstance(value, float) and math.isfinite(value)
    if is_finite or value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list):
        return [encode_value(item, arrays) for item in value]
    if hasattr(value, "__array__") and not isinstance(value, pd.Series):
        value = np.asarray(value)
        if value.dtype.kind not in "OT":
            name = next((key for key, each in arrays.items() if each is value), None)
            arrays[name := name or f"array{len(arrays)}"] = value
            return {"array": name}
    for name, codec in _CODECS.items():
        if isinstance(value, codec.type):
            return {name: encode_value(codec.simplify(value), arrays)}
    if isinstance(value, Collection):
        return encode_value(dict(value) if hasattr(value, "keys") else list(value), arrays)
    raise ValueError(
        f"Cannot save {value!r}, a {type(value).__name__}. Use text, numbers, Booleans or dates "
        "as labels, levels and column names."
    )


def decode_value(value: Any, arrays: Arrays) -> Any:
    """Invert ``encode_value``. An optional attribute whose key is absent takes its default."""
    if isinstance(value, list):
        return [decode_value(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    [(name, content)] = value.items()
    if name == "array":
        return arrays[content]
    if record := RECORDS.get(name):
        return record.type(
            **{record.attributes[key]: decode_value(item, arrays) for key, item in content.items()}
        )
    return _CODECS[name].restore(decode_value(content, arrays))
