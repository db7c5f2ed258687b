"""Two-feature plots of mixtures, stacks, wide data and tables with categorical columns."""

import dataclasses
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.path import Path
from plot_readers import get_boundaries, get_image_values, get_legend_texts, get_points
from scipy import special, stats

import bayesgauss as bg
from bayesgauss.core.features import FeatureMap, map_features
from bayesgauss.model.member import Recipe

PAIR = ["mass", "length"]


def create_table():
    """Each class has two clusters, a skewed column and a categorical one."""
    rng = np.random.default_rng(0)
    cluster = np.arange(240) % 4
    values = rng.normal(size=(240, 3)) @ [[1, 0.3, 0.3], [0, 1, 0.3], [0, 0, 1]]
    frame = pd.DataFrame(
        {
            "site": np.where(rng.random(240) < 0.2 + 0.6 * (cluster % 2), "north", "south"),
            "length": values[:, 0] + 5 * cluster,
            "width": values[:, 1],
            "mass": np.exp(values[:, 2] + cluster % 2),
        }
    )
    return frame, np.array(["a", "b"])[cluster % 2]


X, y = create_table()


def create_indicator_stack():
    """Return a stack with a member of each form, whichever ones the search would choose."""
    model = MODELS["mixture"]()
    features = FeatureMap((2, 0, 0, 0), level_frequency=np.array([0.4, 0.6]))
    mapped, _ = map_features(features, model.fit_result_.read_table(X).values)
    with_indicators = bg.BayesianGaussianClassifier().fit(mapped, y).fit_result_.best_member
    features = dataclasses.replace(features, level_frequency=np.full(2, np.nan))
    with_indicators = with_indicators.copy_with(features=features, recipe=Recipe(indicators=True))
    members = model.fit_result_.best_member, with_indicators
    stack = model.fit_result_.model.copy_with(members=members, weights=(0.7, 0.4), candidates={})
    model.fit_result_ = dataclasses.replace(model.fit_result_, model=stack)
    return model


MODELS = {
    "categorical": lambda: bg.GaussianClassifier("tied").fit(X, y),
    "transform": lambda: bg.BayesianMixtureClassifier(1, feature_transform="asinh").fit(X, y),
    "mixture": lambda: bg.BayesianMixtureClassifier(2, 5, "asinh").fit(X, y),
    "automatic": lambda: bg.AutoGaussianClassifier().fit(X, y),
    "indicators": create_indicator_stack,
}


@pytest.fixture(scope="module", params=list(MODELS))
def model(request):
    return MODELS[request.param]()


def insert_missing_values(points):
    return pd.DataFrame(points, columns=PAIR).reindex(columns=X.columns)


def test_images_equal_predictions_with_the_other_columns_missing(model):
    left, right = Figure().subplots(2)
    points, density = get_image_values(bg.plot.density_image(model, features=PAIR, ax=left))
    rows = insert_missing_values(points[::37])
    np.testing.assert_allclose(density[::37], np.exp(model.score_samples(rows)), rtol=1e-8)
    _, entropy = get_image_values(bg.plot.uncertainty_map(model, features=PAIR, ax=right))
    expected = stats.entropy(model.predict_proba(rows), axis=1)
    np.testing.assert_allclose(entropy[::37], expected, atol=1e-9)


@pytest.mark.parametrize("quantity", ["aleatoric_entropy", "mutual_information"])
def test_map_without_a_posterior_equals_uncertainty(model, quantity, ax):
    bg.plot.uncertainty_map(model, features=PAIR, quantity=quantity, draws=20, ax=ax)
    points, values = get_image_values(ax)
    expected = bg.uncertainty(model, insert_missing_values(points[::37]), draws=20)
    np.testing.assert_allclose(values[::37], expected[quantity], atol=1e-8)


def test_boundaries_are_where_probabilities_tie(model, ax):
    bg.plot.decision_regions(model, X, y, features=PAIR, limits=[(0.5, 8), (-3, 18)], ax=ax)
    [points] = get_boundaries(ax)
    np.testing.assert_allclose(model.predict_proba(insert_missing_values(points)), 0.5, atol=0.01)
    np.testing.assert_array_equal(get_points(ax)[1], X.loc[y == "b", PAIR])


def test_highest_density_regions_hold_their_level(model, ax):
    bg.plot.densities(model, features=PAIR, levels=0.8, ax=ax)
    rows, labels = model.sample(20_000, random_state=1)
    for label, line in zip("ab", ax.lines, strict=True):
        points, contour = rows[labels == label][:, [3, 1]].astype(float), line.get_xydata()
        curves = np.split(contour, np.flatnonzero(np.isnan(contour[:, 0])) + 1)
        is_inside = sum(Path(each[:-1]).contains_points(points) for each in curves if len(each)) % 2
        assert is_inside.mean() == pytest.approx(0.8, abs=0.02)
        only_class = model.with_class_prior({"a": 1e-200, "b": 1e-200} | {label: 1})
        assert (
            np.ptp(only_class.score_samples(insert_missing_values(contour).dropna(how="all")))
            < 0.05
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesgauss.inference.SamplingWarning")
def test_mixture_draws_equal_uncertainty_with_the_other_columns_missing(ax):
    model = MODELS["mixture"]()
    posterior = model.sample_posterior(
        X, y, draws=3, chains=1, warmup=20, progress_bar=False, random_state=0
    )
    options = {"features": PAIR, "posterior": posterior, "quantity": "aleatoric_entropy"}
    points, entropy = get_image_values(bg.plot.uncertainty_map(model, ax=ax, **options))
    expected = bg.uncertainty(posterior, insert_missing_values(points[::37]))
    np.testing.assert_allclose(entropy[::37], expected.aleatoric_entropy, atol=1e-9)


def test_legend_names_the_form_of_each_model(ax):
    bg.plot.decision_regions(MODELS["mixture"](), reference=create_indicator_stack(), ax=ax)
    assert get_legend_texts(ax) == ["a", "b", "4 components, Student-t, asinh", "Stack"]


def test_categorical_columns_are_skipped_or_raise(ax):
    model = MODELS["categorical"]()
    with pytest.raises(ValueError, match=r"'site' .* is categorical"):
        bg.plot.densities(model, features=("site", "mass"), ax=ax)
    bg.plot.densities(model, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("length", "width")
    with pytest.raises(ValueError, match="has 1, besides its categorical ones"):
        bg.plot.densities(model.fit(X[["site", "mass"]], y), ax=ax)


def test_low_rank_model_equals_predictions_with_missing_values(ax, monkeypatch):
    monkeypatch.setattr("bayesgauss.fitting.summaries.accumulate.MIN_LOW_RANK_ENTRIES", 0)
    rows, labels = np.random.default_rng(0).normal(size=(18, 60)), np.arange(18) % 3
    model = bg.BayesianGaussianClassifier().fit(rows, labels)
    assert model.fit_result_.model.discriminant.correction is not None
    points, density = get_image_values(bg.plot.density_image(model, features=(7, 2), ax=ax))
    incomplete = np.full((5, 60), np.nan)
    incomplete[:, [7, 2]] = points[4020::8020]
    np.testing.assert_allclose(np.log(density[4020::8020]), model.score_samples(incomplete))


def test_unlabeled_rows_are_drawn_apart(ax):
    labels = np.where(np.arange(len(y)) < 100, y, "?")
    model = bg.GaussianClassifier(unlabeled_value="?").fit(X, labels)
    bg.plot.densities(model, X, labels, features=PAIR, ax=ax)
    assert [len(each) for each in get_points(ax)] == [50, 50, 140]
    assert get_legend_texts(ax)[:3] == ["a", "b", "50% region"]


def test_legend_covers_no_point():
    model = bg.GaussianClassifier().fit(X, y)
    points = special.ndtr(np.random.default_rng(0).normal(size=(240, 2)))
    rows = X.assign(mass=points[:, 0], length=points[:, 1])
    for limits, is_inside in [((0, 1), False), ((0, 3), True)]:
        ax = Figure().subplots()
        bg.plot.decision_regions(model, rows, y, features=PAIR, limits=limits, ax=ax)
        assert ax.get_legend().get_window_extent().overlaps(ax.bbox) == is_inside


@pytest.mark.slow
def test_plots_do_not_import_jax():
    script = """
import sys
import bayesgauss as bg
from matplotlib.figure import Figure
from sklearn.datasets import load_iris

X, y = load_iris(return_X_y=True)
model = bg.AutoGaussianClassifier().fit(X, y)
bg.plot.density_image(model, ax=Figure().subplots())
for name in ("densities", "decision_regions", "uncertainty_map", "canonical", "mahalanobis_qq",
             "roc_curves", "reliability"):
    getattr(bg.plot, name)(model, X, y, ax=Figure().subplots())
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
