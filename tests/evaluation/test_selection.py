"""Forward selection, against brute force, scikit-learn's discriminant and new rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import config_context
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, PredefinedSplit, cross_val_predict, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import bayesgauss as bg
from bayesgauss.data.labels import assign_folds
from bayesgauss.fitting.wilks import select_forward


def simulate_rows(rng, subject_count, repeat_count=1, feature_count=40):
    """Three features carry signal. The rows of a subject differ little."""
    groups = np.repeat(np.arange(subject_count), repeat_count)
    X = rng.normal(size=(subject_count, feature_count))[groups]
    X += 0.3 * rng.normal(size=X.shape)
    y = groups % 2
    X[:, :3] += 1.2 * y[:, None]
    return X, y, groups


@pytest.fixture
def mixed_table():
    rng = np.random.default_rng(0)
    X, y, _ = simulate_rows(rng, 400, feature_count=6)
    X[rng.random(X.shape) < 0.1] = np.nan
    frame = pd.DataFrame(X, columns=list("abcdef"))
    # The class is not monotonic in the level's code.
    levels = np.where(y, "green", rng.choice(["blue", "red"], 400))
    levels = np.where(rng.random(400) < 0.3, rng.choice(["blue", "green", "red"], 400), levels)
    frame["color"] = pd.Series(levels, dtype="category").mask(rng.random(400) < 0.05)
    frame["site"] = rng.choice([f"site {index}" for index in range(50)], 400)
    return frame, y


@estimator_checks.parametrize_with_checks([bg.FeatureSelector(), bg.FeatureSelector(1)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (does not have valid|has) feature names")
@pytest.mark.parametrize(
    "name",
    [
        "check_dataframe_column_names_consistency",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_output_transform_pandas",
    ],
)
def test_data_frame_checks(name):
    getattr(estimator_checks, name)("FeatureSelector", bg.FeatureSelector())


def test_wide_features_minimize_penalized_wilks_lambda():
    rng = np.random.default_rng(1)
    y = np.arange(90) % 3
    widths = np.array([1, 3, 1, 4, 2, 1])
    X = (rng.normal(size=(90, 12)) + 0.4 * rng.normal(size=(3, 12))[y]) @ rng.normal(size=(12, 12))
    within = sum(30 * np.cov(X[y == k].T, bias=True) for k in range(3))
    total = 90 * np.cov(X.T, bias=True)

    def compute_criterion(features):
        is_used = np.isin(np.repeat(range(6), widths), features)
        block = np.ix_(is_used, is_used)
        penalty = 4 * (widths[features[-1]] - 1) / (87 - is_used.sum())
        return np.log(np.linalg.det(within[block]) / np.linalg.det(total[block])) + penalty

    expected = []
    for _ in range(5):
        others = set(range(6)) - set(expected)
        expected.append(min(others, key=lambda feature: compute_criterion([*expected, feature])))
    assert select_forward(X, y, np.ones(90), 5, 1e-10, widths).tolist() == expected


@pytest.mark.parametrize("size", [1, 3, 6])
def test_path_equals_cross_validation_of_selection_and_lda(wine, size):
    X, y = wine
    pipeline = make_pipeline(bg.FeatureSelector(size), LinearDiscriminantAnalysis(solver="lsqr"))
    folds = PredefinedSplit(assign_folds(np.arange(len(y)), y, 10))
    proba = cross_val_predict(pipeline, X, y, cv=folds, method="predict_proba")
    is_error = proba.argmax(1) != y
    actual = bg.FeatureSelector().fit(X, y).path_.loc[size]
    assert actual["error"] == pytest.approx(is_error.mean())
    assert actual["error_se"] == pytest.approx(is_error.std(ddof=1) / np.sqrt(len(y)))
    assert actual["log_loss"] == pytest.approx(log_loss(y, proba), rel=1e-3)


def test_path_is_at_chance_on_noise():
    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    paths = [bg.FeatureSelector(20).fit(rng.normal(size=(60, 500)), y).path_ for _ in range(12)]
    errors = np.mean([path["error"] for path in paths], 0)
    np.testing.assert_allclose(errors, 0.5, atol=0.08)


@pytest.mark.parametrize("repeat_count", [1, 8])
def test_path_error_matches_new_rows(repeat_count):
    rng = np.random.default_rng(0)
    X_new, y_new, _ = simulate_rows(rng, 4000)
    differences = []
    for _ in range(20):
        X, y, groups = simulate_rows(rng, 60, repeat_count)
        selector = bg.FeatureSelector(8).fit(X, y, groups if repeat_count > 1 else None)
        model = LinearDiscriminantAnalysis().fit(selector.transform(X), y)
        new_error = 1 - model.score(selector.transform(X_new), y_new)
        differences.append(selector.path_.loc[8, "error"] - new_error)
    assert abs(np.mean(differences)) < 0.04


def test_auto_takes_smallest_panel_within_one_standard_error():
    X, y, _ = simulate_rows(np.random.default_rng(0), 1000)
    selector = bg.FeatureSelector(max_features=12).fit(X, y)
    error, standard_error = selector.path_[["error", "error_se"]].to_numpy().T
    assert len(error) == 12
    assert error[1] > error.min() + standard_error[error.argmin()] >= error[2]
    assert selector.get_support(indices=True).tolist() == [0, 1, 2]


def test_ten_features_classify_fruit_spectra(shared_data):
    arrays = shared_data("fruit_spectra")
    X, X_test, y, y_test = train_test_split(
        arrays["X"], arrays["y"], test_size=0.3, stratify=arrays["y"], random_state=0
    )
    pipeline = make_pipeline(bg.FeatureSelector(10), bg.BayesianGaussianClassifier())
    assert pipeline.fit(X, y).score(X_test, y_test) >= 0.94


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_pipeline_keeps_categorical_columns_and_missing_values(mixed_table, output):
    X, y = mixed_table
    selector = bg.FeatureSelector(4).set_output(transform=output)
    pipeline = make_pipeline(selector, bg.BayesianGaussianClassifier()).fit(X, y)
    pd.testing.assert_frame_equal(selector.transform(X), X[["a", "b", "c", "color"]])
    assert pipeline.score(X, y) > 0.85


def test_polars_frame_keeps_its_types(mixed_table):
    X, y = mixed_table
    frame = pl.from_pandas(X)
    actual = bg.FeatureSelector(4).fit_transform(frame, y)
    assert actual.equals(frame.select("a", "b", "c", "color"))


def test_path_ignores_units_and_constant_columns(wine):
    X, y = wine
    expected = bg.FeatureSelector(8).fit(X, y).path_
    padded = np.c_[1e-8 * X + 1e-4, np.full((len(y), 2), [0.1, np.nan])]
    pd.testing.assert_frame_equal(bg.FeatureSelector(8).fit(padded, y).path_, expected)


def test_isolated_value_counts_as_missing(wine):
    X, y = wine
    X[3, 6] = np.nan
    expected = bg.FeatureSelector(3).fit(X, y).path_
    X[3, 6] = -9999
    with pytest.warns(UserWarning, match="Column 6 is -9999 in row 3"):
        pd.testing.assert_frame_equal(bg.FeatureSelector(3).fit(X, y).path_, expected)
    assert not bg.FeatureSelector(3, isolated_values="keep").fit(X, y).support_[6]


def test_singleton_class_and_more_steps_than_rows_give_finite_scores():
    X = np.random.default_rng(0).normal(size=(9, 40))
    path = bg.FeatureSelector().fit(X, [0, 1] * 4 + [2]).path_
    assert path["feature"].is_unique
    assert np.isfinite(path.to_numpy()).all()


def test_groups_are_routed_on_request():
    X, y, groups = simulate_rows(np.random.default_rng(0), 30, 4)
    with config_context(enable_metadata_routing=True):
        selector = bg.FeatureSelector(3).set_fit_request(groups=True)
        pipeline = make_pipeline(selector, bg.GaussianClassifier()).fit(X, y, groups=groups)
        cross_val_predict(pipeline, X, y, cv=GroupKFold(3), params={"groups": groups})
    pd.testing.assert_frame_equal(selector.path_, bg.FeatureSelector(3).fit(X, y, groups).path_)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_features": 0}, "n_features is 0"),
        ({"n_features": 0.5}, "n_features is 0.5"),
        ({"n_features": "best"}, "Pass 'auto' or an integer"),
        ({"n_features": 14}, "X has 13 feature"),
        ({"max_features": 0}, "max_features is 0"),
        ({"isolated_values": "drop"}, "isolated_values is 'drop'"),
    ],
)
def test_invalid_parameter_leaves_selector_unchanged(iris, wine, parameters, message):
    selector = bg.FeatureSelector(2).fit(*iris)
    with pytest.raises(ValueError, match=message):
        selector.set_params(**parameters).fit(*wine)
    assert selector.transform(iris[0]).shape == (150, 2)


def test_invalid_data_is_rejected(iris):
    X, y = iris
    with pytest.raises(ValueError, match="y has one class"):
        bg.FeatureSelector().fit(X, np.zeros(150))
    X[17, 2] = np.inf
    with pytest.raises(ValueError, match=r"Column 2.*row 17"):
        bg.FeatureSelector().fit(X, y)
