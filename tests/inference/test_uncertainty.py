"""``uncertainty`` and per-draw scores, against SciPy and the closed form."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from inference_cases import estimate_predictive
from scipy import special, stats
from sklearn.datasets import load_iris

import bayesgauss as bg

X, y = (each[::3] for each in load_iris(return_X_y=True))
X = X[:, :3]


def fit_classifier(covariance_type="full", rows=X):
    return bg.BayesianGaussianClassifier(
        covariance_type, bg.NIW(np.mean(rows, 0), 0.1, 6, 0.5)
    ).fit(rows, y)


def convert_to_student_t(result):
    """Reinterpret Gaussian draws as Student-t draws."""
    draws = result.posterior.to_dataset().rename(covariance="scale")
    draws["tail_df"] = 2.0 + draws["chain"] + draws["draw"]
    return xr.DataTree.from_dict(
        {"posterior": draws, "constant_data": result.constant_data.to_dataset()}
    )


def compute_scipy_log_joint(draw, covariance_type, x, k):
    draw = draw.isel({"class": k})
    matrix = draw["scale" if "scale" in draw else "covariance"].values
    matrix, observed = matrix if matrix.ndim == 2 else matrix * np.eye(len(x)), ~np.isnan(x)
    total, df = np.log(draw["class_probability"].item()), float(draw.get("tail_df", np.inf))
    for columns in (
        np.diag(observed)[observed]
        if covariance_type == "diag" or not observed.any()
        else [observed]
    ):
        density = stats.multivariate_t(
            draw["mean"].values[columns], matrix[np.ix_(columns, columns)], df
        )
        total += density.logpdf(x[columns])
    return total


@pytest.mark.parametrize("is_student_t", [False, True])
def test_scores_match_scipy_with_missing_values_and_an_offset(covariance_type, is_student_t):
    result = fit_classifier(covariance_type, X + 1e6).sample_posterior(
        draws=2, chains=2, random_state=0
    )
    result = convert_to_student_t(result) if is_student_t else result
    rows = X[::8] + 1e6
    rows[0, 1] = rows[1, ::2] = rows[2] = np.nan
    actual = bg.inference.joint_log_proba(result, rows)
    draws = result.posterior.to_dataset()
    expected = [
        compute_scipy_log_joint(draws.isel(chain=c, draw=s), covariance_type, rows[n], k)
        for c, s, n, k in np.ndindex(actual.shape)
    ]
    np.testing.assert_allclose(actual.values.ravel(), expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(("feature_count", "unit"), [(7, 1e-90), (7, 1e90), (35, 1.0)])
@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_scores_match_scipy_for_any_missing_pattern(covariance_type, feature_count, unit):
    rng = np.random.default_rng(0)
    rows = 30 * rng.normal(size=(50, 1)) + rng.normal(size=(50, feature_count)) + y[:, None]
    classifier = bg.BayesianGaussianClassifier(covariance_type).fit(unit * rows, y)
    result = classifier.sample_posterior(draws=2, chains=1, random_state=0)
    rows[rng.random(rows.shape) < np.linspace(0, 0.9, 50)[:, None]] = np.nan
    actual = bg.inference.joint_log_proba(result, unit * rows)[0, 1]
    draw = result.posterior.to_dataset().isel(chain=0, draw=1)
    draw = draw.assign(mean=draw["mean"] / unit, covariance=draw["covariance"] / unit**2)
    expected = [
        compute_scipy_log_joint(draw, covariance_type, rows[n], k)
        - np.isfinite(rows[n]).sum() * np.log(unit)
        for n, k in np.ndindex(actual.shape)
    ]
    np.testing.assert_allclose(actual.values.ravel(), expected, rtol=0, atol=1e-8)


@pytest.fixture(scope="module")
def posterior():
    return fit_classifier().sample_posterior(random_state=0)


def test_every_summary_matches_its_definition(posterior):
    posterior = posterior.drop_nodes("discriminant")  # as for a model that a user has extended
    actual = bg.uncertainty(posterior, X, 0.8, per_draw=True)
    scores = bg.inference.joint_log_proba(posterior, X).values.reshape(4000, -1, 3)
    each = special.softmax(scores, 2)
    entropy, aleatoric = stats.entropy(each.mean(0), axis=1), stats.entropy(each, axis=2).mean(0)
    predictive = estimate_predictive(posterior, X)
    expected = {
        "probability": predictive,
        "mean_probability": each.mean(0),
        "lower": np.minimum(np.quantile(each, 0.1, 0), predictive),
        "upper": np.maximum(np.quantile(each, 0.9, 0), predictive),
        "best_probability": np.eye(3)[each.argmax(2)].mean(0),
        "entropy": entropy,
        "aleatoric_entropy": aleatoric,
        "mutual_information": entropy - aleatoric,
        "draw_probability": each.reshape(4, 1000, -1, 3),
    }
    assert set(actual) == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-12, err_msg=name)


def test_probabilities_converge_to_the_closed_form(covariance_type):
    classifier = fit_classifier(covariance_type)
    errors = [
        np.abs(estimate_predictive(result, X) - classifier.predict_proba(X)).max()
        for result in (classifier.sample_posterior(draws=n, random_state=0) for n in (25, 10_000))
    ]
    assert errors[1] < min(0.005, errors[0] / 4)


def test_outliers_are_finite_and_do_not_affect_other_rows(posterior):
    rows = X.copy()
    rows[0], rows[1, :2] = 1e160, [np.nan, -1e300]
    actual = bg.uncertainty(posterior, rows)
    assert all(np.isfinite(values).all() for values in actual.values())
    np.testing.assert_allclose(actual["probability"].sum("class"), 1)
    others = {"row": slice(2, None)}
    xr.testing.assert_allclose(actual.isel(others), bg.uncertainty(posterior, X).isel(others))


def test_distant_class_means_lose_no_precision():
    rows = X + 1e9 * y[:, None]
    classifier = bg.BayesianGaussianClassifier(prior=bg.NIW(0, 0, 6, 0.5)).fit(rows, y)
    result = classifier.sample_posterior(draws=2, chains=2, random_state=0)
    draw = result.posterior.to_dataset().isel(chain=1, draw=1)
    actual = bg.inference.joint_log_proba(result, rows[-7:])[1, 1, -1, 2]
    assert actual == pytest.approx(compute_scipy_log_joint(draw, "full", rows[-1], 2), abs=1e-4)


def test_frames_are_checked_by_name_and_keep_their_index():
    frame = pd.DataFrame(X, columns=["a", "b", "c"], index=np.arange(50) * 2, copy=True)
    result = fit_classifier(rows=frame).sample_posterior(random_state=0)
    assert bg.uncertainty(result, frame)["row"].values.tolist() == frame.index.tolist()
    assert bg.uncertainty(result, frame[:0]).sizes == {"row": 0, "class": 3}
    with pytest.raises(ValueError, match="same order"):
        bg.uncertainty(result, frame[["b", "a", "c"]])
    frame.iloc[3, 2] = np.inf
    with pytest.raises(ValueError, match=r"'c'.*infinite in row 3"):
        bg.uncertainty(result, frame)


def test_invalid_arguments_raise(posterior):
    with pytest.raises(ValueError, match="between 0 and 1"):
        bg.uncertainty(posterior, X, 90)
    with pytest.raises(ValueError, match="result of sample_posterior"):
        bg.uncertainty(xr.DataTree(), X)
    with pytest.raises(ValueError, match="expecting 3 features"):
        bg.uncertainty(posterior, X[:, :2])
    with pytest.raises(ValueError, match="fewer rows"):
        bg.uncertainty(posterior, X, per_draw=True, max_gb=0.001)


def test_memory_does_not_grow_with_draws_times_rows(posterior):
    rows = np.tile(X, (100, 1))  # all draws' probabilities would take 480 MB
    tracemalloc.start()
    bg.uncertainty(posterior, rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6
