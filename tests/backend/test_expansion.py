"""The monomial expansion and the elimination of missing values, against SciPy's densities."""

import jax
import numpy as np
import pytest
from scipy import stats

import bayesgauss as bg
from bayesgauss.backend import NUMPY
from bayesgauss.backend.compilation import copy_to_device, enable_float64
from bayesgauss.core.features import (
    FeatureMap,
    compute_features,
    compute_shared_features,
    share_features,
)
from bayesgauss.core.scoring import (
    ScoringOptions,
    compute_log_densities,
    optimize_scorer,
    prepare_scorer,
)


def fit_scorer(covariance_type, separation, unit=1.0):
    rng = np.random.default_rng(0)
    y = np.arange(400) % 5
    X = rng.normal(size=(400, 7)) @ rng.normal(size=(7, 7)) + separation * y[:, None]
    X *= unit
    model = bg.GaussianClassifier(covariance_type).fit(X, y)
    return model, optimize_scorer(prepare_scorer(model.discriminant_)), X[:40]


@pytest.mark.parametrize(
    ("covariance_type", "separation", "is_expanded"),
    [("full", 1, True), ("full", 1e5, False), ("tied", 1, False)],
)
@pytest.mark.parametrize("missing_fraction", [0, 0.5])
def test_log_densities_match_scipy(covariance_type, separation, is_expanded, missing_fraction):
    model, scorer, X = fit_scorer(covariance_type, separation)
    assert (scorer.expansion is not None) == is_expanded
    X[:, 1:][np.random.default_rng(1).random((40, 6)) < missing_fraction] = np.nan
    covariances = np.broadcast_to(model.covariances_, (5, 7, 7))
    expected = [
        [
            stats.multivariate_normal.logpdf(
                row[observed], mean[observed], covariance[observed][:, observed]
            )
            for row, observed in zip(X, ~np.isnan(X), strict=True)
        ]
        for mean, covariance in zip(model.means_, covariances, strict=True)
    ]
    actual = compute_log_densities(scorer, X, ScoringOptions(True, np.isnan(X).sum(1).max()))
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("unit", [1e-90, 1e90])
def test_product_of_pivots_does_not_depend_on_units(unit):
    _, scorer, X = fit_scorer("full", 1)
    _, scaled_scorer, _ = fit_scorer("full", 1, unit)
    assert scaled_scorer.expansion is not None
    X[:, 1:] = np.nan
    options = ScoringOptions(True, 6)
    expected = compute_log_densities(scorer, X, options) - np.log(unit)
    np.testing.assert_allclose(compute_log_densities(scaled_scorer, X * unit, options), expected)


def test_compiled_expansion_matches_numpy():
    _, scorer, X = fit_scorer("full", 1)
    with enable_float64():
        compiled = jax.jit(compute_log_densities, static_argnums=2)
        actual = np.asarray(compiled(copy_to_device(scorer), X, ScoringOptions()))
    np.testing.assert_allclose(actual, compute_log_densities(scorer, X, ScoringOptions()), 1e-10)


@pytest.mark.parametrize("largest", [1e100, 1e300, np.inf])
def test_arcsinh_matches_numpy(largest):
    values = np.r_[np.geomspace(1e-20, 1e20, 1000), 0, np.nan, largest]
    values = np.r_[values, -values]
    np.testing.assert_allclose(NUMPY.compute_arcsinh(values), np.arcsinh(values), 1e-15, 1e-15)


def test_shared_normal_scores_match_interp():
    rng = np.random.default_rng(0)
    knots = np.sort(rng.integers(0, 6, (3, 8))).astype(float)  # with ties
    scores = np.sort(rng.normal(size=(3, 8)))
    maps = [
        FeatureMap((0, 0, 0), columns=columns, knots=knots[columns], knot_scores=scores[columns])
        for columns in (np.array([2, 0]), np.array([1, 2]))
    ]
    X = rng.integers(-4, 16, (200, 3)) / 2
    X[0] = np.nan
    expected = np.transpose(list(map(np.interp, X.T, knots, scores)))
    shared = share_features([maps[0], None, maps[1]])
    first, identity, second = compute_shared_features(shared, X)
    assert len(shared.maps[0].columns) == 3
    np.testing.assert_array_equal(identity, X)
    np.testing.assert_allclose(first, expected[:, [2, 0]], atol=1e-14)
    np.testing.assert_allclose(second, expected[:, [1, 2]], atol=1e-14)
    np.testing.assert_array_equal(compute_features(maps[1], X), second)


def test_jit_on_many_rows_matches_numpy():
    model, _, X = fit_scorer("full", 1)
    with enable_float64():  # enough rows to be scored one component at a time
        actual = np.asarray(jax.jit(bg.predict_proba)(model.discriminant_, np.tile(X, (4000, 1))))
    np.testing.assert_allclose(actual[-len(X) :], model.predict_proba(X), rtol=0, atol=1e-9)


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_student_t_expansion_matches_the_triangular_kernel(covariance_type):
    _, _, X = fit_scorer("full", 1)
    model = bg.BayesianGaussianClassifier(covariance_type=covariance_type).fit(X, np.arange(40) % 5)
    scorer = prepare_scorer(model.discriminant_)
    expanded = optimize_scorer(scorer)
    assert expanded.expansion is not None
    X[np.random.default_rng(1).random(X.shape) < 0.5] = np.nan
    X[0] = np.nan
    X[1] *= 1e200
    options = ScoringOptions(True, 7)
    expected = compute_log_densities(scorer, X, options)
    np.testing.assert_allclose(compute_log_densities(expanded, X, options), expected, 0, 1e-9)
