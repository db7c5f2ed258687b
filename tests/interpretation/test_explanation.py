"""Shapley values against their axioms, and against enumeration of masked predictions."""

from itertools import permutations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax

import bayesgauss as bg
from bayesgauss.interpretation import explanation
from bayesgauss.interpretation.prefixes import PrefixScorer
from bayesgauss.model.prediction import predict_rows

CLASSIFIERS = {
    "ml": bg.GaussianClassifier,
    "tied": lambda: bg.GaussianClassifier("tied"),
    "bayesian": bg.BayesianGaussianClassifier,
    "diag": lambda: bg.BayesianGaussianClassifier("diag", calibrate=True),
    "spherical": lambda: bg.BayesianGaussianClassifier("spherical"),
    "mixture": lambda: bg.BayesianMixtureClassifier(tail_df=5, feature_transform="asinh"),
    "stack": bg.AutoGaussianClassifier,
}
METHODS = pytest.mark.parametrize("max_exact_features", [10, 0], ids=["exact", "permutation"])


def simulate_data(feature_count=5, row_count=120):
    rng = np.random.default_rng(0)
    y = np.arange(row_count) % 3
    X = rng.normal(size=(row_count, feature_count)) + rng.normal(size=(row_count, 1))
    return X + rng.normal(size=(3, feature_count))[y], y


@pytest.fixture(scope="module", params=CLASSIFIERS)
def fitted(request):
    """A model of five numeric columns and a categorical one, and rows with missing values."""
    X, y = simulate_data()
    frame = pd.DataFrame(X, columns=list("abcde"))
    frame["b"] = np.exp(frame["b"])
    codes = (y + (X[:, 0] > 0)) % 3
    frame.insert(2, "color", pd.Categorical.from_codes(codes, ["red", "green", "blue"]))
    model = CLASSIFIERS[request.param]().fit(frame, y)
    rows = frame[:5].copy()
    rows.loc[1, "a"] = rows.loc[2, "color"] = np.nan
    rows.loc[3] = np.nan
    return model, rows


def enumerate_orders(model, rows):
    """Average the increments of the centered ``predict_log_proba`` over all column orders."""
    count = rows.shape[1]
    subsets = list(product([False, True], repeat=count))
    masked = pd.concat([rows.where(np.tile(subset, (len(rows), 1))) for subset in subsets])
    log_proba = model.predict_log_proba(masked).reshape(len(subsets), len(rows), -1)
    log_proba -= log_proba.mean(2, keepdims=True)
    by_subset = dict(zip(subsets, log_proba, strict=True))
    orders = list(permutations(range(count)))
    total = np.zeros((*rows.shape, len(model.classes_)))
    for order in orders:
        subset = [False] * count
        for column in order:
            before = by_subset[tuple(subset)]
            subset[column] = True
            total[:, column] += by_subset[tuple(subset)] - before
    return total / len(orders)


def assert_sums_to_prediction(result, model, X, tolerance=1e-8):
    total = result.baseline + result.contribution.sum("feature", skipna=False)
    total = log_softmax(total.values, axis=1)  # removes each row's constant
    np.testing.assert_allclose(total, model.predict_log_proba(X), rtol=tolerance, atol=tolerance)


@METHODS
def test_contributions_and_baseline_sum_to_log_proba(fitted, max_exact_features):
    model, rows = fitted
    result = bg.explain(model, rows, max_exact_features=max_exact_features, n_permutations=4)
    assert result.contribution.dims == ("row", "feature", "class")
    assert result.feature.values.tolist() == list(rows)
    assert_sums_to_prediction(result, model, rows)
    np.testing.assert_allclose(np.exp(result.baseline[0]), model.class_prior_)


def test_exact_values_match_enumeration_of_six_features(fitted):
    result = bg.explain(*fitted)
    assert result.method == "exact"
    np.testing.assert_allclose(result.contribution, enumerate_orders(*fitted), atol=1e-9)
    assert not result.standard_error.any()


def test_sampled_values_match_enumeration_within_standard_error(fitted):
    model, rows = fitted
    result = bg.explain(model, rows[:3], max_exact_features=0, n_permutations=100)
    error = abs(result.contribution - enumerate_orders(model, rows[:3]))
    assert (error <= 5 * result.standard_error + 1e-9).all()
    assert 0.3 < np.sqrt((error**2).sum() / (result.standard_error**2).sum()) < 2


def assert_prefixes_match_masking(model, X, order):
    result = model.fit_result_
    actual = PrefixScorer(result.model.discriminant).predict_log_proba(
        result.read_table(X).values, order
    )
    for length in range(len(order), -1, -1 - len(order) // 10):
        is_visible = np.isin(np.arange(X.shape[1]), order[:length])
        expected = model.predict_log_proba(X.where(np.tile(is_visible, (len(X), 1))))
        np.testing.assert_allclose(actual[:, length], expected, atol=1e-8)


@pytest.mark.parametrize("order", [[4, 2, 0, 5, 1, 3], [3, 1], [2]])
def test_prefix_scores_match_masking(fitted, order):
    model, rows = fitted
    assert_prefixes_match_masking(model, rows.loc[[0, 4]], np.array(order))


def test_prefix_scores_match_masking_in_low_rank_form():
    X, y = simulate_data(300, 24)
    X = pd.DataFrame(X).add_prefix("x")
    model = bg.BayesianGaussianClassifier().fit(X, y)
    assert model.fit_result_.model.discriminant.correction is not None
    assert_prefixes_match_masking(model, X[:2], np.random.default_rng(0).permutation(300)[:140])


def test_permutations_mask_no_columns_for_ordinary_rows(wine, monkeypatch):
    """Each masked row has its own factorisation, which takes seconds with many features."""
    tables = []

    def record_table(model, table, *arguments):
        tables.append(table.values)
        return predict_rows(model, table, *arguments)

    monkeypatch.setattr(explanation, "predict_rows", record_table)
    bg.explain(bg.BayesianGaussianClassifier().fit(*wine), wine[0])
    np.testing.assert_array_equal(np.concatenate(tables), wine[0])


@METHODS
def test_missing_value_gets_zero(fitted, max_exact_features):
    model, rows = fitted
    result = bg.explain(model, rows, max_exact_features=max_exact_features, n_permutations=4)
    assert not result.contribution.values[rows.isna()].any()
    assert result.contribution.values[0].any()


@METHODS
@pytest.mark.parametrize("name", ["ml", "diag", "mixture", "stack"])
def test_constant_column_gets_zero(name, max_exact_features):
    X, y = simulate_data(3, 60)
    X = pd.DataFrame(X, columns=list("abc")).assign(number=7.0, text="same")
    model = CLASSIFIERS[name]().fit(X.astype({"text": "category"}), y)
    result = bg.explain(model, X[:4], max_exact_features=max_exact_features, n_permutations=4)
    assert not result.contribution.sel(feature=["number", "text"]).any()
    assert_sums_to_prediction(result, model, X[:4])


@pytest.mark.parametrize("name", ["ml", "bayesian", "diag", "mixture"])
def test_two_copies_of_a_feature_get_equal_contributions(name):
    X, y = simulate_data(3)
    X = X[:, [0, 1, 2, 0]]
    contribution = bg.explain(CLASSIFIERS[name]().fit(X, y), X[:10]).contribution.values
    assert abs(contribution[:, 0]).max() > 0.1
    np.testing.assert_allclose(contribution[:, 0], contribution[:, 3], atol=1e-5)


def test_result_depends_on_seed_but_not_on_other_rows(wine):
    X, y = wine
    model = bg.BayesianGaussianClassifier().fit(X, y)
    result = bg.explain(model, X)
    assert result.method == "permutation"
    np.testing.assert_allclose(bg.explain(model, X[7:8]).contribution[0], result.contribution[7])
    assert not np.allclose(bg.explain(model, X, random_state=1).contribution, result.contribution)


@METHODS
@pytest.mark.parametrize("name", ["tied", "bayesian"])
def test_outliers_and_zero_class_prior_give_finite_contributions(name, max_exact_features):
    X, y = simulate_data()
    model = CLASSIFIERS[name]().fit(X, y).with_class_prior([0.5, 0.5, 0])
    X[0, 1] = 1e200
    result = bg.explain(model, X[:2], max_exact_features=max_exact_features)
    assert np.isfinite(result.contribution).all()
    assert_sums_to_prediction(result, model, X[:2])


@METHODS
def test_loaded_model_gives_same_result(fitted, tmp_path, max_exact_features):
    model, rows = fitted
    bg.save(model, tmp_path / "model.bg")
    options = {"max_exact_features": max_exact_features, "n_permutations": 4}
    actual = bg.explain(bg.load(tmp_path / "model.bg"), rows, **options)
    expected = bg.explain(model, rows, **options)
    np.testing.assert_allclose(actual.contribution, expected.contribution, atol=1e-9)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("name", ["format1-ml", "format2-mixture", "format2-stack"])
def test_model_in_earlier_format_is_explained(name):
    model = bg.load(Path(__file__).parents[1] / "saved" / f"{name}.bg")
    X, _ = model.sample(3, random_state=0)
    result = bg.explain(model, X, max_exact_features=0, n_permutations=4)
    assert_sums_to_prediction(result, model, X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_permutations": 5}, "even"),
        ({"n_permutations": 2}, "4 or more"),
        ({"max_exact_features": 21}, "20 or less"),
        ({"n_permutations": 10**9}, "lower n_permutations"),
    ],
)
def test_invalid_options_are_rejected(wine, options, message):
    with pytest.raises(ValueError, match=message):
        bg.explain(bg.GaussianClassifier().fit(*wine), wine[0], **options)


def test_infinite_value_and_oversized_result_are_rejected(wine, monkeypatch):
    X, y = wine
    model = bg.GaussianClassifier().fit(X, y)
    X[5, 2] = np.inf
    with pytest.raises(ValueError, match="Column 2 is infinite in row 5"):
        bg.explain(model, X)
    monkeypatch.setattr(explanation, "_MAX_CONTRIBUTION_COUNT", 100)
    with pytest.raises(ValueError, match="fewer rows"):
        bg.explain(model, X[:3])
