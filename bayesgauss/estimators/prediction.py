"""What a fitted classifier says about rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Shaped

from bayesgauss.backend import Array
from bayesgauss.backend.compilation import match_array_type
from bayesgauss.data.arguments import (
    create_seed,
    validate_boolean,
    validate_integer,
    validate_probability,
)
from bayesgauss.data.labels import take_labels
from bayesgauss.data.schema import Table
from bayesgauss.data.tables import decode_table
from bayesgauss.decisions.costs import decide
from bayesgauss.decisions.frequencies import estimate_class_frequencies
from bayesgauss.decisions.novelty import compute_atypicality
from bayesgauss.decisions.sets import predict_sets
from bayesgauss.estimators.attributes import FittedAttributes
from bayesgauss.fitting.training_predictions import predict_held_out
from bayesgauss.model.prediction import predict_rows, simulate_rows


class Predictions(FittedAttributes):
    def _read_table(self, X: Any) -> Table:
        return self._result.read_table(X, type(self).__name__)

    def _predict(self, X: Any, output: str) -> Array:
        result = self._result
        return predict_rows(result.model, result.read_table(X, type(self).__name__), output)

    def predict(self, X: Any) -> Shaped[Array, "N"]:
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

    def score_samples(self, X: Any) -> Float[Array, "N"]:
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

    def decide(self, X: Any, cost: Any) -> Shaped[Array, "N"]:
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
        level, by_class = (
            validate_probability("level", level),
            validate_boolean("by_class", by_class),
        )
        return predict_sets(self._result, self._read_table(X), level, by_class)

    def estimate_class_prior(self, X: Any) -> Float[Array, "K"]:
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

    def atypicality(self, X: Any) -> Float[Array, "N"]:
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
        result, row_count = self._result, validate_integer("n_samples", n_samples, 1)
        X, labels = simulate_rows(result.model, row_count, create_seed(random_state))
        return decode_table(Table(X, result.schema)), result.classes.take(labels)
