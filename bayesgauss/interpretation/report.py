"""The tables of ``summary()``, and their text and HTML forms."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from bayesgauss.core.features import sum_by_column
from bayesgauss.core.shrinkage import Shrinkage
from bayesgauss.decisions.record import find_absent_classes
from bayesgauss.fitting.held_out.record import MAX_CONFUSION_CLASSES, HeldOutRecord
from bayesgauss.fitting.result import FitResult
from bayesgauss.interpretation.canonical import get_canonical_axes
from bayesgauss.interpretation.class_metrics import (
    CONFIDENCE_LEVEL,
    Interval,
    estimate_class_metrics,
)
from bayesgauss.interpretation.significance import (
    NotApplicableError,
    Significance,
    compute_bic,
    compute_box_m,
    compute_wilks_lambda,
)

_METHOD_NAMES = {
    "likelihood": "maximum likelihood",
    "mode": "posterior mode (MAP)",
    "predictive": "posterior predictive",
}
_TITLES = {
    "model": "Model",
    "candidates": "Candidates",
    "classes": "Classes",
    "class_metrics": f"Held-out metrics by class, with {CONFIDENCE_LEVEL:.0%} confidence intervals",
    "class_means": "Class means",
    "level_frequencies": "Level frequencies",
    "confusion_matrix": "Held-out confusion matrix",
    "canonical_axes": "Canonical axes",
    "structure_matrix": "Structure matrix (pooled within-class correlations with the axes)",
    "tests": "Tests of equal means (Wilks) and equal covariances (Box)",
}
_MAX_PRINTED_ROWS = 60
_MAX_PRINTED_COLUMNS = 30


def _format_number(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def _get_render_options(name: str, table: pd.DataFrame) -> dict[str, Any]:
    return {
        "header": name != "model",
        "na_rep": "",
        "float_format": _format_number,
        "max_rows": _MAX_PRINTED_ROWS,
        "max_cols": _MAX_PRINTED_COLUMNS,
        "show_dimensions": "truncate",
    }


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ModelSummary:
    """What ``summary()`` returns. It prints as text, and as HTML in a notebook.

    Each table is a data frame, or None where it does not apply.

    Attributes
    ----------
    title : str
    model : DataFrame
        One ``value`` for each setting, choice of prior and measure of fit, such as ``"bic"``.
    candidates : DataFrame or None
        The candidates of a stack.
    classes : DataFrame
        Each class's ``count`` and ``prior``, and its held-out ``sensitivity`` and ``specificity``.
    class_metrics : DataFrame or None
        By (class, metric), the held-out ``estimate`` and its 95% limits ``lower`` and ``upper``.
        The metrics are ``"sensitivity"``, ``"specificity"``, the predictive values ``"ppv"`` and
        ``"npv"`` under the class priors in use, and ``"auc"``.
    class_means : DataFrame or None
        By class and numeric feature, in the data's units.
    level_frequencies : DataFrame or None
        By (feature, level) and class, among the observed values.
    confusion_matrix : DataFrame or None
        Held-out rows, by true class and predicted class.
    canonical_axes : DataFrame or None
        Each axis's ``eigenvalue``, ``proportion_of_trace`` and ``canonical_correlation``.
    structure_matrix : DataFrame or None
        By numeric feature and canonical axis, their pooled within-class correlation.
    tests : DataFrame or None
        The rows ``"wilks_lambda"`` and ``"box_m"``.
    notes : tuple of str
        What is omitted or approximate, and why.
    """

    title: str
    model: pd.DataFrame
    candidates: pd.DataFrame | None
    classes: pd.DataFrame
    class_metrics: pd.DataFrame | None
    class_means: pd.DataFrame | None
    level_frequencies: pd.DataFrame | None
    confusion_matrix: pd.DataFrame | None
    canonical_axes: pd.DataFrame | None
    structure_matrix: pd.DataFrame | None
    tests: pd.DataFrame | None
    notes: tuple[str, ...]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that apply, by attribute name."""
        return {name: table for name in _TITLES if (table := getattr(self, name)) is not None}

    def __repr__(self) -> str:
        sections = []
        for name, table in self.tables.items():
            line_width = None if name == "model" else 100
            text = table.to_string(line_width=line_width, **_get_render_options(name, table))
            sections.append((_TITLES[name], text))
        sections += [("Notes", "\n".join(self.notes))] * bool(self.notes)
        parts = (f"{title}\n{'-' * len(title)}\n{text}" for title, text in sections)
        lines = "\n\n".join([self.title, *parts]).splitlines()
        return "\n".join(line.rstrip() for line in lines)

    def to_html(self) -> str:
        """Return an HTML fragment, in which labels and column names are escaped."""
        parts = [f"<h3>{html.escape(self.title)}</h3>"]
        for name, table in self.tables.items():
            parts += [
                f"<h4>{_TITLES[name]}</h4>",
                table.to_html(**_get_render_options(name, table)),
            ]
        parts += [f"<p>{html.escape(note)}</p>" for note in self.notes]
        return "\n".join(["<div>", *parts, "</div>"])

    _repr_html_ = to_html


def get_feature_index(result: FitResult) -> pd.Index:
    """Return the column names, or else the column indices."""
    schema = result.schema
    return pd.Index(
        schema.columns or range(schema.feature_count), name="feature", tupleize_cols=False
    )


def _convert_whole_numbers(count: np.ndarray) -> np.ndarray:
    is_whole = count.max() < 2**53 and np.allclose(count, count.round(), rtol=1e-9, atol=0)
    return count.round().astype(np.int64) if is_whole else count


def _describe_model(result: FitResult) -> dict[str, Any]:
    """Describe the settings and the prior; of a stack, those of its best member."""
    model = result.best_member
    summary = result.summary
    entries: dict[str, Any] = {
        "covariance_type": model.statistics.covariance_type,
        "method": _METHOD_NAMES[model.method],
        "rows": summary.row_count,
        "classes": len(result.classes),
        "numeric_features": result.schema.feature_count - len(result.schema.levels),
        "categorical_features": len(result.schema.levels) or None,
        "stacked_models": len(result.model.members) if result.model.is_stack else None,
        "components": None if model.component_class is None else len(model.component_class),
        "tail_df": model.tail_df,
    }
    if model.features is not None and model.features.scale is not None:
        entries["asinh_features"] = np.count_nonzero(model.features.scale)
    if isinstance(prior := model.prior, Shrinkage):
        entries |= {
            "prior": "automatic (empirical Bayes)",
            "prior_strength": prior.strength,
            "prior_diagonal_share": prior.diagonal_share,
            "prior_target": "range" if prior.by_range else "variance",
        }
    elif prior is not None:
        entries |= {"prior": "NIW", "prior_kappa": float(prior.kappa), "prior_df": float(prior.df)}
    entries["temperature"] = None if model.temperature == 1 else model.temperature
    if np.isfinite(result.model.log_evidence):
        entries["log_evidence"] = result.model.log_evidence
    return {name: value for name, value in entries.items() if value is not None}


def _tabulate_means(result: FitResult, classes: pd.Index) -> pd.DataFrame | None:
    statistics = result.summary.statistics
    is_numeric = ~result.schema.is_categorical
    is_observed = (statistics.count[:, None] > 0) & (statistics.minimum <= statistics.maximum)
    means = np.where(is_observed, statistics.mean, np.nan)
    table = pd.DataFrame(means, classes, get_feature_index(result)).loc[:, is_numeric]
    return table if is_numeric.any() else None


def _tabulate_levels(result: FitResult, classes: pd.Index) -> pd.DataFrame | None:
    count = result.summary.level_count
    features = result.schema.features
    if count is None or features is None:
        return None
    names = get_feature_index(result)
    levels = result.schema.levels
    keys = [(names[j], level) for j in sorted(levels) for level in levels[j] or [np.nan]]
    index = pd.MultiIndex.from_tuples(keys, names=["feature", "level"])
    return pd.DataFrame((count / sum_by_column(features, count)).T, index, classes)


def _get_predictions(result: FitResult) -> HeldOutRecord | None:
    record = result.held_out
    return record if record is not None and record.has_predictions and len(record.labels) else None


def _score_classes(
    result: FitResult, record: HeldOutRecord, classes: pd.Index
) -> tuple[float, dict[str, Interval], pd.DataFrame | None]:
    """Return the held-out error rate, each class's metrics, and the confusion matrix."""
    count = result.summary.statistics.count
    labels = record.labels
    predicted = record.predicted
    # The record may be a sample, so each class is scaled to its own total.
    weight = record.weight * count[labels] / np.bincount(labels, record.weight)[labels]
    if "label" in result.best_member.latent:  # those totals are EM's estimates
        weight = record.weight
    is_wrong = labels != predicted
    support = np.bincount(labels, weight, len(count))
    metrics = estimate_class_metrics(record, support, np.exp(result.model.discriminant.log_prior))
    table = None
    if len(count) <= MAX_CONFUSION_CLASSES:
        matrix = np.zeros((len(count), len(count)))
        np.add.at(matrix, (labels, predicted), weight)
        table = pd.DataFrame(
            _convert_whole_numbers(matrix), classes.rename("true"), classes.rename("predicted")
        )
    return float(np.average(is_wrong, weights=weight)), metrics, table


def _tabulate_metrics(metrics: dict[str, Interval], classes: pd.Index) -> pd.DataFrame:
    values = np.array(list(metrics.values())).transpose(2, 0, 1).reshape(-1, len(Interval._fields))
    index = pd.MultiIndex.from_product([classes, list(metrics)], names=["class", "metric"])
    return pd.DataFrame(values, index, Interval._fields)


def _tabulate_axes(result: FitResult) -> pd.DataFrame | None:
    axes = get_canonical_axes(result)
    columns = {
        "eigenvalue": axes.eigenvalues,
        "proportion_of_trace": axes.proportion_of_trace,
        "canonical_correlation": np.sqrt(axes.eigenvalues / (1 + axes.eigenvalues)),
    }
    return pd.DataFrame(columns, axes.names) if axes.names else None


def _tabulate_structure(result: FitResult) -> pd.DataFrame | None:
    """Correlate features with axes under the sample scatter, even if the axes are regularised."""
    axes = get_canonical_axes(result)
    statistics = result.summary.statistics
    if not axes.names:
        return None
    if not statistics.structure.dense:
        raise NotApplicableError(f"{statistics.covariance_type!r} keeps no covariances")
    active = axes.active
    scalings = axes.scalings[active]
    if statistics.factor is None:
        scatter = statistics.scatter.sum(0)[np.ix_(active, active)]
        feature_scatter = scatter.diagonal()
        cross_scatter = scatter @ scalings
    else:
        rows = statistics.factor.reshape(-1, len(active))[:, active]
        feature_scatter = np.square(rows).sum(0)
        cross_scatter = rows.T @ (rows @ scalings)
    axis_scatter = (scalings * cross_scatter).sum(0)
    correlation = np.full(axes.scalings.shape, np.nan)
    correlation[active] = cross_scatter / np.sqrt(feature_scatter)[:, None] / np.sqrt(axis_scatter)
    table = pd.DataFrame(correlation, get_feature_index(result), axes.names)
    return table[~result.schema.is_categorical]


def _list_caveats(result: FitResult, has_tests: bool) -> Iterator[str]:
    record = _get_predictions(result)
    row_count = result.summary.row_count
    total = result.summary.statistics.count.sum()
    if result.model.is_stack:
        yield "The prior and the temperature are those of the best candidate."
    if result.held_out is None or not result.held_out.has_predictions:
        yield "No held-out scores: they were not saved with this model. Fit it again."
    elif record is None:
        yield "No held-out scores: every class has too few rows or groups to hold one out."
    else:
        if absent_count := np.count_nonzero(find_absent_classes(result, record)):
            yield f"Held-out scores omit {absent_count:,} classes, which had no row to score."
        if row_count is not None and len(record.labels) < 0.9 * row_count:
            yield (
                f"Held-out scores come from {len(record.labels):,} distinct labelled rows, scaled "
                "to the class counts."
            )
        if not np.allclose(record.decision_log_prior, result.model.discriminant.log_prior):
            yield (
                "Held-out decisions use the class probabilities that the model was saved with. "
                "Their predictive values use the current ones."
            )
        if record.class_scores is None:
            yield "No AUC or intervals: they were not saved with this model. Fit it again."
        if len(result.classes) > MAX_CONFUSION_CLASSES:
            yield f"No confusion matrix: there are more than {MAX_CONFUSION_CLASSES:,} classes."
    if weight := get_canonical_axes(result).shrinkage_weight:
        yield f"The canonical axes shrink the pooled covariance by {weight:.3g} to its diagonal."
    if has_tests and "missing" in result.best_member.latent:
        yield (
            "The tests count EM's estimates of missing values as observed, so their p-values are "
            "too small if many are missing. For exact tests, fit the complete rows."
        )
    if has_tests and (design_effect := result.summary.design_effect) > 1:
        yield f"The tests count {design_effect:.3g} rows of a group as one, their design effect."
    if has_tests and row_count is not None and not np.isclose(total, row_count):
        yield f"The tests count the weights as rows: {total:g} in all."


@np.errstate(all="ignore")
def summarize_model(result: FitResult, title: str) -> ModelSummary:
    """Collect the tables that apply to a fitted model."""
    classes = pd.Index(result.classes, name="class", tupleize_cols=False)
    notes = []
    entries = _describe_model(result)
    confusion_matrix = None
    class_metrics = None
    by_class = {
        "count": _convert_whole_numbers(result.summary.statistics.count),
        "prior": np.exp(result.model.discriminant.log_prior),
    }
    if (record := _get_predictions(result)) is not None:
        entries["held_out_error"], metrics, confusion_matrix = _score_classes(
            result, record, classes
        )
        by_class |= {name: metrics[name].estimate for name in ("sensitivity", "specificity")}
        class_metrics = _tabulate_metrics(metrics, classes)

    def compute_if_applicable[T](name: str, compute: Callable[[FitResult], T]) -> T | None:
        try:
            return compute(result)
        except NotApplicableError as reason:
            notes.append(f"No {name}: {reason}.")
            return None

    outcomes = {
        "wilks_lambda": compute_if_applicable("Wilks' lambda", compute_wilks_lambda),
        "box_m": compute_if_applicable("Box's M", compute_box_m),
    }
    tests = {name: outcome for name, outcome in outcomes.items() if outcome is not None}
    if (criterion := compute_if_applicable("BIC", compute_bic)) is not None:
        entries |= criterion._asdict()
    structure_matrix = compute_if_applicable("structure matrix", _tabulate_structure)
    return ModelSummary(
        title,
        pd.Series(entries, dtype=object).to_frame("value"),
        pd.DataFrame(result.model.candidates) if result.model.is_stack else None,
        pd.DataFrame(by_class, classes),
        class_metrics,
        _tabulate_means(result, classes),
        _tabulate_levels(result, classes),
        confusion_matrix,
        _tabulate_axes(result),
        structure_matrix,
        pd.DataFrame(tests.values(), list(tests), Significance._fields) if tests else None,
        (*notes, *_list_caveats(result, bool(tests))),
    )
