"""Point estimates beside the posterior predictive, on held-out rows."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
from jaxtyping import Float, Integer
from sklearn import get_config
from sklearn.base import clone
from sklearn.model_selection import PredefinedSplit, StratifiedGroupKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from bayesgauss.backend.compilation import copy_to_host
from bayesgauss.core.conjugate import NIW
from bayesgauss.core.structure import STRUCTURES, get_structure
from bayesgauss.data.arguments import validate_boolean
from bayesgauss.data.labels import Labels, assign_folds, label_rows, merge_classes
from bayesgauss.data.priors import validate_niw, validate_prior_columns
from bayesgauss.data.rows import LabeledRows, count_missing_values, find_observed_extremes
from bayesgauss.data.schema import Table
from bayesgauss.data.tables import decode_table, read_table, read_training_table
from bayesgauss.estimators.automatic import AutoGaussianClassifier
from bayesgauss.estimators.base import BaseClassifier
from bayesgauss.estimators.bayesian import BayesianGaussianClassifier
from bayesgauss.estimators.maximum_likelihood import GaussianClassifier
from bayesgauss.estimators.streaming import StreamingClassifier
from bayesgauss.evaluation.metrics import (
    RowTerms,
    estimate_means,
    find_clusters,
    score_decisions,
    score_probabilities,
)
from bayesgauss.execution.progress import track_progress
from bayesgauss.fitting.conjugate import calibrate_result
from bayesgauss.fitting.result import get_fit_result
from bayesgauss.fitting.summaries.isolated import find_isolated_values, warn_of_isolated_values

_REFIT_FOLD_COUNT = 10
_BAYESIAN_METHODS = ("mode", "predictive", "calibrated")
_PAIRED_SCORES = ("error", "log_loss", "brier", "balanced_accuracy", "auc")


def _add_standard_errors(*names: str) -> list[str]:
    return [name + suffix for name in names for suffix in ("", "_se")]


def _list_columns(suffix: str) -> list[str]:
    return [
        *_add_standard_errors("error", "log_loss", "brier", "calibration_error"),
        *("log_evidence", f"disagrees_with_{suffix}", "held_out"),
        *_add_standard_errors("balanced_accuracy", "auc"),
        *_add_standard_errors(*(f"{name}_minus_{suffix}" for name in _PAIRED_SCORES)),
    ]


type _RowKey = tuple[str, str]  # covariance and method
type _Fold = tuple[
    Integer[np.ndarray, " n"], Integer[np.ndarray, " m"]
]  # training and test indices


class _Scores(NamedTuple):
    """One model's held-out results, in the order of the rows."""

    predicted: Integer[np.ndarray, " n"]
    terms: RowTerms
    clusters: Integer[np.ndarray, " n"]
    scheme: str


def compare(
    X: Any,
    y: Any,
    *,
    test: tuple[Any, Any] | None = None,
    cv: Any = None,
    groups: Any = None,
    extra: Mapping[str, Any] | None = None,
    auto: bool = False,
    reference: tuple[str, str] | None = None,
    covariance_types: Sequence[str] = tuple(STRUCTURES),
    prior: str | NIW = "auto",
    class_prior: Any = None,
    categorical_features: Any = "from_dtype",
    isolated_values: str = "missing",
) -> pd.DataFrame:
    """Score maximum likelihood, the posterior mode and the predictive, plain and calibrated.

    Parameters
    ----------
    X, y
        Training rows and labels. They are scored by leave-one-out, in closed form, unless
        ``test``, ``cv`` or ``groups`` is given.
    test : (X_test, y_test), optional
    cv : int, scikit-learn splitter or iterable of splits, optional
        Every fold repeats the prior search and the calibration.
    groups : (N,), optional
        Rows that are not independent. Folds keep each group together (five folds by default), and
        a classifier whose ``fit`` takes ``groups`` gets them.
    extra : mapping of name to scikit-learn classifier, optional
        Further rows of the table. In place of leave-one-out they are refitted in 10 shuffled folds,
        except for ``GaussianClassifier`` and ``BayesianGaussianClassifier``.
    auto : bool
        Add ``AutoGaussianClassifier``, as the row ("auto", "stack"). It is refitted likewise.
    reference : (covariance, method), optional
        The row that paired differences subtract, such as ``("tied", "predictive")`` or
        ``("other", name)``. Their columns then end in ``_reference`` in place of ``_ml``.
    covariance_types : sequence of {"full", "tied", "diag", "spherical"}
    prior, class_prior, categorical_features, isolated_values
        As for ``BayesianGaussianClassifier``.

    Returns
    -------
    DataFrame
        Indexed by (covariance, method). It has ``error``, ``log_loss``, ``brier``,
        ``calibration_error``, ``balanced_accuracy`` and ``auc``, and for all but the calibration
        error a paired difference such as ``error_minus_ml``, each with its standard error
        (``_se``); ``log_evidence``; ``disagrees_with_ml``, the fraction of rows with another
        label; and ``held_out``, the scheme. ML is maximum likelihood of the same covariance type,
        or of the first type for the other rows. A model that refuses the data gets a row of NaN,
        and a warning gives the reason.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> table = bg.compare(*load_iris(return_X_y=True), covariance_types=["tied"])
    >>> float(table.loc[("tied", "ML"), "error"])
    0.02
    """
    types = [covariance_types] if isinstance(covariance_types, str) else list(covariance_types)
    _validate_request(types, test, cv, extra)
    validate_boolean("auto", auto)
    keys = [
        (name, method) for name in dict.fromkeys(types) for method in ("ML", *_BAYESIAN_METHODS)
    ]
    keys += [("auto", "stack")] * auto + [("other", name) for name in extra or {}]
    if reference is not None and not (isinstance(reference, tuple) and reference in keys):
        raise ValueError(f"reference is {reference!r}. Choose one of the table's rows: {keys}.")
    table = read_training_table(X, categorical_features)
    table = table._replace(values=copy_to_host(table.values))
    settings = BayesianGaussianClassifier(
        prior=prior, isolated_values=isolated_values
    ).read_settings()
    if isinstance(settings.prior, NIW):
        validate_prior_columns(prior, table.schema.columns)
        for covariance_type in types:
            validate_niw(prior, table.schema.feature_count, STRUCTURES[covariance_type])  # type: ignore[arg-type]
    experiment = _Experiment(table, X, y, test, cv, groups)
    if not settings.keeps_isolated_values:
        extremes = find_observed_extremes(experiment.rows, table.schema)
        isolated = find_isolated_values(experiment.rows, *extremes)
        warn_of_isolated_values(table.schema, isolated, is_row_omitted=False)
    # All rows decide which columns are categorical, so that every fold agrees.
    is_categorical = table.schema.is_categorical.tolist()
    shared = {
        "class_prior": class_prior,
        "categorical_features": is_categorical,
        "isolated_values": isolated_values,
    }
    scores: dict[_RowKey, _Scores] = {}
    log_evidences: dict[_RowKey, float] = {}
    failures: list[tuple[str, ValueError]] = []

    def add_rows(group: str, methods: Sequence[str], classifier: Any) -> None:
        try:
            all_scores, log_evidence = experiment.evaluate(classifier, methods)
        except ValueError as error:
            if group == "other" or reference in [(group, method) for method in methods]:
                raise
            failures.append((f"{group} ({', '.join(methods)})", error))
            return
        for method, method_scores in zip(methods, all_scores, strict=True):
            scores[group, method] = method_scores
        if methods is _BAYESIAN_METHODS:
            log_evidences[group, "predictive"] = log_evidence

    for name in types:
        add_rows(name, ["ML"], GaussianClassifier(name, **shared))
        add_rows(name, _BAYESIAN_METHODS, BayesianGaussianClassifier(name, prior, **shared))
    if auto:
        add_rows("auto", ["stack"], AutoGaussianClassifier(**shared))
    if not scores:
        raise failures[0][1]
    for description, error in failures:
        warnings.warn(f"compare could not fit {description}. {error}", stacklevel=2)
    for name, classifier in (extra or {}).items():
        if isinstance(classifier, BaseClassifier) and isinstance(
            classifier.categorical_features, str
        ):
            classifier = clone(classifier).set_params(categorical_features=is_categorical)
        add_rows("other", [name], classifier)
    comparison = _tabulate_scores(keys, scores, reference)
    return comparison.assign(log_evidence=[log_evidences.get(key, np.nan) for key in keys])


def _tabulate_scores(
    keys: list[_RowKey], scores: dict[_RowKey, _Scores], reference: _RowKey | None
) -> pd.DataFrame:
    suffix = "ml" if reference is None else "reference"
    first_type = next(
        (name for name, _ in keys if name in STRUCTURES and (name, "ML") in scores), ""
    )
    records = []
    for key in keys:
        if key not in scores:
            records.append({"held_out": "not fitted"})
            continue
        baseline = scores.get(reference or (key[0] if key[0] in STRUCTURES else first_type, "ML"))
        records.append(_summarize_scores(scores[key], baseline, suffix))
    index = pd.MultiIndex.from_tuples(keys, names=["covariance", "method"])
    return pd.DataFrame(records, index, _list_columns(suffix))


def _validate_request(types: list[str], test: Any, cv: Any, extra: Any) -> None:
    if not types:
        raise ValueError(f"covariance_types is empty. Choose from {list(STRUCTURES)}.")
    for covariance_type in types:
        get_structure(covariance_type)
    if test is not None and cv is not None:
        raise ValueError("Both test and cv were given. Pass one, or neither for leave-one-out.")
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        raise ValueError("test must be a pair. Pass test=(X_test, y_test).")
    if extra is not None and not isinstance(extra, Mapping):
        raise ValueError("extra must name its classifiers. Pass extra={'name': classifier}.")


class _Experiment:
    """The rows and the splits on which every classifier is scored."""

    def __init__(self, table: Table, X: Any, y: Any, test: Any, cv: Any, groups: Any) -> None:
        classes, rows = label_rows(table, X, y, None, groups)
        count_missing_values(table)  # names an infinity by its row in X, not in a fold
        self.rows = rows
        self.groups = None if groups is None else np.asarray(copy_to_host(groups))
        # Frames stay as they are, for the pipelines that select columns by name.
        self.X = decode_table(table) if table.schema.columns is None else X
        self.y = classes[rows.labels]
        self.X_test = None if test is None else copy_to_host(test[0])
        self.folds: list[_Fold] | None = None
        self.classes = classes
        self.scheme = "leave-one-out"
        if test is not None:
            test_table = read_table(self.X_test, table.schema, "compare")
            classes, rows = label_rows(test_table, *test)
            if not len(rows.labels):
                raise ValueError("test has no rows. Pass at least one.")
            count_missing_values(test_table)
            self.classes = merge_classes(self.classes, classes)
            self.scheme = "test set"
        elif cv is not None or groups is not None:
            self.folds = _create_folds(rows, self.y, cv, self.groups)
            by_group = groups is not None and all(
                not set(self.groups[train]) & set(self.groups[held_out])  # type: ignore[index]
                for train, held_out in self.folds
            )
            self.scheme = f"{len(self.folds)}-fold" + " by group" * by_group
        self.labels = np.searchsorted(self.classes, classes)[rows.labels]
        self.clusters = find_clusters(rows, table.schema)

    def _fit_all_rows(self, classifier: Any) -> Any:
        return _fit_copy(classifier, self.X, self.y, self.groups)

    def _fit_splits(self, classifier: Any, folds: list[_Fold] | None) -> Iterator[tuple]:
        """Yield each fitted model, its test rows (None for leave-one-out) and their indices."""
        if folds is None:
            yield self._fit_all_rows(classifier), self.X_test, np.arange(len(self.labels))
        for train, test in track_progress(folds or [], "Folds"):
            groups = None if self.groups is None else self.groups[train]
            try:
                model = _fit_copy(classifier, _take_rows(self.X, train), self.y[train], groups)
            except ValueError:
                self._fit_all_rows(classifier)  # which names a faulty row by its index in X
                raise
            yield model, _take_rows(self.X, test), test

    def evaluate(self, classifier: Any, methods: Sequence[str]) -> tuple[list[_Scores], float]:
        """Score a classifier, or else its Bayesian variants and then also return its evidence."""
        folds = self.folds
        scheme = self.scheme
        has_variants = methods is _BAYESIAN_METHODS
        # A mixture or a stack has no closed form, and these folds also repeat its tuning.
        if scheme == "leave-one-out" and not isinstance(classifier, StreamingClassifier):
            assignment = assign_folds(self.clusters, self.labels, _REFIT_FOLD_COUNT)
            folds = list(PredefinedSplit(assignment).split())
            scheme = f"{len(folds)}-fold"
        indices = []
        predictions = []
        for model, X_test, test_indices in self._fit_splits(classifier, folds):
            variants = (
                [model.posterior_mode(), model, _calibrate(model)] if has_variants else [model]
            )
            predictions.append([self._predict_split(each, X_test) for each in variants])
            indices.append(test_indices)
        log_evidence = np.nan
        if has_variants:
            model = model if folds is None else self._fit_all_rows(classifier)
            log_evidence = model.log_evidence_
        return [
            self._score_predictions(np.concatenate(indices), np.concatenate(parts), scheme)
            for parts in zip(*predictions, strict=True)
        ], log_evidence

    def _predict_split(self, model: Any, X_test: Any) -> np.ndarray:
        """Return held-out probabilities, or class indices if the model has none."""
        if not hasattr(model, "predict_proba"):
            return np.searchsorted(self.classes, model.predict(X_test))
        fitted = model.loo_proba(self.X, self.y) if X_test is None else model.predict_proba(X_test)
        proba = np.zeros((len(fitted), len(self.classes)))  # a fold may lack a class
        proba[:, np.searchsorted(self.classes, model.classes_)] = fitted
        return proba

    def _score_predictions(
        self,
        indices: Integer[np.ndarray, " n"],
        predictions: Float[np.ndarray, "n K"] | Integer[np.ndarray, " n"],
        scheme: str,
    ) -> _Scores:
        # Sorted by row, the terms of two models pair up whether or not they shared their folds.
        order = np.argsort(indices, kind="stable")
        indices = indices[order]
        predictions = predictions[order]
        labels = self.labels[indices]
        has_proba = predictions.ndim == 2
        predicted = predictions.argmax(1) if has_proba else predictions
        terms = score_decisions(predicted, labels)
        terms |= score_probabilities(predictions, labels) if has_proba else {}
        return _Scores(predicted, terms, self.clusters[indices], scheme)


def _summarize_scores(scores: _Scores, baseline: _Scores | None, suffix: str) -> dict[str, Any]:
    terms = dict(scores.terms)
    disagreement = np.nan
    if baseline is not None:
        disagreement = np.mean(scores.predicted != baseline.predicted)
        for name in terms.keys() & baseline.terms.keys() & set(_PAIRED_SCORES):
            terms[f"{name}_minus_{suffix}"] = terms[name] - baseline.terms[name]
    estimates = estimate_means(terms, scores.clusters)
    return estimates | {f"disagrees_with_{suffix}": disagreement, "held_out": scores.scheme}


def _take_rows(X: Any, indices: Integer[np.ndarray, " n"]) -> Any:
    if isinstance(X, np.ndarray):
        return X[indices]
    return (
        X.iloc[indices] if isinstance(X, pd.DataFrame) else nw.from_native(X)[indices].to_native()
    )


def _create_folds(rows: LabeledRows, y: Labels, cv: Any, groups: np.ndarray | None) -> list[_Fold]:
    if cv is None and rows.groups is not None:
        return list(PredefinedSplit(assign_folds(rows.groups, rows.labels)).split())
    if isinstance(cv, Integral) and groups is not None:
        cv = StratifiedGroupKFold(cv)
    splits = check_cv(cv, y, classifier=True).split(rows.values, y, groups)
    indices = np.arange(len(y))
    if not (folds := [(indices[train], indices[test]) for train, test in splits]):
        raise ValueError(
            "cv gave no splits. Pass a number of folds, a splitter or a list of splits."
        )
    return folds


def _find_groups_parameter(classifier: Any) -> str | None:
    """Return the name under which the classifier's ``fit`` takes groups, if it does."""
    if isinstance(classifier, Pipeline):
        if get_config()["enable_metadata_routing"]:
            is_requested = classifier.get_metadata_routing().consumes("fit", ["groups"])
            return "groups" if is_requested else None
        step_name, last_step = classifier.steps[-1]
        name = _find_groups_parameter(last_step)
        return name and f"{step_name}__{name}"
    return "groups" if has_fit_parameter(classifier, "groups") else None


def _fit_copy(classifier: Any, X: Any, y: Labels, groups: np.ndarray | None) -> Any:
    has_groups = groups is not None and len(pd.unique(groups)) > 1
    name = _find_groups_parameter(classifier) if has_groups else None
    with warnings.catch_warnings():  # they were reported once, by their rows in X
        warnings.filterwarnings("ignore", ".*isolated_values='keep'")
        return clone(classifier).fit(X, y, **{name: groups} if name else {})


def _calibrate(model: BayesianGaussianClassifier) -> BayesianGaussianClassifier:
    """Return what ``calibrate=True`` would have fitted, without repeating the prior search."""
    calibrated = copy.copy(model).set_params(calibrate=True)
    calibrated.fit_result_ = calibrate_result(get_fit_result(model))
    return calibrated
