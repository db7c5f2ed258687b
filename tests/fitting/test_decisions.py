"""Calibration, class priors, costs, prediction sets, novelty detection and groups."""

import numpy as np
import pandas as pd
import pytest
from oracles import assert_same, create_prior, fit_in_parts, simulate_gaussian_data
from scipy.special import softmax
from sklearn.base import clone
from sklearn.metrics import brier_score_loss, log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import bayesgauss as bg

X, y = simulate_gaussian_data()


def test_calibration_undoes_counting_a_column_five_times():
    labels = np.arange(4000) % 2
    copies = np.tile(np.random.default_rng(0).normal(labels)[:, None], 5)
    model = bg.BayesianGaussianClassifier("diag", calibrate=True).fit(copies, labels)
    assert model.temperature_ == pytest.approx(5, rel=0.1)
    plain = bg.BayesianGaussianClassifier("diag").fit(copies, labels)
    tempered = softmax(plain.predict_joint_log_proba(copies) / model.temperature_, axis=1)
    assert_same(model.predict_proba(copies), tempered, 1e-12)
    assert_same(model.score_samples(copies), plain.score_samples(copies), 1e-12)


def test_calibration_stays_finite_on_separable_data():
    separated = X + 50 * y[:, None]
    model = bg.BayesianGaussianClassifier(calibrate=True).fit(separated, y)
    assert model.temperature_ == pytest.approx(1, abs=0.01)  # the rows say nothing about it
    assert np.isfinite(model.predict_log_proba(separated)).all()
    assert model.predict_proba(separated).max(1).mean() > 0.97


def test_class_priors_change_no_covariance(create_classifier, iris):
    prior = [0.9, 0.05, 0.05]
    plain, skewed = create_classifier().fit(*iris), create_classifier(class_prior=prior).fit(*iris)
    assert (plain.covariances_ == skewed.covariances_).all()
    expected = softmax(plain.predict_log_proba(iris[0]) + np.log(prior), axis=1)
    assert_same(skewed.predict_proba(iris[0]), expected, 1e-12)
    assert_same(
        plain.with_class_prior(dict(enumerate(prior))).predict_proba(iris[0]), expected, 1e-12
    )
    assert plain.class_prior is None
    assert (plain.with_class_prior([0, 0.5, 0.5]).predict_proba(iris[0])[:, 0] == 0).all()


def test_costs():
    model = bg.GaussianClassifier().fit(X, y > 1)
    cost = pd.DataFrame([[0, 9], [1, 0]], index=[True, False], columns=[True, False])
    expected = model.predict_proba(X)[:, 1] > 0.1
    assert (model.decide(X, [[0, 1], [9, 0]]) == expected).all()
    assert (model.decide(X, cost) == expected).all()
    with pytest.raises(ValueError, match="2 × 2"):
        model.decide(X, np.eye(3))


def test_further_actions():
    model = bg.GaussianClassifier().fit(X, y)
    proba, cost = model.predict_proba(X), np.c_[1 - np.eye(3), np.full(3, 0.2)]
    is_uncertain = proba.max(1) < 0.8
    assert 0 < is_uncertain.mean() < 1
    assert (model.decide(X, cost) == np.where(is_uncertain, -1, proba.argmax(1))).all()
    frame = pd.DataFrame(cost, columns=[0, 1, 2, "abstain"]).iloc[::-1, ::-1]
    expected = ["abstain" if row.max() < 0.8 else row.argmax() for row in proba]
    assert model.decide(X, frame).tolist() == expected
    with pytest.raises(ValueError, match="-1, which is also a label"):
        model.fit(X, y - 1).decide(X, cost)


def test_temperature_leaves_class_priors_to_bayes_rule(covariance_type, fit_method):
    copies, prior = np.tile(X, 3), np.array([0.98, 0.01, 0.01])
    model = bg.BayesianGaussianClassifier(covariance_type, calibrate=True)
    plain = fit_in_parts(clone(model), fit_method, copies, y)
    skewed = fit_in_parts(model.set_params(class_prior=prior), fit_method, copies, y)
    assert skewed.temperature_ == plain.temperature_ != 1
    expected = softmax(plain.predict_log_proba(copies) + np.log(prior / plain.class_prior_), axis=1)
    assert_same(skewed.predict_proba(copies), expected, 1e-12)
    assert_same(skewed.predict_proba(np.full((1, 15), np.nan))[0], prior, 1e-12)


@pytest.mark.slow
def test_extreme_rows_do_not_set_the_temperature(covariance_type, fit_method):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=6000)
    rows = rng.normal(size=(6000, 2)) + 3 * labels[:, None]
    rows[labels == 0, 1] *= np.where(rng.random((labels == 0).sum()) < 0.004, 3, 0.02)

    def compute_brier_score(calibrate):
        model = bg.BayesianGaussianClassifier(covariance_type, calibrate=calibrate)
        model = fit_in_parts(model, fit_method, rows[:3000], labels[:3000])
        return brier_score_loss(labels[3000:], model.predict_proba(rows[3000:])[:, 1])

    assert compute_brier_score(True) < 1.1 * compute_brier_score(False)


def test_sets_and_atypicality_are_calibrated_on_skewed_data(create_classifier, fit_method):
    rows, labels = simulate_gaussian_data(4500)
    rows = np.exp(rows / 1.5)
    model = fit_in_parts(create_classifier(), fit_method, rows[:1500], labels[:1500])
    assert 0.004 < np.mean(model.atypicality(rows[1500:]) > 0.99) < 0.02
    for level in (0.5, 0.9):
        sets = model.predict_set(rows[1500:], level)
        error = np.sqrt(level * (1 - level) * (1 / 1500 + 1 / 3000))
        assert sets[np.arange(3000), labels[1500:]].mean() == pytest.approx(level, abs=3 * error)


@pytest.mark.slow
def test_atypicality_false_positive_rate_on_wide_data(create_classifier):
    rng, labels, rates = np.random.default_rng(0), np.arange(620) % 2, []
    for _ in range(5):
        rows = (rng.normal(size=(620, 100)) + labels[:, None] / 4) @ rng.normal(size=(100, 100))
        rates.append(
            np.mean(
                create_classifier().fit(rows[:120], labels[:120]).atypicality(rows[120:]) > 0.99
            )
        )
    assert np.mean(rates) < 0.025


def test_sets_and_frequencies_follow_a_shift_despite_wrong_densities(create_classifier):
    rows, labels = simulate_gaussian_data(56_000)
    rows, prior = np.exp(rows / 1.5 + labels[:, None] / 3), np.array([0.6, 0.3, 0.1])
    probability = (prior / np.bincount(labels))[labels[:16_000]]
    new = np.random.default_rng(0).choice(16_000, 8000, p=probability / probability.sum())
    # One training set's sampling error is about 0.025, so the bias is taken over ten.
    parts = np.split(np.arange(16_000, 56_000), 10)
    models = [create_classifier().fit(rows[part], labels[part]) for part in parts]
    assert_same(np.mean([each.estimate_class_prior(rows[new]) for each in models], 0), prior, 0.03)
    model = models[0]
    for by_class in (True, False):
        sets = model.with_class_prior(prior).predict_set(rows[new], by_class=by_class)
        assert sets[np.arange(8000), labels[new]].mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("first_class_fraction", [0.5, 0.2])
def test_frequencies_of_indistinguishable_classes_stay_near_the_training_ones(first_class_fraction):
    """Without the prior on the frequencies, each estimate would be 0 or 1."""
    rows = np.random.default_rng(0).normal(size=(20, 1200, 2))
    labels = np.arange(600) >= 600 * first_class_fraction
    estimates = np.array(
        [bg.GaussianClassifier().fit(x[:600], labels).estimate_class_prior(x[600:]) for x in rows]
    )
    assert np.abs(estimates[:, 0] - first_class_fraction).mean() < 0.1


def test_a_level_beyond_the_held_out_rows_gives_full_sets():
    assert bg.GaussianClassifier().fit(X, y).predict_set(X, 0.999).all()


@pytest.mark.parametrize(
    "model",
    [
        bg.BayesianGaussianClassifier(),
        bg.BayesianGaussianClassifier(calibrate=True),
        pytest.param(bg.BayesianMixtureClassifier(), marks=pytest.mark.slow),
        pytest.param(bg.AutoGaussianClassifier(), marks=pytest.mark.slow),
    ],
)
def test_groups_lower_the_log_loss_on_new_subjects(model):
    rng, (subjects, labels) = np.random.default_rng(0), simulate_gaussian_data(640, 10, 2)
    groups = np.arange(40).repeat(10)
    rows = subjects[groups] + 0.1 * rng.normal(size=(400, 10))
    without, with_groups = (
        log_loss(
            labels[40:], model.fit(rows, labels[groups], groups=each).predict_proba(subjects[40:])
        )
        for each in (None, groups)
    )
    assert with_groups < 0.8 * without


def test_leave_one_out_with_groups_equals_refitting(create_classifier):
    groups = np.arange(90) % 5
    model = create_classifier(
        **{"prior": create_prior(5)} if hasattr(create_classifier(), "prior") else {}
    )
    expected = cross_val_predict(model, X, y, cv=PredefinedSplit(groups), method="predict_proba")
    assert_same(model.fit(X, y, groups=groups).loo_proba(X, y, groups=groups), expected, 1e-10)
