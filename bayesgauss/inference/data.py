"""The input of the NumPyro models: a fit's prior and rows, in standardised units."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Integer, Shaped
from numpy.typing import ArrayLike

from bayesgauss.backend import (
    Array,
    Scalar,
    get_backend,
    is_jax_array,
    load_jax_backend,
    map_leaves,
    pytree,
    static,
)
from bayesgauss.core.conjugate import NIW, Posterior
from bayesgauss.core.discriminant import Discriminant, get_members
from bayesgauss.core.features import FeatureMap, find_levels, map_features
from bayesgauss.core.shrinkage import Shrinkage, compute_prior_target
from bayesgauss.core.statistics import ClassStatistics, compute_pooled_moments
from bayesgauss.core.structure import Matrices, Structured, get_diagonal
from bayesgauss.data.rows import LabeledRows, select_rows
from bayesgauss.data.schema import Schema
from bayesgauss.fitting.result import FitResult, get_fit_result
from bayesgauss.fitting.summaries.accumulate import accumulate_statistics, count_levels
from bayesgauss.inference.robust import fit_robust_model
from bayesgauss.inference.simplex import Simplex, Sizes, get_segment_indices
from bayesgauss.model.member import Member

MODEL_NAMES = ("conjugate", "hierarchical", "student_t")
_LATENT_SUBJECTS = {
    "component": "A mixture of components",
    "tail": "A fit with a finite tail_df",
    "label": "A fit with unlabelled rows",
    "missing": "A fit with missing values, or with isolated ones that it did not keep,",
}


@pytree
class RowBlocks:
    """Rows split into B equal blocks of one label each, and padded with weights of zero."""

    values: Float[Array, "B N D"]
    weight: Float[Array, "B N"]
    components: Integer[Array, "B P"]  # those that the label allows, padded with −1
    levels: Integer[Array, "B N J"] | None  # only of unlabelled rows; the others are counted
    max_missing: int = static()
    is_labeled: bool = static()


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """The names and rows that go into an ArviZ object."""

    classes: Shaped[np.ndarray, " K"]
    unlabeled_value: Any
    schema: Schema
    in_use: Bool[np.ndarray, " columns"]  # the numeric columns that are not constant
    features: FeatureMap | None
    rows: LabeledRows | None  # those of positive weight
    row_index: Shaped[np.ndarray, " N"] | None
    discriminant: Discriminant


@pytree
class ModelData(Structured):
    """The one argument of the NumPyro models; ``model_data`` builds it.

    Constant and categorical columns are left out. A value x of the others, after any transform, is
    held as (x − center) / unit.
    """

    prior: Posterior  # with counts of zero
    approximation: Posterior  # the exact posterior, where there is a closed form
    count: Float[Array, " K"]  # the total weight of each class's labelled rows
    level_count: Float[Array, "K L"] | None  # of the labelled rows
    expected_level_count: Float[Array, "K L"] | None  # of all rows
    statistics: ClassStatistics | None  # of the rows that are not in ``blocks``
    blocks: tuple[RowBlocks, ...]
    class_prior: Float[Array, " K"] | None
    tail_df: Scalar | None  # if it is finite and fixed
    center: Float[Array, " D"]
    unit: Float[Array, " D"]
    component_sizes: Sizes | None = static()  # for a mixture, the components in each class
    level_sizes: Sizes = static()  # the levels in each categorical column
    covariance_type: str = static()
    model: str = static()
    proper: bool = static()
    source: Source | None = static()

    @property
    def matrix_name(self) -> str:
        """The exported name of the class matrices: a Student-t's scale is not its covariance."""
        return "scale" if self.model == "student_t" or self.tail_df is not None else "covariance"

    @property
    def elements_per_draw(self) -> int:
        """The number of means, covariances and level probabilities in one draw."""
        level_count = len(self.count) * sum(self.level_sizes)
        return self.prior.scale.size + self.prior.mean.size + level_count

    @property
    def component_class(self) -> Integer[np.ndarray, " M"]:
        """The class index of each component."""
        return get_segment_indices(self.component_sizes or (1,) * len(self.count))

    @property
    def simplexes(self) -> dict[str, Simplex]:
        """The sites with Dirichlet priors, and their counts: expected ones if latent."""
        sites = {}
        count = self.approximation.count
        if self.class_prior is None:
            reduce_segments = get_backend(count).reduce_segments
            class_count = len(self.count)
            total = reduce_segments("sum", count, self.component_class, class_count)
            sites["class_probability"] = Simplex(total, (class_count,))
        if self.component_sizes is not None:
            sites["component_weight"] = Simplex(count, self.component_sizes)
        if self.level_sizes and self.expected_level_count is not None:
            sites["level_probability"] = Simplex(self.expected_level_count, self.level_sizes)
        return sites

    def standardise(self, X: ArrayLike) -> Float[Array, "*batch D"]:
        """Convert rows to the standardised units of the models.

        Parameters
        ----------
        X : array-like of shape (..., n_features)
            Values for all fitted columns, including constant ones, in the data's units.

        Returns
        -------
        array of shape (..., D)
            The standardised values of the numeric columns that are not constant.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> data = bg.inference.model_data(bg.BayesianGaussianClassifier().fit(X, y))
        >>> data.standardise(X[:2]).shape
        (2, 4)
        """
        assert self.source is not None
        values: Any = X if is_jax_array(X) else np.asarray(X, np.float64)
        if (features := self.source.features) is not None:
            rows = values.reshape(-1, values.shape[-1])
            values = map_features(features, rows)[0].reshape(values.shape)
        return _Units(self.source.in_use, self.center, self.unit).convert_points(values)


class _Units(NamedTuple):
    """Converts values in the data's units to standardised units."""

    in_use: Bool[np.ndarray, " columns"]
    center: Float[Array, " D"]
    unit: Float[Array, " D"]

    def convert_points(self, values: Float[Array, "*batch columns"]) -> Float[Array, "*batch D"]:
        return (values[..., self.in_use] - self.center) / self.unit

    def convert_matrices(self, stack: Matrices) -> Matrices:
        stack = stack[..., self.in_use] / self.unit
        return (
            (stack[:, self.in_use] / self.unit[:, None]) if stack.ndim == 3 else stack / self.unit
        )

    def convert_posterior(self, posterior: Posterior) -> Posterior:
        ignored = (~self.in_use).sum() if posterior.structure.dense else 0
        changes: dict[str, Any] = {
            "mean": self.convert_points(posterior.mean),
            "df": posterior.df - ignored,
            "scale": self.convert_matrices(posterior.scale),
            "active": self.in_use[self.in_use],
        }
        return dataclasses.replace(posterior, **changes)

    def convert_statistics(self, statistics: ClassStatistics) -> ClassStatistics:
        extreme = np.full(len(self.unit), np.inf)
        mean = np.where(statistics.count[:, None] > 0, self.convert_points(statistics.mean), 0)
        arrays: tuple = (
            statistics.count,
            mean,
            self.convert_matrices(statistics.scatter),
            -extreme,
            extreme,
        )
        return ClassStatistics(*arrays, statistics.covariance_type)  # type: ignore[call-arg]


def _compute_units(model: Member) -> _Units:
    posterior = model.posterior
    in_use = np.asarray(model.statistics.active)
    variance = get_diagonal(posterior.scale).sum(0)
    center = compute_pooled_moments(model.statistics).mean
    return _Units(in_use, center[in_use], np.sqrt(variance[in_use] / posterior.df.sum()))


def _convert_prior(prior: NIW, template: Posterior) -> Posterior:
    """Return a prior in the form of a posterior."""
    changes: dict[str, Any] = {
        "count": np.zeros_like(template.count),
        "mean": np.broadcast_to(prior.mean, template.mean.shape),
        "df": np.broadcast_to(prior.df, template.df.shape),
        "scale": np.broadcast_to(prior.scale, template.scale.shape),
    }
    return dataclasses.replace(template, **changes)


def _create_hyperprior(model: Member) -> NIW:
    """Return a weak prior to replace the automatic one: the hierarchical model infers pooling."""
    assert isinstance(model.prior, Shrinkage)
    structure = model.statistics.structure
    active = np.asarray(model.statistics.active)
    _, _, by_range, unit_weight = model.prior
    target = compute_prior_target(model.statistics, by_range, unit_weight).variance
    if structure.form == "scalar":
        target = np.full_like(target, target[active].mean())
    strength = structure.get_block_size(int(active.sum()))
    scale = strength * (np.diag(target) if structure.dense else target)
    return NIW(
        model.niw.mean,
        model.niw.kappa,
        structure.get_block_size(len(active)) + 1.0 + strength,
        scale,
    )


def create_row_blocks(
    rows: LabeledRows, levels: Integer[np.ndarray, "N J"] | None, component_sizes: Sizes
) -> RowBlocks:
    """Arrange standardised ``rows``, of which either all or none are labelled."""
    labels = np.unique(rows.labels)
    class_count = len(component_sizes)
    size = -(-len(rows.labels) // (4 * len(labels)))  # so that at most a fifth is padding
    index = np.concatenate(
        [
            np.pad(indices, (0, -len(indices) % size), constant_values=-1).reshape(-1, size)
            for indices in (np.flatnonzero(rows.labels == k) for k in labels)
        ]
    )
    is_row = index >= 0
    is_labeled = bool(labels[0] < class_count)
    # The label of an unlabelled row allows every component.
    starts = np.append(np.cumsum(component_sizes) - component_sizes, 0)[rows.labels[index[:, :1]]]
    sizes = np.append(component_sizes, sum(component_sizes))[rows.labels[index[:, :1]]]
    offsets = np.arange(sizes.max())
    return RowBlocks(
        values=np.where(is_row[..., None], rows.values[index], 0),
        weight=is_row * rows.weights[index],
        components=np.where(offsets < sizes, starts + offsets, -1).astype(np.int32),
        levels=None if is_labeled or levels is None else levels[index],
        max_missing=int(np.isnan(rows.values).sum(1).max()),
        is_labeled=is_labeled,
    )


def find_latent_rows(data: ModelData, rows: LabeledRows) -> Bool[np.ndarray, " N"]:
    """Return the mask of the standardised ``rows`` that have a latent variable."""
    is_gaussian = data.matrix_name == "covariance" and data.component_sizes is None
    return (rows.labels == len(data.count)) | np.isnan(rows.values).any(1) | (not is_gaussian)


def _add_rows(data: ModelData, source: Source, rows: LabeledRows) -> ModelData:
    """Replace expected statistics by the rows with latent variables, and statistics of the rest."""
    categorical = source.schema.features
    class_count = len(data.count)
    levels = None if categorical is None else find_levels(categorical, rows.values)
    standardized = rows._replace(values=data.standardise(rows.values))
    is_labeled = rows.labels < class_count
    is_complete = ~np.isnan(standardized.values).any(1)
    is_summarized = ~find_latent_rows(data, standardized)
    statistics = None
    if is_summarized.any() and len(data.unit):
        summarized = select_rows(standardized, np.flatnonzero(is_summarized))
        statistics = accumulate_statistics(summarized, class_count, data.covariance_type)
    group = np.where(is_summarized, -1, 2 * is_labeled + is_complete)
    blocks = tuple(
        create_row_blocks(
            select_rows(standardized, indices),
            None if levels is None else levels[indices],
            data.component_sizes or (1,) * class_count,
        )
        for indices in (np.flatnonzero(group == each) for each in np.unique(group[group >= 0]))
    )
    changes: dict[str, Any] = {
        "count": np.bincount(rows.labels, rows.weights, class_count)[:class_count],
        "level_count": count_levels(categorical, rows, class_count),
        "statistics": statistics,
        "blocks": blocks,
    }
    return dataclasses.replace(data, **changes)


def get_row_index(X: ArrayLike | None, row_count: int) -> Shaped[np.ndarray, " N"]:
    """Return the index of a pandas frame if it has one level, and else the row positions."""
    if isinstance(X, pd.DataFrame) and X.index.nlevels == 1:
        return X.index.to_numpy()
    return np.arange(row_count)


def describe_latent_variables(result: FitResult, model: str) -> str | None:
    """Return why the likelihood needs rows, as a sentence's subject; None if statistics suffice."""
    if model == "student_t":
        return "The student_t model"
    latent = result.best_member.latent
    return next((subject for name, subject in _LATENT_SUBJECTS.items() if name in latent), None)


def _read_training_rows(
    result: FitResult,
    X: ArrayLike | None,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    subject: str | None,
) -> LabeledRows | None:
    """Validate the rows. All of them are required if there is a ``subject`` that needs them."""
    if X is None and y is None and sample_weight is None and subject is None:
        return None
    if X is None or y is None:
        raise ValueError(
            f"{subject or 'The pointwise log-likelihood'} needs rows and labels, and a fit keeps "
            "none. Pass the training X and y, and sample_weight if the fit had one."
        )
    rows = result.validate_training_rows(result.read_labeled_rows(X, y, sample_weight))
    total = rows.weights.sum()
    expected = result.summary.statistics.count.sum()
    if not total or (subject and not np.isclose(total, expected, rtol=1e-6, atol=0)):
        raise ValueError(
            f"These are not the rows of the fit: their weights sum to {total:g}, expected "
            f"{expected:g}. Pass all of the X, y and sample_weight used in fit."
        )
    return rows


def _get_bayesian_model(result: FitResult) -> Member:
    """Return the model in dense form. Raise ``ValueError`` if it has no posterior to draw from."""
    if result.model.is_stack:
        raise ValueError(
            "An AutoGaussianClassifier stacks several models, so it has no posterior. Pass it "
            "to bayesgauss.uncertainty for intervals, or pass its best_estimator_."
        )
    if result.best_member.prior is None:
        raise ValueError("A GaussianClassifier has no posterior. Fit a BayesianGaussianClassifier.")
    model = result.best_member.to_dense()
    if model.statistics.active.any():
        return model
    if model.level_count is None:
        raise ValueError(
            "Every column is constant, so there is nothing to draw. Add one that varies."
        )
    # With categorical columns alone, the Gaussians have no features and their prior no effect.
    zeros = np.zeros_like(model.statistics.mean)
    statistics = dataclasses.replace(model.statistics, scatter=zeros, covariance_type="diag")  # type: ignore[call-arg]
    return model.copy_with(statistics=statistics, prior=NIW(zeros[0], 1.0, 1.0, zeros[0] + 1))


def model_data(
    estimator: Any,
    X: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    model: str = "conjugate",
) -> ModelData:
    """Prepare the argument of a NumPyro model from a fitted Bayesian classifier.

    Parameters
    ----------
    estimator : BayesianGaussianClassifier or BayesianMixtureClassifier
        The fitted classifier.
    X, y, sample_weight : array-like, optional
        The training rows. They are required by the Student-t model, and if the fit had components,
        a finite ``tail_df``, missing values or unlabelled rows. The index of a pandas ``X`` becomes
        the ``row`` coordinate of the exported posterior.
    model : {"conjugate", "hierarchical", "student_t"}
        The model that will be run.

    Returns
    -------
    ModelData
        The prior and the sufficient statistics or rows, in standardised units.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> data = bg.inference.model_data(bg.BayesianGaussianClassifier().fit(X, y))
    >>> data.count.tolist()
    [50.0, 50.0, 50.0]
    """
    data = create_model_data(get_fit_result(estimator), X, y, sample_weight, model)
    load_jax_backend()  # the result is a pytree
    return data


def create_model_data(
    result: FitResult,
    X: ArrayLike | None,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    model: str,
) -> ModelData:
    """Implement ``model_data``, without importing JAX."""
    fraction = 1 / result.summary.design_effect  # what a row of a group is worth
    fitted = fit = _get_bayesian_model(result).scale_weight(fraction)
    if model not in MODEL_NAMES:
        raise ValueError(f"model is {model!r}. Choose one of {list(MODEL_NAMES)}.")
    if model != "conjugate" and not fitted.has_proper_prior:
        raise ValueError(
            f"The {model} model needs a proper prior. Give the prior kappa > 0, enough df and a "
            "positive definite scale, or use prior='auto'."
        )
    if model != "conjugate" and not fitted.statistics.active.any():
        raise ValueError(f"The {model} model needs a numeric column that varies. Omit model.")
    subject = describe_latent_variables(result, model)
    rows = _read_training_rows(result, X, y, sample_weight, subject)
    row_index = None
    if rows is not None:
        row_index = get_row_index(X, len(rows.labels))
        if not rows.weights.all():
            indices = np.flatnonzero(rows.weights)
            rows = select_rows(rows, indices)
            row_index = row_index[indices]
        if model == "student_t" and not fitted.latent & {"component", "tail"}:
            fit = fit_robust_model(
                fitted, fitted.map_to_features(rows._replace(weight=fraction * rows.weights))
            )

    units = _compute_units(fit)
    classes = fitted.component_class
    initial = prior = units.convert_posterior(_convert_prior(fit.niw, fit.posterior))
    approximation = units.convert_posterior(fit.posterior)
    if model == "hierarchical":  # the model adds its inferred df and scale to those of the rows
        increment = approximation.df - initial.df, approximation.scale - initial.scale
        approximation = dataclasses.replace(approximation, df=increment[0], scale=increment[1])
        if isinstance(fit.prior, Shrinkage):
            prior = units.convert_posterior(_convert_prior(_create_hyperprior(fit), fit.posterior))
    source = Source(
        result.classes,
        result.unlabeled_value,
        result.schema,
        units.in_use,
        fitted.features,
        rows,
        row_index,
        get_members(result.model.discriminant)[0],
    )
    data = ModelData(
        prior=prior,
        approximation=approximation,
        count=fraction * result.model.class_weight,
        level_count=fitted.level_count,
        expected_level_count=fitted.level_count,
        statistics=units.convert_statistics(fitted.statistics),
        blocks=(),
        class_prior=np.ones(1) if len(result.classes) == 1 else result.model.class_prior,
        tail_df=None if model == "student_t" else fitted.tail_df,
        center=units.center,
        unit=units.unit,
        component_sizes=None if classes is None else tuple(np.bincount(classes).tolist()),
        level_sizes=() if fitted.features is None else tuple(fitted.features.sizes.tolist()),
        covariance_type=fitted.statistics.covariance_type,
        model=model,
        proper=fitted.has_proper_prior,
        source=source,
    )
    if rows is not None and subject:
        data = _add_rows(data, source, rows._replace(weight=fraction * rows.weights))
    # JAX caches the float32 cast of an array, so it must receive copies of the estimator's arrays.
    return map_leaves(np.array, data)
