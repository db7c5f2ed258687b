"""Canonical coordinates and linear coefficients, against scikit-learn's LDA."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from oracles import assert_same, ml_covariances, simulate_gaussian_data
from scipy.linalg import eigh, subspace_angles
from scipy.special import expit, softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import RFE
from sklearn.neighbors import NearestCentroid

import bayesgauss as bg
from bayesgauss.interpretation.canonical import get_sample_axes

X, y = simulate_gaussian_data(n_rows=120, n_classes=4)


def assert_same_up_to_sign(actual, expected, tolerance=1e-9):
    assert actual.shape == expected.shape
    assert_same(actual * np.sign((actual * expected).sum(0)), expected, tolerance)


@pytest.mark.parametrize("model", [bg.GaussianClassifier(), bg.GaussianClassifier("tied")])
def test_coordinates_equal_scikit_learn(model):
    reference = LinearDiscriminantAnalysis().fit(X, y)
    assert_same_up_to_sign(model.fit(X, y).transform(X), reference.transform(X))
    assert_same_up_to_sign(model.scalings_, reference.scalings_)
    assert_same(model.explained_variance_ratio_, reference.explained_variance_ratio_, 1e-12)


def test_coordinates_solve_the_generalized_eigenproblem(covariance_type):
    model = bg.GaussianClassifier(covariance_type).fit(X, y)
    within = np.average(ml_covariances(X, y, covariance_type), 0, np.bincount(y))
    between = np.cov(model.means_[y].T, bias=True)
    eigenvalues, vectors = eigh(between, within)
    assert_same_up_to_sign(model.scalings_, vectors[:, :-4:-1])
    assert_same(model.explained_variance_ratio_, eigenvalues[:-4:-1] / eigenvalues.sum(), 1e-12)
    assert_same(model.transform(X), (X - X.mean(0)) @ model.scalings_, 1e-12)


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
@pytest.mark.parametrize("prior", ["auto", bg.NIW(0.0, 1e-9, 30.0, 20 * np.eye(5) + 4)])
def test_bayesian_axes_use_the_pooled_posterior_covariance(covariance_type, prior):
    model = bg.BayesianGaussianClassifier(covariance_type, prior).fit(X, y)
    within = np.average(np.broadcast_to(model.covariances_, (4, 5, 5)), 0, np.bincount(y))
    exact = bg.GaussianClassifier(covariance_type).fit(X, y)
    if prior == "auto" and covariance_type == "full":
        # The classes' own scatters are pooled by their sizes, whatever each one's shrinkage.
        strength = model.shrinkage_["strength"]
        fraction = np.mean(strength / (strength + np.bincount(y)[y]))
        pooled = np.average(exact.covariances_, 0, np.bincount(y))
        within = (1 - fraction) * pooled + fraction * model.prior_.scale / strength
    vectors = eigh(np.cov(exact.means_[y].T, bias=True), within)[1]
    # The axes omit the term that the automatic prior on the means adds to the covariances.
    assert_same_up_to_sign(model.scalings_, vectors[:, :-4:-1], 2e-3 if prior == "auto" else 1e-7)
    pd.testing.assert_frame_equal(model.summary().tests, exact.summary().tests)


@pytest.mark.parametrize(
    "model",
    [
        bg.BayesianGaussianClassifier(),
        bg.BayesianMixtureClassifier(tail_df=5, feature_transform="asinh"),
        bg.AutoGaussianClassifier(),
    ],
)
def test_bayesian_axes_are_stable_on_spectra(model):
    rng = np.random.default_rng(0)
    labels = np.arange(180) % 3
    peaks = np.exp(-np.square(np.arange(60) - np.array([[15], [30], [45]])) / 50)
    rows = peaks[labels] + rng.normal(size=(180, 1)) + rng.normal(size=(180, 60))

    def measure_axes(classifier):
        second = classifier.fit(rows[90:], labels[90:]).scalings_
        coordinates = classifier.fit(rows[:90], labels[:90]).transform(rows)
        centroids = NearestCentroid().fit(coordinates[:90], labels[:90])
        stability = np.cos(subspace_angles(classifier.scalings_, second)).mean()
        return np.array([centroids.score(coordinates[90:], labels[90:]), stability])

    assert (measure_axes(model) > measure_axes(bg.GaussianClassifier()) + 0.05).all()
    assert_same(pickle.loads(pickle.dumps(model)).scalings_, model.scalings_, 1e-12)


def test_coordinates_and_signs_ignore_order_units_and_redundant_columns():
    expected = bg.GaussianClassifier().fit(X, y).transform(X)
    assert (expected[y == 0].mean(0) < 0).all()
    changed = np.c_[X[:, ::-1] * [-1e6, 1, -1e-6, 3, 1] + 7, np.ones(len(X)), X[:, 0] - X[:, 1]]
    model = bg.GaussianClassifier().fit(changed[::-1], y[::-1])
    assert_same(model.transform(changed), expected, 1e-7)
    assert not model.scalings_[5].any()


def test_weights_streams_and_pickles_give_the_same_coordinates():
    weight = np.arange(len(X)) % 3
    expected = bg.GaussianClassifier().fit(X.repeat(weight, 0), y.repeat(weight)).transform(X)
    assert_same(bg.GaussianClassifier().fit(X, y, weight).transform(X), expected, 1e-10)
    model = bg.GaussianClassifier().partial_fit(X[:60], y[:60], range(5), weight[:60])
    assert model.transform(X).shape == (120, 3)  # the fifth class has no rows
    model.partial_fit(X[60:], y[60:], sample_weight=weight[60:])
    assert_same(pickle.loads(pickle.dumps(model)).transform(X), expected, 1e-10)


def test_feature_that_is_constant_within_classes_leads():
    separating = np.c_[X, y == 1]
    model = bg.GaussianClassifier().fit(separating, y)
    assert abs(np.corrcoef(model.transform(separating)[:, 0], y == 1)[0, 1]) > 0.999


@pytest.mark.parametrize("feature_count", [100, 1100])
def test_wide_data_separates_new_rows(feature_count):
    rng, labels = np.random.default_rng(0), np.arange(120) % 4
    means = rng.normal(size=(4, feature_count)) * 1.5 / feature_count**0.25
    rows = means[labels] + rng.normal(size=(120, feature_count))
    model = bg.BayesianGaussianClassifier().fit(rows[:40], labels[:40])
    assert (model.fit_result_.summary.statistics.factor is not None) == (feature_count > 1000)
    dense = bg.GaussianClassifier("tied").fit(rows[:40], labels[:40])
    sample_axes = get_sample_axes(model.fit_result_.summary.statistics)
    assert_same(sample_axes.scalings, dense.scalings_, 1e-8)
    for coordinates in (model.transform(rows), dense.transform(rows)):
        centroids = NearestCentroid().fit(coordinates[:40], labels[:40])
        assert centroids.score(coordinates[40:], labels[40:]) > 0.9


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_missing_values_get_their_conditional_expectation(covariance_type):
    model = bg.GaussianClassifier(covariance_type).fit(X, y)
    within = np.average(ml_covariances(X, y, covariance_type), 0, np.bincount(y))
    incomplete = np.where(np.random.default_rng(0).random(X.shape) < 0.3, np.nan, X)
    incomplete[0], filled = np.nan, X.copy()
    for index, proba in enumerate(model.predict_proba(incomplete)):
        observed = ~np.isnan(incomplete[index])
        residual = (X[index] - model.means_)[:, observed]
        slope = np.linalg.solve(within[observed][:, observed], within[observed])
        filled[index] = proba @ (model.means_ + residual @ slope)
    assert_same(model.transform(incomplete), model.transform(filled), 1e-10)
    incomplete[3, 2] = np.inf
    with pytest.raises(ValueError, match="Column 2 is infinite in row 3"):
        model.transform(incomplete)


def test_categorical_columns_have_no_scalings_and_frames_keep_their_index():
    frame = pd.DataFrame(X, np.arange(len(X)) + 5, list("abcde"))
    frame.insert(1, "site", pd.Categorical(np.array(["u", "v", None])[y % 3]))
    model = bg.GaussianClassifier().set_output(transform="pandas")
    coordinates = model.fit_transform(frame, y)
    assert list(coordinates) == ["LD1", "LD2", "LD3"]
    assert coordinates.index.equals(frame.index)
    assert_same(coordinates, bg.GaussianClassifier().fit_transform(X, y), 1e-12)
    assert not model.scalings_[1].any()
    assert model.fit_transform(frame[["site"]], y).shape == (len(X), 0)


def test_degenerate_classes_give_fewer_finite_axes():
    assert bg.GaussianClassifier().fit_transform(X, 0 * y).shape == (len(X), 0)
    assert bg.GaussianClassifier().fit_transform(X[:, :1], y).shape == (len(X), 1)
    assert np.isfinite(bg.GaussianClassifier().fit_transform(X[:3], [0, 1, 2])).all()
    contaminated = np.r_[X, np.full((1, 5), 1e38)]
    assert np.isfinite(bg.GaussianClassifier().fit_transform(contaminated, np.r_[y, 0])).all()


@pytest.mark.parametrize("has_missing", [False, True])
def test_jax_rows_stay_on_their_device(has_missing):
    model, rows = bg.GaussianClassifier().fit(X, y), X.astype(np.float32)
    rows[::7, 1] = np.nan if has_missing else 0
    device_rows = jax.device_put(rows)
    with jax.transfer_guard("disallow"):
        coordinates = model.transform(device_rows)
    assert isinstance(coordinates, jax.Array)
    assert coordinates.dtype == np.float32
    assert_same(coordinates, model.transform(rows), 1e-5)


@pytest.mark.parametrize("labels", [y, y > 1], ids=["multiclass", "binary"])
def test_coefficients_equal_scikit_learn(labels):
    model = bg.GaussianClassifier("tied").fit(X + 100, labels)
    reference = LinearDiscriminantAnalysis().fit(X + 100, labels)
    assert model.coef_.shape == reference.coef_.shape
    assert_same(model.coef_, reference.coef_, 1e-10)
    assert_same(model.intercept_, reference.intercept_, 1e-8)


def test_coefficients_reproduce_calibrated_probabilities():
    options = {"calibrate": True, "point_estimate": True}
    model = bg.BayesianGaussianClassifier("tied", class_prior=[0.1, 0.2, 0.3, 0.4], **options)
    model.fit(X, y)
    assert model.temperature_ != 1
    assert_same(softmax(X @ model.coef_.T + model.intercept_, 1), model.predict_proba(X), 1e-12)
    model = bg.BayesianGaussianClassifier("tied", **options).fit(X, y > 1)
    assert_same(expit(X @ model.coef_[0] + model.intercept_), model.predict_proba(X)[:, 1], 1e-12)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (bg.GaussianClassifier(), "its own covariance"),
        (bg.GaussianClassifier("spherical"), "its own covariance"),
        (bg.AutoGaussianClassifier(), "its own covariance"),
        (bg.BayesianGaussianClassifier("tied"), "Student-t"),
        (bg.GaussianClassifier("tied", categorical_features=[0]), "categorical"),
    ],
)
def test_nonlinear_models_have_no_coefficients(model, reason):
    with pytest.raises(NotFittedError):
        _ = model.coef_
    model.fit(np.c_[X[:, 0] > 0, X], y)
    for name in ("coef_", "intercept_"):
        with pytest.raises(AttributeError, match=reason):
            getattr(model, name)


def test_recursive_feature_elimination_drops_noise():
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    rows = rng.normal(size=(300, 8)) + 50
    rows[:, [2, 5]] += np.eye(3)[labels, :2] * 2
    selector = RFE(bg.GaussianClassifier("tied"), n_features_to_select=2).fit(rows, labels)
    assert selector.get_support(indices=True).tolist() == [2, 5]
