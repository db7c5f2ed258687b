"""Where rows enter a fit: summarise them, once their isolated values are dealt with."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.data.labels import Labels
from bayesgauss.data.limits import validate_magnitudes
from bayesgauss.data.rows import LabeledRows, count_missing_values, find_observed_extremes
from bayesgauss.data.schema import Schema, Table
from bayesgauss.data.tables import mask_isolated_values
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.summaries.isolated import (
    MIN_DISTINCT_COUNT,
    IsolatedValue,
    OtherRows,
    add_to_schema,
    find_isolated_values,
    warn_of_isolated_values,
)
from bayesgauss.fitting.summaries.summary import Summary, summarize_rows
from bayesgauss.model.member import LatentVariable


class Batch(NamedTuple):
    """The summary of complete, labelled rows, and the isolated values that it leaves out."""

    summary: Summary
    isolated: list[IsolatedValue]


def omit_incomplete_rows(rows: LabeledRows, schema: Schema) -> LabeledRows:
    """Give weight zero to the rows that have a missing value or one of the isolated values."""
    is_complete = count_missing_values(mask_isolated_values(Table(rows.values, schema))) == 0
    return rows._replace(weight=rows.weights * is_complete)


def _find_latent_variables(summary: Summary, rows: LabeledRows) -> frozenset[LatentVariable]:
    """Raise ``ValueError`` for an infinity."""
    latent: set[LatentVariable] = set()
    is_unlabeled = rows.labels == len(summary.classes)
    if is_unlabeled.any() and rows.weights[is_unlabeled].any():
        latent.add("label")
    # The statistics show a NaN or an infinity only in the rows that they include.
    skips_rows = latent or summary.row_count != len(rows.labels)
    if skips_rows or not np.isfinite(summary.statistics.mean).all():
        missing_count = count_missing_values(Table(rows.values, summary.schema))
        if missing_count[rows.weights > 0].any():
            latent.add("missing")
    return frozenset(latent)


@np.errstate(all="ignore")
def summarize_table(
    settings: Settings, classes: Labels, schema: Schema, rows: LabeledRows
) -> tuple[Summary, LabeledRows, frozenset[LatentVariable]]:
    """Summarise all training rows. Return them too, on the host if they have latent variables."""
    summary = summarize_rows(settings, classes, schema, rows, is_batch=False)
    extremes = summary.statistics.minimum, summary.statistics.maximum
    if latent := _find_latent_variables(summary, rows):
        rows = rows._replace(values=copy_to_host(rows.values))
        extremes = find_observed_extremes(rows, schema)
    validate_magnitudes(*extremes, schema)
    if settings.keeps_isolated_values or not (isolated := find_isolated_values(rows, *extremes)):
        return summary, rows, latent
    schema = add_to_schema(schema, isolated)
    is_row_omitted = summary.statistics.factor is not None and not latent  # EM needs the dense form
    warn_of_isolated_values(schema, isolated, is_row_omitted)
    if is_row_omitted:
        rows = omit_incomplete_rows(rows, schema)
    else:
        masked = mask_isolated_values(Table(copy_to_host(rows.values), schema))
        rows = rows._replace(values=masked.values)
        latent = latent | {"missing"}
    return summarize_rows(settings, classes, schema, rows, is_batch=False), rows, latent


def _screen_batch(
    settings: Settings, summary: Summary, rows: LabeledRows, other: OtherRows | None = None
) -> Batch:
    """Summarise ``rows`` again without those that have isolated values, if there are any."""
    extremes = summary.statistics.minimum, summary.statistics.maximum
    if isolated := find_isolated_values(rows, *extremes, other, is_batch=True):
        schema = add_to_schema(summary.schema, isolated)
        rows = omit_incomplete_rows(rows, schema)
        summary = summarize_rows(settings, summary.classes, schema, rows, is_batch=True)
    return Batch(summary, isolated)


@np.errstate(all="ignore")
def summarize_batch(
    settings: Settings, classes: Labels, schema: Schema, rows: LabeledRows
) -> Batch:
    """Summarise one batch, which may be empty but must be labelled and complete."""
    schema = dataclasses.replace(schema, isolated={})  # those of earlier batches are judged again
    summary = summarize_rows(settings, classes, schema, rows, is_batch=True)
    latent = _find_latent_variables(summary, rows)
    if "missing" in latent:
        row = np.argmax((count_missing_values(Table(rows.values, schema)) > 0) & (rows.weights > 0))
        raise ValueError(
            f"Row {row} has a missing value (NaN), and fitting in batches cannot fill it in. Use "
            "fit, which sees all rows at once, or drop the incomplete rows."
        )
    if "label" in latent:
        raise ValueError(
            f"Row {np.argmax(rows.labels * (rows.weights > 0))} is unlabelled, and fitting in "
            "batches cannot infer its class. Use fit, which sees all rows at once, or drop the "
            "unlabelled rows."
        )
    validate_magnitudes(summary.statistics.minimum, summary.statistics.maximum, schema)
    if settings.keeps_isolated_values:
        return Batch(summary, [])
    return _screen_batch(settings, summary, rows)


def _screen_beside(
    settings: Settings, summary: Summary, other: Summary, rows: LabeledRows | None
) -> Batch:
    """Screen a part again beside another, given its ``rows`` or a sample that holds all of them."""
    statistics = summary.statistics
    reservoir = summary.reservoir
    beside = other.statistics
    row_count = MIN_DISTINCT_COUNT if other.row_count is None else other.row_count
    other_rows = OtherRows(
        beside.minimum, beside.maximum, beside.count, row_count, other.schema.isolated
    )
    is_small = (summary.row_count or 0) <= 2 * MIN_DISTINCT_COUNT  # its own screen was weak
    is_distant = other_rows.find_distant_columns(statistics.minimum, statistics.maximum).any()
    if settings.keeps_isolated_values or reservoir is None or not (is_small or is_distant):
        return Batch(summary, [])
    screened = reservoir.rows if rows is None else rows
    if summary.schema.isolated:
        screened = omit_incomplete_rows(screened, summary.schema)
    if not np.isclose(screened.weights.sum(), statistics.count.sum(), rtol=1e-9, atol=0):
        return Batch(summary, [])
    count = pd.Series(beside.count, other.classes).reindex(summary.classes, fill_value=0)
    other_rows = other_rows._replace(class_weight=count.to_numpy())
    summary, isolated = _screen_batch(settings, summary, screened, other_rows)
    if rows is None:
        isolated = [each._replace(location="one of the parts") for each in isolated]
    return Batch(summary, isolated)


@np.errstate(all="ignore")
def merge_batches(settings: Settings, a: Batch, b: Batch, rows: LabeledRows | None = None) -> Batch:
    """Add up two batches, without the values that are isolated beside the other's.

    Given the ``rows`` of ``b``, such a value is reported with its row.
    """
    merged = a.summary.merge(b.summary)
    second = _screen_beside(settings, b.summary, a.summary, rows)
    first = _screen_beside(settings, a.summary, second.summary, None)
    if first.isolated or second.isolated:
        merged = first.summary.merge(second.summary)
    return Batch(merged, [*a.isolated, *b.isolated, *first.isolated, *second.isolated])
