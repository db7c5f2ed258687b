"""Statistics and predictions of JAX arrays stay on their device, and equal those of NumPy's."""

import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
from oracles import assert_same, create_prior, simulate_gaussian_data

import bayesgauss as bg
from bayesgauss.backend.compilation import compile_kernel
from bayesgauss.data.rows import LabeledRows
from bayesgauss.fitting.summaries import accumulate, summary
from bayesgauss.fitting.summaries.reservoir import Reservoir

FEATURE_COUNT = 7
X, y = simulate_gaussian_data()
PREDICTION_METHODS = [
    "predict",
    "predict_proba",
    "predict_log_proba",
    "predict_joint_log_proba",
    "score_samples",
    "atypicality",
    "predict_set",
    "estimate_class_prior",
    "transform",
]


@pytest.fixture
def host_reads(monkeypatch):
    """Record the shapes read from JAX arrays, as the transfer guard ignores a CPU device's."""
    shapes = []

    def spy_on(owner, name):
        original = getattr(owner, name)

        def record_shape(array, *arguments, **keywords):
            if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
                shapes.append(array.shape)
            return original(array, *arguments, **keywords)

        monkeypatch.setattr(owner, name, record_shape)

    spy_on(type(jax.device_put(0)), "__array__")
    for name in ("asarray", "array", "ascontiguousarray"):  # these read through a buffer
        spy_on(np, name)
    spy_on(jax, "device_get")
    return shapes


def create_table(variant):
    """Return rows, labels, estimator parameters and further arguments of fit."""
    rows, labels = simulate_gaussian_data(90, FEATURE_COUNT)
    rng, parameters, arguments = np.random.default_rng(0), {}, {}
    if "categorical" in variant:
        rows[:, 2] = 10 * ((labels + (rng.random(90) < 0.3)) % 3) - 5
        parameters["categorical_features"] = [2]
    if "missing" in variant:
        rows[rng.random(rows.shape) < 0.1] = np.nan
    if "unlabeled" in variant:
        labels = np.where(rng.random(90) < 0.3, -1, labels)
        parameters["unlabeled_value"] = -1
    if "groups" in variant:
        arguments["groups"] = np.arange(90) % 2
    if "weights" in variant:
        arguments["sample_weight"] = rng.integers(0, 3, 90).astype(float)
    return rows, labels, parameters, arguments


def assert_device_matches_host(create_model, variant, host_reads, methods=("predict_proba",)):
    rows, labels, parameters, arguments = create_table(variant)

    def call_methods(rows, labels, arguments):
        model = create_model().set_params(**parameters).fit(rows, labels, **arguments)
        results = [getattr(model, name)(rows) for name in methods]
        decisions = model.decide(rows, 1 - np.eye(3))
        return [*results, decisions, model.loo_proba(rows, labels, **arguments)]

    expected = call_methods(rows, labels, arguments)
    with jax.enable_x64(True):
        on_device = jax.device_put((rows, labels, arguments))
        with jax.transfer_guard("disallow"):
            results = call_methods(*on_device)
    if not variant:
        assert (3, FEATURE_COUNT) in host_reads  # the class means
    for actual, each in zip(results, expected, strict=True):
        assert isinstance(actual, jax.Array)
        assert_same(np.asarray(actual, float), each.astype(float), 1e-8)


@pytest.mark.slow
def test_every_prediction_method(create_classifier, host_reads):
    assert_device_matches_host(create_classifier, "", host_reads, PREDICTION_METHODS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_model", "variant"),
    [
        (bg.GaussianClassifier, "missing weights"),
        (lambda: bg.GaussianClassifier("tied"), "missing groups"),
        (lambda: bg.GaussianClassifier("diag"), "missing unlabeled"),
        (lambda: bg.BayesianGaussianClassifier(calibrate=True), "categorical groups"),
        (bg.BayesianGaussianClassifier, "categorical missing unlabeled"),
        (lambda: bg.BayesianMixtureClassifier(2, 5, "asinh", max_em_steps=4), "missing"),
        (bg.AutoGaussianClassifier, "categorical"),
    ],
)
def test_latent_variables_groups_and_categories(create_model, variant, host_reads):
    assert_device_matches_host(create_model, variant, host_reads)


@pytest.mark.slow
def test_mixture_of_more_rows_than_its_sample(host_reads, monkeypatch):
    monkeypatch.setattr(summary, "get_sample_size", lambda *_: 64)
    assert_device_matches_host(lambda: bg.BayesianMixtureClassifier(2), "", host_reads)


@pytest.mark.slow
@pytest.mark.parametrize("model", [bg.GaussianClassifier(), bg.BayesianGaussianClassifier()])
def test_only_the_sample_of_complete_rows_leaves_the_device(model, host_reads, monkeypatch):
    monkeypatch.setattr(summary, "get_sample_size", lambda *_: 64)
    rows, labels = simulate_gaussian_data(2000, FEATURE_COUNT)
    with jax.enable_x64(True), jax.transfer_guard("disallow"):
        model.fit(rows := jax.device_put(rows), labels)
        for name in PREDICTION_METHODS:
            getattr(model, name)(rows)
    assert max(shape[0] for shape in host_reads if shape[1:] == (FEATURE_COUNT,)) <= 96


@pytest.mark.slow
def test_low_rank_form(monkeypatch):
    monkeypatch.setattr(accumulate, "MIN_LOW_RANK_ENTRIES", 1)
    rows, labels = np.random.default_rng(0).normal(size=(60, 24)), np.arange(20) % 4
    expected = bg.BayesianGaussianClassifier().fit(rows[:20], labels).predict_proba(rows[20:])
    with jax.enable_x64(True):
        model = bg.BayesianGaussianClassifier().fit(jax.device_put(rows[:20]), labels)
    assert model.discriminant_.correction is not None
    assert_same(model.predict_proba(rows[20:]), expected, 1e-8)


@pytest.mark.parametrize("model", [bg.BayesianMixtureClassifier(), bg.AutoGaussianClassifier()])
def test_flexible_models_compile_no_more_than_the_conjugate_one(model):
    rows = jax.device_put(X.astype("float32"))
    bg.BayesianGaussianClassifier().fit(rows, y)
    compile_count = compile_kernel.cache_info().misses
    with jax.transfer_guard("disallow"):
        model.fit(rows, y)
    assert compile_kernel.cache_info().misses == compile_count
    assert_same(model.predict_proba(X), model.fit(X.astype("float32"), y).predict_proba(X), 1e-9)


def test_stream_adds_levels_and_unknown_ones_are_missing():
    rows = np.c_[X[:, :2], np.where(np.arange(90) < 45, 7, 3 + 4 * (y == 1))]
    test_rows = np.r_[rows[40:50], [[0, 0, 5], [0, 0, np.nan], [0, 0, 9]]]

    def predict(convert):
        model = bg.GaussianClassifier(categorical_features=[2])
        for batch in (slice(45), slice(45, None)):
            model.partial_fit(convert(rows[batch]), y[batch])
        return np.asarray(model.predict_proba(convert(test_rows)))

    with jax.enable_x64(True):
        assert_same(predict(jax.device_put), predict(np.asarray), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_feature_that_a_class_never_observes(covariance_type):
    rows = np.where((y[:, None] == 1) & (np.arange(5) == 0), np.nan, X)
    expected = bg.GaussianClassifier(covariance_type).fit(rows, y).predict_proba(X)
    with jax.enable_x64(True):
        model = bg.GaussianClassifier(covariance_type).fit(jax.device_put(rows), y)
    assert_same(model.predict_proba(X), expected, 1e-8)


@pytest.mark.slow
def test_stream_of_numpy_and_jax_batches_keeps_float64():
    rows = X + 1e8
    with jax.enable_x64(True):
        batch = jax.device_put(rows[40:])

    def predict(second):
        model = bg.BayesianGaussianClassifier().partial_fit(rows[:40], y[:40])
        return model.partial_fit(second, y[40:]).predict_proba(rows)

    assert_same(predict(batch), predict(rows[40:]), 1e-6)


def test_copies_with_signed_zeros_and_missing_values_are_held_out_alike():
    values = np.array([[0.0], [-0.0], [np.nan], [np.nan], [0.5], [1.5]], np.float32)

    def draw_sample(values):
        return Reservoir.draw(LabeledRows(values, np.zeros(6, int)), 10, exact=True).rows

    actual, expected = draw_sample(jax.device_put(values)), draw_sample(values)
    assert sorted(actual.weight) == [1, 1, 2, 2]
    np.testing.assert_array_equal(actual.values, expected.values)


@pytest.mark.slow
def test_rows_sharded_along_an_explicit_axis():
    script = """
        import jax, numpy as np, bayesgauss as bg
        jax.config.update("jax_num_cpu_devices", 2)
        rng, y = np.random.default_rng(0), np.arange(60) % 3
        X = np.c_[rng.normal(size=(60, 2)) + y[:, None], rng.integers(3, size=60)].astype("float32")
        X[::7, 0] = np.nan
        mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
        rows, labels = jax.device_put((X, y), jax.NamedSharding(mesh, jax.P("rows")))
        model = bg.GaussianClassifier("diag", categorical_features=[2])
        expected, accuracy = model.fit(X, y).predict_proba(X), model.score(X, y)
        np.testing.assert_allclose(model.fit(rows, labels).predict_proba(rows), expected, atol=1e-6)
        with jax.set_mesh(mesh):
            np.testing.assert_allclose((model.predict(rows) == labels).mean(), accuracy, 1e-6)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_numbers_for_text_levels_raise():
    rows = np.c_[X[:, :2].astype(object), np.array(["a", "b", "c"])[y]]
    model = bg.GaussianClassifier(categorical_features=[2]).fit(rows, y)
    with pytest.raises(ValueError, match=r"Column 2 holds 1\.0, but its levels are like 'a'"):
        model.predict(jax.device_put(np.ones((4, 3))))


def test_infinity_is_named_by_row_and_column():
    rows = np.where(np.arange(X.size).reshape(X.shape) == 17, np.inf, X)
    with pytest.raises(ValueError, match="Column 2 is infinite in row 3"):
        bg.GaussianClassifier().fit(X, y).predict(jax.device_put(rows))


@pytest.mark.slow
def test_device_checks_isolated_and_singleton_values():
    rows = np.c_[X, np.arange(90) == 7]
    model = bg.BayesianGaussianClassifier(prior=create_prior(6)).fit(rows, y)
    with jax.enable_x64(True):
        proba = np.asarray(model.loo_proba(jax.device_put(rows), y))
        assert_same(proba, model.loo_proba(rows, y), 1e-10)
        with pytest.warns(UserWarning, match="in row 3"):
            bg.GaussianClassifier("tied").fit(jax.device_put(rows).at[3, 0].set(1e9), y)
