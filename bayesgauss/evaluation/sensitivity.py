"""How much the predictions owe to the prior's strength."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesgauss.estimators.bayesian import BayesianGaussianClassifier
from bayesgauss.fitting.result import get_fit_result


def prior_sensitivity(
    classifier: BayesianGaussianClassifier, X: Any, factors: Sequence[float] = (0.01, 0.1, 10, 100)
) -> pd.DataFrame:
    """Predict ``X`` again with the prior made weaker or stronger, without refitting.

    A factor multiplies the rows that the prior is worth: ``kappa``, ``scale``, and ``df`` beyond
    the D + 1 at which the prior covariance has a mean. That mean does not change. Where there is
    none, ``df`` stays as it is.

    Parameters
    ----------
    classifier : fitted BayesianGaussianClassifier
    X : array or data frame, (N, D)
    factors : sequence of float

    Returns
    -------
    DataFrame
        Indexed by factor: the fraction of ``decisions_changed``, and the ``mean_shift`` and
        ``max_shift`` over rows of the total variation distance between the probabilities.

    Examples
    --------
    >>> import bayesgauss as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bg.prior_sensitivity(bg.BayesianGaussianClassifier().fit(X, y), X, [0.1, 10]).shape
    (2, 3)
    """
    if not isinstance(classifier, BayesianGaussianClassifier):
        raise ValueError(
            f"A {type(classifier).__name__} has no prior to change without refitting. Pass a "
            "fitted BayesianGaussianClassifier."
        )
    multipliers = np.atleast_1d(np.asarray(factors, np.float64))
    if not (np.isfinite(multipliers) & (multipliers > 0)).all():
        raise ValueError(f"factors is {factors}. Give positive, finite numbers.")
    prior = classifier.prior_
    reference = classifier.predict_proba(X)
    if not len(reference):
        raise ValueError("X has no rows. Pass the rows whose predictions you want to check.")
    structure = get_fit_result(classifier).summary.statistics.structure
    prior_row_count = max(0.0, prior.df - structure.get_block_size(classifier.n_features_in_) - 1)
    rows = []
    for factor in multipliers:
        df = prior.df + (factor - 1) * prior_row_count
        other = dataclasses.replace(
            prior, kappa=factor * prior.kappa, df=df, scale=factor * prior.scale
        )
        proba = classifier.with_prior(other).predict_proba(X)
        shift = np.abs(proba - reference).sum(1) / 2
        rows.append((np.mean(proba.argmax(1) != reference.argmax(1)), shift.mean(), shift.max()))
    index = pd.Index(multipliers, name="factor")
    return pd.DataFrame(rows, index, ["decisions_changed", "mean_shift", "max_shift"])
