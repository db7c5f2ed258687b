"""The low-rank form of full covariances equals the dense form."""

import numpy as np
import pytest
from oracles import assert_same, fit_in_parts, insert_missing_values, simulate_gaussian_data
from scipy import stats

import bayesgauss as bg
from bayesgauss.fitting.summaries import accumulate


@pytest.fixture(params=[(24, 4), (60, 10)], ids=["wide", "tall"])
def data(request):
    row_count, class_count = request.param
    X, _ = simulate_gaussian_data(row_count + 20, 40)
    X[:, 3] = 7
    y = np.arange(row_count) % class_count
    return X[20:] + np.eye(class_count, 40, 5)[y] * 3, y, X[:20]


def fit_both_forms(monkeypatch, fit_method, *data):
    dense = fit_in_parts(bg.BayesianGaussianClassifier(calibrate=True), fit_method, *data)
    monkeypatch.setattr(accumulate, "MIN_LOW_RANK_ENTRIES", 1)
    low_rank = fit_in_parts(bg.BayesianGaussianClassifier(calibrate=True), fit_method, *data)
    assert dense.discriminant_.correction is None
    assert low_rank.discriminant_.correction is not None
    return low_rank, dense


@pytest.mark.parametrize("is_weighted", [False, True])
def test_low_rank_form_equals_dense_form(monkeypatch, fit_method, data, is_weighted):
    X, y, X_new = data
    weight = np.linspace(0.5, 2, len(y)) if is_weighted else None
    low_rank, dense = fit_both_forms(monkeypatch, fit_method, X, y, weight)
    assert low_rank.shrinkage_ == dense.shrinkage_
    assert low_rank.temperature_ == dense.temperature_
    assert_same(low_rank.covariances_, dense.covariances_, 1e-10)
    assert low_rank.log_evidence_ == pytest.approx(dense.log_evidence_, abs=1e-7)
    assert_same(low_rank.loo_proba(X, y, weight), dense.loo_proba(X, y, weight), 1e-9)
    for rows in (X_new, insert_missing_values(X_new, 0.2)):
        for name in ("predict_joint_log_proba", "atypicality"):
            assert_same(getattr(low_rank, name)(rows), getattr(dense, name)(rows), 1e-8)


def test_low_rank_feature_importance_equals_dense_form(monkeypatch, data):
    X, y, _ = data
    models = fit_both_forms(monkeypatch, "fit", X, y)
    low_rank, dense = (bg.feature_importance(model, X, y).sort_index() for model in models)
    assert_same(low_rank["importance"], dense["importance"], 1e-8)


def test_low_rank_samples_follow_the_dense_density(monkeypatch, data):
    models = fit_both_forms(monkeypatch, "fit", *data[:2])
    samples = [model.sample(3000, seed)[0] for seed, model in enumerate(models)]
    assert stats.ks_2samp(*map(models[1].score_samples, samples)).pvalue > 0.001


def test_stream_becomes_dense_as_it_grows(monkeypatch):
    X, y = simulate_gaussian_data(200, 40)
    expected = bg.BayesianGaussianClassifier().fit(X, y).predict_proba(X)
    monkeypatch.setattr(accumulate, "MIN_LOW_RANK_ENTRIES", 1)
    model = bg.BayesianGaussianClassifier().partial_fit(X[:15], y[:15])
    assert model.discriminant_.correction is not None
    assert model.partial_fit(X[15:], y[15:]).discriminant_.correction is None
    assert_same(model.predict_proba(X), expected, 1e-9)
