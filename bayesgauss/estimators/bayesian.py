"""The Bayesian classifier with one Gaussian in each class."""

from __future__ import annotations

from typing import Any, Self

from bayesgauss.core.conjugate import NIW
from bayesgauss.data.arguments import validate_boolean
from bayesgauss.data.limits import convert_to_dense
from bayesgauss.data.priors import validate_niw, validate_prior_columns
from bayesgauss.estimators.posterior import PosteriorClassifier
from bayesgauss.estimators.streaming import StreamingClassifier
from bayesgauss.fitting.conjugate import validate_posterior
from bayesgauss.fitting.settings import Settings


class BayesianGaussianClassifier(PosteriorClassifier, StreamingClassifier):
    """Gaussian classes under a Normal-Inverse-Wishart prior; predicts with Student-t densities.

    Parameters
    ----------
    covariance_type : {"full", "tied", "diag", "spherical"}
        A matrix per class, one shared matrix, variances per class and column, or one variance
        per class.
    prior : "auto" or NIW
        "auto" is empirical Bayes: it shrinks each class towards the pooled covariance and that
        towards a diagonal, by amounts chosen by leave-one-out.
    class_prior : sequence, mapping by label or "uniform", optional
        Fixed class probabilities. By default they have a Dirichlet(1) prior.
    calibrate : bool
        Divide the class log-densities by one temperature, fitted by leave-one-out.
    dtype : {"float64", "float32"}
        Precision of scoring. Fitting is always float64.
    point_estimate : bool
        Predict with the Gaussians at the posterior mode (MAP), not with the posterior predictive.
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
    >>> bg.BayesianGaussianClassifier().fit(X, y).predict(X[[0, 50, 100]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        covariance_type: str = "full",
        prior: str | NIW = "auto",
        class_prior: Any = None,
        calibrate: bool = False,
        dtype: Any = "float64",
        point_estimate: bool = False,
        categorical_features: Any = "from_dtype",
        unlabeled_value: Any = None,
        isolated_values: str = "missing",
    ) -> None:
        self.covariance_type = covariance_type
        self.prior = prior
        self.class_prior = class_prior
        self.calibrate = calibrate
        self.dtype = dtype
        self.point_estimate = point_estimate
        self.categorical_features = categorical_features
        self.unlabeled_value = unlabeled_value
        self.isolated_values = isolated_values

    def read_settings(self) -> Settings:
        settings = super().read_settings()
        is_mode = validate_boolean("point_estimate", self.point_estimate)
        return settings._replace(method="mode") if is_mode else settings

    def posterior_mode(self) -> Self:
        """Return a copy that predicts with the Gaussians at the joint posterior mode.

        Returns
        -------
        BayesianGaussianClassifier
            With ``point_estimate=True``, and no calibration.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.BayesianGaussianClassifier().fit(X, y)
        >>> model.posterior_mode().predict(X[[0, 50, 100]])
        array([0, 1, 2])
        """
        member = self._result.best_member.copy_with(method="mode", temperature=1.0)
        return self._copy_with(
            self._result.with_member(member), point_estimate=True, calibrate=False
        )

    def with_prior(self, prior: NIW) -> Self:
        """Return a copy under another explicit prior, without refitting. A temperature is kept.

        Parameters
        ----------
        prior : NIW

        Returns
        -------
        BayesianGaussianClassifier

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = bg.BayesianGaussianClassifier().fit(X, y)
        >>> model.with_prior(bg.NIW(mean=3.0, kappa=0.01, df=6.0, scale=0.2)).prior_.df
        6.0
        """
        if not isinstance(prior, NIW):
            raise ValueError(f"prior is {prior!r}. Pass a bayesgauss.NIW, or call fit for 'auto'.")
        validate_prior_columns(prior, self._result.schema.columns)
        statistics = convert_to_dense(self._result.best_member.statistics)
        validated = validate_niw(prior, self.n_features_in_, statistics.structure)
        member = self._result.best_member.copy_with(prior=validated, statistics=statistics)
        validate_posterior(member, self.classes_)
        return self._copy_with(self._result.with_member(member), prior=prior)
