"""Agreement with R's MASS, SciPy, scikit-learn and brute force."""

import numpy as np
import pytest
from oracles import (
    assert_same,
    create_prior,
    ml_covariances,
    ml_log_joint,
    normalize,
    predictive_log_joint,
    refit_without_each,
    simulate_gaussian_data,
)
from scipy import stats
from scipy.special import logsumexp
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import confusion_matrix
from sklearn.naive_bayes import GaussianNB

import bayesgauss as bg
from bayesgauss.core.shrinkage import Shrinkage


@pytest.mark.parametrize("name", ["iris", "pima_ripley", "smarket", "synth", "vehicle", "vowel"])
def test_matches_r(shared_data, name):
    r = shared_data(f"r_reference/{name}")
    X, y = r["X_train"], r["y_train"].astype(str)
    proportions = np.unique(y, return_counts=True)[1] / len(y)
    for prefix, covariance_type in (("qda", "full"), ("lda", "tied")):
        model = bg.GaussianClassifier(covariance_type).fit(X, y)
        assert model.classes_.tolist() == r["classes"].tolist()
        assert_same(model.predict_proba(r["X_test"]), r[f"{prefix}_mle"], 1e-9)
        assert_same(
            model.with_class_prior(proportions).loo_proba(X, y), r[f"{prefix}_mle_loo"], 1e-9
        )
    if name in ("iris", "synth", "vowel"):
        model = bg.BayesianGaussianClassifier(prior=bg.NIW(0, 0, -1, 0)).fit(X, y)
        assert_same(model.predict_proba(r["X_test"]), r["qda_mle_predictive"], 1e-9)
        assert np.isnan(model.log_evidence_)


@pytest.mark.parametrize(
    ("covariance_type", "vowel_errors", "smarket_table"),
    [("tied", [167, 257], [[35, 35], [76, 106]]), ("full", [6, 244], [[30, 20], [81, 121]])],
)
def test_published_figures(shared_data, covariance_type, vowel_errors, smarket_table):
    def predict_dataset(name):
        data = shared_data(name)
        X, y, test = data["X"], data["y"], data["test"]
        return bg.GaussianClassifier(covariance_type).fit(X[~test], y[~test]).predict(X), y, test

    predicted, y, test = predict_dataset("vowel")
    assert [(predicted != y)[rows].sum() for rows in (~test, test)] == vowel_errors
    predicted, y, test = predict_dataset("smarket")
    assert confusion_matrix(predicted[test], y[test]).tolist() == smarket_table


def test_maximum_likelihood_matches_scipy(covariance_type):
    X, y = simulate_gaussian_data()
    model = bg.GaussianClassifier(covariance_type).fit(X, y)
    expected = ml_log_joint(X, y, X, covariance_type)
    assert_same(model.predict_joint_log_proba(X), expected, 1e-10)
    assert_same(model.predict_proba(X), normalize(expected), 1e-12)
    assert_same(model.predict_log_proba(X), np.log(normalize(expected)), 1e-10)
    assert_same(model.score_samples(X), logsumexp(expected, axis=1), 1e-10)
    assert (model.predict(X) == expected.argmax(1)).all()
    dense = ml_covariances(X, y, covariance_type)
    by_type = {
        "full": dense,
        "tied": dense[0],
        "diag": dense.diagonal(0, 1, 2),
        "spherical": dense[:, 0, 0],
    }
    assert_same(model.covariances_, by_type[covariance_type], 1e-12)
    assert not model.floor_.any()


@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_classes"),
    [(40_000, 1, 2), (300, 3, 4), (2500, 40, 12), (1500, 200, 2)],
)
def test_every_kernel_shape_matches_scipy(covariance_type, n_rows, n_features, n_classes):
    X, y = simulate_gaussian_data(n_rows, n_features, n_classes)
    expected = ml_log_joint(X, y, X, covariance_type)
    model = bg.GaussianClassifier(covariance_type).fit(X, y)
    assert_same(model.predict_proba(X), normalize(expected), 1e-9)
    if n_features == 40:
        prior = create_prior(n_features)
        bayes = bg.BayesianGaussianClassifier(covariance_type, prior).fit(X, y)
        expected = predictive_log_joint(X, y, X, covariance_type, prior, n_classes)
        assert_same(bayes.predict_joint_log_proba(X), expected, 1e-8)


def test_matches_scikit_learn(wine):
    for covariance_type, peer in (
        ("diag", GaussianNB(var_smoothing=0)),
        ("tied", LinearDiscriminantAnalysis("lsqr")),
    ):
        ours = bg.GaussianClassifier(covariance_type).fit(*wine)
        assert_same(ours.predict_proba(wine[0]), peer.fit(*wine).predict_proba(wine[0]), 1e-9)


def test_predictive_and_evidence_match_scipy(covariance_type):
    X, y = simulate_gaussian_data()
    prior = create_prior(5)
    model = bg.BayesianGaussianClassifier(covariance_type, prior).fit(X, y)
    expected = predictive_log_joint(X, y, X, covariance_type, prior, 3)
    assert_same(model.predict_joint_log_proba(X), expected, 1e-10)
    sequential = sum(
        predictive_log_joint(X[:i], y[:i], X[[i]], covariance_type, prior, 3)[0, y[i]]
        for i in range(len(y))
    )
    assert model.log_evidence_ == pytest.approx(sequential, abs=1e-8)


def test_a_constant_column_marginalizes_an_explicit_prior(covariance_type):
    X, y = simulate_gaussian_data()
    X[:, 4] = 7
    wide = create_prior(5)
    scale = wide.scale[:4, :4] if covariance_type != "spherical" else np.diag(wide.scale).mean()
    narrow = bg.NIW(
        wide.mean[:4], wide.kappa, wide.df - (covariance_type in ("full", "tied")), scale
    )
    a = bg.BayesianGaussianClassifier(covariance_type, wide).fit(X, y)
    b = bg.BayesianGaussianClassifier(covariance_type, narrow).fit(X[:, :4], y)
    assert_same(a.score_samples(X), b.score_samples(X[:, :4]), 1e-10)
    assert_same(
        a.posterior_mode().score_samples(X), b.posterior_mode().score_samples(X[:, :4]), 1e-10
    )
    assert a.log_evidence_ == pytest.approx(b.log_evidence_, abs=1e-8)


def test_posterior_mode_maximizes_the_posterior_density(covariance_type):
    X, y = simulate_gaussian_data()
    prior = create_prior(5)
    mode = bg.BayesianGaussianClassifier(covariance_type, prior).fit(X, y).posterior_mode()

    def compute_log_posterior(factor):
        fitted, total = factor * mode.covariances_, 0
        for k in range(3):
            c = fitted if covariance_type == "tied" else fitted[k]
            c = c if c.ndim == 2 else np.eye(5) * c
            total += stats.multivariate_normal(mode.means_[k], c).logpdf(X[y == k]).sum()
            total += stats.multivariate_normal(prior.mean, c / prior.kappa).logpdf(mode.means_[k])
        if covariance_type in ("full", "tied"):
            matrices = fitted.reshape(-1, 5, 5).T
            return total + np.sum(stats.invwishart(prior.df, prior.scale).logpdf(matrices))
        scale = np.diag(prior.scale) if covariance_type == "diag" else np.diag(prior.scale).mean()
        return total + stats.invgamma(prior.df / 2, scale=scale / 2).logpdf(fitted).sum()

    assert compute_log_posterior(1) > max(
        compute_log_posterior(0.999), compute_log_posterior(1.001)
    )


@pytest.mark.parametrize("class_prior", [None, [0.2, 0.5, 0.3]])
@pytest.mark.parametrize("method", ["ML", "predictive", "mode"])
def test_leave_one_out_equals_refitting(covariance_type, method, class_prior):
    X, y = simulate_gaussian_data()
    model = bg.GaussianClassifier(covariance_type, class_prior)
    if method != "ML":
        model = bg.BayesianGaussianClassifier(
            covariance_type, create_prior(5), class_prior, point_estimate=method == "mode"
        )
    closed_form = model.fit(X, y).loo_proba(X, y)
    assert_same(closed_form, refit_without_each(model, X, y, range(len(y))), 1e-10)


def test_leave_one_out_takes_the_row_out_of_the_automatic_prior(covariance_type):
    X, y = simulate_gaussian_data()
    result = bg.BayesianGaussianClassifier(covariance_type).fit(X, y).fit_result_
    model = bg.BayesianGaussianClassifier(covariance_type)
    # A search may leave the pooled covariance out of the prior, and with it what is tested here.
    model.fit_result_ = result.with_member(
        result.best_member.copy_with(prior=Shrinkage(20.0, 0.3, 0.0))
    )
    prior, settings = model.prior_, model.shrinkage_
    fraction = settings["strength"] * (1 - settings["diagonal_share"]) / len(y)

    def pool_scatter(X, y):
        total = 0
        for k in range(3):
            rows = X[y == k]
            residual, n = rows.mean(0) - prior.mean, len(rows)
            total += n * (
                np.cov(rows.T, bias=True)
                + np.outer(residual, residual) * prior.kappa / (prior.kappa + n)
            )
        return {"diag": np.diag(total), "spherical": np.trace(total)}.get(covariance_type, total)

    closed_form = model.loo_proba(X, y)
    for i in range(0, len(y), 9):
        rest = np.delete(X, i, 0), np.delete(y, i)
        scale = prior.scale + fraction * (pool_scatter(*rest) - pool_scatter(X, y))
        without = bg.NIW(prior.mean, prior.kappa, prior.df, scale)
        refit = bg.BayesianGaussianClassifier(covariance_type, without).fit(*rest)
        assert_same(closed_form[i], refit.predict_proba(X[[i]])[0], 1e-10)
        unchanged = bg.BayesianGaussianClassifier(covariance_type, prior).fit(*rest)
        assert np.abs(closed_form[i] - unchanged.predict_proba(X[[i]])).max() > 1e-9


def test_leave_one_out_is_not_optimistic_on_noise():
    X = np.random.default_rng(0).normal(size=(60, 300))
    y = np.arange(60) % 2
    proba = bg.BayesianGaussianClassifier().fit(X, y).loo_proba(X, y)
    assert np.mean(proba.argmax(1) == y) < 0.7


def test_leave_one_out_with_a_floor_or_a_singleton_value():
    X, y = simulate_gaussian_data()
    X[:, 4] = X[:, 0] + X[:, 1]
    model = bg.GaussianClassifier()
    assert_same(
        model.fit(X, y).loo_proba(X, y)[:9], refit_without_each(model, X, y, range(9)), 1e-6
    )
    X[:, 4] = 0
    X[7, 4] = 3  # without row 7 the column is constant, and so ignored
    assert_same(model.fit(X, y).loo_proba(X, y)[[7]], refit_without_each(model, X, y, [7]), 1e-6)


def test_maximum_likelihood_leave_one_out_equals_refitting_on_wide_data(covariance_type):
    X, y = np.random.default_rng(0).normal(size=(12, 30)), np.arange(12) % 2
    model = bg.GaussianClassifier(covariance_type)
    assert_same(model.fit(X, y).loo_proba(X, y), refit_without_each(model, X, y, range(12)))


def test_leave_one_out_of_a_one_row_class(covariance_type):
    X, y = simulate_gaussian_data()
    y[0] = 2
    y[1:] = np.minimum(y[1:], 1)
    assert bg.GaussianClassifier(covariance_type).fit(X, y).loo_proba(X, y)[0, 2] == 0
    prior = create_prior(5)
    proba = bg.BayesianGaussianClassifier(covariance_type, prior).fit(X, y).loo_proba(X, y)
    expected = predictive_log_joint(X[1:], y[1:], X[:1], covariance_type, prior, 3)
    assert_same(proba[:1], normalize(expected), 1e-10)


def test_samples_follow_the_model(create_classifier):
    X, y = simulate_gaussian_data()
    model = create_classifier().fit(X, y)
    X_new, y_new = model.sample(40_000, random_state=0)
    assert_same(np.bincount(y_new) / len(y_new), model.class_prior_, 0.01)
    again = bg.GaussianClassifier(model.covariance_type).fit(X_new, y_new)
    assert_same(again.means_, model.means_, 0.06)
    np.testing.assert_allclose(again.covariances_, model.covariances_, rtol=0.1, atol=0.1)
    assert (model.sample(40_000, random_state=0)[0] == X_new).all()


def test_atypicality_is_uniform_over_new_rows(create_classifier):
    X, y = simulate_gaussian_data(4000)
    model, X_new = create_classifier().fit(X[:3000], y[:3000]), X[3000:]
    assert stats.kstest(model.atypicality(X_new), "uniform").statistic < 0.06
    assert model.atypicality(X[:1] + 30)[0] > 0.9999


def test_atypicality_is_uniform_over_rows_with_missing_values(create_classifier):
    X = np.random.default_rng(0).normal(size=(7000, 5))
    model, X_new = create_classifier().fit(X[:3000], np.zeros(3000, int)), X[3000:]
    X_new[::2, 1] = np.nan
    assert stats.kstest(model.atypicality(X_new), "uniform").statistic < 0.04
