"""The class metrics and the structure matrix of ``summary()``, against their definitions."""

from pathlib import Path

import numpy as np
import pytest
from class_metric_cases import CASES, METRICS, compute_expected_metrics, measure_coverage
from oracles import assert_same, simulate_gaussian_data
from scipy.stats import binomtest

import bayesgauss as bg

X, y = simulate_gaussian_data()


@pytest.mark.parametrize("class_prior", [None, [0.7, 0.2, 0.1]])
def test_estimates_match_their_definitions(class_prior):
    model = bg.GaussianClassifier(class_prior=class_prior).fit(X, y)
    table = model.summary().class_metrics
    predicted = model.with_class_prior(model.class_prior_).loo_proba(X, y).argmax(1)
    count = np.bincount(y)
    proba = model.with_class_prior(count / len(y)).loo_proba(X, y)
    expected = compute_expected_metrics(y, predicted, proba, count, model.class_prior_)
    assert_same(table["estimate"].unstack()[METRICS], expected)
    assert ((table["lower"] <= table["estimate"]) & (table["estimate"] <= table["upper"])).all()
    for metric, is_selected in ("sensitivity", y == 0), ("specificity", y != 0):
        is_correct = ((predicted == 0) == (y == 0))[is_selected]
        interval = binomtest(is_correct.sum(), len(is_correct)).proportion_ci()
        assert_same(table.loc[(0, metric), ["lower", "upper"]], interval)


def test_separated_classes_have_intervals_below_one():
    table = bg.GaussianClassifier().fit(X + 100 * y[:, None], y).summary().class_metrics
    assert_same(table[["estimate", "upper"]], np.ones((15, 2)))
    assert table["lower"].between(0.6, 0.99).all()


def test_copies_of_rows_do_not_narrow_the_intervals():
    model = bg.GaussianClassifier()
    expected = model.fit(X, y).summary().class_metrics
    assert_same(model.fit(X.repeat(5, 0), y.repeat(5)).summary().class_metrics, expected)


def test_predictive_values_of_a_loaded_model_follow_new_priors(tmp_path):
    bg.save(bg.GaussianClassifier().fit(X, y > 0), tmp_path / "model.bg")
    model = bg.load(tmp_path / "model.bg").with_class_prior([0.99, 0.01])
    estimate = model.summary().class_metrics["estimate"].unstack().iloc[1]
    true_positive = 0.01 * estimate["sensitivity"]
    false_positive = 0.99 * (1 - estimate["specificity"])
    assert estimate["ppv"] == pytest.approx(true_positive / (true_positive + false_positive))


def test_resumed_stream_pools_the_metrics(tmp_path):
    rows, labels = simulate_gaussian_data(1200, 2)
    bg.save(bg.GaussianClassifier().partial_fit(rows[:600], labels[:600]), tmp_path / "model.bg")
    resumed = bg.load(tmp_path / "model.bg").partial_fit(rows[600:], labels[600:])
    actual = resumed.summary().class_metrics
    expected = bg.GaussianClassifier().fit(rows, labels).summary().class_metrics
    np.testing.assert_allclose(actual, expected, atol=0.03)
    ratio = (actual["upper"] - actual["lower"]) / (expected["upper"] - expected["lower"])
    assert ratio.between(0.9, 1.2).all()


def test_older_file_has_estimates_and_a_note():
    summary = bg.load(Path(__file__).parents[1] / "saved" / "format2-automatic.bg").summary()
    estimate = summary.class_metrics["estimate"].unstack()
    assert estimate.drop(columns="auc").notna().all(axis=None)
    assert estimate["auc"].isna().all()
    assert summary.class_metrics[["lower", "upper"]].isna().all(axis=None)
    assert "No AUC or intervals" in str(summary)


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
@pytest.mark.parametrize("shape", [(90, 5), (30, 600)])
def test_structure_matrix_is_the_within_class_correlation(covariance_type, shape):
    labels = np.arange(shape[0]) % 3
    rng = np.random.default_rng(0)
    rows = rng.normal(size=shape).cumsum(1) + rng.normal(size=(3, shape[1]))[labels]
    model = bg.BayesianGaussianClassifier(covariance_type).fit(rows, labels)
    both = np.c_[rows, model.transform(rows)]
    residual = both - np.array([both[labels == k].mean(0) for k in range(3)])[labels]
    assert_same(model.summary().structure_matrix, np.corrcoef(residual.T)[:-2, -2:], 1e-6)


def test_diagonal_model_has_no_structure_matrix():
    summary = bg.GaussianClassifier("diag").fit(X, y).summary()
    assert summary.structure_matrix is None
    assert "No structure matrix" in str(summary)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_intervals_cover_the_metrics_of_new_rows(case):
    coverage, _ = measure_coverage(200, **CASES[case])
    assert coverage.min() >= 0.95 - 3 * np.sqrt(0.95 * 0.05 / 200)
