"""The stack's members on a few ranked features, its class offsets, and what it keeps."""

import jax
import numpy as np
import pytest
from oracles import assert_same, compute_logits_by_row, insert_missing_values, normalize
from sklearn.metrics import log_loss

import bayesgauss as bg
from bayesgauss.fitting.wilks import select_forward


def simulate_thresholds(row_count, seed):
    """Return 20 heavy-tailed features, of which thresholds on two decide a rare class."""
    X = np.random.default_rng(seed).normal(size=(row_count, 20))
    return np.sinh(2 * X), 1 * ((X[:, 3] > 0.3) & (X[:, 11] > -0.2))


@pytest.fixture(scope="module")
def stack():
    return bg.AutoGaussianClassifier().fit(*simulate_thresholds(600, 0))


def test_members_on_few_ranks_find_thresholds(stack):
    candidates = stack.candidates_
    assert candidates.loc[candidates["weight"].idxmax(), "feature_transform"] == "rank"
    X, y = simulate_thresholds(2000, 1)
    expected = log_loss(y, stack.best_estimator_.predict_proba(X))
    assert log_loss(y, stack.predict_proba(X)) < 0.6 * expected
    reported = stack.summary().model.loc["held_out_error", "value"]
    assert reported == pytest.approx(1 - stack.score(X, y), abs=0.025)


def test_rank_members_match_scipy_through_every_interface(stack, tmp_path):
    X = simulate_thresholds(12, 1)[0]
    X[6:] = insert_missing_values(X[6:], 0.3)
    expected = normalize(compute_logits_by_row(stack.discriminant_, X))
    assert_same(stack.predict_proba(X), expected, 1e-9)
    bg.save(stack, tmp_path / "stack.bg")
    assert_same(bg.load(tmp_path / "stack.bg").predict_proba(X), expected, 1e-9)
    assert_same(bg.uncertainty(stack, X)["mean_probability"], expected, 0.002)
    with jax.enable_x64(True):
        predict = jax.jit(bg.predict_proba, static_argnums=2)
        assert_same(predict(stack.discriminant_, X, 12), expected, 1e-9)


def test_row_without_values_gets_the_class_priors(stack):
    assert stack.discriminant_.class_offset.any()
    assert_same(stack.predict_proba(np.full((1, 20), np.nan))[0], stack.class_prior_, 1e-12)


@pytest.mark.parametrize("column", [0, 3, 19])
def test_infinity_is_refused_in_any_column(stack, column):
    with pytest.raises(ValueError, match=f"Column {column} is infinite"):
        stack.predict_proba(np.where(np.arange(20) == column, np.inf, np.ones((1, 20))))


@pytest.mark.parametrize("pair", [[3, 11], [11, 0], [0, 1]])
def test_plots_see_the_marginal_of_rank_members(stack, pair):
    from bayesgauss.plot.marginal import score_points, select_columns

    X = simulate_thresholds(10, 1)[0]
    actual = score_points(select_columns(stack.discriminant_, pair), X[:, pair], "proba")
    assert_same(actual, stack.predict_proba(np.where(np.isin(range(20), pair), X, np.nan)), 1e-9)


def test_forward_selection_minimizes_wilks_lambda():
    rng = np.random.default_rng(0)
    y = np.arange(90) % 3
    X = (rng.normal(size=(90, 7)) + rng.normal(size=(3, 7))[y]) @ rng.normal(size=(7, 7))
    within = sum(30 * np.cov(X[y == k].T, bias=True) for k in range(3))
    total = 90 * np.cov(X.T, bias=True)

    def compute_lambda(columns):
        return np.linalg.det(within[columns][:, columns]) / np.linalg.det(
            total[columns][:, columns]
        )

    expected = []
    for _ in range(5):
        others = set(range(7)) - set(expected)
        expected.append(min(others, key=lambda column: compute_lambda([*expected, column])))
    assert select_forward(X, y, np.ones(90), 5, 1e-10).tolist() == expected
