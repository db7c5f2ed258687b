"""Mixtures, Student-t tails, transforms, the stack and unlabelled rows."""

import numpy as np
import pytest
from oracles import assert_same, insert_missing_values, normalize, simulate_gaussian_data
from scipy import stats
from scipy.integrate import trapezoid
from sklearn import datasets
from sklearn.base import clone
from sklearn.model_selection import StratifiedShuffleSplit, train_test_split

import bayesgauss as bg

CENTERS = np.array([[-3, -3], [3, 3], [-3, 3], [3, -3]])


def sample_clusters(row_count, seed=0):
    """Draw two classes, each of two unit Gaussians with the weights 0.7 and 0.3."""
    rng = np.random.default_rng(seed)
    component = rng.choice(4, row_count, p=[0.35, 0.15] * 2)
    return CENTERS[component] + rng.normal(size=(row_count, 2)), component // 2


def test_one_gaussian_component_equals_the_conjugate_model():
    X, y = simulate_gaussian_data()
    expected = bg.BayesianGaussianClassifier(calibrate=True).fit(X, y).predict_proba(X)
    assert_same(bg.BayesianMixtureClassifier(1).fit(X, y).predict_proba(X), expected, 1e-12)
    # A finite tail_df takes the path through EM. It is tuned in folds, so the prior is given.
    plain = bg.BayesianGaussianClassifier().fit(X, y)
    with_tails = bg.BayesianMixtureClassifier(1, 1e12, prior=plain.prior_, calibrate=False)
    assert_same(with_tails.fit(X, y).predict_proba(X), plain.predict_proba(X), 1e-6)


@pytest.mark.parametrize("missing_fraction", [0, 0.15])
@pytest.mark.slow
def test_planted_components_are_recovered(missing_fraction):
    X, y = sample_clusters(2000)
    model = bg.BayesianMixtureClassifier().fit(insert_missing_values(X, missing_fraction), y)
    order = np.lexsort((-model.component_weight_, model.component_class_))
    assert_same(model.means_[order], CENTERS, 0.2)
    assert_same(model.component_weight_[order], [0.7, 0.3] * 2, 0.05)
    assert_same(model.covariances_, [np.eye(2)] * 4, 0.25)
    assert model.score(*sample_clusters(1000, 1)) > 0.99


@pytest.mark.slow
def test_planted_tails_are_recovered():
    scale, y = np.array([[2, 0.6], [0.6, 1]]), np.zeros(3000, int)
    X = stats.multivariate_t([1, -1], scale, 4).rvs(6000, random_state=0)
    models = [bg.BayesianMixtureClassifier(1, df).fit(X[:3000], y) for df in (2, 4, 12, np.inf)]
    assert np.argmax([model.score_samples(X[3000:]).mean() for model in models]) == 1
    assert_same(models[1].means_[0], [1, -1], 0.08)
    np.testing.assert_allclose(models[1].covariances_[0], 2 * scale, rtol=0.12)


@pytest.mark.parametrize("tail_df", [np.inf, 8])
def test_transformed_density_integrates_to_one_and_matches_samples(tail_df):
    X, y = 100 + np.random.default_rng(0).lognormal(size=(300, 1)), np.arange(300) % 2
    model = bg.BayesianMixtureClassifier(2, tail_df, "asinh", max_em_steps=8).fit(X, y)
    assert model.discriminant_.features.scale.all()
    grid = 100 + np.sinh(np.linspace(-25, 25, 8001)) / 100
    density = np.exp(model.score_samples(grid[:, None]))
    assert trapezoid(density, grid) == pytest.approx(1, abs=1e-3)
    cumulative = np.cumsum(density * np.gradient(grid))
    rows = model.sample(4000, 0)[0][:, 0]
    assert stats.kstest(rows, lambda x: np.interp(x, grid, cumulative)).pvalue > 0.001


@pytest.mark.parametrize(
    "model",
    [
        bg.BayesianMixtureClassifier(2, 5, "asinh", max_em_steps=8),
        pytest.param(bg.AutoGaussianClassifier(), marks=pytest.mark.slow),
    ],
)
def test_weights_class_priors_and_missing_values(model):
    X, y = simulate_gaussian_data()
    X, weight, prior = np.exp(X), np.arange(90) % 3, np.array([0.8, 0.1, 0.1])
    repeated = model.fit(X.repeat(weight, 0), y.repeat(weight)).predict_proba(X)
    assert_same(model.fit(X, y, weight).predict_proba(X), repeated)
    expected = normalize(model.predict_log_proba(X) + np.log(prior / model.class_prior_))
    model = clone(model).set_params(class_prior=prior).fit(X, y, weight)
    assert_same(model.predict_proba(X), expected, 1e-10)
    assert_same(model.predict_proba(np.full((1, 5), np.nan))[0], prior, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_stack_returns_about_the_class_priors_on_noise(seed):
    X, y = np.random.default_rng(seed).normal(size=(800, 8)), np.arange(300) % 4 == 0
    proba = bg.AutoGaussianClassifier().fit(X[:300], y).predict_proba(X[300:])
    assert np.abs(proba[:, 1] - 0.25).mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iris", "wine", "seeds"])
def test_unlabeled_rows_lower_the_error(shared_data, name):
    if name == "seeds":
        X, y = shared_data(name)["X"], np.unique(shared_data(name)["y"], return_inverse=True)[1]
    else:
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    model, gains = bg.BayesianGaussianClassifier(unlabeled_value=-1), []
    for train, test in StratifiedShuffleSplit(10, train_size=0.7, random_state=1).split(X, y):
        labeled, _ = train_test_split(train, train_size=0.1, stratify=y[train], random_state=0)
        baseline = model.fit(X[labeled], y[labeled]).score(X[test], y[test])
        model.fit(X[train], np.where(np.isin(train, labeled), y[train], -1))
        gains.append(model.score(X[test], y[test]) - baseline)
    assert np.mean(gains) > 0


@pytest.mark.parametrize("unlabeled_value", [-1, np.nan])
def test_unlabeled_rows_recover_the_class_means(create_classifier, unlabeled_value):
    y = np.arange(600) % 2
    X = np.random.default_rng(0).normal(size=(600, 3)) + 3 * y[:, None]
    labels = np.where(np.arange(600) < 6, y, unlabeled_value)
    model = create_classifier(unlabeled_value=unlabeled_value).fit(X, labels)
    assert model.classes_.tolist() == [0, 1]
    assert_same(model.means_, [X[y == k].mean(0) for k in (0, 1)], 0.05)
    with pytest.raises(ValueError, match="Row 6 is unlabelled"):
        model.partial_fit(X, labels)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_clusters_along_one_feature_are_found_beside_noise(seed):
    rng = np.random.default_rng(seed)
    cluster, X = rng.integers(4, size=1600), rng.normal(size=(1600, 10))
    X[:, 3] += 6 * cluster
    model = bg.BayesianMixtureClassifier().fit(X[:600], cluster[:600] % 2)
    assert model.score(X[600:], cluster[600:] % 2) > 0.95


def test_unlabeled_rows_keep_the_priors_of_many_overlapping_classes():
    rng, y = np.random.default_rng(1), np.arange(2400) % 12
    X = rng.normal(size=(2400, 2)) + rng.normal(0, 0.4, (12, 2))[y]
    model = bg.BayesianGaussianClassifier(unlabeled_value=-1)
    assert_same(model.fit(X, np.where(np.arange(2400) < 600, y, -1)).class_prior_, 1 / 12, 0.02)


@pytest.mark.parametrize("model", [bg.AutoGaussianClassifier(), bg.BayesianMixtureClassifier()])
def test_units_and_order_do_not_change_the_components(model, wine):
    (X, y), rng = wine, np.random.default_rng(0)
    rows, columns, unit = rng.permutation(len(y)), rng.permutation(13), np.geomspace(1e-3, 1e4, 13)
    expected, moved = model.fit(X, y).predict_proba(X), (X * unit + 7)[:, columns]
    assert_same(model.fit(moved[rows], y[rows]).predict_proba(moved), expected, 1e-5)


@pytest.mark.slow
def test_stack_claims_no_more_than_its_rows_support():
    X, y = sample_clusters(400)
    proba = bg.AutoGaussianClassifier().fit(X, y).predict_proba(CENTERS)
    assert (proba.argmax(1) == [0, 0, 1, 1]).all()
    assert 1e-5 < proba.min() < 1e-3
