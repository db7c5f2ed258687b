"""What a model says about itself, against new rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from oracles import assert_same, insert_missing_values, simulate_gaussian_data
from sklearn.metrics import log_loss

import bayesgauss as bg
from bayesgauss.data.rows import LabeledRows
from bayesgauss.fitting.summaries.repeats import hash_rows

FLEXIBLE = [bg.BayesianMixtureClassifier, bg.AutoGaussianClassifier]
BAYESIAN = [bg.BayesianGaussianClassifier, *FLEXIBLE]


def simulate_shift(labels, distance, feature_count=3, seed=0):
    noise = np.random.default_rng(seed).normal(size=(len(labels), feature_count))
    return noise + distance * labels[:, None]


def simulate_shops(row_count, noise_rate):
    """Return 24 shops, nested in regions and in chains, whose parity is the label but for noise."""
    rng = np.random.default_rng(1)
    shop = rng.integers(24, size=row_count)
    frame = pd.DataFrame({"shop": shop, "region": shop // 4, "chain": shop // 12})
    return frame.astype("category"), (shop + (rng.random(row_count) < noise_rate)) % 2


def simulate_subjects(subject_count, row_count, seed):
    rng, groups = np.random.default_rng(seed), np.arange(subject_count).repeat(row_count)
    subjects = simulate_shift(np.arange(subject_count) % 2, 1, 6, seed + 1000)
    return subjects[groups] + rng.normal(0, 0.2, (len(groups), 6)), groups % 2, groups


def compute_coverage(model, X, y, **options):
    return model.predict_set(X, **options)[np.arange(len(y)), y].mean()


@pytest.mark.parametrize("noise_rate", [0, 0.15])
@pytest.mark.parametrize("is_one_hot", [False, True])
@pytest.mark.parametrize("classifier", BAYESIAN)
def test_dependent_discrete_columns(classifier, is_one_hot, noise_rate):
    X, y = simulate_shops(3000, noise_rate)
    X = pd.get_dummies(X, dtype=float) if is_one_hot else X
    model = classifier().fit(X[:1500], y[:1500])
    held_out, proba = model.loo_proba(X[:1500], y[:1500]), model.predict_proba(X[1500:])
    assert np.mean(held_out.argmax(1) != y[:1500]) == pytest.approx(noise_rate, abs=0.03)
    assert np.mean(proba.argmax(1) != y[1500:]) == pytest.approx(noise_rate, abs=0.03)
    assert log_loss(y[:1500], held_out) == pytest.approx(log_loss(y[1500:], proba), abs=0.15)
    if classifier in FLEXIBLE:
        assert log_loss(y[1500:], proba) < 0.5  # the entropy of the noise is 0.42


def test_rows_of_zeros_are_chance_repeats_beside_weighted_continuous_rows():
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    X = rng.normal(size=(400, 4)) * (rng.random((400, 1)) < 0.3 + 0.3 * y[:, None])
    sample = bg.BayesianGaussianClassifier().fit(X, y, np.full(400, 2)).fit_result_.sample
    assert (sample.removed == 2).all()
    assert sample.rows.weight.max() > 100


def test_rows_of_signs_have_distinct_hashes():
    bits = np.arange(300_000)[:, None] >> np.arange(19) & 1
    rows = LabeledRows(2.0 * bits - 1, np.zeros(300_000, np.uint16))
    assert len(np.unique(hash_rows(rows))) == 300_000


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(150, 40), (600, 8)])
@pytest.mark.parametrize("classifier", FLEXIBLE)
def test_self_reported_scores_are_at_chance_on_noise(classifier, shape):
    records = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X, X_new = rng.normal(size=shape), rng.normal(size=(1000, shape[1]))
        y, y_new = rng.integers(3, size=len(X)), rng.integers(3, size=1000)
        model = classifier().fit(X, y)
        records.append(
            {
                "chance": 1 - np.bincount(y).max() / len(y),  # what the class priors alone report
                "summary": model.summary().model.loc["held_out_error", "value"],
                "loo": np.mean(model.loo_proba(X, y).argmax(1) != y),
                "loss": log_loss(y_new, model.predict_proba(X_new)),
                "coverage": compute_coverage(model, X_new, y_new),
            }
        )
    mean, error = pd.DataFrame(records).mean(), np.sqrt(2 / 9 / (4 * shape[0]))
    assert min(mean["summary"], mean["loo"]) > mean["chance"] - 2 * error
    assert mean["loss"] < np.log(3) + 0.03
    assert mean["coverage"] == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("classifier", FLEXIBLE)
def test_every_consumer_reads_the_same_scores(classifier):
    X, y = simulate_gaussian_data(150)
    model = classifier(class_prior=[0.2, 0.3, 0.5]).fit(X := np.c_[np.exp(X), np.ones(150)], y)
    held_out = model.loo_proba(X, y)
    assert model.summary().model.loc["held_out_error", "value"] == pytest.approx(
        np.mean(held_out.argmax(1) != y)
    )
    assert_same(pickle.loads(pickle.dumps(model)).loo_proba(X[::-1], y[::-1])[::-1], held_out, 1e-9)
    assert bg.feature_importance(model, X, y).loc[5, "importance"] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("classifier", [bg.GaussianClassifier, *BAYESIAN])
def test_groups_of_the_fit_apply_also_after_loading(classifier, tmp_path):
    X, y, groups = simulate_subjects(20, 10, 0)
    model = classifier().fit(X, y, groups=groups)
    expected, order = (
        model.loo_proba(X, y, groups=groups),
        np.random.default_rng(0).permutation(200),
    )
    assert log_loss(y, expected) > 2 * log_loss(y, classifier().fit(X, y).loo_proba(X, y))
    bg.save(model, tmp_path / "model.bg")
    loaded = bg.load(tmp_path / "model.bg")
    assert_same(loaded.loo_proba(X[order], y[order]), expected[order], 1e-9)
    pd.testing.assert_frame_equal(
        bg.feature_importance(loaded, X, y), bg.feature_importance(model, X, y, groups=groups)
    )
    with pytest.raises(ValueError, match="fitted with groups"):
        loaded.loo_proba(X[:50], y[:50])


@pytest.mark.parametrize("is_weighted", [False, True])
def test_separable_rare_class_is_detected_and_counted(is_weighted):
    y = np.arange(300) % 2 if is_weighted else 1 * (np.arange(20_000) % 4000 == 0)
    weight = np.where(y, 1, 5000) if is_weighted else None
    model = bg.AutoGaussianClassifier().fit(simulate_shift(y, 4.5), y, weight)
    y_new = 1 * (np.arange(1000) < 300)
    X_new = simulate_shift(y_new, 4.5, seed=1)
    assert model.predict(X_new)[:300].mean() > 0.8
    assert model.estimate_class_prior(X_new)[1] == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("classifier", FLEXIBLE)
def test_one_row_a_class_keeps_the_uncalibrated_model(classifier):
    X, y = np.random.default_rng(0).normal(size=(6, 40)), np.arange(6)
    X_new = X[[0, 1] * 20] + np.random.default_rng(1).normal(0, 0.5, (40, 40))
    model, plain = classifier().fit(X, y), bg.BayesianGaussianClassifier().fit(X, y)
    assert_same(model.predict_proba(X_new), plain.predict_proba(X_new), 1e-12)
    with pytest.warns(UserWarning, match="predict_set needs held-out rows"):
        assert model.predict_set(X_new).all()
    with pytest.warns(UserWarning, match="estimate_class_prior needs held-out rows"):
        assert model.estimate_class_prior(X_new)[:2].sum() > 0.9
    assert any("too few rows" in note for note in model.summary().notes)


def test_maximum_likelihood_sets_say_that_two_rows_a_class_are_too_few(covariance_type):
    X, y = np.random.default_rng(0).normal(size=(10, 8)), np.arange(10) % 5
    with pytest.warns(UserWarning, match="needs held-out rows"):
        assert bg.GaussianClassifier(covariance_type).fit(X, y).predict_set(X).all()


@pytest.mark.parametrize("observed_count", [1, 3])
def test_temperature_suits_the_number_of_observed_features(observed_count):
    rng, y = np.random.default_rng(0), np.arange(4000) % 2
    X = simulate_shift(y, 1.5, 1) + rng.normal(0, 0.4, (4000, 40))
    model = bg.BayesianGaussianClassifier("diag", calibrate=True).fit(X[:2000], y[:2000])
    proba = model.predict_proba(np.where(np.arange(40) < observed_count, X[2000:], np.nan))
    X = X[:, :observed_count]
    assert np.abs(proba - model.fit(X[:2000], y[:2000]).predict_proba(X[2000:])).mean() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("subject_count", [6, 10, 30])
def test_sets_cover_new_subjects(subject_count):
    X_new, y_new, _ = simulate_subjects(500, 1, 99)
    training = (simulate_subjects(subject_count, 20, seed) for seed in range(30))
    models = (bg.BayesianGaussianClassifier().fit(X, y, groups=groups) for X, y, groups in training)
    assert 0.86 < np.mean([compute_coverage(model, X_new, y_new) for model in models]) < 0.96


@pytest.mark.parametrize("subject_count", [4, 5])
def test_five_subjects_are_too_few_to_exclude_a_class(subject_count):
    X, y, groups = simulate_subjects(subject_count, 20, 0)
    assert bg.BayesianGaussianClassifier().fit(X, y, groups=groups).predict_set(X).all()


@pytest.mark.slow
@pytest.mark.parametrize("classifier", BAYESIAN)
def test_sets_cover_after_a_semi_supervised_fit(classifier):
    y, coverage = np.arange(1500) % 3, []
    for seed in range(6):
        X = simulate_shift(y, 0.5, 8, seed)
        model = classifier(unlabeled_value=-1).fit(
            X[:500], np.where(np.arange(500) < 60, y[:500], -1)
        )
        coverage.append(compute_coverage(model, X[500:], y[500:]))
    assert np.mean(coverage) == pytest.approx(0.9, abs=0.045)


@pytest.mark.parametrize("classifier", [bg.GaussianClassifier, *BAYESIAN])
def test_sets_and_frequencies_with_values_missing_only_at_prediction(classifier):
    y, y_new = np.arange(1500) % 2, 1 * (np.arange(6000) % 10 == 0)
    model = classifier().fit(simulate_shift(y, 1.2, 4), y)
    X_new = simulate_shift(y_new, 1.2, 4, seed=1)
    for incomplete in (insert_missing_values(X_new, 0.3), np.where([1, 1, 0, 0], np.nan, X_new)):
        assert 0.88 < compute_coverage(model, incomplete, y_new) < 0.97
        assert model.estimate_class_prior(incomplete)[1] == pytest.approx(0.1, abs=0.03)


def test_sets_cover_a_small_class_unless_only_the_average_is_asked_for():
    y = 1 * (np.arange(15_000) % 25 == 0)
    X = simulate_shift(y, 1)
    model, X, y = bg.BayesianGaussianClassifier().fit(X[:5000], y[:5000]), X[5000:], y[5000:]
    for label in (0, 1):
        assert compute_coverage(model, X[y == label], y[y == label]) == pytest.approx(0.9, abs=0.06)
    assert compute_coverage(model, X, y, by_class=False) == pytest.approx(0.9, abs=0.02)
    assert compute_coverage(model, X[y == 1], y[y == 1], by_class=False) < 0.5


def test_new_value_in_a_constant_column_is_atypical(create_classifier, iris):
    X, y = iris
    model = create_classifier().fit(np.c_[X, np.full(150, 0.1)], y)
    expected = create_classifier().fit(X, y).atypicality(X)
    for value in (0.1, np.float32(0.1), np.nan):
        assert_same(model.atypicality(np.c_[X, np.full(150, value)]), expected)
    assert (model.atypicality(np.c_[X, np.full(150, 0.2)]) == 1).all()


@pytest.mark.parametrize("weight", [2, 10])
def test_weighted_chance_repeats_leave_with_their_whole_weight(weight):
    rng = np.random.default_rng(0)
    X, y = rng.integers(150, size=(600, 1)), rng.integers(2, size=600)
    model = bg.GaussianClassifier(categorical_features=[0])
    expected = model.fit(X, y).loo_proba(X, y)
    assert_same(model.fit(X, y, weight).loo_proba(X, y, weight), expected, 1e-9)


def test_one_copy_among_wide_binary_rows_leaves_with_its_original():
    X, y = 1.0 * np.random.default_rng(0).integers(2, size=(200, 60)), np.arange(200) % 2
    X[2] = X[0]
    assert bg.BayesianGaussianClassifier().fit(X, y).fit_result_.sample.removed.max() == 2


def test_summary_weights_the_classes_by_their_labeled_rows():
    rng, y = np.random.default_rng(0), np.arange(600) % 4
    X, is_labeled = rng.lognormal(0, 2, (600, 6)), np.arange(600) < 200
    model = bg.BayesianGaussianClassifier(unlabeled_value=-1).fit(X, np.where(is_labeled, y, -1))
    assert model.class_prior_.max() > 0.3  # so the estimates of EM are not the labelled quarters
    assert model.summary().confusion_matrix.sum(axis=1).tolist() == [50] * 4


def test_folds_do_not_regularize_a_nearly_singular_maximum_likelihood_fit():
    y, y_new, differences = np.arange(69) % 3, np.arange(900) % 3, []
    for seed in range(5):
        X = simulate_shift(y, 0.8, 20, seed)  # 23 rows a class, and 18 or 19 in a fold's fit
        model = bg.GaussianClassifier().fit(X, y, groups=np.arange(69))
        reported = np.mean(model.loo_proba(X, y).argmax(1) == y)
        differences.append(reported - model.score(simulate_shift(y_new, 0.8, 20, 99), y_new))
    assert np.mean(differences) < 0.03
