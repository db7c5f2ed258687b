"""The classifiers with one Gaussian in each class, whose statistics add up over batches."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Set
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from bayesgauss.core.structure import get_structure
from bayesgauss.data.labels import (
    Labels,
    encode_labels,
    find_classes,
    label_rows,
    merge_classes,
    read_labels,
)
from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Table
from bayesgauss.data.tables import read_training_table
from bayesgauss.estimators.base import BaseClassifier
from bayesgauss.fitting.conjugate import fit_rows
from bayesgauss.fitting.result import FitResult, get_fit_result
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.streaming import fit_batch, merge_results
from bayesgauss.fitting.summaries.intake import Batch, merge_batches, summarize_batch


class StreamingClassifier(BaseClassifier):
    covariance_type: str

    def read_settings(self) -> Settings:
        get_structure(self.covariance_type)
        return super().read_settings()._replace(covariance_type=self.covariance_type)

    def _fit_rows(
        self, settings: Settings, classes: Labels, table: Table, rows: LabeledRows
    ) -> FitResult:
        return fit_rows(settings, classes, table, rows)

    def _validate_covariance_type(self, result: FitResult) -> None:
        fitted_type = result.summary.statistics.covariance_type
        if fitted_type != self.covariance_type:
            raise ValueError(
                f"A model fitted with covariance_type={fitted_type!r} cannot continue as "
                f"{self.covariance_type!r}. Use one type throughout, or call fit."
            )

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of labelled rows without missing numeric values.

        A stream begun without ``classes`` takes new labels as they come. After ``fit``, or once
        ``classes`` has been given, a new label raises unless ``classes`` lists it. A call that
        raises changes nothing.

        Parameters
        ----------
        X : array or data frame, (N, D)
        y : (N,)
        classes : sequence, optional
            Every label that the stream may bring.
        sample_weight : (N,), optional

        Returns
        -------
        The classifier.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().partial_fit(X[:75], y[:75])
        >>> model.partial_fit(X[75:], y[75:]).class_count_
        array([50., 50., 50.])
        """
        settings = self.read_settings()
        previous = getattr(self, "fit_result_", None)
        if previous is not None:
            self._validate_covariance_type(previous)
        schema = None if previous is None else previous.schema
        table = read_training_table(X, self.categorical_features, 0, schema, type(self).__name__)
        labels, rows = label_rows(table, X, y, sample_weight, None, self.unlabeled_value)
        known = labels[:0] if previous is None else previous.classes
        declared = labels[:0]
        if classes is not None:
            declared, _ = find_classes(
                read_labels(list(classes) if isinstance(classes, Set) else classes)
            )
            known = merge_classes(known, declared)
        batch = summarize_batch(settings, labels, table.schema, rows)
        open_classes = classes is None and (previous is None or previous.stream.open_classes)
        if not open_classes:
            weighted = np.bincount(rows.labels, rows.weight, len(labels)) > 0
            encode_labels(known, labels[weighted], "To add a class, list it in classes=.")
        latent: frozenset = frozenset()
        if previous is not None:
            batch = merge_batches(settings, Batch(previous.summary, []), batch, rows)
            latent = previous.best_member.latent
        summary = batch.summary
        summary = summary.reindex(merge_classes(summary.classes, declared), summary.schema)
        result = fit_batch(settings, batch._replace(summary=summary), previous, latent)
        stream = dataclasses.replace(result.stream, is_stream=True, open_classes=open_classes)
        self._set_result(dataclasses.replace(result, stream=stream))
        return self

    def merge(self, *others: Self, X: Any = None, y: Any = None, sample_weight: Any = None) -> Self:
        """Return a new model of the rows that this one and ``others`` were fitted on.

        It has this one's parameters. An automatic prior or a temperature is tuned again on ``X``
        and ``y``, which are some or all of those rows, or else on the samples that the parts keep
        in memory. Loaded or unpickled parts have none: they need ``X`` and ``y``, unless the
        largest has more than half of the rows and its settings can stand.

        Parameters
        ----------
        *others : fitted classifiers
            Of this one's class, covariance type and columns.
        X, y, sample_weight : optional
            Training rows on which to tune.

        Returns
        -------
        A fitted classifier of the same type.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> first = bg.GaussianClassifier().fit(X[:75], y[:75])
        >>> first.merge(bg.GaussianClassifier().fit(X[75:], y[75:])).class_count_
        array([50., 50., 50.])
        """
        settings = self.read_settings()
        for other in others:
            if type(other) is not type(self):
                raise ValueError(
                    f"Cannot merge {type(self).__name__} with {type(other).__name__}. Pass fitted "
                    "classifiers of one type, each as its own argument."
                )
        if (X is None) != (y is None):
            raise ValueError("merge got only one of X and y. Pass both, or neither.")
        parts = [get_fit_result(each) for each in (self, *others)]
        for part in parts:
            self._validate_covariance_type(part)
        merged = copy.copy(self)
        merged._set_result(
            merge_results(settings, parts, None if X is None else (X, y, sample_weight))
        )
        return merged

    # These attributes are zero for a categorical column.

    @property
    def means_(self) -> Float[np.ndarray, "M D"]:
        """The mean of each class, or of each component of a mixture after any transform."""
        return self._result.best_member.posterior.mean.copy()

    @property
    def covariances_(self) -> Float[np.ndarray, "..."]:
        """(M, D, D) if full, (D, D) if tied, (M, D) if diag and (M,) if spherical."""
        return self._reduce_by_type(self._result.best_member.covariances)
