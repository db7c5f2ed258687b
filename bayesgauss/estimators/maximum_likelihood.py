"""The maximum-likelihood classifier."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float

from bayesgauss.estimators.streaming import StreamingClassifier


class GaussianClassifier(StreamingClassifier):
    """Gaussian classes with maximum-likelihood means and covariances.

    The estimate is exact wherever it exists. A singular covariance gets a floor, recorded in
    ``floor_``. Columns and directions that are constant in training are ignored.

    Parameters
    ----------
    covariance_type : {"full", "tied", "diag", "spherical"}
        A matrix per class (QDA), one shared matrix (LDA), variances per class and column (naive
        Bayes), or one variance per class.
    class_prior : sequence, mapping by label or "uniform", optional
        Fixed class probabilities. By default, the training proportions.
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
    >>> bg.GaussianClassifier().fit(X, y).predict(X[[0, 50, 100]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        covariance_type: str = "full",
        class_prior: Any = None,
        dtype: Any = "float64",
        categorical_features: Any = "from_dtype",
        unlabeled_value: Any = None,
        isolated_values: str = "missing",
    ) -> None:
        self.covariance_type = covariance_type
        self.class_prior = class_prior
        self.dtype = dtype
        self.categorical_features = categorical_features
        self.unlabeled_value = unlabeled_value
        self.isolated_values = isolated_values

    @property
    def floor_(self) -> Float[np.ndarray, "..."]:
        """The variance added: (K, D) if full or diag, (D,) if tied and (K,) if spherical."""
        return self._reduce_by_type(self._result.best_member.likelihood_estimate.floor.copy())
