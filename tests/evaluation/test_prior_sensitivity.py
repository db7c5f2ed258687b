"""``prior_sensitivity``."""

import numpy as np
import pytest
from oracles import assert_same, create_prior, simulate_gaussian_data

import bayesgauss as bg

X, y = simulate_gaussian_data()


def test_prior_sensitivity_equals_refitting():
    prior = create_prior(5)
    model = bg.BayesianGaussianClassifier(prior=prior).fit(X, y)
    stronger = bg.NIW(prior.mean, 10 * prior.kappa, 6 + 10 * (prior.df - 6), 10 * prior.scale)
    refit = bg.BayesianGaussianClassifier(prior=stronger).fit(X, y)
    shift = np.abs(refit.predict_proba(X) - model.predict_proba(X)).sum(1) / 2
    changed = np.mean(refit.predict(X) != model.predict(X))
    expected = [[0, 0, 0], [changed, shift.mean(), shift.max()]]
    assert_same(bg.prior_sensitivity(model, X, [1, 10]), expected, 1e-12)


def test_prior_sensitivity_validates_its_arguments():
    model = bg.BayesianGaussianClassifier().fit(X, y)
    with pytest.raises(ValueError, match="positive, finite"):
        bg.prior_sensitivity(model, X, [0])
    with pytest.raises(ValueError, match="no rows"):
        bg.prior_sensitivity(model, X[:0])
    with pytest.raises(ValueError, match="Pass a fitted BayesianGaussianClassifier"):
        bg.prior_sensitivity(bg.GaussianClassifier().fit(X, y), X)
