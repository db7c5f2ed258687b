"""The Bayesian classifier with several Gaussian or Student-t components in each class."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float, Shaped

from bayesgauss.core.conjugate import NIW
from bayesgauss.data.arguments import create_seed, validate_integer
from bayesgauss.data.labels import Labels
from bayesgauss.data.rows import LabeledRows
from bayesgauss.data.schema import Table
from bayesgauss.estimators.posterior import PosteriorClassifier
from bayesgauss.fitting.mixture import fit_mixture
from bayesgauss.fitting.result import FitResult
from bayesgauss.fitting.settings import Settings
from bayesgauss.model.member import Recipe


class BayesianMixtureClassifier(PosteriorClassifier):
    """Gaussian or Student-t components in each class, under a Normal-Inverse-Wishart prior.

    It has no ``partial_fit`` or ``merge``, because EM revisits every row.

    Parameters
    ----------
    n_components : int
        Components in each class; fewer if one would have under 10 distinct rows.
    tail_df : float
        Degrees of freedom of each component's Student-t likelihood; infinite for a Gaussian.
    feature_transform : {None, "asinh"}
        Whether to choose a monotone transform for each skewed or heavy-tailed feature.
    prior : "auto" or NIW
        Shared by all components. An explicit prior is in the units after any transform.
    class_prior : sequence, mapping by label or "uniform", optional
        Fixed class probabilities. By default they have a Dirichlet(1) prior.
    calibrate : bool
        Divide the class log-densities by one temperature, fitted on held-out rows.
    random_state : int, Generator, RandomState or None
        Seeds the k-means clustering that starts the components.
    max_em_steps : int
        The most EM steps. With 0 the components are the k-means clusters.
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
    >>> bg.BayesianMixtureClassifier(n_components=2).fit(X, y).predict(X[[0, 50, 100]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        n_components: int = 2,
        tail_df: float = np.inf,
        feature_transform: str | None = None,
        prior: str | NIW = "auto",
        class_prior: Any = None,
        calibrate: bool = True,
        random_state: Any = 0,
        max_em_steps: int = 100,
        dtype: Any = "float64",
        categorical_features: Any = "from_dtype",
        unlabeled_value: Any = None,
        isolated_values: str = "missing",
    ) -> None:
        self.n_components = n_components
        self.tail_df = tail_df
        self.feature_transform = feature_transform
        self.prior = prior
        self.class_prior = class_prior
        self.calibrate = calibrate
        self.random_state = random_state
        self.max_em_steps = max_em_steps
        self.dtype = dtype
        self.categorical_features = categorical_features
        self.unlabeled_value = unlabeled_value
        self.isolated_values = isolated_values

    def _fit_rows(
        self, settings: Settings, classes: Labels, table: Table, rows: LabeledRows
    ) -> FitResult:
        if not (isinstance(self.tail_df, Real) and self.tail_df > 0):
            raise ValueError(f"tail_df is {self.tail_df!r}. Pass a positive number, or np.inf.")
        if self.feature_transform not in (None, "asinh"):
            raise ValueError(
                f"feature_transform is {self.feature_transform!r}. Pass None or 'asinh'."
            )
        recipe = Recipe(
            validate_integer("n_components", self.n_components, 1),
            transform=self.feature_transform is not None,
            metrics=("diagonal", "pooled", "bimodal"),
            max_iterations=validate_integer("max_em_steps", self.max_em_steps, 0),
            seed=create_seed(self.random_state),
        )
        tail_df = float(self.tail_df) if np.isfinite(self.tail_df) else None
        return fit_mixture(settings, recipe, tail_df, classes, table, rows)

    @property
    def component_class_(self) -> Shaped[np.ndarray, " M"]:
        """The label of each component's class."""
        return self.classes_[self._result.best_member.component_classes]

    @property
    def component_weight_(self) -> Float[np.ndarray, " M"]:
        """Each component's probability within its class."""
        log_weight = self._result.best_member.discriminant.log_weight
        return np.ones(len(self.classes_)) if log_weight is None else np.exp(log_weight)
