"""Forward feature selection, as a scikit-learn selector."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import narwhals as nw
import numpy as np
import pandas as pd
from jaxtyping import Bool
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.data.arguments import validate_integer
from bayesgauss.data.labels import label_rows
from bayesgauss.data.limits import validate_magnitudes
from bayesgauss.data.rows import LabeledRows, count_missing_values, find_observed_extremes
from bayesgauss.data.schema import Schema, Table
from bayesgauss.data.tables import mask_isolated_values, read_training_table
from bayesgauss.estimators.maximum_likelihood import GaussianClassifier
from bayesgauss.evaluation.selection_path import compute_path
from bayesgauss.fitting.summaries.isolated import (
    add_to_schema,
    find_isolated_values,
    warn_of_isolated_values,
)


class FeatureSelector(SelectorMixin, BaseEstimator):
    """Select a small panel of features, adding at each step the one that most lowers Wilks' lambda.

    The path is scored by linear discriminant analysis in 10 folds, each of which repeats the
    selection. Wilks' lambda measures differences of class means, not of variances.

    Parameters
    ----------
    n_features : int or "auto"
        The size of the panel. "auto" takes the smallest whose held-out error is within one
        standard error of the lowest.
    max_features : int
        The number of steps that "auto" examines.
    categorical_features, isolated_values
        As for ``BayesianGaussianClassifier``. A categorical column is one feature.

    Attributes
    ----------
    path_ : DataFrame
        A row for each step, indexed by the size of the panel. ``feature`` is the name or index of
        the column added. ``error`` and ``log_loss`` are held-out scores of selecting that many
        features, each with its standard error (``_se``).
    n_features_ : int
        The size of the panel, which is the first ``n_features_`` rows of ``path_``.
    support_ : (D,) of bool
        Whether each column is in the panel.
    is_categorical_ : (D,) of bool
        Whether each column is categorical.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True, as_frame=True)
    >>> bg.FeatureSelector(n_features=3).fit(X, y).path_["feature"].tolist()
    ['flavanoids', 'color_intensity', 'proline']
    """

    # Unless requested, routed groups go to the splitter alone, and raise no error here.
    __metadata_request__fit: ClassVar = {"groups": False}

    def __init__(
        self,
        n_features: int | str = "auto",
        *,
        max_features: int = 30,
        categorical_features: Any = "from_dtype",
        isolated_values: str = "missing",
    ) -> None:
        self.n_features = n_features
        self.max_features = max_features
        self.categorical_features = categorical_features
        self.isolated_values = isolated_values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Select the features, and score every step.

        Parameters
        ----------
        X : array or data frame, (N, D)
            NaN marks a missing value.
        y : (N,)
            Labels.
        groups : (N,), optional
            Rows that are not independent, such as those of one subject. They are held out
            together, and count as one in the standard errors.

        Returns
        -------
        The selector. It is unchanged if the call raises.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bg.FeatureSelector(n_features=2).fit(X, y).get_support(indices=True).tolist()
        [1, 2]
        """
        rows, schema = self._read_rows(X, y, groups)
        order, path = compute_path(rows, schema, self._count_steps(schema.feature_count))
        names = schema.columns or range(schema.feature_count)
        path.insert(0, "feature", [names[index] for index in order])
        validate_data(self, X, skip_check_array=True)
        self.is_categorical_ = schema.is_categorical
        self.path_ = path
        self.n_features_ = _choose_panel_size(path) if self.n_features == "auto" else len(path)
        self.support_ = np.isin(np.arange(schema.feature_count), order[: self.n_features_])
        return self

    def transform(self, X: Any) -> Any:
        """Return the selected columns, in their order in ``X``.

        Parameters
        ----------
        X : array or data frame, (N, D)

        Returns
        -------
        array or data frame, (N, n_features_)
            A frame with categorical columns stays a frame, with its dtypes. Otherwise the result
            is an array, unless ``set_output`` asks for a frame.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> bg.FeatureSelector(n_features=2).fit(X, y).transform(X).shape
        (150, 2)
        """
        indices = self.get_support(indices=True)
        frame = nw.from_native(X, pass_through=True)
        if not (self.is_categorical_.any() and isinstance(frame, nw.DataFrame)):
            return super().transform(X)
        validate_data(self, X, skip_check_array=True, reset=False)
        return frame[:, indices.tolist()].to_native()

    def _get_support_mask(self) -> Bool[np.ndarray, " D"]:
        check_is_fitted(self)
        return self.support_

    def _count_steps(self, feature_count: int) -> int:
        max_features = validate_integer("max_features", self.max_features, 1)
        if self.n_features == "auto":
            return min(max_features, feature_count)
        if isinstance(self.n_features, str):
            raise ValueError(f"n_features is {self.n_features!r}. Pass 'auto' or an integer.")
        step_count = validate_integer("n_features", self.n_features, 1)
        if step_count > feature_count:
            raise ValueError(
                f"n_features is {step_count}, but X has {feature_count} feature(s). Pass at most "
                f"{feature_count}, or 'auto'."
            )
        return step_count

    def _read_rows(self, X: Any, y: Any, groups: Any) -> tuple[LabeledRows, Schema]:
        """Return validated rows in float64 on the host, with NaN for the isolated values."""
        settings = GaussianClassifier(isolated_values=self.isolated_values).read_settings()
        values, schema = read_training_table(X, self.categorical_features)
        table = Table(np.asarray(copy_to_host(values), np.float64), schema)
        classes, rows = label_rows(table, X, y, None, groups)
        if len(classes) < 2:
            raise ValueError("y has one class, so no feature separates it. Pass two or more.")
        count_missing_values(table)  # raises for an infinity
        extremes = find_observed_extremes(rows, schema)
        validate_magnitudes(*extremes, schema)
        if settings.keeps_isolated_values:
            return rows, schema
        isolated = find_isolated_values(rows, *extremes)
        warn_of_isolated_values(schema, isolated, is_row_omitted=False)
        masked = mask_isolated_values(table._replace(schema=add_to_schema(schema, isolated)))
        return rows._replace(values=masked.values), schema


def compute_error_threshold(path: pd.DataFrame) -> float:
    """Return the lowest error of ``path`` plus its standard error."""
    best = path.loc[path["error"].idxmin()]
    return best["error"] + best["error_se"]


def _choose_panel_size(path: pd.DataFrame) -> int:
    return int((path["error"] <= compute_error_threshold(path)).idxmax())
