"""The Gibbs sampler, against NUTS and closed forms, and the choice between the samplers."""

import subprocess
import sys

import arviz as az
import numpy as np
import pytest
from inference_cases import (
    QUIET,
    assert_follows,
    compute_closed_form,
    create_prior,
    load_iris_subset,
    stack_chains,
)

import bayesgauss as bg
from bayesgauss.inference import SamplingWarning

PRIOR = bg.NIW(0.0, 0.2, 6.0, 3.0)
SHORT = {"draws": 20, "warmup": 5, "chains": 2, **QUIET}
ignore_sampling_warning = pytest.mark.filterwarnings("ignore::bayesgauss.inference.SamplingWarning")


def create_case(latent, covariance_type="full", **options):
    """Return a classifier that is fitted with the ``latent`` variables, and its training rows."""
    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    X = rng.standard_t(4 if "tail" in latent else 100, (60, 3)) @ np.triu(np.full((3, 3), 0.7))
    X[:, 0] += 1.5 * y
    options = {"prior": PRIOR, "calibrate": False} | options
    if "component" in latent:
        X[:, 1:] += 5 * ((y == 0) & (np.arange(60) < 28))[:, None]
        is_kept = (y == 0) | (np.arange(60) < 36)  # class 1 has too few rows to split
        X, y = X[is_kept], y[is_kept]
    if "missing" in latent:
        X[rng.random(X.shape) < 0.25] = np.nan
    if "level" in latent:
        X = np.c_[X, rng.binomial(2, 0.25 + 0.5 * y)]
        X[::9, -1] = np.nan
        options["categorical_features"] = [3]
    if "label" in latent:
        y = np.where(np.arange(len(y)) % 5 < 2, -1, y) if "component" not in latent else y
        y[-6:] = options["unlabeled_value"] = -1
    weight = (np.arange(len(y)) > 0) * rng.integers(1, 4, len(y)) if "weight" in latent else None
    if latent & {"component", "tail"}:
        tail_df = 4.0 if "tail" in latent else np.inf
        classifier = bg.BayesianMixtureClassifier(1 + ("component" in latent), tail_df, **options)
    else:
        classifier = bg.BayesianGaussianClassifier(covariance_type, **options)
    return classifier.fit(X, y, sample_weight=weight), {"X": X, "y": y, "sample_weight": weight}


def assert_matches_nuts(classifier, rows):
    """Compare three quantiles of every variable, within 4.5 Monte Carlo standard errors."""
    actual = classifier.sample_posterior(**rows, **QUIET)
    expected = classifier.sample_posterior(**rows, method="nuts", **QUIET)
    assert actual.posterior.attrs["method"] == "gibbs"
    assert set(expected.children) - set(actual.children) == {"sample_stats"}
    for group in ("posterior", "log_prior"):
        assert set(actual[group].data_vars) == set(expected[group].data_vars)
    for name, reference in expected.posterior.data_vars.items():
        assert actual.posterior[name].dims == reference.dims
        thresholds = reference.quantile([0.1, 0.5, 0.9], ["chain", "draw"])
        indicators = [1.0 * (each.posterior[name] < thresholds) for each in (actual, expected)]
        is_varying = reference.std(["chain", "draw"]) > 1e-12
        error = np.hypot(*(az.mcse(each) for each in indicators)).where(is_varying)
        assert error.max() < 0.04, name
        difference = (indicators[0] - indicators[1]).mean(["chain", "draw"])
        assert abs(difference / error).max() < 4.5, name


@ignore_sampling_warning
def test_gibbs_matches_nuts_with_missing_values():
    assert_matches_nuts(*create_case({"missing"}, "diag"))


@pytest.mark.slow
@ignore_sampling_warning
@pytest.mark.parametrize(
    ("latent", "covariance_type", "options"),
    [
        ("component", "full", {}),
        ("tail", "full", {}),
        ("missing", "full", {}),
        ("missing", "full", {"prior": bg.NIW(0, 0, 0, 0)}),
        ("label", "full", {"class_prior": [0.2, 0.8]}),
        ("missing label weight", "tied", {}),
        ("missing label level", "diag", {}),
        ("missing label", "spherical", {}),
        ("component tail missing label level weight", "full", {}),
    ],
)
def test_gibbs_matches_nuts(latent, covariance_type, options):
    classifier, rows = create_case(set(latent.split()), covariance_type, **options)
    assert len(classifier.means_) == 2 + ("component" in latent)
    assert_matches_nuts(classifier, rows)


def test_empty_rows_leave_the_closed_form_posterior(covariance_type):
    X, y = load_iris_subset()
    variance, mean = compute_closed_form(X, y, create_prior(), covariance_type)
    X = np.r_[X, np.full((6, 2), np.nan)]
    y = np.r_[y, np.arange(6) % 3]
    classifier = bg.BayesianGaussianClassifier(covariance_type, create_prior()).fit(X, y)
    posterior = classifier.sample_posterior(X, y, warmup=20, draws=600, **QUIET).posterior
    assert posterior.attrs["method"] == "gibbs"
    first = posterior.isel(feature=0, other_feature=0, missing_dims="ignore")
    assert_follows(stack_chains(first["mean"]), mean)
    assert_follows(stack_chains(first["covariance"]), variance)


@ignore_sampling_warning
def test_integer_weights_give_the_draws_of_repeated_rows():
    classifier, rows = create_case({"missing", "label", "level", "weight"})
    actual = classifier.sample_posterior(**rows, **SHORT).posterior
    X, y = (rows[name].repeat(rows["sample_weight"], 0) for name in ("X", "y"))
    # The starts differ by EM's tolerance.
    expected = classifier.fit(X, y).sample_posterior(X, y, **SHORT).posterior
    for name in expected.data_vars:
        np.testing.assert_allclose(actual[name], expected[name], atol=0.01)


def test_categorical_features_alone_match_enumerated_labels():
    X = np.array([0, 0, 0, 1, 1, 1, 0, 0, 0])[:, None]
    y = np.array([0, 0, 0, 0, 1, 1, -1, -1, -1])
    options = {"categorical_features": [0], "unlabeled_value": -1}
    classifier = bg.BayesianGaussianClassifier(**options).fit(X, y)
    posterior = classifier.sample_posterior(X, y, warmup=20, **QUIET).posterior
    weights, means = [], []
    for completion in np.ndindex(2, 2, 2):
        labels = np.r_[y[:6], completion]
        fit = bg.BayesianGaussianClassifier(**options).fit(X, labels)
        weights.append(np.exp(fit.log_evidence_))
        means.append(fit.class_prior_)
    actual = posterior["class_probability"].mean(["chain", "draw"])
    np.testing.assert_allclose(actual, np.average(means, 0, weights), atol=0.015)


def test_chains_in_different_modes_warn(capsys):
    """Two components for three symmetric clusters: the posterior has three equal modes."""
    angles = np.arange(120) % 3 * 2 * np.pi / 3
    X = 8 * np.c_[np.cos(angles), np.sin(angles)] + np.random.default_rng(0).normal(size=(120, 2))
    y = np.zeros(120, int)
    classifier = bg.BayesianMixtureClassifier(2).fit(X, y)
    with pytest.warns(SamplingWarning, match="n_components") as caught:
        result = classifier.sample_posterior(X, y, chains=8, warmup=40, draws=60, random_state=0)
    assert "R-hat" in str(caught[0].message) and caught[0].filename == __file__
    assert result.log_likelihood["joint"].mean("draw").std("chain").mean() > 0.3
    assert "100/100" in capsys.readouterr().err


@ignore_sampling_warning
@pytest.mark.parametrize(
    ("latent", "fit_options", "options", "cause"),
    [
        ("missing", {"sample_weight": np.full(60, 0.5)}, {}, "fractional sample_weight"),
        ("missing", {"groups": np.arange(60) % 2 + 2 * (np.arange(60) // 10)}, {}, "groups"),
        ("missing", {}, {"model": "hierarchical"}, "hierarchical"),
        ("missing", {}, {"model": "student_t"}, "student_t"),
        ("label", {}, {}, "improper prior"),
    ],
)
def test_nuts_is_required_where_gibbs_is_inexact(latent, fit_options, options, cause, monkeypatch):
    classifier, rows = create_case({latent})
    if "groups" in fit_options:
        rows["X"] += 3 * np.random.default_rng(0).normal(size=(12, 3))[fit_options["groups"]]
    if cause == "improper prior":
        classifier.set_params(prior=bg.NIW(0, 0, 0, 0))
    classifier.fit(rows["X"], rows["y"], **fit_options)
    rows["sample_weight"] = fit_options.get("sample_weight")
    with pytest.raises(ValueError, match=f"{cause}.*Use method='nuts'"):
        classifier.sample_posterior(**rows, **options, method="gibbs")

    def interrupt_nuts(*arguments):
        raise InterruptedError

    monkeypatch.setattr("bayesgauss.inference.nuts.run_nuts", interrupt_nuts)
    with pytest.raises(InterruptedError):
        classifier.sample_posterior(**rows, **options)


def test_gibbs_without_latent_variables_gives_exact_draws():
    classifier = bg.BayesianGaussianClassifier().fit(*load_iris_subset())
    actual = classifier.sample_posterior(method="gibbs", **SHORT)
    assert actual.identical(classifier.sample_posterior(method="exact", **SHORT))


def test_large_weights_exceed_max_gb_before_rows_are_repeated():
    classifier, rows = create_case({"missing"})
    rows["sample_weight"] = np.full(60, 10**9)
    with pytest.raises(ValueError, match="method='nuts' for large weights"):
        classifier.fit(**rows).sample_posterior(**rows, max_gb=1)


def test_gibbs_does_not_import_jax():
    script = """
import sys
import bayesgauss as bg
from sklearn.datasets import load_iris
X, y = load_iris(return_X_y=True)
X[::5, 0] = float("nan")
bg.BayesianMixtureClassifier().fit(X, y).sample_posterior(X, y, warmup=5, draws=20)
assert "jaxlib" not in sys.modules  # ArviZ registers "jax" as a lazy module
"""
    subprocess.run([sys.executable, "-c", script], check=True)
