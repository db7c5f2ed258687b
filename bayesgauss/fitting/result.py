"""``FitResult``: the one value that describes a fitted classifier to every other package."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.exceptions import NotFittedError

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.core.shrinkage import Shrinkage
from bayesgauss.data.labels import Labels, encode_labels, label_rows
from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Schema, Table
from bayesgauss.data.tables import read_table
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.held_out.record import HeldOutRecord, pool_records, record_held_out
from bayesgauss.fitting.held_out.scores import HeldOut
from bayesgauss.fitting.summaries.intake import omit_incomplete_rows
from bayesgauss.fitting.summaries.sample import TrainingSample
from bayesgauss.fitting.summaries.summary import Summary
from bayesgauss.fitting.summaries.training_rows import validate_training_rows
from bayesgauss.fitting.tuning.search import PriorSearch, SearchHistory
from bayesgauss.model.member import MIN_THREADED_BLAS_FEATURES, Member, get_fields
from bayesgauss.model.model import Model


@dataclasses.dataclass(frozen=True, eq=False)
class StreamState:
    """What ``partial_fit`` needs, beyond the statistics, to continue."""

    tuned_at: Float[np.ndarray, " K"]  # the class weights at the last tuning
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
    model: Model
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
    def best_member(self) -> Member:
        """The member that provides densities: the only one, or a stack's best on its own."""
        return self.model.members[0]

    @property
    def sample(self) -> TrainingSample | None:
        return self.summary.sample

    @cached_property
    def held_out(self) -> HeldOutRecord | None:
        """Scores of held-out training rows; None if there are neither rows nor saved scores."""
        sample = self.sample
        saved = self.saved_held_out
        if sample is None:
            return saved
        with limit_blas_threads(self.schema.feature_count < MIN_THREADED_BLAS_FEATURES):
            record = record_held_out(self.model, HeldOut(sample))
        earlier_fraction = 1 - self.summary.covered_fraction
        if (
            saved is None
            or not (saved.has_predictions and len(saved.labels))
            or earlier_fraction < 1e-9
        ):
            return record
        return pool_records(saved, record, earlier_fraction)

    @cached_property
    @np.errstate(all="ignore")
    def without_rows(self) -> FitResult:
        """The same result, with what later calls need from the sample in place of the sample."""
        if self.summary.reservoir is None:
            return self
        stream = self.stream
        member = self.best_member
        sample = self.sample
        if stream.is_stream and isinstance(member.prior, Shrinkage) and sample is not None:
            search = PriorSearch(member, HeldOut(sample), stream.history)
            stream = dataclasses.replace(stream, history=search.record_history())
        summary = dataclasses.replace(self.summary, reservoir=None)
        return dataclasses.replace(
            self, summary=summary, stream=stream, saved_held_out=self.held_out
        )

    def __getstate__(self) -> dict[str, Any]:
        return get_fields(self.without_rows)

    def __deepcopy__(self, memo: dict) -> FitResult:
        return self  # it is immutable, and a copy of its pickled state would lack the sample

    def with_class_prior(self, class_prior: np.ndarray | None) -> FitResult:
        return dataclasses.replace(self, model=self.model.copy_with(class_prior=class_prior))

    def with_member(self, member: Member) -> FitResult:
        """Return the result of a related member alone. Saved predictions do not describe that."""
        if (saved := self.saved_held_out) is not None:
            saved = saved._replace(has_predictions=False)
        return dataclasses.replace(self, model=self.model.with_member(member), saved_held_out=saved)

    def read_table(self, X: Any, owner: str = "the model") -> Table:
        """Validate rows against the fitted columns."""
        return read_table(X, self.summary.schema, owner)

    def read_labeled_rows(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> LabeledRows:
        """Validate labelled rows against the fitted columns and classes, on the host."""
        table = self.read_table(X)
        labels, rows = label_rows(table, X, y, sample_weight, groups, self.unlabeled_value)
        indices = encode_labels(
            self.classes, labels, "Pass rows of the classes that it was fitted on."
        )
        labels = np.append(indices, np.uint16(len(self.classes))).take(rows.labels)
        return rows._replace(values=copy_to_host(rows.values), labels=labels)

    def validate_training_rows(self, rows: LabeledRows) -> LabeledRows:
        """Return rows as the fit weighted them. Raise ``ValueError`` if it did not have them."""
        latent = self.best_member.latent
        if self.schema.isolated and "missing" not in latent:
            rows = omit_incomplete_rows(rows, self.schema)
        validate_training_rows(self.summary, latent, rows)
        return rows


def get_fit_result(estimator: Any) -> FitResult:
    """Return the state of a fitted bayesgauss classifier."""
    if (result := getattr(estimator, "fit_result_", None)) is not None:
        return result
    name = type(estimator).__name__
    if hasattr(estimator, "loo_proba"):
        raise NotFittedError(f"This {name} is not fitted yet. Call fit first.")
    raise TypeError(f"Expected a fitted bayesgauss classifier, not a {name}.")
