"""Divide rows among the components that their labels allow: the first half of an EM step."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend import map_leaves
from bayesgauss.core.features import find_levels, sum_level_terms
from bayesgauss.core.scoring import (
    Scorer,
    ScoringOptions,
    compute_component_log_densities,
    compute_probabilities,
    compute_row_distances,
)
from bayesgauss.core.structure import replace_zeros
from bayesgauss.data.rows import LabeledRows, group_by_missing_count, split_rows
from bayesgauss.execution.reduction import sort_by_class
from bayesgauss.model.member import Member

_MIN_RESPONSIBILITY = 1e-8


class Assignment(NamedTuple):
    """The pairs of a row and a component that takes some of its weight."""

    row: Integer[np.ndarray, " P"]
    component: Integer[np.ndarray, " P"]
    responsibility: Float[np.ndarray, " P"]
    tail_weight: Float[np.ndarray, " P"]  # one, unless the likelihood is a Student-t


def assign_whole_rows(
    row: Integer[np.ndarray, " P"], component: Integer[np.ndarray, " P"]
) -> Assignment:
    return Assignment(row, component, np.ones(len(row)), np.ones(len(row)))


def assign_by_label(rows: LabeledRows, class_count: int) -> Assignment:
    """Give each labelled row to its class, and each unlabelled one to none."""
    indices = np.flatnonzero((rows.labels < class_count) & (rows.weights > 0))
    return assign_whole_rows(indices, rows.labels[indices])


def _select_components(scorer: Scorer, components: slice) -> Scorer:
    def select_leaf(array: np.ndarray) -> np.ndarray:
        return array if len(array) == 1 else array[components]

    def select_fields(tree: Any, *names: str) -> Any:
        changes = {name: map_leaves(select_leaf, getattr(tree, name)) for name in names}
        return dataclasses.replace(tree, **changes)

    discriminant = select_fields(
        scorer.discriminant,
        "mean",
        "whitener",
        "spread",
        "df",
        "correction",
        "log_weight",
        "component_class",
    )
    scorer = dataclasses.replace(scorer, discriminant=discriminant)
    return select_fields(
        scorer, "location", "offset", "correction_offset", "log_det", "coefficients"
    )


def _compute_class_terms(member: Member, source: Float[np.ndarray, "n C"]) -> np.ndarray:
    """Return, by component, the log prior and the categorical factor of unlabelled rows."""
    discriminant = member.discriminant
    terms = discriminant.log_prior[:, None]
    if member.features is not None and discriminant.level_log_probability is not None:
        levels = find_levels(member.features, source)
        terms = terms + sum_level_terms(discriminant.level_log_probability, levels)
    return terms[member.component_classes]


def _assign_block(
    scorer: Scorer, tail_df: float | None, X: np.ndarray, max_missing: int, class_terms: Any
) -> Assignment:
    """Assign rows to the scorer's components. Both are numbered from zero."""
    discriminant = scorer.discriminant
    distances = compute_row_distances(scorer, X, ScoringOptions(True, max_missing))
    scores = compute_component_log_densities(distances, True) + class_terms
    if discriminant.log_weight is not None:
        scores += discriminant.log_weight[:, None]
    responsibility = compute_probabilities(scores).T
    component, row = np.nonzero(responsibility > _MIN_RESPONSIBILITY)
    tail_weight = np.ones(len(row))
    if tail_df is not None:
        dimension = distances.dimension
        dimension = discriminant.active.sum() if dimension is None else dimension[row]
        squared = distances.squared[component, 0, row] / discriminant.spread[component]
        tail_weight = (tail_df + dimension) / (tail_df + squared)
    return Assignment(row, component, responsibility[component, row], tail_weight)


def assign_rows(
    member: Member, rows: LabeledRows, source: np.ndarray, missing_count: Integer[np.ndarray, " N"]
) -> Assignment:
    """Assign ``rows`` of Gaussian features, mapped from the table ``source``, by probability."""
    class_count = len(member.class_weight)
    dense = member.statistics.structure.dense
    starts = np.searchsorted(member.component_classes, np.arange(class_count + 1)).tolist()
    labels = np.where(rows.weights > 0, rows.labels, class_count + 1)
    order, bounds = sort_by_class(labels, class_count + 1)
    parts = [assign_whole_rows(order[:0], order[:0])]
    for label in np.flatnonzero(np.diff(bounds)).tolist():
        indices = order[bounds[label] : bounds[label + 1]]
        is_labeled = label < class_count
        first, stop = starts[label : label + 2] if is_labeled else (0, starts[-1])
        if stop - first == 1 and member.tail_df is None:
            parts.append(assign_whole_rows(indices, np.full(len(indices), first)))
            continue
        scorer = _select_components(member.scorer, slice(first, stop))
        for max_missing, group in group_by_missing_count(missing_count[indices], dense):
            element_count = scorer.location.size + (max_missing**2 if dense else 0)
            for block in split_rows(len(group), element_count):
                selected = indices[group[block]]
                terms = 0 if is_labeled else _compute_class_terms(member, source[selected])
                part = _assign_block(
                    scorer, member.tail_df, rows.values[selected], max_missing, terms
                )
                parts.append(
                    part._replace(row=selected[part.row], component=first + part.component)
                )
    assignment = Assignment(*map(np.concatenate, zip(*parts, strict=True)))
    if member.tail_df is None:
        return assignment
    # Weights that average one in each component have the same fixed point, and reach it sooner.
    row, component, responsibility, tail_weight = assignment
    weight = rows.weights[row] * responsibility
    mean = np.bincount(component, weight * tail_weight) / replace_zeros(
        np.bincount(component, weight)
    )
    return assignment._replace(tail_weight=tail_weight / replace_zeros(mean)[component])
