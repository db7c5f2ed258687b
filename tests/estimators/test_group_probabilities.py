"""``predict_group_proba``, against the mean probability on simulated subjects."""

import pickle

import numpy as np
import pandas as pd
import pytest
from oracles import assert_same
from sklearn.metrics import log_loss

import bayesgauss as bg

CLASSIFIERS = [
    bg.GaussianClassifier,
    bg.BayesianGaussianClassifier,
    pytest.param(bg.BayesianMixtureClassifier, marks=pytest.mark.slow),
    pytest.param(bg.AutoGaussianClassifier, marks=pytest.mark.slow),
]


def simulate_subjects(subject_count, seed, correlation=0.05, separation=1.0, is_skewed=False):
    """Return rows, labels and subjects, with 1 to 15 rows for each subject."""
    rng = np.random.default_rng(seed)
    subjects = np.repeat(np.arange(subject_count), rng.integers(1, 16, subject_count))
    labels = subjects % 3
    effects = np.sqrt(correlation) * rng.normal(size=(subject_count, 5))
    noise = np.sqrt(1 - correlation) * rng.normal(size=(len(subjects), 5))
    X = separation * np.eye(3, 5)[labels] + effects[subjects] + noise
    return np.exp(0.7 * X) if is_skewed else X, labels, subjects


def compute_mean_probability(model, X, subjects):
    return pd.DataFrame(model.predict_proba(X)).groupby(subjects).mean()


def compute_loss_ratio(model, sample_weight=None, **scenario):
    """Return the log loss on new subjects, relative to that of the mean probability."""
    X, y, subjects = simulate_subjects(60, 0, **scenario)
    model.fit(X, y, sample_weight, subjects)
    X, _, subjects = simulate_subjects(900, 1, **scenario)
    labels = np.arange(900) % 3
    baseline = log_loss(labels, compute_mean_probability(model, X, subjects))
    return log_loss(labels, model.predict_group_proba(X, subjects)) / baseline


@pytest.mark.parametrize("classifier", CLASSIFIERS)
@pytest.mark.parametrize("is_skewed", [False, True])
@pytest.mark.parametrize(
    ("correlation", "separation", "max_ratio"),
    [(0.05, 1.0, 0.9), (0.7, 1.0, 1.0), (0.05, 0.0, 1.0), (0.7, 0.0, 1.0)],
)
def test_log_loss_is_at_most_that_of_mean_probability(
    classifier, is_skewed, correlation, separation, max_ratio, request
):
    ratio = compute_loss_ratio(
        classifier(), correlation=correlation, separation=separation, is_skewed=is_skewed
    )
    assert ratio <= 1 + 1e-12
    if classifier is bg.GaussianClassifier and is_skewed and max_ratio < 1:
        reason = "maximum likelihood is overconfident on skewed features, and gains only 8%"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert ratio <= max_ratio + 1e-12


def test_small_weights_do_not_reduce_the_estimated_correlation():
    assert compute_loss_ratio(bg.GaussianClassifier("tied"), 0.01, correlation=0.7) <= 1 + 1e-12


@pytest.mark.parametrize("classifier", CLASSIFIERS)
@pytest.mark.parametrize("has_singleton_groups", [False, True])
def test_fit_without_replicates_gives_mean_probability(classifier, has_singleton_groups):
    X, y, subjects = simulate_subjects(30, 0, correlation=0.7)
    model = classifier().fit(X, y, groups=np.arange(len(y)) if has_singleton_groups else None)
    expected = compute_mean_probability(model, X, subjects)
    assert_same(model.predict_group_proba(X, subjects), expected, 1e-12)


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_single_rows_and_saved_models(classifier, tmp_path):
    X, y, subjects = simulate_subjects(45, 0)
    model = classifier(class_prior=[0.7, 0.3, 0.0]).fit(X, y, groups=subjects)
    X[::7, 1] = np.nan
    assert_same(model.predict_group_proba(X, np.arange(len(X))), model.predict_proba(X), 1e-12)
    expected = model.predict_group_proba(X, subjects)
    assert not np.allclose(expected, compute_mean_probability(model, X, subjects))
    bg.save(model, tmp_path / "model.bg")
    for restored in (bg.load(tmp_path / "model.bg"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(restored.predict_group_proba(X, subjects), expected)


def test_frame_is_labeled_by_subject_and_class():
    X, y, subjects = simulate_subjects(30, 0)
    model = bg.GaussianClassifier().fit(X, np.array(["$x$", "<b>", "=1+1"])[y], groups=subjects)
    proba = model.predict_group_proba(X[:3], pd.Series(["b", "a", "b"], name="mouse"))
    pd.testing.assert_index_equal(proba.index, pd.Index(["a", "b"], name="mouse"))
    assert proba.columns.tolist() == ["$x$", "<b>", "=1+1"]
    assert_same(proba.loc[["b"]], model.predict_group_proba(X[[2, 0]], [7, 7]), 1e-12)
    assert model.predict_group_proba(X[:0], []).shape == (0, 3)
    with pytest.raises(ValueError, match=r"groups has shape \(2,\)"):
        model.predict_group_proba(X[:3], [1, 2])
    with pytest.raises(ValueError, match="groups is missing in row 1"):
        model.predict_group_proba(X[:3], ["a", None, "a"])
