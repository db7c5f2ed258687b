"""What every classifier shares: parameters, ``fit`` and class priors."""

from __future__ import annotations

import copy
import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.data.labels import Labels, label_rows
from bayesgauss.data.priors import validate_class_prior
from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Table
from bayesgauss.data.tables import read_training_table
from bayesgauss.estimators.interpretation import Interpretations
from bayesgauss.estimators.prediction import Predictions
from bayesgauss.fitting.result import FitResult
from bayesgauss.fitting.settings import Settings


class BaseClassifier(Predictions, Interpretations, ClassifierMixin, BaseEstimator, ABC):
    # Unless requested, routed groups go to the splitter alone, and raise no error here.
    __metadata_request__fit: ClassVar = {"groups": False}

    class_prior: Any
    dtype: Any
    categorical_features: Any
    unlabeled_value: Any
    isolated_values: str

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def read_settings(self) -> Settings:
        """Validate the parameters, and return them in the form that fitting takes.

        Returns
        -------
        Settings

        Examples
        --------
        >>> import bayesgauss as bg
        >>> bg.GaussianClassifier("tied").read_settings().covariance_type
        'tied'
        """
        if not any(self.dtype in (each.__name__, each) for each in (np.float32, np.float64)):
            raise ValueError(f"dtype is {self.dtype!r}. Choose 'float64' or 'float32'.")
        if np.ndim(self.unlabeled_value):
            raise ValueError(
                f"unlabeled_value is {self.unlabeled_value!r}. Pass one label, or None."
            )
        if self.isolated_values not in ("missing", "keep"):
            raise ValueError(
                f"isolated_values is {self.isolated_values!r}. Pass 'missing' or 'keep'."
            )
        return Settings(
            class_prior=self.class_prior,
            dtype=np.dtype(self.dtype).name,
            keeps_isolated_values=self.isolated_values == "keep",
        )

    @abstractmethod
    def _fit_rows(
        self, settings: Settings, classes: Labels, table: Table, rows: LabeledRows
    ) -> FitResult: ...

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to labelled rows.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.
        y : (N,)
            Labels.
        sample_weight : (N,), optional
            A weight of 2 is the same as repeating the row, and 0 as leaving it out.
        groups : (N,), optional
            Rows that are not independent, such as those of one subject. Tuning, calibration and
            all held-out scores hold out whole groups.

        Returns
        -------
        The classifier. It is unchanged if the call raises.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bg.GaussianClassifier().fit(X, y).score(X, y)
        0.98
        """
        settings, table = self.read_settings(), read_training_table(X, self.categorical_features)
        classes, rows = label_rows(table, X, y, sample_weight, groups, self.unlabeled_value)
        self._set_result(self._fit_rows(settings, classes, table, rows))
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the labelled rows.

        Parameters
        ----------
        X : array or data frame, (N, D)
        y : (N,)
            Labels. Rows with the ``unlabeled_value`` are skipped.
        sample_weight : (N,), optional

        Returns
        -------
        float

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bg.GaussianClassifier().fit(X, y).score(X, y)
        0.98
        """
        if self.unlabeled_value is None:
            return super().score(X, y, sample_weight)
        table = self._read_table(X)
        classes, rows = label_rows(table, X, y, sample_weight, None, self.unlabeled_value)
        is_labeled = rows.labels < len(classes)
        predicted = copy_to_host(self.predict(table))[is_labeled]
        labels, weight = classes[rows.labels[is_labeled]], rows.weights[is_labeled]
        return accuracy_score(labels, predicted, sample_weight=weight)

    def _set_result(self, result: FitResult) -> None:
        self.fit_result_ = dataclasses.replace(result, unlabeled_value=self.unlabeled_value)

    def _copy_with(self, result: FitResult, **parameters: Any) -> Self:
        """Return a copy with other parameters, and the result that they imply."""
        other = copy.copy(self).set_params(**parameters)
        other.fit_result_ = result
        return other

    def with_class_prior(self, class_prior: Any) -> Self:
        """Return a copy that uses other class probabilities, without refitting.

        Parameters
        ----------
        class_prior : sequence, mapping by label or None
            None restores the default.

        Returns
        -------
        A fitted classifier of the same type.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> model.with_class_prior([0.1, 0.8, 0.1]).class_prior_.round(2)
        array([0.1, 0.8, 0.1])
        """
        class_prior = class_prior if hasattr(class_prior, "keys") else copy_to_host(class_prior)
        validated = validate_class_prior(class_prior, self.classes_, self.class_count_)
        return self._copy_with(self._result.with_class_prior(validated), class_prior=class_prior)
