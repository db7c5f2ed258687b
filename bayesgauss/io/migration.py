"""Convert the header of a model file to that of the next format."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from bayesgauss.core.statistics import ClassStatistics, compute_class_variances
from bayesgauss.core.structure import scale_matrices
from bayesgauss.io.archive import Arrays
from bayesgauss.io.schema import decode_value, encode_value
from bayesgauss.model.member import MAX_ITERATIONS, Recipe

type Header = dict[str, Any]


def _migrate_format_1(header: Header, arrays: Arrays) -> Header:
    old = header["model"]["Model"]
    statistics = old["statistics"]
    feature_count = len(decode_value(statistics["ClassStatistics"]["minimum"], arrays))
    schema = {"Schema": {"feature_count": feature_count, "columns": header["columns"]}}
    model = {
        key: old[key] for key in ("statistics", "prior", "class_prior", "temperature", "dtype")
    }
    model |= {
        "method": old["rule"],
        "latent": {"set": ["missing"] if old["imputed"] else []},
        "derived_prior": header["niw"] if "Shrinkage" in (old["prior"] or ()) else None,
    }
    stream = {
        "tuned_at": header["tuned_at"],
        "is_calibrated": old["temperature"] != 1,
        "is_stream": header["open_classes"],
        "open_classes": header["open_classes"],
    }
    summary = {"classes": header["classes"], "schema": schema, "statistics": statistics}
    result = {
        "summary": {"Summary": summary},
        "model": {"Model": model},
        "stream": {"StreamState": stream},
    }
    return header | {"result": {"FitResult": result}}


def _omit_outlier_classes(statistics: ClassStatistics) -> ClassStatistics | None:
    """Format 2 sized floors without the classes of over 1e8 times the median class's variance."""
    variance = compute_class_variances(statistics)
    count = statistics.count
    if statistics.structure.shared or not len(counted := variance[count >= 5]):
        return None
    median = np.sort(counted, axis=0)[(len(counted) - 1) // 2]
    is_inlier = ~((median > 0) & (variance > 1e8 * median)).any(1)
    if is_inlier.all() or not count[is_inlier].any():
        return None
    scatter = scale_matrices(statistics.scatter, is_inlier)
    return dataclasses.replace(statistics, count=count * is_inlier, scatter=scatter)


def _convert_to_member(old: Header, max_iterations: int, arrays: Arrays) -> Header:
    """Return the member of a format-2 ``Model``, with a recipe that gives models like it."""
    member = {key: value for key, value in old.items() if key not in ("class_prior", "dtype")}
    decoded = decode_value({"Member": member}, arrays)
    features = decoded.features
    classes = decoded.component_class
    recipe = Recipe(
        component_count=1 if classes is None else int(np.bincount(classes).max()),
        transform=features is not None and features.scale is not None,
        indicators=features is not None and features.level_frequency is not None,
        max_iterations=max_iterations,
    )
    added = {"recipe": recipe, "adapts_temperature": False}
    if decoded.prior is None:
        added["floor_statistics"] = _omit_outlier_classes(decoded.statistics)
    return {"Member": member | {key: encode_value(value, arrays) for key, value in added.items()}}


def _migrate_format_2(header: Header, arrays: Arrays) -> Header:
    result = header["result"]["FitResult"]
    [(kind, old)] = result["model"].items()
    max_iterations = decode_value(header["parameters"], arrays).get("max_em_steps", MAX_ITERATIONS)
    model = {key: old[key] for key in ("class_prior", "dtype")}
    members = [old]
    if kind == "Stack":
        members = [each["Model"] for each in old["members"]["tuple"]]
        max_iterations = 2
        weights = decode_value(old["weights"], arrays) * [each["temperature"] for each in members]
        model |= {"weights": {"tuple": weights.tolist()}, "candidates": old["candidates"]}
    members = [_convert_to_member(each, max_iterations, arrays) for each in members]
    class_count = encode_value(decode_value(members[0], arrays).class_weight, arrays)
    result["model"] = {"Model": model | {"members": {"tuple": members}, "class_count": class_count}}
    if (held_out := result.get("held_out")) is not None:
        record = held_out["HeldOutRecord"]
        record["decision_log_prior"] = record["log_prior"]
        record["has_predictions"] = len(decode_value(record["labels"], arrays)) > 0
    return header


MIGRATIONS = {1: _migrate_format_1, 2: _migrate_format_2}
