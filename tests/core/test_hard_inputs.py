"""Degenerate covariances, degenerate units, far rows and JAX's traps."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from oracles import assert_same, assert_valid, fit_in_parts, ml_covariances, normalize
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bayesgauss as bg


def fit_predict_proba(model, X, y):
    return model.fit(X, y).predict_proba(X)


def test_an_ill_conditioned_covariance_is_not_floored():
    X, y = load_breast_cancer(return_X_y=True)
    model = bg.GaussianClassifier().fit(X, y)
    assert (model.predict(X) == y).sum() == 555
    assert not model.floor_.any()


def test_digits(create_classifier):
    X, y = load_digits(return_X_y=True)
    model = create_classifier().fit(X, y)
    assert_valid(model.predict_proba(X))
    assert model.ignored_features_.tolist() == [0, 32, 39]
    if isinstance(model, bg.GaussianClassifier) and model.covariance_type == "full":
        assert model.floor_.any(1).all()


def test_too_few_rows(create_classifier, iris):
    X, y = iris
    wide = np.random.default_rng(0).normal(size=(10, 20)), np.arange(10) % 2
    for data in (wide, (X[:101], y[:101])):
        model = create_classifier().fit(*data)
        assert_valid(model.predict_proba(data[0]))
        assert_valid(model.loo_proba(*data))
        if model.covariance_type == "full" and isinstance(model, bg.GaussianClassifier):
            assert model.floor_[-1].all()
        elif model.covariance_type == "full":
            assert np.linalg.eigvalsh(model.covariances_).min() > 0


def test_a_dependent_column_at_any_scale(create_classifier, iris):
    X, y = iris
    X = np.column_stack([X, X[:, 0] + X[:, 1]])
    expected = fit_predict_proba(create_classifier(), X, y)
    for scale in (1e15, 1e-15):
        assert_same(fit_predict_proba(create_classifier(), X * scale, y), expected)
        assert bg.GaussianClassifier().fit(X * scale, y).floor_.all()


def test_a_column_equal_to_the_label(create_classifier, iris):
    X, y = iris
    X = np.column_stack([X[:, 1], y])
    model = create_classifier().fit(X, y)
    assert model.score(X, y) >= (0.95 if model.covariance_type == "spherical" else 1)


def test_a_constant_column_is_ignored(create_classifier, iris):
    X, y = iris
    model = create_classifier().fit(np.column_stack([X, np.full(150, 0.1)]), y)
    assert_same(
        model.predict_proba(np.column_stack([X, np.full(150, 1e6)])),
        fit_predict_proba(create_classifier(), X, y),
    )


def test_all_columns_constant(create_classifier, iris):
    y = np.repeat([0, 1, 2], [30, 50, 70])
    model = create_classifier().fit(np.full((150, 4), 0.1), y)
    assert_same(model.predict_proba(iris[0]), np.tile(model.class_prior_, (150, 1)), 1e-12)
    assert_same(model.class_prior_, [0.2, 1 / 3, 7 / 15], 0.01)


def test_units_and_offsets(create_classifier, iris):
    X, y = iris
    model = create_classifier()
    expected = fit_predict_proba(model, X, y)
    one_column = 1e9 if model.covariance_type == "spherical" else [1e9, 1, 1, 1]
    for changed in (X / 100, X * one_column, X + 1e6, X * 1e90, X * 1e-90):
        assert_same(fit_predict_proba(model, changed, y), expected)
    assert not jax.config.jax_enable_x64
    assert (bg.GaussianClassifier().fit(X / 100, y).predict(X / 100) == y).sum() == 147


def test_narrow_floats_equal_their_float64_copy(create_classifier, iris):
    y = np.arange(200_000) % 2
    noise = np.random.default_rng(0).normal(size=(len(y), 2))
    large = (1e5 + 2 * y[:, None] + noise).astype(np.float32)
    for X, labels in ((large, y), ((iris[0] * 100).astype(np.float16), iris[1])):
        proba = fit_predict_proba(create_classifier(), X, labels)
        assert_same(proba, fit_predict_proba(create_classifier(), X.astype(float), labels))
        assert np.mean(proba.argmax(1) == labels) > 0.91


def test_float32_scoring_survives_offsets_and_units(create_classifier, iris):
    X, y = iris
    expected = fit_predict_proba(create_classifier(), X, y)
    for changed in (X + 1e6, X * 1e-60):
        proba = fit_predict_proba(create_classifier(dtype="float32"), changed, y)
        assert proba.dtype == np.float32
        assert_same(proba, expected, 2e-5)


@pytest.mark.parametrize("scale", [1e160, 1e-170])
def test_unsquarable_values_raise(create_classifier, iris, scale):
    with pytest.raises(ValueError, match=r"Column 0 .* Rescale"):
        create_classifier().fit(iris[0] * scale, iris[1])


def test_a_distant_class_does_not_lower_the_accuracy_of_others(iris):
    X, y = iris
    X = X + 1e6 * (y == 0)[:, None]
    assert bg.BayesianGaussianClassifier().fit(X, y).score(X, y) > 0.96


@pytest.mark.parametrize("is_pure", [False, True])
def test_extreme_row_with_a_missing_value_keeps_tied_discriminants(iris, is_pure):
    X, y = iris
    rows = np.array([[1e30, 3, np.nan, 1], [5, -1e12, np.nan, 1], [6, 3, np.nan, 1.7]])
    expected = (
        bg.GaussianClassifier("tied").fit(X[:, [0, 1, 3]], y).predict_log_proba(rows[:, [0, 1, 3]])
    )
    model = bg.GaussianClassifier("tied").fit(X, y)
    predict = partial(bg.predict_log_proba, model.discriminant_, max_missing=2)
    with jax.enable_x64(True):
        actual = (predict if is_pure else model.predict_log_proba)(rows)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_a_distant_class_does_not_cancel_tied_discriminants(iris):
    X, y = iris
    for Z in (np.column_stack([X, y == 0]), X + 1000 * (y == 0)[:, None]):
        model = bg.GaussianClassifier("tied").fit(Z, y)
        expected = normalize(model.predict_joint_log_proba(Z))
        assert_same(model.predict_proba(Z), expected, 1e-9)
        assert_same(
            fit_predict_proba(bg.GaussianClassifier("tied", dtype="float32"), Z, y), expected, 0.01
        )
        assert_same(jax.jit(bg.predict_proba)(model.discriminant_, Z), expected, 0.01)


def test_a_rare_class_keeps_its_own_covariance():
    y = np.repeat([0, 1], [100_000, 60])
    X = np.random.default_rng(0).normal(0.5 * y, 1 - 0.8 * y, size=(5, len(y))).T
    stream = bg.BayesianGaussianClassifier().partial_fit(X, y)
    for model in (bg.BayesianGaussianClassifier().fit(X, y), stream):
        assert np.diag(model.covariances_[1]).mean() < 0.1  # the truth is 0.04, the pooled one 1


def test_extreme_rows_between_equal_classes(create_classifier):
    y = [0, 0, 1, 1]
    assert_same(
        create_classifier().fit([[-1], [1], [-1], [1]], y).predict_proba([[1e9]]), [[0.5, 0.5]]
    )
    model = create_classifier().fit([[-1], [1], [1], [3]], y)
    assert_valid(proba := model.predict_proba([[1e17]]))
    if isinstance(model, bg.GaussianClassifier) and model.covariance_type == "tied":
        assert proba.tolist() == [[0, 1]]


def test_a_huge_row_is_valid_and_harms_no_other(create_classifier, iris):
    X, y = iris
    model = create_classifier().fit(X, y)
    expected = model.predict_proba(X)
    X[7], X[8] = 1e160, -1.7e308
    proba = model.predict_proba(X)
    assert_valid(proba)
    assert (np.delete(proba, [7, 8], 0) == np.delete(expected, [7, 8], 0)).all()
    labels = model.predict(X)
    assert labels[7] == proba[7].argmax() == model.predict(np.full((1, 4), 1e40))[0]
    if isinstance(model, bg.GaussianClassifier) and model.covariance_type == "tied":
        slope = np.linalg.solve(model.covariances_, model.means_.T).sum(0)
        assert labels[[7, 8]].tolist() == [slope.argmax(), slope.argmin()]


def test_log_probabilities_are_not_clipped(iris):
    log_proba = bg.GaussianClassifier("tied").fit(*iris).predict_log_proba([[50] * 4])
    assert_same(log_proba, [[-1852.7, -761.7, 0]], 0.05)


def test_an_infinity_raises_by_position(create_classifier, iris):
    X, y = iris
    model = create_classifier().fit(X, y)
    X[3, 2] = np.inf
    names = (
        "predict predict_proba predict_log_proba predict_joint_log_proba score_samples atypicality"
    )
    calls = [(name, [X]) for name in names.split()]
    for name, arguments in calls + [(name, [X, y]) for name in ("fit", "partial_fit", "loo_proba")]:
        with pytest.raises(ValueError, match="Column 2 is infinite in row 3"):
            getattr(model, name)(*arguments)


@pytest.mark.slow
def test_workers_and_threads_compute_in_float64(iris):
    X, y = iris[0] + 1e6, iris[1]
    pipeline = make_pipeline(StandardScaler(with_mean=False), bg.BayesianGaussianClassifier())
    grid = {"bayesiangaussianclassifier__covariance_type": ["full", "spherical"]}
    one, two = (
        GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss", n_jobs=n).fit(X, y)
        for n in (1, 2)
    )
    assert_same(one.cv_results_["mean_test_score"], two.cv_results_["mean_test_score"], 1e-9)
    with ThreadPoolExecutor(1) as pool:
        in_thread = pool.submit(fit_predict_proba, bg.GaussianClassifier(), X, y).result()
    assert_same(in_thread, fit_predict_proba(bg.GaussianClassifier(), iris[0], y))


def test_singularity_is_found_even_where_cholesky_succeeds():
    for seed in range(200):
        a, b = np.random.default_rng(seed).normal(size=(2, 50))
        assert bg.GaussianClassifier().fit(np.column_stack([a, b, a + b]), [0] * 50).floor_.all()


def test_every_product_asks_for_full_precision(covariance_type, wine):
    """Accelerators default to fewer bits; this checks the request, as no GPU may be at hand."""

    def fit_and_score(X):
        fitted = bg.ml_discriminant(bg.class_statistics(X, wine[1], 3, covariance_type))
        return bg.predict_proba(fitted, X), bg.predict_proba(fitted, X, max_missing=2)

    lines = jax.jit(fit_and_score).lower(wine[0]).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(("dtype", "df"), [(np.float32, 1e7), (np.float64, 1e15)])
def test_student_t_with_huge_df(covariance_type, dtype, df):
    @jax.jit
    def log_density(df, row):
        normal = bg.untrained_discriminant(1, 2, covariance_type)
        return bg.log_density(bg.Discriminant(**vars(normal) | {"df": df}), row)

    with jax.enable_x64(True):
        assert_same(log_density(np.array([df]), np.ones(2, dtype)), [-2.837877], 1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_column_that_varies_by_rounding_is_constant(create_classifier, fit_method, iris, dtype):
    X, y = iris[0].astype(dtype), iris[1]
    column = np.full(150, 0.3, dtype)
    column[60] = np.nextafter(column[60], dtype(1))
    model = fit_in_parts(create_classifier(), fit_method, np.c_[X, column], y)
    assert model.ignored_features_.tolist() == [4]
    expected = fit_in_parts(create_classifier(), fit_method, X, y).predict_proba(X)
    assert_same(model.predict_proba(np.c_[X, np.full(150, 0.3)]), expected)


def test_indicator_level_absent_from_a_class(create_classifier, fit_method):
    rng, y = np.random.default_rng(0), np.arange(1200) % 2
    X = rng.normal(size=(1200, 3)) + 2.5 * y[:, None]
    X = np.c_[X, np.eye(3)[np.where(y == 1, 0, rng.integers(3, size=1200))]]
    model, min_accuracy = fit_in_parts(create_classifier(), fit_method, X[:300], y[:300]), 0.95
    if isinstance(model, bg.GaussianClassifier) and model.covariance_type == "diag":
        # Naive Bayes counts the evidence of the three dependent indicators three times.
        min_accuracy = GaussianNB().fit(X[:300], y[:300]).score(X[300:], y[300:]) + 0.05
    assert model.score(X[300:], y[300:]) > min_accuracy


def test_floor_of_a_singular_class_shrinks_with_its_size(iris):
    X, y = iris
    X[y == 0, 3] = 0.2
    floor = bg.GaussianClassifier().fit(X, y).floor_
    assert_same(floor[0], np.diag(ml_covariances(X, y, "tied")[0]) / 50, 1e-9)
    assert not floor[1:].any()


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_direction_that_is_constant_over_all_rows_is_ignored(iris, covariance_type):
    X, y = iris
    model = bg.GaussianClassifier(covariance_type)
    expected = fit_predict_proba(model, X, y)
    assert_same(fit_predict_proba(model, np.c_[X, X[:, 0] + X[:, 1]], y), expected)
