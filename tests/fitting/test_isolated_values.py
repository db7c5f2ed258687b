"""A training value far from all others of its column counts as missing."""

import pickle

import numpy as np
import pytest
from oracles import assert_same, assert_valid, fit_in_parts, simulate_gaussian_data

import bayesgauss as bg

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def expect_warning(location=""):
    return pytest.warns(UserWarning, match=f"Column .* in {location}.*isolated_values='keep'")


@pytest.mark.parametrize("column_count", [1, 4])
@pytest.mark.parametrize("sentinel", [-999, 999_999_999, 9.97e36, -1e38])
def test_sentinel_row_leaves_every_class_accurate(
    create_classifier, fit_method, iris, sentinel, column_count
):
    X, y = iris
    baseline, contaminated = create_classifier().fit(X, y).score(X, y), X.copy()
    contaminated[4, :column_count] = sentinel
    with expect_warning(f"row {4 if fit_method == 'fit' else 1},"):
        model = fit_in_parts(create_classifier(), fit_method, contaminated, y)
    assert_valid(model.predict_proba(contaminated))
    assert_valid(model.loo_proba(contaminated, y))
    assert model.score(X, y) >= baseline - 0.02


@pytest.mark.parametrize("class_size", [1, 2, 4])
@pytest.mark.parametrize("columns", [0, slice(None)])
@pytest.mark.parametrize("sentinel", [-999, 1e38])
def test_sentinel_in_a_small_class(create_classifier, iris, sentinel, columns, class_size):
    X, y = (each[50 - class_size :] for each in iris)
    baseline, contaminated = create_classifier().fit(X, y).score(X[-100:], y[-100:]), X.copy()
    contaminated[0, columns] = sentinel
    with expect_warning("row 0,"):
        model = create_classifier().fit(contaminated, y)
    assert_valid(model.predict_proba(contaminated))
    assert_valid(model.loo_proba(contaminated, y))
    assert model.score(X[-100:], y[-100:]) >= baseline - 0.05


@pytest.mark.parametrize("weight", [None, 1 / 90])
@pytest.mark.parametrize(
    "model",
    [bg.GaussianClassifier("tied"), bg.BayesianMixtureClassifier(), bg.AutoGaussianClassifier()],
)
def test_isolated_values_equal_missing_ones_in_fit_and_prediction(model, weight):
    X, y = simulate_gaussian_data()
    incomplete, coded = X.copy(), X.copy()
    incomplete[:12, 2], coded[:12, 2] = np.nan, [-99_999, 88_888, 99_999] * 4
    expected = model.fit(incomplete, y, weight).predict_proba(incomplete)
    with expect_warning("row 0,"):
        model.fit(coded, y, weight)
    assert_same(pickle.loads(pickle.dumps(model)).predict_proba(coded), expected, 1e-10)
    assert coded[0, 2] == -99_999


def test_rare_code_in_a_rating_is_isolated():
    X, y = simulate_gaussian_data(300)
    X[:, 0] = np.arange(300) % 5
    X[[7, 90], 0] = 999
    with expect_warning("row 7,"):
        assert bg.GaussianClassifier().fit(X, y).means_[:, 0].max() < 4


@pytest.mark.slow
def test_sentinel_outside_the_sample_does_not_harm_the_stack():
    y = np.arange(52_000) % 2
    X = np.random.default_rng(0).normal(size=(52_000, 2)) + 2.5 * y[:, None]
    X[[3, 4, 5], 0] = 1e9
    with expect_warning("row 3,"):
        model = bg.AutoGaussianClassifier().fit(X[:50_000], y[:50_000])
    assert model.score(X[50_000:], y[50_000:]) > 0.95


@pytest.mark.parametrize("position", [0, 5, 40])
def test_stream_of_single_rows_leaves_out_the_isolated_one(covariance_type, position):
    X, y = simulate_gaussian_data(60)
    expected = bg.GaussianClassifier(covariance_type).fit(
        np.delete(X, position, 0), np.delete(y, position)
    )
    X[position, 1], model = 1e9, bg.GaussianClassifier(covariance_type)
    with expect_warning():
        for index in range(60):
            model.partial_fit(X[[index]], y[[index]])
    assert_same(model.covariances_, expected.covariances_, 1e-10)


def test_batch_or_part_too_small_to_reveal_a_sentinel(iris):
    X, expected = [[5, 3, 1, 1], [5, 3, 1e9, 1]], bg.GaussianClassifier("tied").fit(*iris)
    model, loaded = bg.GaussianClassifier("tied").fit(*iris), pickle.loads(pickle.dumps(expected))
    expected.partial_fit(X[:1], [0])
    with expect_warning("row 1,"):
        assert_same(loaded.partial_fit(X, [0, 0]).covariances_, expected.covariances_, 1e-12)
    with expect_warning("one of the parts"):
        merged = model.merge(bg.GaussianClassifier("tied").fit(X, [0, 0]))
    assert_same(merged.covariances_, expected.covariances_, 1e-12)


def test_low_rank_form_leaves_out_the_row():
    rng, y = np.random.default_rng(0), np.arange(40) % 4
    X = rng.normal(size=(40, 200)) + rng.normal(size=(4, 200))[y]
    expected = bg.BayesianGaussianClassifier().fit(X[1:], y[1:]).predict_log_proba(X[1:])
    X[0, 9] = -9999
    with expect_warning("row 0,"):
        model = bg.BayesianGaussianClassifier().fit(X, y)
    assert_same(model.predict_log_proba(X[1:]), expected)


def test_value_that_most_of_a_class_has_is_signal(create_classifier, fit_method, iris):
    X, y = iris
    X[5:50, 1] = -999
    assert fit_in_parts(create_classifier(), fit_method, X, y).means_[0, 1] < -800


def test_isolated_values_can_be_kept(create_classifier, fit_method, iris):
    X, y = iris
    X[4, 0] = -999
    model = fit_in_parts(create_classifier(isolated_values="keep"), fit_method, X, y)
    assert model.means_[0, 0] == pytest.approx(X[:50, 0].mean(), abs=0.1)
    with pytest.raises(ValueError, match="isolated_values is 'drop'"):
        create_classifier(isolated_values="drop").fit(X, y)


@pytest.mark.parametrize("seed", range(5))
def test_zero_inflated_columns_have_no_isolated_value(seed):
    rng, y = np.random.default_rng(seed), np.arange(600) % 2
    amounts = rng.exponential(50, (600, 6)) ** 2 * (rng.random((600, 6)) < 0.06)
    X = np.c_[amounts, rng.normal(2.5 * y)]
    assert bg.GaussianClassifier("tied").fit(X, y).score(X, y) > 0.85


def test_stream_of_single_rows_keeps_a_distant_class_and_follows_a_shift():
    X, y = np.random.default_rng(0).normal(size=(150, 2)), np.repeat([0, 1, 0], 50)
    X[50:100, 0] += 1e4
    X[100:, 1] += 1e4
    model = bg.GaussianClassifier().partial_fit(X[:50], y[:50])
    with expect_warning():
        for index in range(50, 150):
            model.partial_fit(X[[index]], y[[index]])
    assert model.class_count_.tolist() == [97, 50]  # the fourth shifted value ends the omissions


def test_value_that_a_later_class_shares_is_signal():
    X, y = np.random.default_rng(0).normal(size=(200, 2)), np.repeat([0, 1], 100)
    X[100:, 1] = X[0, 1] = 9999
    with expect_warning("row 0,"):
        first = bg.GaussianClassifier().fit(X[:100], y[:100])
    merged = first.merge(bg.GaussianClassifier().fit(X[100:], y[100:]))
    for model in (merged, first.partial_fit(X[100:], y[100:], classes=[0, 1])):
        assert model.score(X[1:], y[1:]) == 1


@pytest.mark.parametrize("dtypes", [("float64", "float32"), ("float32", "float64")])
def test_isolated_value_matches_in_either_precision(dtypes):
    X, y = simulate_gaussian_data()
    X[5, 1] = -9999.9
    with expect_warning("row 5,"):
        model = bg.GaussianClassifier().fit(X.astype(dtypes[0]), y)
    expected = model.predict_proba(np.where(X < -999, np.nan, X))
    assert_same(model.predict_proba(X.astype(dtypes[1])), expected, 1e-5)


def test_uncertainty_takes_an_isolated_value_as_missing():
    X, y = simulate_gaussian_data()
    X[5, 1] = -99_999
    with expect_warning("row 5,"):
        model = bg.BayesianGaussianClassifier().partial_fit(X, y)
    posterior = model.sample_posterior(draws=500, chains=2, random_state=0)
    assert_same(bg.uncertainty(posterior, X[5:6])["probability"], model.predict_proba(X[5:6]), 0.02)
