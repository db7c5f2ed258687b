"""Posteriors of tables with categorical features, and of semi-supervised fits."""

import arviz as az
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from inference_cases import (
    QUIET,
    assert_follows,
    create_prior,
    estimate_predictive,
    evaluate_model,
    load_iris_subset,
    stack_chains,
)
from scipy import special, stats

import bayesgauss as bg
from bayesgauss.inference.coordinates import SimplexTransform

PRIOR = bg.NIW(4.0, 2.0, 9.0, 1.0)
COLUMNS = {"color": slice(0, 3), "size": slice(3, 5)}


def create_table():
    """Return two numeric and two categorical columns, interleaved, with two missing levels."""
    (X, y), rng = load_iris_subset(), np.random.default_rng(0)
    color = np.array(["blue", "green", "red"], object)[(y + (rng.random(30) < 0.3)) % 3]
    color[[3, 20]] = None
    size = pd.Categorical(np.where(rng.random(30) < 0.2 + 0.3 * y, 10, 2))
    return pd.DataFrame({"color": color, "length": X[:, 0], "size": size, "width": X[:, 1]}), y


def encode_indicators(X):
    return pd.get_dummies(X[list(COLUMNS)]).to_numpy(float)


def compute_level_posterior(X, y):
    """Return the parameters of each level probability's beta marginal, as (K, L) arrays."""
    alpha = 1 + np.eye(3)[y].T @ encode_indicators(X)
    totals = [alpha[:, [*range(5)[part]]].sum(1) for part in COLUMNS.values()]
    return alpha, np.repeat(totals, [3, 2], axis=0).T - alpha


def compute_log_joint(draw, X):
    """Return SciPy's (N, K) log joint densities under one draw."""
    numeric = [
        stats.multivariate_normal(mean, covariance).logpdf(X[["length", "width"]])
        for mean, covariance in zip(draw["mean"], draw["covariance"], strict=True)
    ]
    levels = encode_indicators(X) @ np.log(draw["level_probability"]).T
    return np.transpose(numeric) + levels + np.log(draw["class_probability"])


def get_draw(result, chain, draw):
    return {name: value.values[chain, draw] for name, value in result.posterior.data_vars.items()}


@pytest.mark.parametrize("method", ["exact", pytest.param("nuts", marks=pytest.mark.slow)])
def test_level_probabilities_follow_the_dirichlet_posterior(method):
    X, y = create_table()
    classifier = bg.BayesianGaussianClassifier(prior=PRIOR).fit(X, y)
    result = classifier.sample_posterior(method=method, **QUIET)
    levels = result.posterior["level_probability"]
    assert levels["level"].values.tolist() == [
        *(f"color={name}" for name in ("blue", "green", "red")),
        *(f"size={size}" for size in (2, 10)),
    ]
    assert result.posterior["feature"].values.tolist() == ["length", "width"]
    assert_follows(stack_chains(levels), stats.beta(*compute_level_posterior(X, y)))
    assert_follows(stack_chains(result.prior["level_probability"]), stats.beta(1, [2, 2, 2, 1, 1]))
    actual = estimate_predictive(result, X)
    np.testing.assert_allclose(actual, classifier.predict_proba(X), atol=0.025)


def test_log_likelihood_and_log_prior_include_the_levels():
    X, y = create_table()
    result = bg.BayesianGaussianClassifier(prior=PRIOR).fit(X, y).sample_posterior(X, y, **QUIET)
    draw = get_draw(result, 1, 5)
    expected = compute_log_joint(draw, X)
    np.testing.assert_allclose(bg.inference.joint_log_proba(result, X)[1, 5], expected)
    np.testing.assert_allclose(result.log_likelihood["joint"][1, 5], expected[range(30), y])
    log_prior = sum(
        stats.dirichlet(np.ones_like(row[part])).logpdf(row[part])
        for row in draw["level_probability"]
        for part in COLUMNS.values()
    )
    assert result.log_prior["level_probability"].values[1, 5] == pytest.approx(log_prior)


def test_predictive_codes_follow_the_posterior_mean():
    X, y = create_table()
    classifier = bg.BayesianGaussianClassifier(prior=PRIOR).fit(X, y)
    result = classifier.sample_posterior(X, y, predictive_draws=1000, **QUIET)
    observed = result.observed_data["x_code"].sel(categorical_feature="color")
    np.testing.assert_array_equal(observed.fillna(-1), pd.Categorical(X["color"]).codes)
    expected = stats.beta(*compute_level_posterior(X, y)).mean()[y]
    for name, part in COLUMNS.items():
        codes = stack_chains(result.posterior_predictive["x_code"].sel(categorical_feature=name))
        frequency = (codes[..., None] == np.arange(part.stop - part.start)).mean(0)
        np.testing.assert_allclose(frequency, expected[:, part], atol=0.035)


@pytest.mark.parametrize(
    "levels",
    [["2", "é [x]"], [2**60, -1], [0.5, 1.0], [False, True], pd.to_datetime(["2020", "2021"])],
    ids=["text", "integer", "float", "boolean", "datetime"],
)
def test_levels_survive_netcdf(levels, tmp_path):
    X, y = create_table()
    X["size"] = X["size"].cat.rename_categories(levels)
    classifier = bg.BayesianGaussianClassifier(prior=PRIOR).fit(X, y)
    result = classifier.sample_posterior(X, y, predictive_draws=2, **QUIET)
    result.to_netcdf(tmp_path / "draws.nc")
    loaded = az.from_netcdf(tmp_path / "draws.nc")
    for rows in (X, X[X["size"] == levels[1]]):
        actual = bg.uncertainty(loaded, rows)
        assert actual.equals(bg.uncertainty(result, rows))
        np.testing.assert_allclose(actual["probability"], classifier.predict_proba(rows), atol=0.02)


def test_uncertainty_reads_frames_like_the_classifier():
    X, y = create_table()
    X = X.drop(columns="size").assign(empty=pd.Categorical([None] * 30))
    result = bg.BayesianGaussianClassifier(prior=PRIOR).fit(X, y).sample_posterior(**QUIET)
    expected = bg.uncertainty(result, X)
    frame = pl.DataFrame(
        {name: X[name].astype(object).where(X[name].notna(), None).tolist() for name in X}
    )
    assert bg.uncertainty(result, frame).equals(expected)
    assert bg.uncertainty(result, X.fillna({"color": "unseen"})).equals(expected)
    with pytest.raises(ValueError, match="its levels are like 'blue'"):
        bg.uncertainty(result, X.assign(color=1))
    with pytest.raises(ValueError, match="level coordinate has been selected"):
        result["posterior"] = result.posterior.isel(level=[0, 1])
        bg.uncertainty(result, X)


def test_a_table_without_numeric_columns_has_a_posterior(covariance_type, tmp_path):
    X, y = create_table()
    X = X[list(COLUMNS)]
    classifier = bg.BayesianGaussianClassifier(covariance_type).fit(X, y)
    classifier.sample_posterior(X, y, predictive_draws=2, **QUIET).to_netcdf(tmp_path / "draws.nc")
    result = az.from_netcdf(tmp_path / "draws.nc")
    assert set(result.posterior.data_vars) == {"class_probability", "level_probability"}
    assert set(result.posterior_predictive.data_vars) == {"x_code"}
    actual = estimate_predictive(result, X)
    np.testing.assert_allclose(actual, classifier.predict_proba(X), atol=0.02)
    with pytest.raises(ValueError, match="not the rows"):
        classifier.sample_posterior(X, np.random.default_rng(0).permutation(y))
    with pytest.raises(ValueError, match="needs a numeric column"):
        classifier.sample_posterior(X, y, model="hierarchical")


def test_the_simplex_transform_has_the_stated_jacobian():
    rng, sizes, free = np.random.default_rng(0), (3, 1, 2), np.array([0, 1, 4])
    concentration, x = rng.uniform(1, 9, (2, 6)), rng.normal(size=(2, 3))

    @jax.jit
    def evaluate(concentration, x):
        transform = SimplexTransform(concentration, sizes)
        y, jacobian = transform(x), jax.jacfwd(transform)(x)[:, free].reshape(6, 6)
        return y, transform.inv(y), transform.log_abs_det_jacobian(x, y), jacobian

    with jax.enable_x64(True):
        y, recovered, log_jacobian, jacobian = jax.device_get(evaluate(concentration, x))
    np.testing.assert_allclose(np.add.reduceat(y, [0, 3, 4], axis=1), 1)
    np.testing.assert_allclose(recovered, x)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1])


def test_unlabeled_rows_are_summed_over_classes():
    (X, y), rng = create_table(), np.random.default_rng(1)
    is_labeled, weight = np.arange(30) % 3 > 0, rng.integers(1, 3, 30)
    labels = np.where(is_labeled, y, -1)
    classifier = bg.BayesianGaussianClassifier(prior=PRIOR, unlabeled_value=-1)
    classifier.fit(X, labels, weight)
    with pytest.raises(ValueError, match=r"unlabelled rows.*Pass the training X and y"):
        classifier.sample_posterior()
    with pytest.raises(ValueError, match=r"unlabelled rows.*method='nuts'"):
        classifier.sample_posterior(X, labels, sample_weight=weight, method="exact")
    data = bg.inference.model_data(classifier, X, labels, sample_weight=weight)
    values = {
        "whitener": np.tril(rng.uniform(0.5, 2, (3, 2, 2))),
        "location": rng.normal(size=(3, 2)),
        "class_probability": np.array([0.2, 0.3, 0.5]),
        "level_probability": np.hstack([rng.dirichlet(np.ones(size), 3) for size in (3, 2)]),
    }
    factors, draw = evaluate_model(data, values)
    joint = compute_log_joint(draw, X)
    expected = weight * np.where(is_labeled, joint[range(30), y], special.logsumexp(joint, 1))
    assert sum(factors.values()) == pytest.approx(
        expected.sum() + weight.sum() * np.log(data.unit).sum()
    )
    samples = {name: value[None, None] for name, value in values.items()}
    result = bg.inference.to_arviz(samples, data, log_likelihood=True, predictive_draws=1)
    np.testing.assert_allclose(result.log_likelihood["joint"][0, 0].groupby("row").sum(), expected)
    np.testing.assert_array_equal(result.constant_data["y"].drop_duplicates("row"), labels)
    assert np.isfinite(result.posterior_predictive["x"]).all()


@pytest.mark.slow
def test_the_semi_supervised_posterior_matches_enumerated_labels():
    X, y = load_iris_subset()
    masked, labels = [13, 15, 22, 27], y.copy()
    labels[masked] = -1
    classifier = bg.BayesianGaussianClassifier(prior=create_prior(), unlabeled_value=-1)
    posterior = classifier.fit(X, labels).sample_posterior(X, labels, **QUIET).posterior

    # The exact posterior is a mixture of conjugate ones, weighted by their marginal likelihood.
    fits = []
    for completion in np.ndindex((3,) * len(masked)):
        labels[masked] = completion
        fits.append(bg.BayesianGaussianClassifier(prior=create_prior()).fit(X, labels))
    weight = special.softmax([fit.log_evidence_ for fit in fits])
    names = {"mean": "means_", "covariance": "covariances_", "class_probability": "class_prior_"}
    for name, attribute in names.items():
        expected = np.average([getattr(fit, attribute) for fit in fits], 0, weight)
        draws = stack_chains(posterior[name])
        assert (np.abs(draws.mean(0) - expected) < 4.5 * draws.std(0) / np.sqrt(2000)).all(), name
