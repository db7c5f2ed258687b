"""``FitResult``: the one value that describes a fitted classifier to every other package."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.exceptions import NotFittedError

from bayesgauss.core.shrinkage import Shrinkage
from bayesgauss.data.labels import Labels, encode_labels, label_rows
from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Schema, Table
from bayesgauss.data.tables import read_table
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.held_out_record import HeldOutRecord, pool_records, record_held_out
from bayesgauss.fitting.model import MIN_THREADED_BLAS_FEATURES, Model, Stack
from bayesgauss.fitting.reservoir import TrainingSample
from bayesgauss.fitting.search import PriorSearch, SearchHistory
from bayesgauss.fitting.summary import Summary


@dataclasses.dataclass(frozen=True, eq=False)
class StreamState:
    """What ``partial_fit`` needs, beyond the statistics, to continue."""

    tuned_at: Float[np.ndarray, "K"]  # the class weights at the last tuning
    is_calibrated: bool = False
    is_stream: bool = False  # whether it came from ``partial_fit``
    open_classes: bool = False  # whether a batch may bring new labels
    history: SearchHistory | None = None  # over the rows that the reservoir does not cover


@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """All of an estimator's fitted state. It is replaced whole, and only once nothing can fail.

    The sample of rows in ``summary`` stays in this process: a pickle, like a saved file, holds
    what is computed from it instead.
    """

    summary: Summary  # by class and in the data's units, also where the model is a mixture
    model: Model | Stack
    stream: StreamState
    saved_held_out: HeldOutRecord | None = None
    unlabeled_value: Any = None

    @property
    def classes(self) -> Labels:
        return self.summary.classes

    @property
    def schema(self) -> Schema:
        return self.summary.schema

    @property
    def best_model(self) -> Model:
        """The model, or the best single member of a stack: the one that provides densities."""
        best = self.model.members[0]
        return best if best is self.model else best.copy_with(class_prior=self.model.class_prior)

    @property
    def sample(self) -> TrainingSample | None:
        """The sample of training rows, if this process has one with a labelled row."""
        if (reservoir := self.summary.reservoir) is None:
            return None
        return (
            reservoir.sample if (reservoir.sample.rows.labels < len(self.classes)).any() else None
        )

    @cached_property
    def held_out(self) -> HeldOutRecord | None:
        """Scores of held-out training rows; None if there are neither rows nor saved scores."""
        sample, saved = self.sample, self.saved_held_out
        if sample is None:
            return saved
        with limit_blas_threads(self.schema.feature_count < MIN_THREADED_BLAS_FEATURES):
            record = record_held_out(self.model, sample, self.summary.statistics)
        earlier_fraction = 1 - self.summary.covered_fraction
        if saved is None or not len(saved.labels) or earlier_fraction < 1e-9:
            return record
        return pool_records(saved, record, earlier_fraction)

    @property
    def held_out_predictions(self) -> HeldOutRecord | None:
        """``held_out``, unless it has only outlier scores."""
        return self.held_out if self.held_out and len(self.held_out.labels) else None

    def require_held_out(self, purpose: str) -> HeldOutRecord:
        if (record := self.held_out_predictions) is None:
            raise ValueError(
                f"{purpose} needs held-out scores, which this model lacks: it was saved in format "
                "1, or derived or merged from loaded models without X and y. Fit it again."
            )
        return record

    @cached_property
    @np.errstate(all="ignore")
    def without_rows(self) -> FitResult:
        """The same result, with what later calls need from the sample in place of the sample."""
        if self.summary.reservoir is None:
            return self
        stream, model, sample = self.stream, self.best_model, self.sample
        is_automatic = isinstance(model.prior, Shrinkage)
        if stream.is_stream and is_automatic and sample is not None:
            search = PriorSearch(model, sample, self.summary.statistics, history=stream.history)
            stream = dataclasses.replace(stream, history=search.record_history())
        summary = dataclasses.replace(self.summary, reservoir=None)
        return dataclasses.replace(
            self, summary=summary, stream=stream, saved_held_out=self.held_out
        )

    def __getstate__(self) -> dict[str, Any]:
        return {
            each.name: getattr(self.without_rows, each.name) for each in dataclasses.fields(self)
        }

    def copy_with(self, **model_changes: Any) -> FitResult:
        model = self.model.copy_with(**model_changes)
        has_same_scores = model_changes.keys() <= {"class_prior"}
        return dataclasses.replace(self, model=model) if has_same_scores else self.with_model(model)

    def with_model(self, model: Model | Stack) -> FitResult:
        """Return the result of a related model. Saved predictions do not describe that one."""
        if (saved := self.saved_held_out) is not None:
            empty = {
                name: getattr(saved, name)[:0]
                for name in ("labels", "predicted", "log_odds", "weight")
            }
            saved = saved._replace(**empty)
        return dataclasses.replace(self, model=model, saved_held_out=saved)

    def read_table(self, X: Any, owner: str = "the model") -> Table:
        """Validate rows against the fitted columns."""
        return read_table(X, self.summary.schema, owner)

    def read_labeled_rows(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> LabeledRows:
        """Validate labelled rows against the fitted columns and classes."""
        found, rows = label_rows(
            self.read_table(X), X, y, sample_weight, groups, self.unlabeled_value
        )
        indices = encode_labels(
            self.classes, found, "Pass rows of the classes that it was fitted on."
        )
        return rows._replace(
            labels=np.append(indices, np.uint16(len(self.classes))).take(rows.labels)
        )


def get_fit_result(estimator: Any) -> FitResult:
    """Return the state of a fitted bayesgauss classifier."""
    if (result := getattr(estimator, "fit_result_", None)) is not None:
        return result
    name = type(estimator).__name__
    if hasattr(estimator, "loo_proba"):
        raise NotFittedError(f"This {name} is not fitted yet. Call fit first.")
    raise TypeError(f"Expected a fitted bayesgauss classifier, not a {name}.")
