"""The classifier that fits and stacks candidate models."""

from __future__ import annotations

from typing import Any

import pandas as pd

from bayesgauss.data.arguments import create_seed
from bayesgauss.data.labels import Labels
from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Table
from bayesgauss.estimators.base import BaseClassifier
from bayesgauss.estimators.mixture import BayesianMixtureClassifier
from bayesgauss.fitting.result import FitResult
from bayesgauss.fitting.settings import Settings
from bayesgauss.fitting.stack.stacking import fit_stack


class AutoGaussianClassifier(BaseClassifier):
    """A stack of Gaussian and mixture classifiers, weighted by held-out loss, with nothing to tune.

    Probabilities come from the stack. Densities, samples and ``atypicality`` come from
    ``best_estimator_``. It has no ``partial_fit`` or ``merge``: clustering revisits every row.

    Parameters
    ----------
    class_prior : sequence, mapping by label or "uniform", optional
        Fixed class probabilities. By default they have a Dirichlet(1) prior.
    random_state : int, Generator, RandomState or None
        Seeds the k-means clustering that starts the components.
    dtype : {"float64", "float32"}
        Precision of scoring. Fitting is always float64.
    categorical_features : "from_dtype", list of names or indices, or None
        Columns that get a categorical factor in each class. By default, a frame's text and
        categorical columns.
    unlabeled_value : label, optional
        The label of rows whose class is unknown, such as −1 or NaN, for a semi-supervised fit.
    isolated_values : {"missing", "keep"}
        Whether a training value far from all others of its column, such as −999, counts as missing.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bg.AutoGaussianClassifier().fit(X, y).predict(X[[0, 50, 100]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        class_prior: Any = None,
        random_state: Any = 0,
        dtype: Any = "float64",
        categorical_features: Any = "from_dtype",
        unlabeled_value: Any = None,
        isolated_values: str = "missing",
    ) -> None:
        self.class_prior = class_prior
        self.random_state = random_state
        self.dtype = dtype
        self.categorical_features = categorical_features
        self.unlabeled_value = unlabeled_value
        self.isolated_values = isolated_values

    def read_settings(self) -> Settings:
        return super().read_settings()._replace(method="predictive", prior="auto")

    def _fit_rows(
        self, settings: Settings, classes: Labels, table: Table, rows: LabeledRows
    ) -> FitResult:
        return fit_stack(settings, create_seed(self.random_state), classes, table, rows)

    @property
    def candidates_(self) -> pd.DataFrame:
        """The settings, held-out scores and weight of each candidate; ``best_estimator_`` first."""
        return pd.DataFrame(self._result.model.candidates)

    @property
    def best_estimator_(self) -> BayesianMixtureClassifier:
        """The best single generative candidate, fitted, such as for ``sample_posterior``."""
        result = self._result
        candidates = result.model.candidates or {}
        names = ("n_components", "tail_df", "feature_transform")
        parameters = self.get_params() | {name: candidates[name][0] for name in names}
        estimator = BayesianMixtureClassifier(**parameters)
        estimator.fit_result_ = result.with_member(result.best_member)
        return estimator
