"""An estimator's fitted state, and the attributes that show it."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from bayesgauss.backend import load_jax_backend, map_leaves
from bayesgauss.core.discriminant import Discriminant, StackedDiscriminant
from bayesgauss.fitting.result import FitResult, get_fit_result


class FittedAttributes:
    fit_result_: FitResult

    def __sklearn_is_fitted__(self) -> bool:
        return "fit_result_" in vars(self)

    @property
    def _result(self) -> FitResult:
        return get_fit_result(self)

    @property
    def classes_(self) -> Shaped[np.ndarray, "K"]:
        """The sorted labels."""
        return self._result.classes.copy()

    @property
    def n_features_in_(self) -> int:
        """The number of columns."""
        return self._result.schema.feature_count

    @property
    def feature_names_in_(self) -> Shaped[np.ndarray, "D"]:
        """The column names, if they are all text."""
        columns = self._result.schema.columns
        if columns is None or not all(isinstance(name, str) for name in columns):
            raise AttributeError("This model was fitted without text column names.")
        return np.array(columns, object)

    @property
    def is_categorical_(self) -> Bool[np.ndarray, "D"]:
        """Which columns are categorical."""
        return self._result.schema.is_categorical

    @property
    def categories_(self) -> list[Shaped[np.ndarray, "L"]]:
        """The levels of each categorical column. The pure functions take indices into them."""
        levels = self._result.schema.levels
        return [np.fromiter(levels[index], object) for index in sorted(levels)]

    @property
    def class_count_(self) -> Float[np.ndarray, "K"]:
        """The total weight of each class."""
        return self._result.summary.statistics.count.copy()

    @property
    def ignored_features_(self) -> Int[np.ndarray, "..."]:
        """The indices of the numeric columns that were constant in training."""
        return np.flatnonzero(~self._result.summary.statistics.active & ~self.is_categorical_)

    @property
    def discriminant_(self) -> Discriminant | StackedDiscriminant:
        """The model as a pytree of NumPy arrays, for ``bayesgauss.predict_proba`` and the like."""
        discriminant = self._result.model.discriminant
        load_jax_backend()
        return map_leaves(np.array, discriminant)

    @property
    def class_prior_(self) -> Float[np.ndarray, "K"]:
        """The class probabilities."""
        return np.exp(self._result.model.discriminant.log_prior)


class ComponentAttributes(FittedAttributes):
    """The attributes of one generative model. They are zero for a categorical column."""

    @property
    def means_(self) -> Float[np.ndarray, "M D"]:
        """The mean of each class, or of each component of a mixture after any transform."""
        return self._result.best_member.posterior.mean.copy()

    @property
    def covariances_(self) -> Float[np.ndarray, "..."]:
        """(M, D, D) if full, (D, D) if tied, (M, D) if diag and (M,) if spherical."""
        return self._reduce_by_type(self._result.best_member.covariances)

    def _reduce_by_type(self, stack: np.ndarray) -> np.ndarray:
        structure = self._result.best_member.statistics.structure
        return (
            stack[0] if structure.shared else stack.max(1) if structure.form == "scalar" else stack
        )
