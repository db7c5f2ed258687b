"""``uncertainty`` of fitted classifiers, against drawn matrices, refits and a known truth."""

import numpy as np
import pandas as pd
import pytest
from oracles import assert_same, insert_missing_values, simulate_gaussian_data
from scipy import special, stats

import bayesgauss as bg
from bayesgauss.inference.draw_summaries import shift_draws

CLASSIFIERS = [
    bg.GaussianClassifier,
    bg.BayesianGaussianClassifier,
    bg.BayesianMixtureClassifier,
    bg.AutoGaussianClassifier,
]


def assert_same_distribution(actual, expected):
    """Compare each row's and class's draws by Kolmogorov and Smirnov's test."""
    p_values = stats.ks_2samp(actual, expected, axis=0, method="asymp").pvalue
    assert p_values.min() > 0.01 / p_values.size


def draw_probabilities(model, X, **options):
    draws = bg.uncertainty(model, X, per_draw=True, **options)["draw_probability"].values
    return draws.reshape(-1, *draws.shape[2:]).round(9)


@pytest.mark.parametrize("feature_count", [2, 24])
def test_scalar_draws_follow_the_drawn_matrices(covariance_type, feature_count):
    X, y = simulate_gaussian_data(46, feature_count)
    model = bg.BayesianGaussianClassifier(covariance_type).fit(X[6:], y[6:])
    rows = np.r_[X[:3], insert_missing_values(X[3:6], 0.4), np.full((1, feature_count), np.nan)]
    posterior = model.sample_posterior(random_state=1)
    assert_same_distribution(
        draw_probabilities(model, rows, draws=4000), draw_probabilities(posterior, rows)
    )


def test_low_rank_form_and_levels_follow_the_drawn_matrices():
    X, y = simulate_gaussian_data(33, 110, 2)
    frame = pd.DataFrame(X).rename(columns=str).assign(site=np.array(["a", "b"])[np.arange(33) % 2])
    model = bg.BayesianGaussianClassifier().fit(frame[3:], y[3:])
    assert model.discriminant_.correction is not None
    rows = frame[:3].mask(np.arange(111) < np.array([[0], [60], [108]]))
    posterior = model.sample_posterior(chains=1, random_state=1)
    assert_same_distribution(draw_probabilities(model, rows), draw_probabilities(posterior, rows))


def test_bootstrap_follows_refits_to_simulated_rows(covariance_type):
    X, y = simulate_gaussian_data(40, 3, 2)
    model = bg.GaussianClassifier(covariance_type, class_prior=[0.5, 0.5]).fit(X, y)
    pool, labels = model.sample(30_000, random_state=0)
    parts = [pool[labels == k][: 400 * n].reshape(400, n, 3) for k, n in enumerate(np.bincount(y))]
    refit = bg.GaussianClassifier(covariance_type, class_prior=[0.5, 0.5])
    rows = insert_missing_values(X[:5], 0.2)
    expected = [refit.fit(each, np.sort(y)).predict_proba(rows) for each in np.hstack(parts)]
    assert_same_distribution(draw_probabilities(model, rows, draws=400), np.round(expected, 9))
    assert bg.uncertainty(model, rows).interval == "bootstrap confidence"


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_loaded_model_gives_each_row_the_same_result_in_any_batch(classifier, tmp_path):
    X, y = simulate_gaussian_data(150, 3)
    frame = pd.DataFrame(insert_missing_values(np.exp(X), 0.1), columns=["a", "b", "c"])
    frame = frame.assign(site=np.array(["x", "y", None])[np.arange(150) % 3], constant=1.0)
    model = classifier().fit(frame, y)
    frame.iloc[0, 0] = 1e160
    result = bg.uncertainty(model, frame[:30])
    assert all(np.isfinite(values).all() for values in result.values())
    assert_same(result["probability"], model.predict_proba(frame[:30]), 1e-12)
    bg.save(model, tmp_path / "model.bg")
    actual = bg.uncertainty(bg.load(tmp_path / "model.bg"), frame[10:13])
    assert_same(actual["lower"], result["lower"][10:13], 1e-7)
    assert bg.uncertainty(model, frame[:0]).sizes == {"row": 0, "class": 3}


@pytest.mark.parametrize("feature_count", [4, 60])
def test_draws_of_a_calibrated_model_average_to_its_probability(feature_count):
    X, y = simulate_gaussian_data(200, feature_count)
    X = np.exp(X)
    calibrated = bg.BayesianGaussianClassifier(calibrate=True).fit(X[:150], y[:150])
    stack = bg.AutoGaussianClassifier().fit(X[:150], y[:150])
    posterior = calibrated.sample_posterior(draws=200, chains=1, random_state=0)
    for source, model in ((calibrated, calibrated), (posterior, calibrated), (stack, stack)):
        result = bg.uncertainty(source, X[150:])
        assert_same(result["mean_probability"], model.predict_proba(X[150:]), 0.002)


def test_intervals_narrow_as_rows_are_added():
    X, y = simulate_gaussian_data(3100, 4)
    for classifier in (bg.GaussianClassifier, bg.BayesianGaussianClassifier):
        results = [bg.uncertainty(classifier().fit(X[:n], y[:n]), X[3000:]) for n in (120, 3000)]
        few, many = ((each["upper"] - each["lower"]).mean() for each in results)
        assert many / few == pytest.approx(0.2, abs=0.08)  # one over the root of 25


def simulate_training_rows(condition, rng):
    """Return the arguments of fit for unit Gaussians at 0 and 0.8, in four features."""
    y = np.arange(200) % 2
    noise = rng.normal(size=(200, 4))
    if condition == "groups":
        groups = np.arange(200) % 20
        X = 0.8 * y[:, None] + 0.8 * rng.normal(size=(20, 4))[groups] + 0.6 * noise
        return X, y, None, groups
    X = 0.8 * y[:, None] + noise
    if condition == "missing":
        return insert_missing_values(X, 0.4, rng.integers(2**31)), y
    return (X, np.where(np.arange(200) < 40, y, -1)) if condition == "unlabeled" else (X, y)


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["complete", "missing", "groups", "unlabeled"])
@pytest.mark.parametrize("classifier", [bg.BayesianGaussianClassifier, bg.AutoGaussianClassifier])
def test_intervals_cover_the_true_probability(classifier, condition):
    rng = np.random.default_rng(0)
    coverage = []
    for _ in range(12):
        model = classifier(unlabeled_value=-1).fit(*simulate_training_rows(condition, rng))
        X_new = rng.normal(size=(60, 4)) + 0.8 * (np.arange(60) % 2)[:, None]
        truth = special.expit(0.8 * (X_new - 0.4).sum(1))
        result = bg.uncertainty(model, X_new).isel({"class": 1})
        coverage.append(
            np.mean((result["lower"] - 0.01 < truth) & (truth < result["upper"] + 0.01))
        )
    assert np.mean(coverage) > (0.8 if condition == "groups" else 0.85)


def test_posterior_of_grouped_rows_agrees_with_its_classifier():
    X, y, _, groups = simulate_training_rows("groups", np.random.default_rng(0))
    model = bg.BayesianGaussianClassifier().fit(X, y, groups=groups)
    posterior = model.sample_posterior(random_state=1)
    assert_same_distribution(draw_probabilities(model, X[:5]), draw_probabilities(posterior, X[:5]))


def test_invalid_arguments_raise(iris):
    model = bg.BayesianGaussianClassifier().fit(*iris)
    with pytest.raises(ValueError, match="draws"):
        bg.uncertainty(model, iris[0], draws=1)
    with pytest.raises(ValueError, match="draws is for a classifier"):
        bg.uncertainty(model.sample_posterior(draws=5), iris[0], draws=5)
    with pytest.raises(ValueError, match="infinite in row 0"):
        bg.uncertainty(model, [[np.inf, 1, 1, 1]])
    with pytest.raises(ValueError, match="not fitted"):
        bg.uncertainty(bg.GaussianClassifier(), iris[0])


@pytest.mark.parametrize("spread", [0.1, 30, 3000])
@pytest.mark.parametrize("class_count", [2, 30])
def test_shift_reaches_any_probabilities_from_any_spread(class_count, spread):
    rng = np.random.default_rng(0)
    scores = spread * (
        rng.normal(size=(class_count, 8, 1000)) + 5 * rng.normal(size=(class_count, 8, 1))
    )
    proba = rng.dirichlet(np.full(class_count, 0.1), 8).T
    assert_same(special.softmax(shift_draws(scores, proba), 0).mean(2), proba, 0.003)
