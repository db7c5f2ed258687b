"""Every way of predicting and sampling, against the textbook model; and that against SciPy."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS
from oracles import (
    assert_same,
    create_prior,
    ml_log_joint,
    normalize,
    predictive_log_joint,
    simulate_gaussian_data,
)

import bayesgauss as bg
from bayesgauss import reference

VARIABLES = ["mean", "covariance", "class_probability"]


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def fit_both(kind, X, y, class_count):
    """Return an estimator, and the reference classifier that it should equal."""
    if kind == "likelihood":
        fit = jax.jit(reference.fit_maximum_likelihood, static_argnums=2)
        return bg.GaussianClassifier().fit(X, y), fit(X, y, class_count)
    prior = create_prior(X.shape[1]) if kind == "explicit" else "auto"
    model = bg.BayesianGaussianClassifier(prior=prior).fit(X, y)
    fit = jax.jit(reference.fit_posterior_predictive, static_argnums=2)
    return model, fit(X, y, class_count, model.prior_)


def test_reference_matches_scipy():
    X, y = simulate_gaussian_data()
    expected = normalize(ml_log_joint(X, y, X, "full"))
    assert_same(reference.predict_proba(fit_both("likelihood", X, y, 3)[1], X), expected, 1e-12)
    expected = normalize(predictive_log_joint(X, y, X, "full", create_prior(5), 3))
    assert_same(reference.predict_proba(fit_both("explicit", X, y, 3)[1], X), expected, 1e-12)


@pytest.mark.parametrize("kind", ["likelihood", "explicit", "auto"])
@pytest.mark.parametrize(
    "feature_count", [3, *(pytest.param(count, marks=pytest.mark.slow) for count in (30, 110))]
)
def test_every_executor_matches_the_reference(kind, feature_count):
    X, y = simulate_gaussian_data(9000, feature_count)
    model, classifier = fit_both(kind, X[:1500], y[:1500], 3)
    expected = np.asarray(reference.predict_proba(classifier, X))
    for row_count in (1, 40, 1000, 9000):  # the last is compiled in chunks
        assert_same(model.predict_proba(X[:row_count]), expected[:row_count], 1e-9)
    assert_same(model.predict_proba(jnp.asarray(X)), expected, 1e-9)
    assert_same(jax.jit(bg.predict_proba)(model.discriminant_, X), expected, 1e-9)


def test_low_rank_form_matches_the_reference():
    X, y = simulate_gaussian_data(60, 150)
    model, classifier = fit_both("auto", X[:40], y[:40], 3)
    assert model.discriminant_.correction is not None
    assert_same(model.predict_proba(X), reference.predict_proba(classifier, X), 1e-9)


def test_missing_values_match_the_marginal_of_the_reference():
    X, y = simulate_gaussian_data()
    model, (probability, (mean, scale, df)) = fit_both("auto", X, y, 3)
    marginal = reference.Classifier(
        probability, reference.StudentT(mean[:, 2:], scale[:, 2:, 2:], df)
    )
    actual = model.predict_proba(np.where(np.arange(5) < 2, np.nan, X))
    assert_same(actual, reference.predict_proba(marginal, X[:, 2:]), 1e-9)


def test_leave_one_out_and_streams_match_the_reference():
    X, y = simulate_gaussian_data()
    model, classifier = fit_both("explicit", X[1:], y[1:], 3)
    expected = reference.predict_proba(classifier, X[:1])
    assert_same(model.partial_fit(X[:1], y[:1]).loo_proba(X, y)[:1], expected, 1e-9)


@pytest.mark.slow
def test_exact_draws_and_tuned_nuts_match_nuts_on_the_reference_model():
    X, y = simulate_gaussian_data(30, 2)
    prior = create_prior(2)
    mcmc = MCMC(NUTS(reference.niw_model), num_warmup=500, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0), X, y, 3, prior)
    expected = az.from_dict({"posterior": mcmc.get_samples(group_by_chain=True)})
    model = bg.BayesianGaussianClassifier(prior=prior).fit(X, y)
    for method in ("exact", "nuts"):
        actual = model.sample_posterior(method=method, progress_bar=False, random_state=0)
        for name in VARIABLES:
            draws = [each.posterior[name] for each in (actual, expected)]
            for statistic, reduction in (("mean", "mean"), ("sd", "std")):
                a, b = (getattr(each, reduction)(["chain", "draw"]).values for each in draws)
                error = np.hypot(*(az.mcse(each, method=statistic).values for each in draws))
                assert (np.abs(a - b) < 4 * error).all(), (method, name, statistic)
