"""Decisions by expected cost."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Integer, Shaped

from bayesgauss.backend import Array, get_backend, is_jax_array
from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.data.labels import take_labels
from bayesgauss.data.schema import Table
from bayesgauss.fitting.result import FitResult
from bayesgauss.model.prediction import map_scores


def _find_cheapest(
    proba: Float[Array, "N K"], _: Array, cost: Float[Array, "K A"]
) -> Integer[Array, " N"]:
    return get_backend(proba).matmul(proba, cost).argmin(1)


def decide(result: FitResult, table: Table, cost: Any) -> Shaped[Array, " N"]:
    classes = result.classes
    extra = None
    if isinstance(cost, pd.DataFrame):
        extra = [name for name in cost.columns if name not in set(classes.tolist())]
        cost = cost.reindex(index=classes, columns=[*classes.tolist(), *extra])
    matrix = np.asarray(copy_to_host(cost) if is_jax_array(cost) else cost, np.float64)
    if (
        matrix.ndim != 2
        or not len(classes) == len(matrix) <= matrix.shape[1]
        or not np.isfinite(matrix).all()
    ):
        raise ValueError(
            f"cost must be a finite {len(classes)} × {len(classes)} matrix, with the true class in "
            f"its rows and the decision in its columns, each covering {classes.tolist()}. Further "
            "columns are further actions."
        )
    if extra is None:
        extra = list(range(-1, len(classes) - matrix.shape[1] - 1, -1))
        if taken := set(extra) & set(classes.tolist()):
            raise ValueError(
                f"A further action would be returned as {taken.pop()}, which is also a label. Pass "
                "cost as a data frame whose columns name the actions."
            )
    actions = classes
    if extra:  # NumPy would turn numbers beside text into text
        actions = np.fromiter([*classes.tolist(), *extra], object)
        if len({type(each) for each in actions}) == 1:
            actions = np.array(actions.tolist())
    return take_labels(actions, map_scores(result.model, table, "proba", _find_cheapest, matrix))
