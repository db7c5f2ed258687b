"""``bg.loo``, against brute-force refits and new rows."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import clone

import bayesgauss as bg

PRIOR = bg.NIW(mean=0.0, kappa=0.1, df=6.0, scale=20.0)
TARGETS = ["label", "joint"]
CLASSIFIERS = [
    bg.GaussianClassifier(),
    bg.BayesianGaussianClassifier(),
    bg.BayesianMixtureClassifier(random_state=0),
    bg.AutoGaussianClassifier(random_state=0),
]


def simulate_rows(row_count, feature_count=3, shift=1.0, seed=0, correlation=0.7):
    indices = np.arange(feature_count)
    factor = np.linalg.cholesky(correlation ** np.abs(indices[:, None] - indices))
    y = np.arange(row_count) % 2
    noise = np.random.default_rng(seed).normal(size=(row_count, feature_count))
    return 3 * (noise @ factor.T + shift * y[:, None]), y


def score_rows(model, X, y, target):
    scores = model.predict_log_proba(X)[np.arange(len(y)), y]
    return scores + model.score_samples(X) if target == "joint" else scores


def score_by_refitting(model, X, y, target, units):
    totals = []
    for is_held_out in units == np.unique(units)[:, None]:
        refitted = clone(model).fit(X[~is_held_out], y[~is_held_out])
        totals.append(score_rows(refitted, X[is_held_out], y[is_held_out], target).sum())
    return np.array(totals)


def get_estimates(result):
    return [result.elpd, result.se, result.p, result.n_data_points]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_bayesian", [False, True])
def test_loo_equals_refitting_without_each_row(covariance_type, is_bayesian, target):
    X, y = simulate_rows(20)
    model = bg.GaussianClassifier(covariance_type)
    if is_bayesian:
        model = bg.BayesianGaussianClassifier(covariance_type, PRIOR)
    expected = score_by_refitting(model, X, y, target, np.arange(20))
    result = bg.loo(model.fit(X, y), X, y, target)
    np.testing.assert_allclose(result.elpd_i, expected, atol=1e-8)
    in_sample = score_rows(model, X, y, target).sum()
    total = expected.sum()
    np.testing.assert_allclose(
        get_estimates(result), [total, 20**0.5 * expected.std(ddof=1), in_sample - total, 20]
    )
    assert "20 observations, leave-one-out" in str(result)


@pytest.mark.parametrize("target", TARGETS)
def test_categorical_features_and_a_fixed_class_prior_match_refitting(target):
    X, y = simulate_rows(24)
    X = pd.DataFrame(X, columns=list("abc")).assign(level=np.tile(list("uvw"), 8))
    model = bg.BayesianGaussianClassifier(prior=PRIOR, class_prior=[0.8, 0.2])
    expected = score_by_refitting(model, X, y, target, np.arange(24))
    np.testing.assert_allclose(bg.loo(model.fit(X, y), X, y, target).elpd_i, expected, atol=1e-8)


@pytest.mark.parametrize("target", TARGETS)
def test_a_group_is_held_out_together_and_is_one_observation(target):
    (X, y), groups = simulate_rows(40), np.arange(40) // 8
    model = bg.BayesianGaussianClassifier(prior=PRIOR)
    expected = score_by_refitting(model, X, y, target, groups)
    result = bg.loo(model.fit(X, y), X, y, target, groups=groups)
    np.testing.assert_allclose(result.elpd_i, expected)
    assert result.elpd_i["row"].values.tolist() == [0, 8, 16, 24, 32]
    assert result.se == pytest.approx(5**0.5 * expected.std(ddof=1))
    assert bg.loo(model.fit(X, y, groups=groups), X, y, target).n_data_points == 5


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_discrete", [False, True])
def test_a_weight_counts_as_repeated_rows(is_discrete, target):
    (X, y), weight = simulate_rows(60, 2), np.arange(60) % 4
    X = np.sign(X) if is_discrete else X
    repeated = X.repeat(weight, 0), y.repeat(weight)
    model = bg.BayesianGaussianClassifier()
    expected = bg.loo(model.fit(*repeated), *repeated, target)
    actual = bg.loo(model.fit(X, y, weight), X, y, target, sample_weight=weight)
    np.testing.assert_allclose(get_estimates(actual), get_estimates(expected))
    assert actual.n_data_points == (90 if is_discrete else 45)  # chance repeats are independent


@pytest.mark.parametrize("model", CLASSIFIERS, ids=lambda model: type(model).__name__)
def test_fitted_and_loaded_classifiers_match_new_rows(model, tmp_path):
    X, y = simulate_rows(200)
    model = clone(model).fit(X, y)
    bg.save(model, tmp_path / "model.npz")
    for target in TARGETS:
        result = bg.loo(model, X, y, target)
        new_scores = score_rows(model, *simulate_rows(4000, seed=1), target)
        assert abs(result.elpd - 200 * new_scores.mean()) < 3 * result.se
        loaded = bg.loo(bg.load(tmp_path / "model.npz"), X, y, target)
        np.testing.assert_allclose(loaded.elpd_i, result.elpd_i)


@pytest.mark.slow
@pytest.mark.parametrize("model", CLASSIFIERS, ids=lambda model: type(model).__name__)
def test_estimates_are_unbiased_on_pure_noise(model):
    """A chance association moves the estimate and the truth apart, so data sets are averaged."""
    errors = np.empty((10, len(TARGETS)))
    for seed in range(10):
        X, y = simulate_rows(200, shift=0, seed=seed)
        fitted = clone(model).fit(X, y)
        new_rows = simulate_rows(4000, shift=0, seed=100 + seed)
        for index, target in enumerate(TARGETS):
            expected = 200 * score_rows(fitted, *new_rows, target).mean()
            errors[seed, index] = bg.loo(fitted, X, y, target).elpd - expected
    assert (abs(errors.mean(0)) < 3 * stats.sem(errors)).all()


@pytest.mark.parametrize(("shift", "correlation"), [(0.6, 0.7), (0.0, 0.0)])
def test_joint_density_of_wide_rows_is_not_optimistic(shift, correlation):
    X, y = simulate_rows(30, 600, shift, 0, correlation)
    model = bg.BayesianGaussianClassifier().fit(X, y)
    result = bg.loo(model, X, y, "joint")
    new_scores = score_rows(model, *simulate_rows(600, 600, shift, 1, correlation), "joint")
    assert abs(result.elpd - 30 * new_scores.mean()) < 3 * result.se


def test_arviz_ranks_a_stack_first_on_skewed_rows():
    X, y = simulate_rows(200)
    X = np.exp(X / 2)
    models = {type(model).__name__: clone(model).fit(X, y) for model in CLASSIFIERS}
    del models["BayesianMixtureClassifier"]
    for target in TARGETS:
        table = az.compare({name: bg.loo(model, X, y, target) for name, model in models.items()})
        assert table.index[0] == "AutoGaussianClassifier"
        assert (table["elpd_diff"] < -2 * table["dse"])[1:].all()
    labels = az.plot_compare(table).viz["plot"].item().get_yticklabels()
    assert {label.get_text() for label in labels} == set(models)
    plt.close("all")
    with pytest.warns(UserWarning, match="same observed data"):
        az.compare({each: bg.loo(models["GaussianClassifier"], X, y, each) for each in TARGETS})


def test_missing_values_are_marginalized_and_unlabeled_rows_are_not_scored():
    X, y = simulate_rows(200)
    new_X, new_y = simulate_rows(4000, seed=1)
    X[::3, 0] = new_X[::3, 0] = np.nan
    result = bg.loo(model := bg.BayesianGaussianClassifier().fit(X, y), X, y, "joint")
    assert abs(result.elpd - 200 * score_rows(model, new_X, new_y, "joint").mean()) < 3 * result.se
    y[:50] = -1
    model = bg.BayesianGaussianClassifier(unlabeled_value=-1).fit(X, y)
    assert bg.loo(model, X, y, "joint").elpd_i["row"].values.tolist() == list(range(50, 200))


def test_invalid_arguments_raise():
    X, y = simulate_rows(20)
    model = bg.GaussianClassifier("tied").fit(X, y)
    with pytest.raises(ValueError, match="target is 'y'"):
        bg.loo(model, X, y, "y")
    with pytest.raises(ValueError, match="not the rows"):
        bg.loo(model, X + 1, y)
    with pytest.raises(ValueError, match="all training rows"):
        bg.loo(model, X[:10], y[:10], "joint")
    with pytest.raises(ValueError, match="expected at least 2"):
        bg.loo(model, X[:1], y[:1])
    y[7] = 2
    with pytest.raises(ValueError, match="Row 7 has probability 0"):
        bg.loo(model.fit(X, y), X, y)
