import io

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.path import Path
from plot_readers import get_boundaries, get_image_values, get_legend_texts
from scipy import special, stats
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import bayesgauss as bg

X, y = load_iris(return_X_y=True)
PAIR = [3, 1]


@pytest.fixture(scope="module")
def ml():
    return bg.GaussianClassifier().fit(X, y)


@pytest.fixture(scope="module")
def bayes():
    return bg.BayesianGaussianClassifier(prior=bg.NIW(3, 0.1, 6, 0.5)).fit(X, y)


def insert_missing_values(points):
    rows = np.full((len(points), 4), np.nan)
    rows[:, PAIR] = points
    return rows


def fit_normal(k):
    rows = X[y == k][:, PAIR]
    return stats.multivariate_normal(rows.mean(0), np.cov(rows.T, bias=True))


def test_density_image_is_the_marginal_gaussian(ml, ax):
    assert bg.plot.density_image(ml, 1, features=PAIR, limits=[(0, 3), (1, 5)], ax=ax) is ax
    points, values = get_image_values(ax)
    np.testing.assert_allclose(values, fit_normal(1).pdf(points), rtol=1e-9)
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 3), (1, 5))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("Feature 3", "Feature 1")


def test_marginal_student_t_keeps_its_degrees_of_freedom(bayes, ax):
    rows, df = X[y == 2], 6 + 50 - 4 + 1
    difference = rows.mean(0) - 3
    psi = 0.5 * np.eye(4) + 49 * np.cov(rows.T) + 0.1 * 50 / 50.1 * np.outer(difference, difference)
    shape = (psi * 51.1 / (50.1 * df))[np.ix_(PAIR, PAIR)]
    expected = stats.multivariate_t((3 + difference * 50 / 50.1)[PAIR], shape, df)
    points, values = get_image_values(bg.plot.density_image(bayes, 2, features=PAIR, ax=ax))
    np.testing.assert_allclose(values, expected.pdf(points), rtol=1e-9)


def test_an_ignored_column_and_a_large_offset_change_nothing(ax):
    model = bg.GaussianClassifier().fit(np.column_stack([X[:, :2], 0 * y, X[:, 3]]) + 1e6, y)
    points, values = get_image_values(bg.plot.density_image(model, features=PAIR, ax=ax))
    expected = np.mean([fit_normal(k).pdf(points - 1e6) for k in range(3)], axis=0)
    np.testing.assert_allclose(values, expected, rtol=1e-5)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_regions_are_bounded_by_density_contours_that_hold_their_level(covariance_type, ax):
    model = bg.BayesianGaussianClassifier(covariance_type, bg.NIW(3, 0.1, 3.1, 0.5))
    model.fit(X[::25], y[::25])  # two rows a class, for heavy tails
    bg.plot.densities(model, features=PAIR, ax=ax)
    fit = model.discriminant_
    assert len(ax.lines) == 6
    for index, line in enumerate(ax.lines):
        k, level = index // 2, (0.5, 0.9)[index % 2]
        whitener = fit.whitener[k % len(fit.whitener)]
        whitener = whitener if whitener.ndim == 2 else np.diag(whitener)
        shape = fit.spread[k] * np.linalg.inv(whitener.T @ whitener)[np.ix_(PAIR, PAIR)]
        if covariance_type == "diag":
            density = stats.t(fit.df[k], fit.mean[k, PAIR], np.sqrt(np.diag(shape)))
            rows, heights = density.rvs((20_000, 2), 0), density.logpdf(line.get_xydata()).sum(1)
        else:
            density = stats.multivariate_t(fit.mean[k, PAIR], shape, fit.df[k])
            rows, heights = density.rvs(20_000, 0), density.logpdf(line.get_xydata())
        inside = Path(line.get_xydata()).contains_points(rows).mean()
        assert inside == pytest.approx(level, abs=4 * np.sqrt(level * (1 - level) / len(rows)))
        assert np.ptp(heights) < 1e-9


def test_gaussian_ellipses_and_rows(ml, ax):
    incomplete = X.copy()
    incomplete[0, 3] = incomplete[1, 0] = np.nan
    bg.plot.densities(ml, incomplete, y, features=PAIR, levels=0.8, ax=ax)
    for k, (line, points) in enumerate(zip(ax.lines, ax.collections, strict=True)):
        np.testing.assert_allclose(
            fit_normal(k).pdf(line.get_xydata()), 0.2 * fit_normal(k).pdf(fit_normal(k).mean)
        )
        np.testing.assert_array_equal(points.get_offsets(), X[1:][y[1:] == k][:, PAIR])
        assert mpl.colors.same_color(line.get_color(), points.get_facecolor()[0, :3])
    assert get_legend_texts(ax) == ["0", "1", "2", "80% region"]


def test_regions_and_boundaries(ml, bayes, ax):
    bg.plot.decision_regions(ml, X, y, features=PAIR, reference=bayes, ax=ax)
    points, pixels = get_image_values(ax)
    proba = special.softmax([fit_normal(k).logpdf(points) for k in range(3)], axis=0).T
    scatters = [each for each in ax.collections if isinstance(each, PathCollection)]
    colors = np.array([each.get_facecolor()[0, :3] for each in scatters])
    np.testing.assert_allclose(pixels[:, :3], colors[proba.argmax(1)])
    margin = np.diff(np.sort(proba))[:, -1]
    np.testing.assert_allclose(pixels[:, 3] / pixels[:, 3].max(), margin, atol=1e-6)

    primary, reference = get_boundaries(ax)
    qda = QuadraticDiscriminantAnalysis().fit(X[:, PAIR], y)
    for on_line in (
        qda.predict_proba(primary),
        bayes.predict_proba(insert_missing_values(reference)),
    ):
        assert np.diff(np.sort(on_line))[:, -1].max() < 0.01
        assert set(np.argsort(on_line)[:, -2:].flat) == {0, 1, 2}  # either of a tie may be first
    assert get_legend_texts(ax) == ["0", "1", "2", "ML, full", "Predictive, full"]


def test_entropy_map_without_draws(ml, ax):
    points, values = get_image_values(bg.plot.uncertainty_map(ml, features=PAIR, ax=ax))
    proba = special.softmax([fit_normal(k).logpdf(points) for k in range(3)], axis=0)
    np.testing.assert_allclose(values, stats.entropy(proba), atol=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        *map(bg.GaussianClassifier, ["full", "tied", "diag", "spherical"]),
        *map(bg.BayesianGaussianClassifier, ["full", "spherical"]),
    ],
)
def test_map_without_a_posterior_equals_uncertainty(model, ax):
    model.fit(X, y)
    bg.plot.uncertainty_map(model, features=PAIR, quantity="mutual_information", draws=20, ax=ax)
    points, values = get_image_values(ax)
    expected = bg.uncertainty(model, insert_missing_values(points[::37]), draws=20)
    np.testing.assert_allclose(values[::37], expected.mutual_information, atol=1e-8)


@pytest.mark.parametrize("covariance_type", ["tied", "diag"])
def test_map_is_within_monte_carlo_error_of_posterior_draws(covariance_type, ax):
    """The random stream of these types depends on the column count, so the draws differ."""
    model = bg.BayesianGaussianClassifier(covariance_type).fit(X, y)
    bg.plot.uncertainty_map(model, features=PAIR, quantity="mutual_information", ax=ax)
    points, values = get_image_values(ax)
    posterior = model.sample_posterior(random_state=0)
    expected = bg.uncertainty(posterior, insert_missing_values(points[::37])).mutual_information
    assert np.abs(values[::37] - expected).sum() < 0.15 * expected.sum()


def test_map_of_a_calibrated_posterior_equals_uncertainty(ax):
    model = bg.BayesianGaussianClassifier(prior=bg.NIW(3, 0.1, 60, 50), calibrate=True).fit(X, y)
    assert abs(np.log(model.temperature_)) > 0.2
    posterior = model.sample_posterior(draws=10, chains=2, random_state=0)
    bg.plot.uncertainty_map(model, features=PAIR, posterior=posterior, ax=ax)
    points, values = get_image_values(ax)
    expected = bg.uncertainty(posterior, insert_missing_values(points[::37]))
    np.testing.assert_allclose(values[::37], expected.entropy, atol=1e-8)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_draws_are_marginalized(covariance_type):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(a=1.0)
    model = bg.BayesianGaussianClassifier(covariance_type, bg.NIW(3, 0.1, 6, 0.5)).fit(frame, y)
    posterior = model.sample_posterior(draws=3, chains=2, random_state=0)

    def compute_proba(points, chain, draw):
        drawn = posterior.posterior.sel(chain=chain, draw=draw, feature=["d", "b"])
        if covariance_type == "full":
            drawn = drawn.sel(other_feature=["d", "b"])
        densities = map(stats.multivariate_normal, drawn["mean"].values, drawn["covariance"].values)
        log_density = np.column_stack([each.logpdf(points) for each in densities])
        return special.softmax(log_density + np.log(drawn["class_probability"].values), axis=1)

    options = {"features": ("d", "b"), "posterior": posterior}
    left, right = Figure().subplots(2)
    bg.plot.uncertainty_map(model, quantity="mutual_information", ax=left, **options)
    points, values = get_image_values(left)
    each = np.array([compute_proba(points, chain, draw) for chain in range(2) for draw in range(3)])
    expected = stats.entropy(each.mean(0), axis=1) - stats.entropy(each, axis=2).mean(0)
    np.testing.assert_allclose(values, expected, atol=1e-8)

    points = get_boundaries(bg.plot.decision_regions(model, draws=2, ax=right, **options))[1]
    first, last = (np.diff(np.sort(compute_proba(points, *at)))[:, -1] for at in [(0, 0), (1, 2)])
    assert np.minimum(first, last).max() < 0.01
    assert 0.25 < np.mean(first < last) < 0.75

    with pytest.raises(ValueError, match="differ in their class names"):
        bg.plot.decision_regions(model.fit(frame, y + 1), ax=right, **options)


def test_names_stay_text_and_no_settings_change(ax):
    frame = pd.DataFrame(X, columns=["a", r"$\bad$", "c", "_cost in $ or $"])
    names = np.array(["$1 to $2", r"$\worse$", "_hidden"])
    model = bg.GaussianClassifier().fit(frame, names[y])
    settings, chosen = mpl.rcParams.copy(), list(frame.columns[PAIR])
    bg.plot.decision_regions(model, frame, names[y], features=chosen, ax=ax)
    bg.plot.density_image(model, names[1], features=PAIR, ax=ax.figure.add_subplot())
    assert dict.items(mpl.rcParams) == dict.items(settings)
    assert [ax.get_xlabel(), ax.get_ylabel()] == chosen
    with mpl.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    for text in [*names, *chosen, f"Density of class {names[1]}"]:
        assert f">{text}</text>" in svg.getvalue()


def test_many_classes_differ_by_more_than_color(ax):
    centers = np.array([(i, j) for i in range(4) for j in range(3)])
    labels = np.repeat(np.arange(12), 20)
    rows = centers[labels] + np.random.default_rng(0).normal(0, 0.1, (240, 2))
    bg.plot.decision_regions(bg.GaussianClassifier("tied").fit(rows, labels), rows, labels, ax=ax)
    handles = ax.get_legend().legend_handles[:12]
    assert len({(each.get_color(), each.get_marker()) for each in handles}) == 12
    assert len({each.get_marker() for each in handles[:10]}) == 10
    named = {int(text.get_text()): text.xy for text in ax.texts}
    np.testing.assert_allclose([named[k] for k in range(12)], centers, atol=0.5)


def test_numbered_columns_are_chosen_by_name(ax):
    frame = pd.DataFrame(X, columns=[3, 2, 1, 0])
    bg.plot.densities(bg.GaussianClassifier().fit(frame, y), frame, features=(0, 2), ax=ax)
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), X[:, PAIR])


def test_constant_columns_are_skipped_or_raise(ax):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(a=1.0)
    model = bg.GaussianClassifier().fit(frame, y)
    bg.plot.densities(model, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b", "c")
    with pytest.raises(ValueError, match=r"'a' .* was constant"):
        bg.plot.densities(model, features=("a", "b"), ax=ax)
    with pytest.raises(ValueError, match="needs two columns that vary, and the model has 1"):
        bg.plot.densities(model.fit(frame.assign(b=0, c=0), y), ax=ax)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("densities", {"features": (1, 1)}, "two different columns"),
        ("densities", {"features": (0, 1, 2)}, "two different columns"),
        ("densities", {"features": 1}, "two different columns"),
        ("densities", {"features": (0, 4)}, "no column 4. Give a position from 0 to 3"),
        ("densities", {"features": ("width", 1)}, "no column 'width'"),
        ("densities", {"levels": 90}, "between 0 and 1"),
        ("densities", {"limits": (0, 1, 0, 1)}, r"Give \(low, high\)"),
        ("densities", {"limits": (1, 0)}, r"Give \(low, high\)"),
        ("densities", {"X": X[:, :2]}, "X has 2 features"),
        ("densities", {"X": X, "y": y + 1}, "label 3 is unknown"),
        ("densities", {"X": X * np.inf}, "infinite in row 0"),
        ("densities", {"y": y}, "without X"),
        ("density_image", {"label": "rose"}, "model's classes"),
        ("decision_regions", {"reference": QuadraticDiscriminantAnalysis()}, "Pass a fitted"),
        ("decision_regions", {"reference": bg.GaussianClassifier()}, "not fitted"),
        ("decision_regions", {"posterior": X}, "whole result of sample_posterior"),
        ("uncertainty_map", {"quantity": "variance"}, "Choose one of"),
        ("uncertainty_map", {"quantity": "mutual_information", "draws": 1}, "draws"),
    ],
)
def test_bad_arguments_draw_nothing(ml, ax, function, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(bg.plot, function)(ml, **arguments, ax=ax)
    assert not ax.has_data()


def test_a_reference_must_share_the_columns(ax):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model, other = (bg.GaussianClassifier().fit(f, y) for f in (frame, frame.iloc[:, ::-1]))
    with pytest.raises(ValueError, match="different columns"):
        bg.plot.decision_regions(model, reference=other, ax=ax)
