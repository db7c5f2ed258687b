"""Posterior draws against the closed form, and the validation of requests."""

import subprocess
import sys

import arviz as az
import numpy as np
import pandas as pd
import pytest
from inference_cases import (
    QUIET,
    assert_follows,
    compute_closed_form,
    create_prior,
    estimate_predictive,
    load_iris_subset,
    record_compilations,
    stack_chains,
)
from scipy import stats
from sklearn.base import clone
from sklearn.datasets import load_digits

import bayesgauss as bg
from bayesgauss.backend.compilation import compile_kernel
from bayesgauss.inference import SamplingWarning


def get_first_variance(covariance):
    return stack_chains(covariance.isel(feature=0, other_feature=0, missing_dims="ignore"))


@pytest.mark.parametrize("offset", [0.0, 1e6])
@pytest.mark.parametrize("method", ["exact", pytest.param("nuts", marks=pytest.mark.slow)])
def test_draws_match_the_closed_form(covariance_type, method, offset):
    (X, y), prior = load_iris_subset(offset), create_prior(offset)
    classifier = bg.BayesianGaussianClassifier(covariance_type, prior).fit(X, y)
    result = classifier.sample_posterior(method=method, **QUIET)
    posterior, (variance, mean) = (
        result.posterior,
        compute_closed_form(X, y, prior, covariance_type),
    )
    assert_follows(get_first_variance(posterior["covariance"]), variance)
    assert_follows(stack_chains(posterior["mean"])[..., 0], mean)
    count = np.bincount(y)
    assert_follows(stack_chains(posterior["class_probability"]), stats.beta(1 + count, 32 - count))
    covariance = stack_chains(posterior["covariance"])
    error = covariance.std(0) / np.sqrt(len(covariance) / 2)
    assert (np.abs(covariance.mean(0) - classifier.covariances_) < 4.5 * error).all()

    summary = az.summary(result)
    assert {name.split("[")[0] for name in summary.index} == set(posterior.data_vars)
    assert set(posterior.data_vars) == {"mean", "covariance", "class_probability"}
    assert (summary["r_hat"].astype(float) < 1.02).all()


def test_prior_draws_have_the_inverse_wishart_variance():
    classifier = bg.BayesianGaussianClassifier(prior=bg.NIW(0, 1, 10, 1)).fit(*load_iris_subset())
    prior = classifier.sample_posterior(draws=40_000, chains=1, **QUIET).prior
    assert stack_chains(prior["covariance"])[..., 0, 1].var() == pytest.approx(0.00357, rel=0.06)
    assert_follows(get_first_variance(prior["covariance"]), stats.invgamma(4.5, scale=0.5))
    assert_follows(stack_chains(prior["class_probability"]), stats.beta(1, 2))


@pytest.mark.slow
def test_a_second_run_of_the_same_shape_compiles_nothing():
    X, y = load_iris_subset()
    classifier = bg.BayesianGaussianClassifier(prior=create_prior())
    compile_kernel.cache_clear()
    with record_compilations() as compilations:
        first = classifier.fit(X, y).sample_posterior(method="nuts", **QUIET)
    assert compilations and compile_kernel.cache_info().currsize == 1
    many = pd.DataFrame(np.tile(X, (30_000, 1)), columns=["a", "b"])
    large_fit = clone(classifier).fit(many, np.tile(y, 30_000))
    with record_compilations() as compilations:
        second = classifier.sample_posterior(method="nuts", **QUIET)
        large = large_fit.sample_posterior(method="nuts", draws=900, **QUIET)
    assert second.posterior.equals(first.posterior)
    # The same program and as few steps, so 900,000 rows cost what 30 do.
    assert not compilations
    assert large.sample_stats["n_steps"].mean() < 1.5 * first.sample_stats["n_steps"].mean()


@pytest.mark.slow
def test_unconverged_nuts_warns_with_a_remedy(capsys):
    classifier = bg.BayesianGaussianClassifier(prior=create_prior()).fit(*load_iris_subset())
    with pytest.warns(SamplingWarning) as caught:
        classifier.sample_posterior(method="nuts", draws=40, target_accept=0.02, random_state=0)
    text = " ".join(str(each.message) for each in caught)
    assert "Raise target_accept" in text and "R-hat" in text and "effective sample size" in text
    assert {each.filename for each in caught if each.category is SamplingWarning} == {__file__}
    assert "540/540" in capsys.readouterr().err


def test_weights_repeat_rows_in_the_posterior_and_the_log_likelihood():
    X, y = load_iris_subset()
    weight = np.arange(30) % 3
    classifier = bg.BayesianGaussianClassifier(prior=create_prior())
    repeated = classifier.fit(X.repeat(weight, 0), y.repeat(weight)).sample_posterior(**QUIET)
    result = classifier.fit(X, y, weight).sample_posterior(X, y, sample_weight=weight, **QUIET)
    np.testing.assert_allclose(result.posterior["mean"], repeated.posterior["mean"])
    draw, joint = result.posterior.isel(chain=2, draw=7), result.log_likelihood["joint"]
    assert joint["row"].values.tolist() == np.arange(30).repeat(weight).tolist()
    expected = [
        stats.multivariate_normal(draw["mean"][k], draw["covariance"][k]).logpdf(x)
        + np.log(draw["class_probability"].values[k])
        for x, k in zip(X, y, strict=True)
    ]
    np.testing.assert_allclose(joint[2, 7], np.repeat(expected, weight))


def test_predictive_draws_follow_the_student_t_predictives():
    X, y = load_iris_subset()
    classifier = bg.BayesianGaussianClassifier(prior=create_prior()).fit(X, y)
    result = classifier.sample_posterior(X, y, predictive_draws=1000, **QUIET)
    df, center, scale = compute_closed_form(X, y, create_prior(), "full")[1].args
    predictive_scale = scale * np.sqrt(3 + np.bincount(y))
    assert_follows(
        stack_chains(result.posterior_predictive["x"])[..., 0],
        stats.t(df[y], center[y], predictive_scale[y]),
    )
    prior_predictive = stats.t(8, 5, np.sqrt(1.2 / 8 * 1.5))
    assert_follows(stack_chains(result.prior_predictive["x"])[..., 0], prior_predictive)
    np.testing.assert_array_equal(result.observed_data["x"], X)


def test_fixed_entries_are_not_exported_and_an_empty_class_keeps_its_prior():
    X, y = load_iris_subset()
    X = np.c_[X[:, 0], np.full(30, 0.1), X[:, 1]][y < 2]
    classifier = bg.BayesianGaussianClassifier(
        prior=bg.NIW(4, 2, 9, 1), class_prior=[0.5, 0.3, 0.2]
    )
    result = classifier.partial_fit(X, y[y < 2], classes=[0, 1, 2]).sample_posterior(**QUIET)
    assert set(result.posterior.data_vars) == {"mean", "covariance"}
    assert result.posterior["feature"].values.tolist() == [0, 2]
    assert_follows(
        get_first_variance(result.posterior["covariance"])[:, 2], stats.invgamma(3.5, scale=0.5)
    )
    actual = estimate_predictive(result, X + np.array([0, 1e6, 0]))
    np.testing.assert_allclose(actual, classifier.predict_proba(X), atol=0.02)


@pytest.mark.slow
def test_an_improper_prior_has_no_prior_draws():
    (X, y), prior = load_iris_subset(), bg.NIW(np.zeros(2), 0, 0, np.zeros((2, 2)))
    classifier = bg.BayesianGaussianClassifier(prior=prior).fit(X, y)
    result = classifier.sample_posterior(method="nuts", **QUIET)
    assert not hasattr(result, "prior")
    assert_follows(
        get_first_variance(result.posterior["covariance"]),
        compute_closed_form(X, y, prior, "full")[0],
    )
    with pytest.raises(ValueError, match="needs a proper prior"):
        classifier.sample_posterior(model="hierarchical")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "metropolis"}, "Choose one of"),
        ({"model": "t"}, "Choose one of"),
        ({"draws": 0}, "draws is 0"),
        ({"chains": 2.5}, "Pass a whole number"),
        ({"target_accept": 1}, "between 0 and 1"),
        ({"model": "hierarchical", "method": "exact"}, "method='nuts'"),
        ({"model": "student_t"}, "Pass the training X and y"),
        (
            {"model": "student_t", "X": load_iris_subset()[0][:9], "y": load_iris_subset()[1][:9]},
            "Pass all",
        ),
        ({"X": load_iris_subset()[0]}, "Pass the training X and y"),
        ({"X": load_iris_subset(5)[0], "y": load_iris_subset()[1]}, "not the rows"),
        ({"predictive_draws": 5}, "Pass X and y"),
        ({"draws": 10**12}, "fewer draws"),
    ],
)
def test_invalid_arguments_raise(options, message):
    classifier = bg.BayesianGaussianClassifier(prior=create_prior()).fit(*load_iris_subset())
    with pytest.raises(ValueError, match=message):
        classifier.sample_posterior(**options)


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("row_count", [150, 6000])
@pytest.mark.parametrize("change", ["other_rows", "permuted_labels", "omitted_weights"])
def test_rows_other_than_the_training_rows_raise(covariance_type, change, row_count, has_missing):
    rng, y = np.random.default_rng(0), np.arange(row_count) % 3
    X, other = np.clip(rng.normal(size=(2, row_count, 2)) + y[:, None], -1, 3)  # the same range
    X[::10, 0] = np.nan if has_missing else X[::10, 0]
    weight = rng.integers(1, 4, row_count) if change == "omitted_weights" else None
    classifier = bg.BayesianGaussianClassifier(covariance_type, create_prior()).fit(X, y, weight)
    bg.inference.model_data(
        classifier, X[::-1], y[::-1], sample_weight=weight if weight is None else weight[::-1]
    )
    rows = {"other_rows": (other, y), "permuted_labels": (X, rng.permutation(y))}.get(
        change, (X, y)
    )
    with pytest.raises(ValueError, match="not the rows that the model was fitted on"):
        classifier.sample_posterior(*rows, draws=2)


def test_a_subset_of_the_training_rows_gets_its_log_likelihood():
    X, y = load_iris_subset()
    classifier = bg.BayesianGaussianClassifier(prior=create_prior()).fit(X, y)
    whole, part = (
        classifier.sample_posterior(X[::step], y[::step], **QUIET).log_likelihood["joint"].values
        for step in (1, 2)
    )
    np.testing.assert_allclose(part, whole[..., ::2])
    with pytest.raises(ValueError, match="not the rows"):
        classifier.sample_posterior(X[:9], y[-9:])


def test_maximum_likelihood_has_no_posterior():
    with pytest.raises(ValueError, match="Fit a BayesianGaussianClassifier"):
        bg.inference.model_data(bg.GaussianClassifier().fit(*load_iris_subset()))


def test_exact_draws_and_uncertainty_do_not_import_jax():
    script = """
import sys
import bayesgauss as bg
from sklearn.datasets import load_wine

X, y = load_wine(return_X_y=True)
result = bg.BayesianGaussianClassifier().fit(X, y).sample_posterior(X, y, predictive_draws=5)
X[::2, 0] = float("nan")
bg.uncertainty(result, X)
assert not {"jax", "numpyro"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_exceeding_max_gb_raises_with_a_specific_remedy():
    classifier = bg.BayesianGaussianClassifier(prior=bg.NIW(0, 1, 70, 1))
    with pytest.raises(ValueError, match="simpler covariance_type"):
        classifier.fit(*load_digits(return_X_y=True)).sample_posterior(max_gb=1)
    X, y = (np.repeat(each, 5000, 0) for each in load_iris_subset())
    with pytest.raises(ValueError, match="log_likelihood=False"):
        classifier.fit(X, y).sample_posterior(X, y, max_gb=1)
    assert "mean" in classifier.sample_posterior(X, y, log_likelihood=False, max_gb=1).posterior
