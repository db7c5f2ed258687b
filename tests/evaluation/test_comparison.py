"""``compare``, against scikit-learn's metrics and cross-validation."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import assert_same, simulate_gaussian_data
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import balanced_accuracy_score, brier_score_loss, log_loss, roc_auc_score
from sklearn.model_selection import GroupKFold, RepeatedStratifiedKFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bayesgauss as bg
from bayesgauss.evaluation.metrics import estimate_means, score_decisions, score_probabilities

X, y = simulate_gaussian_data()


def assert_row(row, proba, y_true):
    is_wrong = proba.argmax(1) != y_true
    assert row["error"] == pytest.approx(is_wrong.mean())
    assert row["error_se"] == pytest.approx(pd.Series(is_wrong).sem())
    assert row["log_loss"] == pytest.approx(log_loss(y_true, proba))
    assert row["brier"] == pytest.approx(brier_score_loss(y_true, proba))
    bins = pd.Series(~is_wrong - proba.max(1)).groupby(
        pd.cut(proba.max(1), np.linspace(0, 1, 11)), observed=True
    )
    assert row["calibration_error"] == pytest.approx(bins.sum().abs().sum() / len(y_true))
    expected = balanced_accuracy_score(y_true, proba.argmax(1))
    assert row["balanced_accuracy"] == pytest.approx(expected)
    assert row["auc"] == pytest.approx(roc_auc_score(y_true, proba, multi_class="ovr"))


def test_compare_by_leave_one_out():
    table = bg.compare(X, y, extra={"ridge": RidgeClassifier()})
    assert len(table) == 17
    ml = bg.GaussianClassifier("diag").fit(X, y).loo_proba(X, y)
    calibrated = bg.BayesianGaussianClassifier("diag", calibrate=True).fit(X, y)
    assert_row(table.loc["diag", "ML"], ml, y)
    assert_row(table.loc["diag", "calibrated"], calibrated.loo_proba(X, y), y)
    plain = bg.BayesianGaussianClassifier("diag").fit(X, y)
    for method, model in (("predictive", plain), ("calibrated", calibrated)):
        row, proba = table.loc["diag", method], model.loo_proba(X, y)
        assert row["disagrees_with_ml"] == np.mean(ml.argmax(1) != proba.argmax(1))
        differences = {
            "error": 1.0 * (proba.argmax(1) != y) - (ml.argmax(1) != y),
            "log_loss": np.log(ml / proba)[np.arange(len(y)), y],
            "brier": (np.square(proba - np.eye(3)[y]) - np.square(ml - np.eye(3)[y])).sum(1),
        }
        for name, difference in differences.items():
            assert row[f"{name}_minus_ml"] == pytest.approx(difference.mean())
            assert row[f"{name}_minus_ml_se"] == pytest.approx(pd.Series(difference).sem())
    assert table.loc["diag", "predictive"]["log_evidence"] == calibrated.log_evidence_
    ridge = table.loc["other", "ridge"]
    assert ridge["held_out"] == "10-fold"
    assert ridge[["log_loss", "auc", "log_loss_minus_ml"]].isna().all()
    assert ridge["error_minus_ml"] == pytest.approx(ridge["error"] - table["error"].iloc[0])


def test_compare_by_folds_and_on_a_test_set():
    extra = {"logistic": LogisticRegression(), "neighbors": KNeighborsClassifier()}
    table = bg.compare(X, y, cv=3, extra=extra, covariance_types=["full"])
    for key, model in (
        (("full", "predictive"), bg.BayesianGaussianClassifier()),
        (("other", "logistic"), LogisticRegression()),
    ):
        assert_row(table.loc[key], cross_val_predict(model, X, y, cv=3, method="predict_proba"), y)
    tied_scores = cross_val_predict(KNeighborsClassifier(), X, y, cv=3, method="predict_proba")
    expected = roc_auc_score(y, tied_scores, multi_class="ovr")
    assert table.loc["other", "neighbors"]["auc"] == pytest.approx(expected)
    frame, names = pd.DataFrame(X, copy=True), np.array(["a", "b", "c"])[y]
    frame.iloc[::9, 2] = np.nan
    table = bg.compare(
        frame[:70], names[:70], test=(frame[70:], names[70:]), covariance_types="tied"
    )
    proba = bg.GaussianClassifier("tied").fit(frame[:70], y[:70]).predict_proba(frame[70:])
    assert_row(table.loc["tied", "ML"], proba, y[70:])
    with pytest.raises(ValueError, match="Pass one"):
        bg.compare(X, y, test=(X, y), cv=3)


def test_standard_errors_match_the_variation_between_samples():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [30, 60, 210])
    records = []
    for _ in range(400):
        odds = np.exp(rng.normal(np.eye(3)[labels]))
        proba = odds / odds.sum(1, keepdims=True)
        terms = score_decisions(proba.argmax(1), labels) | score_probabilities(proba, labels)
        records.append(estimate_means(terms, np.arange(len(labels))))
    table = pd.DataFrame(records)
    for name in ("balanced_accuracy", "auc"):
        assert table[f"{name}_se"].mean() == pytest.approx(table[name].std(), rel=0.1)


def test_rows_are_paired_across_different_folds():
    rows = X + 20 * (y[:, None] > 1)
    labels = (y > 1) ^ (np.arange(len(y)) % 15 == 0)
    extra = {"neighbors": KNeighborsClassifier()}
    row = bg.compare(rows, labels, covariance_types="tied", extra=extra).iloc[-1]
    assert row["error"] == pytest.approx(1 / 15)
    assert row[["disagrees_with_ml", "error_minus_ml_se"]].tolist() == [0, 0]


def test_mixtures_are_refitted_in_every_fold(monkeypatch):
    for estimator_class in (bg.AutoGaussianClassifier, bg.BayesianMixtureClassifier):
        monkeypatch.setattr(estimator_class, "loo_proba", None)
    mixture = bg.BayesianMixtureClassifier(max_em_steps=0)
    table = bg.compare(X, y, covariance_types="tied", extra={"mixture": mixture})
    assert table["held_out"].tolist() == ["leave-one-out"] * 4 + ["10-fold"]
    table = bg.compare(X, y, cv=2, covariance_types="tied", auto=True)
    proba = cross_val_predict(bg.AutoGaussianClassifier(), X, y, cv=2, method="predict_proba")
    assert_row(table.loc["auto", "stack"], proba, y)


@pytest.mark.slow
def test_groups_are_held_out_together_and_passed_to_fit():
    rng, groups = np.random.default_rng(0), np.arange(160) // 8
    rows, labels = rng.normal(size=(20, 6))[groups] + 0.1 * rng.normal(size=(160, 6)), groups // 10
    extra = {"neighbors": KNeighborsClassifier(1)}
    for cv, scheme in ((None, "5-fold by group"), (3, "3-fold by group")):
        table = bg.compare(rows, labels, cv=cv, groups=groups, covariance_types="tied", extra=extra)
        assert (table["held_out"] == scheme).all()
        assert (table["error"] > 0.25).all()  # the labels are independent of the features
        assert (table["error_se"] > 0.07).all()  # 20 groups, not 160 rows
    model = bg.BayesianGaussianClassifier(calibrate=True)
    extra = {"pipeline": make_pipeline(StandardScaler(), model)}
    options = {"cv": GroupKFold(2), "groups": groups, "covariance_types": "full", "extra": extra}
    table, proba = bg.compare(rows, labels, **options), np.empty((160, 2))
    for train, test in GroupKFold(2).split(rows, labels, groups):
        model.fit(rows[train], labels[train], groups=groups[train])
        proba[test] = model.predict_proba(rows[test])
    assert_same(table["log_loss"].iloc[-2:], log_loss(labels, proba))


def test_repeated_rows_neither_leak_nor_narrow_the_standard_errors():
    options = {"covariance_types": "full", "extra": {"neighbors": KNeighborsClassifier(1)}}
    once, twice = (bg.compare(X.repeat(n, 0), y.repeat(n), **options) for n in (1, 2))
    columns = ["error", "error_se", "log_loss", "log_loss_se", "auc", "auc_se"]
    assert_same(twice.iloc[0][columns].tolist(), once.iloc[0][columns].tolist())
    assert twice["error"].iloc[-1] == pytest.approx(once["error"].iloc[-1], abs=0.08)
    cv = RepeatedStratifiedKFold(n_splits=3, n_repeats=4, random_state=0)
    repeated = bg.compare(X, y, cv=cv, covariance_types="tied")
    assert (repeated["error_se"] > 0.7 * once["error_se"].iloc[0]).all()


def test_categorical_columns_and_missing_values():
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(site=np.array(list("uvw"))[y])
    frame.loc[::7, "a"], frame.loc[::11, "site"], frame.loc[1, "site"] = np.nan, None, "rare"
    table = bg.compare(frame, y, covariance_types="diag")
    assert (table["error"] < 0.15).all()
    assert table["log_loss"].notna().all()
    options = {"cv": 2, "covariance_types": "diag"}
    expected = bg.compare(frame, y, **options)
    model = bg.GaussianClassifier("diag")
    assert_row(
        expected.iloc[0], cross_val_predict(model, frame, y, cv=2, method="predict_proba"), y
    )
    pd.testing.assert_frame_equal(bg.compare(pl.from_pandas(frame), y, **options), expected)
    codes = frame.assign(site=pd.Categorical(frame["site"]).codes).replace({"site": {-1: np.nan}})
    for rows in (frame.to_numpy(), codes.to_numpy()):
        actual = bg.compare(rows, y, categorical_features=[2], **options)
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("cv", [None, 3])
def test_isolated_value_is_scored_as_a_missing_one(cv):
    rows, options = X.copy(), {"cv": cv, "covariance_types": ["tied", "full"]}
    rows[70, 1] = np.nan
    expected = bg.compare(rows, y, **options)
    rows[70, 1] = 1e30
    with pytest.warns(UserWarning, match=r"Column 1 is 1e\+30 in row 70,") as warnings:
        table = bg.compare(rows, y, **options)
    assert len(warnings) == 1
    # The fold that tests the row has not seen its value, and so does not know it as missing.
    np.testing.assert_allclose(table["error"], expected["error"], atol=1.01 / len(y) if cv else 0)
    kept = bg.compare(rows, y, isolated_values="keep", **options)
    assert kept["log_loss"].mean() > table["log_loss"].mean()


@pytest.mark.slow
def test_wide_data_scores_the_low_rank_form():
    rng, labels = np.random.default_rng(0), np.arange(1260) % 420
    rows = rng.normal(size=(420, 500))[labels] + rng.normal(size=(1260, 500))
    with pytest.warns(UserWarning, match=r"could not fit full \(ML\).*over the limit"):
        table = bg.compare(rows, labels, covariance_types="full").loc["full"]
    assert table.loc["ML", "held_out"] == "not fitted"
    assert table.loc["predictive", "error"] < 0.05
    assert table["error_minus_ml"].isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "flat"}, "prior is 'flat'"),
        ({"prior": bg.NIW(np.zeros(2), 1, 9, 1)}, "mean has shape"),
        ({"class_prior": [0.5, 0.5]}, "class_prior"),
        ({"auto": "yes"}, "auto is 'yes'"),
        ({"groups": np.zeros(90)}, "one value"),
        ({"cv": []}, "no splits"),
        ({"test": (X[:0], y[:0])}, "no rows"),
        ({"test": (X[:, :2], y)}, "has 2 features"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        bg.compare(X, y, **options)


@pytest.mark.slow
def test_compare_imports_nothing_heavy():
    script = (
        "import sys, bayesgauss; from sklearn.datasets import load_wine;"
        "bayesgauss.compare(*load_wine(return_X_y=True));"
        "print(sorted({'jax', 'matplotlib', 'numpyro', 'xarray'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("reference", [("tied", "predictive"), ("other", "diag")])
def test_paired_differences_subtract_the_reference_row(reference):
    extra = {"diag": bg.GaussianClassifier("diag")}
    table = bg.compare(X, y, covariance_types=["full", "tied"], extra=extra, reference=reference)
    model = extra["diag"] if reference[0] == "other" else bg.BayesianGaussianClassifier("tied")
    baseline = model.fit(X, y).loo_proba(X, y)
    proba = bg.GaussianClassifier().fit(X, y).loo_proba(X, y)
    difference = pd.Series(np.log(baseline / proba)[np.arange(len(y)), y])
    row = table.loc["full", "ML"]
    assert row["log_loss_minus_reference"] == pytest.approx(difference.mean())
    assert row["log_loss_minus_reference_se"] == pytest.approx(difference.sem())
    assert row["disagrees_with_reference"] == np.mean(proba.argmax(1) != baseline.argmax(1))
    assert_same(table["auc_minus_reference"], table["auc"] - table.loc[reference, "auc"])
    assert not any("_ml" in column for column in table)


def test_reference_without_probabilities_pairs_only_decisions():
    extra = {"ridge": RidgeClassifier()}
    table = bg.compare(X, y, covariance_types=["tied"], extra=extra, reference=("other", "ridge"))
    assert table["error_minus_reference"].notna().all()
    assert table["log_loss_minus_reference"].isna().all()


@pytest.mark.parametrize("reference", ["ML", ("auto", "stack"), ("diag", "ML")])
def test_unknown_reference_lists_the_rows(reference):
    with pytest.raises(ValueError, match=r"reference is .*\('tied', 'calibrated'\)"):
        bg.compare(X, y, covariance_types=["tied"], reference=reference)
