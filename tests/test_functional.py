"""The pure functions under JAX's transformations."""

import dataclasses
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from oracles import (
    assert_same,
    assert_valid,
    create_prior,
    ml_log_joint,
    normalize,
    simulate_gaussian_data,
)
from scipy import stats

import bayesgauss as bg

# Optimising a whole fit and its gradient would take most of these tests' time.
quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


# Fresh arrays, because JAX remembers the precision in which it first traced one.
@pytest.fixture
def X():
    return simulate_gaussian_data()[0]


@pytest.fixture
def y():
    return simulate_gaussian_data()[1]


def fit_both(X, y, covariance_type):
    statistics = bg.class_statistics(X, y, 3, covariance_type)
    posterior = bg.conjugate_posterior(statistics, create_prior(5))
    return bg.ml_discriminant(statistics), bg.predictive_discriminant(posterior)


def test_pure_fit_matches_the_estimators(covariance_type, X, y):
    @quick_jit
    def run(X):
        halves = (bg.class_statistics(X[i::2], y[i::2], 3, covariance_type) for i in (0, 1))
        merged = bg.merge_statistics(*halves)
        mode = bg.mode_discriminant(bg.conjugate_posterior(merged, create_prior(5)))
        probabilities = [
            bg.predict_proba(each, X) for each in (*fit_both(X, y, covariance_type), mode)
        ]
        return *probabilities, bg.log_evidence(merged, create_prior(5))

    with jax.enable_x64(True):
        ml, predictive, mode, evidence = jax.device_get(run(X))
    bayes = bg.BayesianGaussianClassifier(covariance_type, create_prior(5)).fit(X, y)
    assert_same(ml, normalize(ml_log_joint(X, y, X, covariance_type)), 1e-12)
    assert_same(predictive, bayes.predict_proba(X), 1e-12)
    assert_same(mode, bayes.posterior_mode().predict_proba(X), 1e-12)
    assert_same(evidence, bayes.log_evidence_, 1e-9)


def test_jit_follows_the_callers_precision(create_classifier, X, y):
    model = create_classifier().fit(X, y)
    rows = np.vstack([X, [1e30] * 5])
    proba = np.asarray(jax.jit(bg.predict_proba)(model.discriminant_, rows))
    assert proba.dtype == np.float32
    assert_valid(proba)
    assert_same(proba[:-1], model.predict_proba(X), 2e-5)


def test_each_output_matches_the_estimator(X, y):
    model = bg.BayesianGaussianClassifier(calibrate=True).fit(X, y)
    incomplete = np.where(np.eye(90, 5), np.nan, X)
    with jax.enable_x64(True):
        for name in ("predict", "predict_log_proba", "predict_joint_log_proba", "score_samples"):
            pure = quick_jit(getattr(bg, name), static_argnums=2)(
                model.discriminant_, incomplete, 1
            )
            assert_same(np.asarray(pure), getattr(model, name)(incomplete), 1e-10)


@pytest.mark.slow
def test_vmap_over_rows_and_models(covariance_type, X, y):
    @quick_jit
    def run(stack):
        models = jax.vmap(lambda X: fit_both(X, y, covariance_type)[0])(stack)
        by_row = jax.vmap(bg.predict_proba, in_axes=(None, 0))
        return jax.vmap(by_row, in_axes=(0, None))(models, X)

    stack = np.stack([X, 2 * X])
    for proba, training in zip(run(stack), stack, strict=True):
        assert_same(proba, normalize(ml_log_joint(training, y, X, covariance_type)), 1e-4)


@pytest.mark.slow
def test_gradients_through_fit_and_prediction(covariance_type, X, y):
    def loss(training, new):
        models = fit_both(training, y, covariance_type)
        return sum(bg.predict_log_proba(each, new)[:, 0].mean() for each in models)

    with jax.enable_x64(True):
        evaluate, step = quick_jit(jax.value_and_grad(loss, (0, 1))), 1e-6
        gradients = evaluate(X, X[:5])[1]
        for direction in np.random.default_rng(0).normal(size=(3, 95, 5)):
            a, b = (
                evaluate(X + size * direction[:90], X[:5] + size * direction[90:])[0]
                for size in (step, -step)
            )
            slope = (np.vstack(gradients) * direction).sum()
            assert slope == pytest.approx(float(a - b) / (2 * step), rel=1e-5)


@pytest.mark.slow
def test_gradients_are_finite_with_constant_and_dependent_columns(X, y):
    degenerate = np.column_stack([X[:, :3], X[:, 0] + X[:, 1], np.ones(90)])
    loss = lambda X: sum(bg.score_samples(each, X).sum() for each in fit_both(X, y, "full"))  # noqa: E731
    assert np.isfinite(quick_jit(jax.grad(loss))(degenerate)).all()


@pytest.mark.slow
def test_untrained_discriminant_is_standard_normal_and_trainable(covariance_type, X, y):
    untrained = bg.untrained_discriminant(3, 5, covariance_type)
    expected = stats.norm.logpdf(X).sum(1, keepdims=True) + np.log([1 / 3] * 3)
    assert_same(jax.jit(bg.predict_joint_log_proba)(untrained, X), expected, 1e-4)
    loss = quick_jit(
        jax.value_and_grad(lambda d: -bg.predict_log_proba(d, X)[np.arange(90), y].mean())
    )
    before, gradient = loss(untrained)
    assert loss(jax.tree.map(lambda a, b: a - 0.05 * b, untrained, gradient))[0] < before


@pytest.mark.slow
def test_sampling_under_jit():
    rows, labels = quick_jit(bg.sample, static_argnums=2)(
        bg.untrained_discriminant(2, 3), jax.random.key(0), 5000
    )
    assert stats.kstest(np.ravel(rows), "norm").pvalue > 0.001
    assert abs(np.mean(labels) - 0.5) < 0.03
    student = dataclasses.replace(bg.untrained_discriminant(1, 3, "diag"), df=np.array([3.0]))
    rows, _ = quick_jit(bg.sample, static_argnums=2)(student, jax.random.key(0), 5000)
    assert stats.kstest(np.ravel(rows), stats.t(3).cdf).pvalue > 0.001


def test_bad_shapes_and_labels_are_not_silent(X, y):
    with pytest.raises(ValueError, match="rows of 3 features"):
        bg.predict_proba(bg.untrained_discriminant(2, 3), X)
    assert np.isnan(quick_jit(lambda: bg.class_statistics(X, y + 1, 3))().mean).all()


def test_float32_rows_far_from_zero_raise_at_trace_time(create_classifier, iris):
    X, y = iris[0] + 1e6, iris[1]
    model = create_classifier().fit(X, y)
    with pytest.raises(ValueError, match="enable_x64"):
        jax.jit(bg.predict_proba)(model.discriminant_, X)
    with pytest.raises(ValueError, match="enable_x64"):
        bg.class_statistics(X, y, 3)


@pytest.mark.slow
def test_fit_without_jit(covariance_type, X, y):
    with jax.disable_jit():
        proba = bg.predict_proba(fit_both(X, y, covariance_type)[0], X)
        on_device = bg.GaussianClassifier(covariance_type).fit(jax.numpy.asarray(X), y)
    expected = normalize(ml_log_joint(X, y, X, covariance_type))
    assert_same(proba, expected, 1e-4)
    assert_same(on_device.predict_proba(X), expected, 1e-4)


@pytest.mark.slow
def test_export_with_a_symbolic_batch_size(covariance_type, X, y):
    model = bg.BayesianGaussianClassifier(covariance_type).fit(X, y)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5"), np.float32)
    exported = jax.export.export(jax.jit(partial(bg.predict_proba, model.discriminant_)))(rows)
    assert_same(exported.call(X.astype(np.float32)), model.predict_proba(X), 2e-5)


@pytest.mark.parametrize(("shape", "max_missing"), [("256, 40", 0), ("n, 40", 33)])
def test_export_with_fixed_batches_and_many_missing_values(shape, max_missing):
    X, y = simulate_gaussian_data(256, 40)
    model = bg.BayesianGaussianClassifier().fit(X, y)
    X[0, :max_missing] = np.nan
    function = jax.jit(partial(bg.predict_proba, model.discriminant_, max_missing=max_missing))
    with jax.enable_x64(True):
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float64)
        actual = np.asarray(jax.export.export(function)(rows).call(X))
    assert_same(actual, model.predict_proba(X), 1e-10)


def test_pure_functions_trace_without_rank_promotion(covariance_type, X, y):
    def run_pure_functions(X):
        statistics = bg.class_statistics(X, y, 3, covariance_type)
        statistics = bg.merge_statistics(statistics, statistics)
        prior = bg.automatic_prior(statistics, X, y)
        discriminant = bg.predictive_discriminant(bg.conjugate_posterior(statistics, prior))
        rows, _ = bg.sample(bg.ml_discriminant(statistics), jax.random.key(0), 7)
        return bg.log_evidence(statistics, prior) + bg.predict_proba(discriminant, rows, 1)

    with jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(run_pure_functions, X).shape == (7, 3)
        assert jax.config.jax_numpy_rank_promotion == "raise"


@pytest.mark.slow
def test_automatic_prior_under_vmap_matches_the_estimator(covariance_type):
    tasks = [simulate_gaussian_data(360, 8, seed=seed) for seed in range(12)]

    def predict_task(X, y):
        statistics = bg.class_statistics(X[:60], y[:60], 3, covariance_type)
        prior = bg.automatic_prior(statistics, X[:60], y[:60])
        posterior = bg.conjugate_posterior(statistics, prior)
        return bg.predict_proba(bg.predictive_discriminant(posterior), X[60:])

    probas = np.asarray(quick_jit(jax.vmap(predict_task))(*map(np.stack, zip(*tasks, strict=True))))
    model, losses = bg.BayesianGaussianClassifier(covariance_type), []
    for (X, y), proba in zip(tasks, probas, strict=True):
        expected = model.fit(X[:60], y[:60]).predict_proba(X[60:])
        losses.append([-np.log(each[np.arange(300), y[60:]]).mean() for each in (proba, expected)])
    actual, expected = np.mean(losses, 0)
    assert actual == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_rows_sharded_over_two_devices():
    script = Path(__file__).with_name("on_two_devices.py")
    devices = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}
    output = subprocess.check_output([sys.executable, script], env=os.environ | devices, text=True)
    assert output.count("agrees") == 8
