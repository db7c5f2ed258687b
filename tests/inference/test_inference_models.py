"""The NumPyro models: their densities, missing values, outliers, and use from plain NumPyro."""

import arviz as az
import jax
import numpy as np
import numpyro
import pytest
from inference_cases import QUIET, SLOW_UNLESS_FULL, create_prior, evaluate_model, load_iris_subset
from numpyro import infer
from numpyro.distributions import biject_to
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model
from scipy import special, stats

import bayesgauss as bg
from bayesgauss.core.structure import STRUCTURES
from bayesgauss.inference.coordinates import Preconditioned, WhitenerTransform
from bayesgauss.inference.models import MODELS
from bayesgauss.inference.niw import create_inverse_wishart


def create_three_classes(row_count, seed):
    rng, y = np.random.default_rng(seed), np.arange(row_count) % 3
    X = rng.normal(size=(row_count, 2)) @ [[1, 0.8], [0, 0.6]]
    return X + np.array([[0, 0], [2, -1], [-1, 2]])[y], y


def compute_predictive_proba(result, X):
    """Average p(x, k | θ) over the draws, and normalise it."""
    joint = bg.inference.joint_log_proba(result, X).values
    return special.softmax(special.logsumexp(joint, (0, 1)), 1)


def test_the_whitener_density_is_scipys_inverse_wishart():
    scale, lower = np.array([[2, 0.5, 0], [0.5, 1, 0.3], [0, 0.3, 3]]), np.tril_indices(3)

    def create_wishart(df, scale):
        return create_inverse_wishart(np.array([df]), scale[None], STRUCTURES["full"])

    def compute_covariance(x):
        whitener = WhitenerTransform(create_wishart(9.0, 3 * scale))(x)[0]
        return jax.numpy.linalg.inv(whitener.T @ whitener)

    @jax.jit
    def evaluate(x):
        transform = WhitenerTransform(create_wishart(9.0, 3 * scale))
        whitener = transform(x)
        density = Preconditioned(create_wishart(5.5, scale), transform).log_prob(whitener)
        density += transform.log_abs_det_jacobian(x, whitener)
        return (
            density,
            compute_covariance(x),
            jax.jacfwd(compute_covariance)(x)[lower],
            transform.inv(whitener),
        )

    x = np.random.default_rng(0).normal(size=6)
    with jax.enable_x64(True):
        density, matrix, jacobian, recovered = map(np.asarray, evaluate(x))
    expected = stats.invwishart(5.5, scale).logpdf(matrix) + np.linalg.slogdet(jacobian)[1]
    assert density == pytest.approx(expected)
    np.testing.assert_allclose(recovered, x)


@pytest.mark.parametrize("model", ["conjugate", pytest.param("student_t", marks=pytest.mark.slow)])
@pytest.mark.parametrize("covariance_type", SLOW_UNLESS_FULL)
def test_the_likelihood_is_that_of_the_weighted_observed_values(covariance_type, model):
    rng, y = np.random.default_rng(0), np.arange(24) % 2
    X, weight = rng.normal(size=(24, 3)), rng.integers(0, 3, 24)
    X[::3, 0] = X[::4, 2] = np.nan
    classifier = bg.BayesianGaussianClassifier(covariance_type, bg.NIW(0, 1, 6, 2)).fit(
        X, y, weight
    )
    data = bg.inference.model_data(classifier, X, y, sample_weight=weight, model=model)

    shape = {"full": (2, 3, 3), "tied": (1, 3, 3), "diag": (2, 3), "spherical": (2, 1)}
    whitener = rng.uniform(0.5, 2, shape[covariance_type])
    values = {
        "whitener": np.tril(whitener) if whitener.ndim == 3 else whitener,
        "location": rng.normal(size=(2, 3)),
        "class_probability": np.array([0.3, 0.7]),
        "tail_df": 3.5,
    }

    factors, draw = evaluate_model(data, values)
    matrices, expected = draw["covariance" if model == "conjugate" else "scale"], 0
    for x, k, w in zip(X, y, weight, strict=True):
        observed, mean, matrix = ~np.isnan(x), draw["mean"][k], matrices[k % len(matrices)]
        matrix = matrix if matrix.ndim == 2 else matrix * np.eye(3)
        for columns in np.diag(observed)[observed] if covariance_type == "diag" else [observed]:
            arguments = mean[columns], matrix[np.ix_(columns, columns)]
            density = stats.multivariate_t(*arguments, draw.get("tail_df", np.inf))
            expected += w * (density.logpdf(x[columns]) + np.log(data.unit[columns]).sum())
    assert factors["rows"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gibbs", "nuts"])
def test_missing_values_get_the_exact_posterior_not_that_of_em(method):
    X, y = create_three_classes(36, 0)
    X[12:, 1] = np.nan
    classifier = bg.BayesianGaussianClassifier(prior=bg.NIW(0, 1, 8, 4)).fit(X, y)
    with pytest.raises(ValueError, match=r"missing values.*Pass the training X and y"):
        classifier.sample_posterior()
    with pytest.raises(ValueError, match="method='nuts'"):
        classifier.sample_posterior(X, y, method="exact")
    thinning = 5 if method == "gibbs" else 1  # the KS test needs nearly independent draws
    result = classifier.sample_posterior(X, y, method=method, draws=1000 * thinning, **QUIET)
    covariance = result.posterior["covariance"].values[:, ::thinning, 0].reshape(-1, 2, 2)

    # With missing values in one column, the first column and the second given it are conjugate.
    def compute_scale(rows):
        return (
            4 * np.eye(rows.shape[1])
            + rows.T @ rows
            - np.outer(*2 * [rows.sum(0)]) / (1 + len(rows))
        )

    first, both = compute_scale(X[y == 0, :1]), compute_scale(X[y == 0][:4])
    residual = covariance[:, 1, 1] - covariance[:, 0, 1] ** 2 / covariance[:, 0, 0]
    for draws, df, squares in [
        (covariance[:, 0, 0], 8 - 1 + 12, first[0, 0]),
        (residual, 8 + 4, both[1, 1] - both[0, 1] ** 2 / both[0, 0]),
    ]:
        assert (
            stats.kstest(draws[::2], stats.invgamma(df / 2, scale=squares / 2).cdf).pvalue > 0.001
        )
    assert np.isfinite(result.log_likelihood["joint"]).all()


@pytest.mark.slow
def test_student_t_error_rate_is_robust_to_outliers():
    (X, y), (X_new, y_new) = create_three_classes(300, 0), create_three_classes(3000, 1)
    clean = 1 - bg.BayesianGaussianClassifier().fit(X, y).score(X_new, y_new)
    X[:15] = np.random.default_rng(2).normal(0, 50, (15, 2))
    classifier = bg.BayesianGaussianClassifier().fit(X, y)
    result = classifier.sample_posterior(X, y, model="student_t", chains=2, draws=500, **QUIET)
    error = np.mean(compute_predictive_proba(result, X_new).argmax(1) != y_new)
    assert error < clean + 0.01 and error < (1 - classifier.score(X_new, y_new)) / 2
    assert result.posterior["tail_df"].mean() < 4


@pytest.mark.slow
def test_hierarchical_strength_tracks_covariance_similarity():
    X, y = create_three_classes(300, 0)
    strengths = []
    for rows in (X, X * np.array([[1, 1], [5, 0.3], [0.3, 5]])[y]):
        classifier = bg.BayesianGaussianClassifier().fit(rows, y)
        result = classifier.sample_posterior(model="hierarchical", **QUIET)
        strengths.append(float(result.posterior["strength"].median()))
        assert not result.sample_stats["diverging"].any()
    assert strengths[0] > 30 and strengths[1] < 3


@pytest.mark.slow
def test_a_conditioned_and_extended_model_runs_in_plain_numpyro():
    X, y = create_three_classes(60, 0)
    X += 1e6
    classifier = bg.BayesianGaussianClassifier().fit(X, y)
    data, fixed = (
        bg.inference.model_data(classifier, X, y),
        {"class_probability": np.array([0.6, 0.2, 0.2])},
    )

    def extended_model(data):
        draw = bg.inference.conjugate_model(data)
        numpyro.deterministic("mean_difference", (draw.mean[1] - draw.mean[0]) * data.unit)

    model = numpyro.handlers.condition(extended_model, fixed)
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), data)  # in float32, JAX's default
    with pytest.raises(ValueError, match="fixed="):
        bg.inference.to_arviz(mcmc, data)
    with pytest.raises(ValueError, match="group_by_chain"):
        bg.inference.to_arviz(mcmc.get_samples(), data, fixed=fixed)
    result = bg.inference.to_arviz(mcmc, data, fixed=fixed)
    assert {name.split("[")[0] for name in az.summary(result).index} == {
        "mean",
        "covariance",
        "mean_difference",
    }
    mean = result.posterior["mean"].values
    np.testing.assert_allclose(
        result.posterior["mean_difference"], mean[:, :, 1] - mean[:, :, 0], atol=1e-5
    )
    expected = classifier.with_class_prior(fixed["class_probability"]).predict_proba(X)
    np.testing.assert_allclose(compute_predictive_proba(result, X), expected, atol=0.04)


def create_model_data(covariance_type="full", model="conjugate", prior=None):
    X, y = load_iris_subset()
    classifier = bg.BayesianGaussianClassifier(covariance_type, prior or create_prior()).fit(X, y)
    return bg.inference.model_data(classifier, X, y, model=model)


@pytest.mark.slow
def test_distributions_and_transforms_accept_batch_axes(covariance_type):
    def evaluate(distribution, value):
        transform = biject_to(distribution.support)
        position = transform.inv(value)
        assert transform.inverse_shape(value.shape) == position.shape
        assert transform.forward_shape(position.shape) == value.shape
        log_jacobian = transform.log_abs_det_jacobian(position, value)
        return transform(position), position, log_jacobian, distribution.log_prob(value)

    @jax.jit
    def evaluate_sites(data):
        model = numpyro.handlers.seed(bg.inference.conjugate_model, 0)
        model = numpyro.handlers.substitute(model, substitute_fn=infer.init_to_feasible)
        sites, results = numpyro.handlers.trace(model).get_trace(data), []
        for name in ("whitener", "location"):
            distribution = sites[name]["fn"]
            values = distribution.sample(jax.random.key(1), (2, 5))
            single = evaluate(distribution, values[1, 3])
            results.append((values, evaluate(distribution, values), single))
        return results

    with jax.enable_x64(True):
        results = jax.tree.map(np.asarray, evaluate_sites(create_model_data(covariance_type)))
    for values, batched, single in results:
        np.testing.assert_allclose(batched[0], values, atol=1e-12)
        for actual, expected in zip(batched, single, strict=True):
            assert actual.shape == (2, 5, *expected.shape)
            np.testing.assert_allclose(actual[1, 3], expected, atol=1e-12)


@pytest.mark.slow
def test_numpyro_prior_draws_match_the_numpy_draws():
    classifier = bg.BayesianGaussianClassifier(prior=create_prior()).fit(*load_iris_subset())
    expected = classifier.sample_posterior(chains=1, **QUIET).prior
    predictive = infer.Predictive(bg.inference.conjugate_model, num_samples=1000)
    with jax.enable_x64(True):
        draws = jax.device_get(predictive(jax.random.key(0), bg.inference.model_data(classifier)))
    for name in ("mean", "covariance"):
        assert stats.ks_2samp(draws[name], expected[name].values[0]).pvalue.min() > 1e-4, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("covariance_type", "model", "prior"),
    [
        ("full", "hierarchical", None),
        ("tied", "conjugate", None),
        ("diag", "student_t", None),
        ("spherical", "hierarchical", None),
        ("full", "conjugate", bg.NIW(0, 0, 0, 0)),
    ],
)
def test_initialization_strategies_give_a_finite_gradient(covariance_type, model, prior):
    @jax.jit
    def initialize_states(key, data):
        return [
            initialize_model(key, MODELS[model], init_strategy=strategy, model_args=(data,))[0]
            for strategy in (infer.init_to_median, infer.init_to_sample)
        ]

    with jax.enable_x64(True):
        data = create_model_data(covariance_type, model, prior)
        states = jax.device_get(initialize_states(jax.random.key(0), data))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(states))


@pytest.mark.slow
def test_extra_fields_follow_the_schema_of_arviz():
    data = create_model_data()
    kernel = NUTS(bg.inference.conjugate_model, init_strategy=infer.init_to_median)
    mcmc = MCMC(kernel, num_warmup=50, num_samples=50, progress_bar=False)
    arrays = ("potential_energy", "adapt_state.step_size", "num_steps", "accept_prob", "energy")
    dictionaries = ("z_grad", "adapt_state.inverse_mass_matrix")
    mcmc.run(jax.random.key(0), data, extra_fields=arrays + dictionaries)
    result, reference = bg.inference.to_arviz(mcmc, data), az.from_numpyro(mcmc)
    names = {"lp", "step_size", "n_steps", "tree_depth", "acceptance_rate", "energy", "diverging"}
    assert set(result.sample_stats.data_vars) == names
    for name in names:
        np.testing.assert_array_equal(result.sample_stats[name], reference.sample_stats[name])
    for name in ("mean", "covariance"):
        np.testing.assert_allclose(result.posterior[name], reference.posterior[name], atol=1e-5)
