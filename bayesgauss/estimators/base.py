"""What every classifier shares: fitting, prediction, interpretation and fitted attributes."""

from __future__ import annotations

import copy
import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Integer, Shaped
from sklearn.base import BaseEstimator, ClassifierMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags

from bayesgauss.backend import Array, load_jax_backend, map_leaves
from bayesgauss.backend.compilation import copy_to_host, match_array_type
from bayesgauss.core.discriminant import Discriminant, StackedDiscriminant
from bayesgauss.data.arguments import (
    create_seed,
    validate_boolean,
    validate_integer,
    validate_probability,
)
from bayesgauss.data.labels import Labels, label_rows, take_labels
from bayesgauss.data.priors import validate_class_prior
from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Table
from bayesgauss.data.tables import decode_table, read_training_table
from bayesgauss.decisions.costs import decide
from bayesgauss.decisions.distances import compute_class_distances
from bayesgauss.decisions.frequencies import estimate_class_frequencies
from bayesgauss.decisions.novelty import compute_atypicality
from bayesgauss.decisions.sets import predict_sets
from bayesgauss.decisions.subjects import predict_subjects
from bayesgauss.fitting.result import FitResult, get_fit_result
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.training_predictions import predict_held_out
from bayesgauss.interpretation.canonical import get_canonical_axes, transform_rows
from bayesgauss.interpretation.linear import compute_linear_coefficients
from bayesgauss.interpretation.report import ModelSummary, summarize_model
from bayesgauss.model.prediction import predict_rows, simulate_rows


class BaseClassifier(TransformerMixin, ClassifierMixin, BaseEstimator, ABC):
    # Unless requested, routed groups go to the splitter alone, and raise no error here.
    __metadata_request__fit: ClassVar = {"groups": False}

    class_prior: Any
    dtype: Any
    categorical_features: Any
    unlabeled_value: Any
    isolated_values: str
    fit_result_: FitResult

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "fit_result_" in vars(self)

    @property
    def _result(self) -> FitResult:
        return get_fit_result(self)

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
        settings = self.read_settings()
        table = read_training_table(X, self.categorical_features)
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
        labels = classes[rows.labels[is_labeled]]
        weight = rows.weights[is_labeled]
        return accuracy_score(labels, predicted, sample_weight=weight)

    def _reduce_by_type(self, stack: np.ndarray) -> np.ndarray:
        structure = self._result.best_member.statistics.structure
        if structure.shared:
            return stack[0]
        return stack.max(1) if structure.form == "scalar" else stack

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
        class_prior : sequence, mapping by label, "uniform" or None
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

    def _read_table(self, X: Any) -> Table:
        return self._result.read_table(X, type(self).__name__)

    def _predict(self, X: Any, output: str) -> Array:
        return predict_rows(self._result.model, self._read_table(X), output)

    def predict(self, X: Any) -> Shaped[Array, " N"]:
        """Return the most probable label of each row.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.

        Returns
        -------
        array, (N,)

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> model.predict(X[[0, 50, 100]])
        array([0, 1, 2])
        """
        return take_labels(self._result.classes, self._predict(X, "label"))

    def predict_proba(self, X: Any) -> Float[Array, "N K"]:
        """Return class probabilities. Missing values are marginalised exactly.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.

        Returns
        -------
        array, (N, K)
            The columns follow ``classes_``.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> model.predict_proba(X[[70]]).round(2)
        array([[0.  , 0.33, 0.67]])
        """
        return self._predict(X, "proba")

    def predict_log_proba(self, X: Any) -> Float[Array, "N K"]:
        """Return log class probabilities, without underflow.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.

        Returns
        -------
        array, (N, K)
            The columns follow ``classes_``.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> model.predict_log_proba(X[[70]])[0, 1:].round(1)
        array([-1.1, -0.4])
        """
        return self._predict(X, "log_proba")

    def predict_joint_log_proba(self, X: Any) -> Float[Array, "N K"]:
        """Return the discriminants log P(k) + log p(x | k) / temperature.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.

        Returns
        -------
        array, (N, K)
            The columns follow ``classes_``.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> model.predict_joint_log_proba(X[[0, 50, 100]]).argmax(1)
        array([0, 1, 2])
        """
        return self._predict(X, "joint_log_proba")

    def decision_function(self, X: Any) -> Float[Array, "N ..."]:
        """Return the log-odds of the second of two classes, or else the log probabilities.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.

        Returns
        -------
        array, (N,) for two classes and otherwise (N, K)
            It is finite: an impossible class has a log probability of −1e30.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bg.GaussianClassifier().fit(X, y == 2).decision_function(X[[0, 100]]) > 0
        array([False,  True])
        """
        return self._predict(X, "decision")

    def mahalanobis(self, X: Any) -> Float[Array, "N K"]:
        """Return the squared Mahalanobis distance to each class, as scikit-learn and R define it.

        It is taken under ``means_`` and ``covariances_``, over the numeric features. A mixture
        gives that of the class's nearest component, after any transform, and under the scale
        matrix if ``tail_df`` is finite. A stack gives that of ``best_estimator_``.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value. The distance is then over the row's observed values.

        Returns
        -------
        array, (N, K)
            The columns follow ``classes_``. It is infinite for a class without rows, and NaN where
            the prior is too weak for the covariance to have a posterior mean.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bg.GaussianClassifier().fit(X, y).mahalanobis(X[[0, 50, 100]]).argmin(1)
        array([0, 1, 2])
        """
        return compute_class_distances(self._result.model, self._read_table(X))

    def predict_group_proba(self, X: Any, groups: Any) -> pd.DataFrame:
        """Return the class probabilities of each subject, from its repeated measurements.

        After a fit with ``groups``, a subject's rows count by their independent information, so
        more rows give more confidence. After a fit without, the result is the mean probability.
        A subject of one row gets ``predict_proba``.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.
        groups : (N,)
            The subject of each row, paired by position. All rows of a subject have one class.

        Returns
        -------
        DataFrame, (G, K)
            Indexed by the sorted subjects. The columns are ``classes_``.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y, groups=[row // 5 for row in range(150)])
        >>> proba = model.predict_group_proba(X[[0, 1, 70, 71]], ["a", "a", "b", "b"])
        >>> proba.idxmax(axis=1).to_dict()
        {'a': 0, 'b': 1}
        """
        return predict_subjects(self._result, self._read_table(X), groups)

    def score_samples(self, X: Any) -> Float[Array, " N"]:
        """Return log p(x).

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.

        Returns
        -------
        array, (N,)
            In the data's units, and over the observed values.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> model.score_samples(X[:1]).round(1)
        array([1.6])
        """
        return self._predict(X, "log_marginal")

    def decide(self, X: Any, cost: Any) -> Shaped[Array, " N"]:
        """Return the actions with the least expected cost.

        ``cost[i, j]`` is the cost of action j when the true class is ``classes_[i]``. The first K
        actions are the classes. A data frame is matched by its labels, and its other columns name
        further actions, such as "abstain"; those of an array are returned as −1, −2 and so on.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.
        cost : array or data frame, (K, K or more)

        Returns
        -------
        array, (N,)
            Labels, or further actions.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> cost = [[0, 1, 1, 0.1], [1, 0, 1, 0.1], [1, 1, 0, 0.1]]  # abstaining costs 0.1
        >>> model.decide(X[[0, 70]], cost)
        array([ 0, -1])
        """
        return decide(self._result, self._read_table(X), cost)

    def predict_set(self, X: Any, level: float = 0.9, by_class: bool = True) -> Bool[Array, "N K"]:
        """Return conformal prediction sets, which hold the true class with probability ``level``.

        They are calibrated on held-out scores. A set may be empty, if no class is probable
        enough to be needed for that coverage.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.
        level : float
            The coverage, between 0 and 1.
        by_class : bool
            Reach it in each class that has enough held-out rows, not only on average over rows.

        Returns
        -------
        Boolean array, (N, K)
            The columns follow ``classes_``.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> model.predict_set(X[:1], level=0.95)
        array([[ True, False, False]])
        """
        level = validate_probability("level", level)
        by_class = validate_boolean("by_class", by_class)
        return predict_sets(self._result, self._read_table(X), level, by_class)

    def estimate_class_prior(self, X: Any) -> Float[Array, " K"]:
        """Estimate the class frequencies of unlabelled rows, for ``with_class_prior``.

        The classes must look as they did in training; only their frequencies may have shifted.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.

        Returns
        -------
        array, (K,)
            Frequencies that sum to one, in the order of ``classes_``.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> model.estimate_class_prior(X[:100]).round(1)
        array([0.5, 0.5, 0. ])
        """
        return estimate_class_frequencies(self._result, self._read_table(X))

    def atypicality(self, X: Any) -> Float[Array, " N"]:
        """Return how unlike every class each row is, from 0 to 1, for novelty detection.

        It is the fraction of held-out training rows that lie closer to their nearest class, by
        Mahalanobis distance. About 1% of ordinary new rows exceed 0.99. A new value in a column
        that was constant gives 1.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.

        Returns
        -------
        array, (N,)

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> model.atypicality([[5.0, 3.4, 1.5, 0.2], [9.0, 1.0, 1.0, 3.0]]) > 0.99
        array([False,  True])
        """
        return compute_atypicality(self._result, self._read_table(X))

    def loo_proba(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> Float[Array, "N K"]:
        """Return each training row's class probabilities had it been left out.

        Pass all or some of the training rows, with the weights they were fitted with. A row is
        left out with its whole weight and its copies, or with its group. A model with latent
        variables or transforms is refitted in five folds, which needs all rows.

        Parameters
        ----------
        X, y
            Training rows and their labels.
        sample_weight : (N,), optional
            The weights that were passed to ``fit``.
        groups : (N,), optional
            Rows to hold out together, in up to five folds. By default, the groups of the fit.

        Returns
        -------
        array, (N, K)
            The columns follow ``classes_``.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> int((model.loo_proba(X, y).argmax(1) != y).sum())
        4
        """
        rows = self._result.read_labeled_rows(X, y, sample_weight, groups)
        return match_array_type(predict_held_out(self._result, rows), X)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Draw new rows (N, D), in the data's units, and their labels (N,).

        Parameters
        ----------
        n_samples : int
        random_state : int, Generator, RandomState or None

        Returns
        -------
        X : array, (N, D)
            Of objects, if there are categorical columns.
        y : array, (N,)

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.GaussianClassifier().fit(X, y)
        >>> rows, labels = model.sample(5, random_state=0)
        >>> rows.shape, labels.shape
        ((5, 4), (5,))
        """
        result = self._result
        row_count = validate_integer("n_samples", n_samples, 1)
        X, labels = simulate_rows(result.model, row_count, create_seed(random_state))
        return decode_table(Table(X, result.schema)), result.classes.take(labels)

    def transform(self, X: Any) -> Float[Array, "N A"]:
        """Project rows onto the canonical discriminant axes.

        The training rows get a mean of zero, and the pooled within-class covariance becomes the
        identity. Under maximum likelihood its divisor is the total weight N; a Bayesian classifier
        regularises it by its prior. Categorical columns have no scalings.

        Parameters
        ----------
        X : array or data frame, (N, D)
            A missing value is replaced by its expectation, given the rest of the row.

        Returns
        -------
        array, (N, A)
            At most min(K − 1, D) coordinates, the most discriminating first.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bg.GaussianClassifier().fit(X, y).transform(X[:1]).round(2)
        array([[-8.14, -0.3 ]])
        """
        return transform_rows(self._result, self._read_table(X))

    def get_feature_names_out(self, input_features: Any = None) -> Shaped[np.ndarray, " A"]:
        """Return the names of the columns of ``transform``.

        Parameters
        ----------
        input_features : sequence of str, optional
            If given, they are checked against the fitted columns.

        Returns
        -------
        array, (A,)

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> bg.GaussianClassifier().fit(*load_iris(return_X_y=True)).get_feature_names_out()
        array(['LD1', 'LD2'], dtype=object)
        """
        names = get_canonical_axes(self._result).names
        OneToOneFeatureMixin.get_feature_names_out(self, input_features)  # validates them
        return np.array(names, object)

    def summary(self) -> ModelSummary:
        """Describe the model, its classes and its held-out accuracy, and test its assumptions.

        Returns
        -------
        ModelSummary
            It prints as text and as HTML, and holds each table as a data frame.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> summary = bg.GaussianClassifier().fit(*load_iris(return_X_y=True)).summary()
        >>> summary.classes["sensitivity"].round(2).tolist()
        [1.0, 0.94, 0.98]
        """
        return summarize_model(self._result, type(self).__name__)

    @property
    def classes_(self) -> Shaped[np.ndarray, " K"]:
        """The sorted labels."""
        return self._result.classes.copy()

    @property
    def n_features_in_(self) -> int:
        """The number of columns."""
        return self._result.schema.feature_count

    @property
    def feature_names_in_(self) -> Shaped[np.ndarray, " D"]:
        """The column names, if they are all text."""
        columns = self._result.schema.columns
        if columns is None or not all(isinstance(name, str) for name in columns):
            raise AttributeError("This model was fitted without text column names.")
        return np.array(columns, object)

    @property
    def is_categorical_(self) -> Bool[np.ndarray, " D"]:
        """Which columns are categorical."""
        return self._result.schema.is_categorical

    @property
    def categories_(self) -> list[Shaped[np.ndarray, " L"]]:
        """The levels of each categorical column. The pure functions take indices into them."""
        levels = self._result.schema.levels
        return [np.fromiter(levels[index], object) for index in sorted(levels)]

    @property
    def class_count_(self) -> Float[np.ndarray, " K"]:
        """The total weight of each class."""
        return self._result.summary.statistics.count.copy()

    @property
    def ignored_features_(self) -> Integer[np.ndarray, "..."]:
        """The indices of the numeric columns that were constant in training."""
        return np.flatnonzero(~self._result.summary.statistics.active & ~self.is_categorical_)

    @property
    def discriminant_(self) -> Discriminant | StackedDiscriminant:
        """The model as a pytree of NumPy arrays, for ``bayesgauss.predict_proba`` and the like."""
        discriminant = self._result.model.discriminant
        load_jax_backend()
        return map_leaves(np.array, discriminant)

    @property
    def class_prior_(self) -> Float[np.ndarray, " K"]:
        """The class probabilities."""
        return np.exp(self._result.model.discriminant.log_prior)

    @property
    def scalings_(self) -> Float[np.ndarray, "D A"]:
        """The canonical axes: ``transform(X)`` is ``(X − training mean) @ scalings_``."""
        return get_canonical_axes(self._result).scalings.copy()

    @property
    def explained_variance_ratio_(self) -> Float[np.ndarray, " A"]:
        """Each canonical axis's proportion of the trace, which is the variance between classes."""
        return get_canonical_axes(self._result).proportion_of_trace

    @property
    def coef_(self) -> Float[np.ndarray, "#K D"]:
        """The slopes of tied Gaussians' linear discriminants; one row for two classes."""
        return compute_linear_coefficients(self._result)[0]

    @property
    def intercept_(self) -> Float[np.ndarray, "#K"]:
        """The intercepts that go with ``coef_``."""
        return compute_linear_coefficients(self._result)[1]
