"""The recipe of docs/covariates.md, which is read from that page."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp
from sklearn.metrics import log_loss

import bayesgauss as bg

PAGE = Path(__file__).parents[1] / "docs" / "covariates.md"
MARKERS = ["a", "b", "c"]
COVARIATES = ["age", "mass"]
SLOPES = np.array([[1.2, 0.8, -0.5], [0.0, 0.6, 0.4]])
EFFECT = np.array([1.5, -0.5, 0.0])


@pytest.fixture(scope="module")
def recipe():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1], namespace)
    return SimpleNamespace(**namespace)


def simulate_study(row_count, confounding, seed, effect=EFFECT):
    rng = np.random.default_rng(seed)
    y = np.arange(row_count) % 2
    z = rng.normal(size=(row_count, 2)) + np.outer(y, [confounding, 0])
    x = z @ SLOPES + np.outer(y, effect) + rng.normal(size=(row_count, 3))
    return pd.DataFrame(np.c_[x, z], columns=MARKERS + COVARIATES), y


def create_design(X, labels, covariates=COVARIATES):
    return np.c_[np.eye(2)[labels], X[covariates].to_numpy(float)]


def compute_regression_log_density(X, y, X_test, label, covariates=COVARIATES):
    """Fit least squares with class intercepts, and score ``X_test`` as rows of class ``label``."""
    design = create_design(X, y, covariates)
    coefficients = np.linalg.lstsq(design, X[MARKERS])[0]
    residuals = X[MARKERS].to_numpy() - design @ coefficients
    expected = create_design(X_test, np.full(len(X_test), label), covariates) @ coefficients
    density = stats.multivariate_normal(cov=residuals.T @ residuals / len(X))
    return density.logpdf(X_test[MARKERS] - expected)


@pytest.mark.parametrize("covariance_type", ["tied", "full"])
def test_maximum_likelihood_matches_least_squares(recipe, covariance_type):
    X, y = simulate_study(60, 2, seed=0)
    X_test, _ = simulate_study(20, 0, seed=1)
    model = bg.GaussianClassifier(covariance_type).fit(X, y)
    actual = recipe.compute_conditional_log_density(model, X_test, COVARIATES)
    for label in (0, 1):
        rows = (y == label) | (covariance_type == "tied")
        expected = compute_regression_log_density(X[rows], y[rows], X_test, label)
        np.testing.assert_allclose(actual[:, label], expected, rtol=1e-9)


@pytest.mark.parametrize("covariance_type", ["tied", "full"])
def test_posterior_predictive_matches_bayesian_regression(recipe, covariance_type):
    X, y = simulate_study(30, 2, seed=0)
    X_test, _ = simulate_study(20, 0, seed=1)
    prior = bg.NIW(mean=0, kappa=0.5, df=9, scale=2)
    model = bg.BayesianGaussianClassifier(covariance_type, prior).fit(X, y)
    actual = recipe.compute_conditional_log_density(model, X_test, COVARIATES)

    # The NIW implies a ridge prior: precision kappa on intercepts, and scale on slopes.
    prior_precision = np.diag([0.5, 0.5, 2, 2])
    for label in (0, 1):
        rows = (y == label) | (covariance_type == "tied")
        design = create_design(X[rows], y[rows])
        markers = X[rows][MARKERS].to_numpy()
        precision = prior_precision + design.T @ design
        coefficients = np.linalg.solve(precision, design.T @ markers)
        scale = 2 * np.eye(3) + markers.T @ markers - coefficients.T @ precision @ coefficients
        df = 9 + rows.sum() - len(MARKERS) + 1
        for index, row in enumerate(create_design(X_test, np.full(len(X_test), label))):
            leverage = row @ np.linalg.solve(precision, row)
            predictive = stats.multivariate_t(row @ coefficients, scale * (1 + leverage) / df, df)
            expected = predictive.logpdf(X_test[MARKERS].iloc[index])
            assert actual[index, label] == pytest.approx(expected, rel=1e-9)


def test_indicator_columns_adjust_for_a_categorical_covariate(recipe):
    X, y = simulate_study(90, 1, seed=0)
    X = X[MARKERS].assign(site=pd.cut(X["age"], 3, labels=["north", "east", "south"]))
    X = pd.get_dummies(X, drop_first=True)
    indicators = ["site_east", "site_south"]
    model = bg.GaussianClassifier("tied").fit(X, y)
    actual = recipe.compute_conditional_log_density(model, X, indicators)
    expected = compute_regression_log_density(X, y, X, 1, indicators)
    np.testing.assert_allclose(actual[:, 1], expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "is_density"),
    [
        (bg.BayesianGaussianClassifier(), True),
        (bg.BayesianMixtureClassifier(calibrate=False, tail_df=5, feature_transform="asinh"), True),
        (bg.BayesianGaussianClassifier(calibrate=True), False),
        (bg.AutoGaussianClassifier(), False),
    ],
)
def test_conditional_integrates_to_one_unless_calibrated(recipe, model, is_density):
    X, y = simulate_study(200, 2, seed=0)
    model.fit(X[["a", "age"]], y)
    grid, step = np.linspace(-100, 100, 8001, retstep=True)
    rows = pd.DataFrame({"a": grid, "age": 1.0})
    log_density = recipe.compute_conditional_log_density(model, rows, ["age"])
    integral = np.exp(logsumexp(log_density, axis=0)) * step
    assert np.allclose(integral, 1, atol=1e-4) == is_density


def test_diagonal_covariance_only_drops_the_covariates(recipe):
    X, y = simulate_study(60, 2, seed=0)
    actual = recipe.predict_adjusted_proba(bg.GaussianClassifier("diag").fit(X, y), X, COVARIATES)
    expected = bg.GaussianClassifier("diag").fit(X[MARKERS], y).predict_proba(X[MARKERS])
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("classifier", [bg.GaussianClassifier, bg.BayesianGaussianClassifier])
def test_adjustment_reaches_the_bayes_error_without_the_confounding(recipe, classifier):
    X, y = simulate_study(600, 2, seed=0)
    X_test, y_test = simulate_study(5000, 0, seed=1)
    model = classifier("tied").fit(X, y)
    adjusted = recipe.predict_adjusted_proba(model, X_test, COVARIATES)
    bayes_error = stats.norm.cdf(-np.linalg.norm(EFFECT) / 2)
    assert np.mean(adjusted.argmax(1) != y_test) < bayes_error + 0.02
    for rows in (X_test, X_test.assign(age=np.nan, mass=np.nan)):
        assert log_loss(y_test, adjusted) < 0.7 * log_loss(y_test, model.predict_proba(rows))


def test_adjustment_finds_no_signal_in_confounding_alone(recipe):
    X, y = simulate_study(600, 2, seed=0, effect=np.zeros(3))
    X_test, y_test = simulate_study(5000, 2, seed=1, effect=np.zeros(3))
    model = bg.GaussianClassifier("tied").fit(X, y)
    assert model.score(X_test.assign(age=np.nan, mass=np.nan), y_test) > 0.7
    adjusted = recipe.predict_adjusted_proba(model, X_test, COVARIATES)
    assert log_loss(y_test, adjusted) == pytest.approx(np.log(2), abs=0.05)
