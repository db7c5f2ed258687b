"""The exported DataTree, as ArviZ's functions use it."""

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import pandas as pd
import pytest
import xarray as xr
from inference_cases import QUIET, compute_closed_form, create_prior, load_iris_subset
from numpyro.infer import MCMC, NUTS
from scipy import stats

import bayesgauss as bg


@pytest.mark.parametrize(
    ("labels", "columns"),
    [
        (["b", "a$", "é"], ["mean", "class"]),
        ([7, -1, 2**60], [10, 3]),
        pytest.param([True, False, True], [("a", 1), ("a", 2)], marks=pytest.mark.slow),
    ],
)
def test_arviz_works_and_names_survive_netcdf(labels, columns, tmp_path):
    X, y = load_iris_subset()
    X, y = pd.DataFrame(X, columns=columns), np.array(labels)[y]
    classifier = bg.BayesianGaussianClassifier(prior=create_prior()).fit(X, y)
    result = classifier.sample_posterior(X, y, draws=200, predictive_draws=3, **QUIET)
    result.to_netcdf(tmp_path / "draws.nc")
    loaded = az.from_netcdf(tmp_path / "draws.nc")
    classes = loaded.posterior["class"].values.tolist()
    assert classes == sorted(set(labels)) and type(classes[0]) is type(labels[0])
    names = [str(name) if isinstance(name, tuple) else name for name in columns]
    assert loaded.posterior["feature"].values.tolist() == names
    assert bg.uncertainty(loaded, X).equals(bg.uncertainty(result, X))
    assert len(az.summary(loaded)) == 7 * len(classes)
    forest = az.plot_forest(loaded, var_names=["mean"], combined=True, point_estimate="mean")
    markers = forest.viz["point_estimate"]["mean"].transpose("class", "feature")
    assert markers["class"].values.tolist() == classes
    plotted = [marker.get_offsets()[0, 0] for marker in markers.values.flat]
    expected = result.posterior["mean"].mean(["chain", "draw"]).values.ravel()
    np.testing.assert_allclose(plotted, expected)
    plt.close("all")


def test_loo_is_close_to_refitting():
    (X, y), classifier = load_iris_subset(), bg.BayesianGaussianClassifier(prior=create_prior())
    loo = az.loo(classifier.fit(X, y).sample_posterior(X, y, **QUIET))
    exact = sum(
        classifier.fit(np.delete(X, i, 0), np.delete(y, i)).predict_joint_log_proba(X[[i]])[0, y[i]]
        for i in range(len(y))
    )
    assert loo.elpd == pytest.approx(exact, abs=0.5)


def compute_inverse_wishart_log_density(matrices, df, scale, covariance_type):
    """Return SciPy's log density of one draw of an exported matrix variable."""
    if covariance_type in ("full", "tied"):
        return sum(stats.invwishart(df, scale).logpdf(m) for m in matrices.reshape(-1, 2, 2))
    return stats.invgamma(df / 2, scale=scale / 2).logpdf(matrices).sum()


@pytest.mark.filterwarnings("ignore::bayesgauss.inference.SamplingWarning")
@pytest.mark.parametrize(
    "model",
    [
        "conjugate",
        pytest.param("hierarchical", marks=pytest.mark.slow),
        pytest.param("student_t", marks=pytest.mark.slow),
    ],
)
def test_log_prior_matches_scipy(covariance_type, model):
    (X, y), prior = load_iris_subset(), create_prior()
    classifier = bg.BayesianGaussianClassifier(covariance_type, prior).fit(X, y)
    options = {"draws": 30, "chains": 2, "log_likelihood": False, **QUIET}
    result = classifier.sample_posterior(X, y, model=model, **options)
    draw = {name: value.values[1, 27] for name, value in result.posterior.data_vars.items()}
    variances = np.diag(prior.scale)
    scale = {"diag": variances, "spherical": variances.mean()}.get(covariance_type, prior.scale)
    df, matrix_name = prior.df, "scale" if model == "student_t" else "covariance"

    expected = {"class_probability": stats.dirichlet(np.ones(3)).logpdf(draw["class_probability"])}
    if model == "student_t":
        expected["tail_df"] = stats.gamma(2, scale=10).logpdf(draw["tail_df"])
    if model == "hierarchical":
        strength, shared = draw["strength"], draw["shared_scale"]
        expected["strength"] = stats.norm(3, 2).logpdf(np.log(strength)) - np.log(strength)
        expected["shared_scale"] = compute_inverse_wishart_log_density(
            shared, df, scale, covariance_type
        )
        df = {"diag": 2 + strength, "spherical": 2 + 2 * strength}.get(
            covariance_type, 3 + strength
        )
        scale = df * shared
    matrices = draw[matrix_name]
    expected[matrix_name] = compute_inverse_wishart_log_density(
        matrices, df, scale, covariance_type
    )
    matrices = [matrices] * 3 if covariance_type == "tied" else matrices
    expected["mean"] = sum(
        stats.multivariate_normal(prior.mean, matrix / prior.kappa).logpdf(mean)
        for mean, matrix in zip(draw["mean"], matrices, strict=True)
    )
    assert set(result.log_prior.data_vars) == set(expected) == set(draw)
    for name, value in expected.items():
        assert result.log_prior[name].dims == ("chain", "draw")
        assert result.log_prior[name].values[1, 27] == pytest.approx(value, rel=1e-8), name


def test_log_prior_of_an_improper_prior_is_unnormalized():
    prior = bg.NIW(0, 0, 0, 0)
    result = (
        bg.BayesianGaussianClassifier(prior=prior)
        .fit(*load_iris_subset())
        .sample_posterior(**QUIET)
    )
    total = result.log_prior["covariance"] + result.log_prior["mean"]
    log_determinant = np.linalg.slogdet(result.posterior["covariance"])[1].sum(-1)
    assert np.ptp(total.values + (2 + 2) / 2 * log_determinant) < 1e-9


@pytest.mark.parametrize(("kappa", "is_sensitive"), [(0.001, False), (20.0, True)])
def test_psense_summary_detects_prior_data_conflict(kappa, is_sensitive, iris):
    X, y = iris[0][:, :2], iris[1]
    classifier = bg.BayesianGaussianClassifier(prior=bg.NIW(0, kappa, 2, 0.01)).fit(X, y)
    summary = az.psense_summary(classifier.sample_posterior(X, y, draws=500, **QUIET))
    assert len(summary) == 21 and np.isfinite(summary[["prior", "likelihood"]]).all(axis=None)
    assert summary.filter(like="mean", axis=0)["diagnosis"].ne("✓").tolist() == [is_sensitive] * 6


def test_loo_pit_matches_the_closed_form():
    (X, y), prior = load_iris_subset(), create_prior()
    classifier = bg.BayesianGaussianClassifier(prior=prior).fit(X, y)
    result = classifier.sample_posterior(X, y, predictive_draws=1000, **QUIET)
    expected = []
    for i, k in enumerate(y):
        df, center, scale = compute_closed_form(np.delete(X, i, 0), np.delete(y, i), prior, "full")[
            1
        ].args
        kappa = prior.kappa + np.sum(y == k) - 1
        expected.append(stats.t(df[k], center[k], scale[k] * np.sqrt(kappa + 1)).cdf(X[i, 0]))
    np.testing.assert_allclose(az.loo_pit(result)["x"].sel(feature=0), expected, atol=0.04)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_pit_functions_and_loo_accept_the_same_posterior(tmp_path):
    X, y = load_iris_subset()
    X = pd.DataFrame(X, columns=["a", "b"]).assign(c=np.tile(list("uvw"), 10))
    weight = 1 + np.arange(30) % 2
    classifier = bg.BayesianGaussianClassifier().fit(X, y, weight)
    options = {"sample_weight": weight, "draws": 200, "chains": 2, **QUIET}
    classifier.sample_posterior(X, y, predictive_draws=200, **options).to_netcdf(tmp_path / "a.nc")
    result, plain = az.from_netcdf(tmp_path / "a.nc"), classifier.sample_posterior(X, y, **options)
    pit = az.loo_pit(result)
    assert pit["x"].shape == (45, 2) and pit["x_code"].shape == (45, 1)
    assert az.loo(result).elpd == pytest.approx(az.loo(plain).elpd)
    xr.testing.assert_allclose(
        az.psense(result, group="likelihood"), az.psense(plain, group="likelihood")
    )
    for plots in (az.plot_loo_pit(result), az.plot_ppc_pit(result, method="prit_c")):
        assert set(plots.viz["ecdf_lines"].data_vars) == {"x", "x_code"}
    plt.close("all")


def test_loo_counts_a_weight_as_repeated_rows():
    (X, y), weight = load_iris_subset(), 1 + np.arange(30) % 4
    classifier = bg.BayesianGaussianClassifier(prior=create_prior())
    repeated = X.repeat(weight, 0), y.repeat(weight)
    expected = az.loo(classifier.fit(*repeated).sample_posterior(*repeated, **QUIET))
    actual = az.loo(
        classifier.fit(X, y, weight).sample_posterior(X, y, sample_weight=weight, **QUIET)
    )
    np.testing.assert_allclose(
        [actual.elpd, actual.se, actual.p], [expected.elpd, expected.se, expected.p]
    )


@pytest.mark.parametrize("scale", [0.3, 1.7, 1e9])
def test_log_likelihood_sums_to_the_weighted_total(scale):
    (X, y), weight = load_iris_subset(), scale * (1 + np.arange(30) % 4)
    classifier = bg.BayesianGaussianClassifier(prior=create_prior()).fit(X, y, weight)
    result = classifier.sample_posterior(X, y, sample_weight=weight, draws=2, **QUIET)
    draw = {name: value.values[0, 0] for name, value in result.posterior.data_vars.items()}
    expected = [
        stats.multivariate_normal(draw["mean"][k], draw["covariance"][k]).logpdf(x)
        + np.log(draw["class_probability"][k])
        for x, k in zip(X, y, strict=True)
    ]
    actual = result.log_likelihood["joint"][0, 0].groupby("row").sum()
    np.testing.assert_allclose(actual, weight * expected)


def add_factor(data):
    numpyro.factor("unlabeled", -(bg.inference.conjugate_model(data).mean ** 2).sum())


def temper_likelihood(data):
    numpyro.handlers.scale(bg.inference.conjugate_model, 0.5)(data)


def add_parameter(data):
    bg.inference.conjugate_model(data)
    numpyro.sample("offset", numpyro.distributions.Normal())


@pytest.mark.slow
@pytest.mark.parametrize("model", [add_factor, temper_likelihood, add_parameter])
def test_to_arviz_omits_the_log_likelihood_if_the_model_changed_it(model, recwarn):
    X, y = load_iris_subset()
    data = bg.inference.model_data(bg.BayesianGaussianClassifier().fit(X, y), X, y)
    fixed = {"class_probability": np.ones(3) / 3}
    kernel = NUTS(numpyro.handlers.condition(model, fixed))
    mcmc = MCMC(kernel, num_warmup=2, num_samples=2, progress_bar=False)
    mcmc.run(jax.random.key(0), data)
    result = bg.inference.to_arviz(mcmc, data, fixed=fixed)
    is_changed = model is not add_parameter
    assert ("log_likelihood" not in result) == is_changed
    assert any("likelihood of run differs" in str(each.message) for each in recwarn) == is_changed
    assert "log_likelihood" in bg.inference.to_arviz(mcmc, data, fixed=fixed, log_likelihood=True)
    with pytest.warns(UserWarning, match="cannot be checked"):
        bg.inference.to_arviz(mcmc.get_samples(group_by_chain=True), data, fixed=fixed)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.Index(np.arange(30)[::-1] * 7), None),
        (pd.Index([f"plant {i}" for i in range(30)]), None),
        (pd.date_range("2020-01-01", periods=30), None),
        (pd.Index(np.arange(30) % 10), None),
        (pd.MultiIndex.from_product([range(10), range(3)]), np.arange(30)),
    ],
    ids=["integer", "string", "datetime", "duplicated", "multi_index"],
)
def test_row_coordinate_is_the_frame_index(index, expected, tmp_path):
    X, y = load_iris_subset()
    X, weight = pd.DataFrame(X, index=index), np.arange(30) != 4
    expected = index if expected is None else expected
    classifier = bg.BayesianGaussianClassifier(prior=create_prior()).fit(X, y, weight)
    options = {"sample_weight": weight, "draws": 200, "predictive_draws": 2, **QUIET}
    classifier.sample_posterior(X, y, **options).to_netcdf(tmp_path / "draws.nc")
    result = az.from_netcdf(tmp_path / "draws.nc")
    for group in ("log_likelihood", "observed_data", "constant_data", "posterior_predictive"):
        np.testing.assert_array_equal(result[group]["row"], expected[weight])
    np.testing.assert_array_equal(bg.uncertainty(result, X)["row"], expected)
    np.testing.assert_array_equal(az.loo(result, pointwise=True).elpd_i["row"], expected[weight])
    assert np.isfinite(az.psense(result, group="likelihood")["mean"]).all()
