"""Fit Gaussian or Student-t components in each class, after optional transforms."""

from __future__ import annotations

import dataclasses
import math
from functools import reduce

import numpy as np

from bayesgauss.data.labels import FOLD_COUNT, Labels
from bayesgauss.data.rows import LabeledRows, select_rows, split_rows
from bayesgauss.data.schema import Schema, Table
from bayesgauss.data.tables import mask_isolated_values
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.conjugate import (
    calibrate_result,
    fit_rows,
    validate_finite,
    validate_posterior,
)
from bayesgauss.fitting.held_out.scores import HeldOut
from bayesgauss.fitting.latent.clustering import count_components
from bayesgauss.fitting.latent.em import ExpectationStep
from bayesgauss.fitting.result import FitResult
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.summaries.accumulate import merge_any_statistics
from bayesgauss.fitting.tuning.search import PriorSearch
from bayesgauss.model.member import MIN_THREADED_BLAS_FEATURES, Member, Recipe

_SEARCH_ITERATION_COUNT = 5  # of EM, before the prior is tuned
_SEARCH_ROW_COUNT = 512  # the search refits as many folds as hold this many rows


def extend_to_all_rows(member: Member, schema: Schema, rows: LabeledRows) -> Member:
    """Take one EM step over all rows, a block at a time."""

    def accumulate_block(block: slice) -> Member:
        part = select_rows(rows, np.arange(*block.indices(len(rows.labels))))
        part = part._replace(values=mask_isolated_values(Table(part.values, schema)).values)
        step = ExpectationStep(part, member.features, len(member.class_weight))
        return step.accumulate(member, step.assign(member))

    def merge_members(a: Member, b: Member) -> Member:
        level_count = None
        if a.level_count is not None and b.level_count is not None:
            level_count = a.level_count + b.level_count
        statistics = merge_any_statistics(a.statistics, b.statistics)
        return a.copy_with(statistics=statistics, level_count=level_count)

    blocks = split_rows(len(rows.labels), 1 + schema.feature_count // 16)
    return reduce(merge_members, map(accumulate_block, blocks))


@np.errstate(all="ignore")
def fit_mixture(
    settings: Settings,
    recipe: Recipe,
    tail_df: float | None,
    classes: Labels,
    table: Table,
    rows: LabeledRows,
) -> FitResult:
    result = fit_rows(settings._replace(calibrate=False), classes, table, rows)
    sample = result.sample
    template = result.best_member
    assert sample is not None
    if count_components(sample.class_sizes.max(), recipe.component_count) == 1:
        recipe = recipe._replace(component_count=1, metrics=recipe.metrics[:1])
    if recipe.is_plain and tail_df is None:
        return calibrate_result(result) if settings.calibrate else result
    template = template.copy_with(recipe=recipe)
    if tail_df is not None:
        template = template.to_dense().copy_with(tail_df=tail_df, latent=template.latent | {"tail"})
    held_out = HeldOut(sample)
    learner = held_out.learner
    with limit_blas_threads(table.schema.feature_count < MIN_THREADED_BLAS_FEATURES):
        if settings.has_automatic_prior:
            iteration_count = min(_SEARCH_ITERATION_COUNT, recipe.max_iterations)
            fold_count = math.ceil(FOLD_COUNT * _SEARCH_ROW_COUNT / sample.class_sizes.sum())
            search = PriorSearch(
                template, held_out, iteration_count=iteration_count, fold_count=fold_count
            )
            template = template.copy_with(prior=search.choose_shrinkage())
        validate_posterior(learner.start_member(template, recipe.metrics[0])[0], classes)
        member = learner.fit_member(template)
        if not sample.has_all_rows:
            member = extend_to_all_rows(member, result.schema, rows)
        validate_finite(member, result.summary)
        result = dataclasses.replace(result, model=result.model.with_member(member))
        return calibrate_result(result, held_out) if settings.calibrate else result
