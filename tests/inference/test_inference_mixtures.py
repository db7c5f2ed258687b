"""Posteriors of ``BayesianMixtureClassifier``: components, tails and transforms."""

import warnings

import arviz as az
import numpy as np
import pytest
from inference_cases import (
    QUIET,
    assert_follows,
    create_prior,
    evaluate_model,
    load_iris_subset,
    stack_chains,
)
from scipy import special, stats

import bayesgauss as bg
from bayesgauss.inference import SamplingWarning, nuts
from bayesgauss.inference.relabeling import relabel_components

MEANS = np.array([[0.0, 0.0], [7.0, 1.0], [1.0, 6.0], [8.0, 8.0]])
SCALES = (
    np.array([[[1, r], [r, 1]] for r in (0.6, 0.0, -0.5, 0.3)]) * np.c_[[1, 0.5, 1.5, 1]][..., None]
)
WEIGHTS = np.array([0.3, 0.7, 0.6, 0.4])
TAIL_DF = 4.0
WEAK_PRIOR = bg.NIW(4.0, 0.01, 3.0, 1.0)


def simulate_mixture(row_count, seed):
    """Return two equal classes of two Student-t components each."""
    rng, y = np.random.default_rng(seed), np.arange(row_count) % 2
    component = 2 * y + (rng.random(row_count) > WEIGHTS[2 * y])
    noise = np.matvec(np.linalg.cholesky(SCALES)[component], rng.normal(size=(row_count, 2)))
    return MEANS[component] + noise * np.sqrt(TAIL_DF / rng.chisquare(TAIL_DF, (row_count, 1))), y


def create_sites(data, rng):
    """Return arbitrary values of a mixture's sample sites."""
    component_count, feature_count = data.prior.mean.shape
    return {
        "whitener": np.tril(rng.uniform(0.5, 2, (component_count, feature_count, feature_count))),
        "location": rng.normal(size=(component_count, feature_count)),
        "class_probability": rng.dirichlet(np.ones(len(data.count))),
        "component_weight": np.hstack([rng.dirichlet(np.ones(n)) for n in data.component_sizes]),
    }


def export_sites(sites, data, draw_count=1, **options):
    """Return a posterior in which every draw equals ``sites``."""
    samples = {name: np.repeat([[value]], draw_count, axis=1) for name, value in sites.items()}
    return bg.inference.to_arviz(samples, data, log_likelihood=True, random_state=0, **options)


def read_transform(result):
    return (result.constant_data[f"transform_{name}"].values for name in ("center", "scale"))


def test_one_gaussian_component_has_the_conjugate_posterior():
    X, y = load_iris_subset()
    actual, expected = (
        classifier.fit(X, y).sample_posterior(X, y, predictive_draws=2, **QUIET)
        for classifier in (
            bg.BayesianMixtureClassifier(1, np.inf, prior=create_prior(), calibrate=False),
            bg.BayesianGaussianClassifier(prior=create_prior()),
        )
    )
    assert actual.identical(expected)


def test_a_transform_alone_has_exact_draws_in_the_units_of_the_data():
    X, y = load_iris_subset()
    X[:, 0] = np.exp(3 * X[:, 0] - 15)
    classifier = bg.BayesianMixtureClassifier(1, feature_transform="asinh", calibrate=False)
    result = classifier.fit(X, y).sample_posterior(X, y, predictive_draws=1000, **QUIET)
    assert result.posterior.attrs["method"] == "exact"
    assert result.constant_data["transform_scale"][0] > 0
    joint = np.exp(bg.inference.joint_log_proba(result, X)).mean(["chain", "draw"]).values
    expected = np.exp(classifier.predict_joint_log_proba(X))
    np.testing.assert_allclose(joint[range(30), y], expected[range(30), y], rtol=0.1)
    rows, labels = classifier.sample(6000, random_state=0)
    replicas = stack_chains(result.posterior_predictive["x"])[:, -1]
    assert stats.ks_2samp(replicas, rows[labels == 2]).pvalue.min() > 0.001


@pytest.fixture(scope="module")
def general_case():
    """A fit with unequal numbers of components, tails, a transform, weights and missing values."""
    (X, y), rng = simulate_mixture(120, 0), np.random.default_rng(0)
    X[:, 0], y[:12] = np.sinh(X[:, 0]), 2
    X[::7, 0] = X[::5, 1] = np.nan
    weight = rng.integers(1, 3, 120)
    classifier = bg.BayesianMixtureClassifier(2, TAIL_DF, "asinh").fit(X, y, weight)
    data = bg.inference.model_data(classifier, X, y, sample_weight=weight)
    assert data.component_sizes == (2, 2, 1)
    return X, y, weight, data, create_sites(data, rng)


def test_the_mixture_likelihood_matches_scipy(general_case):
    X, y, weight, data, sites = general_case
    result, (factors, draw) = export_sites(sites, data), evaluate_model(data, sites)
    center, scale = read_transform(result)
    assert scale[0] > 0
    with np.errstate(all="ignore"):
        mapped = np.where(scale > 0, np.arcsinh((X - center) / scale), X)
        log_jacobian = -np.nansum(np.where(scale > 0, np.log(np.hypot(scale, X - center)), 0), 1)
    components = np.zeros((120, 5))
    for n, m in np.ndindex(components.shape):
        if (observed := ~np.isnan(X[n])).any():
            arguments = draw["mean"][m, observed], draw["scale"][m][np.ix_(observed, observed)]
            components[n, m] = stats.multivariate_t(*arguments, TAIL_DF).logpdf(mapped[n, observed])
    densities = np.add.reduceat(np.exp(components) * sites["component_weight"], [0, 2, 4], axis=1)
    joint = np.log(densities * sites["class_probability"]) + log_jacobian[:, None]
    np.testing.assert_allclose(bg.inference.joint_log_proba(result, X)[0, 0], joint)
    expected = weight * joint[range(120), y]
    np.testing.assert_allclose(result.log_likelihood["joint"][0, 0].groupby("row").sum(), expected)
    # The model's density is that of transformed, standardised values.
    constant = weight @ (~np.isnan(X) @ np.log(data.unit) - log_jacobian)
    assert sum(factors.values()) == pytest.approx(expected.sum() + constant)


def test_predictive_draws_follow_the_mixture(general_case):
    *_, data, sites = general_case
    result = export_sites(sites, data, 100, predictive_draws=100)
    y = result.constant_data["y"].values
    draw, (center, scale) = result.posterior.isel(chain=0, draw=0), read_transform(result)
    replicas = result.posterior_predictive["x"].values[:, :, y == 1, 0].reshape(-1, 1)
    components = stats.t(TAIL_DF, draw["mean"][2:4, 0], np.sqrt(draw["scale"].values[2:4, 0, 0]))
    cdf = components.cdf(np.arcsinh((replicas - center[0]) / scale[0]))
    assert_follows(cdf @ sites["component_weight"][2:4], stats.uniform())


def test_a_mixture_posterior_survives_netcdf(general_case, tmp_path):
    X, _, _, data, sites = general_case
    result = export_sites(sites, data, 2)
    result.to_netcdf(tmp_path / "draws.nc")
    loaded = az.from_netcdf(tmp_path / "draws.nc")
    assert loaded.posterior["scale"].dims[2:] == ("component", "feature", "other_feature")
    assert loaded.constant_data["component_class"].values.tolist() == [0, 0, 1, 1, 2]
    assert bg.uncertainty(loaded, X).equals(bg.uncertainty(result, X))
    loaded["posterior"] = loaded.posterior.isel(component=[0, 2, 4])
    with pytest.raises(ValueError, match="component coordinate has been selected"):
        bg.uncertainty(loaded, X)


def test_relabeling_undoes_permutations_within_classes():
    X, y = simulate_mixture(300, 0)
    data = bg.inference.model_data(bg.BayesianMixtureClassifier(3).fit(X, y), X, y)
    fit, rng = data.approximation, np.random.default_rng(0)
    expected = {
        "location": fit.mean,
        "whitener": np.linalg.inv(np.linalg.cholesky(fit.scale / fit.df[:, None, None])),
        "component_weight": (1 + fit.count) / 153,
    }
    first, second = data.component_sizes
    assert min(first, second) >= 2 and max(first, second) == 3
    orders = np.array(
        [np.r_[rng.permutation(first), first + rng.permutation(second)] for _ in range(20)]
    )
    actual = relabel_components({name: value[orders] for name, value in expected.items()}, data)
    for name, value in expected.items():
        assert (actual[name] == value).all(), name


def test_a_mixture_needs_all_of_its_rows():
    X, y = simulate_mixture(100, 0)
    classifier = bg.BayesianMixtureClassifier().fit(X, y)
    with pytest.raises(ValueError, match=r"mixture.*Pass the training X and y"):
        classifier.sample_posterior()
    with pytest.raises(ValueError, match="not the rows"):
        classifier.sample_posterior(X[:50], y[:50])
    with pytest.raises(ValueError, match="method='nuts'"):
        classifier.sample_posterior(X, y, method="exact")


def test_a_stack_names_best_estimator():
    X, y = simulate_mixture(100, 0)
    stack = bg.AutoGaussianClassifier().fit(X, y)
    with pytest.raises(ValueError, match="best_estimator_"):
        bg.inference.model_data(stack, X, y)
    np.testing.assert_allclose(bg.uncertainty(stack, X)["probability"], stack.predict_proba(X))
    data = bg.inference.model_data(stack.best_estimator_, X, y)
    assert len(data.prior.mean) == len(stack.best_estimator_.means_)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesgauss.inference.SamplingWarning")
def test_planted_components_and_tails_are_recovered_and_covered():
    expected = {"mean": MEANS, "scale": SCALES, "component_weight": WEIGHTS, "tail_df": TAIL_DF}
    covered, medians = {name: [] for name in expected}, {name: [] for name in expected}
    options = {
        "model": "student_t",
        "chains": 1,
        "warmup": 150,
        "draws": 200,
        "progress_bar": False,
    }
    for seed in range(40):
        X, y = simulate_mixture(400, seed)
        classifier = bg.BayesianMixtureClassifier(2, 10.0, prior=WEAK_PRIOR, calibrate=False)
        result = classifier.fit(X, y).sample_posterior(X, y, random_state=seed, **options)
        order = np.lexsort((classifier.means_[:, 0], classifier.component_class_))
        posterior = result.posterior.isel(chain=0, component=order)
        for name, value in expected.items():
            lower, median, upper = np.quantile(posterior[name], [0.05, 0.5, 0.95], axis=0)
            covered[name].append((lower < value) & (value < upper))
            medians[name].append(median)
    for name, value in expected.items():
        np.testing.assert_allclose(
            np.mean(medians[name], 0), value, rtol=0.1, atol=0.06, err_msg=name
        )
    # Three standard errors, with the number of independent intervals in each data set.
    for name, count in {"mean": 8, "scale": 4, "component_weight": 2}.items():
        assert abs(np.mean(covered[name]) - 0.9) < 3 * np.sqrt(0.09 / (40 * count)), name
    assert np.mean(covered["tail_df"]) > 0.9 - 3 * np.sqrt(0.09 / 40)


@pytest.mark.slow
def test_label_switching_gives_no_false_diagnostics(monkeypatch):
    """Two components with one mean and weak separation switch labels within a chain."""
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    X = rng.normal(size=(40, 1)) * rng.choice([0.4, 1.5], (40, 1))
    for module in ("clustering", "em"):  # labels switch in small classes, which would not be split
        monkeypatch.setattr(f"bayesgauss.fitting.latent.{module}.MIN_COMPONENT_ROWS", 1)
    classifier = bg.BayesianMixtureClassifier(2, prior=bg.NIW(0, 2, 3, 1)).fit(X, y)
    switched = []

    def record_switches(sites, data):
        relabeled = relabel_components(sites, data)
        switched.extend((relabeled["location"] != sites["location"]).any((1, 2)))
        return relabeled

    monkeypatch.setattr(nuts, "relabel_components", record_switches)
    with warnings.catch_warnings(action="error", category=SamplingWarning):
        result = classifier.sample_posterior(X, y, method="nuts", target_accept=0.95, **QUIET)
    assert 0.1 < np.mean(switched) < 0.9
    assert az.rhat(result).to_dataset().max().to_dataarray().max() < 1.02
    draw = result.posterior.isel(chain=3, draw=9, feature=0, other_feature=0)
    density = stats.norm(draw["mean"], np.sqrt(draw["covariance"])).logpdf(X)
    density = special.logsumexp(
        (density + np.log(draw["component_weight"].values)).reshape(40, 2, 2), 2
    )
    expected = density[range(40), y] + np.log(draw["class_probability"].values[y])
    np.testing.assert_allclose(result.log_likelihood["joint"][3, 9], expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesgauss.inference.SamplingWarning")
def test_the_best_estimator_of_a_stack_has_uncertainty():
    (X, y), (X_new, y_new) = simulate_mixture(200, 0), simulate_mixture(1000, 1)
    best = bg.AutoGaussianClassifier().fit(X, y).best_estimator_
    result = best.sample_posterior(X, y, chains=1, warmup=200, draws=200, **QUIET)
    joint = bg.inference.joint_log_proba(result, X_new).values
    predicted = special.logsumexp(joint, (0, 1)).argmax(1)
    assert np.mean(predicted == y_new) > best.score(X_new, y_new) - 0.02
