"""Learn a member from a sample of rows by its recipe: for the final model and for a fold alike."""

from __future__ import annotations

import dataclasses
from functools import cached_property

import numpy as np

from bayesgauss.core.features import FeatureMap, sum_by_column
from bayesgauss.core.scoring import ScoringOptions, compute_log_densities
from bayesgauss.data.rows import fill_with_medians, split_rows
from bayesgauss.fitting.latent.assignment import Assignment, assign_by_label
from bayesgauss.fitting.latent.clustering import cluster_classes, standardize_rows
from bayesgauss.fitting.latent.em import DEFAULT_TOLERANCE, ExpectationStep, run_em
from bayesgauss.fitting.latent.ranks import choose_ranks, select_ranks
from bayesgauss.fitting.latent.transforms import choose_transform
from bayesgauss.fitting.summaries.accumulate import count_levels, create_empty_statistics
from bayesgauss.fitting.summaries.sample import TrainingSample
from bayesgauss.model.member import Member, Metric, Recipe

_START_ITERATIONS = 5  # of EM, before the starts are compared
_COMPARED_ROW_COUNT = 2048


class Learner:
    """Fits members to one sample. A ``template`` gives only their settings."""

    def __init__(self, sample: TrainingSample) -> None:
        self.sample = sample
        self.class_count = len(sample.class_weight)
        self._steps: dict[tuple[bool, bool, int], ExpectationStep] = {}
        self._partitions: dict[tuple[Recipe, Metric], tuple[Assignment, np.ndarray]] = {}

    @cached_property
    def transform(self) -> FeatureMap | None:
        return choose_transform(self.sample)

    @cached_property
    def ranks(self) -> FeatureMap:
        return choose_ranks(self.sample)

    @cached_property
    def level_count(self) -> np.ndarray | None:
        return count_levels(self.sample.schema.features, self.sample.rows, self.class_count)

    def get_step(self, recipe: Recipe) -> ExpectationStep:
        """Return the rows in the features that a recipe asks for."""
        if (key := recipe.feature_key) not in self._steps:
            features = (self.transform if recipe.transform else None) or self.sample.schema.features
            if recipe.selected_count:
                features = select_ranks(self.ranks, recipe.selected_count)
            if recipe.indicators and features is not None and self.level_count is not None:
                count = 1 + self.level_count.sum(0, keepdims=True)
                frequency = (count / sum_by_column(features, count))[0]
                features = dataclasses.replace(features, level_frequency=frequency)
            self._steps[key] = ExpectationStep(self.sample.rows, features, self.class_count)
        return self._steps[key]

    def partition(self, template: Member, metric: Metric) -> tuple[Assignment, np.ndarray]:
        """Give each labelled row to one component of its class; also return their classes."""
        recipe = template.recipe
        class_count = self.class_count
        rows = self.get_step(recipe).rows
        if recipe.component_count == 1:
            return assign_by_label(rows, class_count), np.arange(class_count)
        if (recipe, metric) not in self._partitions:
            rows = rows._replace(values=standardize_rows(rows, template, class_count, metric))
            rng = np.random.default_rng([recipe.seed, recipe.metrics.index(metric)])
            self._partitions[recipe, metric] = cluster_classes(
                rows, class_count, recipe.component_count, metric, rng
            )
        return self._partitions[recipe, metric]

    def start_member(self, template: Member, metric: Metric) -> tuple[Member, Assignment]:
        """Return a member that has the statistics of a partition, and that partition."""
        step = self.get_step(template.recipe)
        assignment, classes = self.partition(template, metric)
        is_mixture = len(classes) > self.class_count
        statistics = create_empty_statistics(
            len(classes),
            step.rows.values.shape[1],
            template.statistics.covariance_type,
            is_low_rank=template.statistics.factor is not None and not is_mixture,
        )
        latent = template.latent - {"component", "tail"}
        latent |= {"component"} if is_mixture else set()
        latent |= set() if template.tail_df is None else {"tail"}
        member = template.copy_with(
            statistics=statistics,
            component_class=classes if is_mixture else None,
            latent=latent,
            features=step.features,
            level_count=None if template.recipe.indicators else self.level_count,
        )
        return step.start(member, assignment), assignment

    def _compute_log_likelihood(self, member: Member) -> float:
        indices, weight = self.sample.select_scored_rows(_COMPARED_ROW_COUNT)
        X = fill_with_medians(self.sample.rows.values[indices])
        total = 0.0
        for block in split_rows(len(X), member.statistics.mean.size):
            scores = compute_log_densities(member.scorer, X[block], ScoringOptions(True))
            labels = self.sample.rows.labels[indices[block]]
            total += weight[block] @ scores[labels, np.arange(len(labels))]
        return round(total, 6)  # so that equal starts tie alike in any units

    def fit_member(self, template: Member, tolerance: float = DEFAULT_TOLERANCE) -> Member:
        recipe = template.recipe
        step = self.get_step(template.recipe)
        members = [self.start_member(template, metric)[0] for metric in recipe.metrics]
        member = members[0]
        remaining_count = recipe.max_iterations
        if len(members) > 1:
            count = min(_START_ITERATIONS, remaining_count)
            members = [run_em(each, step, count)[0] for each in members]
            member = max(members, key=self._compute_log_likelihood)
            remaining_count -= count
        member = run_em(member, step, remaining_count, tolerance)[0]
        if (features := member.features) is None or features.level_frequency is None:
            return member
        # A prediction marginalises the indicators of a missing level, which the fit imputed.
        unknown = np.full_like(features.level_frequency, np.nan)
        return member.copy_with(features=dataclasses.replace(features, level_frequency=unknown))
