"""``decision_function``, ``mahalanobis`` and ``class_prior="uniform"``."""

import jax
import numpy as np
import pytest
from oracles import assert_same, assert_valid, simulate_gaussian_data
from scipy.spatial.distance import mahalanobis
from scipy.special import expit, softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import get_scorer, roc_auc_score

import bayesgauss as bg

CLASSIFIERS = [
    bg.GaussianClassifier,
    bg.BayesianGaussianClassifier,
    bg.BayesianMixtureClassifier,
    bg.AutoGaussianClassifier,
]
X, y = simulate_gaussian_data(n_rows=150, n_features=5, n_classes=3)
INCOMPLETE = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)[:30]


def compute_expected_distances(rows, means, covariances):
    expected = np.empty((len(rows), len(means)))
    for row, component in np.ndindex(expected.shape):
        observed = ~np.isnan(rows[row])
        precision = np.linalg.inv(covariances[component][observed][:, observed])
        distance = mahalanobis(rows[row, observed], means[component, observed], precision)
        expected[row, component] = distance**2
    return expected


def test_mahalanobis_equals_scipy(create_classifier, covariance_type):
    model = create_classifier().fit(X, y)
    covariances = model.covariances_
    if covariance_type in ("diag", "spherical"):
        covariances = covariances.reshape(3, -1, 1) * np.eye(5)
    covariances = np.broadcast_to(covariances, (3, 5, 5))
    expected = compute_expected_distances(INCOMPLETE, model.means_, covariances)
    assert_same(model.mahalanobis(INCOMPLETE), expected, 1e-9)
    assert_same(model.mahalanobis(np.full((1, 5), np.nan)), np.zeros((1, 3)), 1e-9)


def test_mahalanobis_of_mixture_uses_nearest_component():
    model = bg.BayesianMixtureClassifier().fit(X, y)
    assert len(model.means_) > 3
    distances = compute_expected_distances(INCOMPLETE, model.means_, model.covariances_)
    expected = [distances[:, model.component_class_ == label].min(1) for label in range(3)]
    assert_same(model.mahalanobis(INCOMPLETE), np.transpose(expected), 1e-9)


def test_mahalanobis_of_stack_and_of_class_without_rows():
    stack = bg.AutoGaussianClassifier().fit(X, y)
    assert_same(stack.mahalanobis(INCOMPLETE), stack.best_estimator_.mahalanobis(INCOMPLETE), 1e-9)
    distances = bg.GaussianClassifier().partial_fit(X, y, range(4)).mahalanobis(X)
    assert np.isfinite(distances[:, :3]).all()
    assert np.isposinf(distances[:, 3]).all()


@pytest.mark.parametrize("method", ["mahalanobis", "decision_function"])
def test_device_rows_and_large_batches_give_the_same_scores(method):
    compute_scores = getattr(bg.BayesianGaussianClassifier().fit(X, y > 0), method)
    expected = compute_scores(INCOMPLETE)
    actual = compute_scores(jax.device_put(INCOMPLETE.astype(np.float32)))
    assert isinstance(actual, jax.Array)
    assert_same(actual, expected, 1e-4)
    assert_same(compute_scores(np.r_[np.tile(X, (60, 1)), INCOMPLETE])[-30:], expected, 1e-9)


def test_binary_decision_function_equals_scikit_learn():
    expected = LinearDiscriminantAnalysis().fit(X, y > 0).decision_function(X)
    assert_same(bg.GaussianClassifier("tied").fit(X, y > 0).decision_function(X), expected, 1e-9)


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_decision_function_matches_probabilities(classifier):
    model = classifier().fit(X, y)
    proba = softmax(model.decision_function(INCOMPLETE), 1)
    assert_same(proba, model.predict_proba(INCOMPLETE), 1e-12)
    proba = model.fit(X, y > 0).predict_proba(X)[:, 1]
    assert_same(expit(model.decision_function(X)), proba, 1e-12)
    assert get_scorer("roc_auc")(model, X, y > 0) == pytest.approx(roc_auc_score(y > 0, proba))
    assert np.isfinite(model.with_class_prior([1, 0]).decision_function(X)).all()


@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
@pytest.mark.parametrize("first_row", [0, 50], ids=["multiclass", "binary"])
def test_scikit_learn_calibration(method, first_row, iris):
    rows, labels = iris[0][first_row:], iris[1][first_row:]
    model = CalibratedClassifierCV(bg.BayesianGaussianClassifier(), method=method, cv=3)
    assert_valid(model.fit(rows[::2], labels[::2]).predict_proba(rows))
    assert model.score(rows[1::2], labels[1::2]) > 0.9


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_uniform_class_prior_equals_explicit_probabilities(classifier, tmp_path):
    labels = np.where(np.arange(len(y)) < 40, 0, y)
    default = classifier().fit(X, labels)
    expected = default.with_class_prior([1 / 3] * 3).predict_proba(X)
    fitted = classifier(class_prior="uniform").fit(X, labels)
    for model in (fitted, default.with_class_prior("uniform")):
        bg.save(model, tmp_path / "model.bg")
        loaded = bg.load(tmp_path / "model.bg")
        assert loaded.class_prior == "uniform"
        assert_same(loaded.predict_proba(X), expected, 1e-12)


def test_uniform_class_prior_in_streams_and_comparisons():
    model = bg.GaussianClassifier(class_prior="uniform").partial_fit(X[y < 2], y[y < 2])
    assert_same(model.partial_fit(X[y == 2], y[y == 2]).class_prior_, np.full(3, 1 / 3), 1e-12)
    actual, expected = (
        bg.compare(X, y, covariance_types=["tied"], class_prior=class_prior)["log_loss"]
        for class_prior in ("uniform", [1 / 3] * 3)
    )
    assert_same(actual, expected, 1e-12)
    with pytest.raises(ValueError, match="or 'uniform'"):
        model.with_class_prior("balanced")
