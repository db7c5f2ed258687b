"""The expected log predictive density of held-out training rows, in ArviZ's format."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDDataLOO
from jaxtyping import Float, Integer

from bayesgauss.core.scoring import compute_log_probabilities
from bayesgauss.data.rows import select_rows
from bayesgauss.data.schema import Table
from bayesgauss.evaluation.metrics import find_clusters
from bayesgauss.execution.threads import limit_blas_threads
from bayesgauss.fitting.held_out.scores import HeldOut
from bayesgauss.fitting.result import get_fit_result
from bayesgauss.fitting.training_predictions import hold_out_training_rows
from bayesgauss.inference.checks import count_repeats
from bayesgauss.model.member import MIN_THREADED_BLAS_FEATURES
from bayesgauss.model.model import Model
from bayesgauss.model.prediction import predict_rows

_TARGETS = {"label": "log P(y | x)", "joint": "log p(x, y)"}
_MAX_REPEATED_TERMS = 10**7  # 80 MB


@dataclasses.dataclass(kw_only=True, repr=False)
class HeldOutELPD(ELPDDataLOO):
    """ArviZ's result, with a header for scores that come from no posterior samples."""

    target: str
    held_out: str

    def __str__(self) -> str:
        table = super().__str__().partition("\n")[2]
        header = f"{_TARGETS[self.target]} of {self.n_data_points} observations, {self.held_out}."
        return f"{header}\n{table}"


def loo(
    model: Any,
    X: Any,
    y: Any,
    target: Literal["label", "joint"] = "label",
    *,
    sample_weight: Any = None,
    groups: Any = None,
) -> HeldOutELPD:
    """Estimate the expected log predictive density (ELPD) by cross-validation, for ``az.compare``.

    Rows are held out as in ``loo_proba``. It needs no posterior draws, so it also scores maximum
    likelihood and a stack. Unlabelled rows are not scored.

    Parameters
    ----------
    model : fitted bayesgauss classifier
    X, y
        The training rows and their labels.
    target : {"label", "joint"}
        ``"label"`` scores log P(y | x). ``"joint"`` scores log p(x, y) in the data's units, by
        adding the log p(x) of ``score_samples``. That needs all training rows.
    sample_weight : (N,), optional
        The weights that were passed to ``fit``. A weight counts as repeated rows.
    groups : (N,), optional
        Rows to hold out together. By default, the groups of the fit.

    Returns
    -------
    ELPDData
        ``elpd`` is the sum over rows, ``se`` its standard error, and ``p`` the excess of the
        in-sample sum. ``elpd_i`` has a term for each independent observation: a group, or a row
        with its copies. Its ``row`` coordinate is the position of the first of those rows.
        ``held_out`` is the scheme.

    Examples
    --------
    >>> import arviz as az
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> full = bg.loo(bg.BayesianGaussianClassifier().fit(X, y), X, y)
    >>> diagonal = bg.loo(bg.GaussianClassifier("diag").fit(X, y), X, y)
    >>> az.compare({"diagonal": diagonal, "full": full}).index.tolist()
    ['full', 'diagonal']
    """
    if target not in _TARGETS:
        raise ValueError(f"target is {target!r}. Choose one of {list(_TARGETS)}.")
    result = get_fit_result(model)
    rows = result.read_labeled_rows(X, y, sample_weight, groups)
    held_out, sample_indices = hold_out_training_rows(result, rows)
    sample = held_out.sample
    if target == "joint" and not sample.has_all_rows:
        raise ValueError("target='joint' needs all training rows. Pass the X and y used in fit.")
    positions = np.flatnonzero(sample_indices >= 0)
    sample_indices = sample_indices[positions]
    rows = select_rows(rows, positions)
    if sample.rows.groups is not None:
        rows = rows._replace(groups=sample.rows.groups[sample_indices])
    clusters = find_clusters(rows, result.schema) if len(positions) else positions
    first = np.unique(clusters, return_index=True)[1]
    if len(first) < 2:
        raise ValueError(
            f"The number of distinct labelled rows or groups is {len(first)}, expected at least 2. "
            "Pass more of the training rows, or smaller groups."
        )

    with limit_blas_threads(result.schema.feature_count < MIN_THREADED_BLAS_FEATURES):
        scores = _score_held_out(result.model, held_out, target)[sample_indices]
    if len(impossible := positions[~np.isfinite(scores)]):
        raise ValueError(
            f"Row {impossible[0]} has probability 0 when it is held out: its class has no other "
            "rows or groups, or a class_prior of 0. Use BayesianGaussianClassifier with a positive "
            "class_prior, or fit without that class."
        )
    table = Table(rows.values, result.schema)
    in_sample = _score_in_sample(result.model, table, rows.labels, target)

    # ArviZ takes the terms as independent, so each is the sum over a cluster. A weighted row that
    # recurs by chance is several observations.
    count = np.ones(len(first))
    if rows.groups is None:
        count = np.bincount(clusters, rows.weights) / sample.removed[sample_indices[first]]
    repeats = count_repeats(count, max(_MAX_REPEATED_TERMS, len(count)))
    terms = np.repeat(np.bincount(clusters, rows.weights * scores) / repeats, repeats)
    return HeldOutELPD(
        elpd=float(terms.sum()),
        se=float(np.sqrt(len(terms) * terms.var(ddof=1))),
        p=float(rows.weights @ (in_sample - scores)),
        n_samples=0,
        n_data_points=len(terms),
        scale="log",
        warning=False,
        good_k=None,  # type: ignore[arg-type]  # as in az.loo_kfold
        elpd_i=xr.DataArray(terms, {"row": positions[first].repeat(repeats)}, "row"),
        # az.compare then warns if it is given both targets.
        observed=xr.DataArray(rows.labels, dims="row") if target == "label" else None,  # type: ignore[arg-type]
        target=target,
        held_out=held_out.describe_scheme(result.model),
    )


@np.errstate(all="ignore")
def _score_held_out(model: Model, held_out: HeldOut, target: str) -> Float[np.ndarray, " n"]:
    """Score the labelled rows of the sample, which come first in it."""
    indices = np.arange(held_out.sample.class_sizes.sum())
    log_proba = compute_log_probabilities(held_out.predict_logits(model, indices)[0])
    scores = log_proba[indices, held_out.sample.rows.labels[indices]]
    return scores if target == "label" else scores + held_out.compute_log_marginal(model, indices)


def _score_in_sample(
    model: Model, table: Table, labels: Integer[np.ndarray, " N"], target: str
) -> Float[np.ndarray, " N"]:
    scores = predict_rows(model, table, "log_proba", "float64")[np.arange(len(labels)), labels]
    if target == "label":
        return scores
    return scores + predict_rows(model, table, "log_marginal", "float64")
