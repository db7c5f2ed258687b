"""``summary()``, against statsmodels, SciPy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from oracles import assert_same, create_prior, ml_log_joint, simulate_gaussian_data
from scipy.stats import f_oneway
from sklearn.metrics import confusion_matrix, recall_score
from statsmodels.multivariate.manova import MANOVA
from statsmodels.stats import multivariate

import bayesgauss as bg

X, y = simulate_gaussian_data()


def create_mixed_table():
    frame = pd.DataFrame(X, columns=["<b>x</b>", "b", "c", "d", "e"])
    frame["<i>site</i>"] = np.where(X[:, 0] + y > 1, "<script>", "a & b")
    frame.loc[::9, "<i>site</i>"] = None
    return frame, np.array(["<b>x</b>", "<img src=x>", "z"])[y]


@pytest.mark.parametrize(("feature_count", "class_count"), [(5, 3), (1, 2), (2, 2), (1, 3), (3, 6)])
@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_wilks_lambda_matches_statsmodels(covariance_type, feature_count, class_count):
    rows, labels = simulate_gaussian_data(150, feature_count, class_count)
    row = bg.GaussianClassifier(covariance_type).fit(rows, labels).summary().tests.iloc[0]
    assert row.name == "wilks_lambda"
    if feature_count == 1:
        expected = f_oneway(*(rows[labels == k, 0] for k in range(class_count)))
        assert row[["approximation", "p_value"]].tolist() == pytest.approx(
            expected, rel=1e-9, abs=0
        )
        return
    design = np.c_[np.ones(len(rows)), np.eye(class_count)[labels, 1:]]
    results = MANOVA(rows, design).mv_test([("class", np.eye(class_count)[1:])]).results
    expected = results["class"]["stat"].loc["Wilks' lambda"].tolist()
    actual = row[["statistic", "df", "denominator_df", "approximation", "p_value"]].tolist()
    assert actual == pytest.approx(expected, rel=1e-8, abs=0)


@pytest.mark.parametrize("model", [bg.GaussianClassifier(), bg.BayesianMixtureClassifier()])
def test_box_m_matches_statsmodels_whatever_the_redundant_columns(model):
    covariances = [np.cov(X[y == k].T) for k in range(3)]
    expected = multivariate.test_cov_oneway(covariances, np.bincount(y))
    for rows in (X, np.c_[X, X[:, 0] + X[:, 1], np.ones(len(X))]):
        row = model.fit(rows, y).summary().tests.loc["box_m"]
        assert row[["statistic", "approximation", "df", "p_value"]].tolist() == pytest.approx(
            [expected.statistic_base, expected.statistic_f, 30, expected.pvalue_f], 1e-8, 0
        )


def test_bic_matches_scipy_densities(covariance_type):
    parameter_count = {"full": 45, "tied": 15, "diag": 15, "spherical": 3}[covariance_type] + 17
    log_likelihood = ml_log_joint(X, y, X, covariance_type)[np.arange(len(X)), y].sum()
    for estimator_class in (bg.GaussianClassifier, bg.BayesianGaussianClassifier):
        values = estimator_class(covariance_type).fit(X, y).summary().model["value"]
        assert values["parameter_count"] == parameter_count
        assert values["bic"] == pytest.approx(parameter_count * np.log(90) - 2 * log_likelihood)


def test_bic_counts_categorical_columns_and_fixed_class_priors():
    level = np.arange(len(X)) % 4
    plain = bg.GaussianClassifier().fit(X, y).summary().model["value"]
    model = bg.GaussianClassifier(class_prior=[0.2, 0.3, 0.5], categorical_features=[5])
    values = model.fit(np.c_[X, level], y).summary().model["value"]
    frequency = pd.crosstab(y, level, normalize="index").to_numpy()[y, level]
    change = np.log(frequency * np.array([0.2, 0.3, 0.5])[y] / (np.bincount(y) / 90)[y]).sum()
    assert values["log_likelihood"] == pytest.approx(plain["log_likelihood"] + change)
    assert values["parameter_count"] == plain["parameter_count"] + 9 - 2


@pytest.mark.parametrize(
    "model",
    [bg.GaussianClassifier("tied"), bg.BayesianGaussianClassifier(), bg.AutoGaussianClassifier()],
)
def test_confusion_matrix_is_held_out(model):
    # The summary holds the class probabilities at their fitted values.
    predicted = model.fit(X, y).with_class_prior(model.class_prior_).loo_proba(X, y).argmax(1)
    assert (predicted != model.predict(X)).any()
    summary = model.summary()
    assert summary.confusion_matrix.to_numpy().tolist() == confusion_matrix(y, predicted).tolist()
    assert_same(summary.classes["sensitivity"], recall_score(y, predicted, average=None), 1e-12)
    specificity = [np.mean(predicted[y != k] != k) for k in range(3)]
    assert_same(summary.classes["specificity"], specificity, 1e-12)
    assert summary.model.loc["held_out_error", "value"] == pytest.approx(np.mean(predicted != y))


def test_confusion_matrix_of_a_sample_is_scaled_to_the_class_counts():
    rows, labels = simulate_gaussian_data(20_000, 2)
    model = bg.GaussianClassifier().fit(rows, labels)
    summary = model.summary()
    assert_same(summary.confusion_matrix.sum(axis=1), np.bincount(labels))
    expected = recall_score(labels, model.predict(rows), average=None)
    assert_same(summary.classes["sensitivity"], expected, 0.04)
    assert "scaled to the class counts" in str(summary)


def test_means_and_level_frequencies_match_pandas():
    frame, labels = create_mixed_table()
    summary = bg.BayesianGaussianClassifier().fit(frame, labels).summary()
    expected = frame.groupby(labels).mean(numeric_only=True)
    pd.testing.assert_frame_equal(summary.class_means, expected, check_names=False)
    expected = pd.crosstab(frame["<i>site</i>"], labels, normalize="columns")
    actual = summary.level_frequencies.loc["<i>site</i>"]
    pd.testing.assert_frame_equal(actual, expected, check_names=False)


def test_prior_is_described():
    model = bg.BayesianGaussianClassifier(calibrate=True).fit(X, y)
    values = model.summary().model["value"]
    assert {name: values[f"prior_{name}"] for name in model.shrinkage_} == model.shrinkage_
    assert values["temperature"] == model.temperature_
    assert values["log_evidence"] == model.log_evidence_
    values = bg.BayesianGaussianClassifier(prior=create_prior(5)).fit(X, y).summary().model["value"]
    assert values[["prior_kappa", "prior_df"]].tolist() == [0.7, 7.5]


def test_labels_and_names_stay_text_in_html():
    summary = bg.GaussianClassifier().fit(*create_mixed_table()).summary()
    markup = summary._repr_html_()
    for text in ("<b>x</b>", "<i>site</i>", "<script>", "<img src=x>"):
        assert text in str(summary)
        assert text not in markup
        assert text.replace("<", "&lt;").replace(">", "&gt;") in markup
    assert markup.count("<table") == len(summary.tables) == 9


@pytest.mark.parametrize("model", [bg.BayesianGaussianClassifier(), bg.AutoGaussianClassifier()])
def test_loaded_model_has_the_same_summary(model, tmp_path):
    frame, labels = create_mixed_table()
    bg.save(model.fit(frame, labels), tmp_path / "model.bg")
    loaded = bg.load(tmp_path / "model.bg")
    assert str(loaded.summary()) == str(model.summary())
    assert_same(loaded.transform(frame), model.transform(frame), 1e-12)
    shifted = loaded.with_class_prior([0.8, 0.1, 0.1]).summary()
    assert "class probabilities that the model was saved with" in str(shifted)


@pytest.mark.parametrize(
    ("model", "rows", "labels", "tests", "note"),
    [
        (bg.GaussianClassifier("diag"), X, y, [], "keeps no covariances"),
        (bg.GaussianClassifier("tied"), X, y, ["wilks_lambda"], "only the pooled covariance"),
        (bg.GaussianClassifier(), X, np.r_[y[:-2], 3, 3], ["wilks_lambda"], "has no maximum"),
        (bg.GaussianClassifier(), X[:6], np.arange(6) % 2, [], "pooled covariance is singular"),
        (bg.GaussianClassifier(), X, 0 * y, [], "needs two classes"),
        (bg.GaussianClassifier(categorical_features=[0]), X[:, :1] > 0, y, [], "numeric feature"),
        (bg.GaussianClassifier(unlabeled_value=2), X, y, [], "unlabelled rows"),
        (
            bg.GaussianClassifier(),
            np.where(np.eye(90, 5), np.nan, X),
            y,
            ["wilks_lambda", "box_m"],
            "missing values as observed",
        ),
    ],
)
def test_notes_explain_what_is_omitted_or_approximate(model, rows, labels, tests, note):
    summary = model.fit(rows, labels).summary()
    assert ([] if summary.tests is None else summary.tests.index.tolist()) == tests
    assert note in " ".join(summary.notes)
    assert note in str(summary)
    assert note in summary.to_html()


def compute_rejection_rate(name, simulate):
    tests = [bg.GaussianClassifier().fit(*simulate(seed)).summary().tests for seed in range(200)]
    return np.mean([each.loc[name, "p_value"] < 0.05 for each in tests])


@pytest.mark.slow
def test_box_m_holds_its_size_in_the_smallest_classes_that_it_takes():
    def simulate(seed, size=21):
        return np.random.default_rng(seed).normal(size=(2 * size, 10)), np.arange(2 * size) % 2

    assert 0.02 < compute_rejection_rate("box_m", simulate) < 0.1
    notes = bg.GaussianClassifier().fit(*simulate(0, size=13)).summary().notes
    assert any("No Box's M: its F approximation" in note for note in notes)


@pytest.mark.slow
@pytest.mark.parametrize("subject_deviation", [0, 1, 10])
def test_wilks_lambda_holds_its_size_with_groups(subject_deviation):
    def simulate(seed):
        rng, groups = np.random.default_rng(seed), np.arange(30).repeat(8)
        rows = subject_deviation * rng.normal(size=(30, 3))[groups] + rng.normal(size=(240, 3))
        return rows, groups % 2, None, groups

    assert 0.01 < compute_rejection_rate("wilks_lambda", simulate) < 0.1
