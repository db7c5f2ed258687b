"""The paths that only larger inputs take, against plain formulas."""

import numpy as np
import pytest
from oracles import assert_same, simulate_gaussian_data

import bayesgauss as bg
from bayesgauss.fitting.summaries import accumulate


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_uneven_classes_are_summarized_across_blocks_and_threads(covariance_type, monkeypatch):
    monkeypatch.setattr(accumulate, "_SORTED_ROW_COUNT", 50_000)
    rng = np.random.default_rng(0)
    y = rng.permutation(np.repeat(np.arange(40), [60_000, 1, 512, 513, *range(10, 370, 10)]))
    X, weight = rng.normal(size=(len(y), 5)) + y[:, None], rng.integers(0, 3, len(y))
    weight[y == 1] = 1
    model = bg.GaussianClassifier(covariance_type).fit(X, y, weight)
    classes = [X[y == k].repeat(weight[y == k], 0) for k in range(40)]
    count = np.array([len(rows) for rows in classes])
    covariances = np.array([np.cov(rows.T, bias=True) for rows in classes])
    assert (model.class_count_ == count).all()
    assert_same(model.means_, [rows.mean(0) for rows in classes], 1e-11)
    if covariance_type == "tied":
        assert_same(model.covariances_, np.average(covariances, 0, count), 1e-11)
    else:
        assert_same(model.covariances_[count > 9], covariances[count > 9], 1e-11)
    first = model.covariances_
    assert (model.fit(X, y, weight).covariances_ == first).all()


def test_stream_with_late_classes_chooses_the_prior_of_one_fit():
    X, y = simulate_gaussian_data(700)
    streamed = bg.BayesianGaussianClassifier().partial_fit(X[y == 0], y[y == 0])
    streamed.partial_fit(X[y > 0], y[y > 0])
    assert streamed.shrinkage_ == bg.BayesianGaussianClassifier().fit(X, y).shrinkage_


@pytest.mark.parametrize("estimator", [bg.BayesianGaussianClassifier, bg.AutoGaussianClassifier])
@pytest.mark.parametrize("first_incomplete_row", [0, 100])
def test_batch_with_missing_and_extreme_values_matches_single_rows(estimator, first_incomplete_row):
    X, y = simulate_gaussian_data(200)
    model = estimator().fit(X, y)
    rows = X[first_incomplete_row:]
    rows[np.random.default_rng(0).random(rows.shape) < 0.3] = np.nan
    X[150] = 1e200
    expected = np.concatenate([model.predict_proba(row[None]) for row in X])
    assert np.isfinite(expected).all()
    assert_same(model.predict_proba(X), expected, 1e-9)
    X[170, -1] = np.inf
    with pytest.raises(ValueError, match="infinite in row 170"):
        model.predict_proba(X)
