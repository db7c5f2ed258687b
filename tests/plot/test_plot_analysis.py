"""The canonical plot, the Mahalanobis Q-Q plot and probability intervals."""

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from plot_readers import get_legend_texts, get_points
from scipy import spatial, stats
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import bayesgauss as bg

X, codes = load_iris(return_X_y=True)
NAMES = np.array([r"$\a$", "_b", "c"])
y = NAMES[codes]
LEVELS = (np.arange(50) + 0.5) / 50


def compute_sorted_distances(rows, mean, covariance):
    distances = spatial.distance.cdist(rows, [mean], "mahalanobis", VI=np.linalg.inv(covariance))
    return np.sort(distances[:, 0] ** 2)


@pytest.fixture(scope="module")
def ml():
    return bg.GaussianClassifier().fit(X, y)


def test_canonical_plane_matches_scikit_learn(ml, ax):
    assert bg.plot.canonical(ml, X, y, ax=ax) is ax
    lda = LinearDiscriminantAnalysis(solver="eigen").fit(X, y)
    expected, points = lda.transform(X - X.mean(0)), np.vstack(get_points(ax))
    np.testing.assert_allclose(points * np.sign(points[0] * expected[0]), expected, atol=1e-9)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), points.reshape(3, 50, 2).mean(1))
    first, second = lda.explained_variance_ratio_
    assert ax.get_xlabel() == f"LD1 ({first:.1%} of trace)"
    assert ax.get_ylabel() == f"LD2 ({second:.1%} of trace)"
    assert ax.get_aspect() == 1
    assert get_legend_texts(ax) == [*NAMES, "Class mean"]


def test_canonical_plot_of_two_classes_has_histograms(ax):
    model = bg.BayesianGaussianClassifier().fit(X[50:], y[50:])
    bg.plot.canonical(model, X[50:], y[50:], ax=ax)
    for patch, values in zip(ax.patches, model.transform(X[50:]).reshape(2, 50), strict=True):
        counts, edges, _ = patch.get_data()
        np.testing.assert_array_equal(counts, np.histogram(values, edges)[0])
        assert counts.sum() == 50
    assert get_legend_texts(ax) == ["_b", "c"]


@pytest.mark.parametrize("name", ["BayesianMixtureClassifier", "AutoGaussianClassifier"])
def test_canonical_plot_equals_transform_on_a_mixed_table(name, ax):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(site=["north", "south", None] * 50)
    model = getattr(bg, name)().fit(frame, y).set_output(transform="pandas")
    frame.loc[::7, "b"] = np.nan
    bg.plot.canonical(model, frame, ax=ax)
    np.testing.assert_allclose(get_points(ax)[0], model.transform(frame))
    assert get_legend_texts(ax) == ["Class mean"]


def test_canonical_plot_needs_two_classes(ax):
    with pytest.raises(ValueError, match="no canonical axis"):
        bg.plot.canonical(bg.GaussianClassifier().fit(X[:50], y[:50]), X[:50], y[:50], ax=ax)


def test_gaussian_distances_have_chi_squared_quantiles(ml, ax):
    assert bg.plot.mahalanobis_qq(ml, X, y, ax=ax) is ax
    for points, rows in zip(get_points(ax), X.reshape(3, 50, 4), strict=True):
        expected = compute_sorted_distances(rows, rows.mean(0), np.cov(rows.T, bias=True))
        np.testing.assert_allclose(points.T, [stats.chi2.ppf(LEVELS, 4), expected])
    assert get_legend_texts(ax) == [*NAMES]


def test_predictive_distances_have_f_quantiles(ax):
    model = bg.BayesianGaussianClassifier(prior=bg.NIW(3, 0.1, 6, 0.5)).fit(X, y)
    rows, df = X[100:], 6 + 50 - 4 + 1
    difference = rows.mean(0) - 3
    psi = 0.5 * np.eye(4) + 49 * np.cov(rows.T) + 0.1 * 50 / 50.1 * np.outer(difference, difference)
    expected = compute_sorted_distances(rows, 3 + difference * 50 / 50.1, psi * 51.1 / (50.1 * df))
    points = get_points(bg.plot.mahalanobis_qq(model, X, y, ax=ax))[2]
    np.testing.assert_allclose(points.T, [4 * stats.f.ppf(LEVELS, 4, df), expected])


@pytest.mark.parametrize(
    ("model", "step"),
    [
        (bg.GaussianClassifier("spherical"), 1),
        (bg.BayesianGaussianClassifier("tied"), 10),
        (bg.BayesianGaussianClassifier("diag", bg.NIW(3, 0.1, 3, 0.5)), 25),
        (bg.BayesianMixtureClassifier(2, tail_df=4, feature_transform="asinh"), 1),
        (bg.AutoGaussianClassifier(), 1),
    ],
    ids=["spherical", "tied", "diag", "mixture", "automatic"],
)
def test_rows_from_the_model_follow_the_diagonal(model, step, ax):
    model.fit(np.c_[np.exp(X[:, 0]), X[:, 1:]][::step], y[::step])
    bg.plot.mahalanobis_qq(model, *model.sample(12_000, random_state=0), ax=ax)
    for points in get_points(ax):
        assert stats.ks_2samp(*points.T).statistic < 0.035


def test_qq_plot_omits_incomplete_rows_and_categorical_columns(ax):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(site=["north", "south", None] * 50, e=1)
    model = bg.GaussianClassifier().fit(frame, y)
    frame.loc[0, "a"] = frame.loc[1, "e"] = np.nan
    points = get_points(bg.plot.mahalanobis_qq(model, frame, y, ax=ax))[0]
    expected = compute_sorted_distances(X[1:50], X[:50].mean(0), np.cov(X[:50].T, bias=True))
    np.testing.assert_allclose(points.T, [stats.chi2.ppf((np.arange(49) + 0.5) / 49, 4), expected])
    with pytest.raises(ValueError, match="No row of X has both a label and all its numeric"):
        bg.plot.mahalanobis_qq(model, frame[:1], y[:1], ax=ax)
    with pytest.raises(ValueError, match="no numeric column that varies"):
        bg.plot.mahalanobis_qq(model.fit(frame[["site"]], y), frame[["site"]], y, ax=ax)


@pytest.fixture
def result():
    mean = xr.DataArray(
        [[0.1, 0.8, 0.1], [0.5, 0.2, 0.3], [0.1, 0.3, 0.6]],
        {"row": [r"$\r$", "s", "t"], "class": NAMES},
    )
    variables = {"probability": mean, "lower": mean / 2, "upper": mean + 0.1}
    attrs = {"level": 0.8, "interval": "credible"}
    return xr.Dataset(variables | {"mean_probability": 1 - mean}, attrs=attrs)


@pytest.mark.parametrize(
    ("label", "means", "rows", "subject"),
    [
        (None, [0.5, 0.6, 0.8], ["s", "t", r"$\r$"], "predicted class"),
        (r"$\a$", [0.1, 0.1, 0.5], [r"$\r$", "t", "s"], r"$\a$"),
    ],
)
def test_intervals_are_sorted_by_probability(result, label, means, rows, subject, ax):
    assert bg.plot.probability_intervals(result, label=label, ax=ax) is ax
    expected = [[[rank, mean / 2], [rank, mean + 0.1]] for rank, mean in enumerate(means)]
    np.testing.assert_allclose(ax.collections[0].get_segments(), expected)
    assert sorted(np.vstack(get_points(ax)).tolist()) == [[*each] for each in enumerate(means)]
    assert [tick.get_text() for tick in ax.get_xticklabels()] == rows
    assert ax.get_ylabel() == f"P({subject}), with 80% credible interval"
    assert get_legend_texts(ax) == [f"Predicted: {name}" for name in NAMES]


def test_intervals_are_colored_by_true_label(result, ax):
    bg.plot.probability_intervals(result.isel({"class": [2, 1]}), ["_b", "c", "_b"], ax=ax)
    assert ax.get_ylabel() == "P(c), with 80% credible interval"
    assert [each.tolist() for each in get_points(ax)] == [[[0, 0.1], [2, 0.6]], [[1, 0.3]]]
    lines, *points = ax.collections
    expected = [points[k].get_facecolor()[0] for k in (0, 1, 0)]
    assert mpl.colors.same_color(lines.get_colors(), expected)
    assert get_legend_texts(ax) == ["True: _b", "True: c"]


def test_intervals_take_the_result_of_uncertainty(ax):
    posterior = bg.BayesianGaussianClassifier().fit(X, y).sample_posterior(draws=20, random_state=0)
    result = bg.uncertainty(posterior, X, level=0.5)
    bg.plot.probability_intervals(result, y, label="c", ax=ax)
    expected = result.sel({"class": "c"}).sortby("probability")
    bounds = np.array(ax.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(bounds.T, [expected.lower, expected.upper])


def test_intervals_of_several_models_are_side_by_side(ax):
    rows = [133, 70, 83]
    models = {r"$\ml$": bg.GaussianClassifier(), "_bayes": bg.BayesianGaussianClassifier()}
    results = {name: bg.uncertainty(model.fit(X, y), X[rows]) for name, model in models.items()}
    bg.plot.probability_intervals(results, y[rows], label="c", ax=ax)
    order = np.argsort(models[r"$\ml$"].predict_proba(X[rows])[:, 2])
    for index, (name, offset) in enumerate(zip(models, [-0.15, 0.15], strict=True)):
        expected = results[name].sel({"class": "c"}).isel(row=order)
        x, bounds = np.array(ax.collections[index].get_segments()).T
        np.testing.assert_allclose(bounds, [expected.lower, expected.upper])
        np.testing.assert_allclose(x[0], np.arange(3) + offset)
        proba = models[name].predict_proba(X[rows])[order, 2]
        np.testing.assert_allclose(get_points(ax)[index].T, [x[0], proba])
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), y[rows][order] == "c")
    assert ax.get_ylabel() == (
        "P(c), with 90% bootstrap confidence interval\nor 90% credible interval"
    )
    assert get_legend_texts(ax)[:2] == [
        r"$\ml$ (90% bootstrap confidence interval)",
        "_bayes (90% credible interval)",
    ]


def test_several_results_show_the_class_that_the_first_predicts(result, ax):
    other = result.roll({"class": 1})
    bg.plot.probability_intervals({"first": result, 2: other}, ax=ax)
    probabilities = [points[:, 1].tolist() for points in get_points(ax)]
    assert probabilities == [[0.5, 0.6, 0.8], [0.3, 0.3, 0.1]]
    assert get_legend_texts(ax) == ["first", "2"]


def test_bad_interval_arguments_draw_nothing(result, ax):
    for arguments, message in [
        ({"result": X}, "Pass what bayesgauss.uncertainty returned"),
        ({"result": result.sel({"class": "c"})}, "choose a class with label"),
        ({"result": result.isel(row=[])}, "at least one row"),
        ({"result": {}}, "result is empty"),
        ({"result": {"a": result, "b": X}}, "Pass what bayesgauss.uncertainty returned"),
        ({"result": {"a": result, "b": result.isel(row=[2, 1, 0])}}, "row coordinate of .* 'b'"),
        ({"result": {"a": result, "b": result.isel({"class": [0, 1]})}}, "class coordinate"),
        ({"label": "d"}, "model's classes"),
        ({"y": ["c"]}, "3 rows and y has 1"),
        ({"y": ["c", "c", "d"]}, "'d' is unknown"),
    ]:
        with pytest.raises(ValueError, match=message):
            bg.plot.probability_intervals(**{"result": result} | arguments, ax=ax)
    assert not ax.has_data()
