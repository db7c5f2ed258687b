"""Missing values: marginalisation and EM."""

from unittest import mock

import numpy as np
import pytest
from oracles import (
    assert_same,
    assert_valid,
    create_prior,
    insert_missing_values,
    ml_covariances,
    predictive_log_joint,
    refit_without_each,
    simulate_gaussian_data,
)
from scipy import optimize, stats
from sklearn.datasets import load_breast_cancer
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline

import bayesgauss as bg
from bayesgauss.fitting.latent import em
from bayesgauss.fitting.latent.em import ExpectationStep


def compute_observed_log_density(X, mean, covariance):
    observed = ~np.isnan(X)
    result = np.zeros(len(X))
    for pattern in np.unique(observed[observed.any(1)], axis=0):
        rows = (observed == pattern).all(1)
        marginal = stats.multivariate_normal(mean[pattern], covariance[pattern][:, pattern])
        result[rows] = marginal.logpdf(X[rows][:, pattern])
    return result


@pytest.mark.parametrize("n_features", [12, 40])
def test_gaussian_marginals_match_scipy(covariance_type, n_features):
    X, y = simulate_gaussian_data(600, n_features)
    model = bg.GaussianClassifier(covariance_type).fit(X, y)
    incomplete = insert_missing_values(X[:100], np.linspace(0, 1, 100)[:, None])
    expected = [
        compute_observed_log_density(incomplete, X[y == k].mean(0), covariance)
        + np.log(np.mean(y == k))
        for k, covariance in enumerate(ml_covariances(X, y, covariance_type))
    ]
    assert_same(model.predict_joint_log_proba(incomplete), np.transpose(expected), 1e-9)


def test_a_student_marginal_keeps_its_df(covariance_type):
    X, y = simulate_gaussian_data()
    model = bg.BayesianGaussianClassifier(covariance_type, create_prior(5)).fit(X, y)
    expected = predictive_log_joint(X, y, X, covariance_type, create_prior(5), 3, keep=[0, 2, 3])
    X[:, [1, 4]] = np.nan
    assert_same(model.predict_joint_log_proba(X), expected, 1e-10)


def test_a_marginal_is_not_a_conditional():
    white = np.sqrt(2) * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    model = bg.GaussianClassifier().fit(white @ np.linalg.cholesky([[1, 0.9], [0.9, 1]]).T, [0] * 4)
    assert_same(model.score_samples([[0.7, np.nan]]), stats.norm.logpdf(0.7), 1e-12)


def test_an_empty_row_gets_the_class_priors(create_classifier):
    model = create_classifier().fit(*simulate_gaussian_data())
    assert_same(model.predict_proba([[np.nan] * 5])[0], model.class_prior_, 1e-12)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_marginalizing_a_column_equals_fitting_without_it(covariance_type, iris):
    X, y = iris
    expected = bg.GaussianClassifier(covariance_type).fit(X[:, 1:], y)
    incomplete = np.column_stack([np.full(150, np.nan), X[:, 1:]])
    for training in (X, incomplete):
        model = bg.GaussianClassifier(covariance_type).fit(training, y)
        assert_same(model.predict_proba(incomplete), expected.predict_proba(X[:, 1:]), 1e-10)
        assert_same(model.loo_proba(incomplete, y), expected.loo_proba(X[:, 1:], y), 1e-10)


@pytest.mark.slow
def test_pairwise_inconsistent_rows(create_classifier):
    rows = np.array([[1, 1, np.nan], [np.nan, 1, 1], [1, np.nan, -1]])
    X = np.vstack([rows, -rows])
    model = create_classifier().fit(np.vstack([X, X + 1]), [0] * 6 + [1] * 6)
    assert_valid(model.predict_proba(X))
    dense = model.covariance_type in ("full", "tied")
    assert (np.linalg.eigvalsh(model.covariances_) if dense else model.covariances_).min() > 0


def test_em_never_lowers_the_likelihood(covariance_type, monkeypatch):
    X, y = simulate_gaussian_data()
    X, models, assign = insert_missing_values(X, 0.25), [], ExpectationStep.assign
    monkeypatch.setattr(
        ExpectationStep, "assign", lambda self, model: models.append(model) or assign(self, model)
    )
    bg.GaussianClassifier(covariance_type).fit(X, y)

    def compute_likelihood(model):
        covariances = [c if c.ndim == 2 else np.diag(c) for c in model.covariances] * 3
        means = model.statistics.mean
        return sum(
            compute_observed_log_density(X[y == k], means[k], covariances[k]).sum()
            for k in range(3)
        )

    history = [compute_likelihood(model) for model in models[:12]]
    assert history[-1] > history[0]
    assert np.diff(history).min() > -1e-9


def test_em_matches_a_direct_optimiser():
    X = insert_missing_values(simulate_gaussian_data(60, 2, 1)[0], 0.25)

    def unpack(theta):
        factor = np.array([[theta[2], 0], theta[3:]])
        return theta[:2], factor @ factor.T

    best = optimize.minimize(
        lambda theta: -compute_observed_log_density(X, *unpack(theta)).sum(), [0, 0, 1, 0, 1]
    )
    model = bg.GaussianClassifier().fit(X, [0] * 60)
    assert_same(model.means_[0], unpack(best.x)[0], 1e-5)
    assert_same(model.covariances_[0], unpack(best.x)[1], 1e-5)


def test_missing_values_in_a_dependent_column_do_not_bias_a_class(iris):
    X, y = iris
    X = np.column_stack([X, X[:, 0] + X[:, 1]])
    model = bg.GaussianClassifier().fit(insert_missing_values(X, 0.1), y)
    assert model.floor_.all()
    assert model.score(X, y) > 0.96


def test_leave_one_out_with_missing_values_is_close_to_refitting(covariance_type):
    X, y = simulate_gaussian_data()
    X = insert_missing_values(X, 0.1)
    model = bg.BayesianGaussianClassifier(covariance_type, create_prior(5))
    held_out = model.fit(X, y).loo_proba(X, y)
    with pytest.raises(ValueError, match="all of its rows"):
        model.loo_proba(X[:10], y[:10])
    assert np.abs(held_out[:10] - refit_without_each(model, X, y, range(10))).mean() < 0.015


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:EM was still moving")
@pytest.mark.parametrize(
    ("classifier", "set_count"), [(bg.GaussianClassifier, 3), (bg.BayesianGaussianClassifier, 12)]
)
def test_imputed_values_do_not_leak_labels(classifier, set_count):
    y, accuracy = np.arange(90) % 3, []
    for seed in range(set_count):
        X = insert_missing_values(np.random.default_rng(seed).normal(size=(90, 12)), 0.2)
        accuracy.append(np.mean(classifier().fit(X, y).loo_proba(X, y).argmax(1) == y))
    assert np.mean(accuracy) < 0.43


def test_the_search_does_not_overfit_imputed_values():
    X, y = load_breast_cancer(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(y))
    X, y = insert_missing_values(X, 0.2)[rows], y[rows]
    proba = bg.BayesianGaussianClassifier().fit(X[:150], y[:150]).predict_proba(X[150:])
    assert log_loss(y[150:], proba) < 0.25


def test_a_column_never_observed_cannot_be_continued(iris):
    X, y = iris
    model = bg.GaussianClassifier().fit(np.where([0, 0, 0, 1], np.nan, X), y)
    with pytest.raises(ValueError, match="Column 3 was missing in every row"):
        model.partial_fit(X, y)


@pytest.mark.parametrize("column", [0, 2])
def test_feature_never_observed_in_one_class(create_classifier, iris, column):
    X, y = iris
    incomplete = np.where((y == 0)[:, None] & (np.arange(4) == column), np.nan, X)
    assert (
        create_classifier().fit(incomplete, y).score(X, y)
        >= create_classifier().fit(X, y).score(X, y) - 0.04
    )


@pytest.mark.slow
@pytest.mark.parametrize("classifier", [bg.GaussianClassifier, bg.BayesianGaussianClassifier])
def test_em_is_more_accurate_than_mean_imputation(shared_data, classifier):
    vehicle = shared_data("vehicle")
    X, y = insert_missing_values(vehicle["X"], 0.2), vehicle["y"]
    splits = StratifiedShuffleSplit(2, test_size=0.3, random_state=0)
    ours, imputed = (
        cross_val_score(model, X, y, cv=splits).mean()
        for model in (classifier(), make_pipeline(SimpleImputer(), classifier()))
    )
    assert ours > imputed


def test_extrapolation_reaches_the_estimate_of_plain_em_in_fewer_steps(monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    rows = rng.normal(labels[:, None], size=(200, 4)).cumsum(1)
    rows[rng.random(rows.shape) < 0.4] = np.nan
    with mock.patch.object(
        em.ExpectationStep, "iterate", autospec=True, side_effect=em.ExpectationStep.iterate
    ) as iterate:
        actual = bg.GaussianClassifier().fit(rows, labels)
        step_count = iterate.call_count
        iterate.reset_mock()
        monkeypatch.setattr(em, "_MAX_STEP_LENGTH", 1)
        expected = bg.GaussianClassifier().fit(rows, labels)
    assert step_count < iterate.call_count / 2
    np.testing.assert_allclose(actual.means_, expected.means_, atol=1e-5)
    np.testing.assert_allclose(actual.covariances_, expected.covariances_, atol=1e-5)
