"""``feature_importance``, against refits and on planted noise features."""

import pickle

import numpy as np
import pandas as pd
import pytest
from oracles import assert_same, create_prior, simulate_gaussian_data
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import bayesgauss as bg
from bayesgauss.data.rows import LabeledRows
from bayesgauss.fitting.held_out.leave_one_out import score_without_rows
from bayesgauss.fitting.result import get_fit_result

X, y = simulate_gaussian_data(n_rows=60, n_features=3)


def compute_increases(model, rows, labels):
    """Return each row's increase in log loss without each feature, by plain prediction."""
    variants = [rows, *(np.where(masked, np.nan, rows) for masked in np.eye(rows.shape[1]))]
    losses = np.array([-model.predict_log_proba(x)[range(len(x)), labels] for x in variants])
    return (losses[1:] - losses[0]).T


def create_planted_table(row_count, seed=0):
    """Return a table whose classes differ in a mean, a variance and a level, beside noise."""
    rng, labels = np.random.default_rng(seed), np.arange(row_count) % 2
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["noise1", "noise2", "noise3"])
    frame["noise_level"] = rng.choice(list("abcd"), row_count)
    frame["mean"] = rng.normal(1.3 * labels)
    frame["variance"] = rng.normal(0, 1 + 2 * labels)
    frame["level"] = np.where(rng.random(row_count) < 0.2 + 0.6 * labels, "u", "v")
    return frame, labels


@pytest.mark.parametrize("is_bayesian", [False, True])
def test_importance_equals_refitting_without_each_row(covariance_type, is_bayesian):
    model = bg.GaussianClassifier(covariance_type)
    if is_bayesian:
        model = bg.BayesianGaussianClassifier(covariance_type, create_prior(3))
    table = bg.feature_importance(clone(model).fit(X, y), X, y).sort_index()
    increases = pd.DataFrame(
        compute_increases(model.fit(np.delete(X, i, 0), np.delete(y, i)), X[[i]], y[[i]])[0]
        for i in range(len(X))
    )
    assert (table["held_out"] == "leave-one-out").all()
    # A spherical variance depends on the masked value too, but its downdate cannot see that one.
    tolerance = 0.02 if covariance_type == "spherical" else 1e-9
    assert_same(table["importance"], increases.mean(), tolerance)
    assert_same(table["importance_se"], increases.sem(), tolerance)


def test_new_rows_are_predicted():
    model = bg.GaussianClassifier().fit(X[:40], y[:40])
    table = bg.feature_importance(model, X[40:], y[40:])
    increases = pd.DataFrame(compute_increases(model, X[40:], y[40:]))
    assert (table["held_out"] == "test set").all()
    assert table["importance"].is_monotonic_decreasing
    assert_same(table.sort_index()["importance"], increases.mean(), 1e-12)
    assert_same(table.sort_index()["importance_se"], increases.sem(), 1e-12)
    masked = np.c_[np.full(20, np.nan), X[40:, 1:]]
    expected = model.score(X[40:], y[40:]) - model.score(masked, y[40:])
    assert table.loc[0, "error_increase"] == pytest.approx(expected)


@pytest.mark.parametrize("has_missing", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "model",
    [
        bg.GaussianClassifier(),
        bg.BayesianGaussianClassifier(),
        pytest.param(
            bg.BayesianMixtureClassifier(tail_df=10, feature_transform="asinh"),
            marks=pytest.mark.slow,
        ),
        pytest.param(bg.AutoGaussianClassifier(), marks=pytest.mark.slow),
    ],
)
def test_noise_features_rank_last(model, has_missing):
    frame, labels = create_planted_table(400)
    if has_missing:
        frame = frame.mask(np.random.default_rng(1).random(frame.shape) < 0.08)
    held_out = bg.feature_importance(model.fit(frame, labels), frame, labels)
    on_new_rows = bg.feature_importance(model, *create_planted_table(1000, seed=1))
    for table in (held_out, on_new_rows):
        assert set(table.index[:3]) == {"mean", "variance", "level"}
        assert (table["importance"] > 2 * table["importance_se"]).iloc[:3].all()
        assert (table["importance"] < 0.005 + 2 * table["importance_se"]).iloc[3:].all()


def test_overfitted_noise_is_not_important():
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    rows = rng.normal(size=(60, 15))
    model = bg.GaussianClassifier().fit(rows, labels)
    assert bg.feature_importance(model, rows, labels, training_rows=False)["importance"].mean() > 0
    assert bg.feature_importance(model, rows, labels)["importance"].mean() < 0


def test_singular_maximum_likelihood_is_refitted_in_folds():
    rng, labels = np.random.default_rng(0), np.arange(100) % 2
    rows = np.c_[rng.normal(3 * labels), rng.normal(size=(100, 2)), np.ones(100)]
    rows = np.c_[rows, rows[:, 1] * 2]
    table = bg.feature_importance(bg.GaussianClassifier().fit(rows, labels), rows, labels)
    assert (table["held_out"] == "5-fold").all()
    assert table.index[0] == 0
    assert (table["importance"].iloc[1:].abs() < 0.05).all()
    assert table.loc[3, "importance"] == pytest.approx(0, abs=1e-9)


def test_weights_copies_and_groups():
    weight, model = 1 + np.arange(len(X)) % 3, bg.GaussianClassifier()
    rows, labels = X.repeat(weight, 0), y.repeat(weight)
    pd.testing.assert_frame_equal(
        bg.feature_importance(model.fit(X, y, weight), X, y, sample_weight=weight),
        bg.feature_importance(model.fit(rows, labels), rows, labels),
    )
    table = bg.feature_importance(model.fit(X, y), X, y, groups=np.arange(len(X)) // 3)
    assert (table["held_out"] == "5-fold by group").all()
    assert table.notna().all(axis=None)


def test_unlabeled_rows_are_not_scored():
    frame, labels = create_planted_table(400)
    labels[::3] = -1
    model = bg.BayesianGaussianClassifier(unlabeled_value=-1).fit(frame, labels)
    assert set(bg.feature_importance(model, frame, labels).index[:3]) == set(frame.columns[-3:])


@pytest.mark.parametrize("is_pickled", [False, True])
def test_part_of_the_training_rows_needs_an_explicit_choice(is_pickled):
    model = bg.GaussianClassifier().fit(X, y)
    model = pickle.loads(pickle.dumps(model)) if is_pickled else model
    assert (bg.feature_importance(model, X[::-1], y[::-1])["held_out"] == "leave-one-out").all()
    with pytest.raises(ValueError, match="Pass training_rows=True"):
        bg.feature_importance(model, X[:30], y[:30])
    table = bg.feature_importance(model, X[:30], y[:30], training_rows=True)
    assert (table["held_out"] == "leave-one-out").all()
    with pytest.raises(ValueError, match="not the rows that the model was fitted on"):
        bg.feature_importance(model, X + 1, y, training_rows=True)
    model.fit(X, y, np.full(len(X), 2))
    with pytest.raises(ValueError, match="sample_weight are not exactly those of fit"):
        bg.feature_importance(model, X, y)


def test_invalid_arguments_raise():
    model = bg.GaussianClassifier().fit(X, y)
    with pytest.raises(TypeError, match="fitted bayesgauss classifier"):
        bg.feature_importance(LogisticRegression().fit(X, y), X, y)
    with pytest.raises(ValueError, match="no labelled row"):
        bg.feature_importance(model, X[:0], y[:0])
    with pytest.raises(ValueError, match="unknown to this model"):
        bg.feature_importance(model, X, y + 1)
    with pytest.raises(ValueError, match="infinite in row 0"):
        bg.feature_importance(model, np.where(np.eye(60, 3), np.inf, X), y)


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
@pytest.mark.parametrize("feature_count", [5, 300])
def test_masked_variants_equal_marginalizing_each_alone(covariance_type, feature_count):
    rows, labels = simulate_gaussian_data(n_rows=30, n_features=feature_count)
    rows[:, 2] = 1  # an ignored feature
    result = get_fit_result(bg.BayesianGaussianClassifier(covariance_type).fit(rows, labels))
    member = result.best_member
    is_low_rank = covariance_type == "full" and feature_count == 300
    assert (member.statistics.factor is not None) == is_low_rank
    masked = np.where(np.eye(5, feature_count, -1)[:, None], np.nan, rows)
    weight = np.ones(len(rows))
    actual = score_without_rows(member, LabeledRows(rows, labels, weight), "log_density", masked, 5)
    for variant, scores in zip(masked, actual, strict=True):
        incomplete = LabeledRows(variant, labels, weight)
        expected = score_without_rows(member, incomplete, "log_density", variant[None], 5)
        assert_same(scores, expected[0], 1e-9)


def test_feature_group_equals_refitting_without_its_columns():
    rows, labels = simulate_gaussian_data(n_rows=200, n_features=4)
    losses = []
    for columns in ([0, 1, 2, 3], [1, 3]):
        model = bg.GaussianClassifier().fit(rows[:100, columns], labels[:100])
        losses.append(-model.predict_log_proba(rows[100:, columns])[range(100), labels[100:]])
    model.fit(rows[:100], labels[:100])
    table = bg.feature_importance(model, rows[100:], labels[100:], feature_groups={"a": [0, 2]})
    assert table["importance"].to_dict() == {"a": pytest.approx(np.mean(losses[1] - losses[0]))}


def test_feature_group_measures_redundant_columns_together():
    frame, labels = create_planted_table(400)
    frame["copy"] = frame["mean"] + 0.01 * np.random.default_rng(1).normal(size=400)
    model = bg.GaussianClassifier().fit(frame, labels)
    groups = {"both": ["mean", "copy"], "mean": ["mean"], "noise": ["noise1", "noise_level"]}
    importance = bg.feature_importance(model, frame, labels, feature_groups=groups)["importance"]
    assert importance["both"] > 0.05 > 0.01 > importance[["mean", "noise"]].max()
    expected = bg.feature_importance(model, frame, labels).loc["mean", "importance"]
    assert importance["mean"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("feature_groups", "message"),
    [
        ([[0, 1]], "Pass a mapping"),
        ({}, "Pass a mapping"),
        ({"a": 0}, "Pass a list of columns"),
        ({"a": []}, "Pass a list of columns"),
        ({"a": [0, 3]}, "unknown column 3"),
    ],
)
def test_invalid_feature_groups_raise(feature_groups, message):
    with pytest.raises(ValueError, match=message):
        bg.feature_importance(
            bg.GaussianClassifier().fit(X, y), X, y, feature_groups=feature_groups
        )
