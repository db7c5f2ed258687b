"""Streams in the low-rank form, models derived from loaded ones, and what a pickle discloses."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import bayesgauss as bg
from bayesgauss.fitting import mixture
from bayesgauss.fitting.summaries import summary


def test_low_rank_model_takes_a_batch_of_one_class():
    rng, y = np.random.default_rng(0), np.arange(2400) % 800
    means = rng.normal(size=(800, 360))  # the dense form is past the size limit
    model = bg.BayesianGaussianClassifier().fit(means[y] + rng.normal(size=(2400, 360)), y)
    model.partial_fit(means[[7, 7]] + rng.normal(size=(2, 360)), [7, 7])
    assert model.class_count_[7] == 5
    assert model.score(means[:50], np.arange(50)) == 1


def test_low_rank_factor_holds_no_centered_row():
    X, y = np.random.default_rng(0).normal(size=(20, 200)), np.arange(20) % 2
    factor = bg.BayesianGaussianClassifier().fit(X, y).fit_result_.summary.statistics.factor[0]
    centered = X[y == 0] - X[y == 0].mean(0)
    np.testing.assert_allclose(factor.T @ factor, centered.T @ centered, atol=1e-10)
    assert np.abs(np.corrcoef(factor, centered)[: len(factor), len(factor) :]).max() < 0.95


def test_no_component_has_fewer_than_ten_rows():
    X, y = np.random.default_rng(0).normal(size=(300, 2)), np.arange(300) % 2
    X[y == 1] += np.sign(X[y == 1])
    X[:2] = 20  # EM would give these outliers a component each
    for model in (bg.AutoGaussianClassifier(), bg.BayesianMixtureClassifier(12)):
        members = model.fit(X, y).fit_result_.model.members
        assert max(len(member.statistics.count) for member in members) > 2
        assert min(member.statistics.count.min() for member in members) >= 10 - 1e-6


def test_copies_and_files_decide_as_the_original_does(wine, tmp_path):
    (X, y), prior = wine, [0.05, 0.15, 0.8]
    model = bg.BayesianGaussianClassifier("diag").fit(X[:, :2], y)
    bg.save(model, tmp_path / "model.bg")
    for by_class in (True, False):
        actual, expected = (
            each.with_class_prior(prior).predict_set(X[:, :2], by_class=by_class)
            for each in (bg.load(tmp_path / "model.bg"), model)
        )
        assert (actual == expected).all()
    actual, expected = (x.posterior_mode().summary() for x in (copy.deepcopy(model), model))
    assert actual.confusion_matrix.equals(expected.confusion_matrix)


def test_stream_saved_between_classes_still_decides_for_all_of_them():
    rng, y = np.random.default_rng(0), np.arange(3000) % 3
    X, model = rng.normal(size=(3000, 2)) + 2 * y[:, None], bg.BayesianGaussianClassifier()
    for label in range(3):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[label:900:3], y[label:900:3])))
    is_new = (np.arange(3000) >= 900) & ((y == 0) | (np.arange(3000) < 1600))
    expected = np.bincount(y[is_new]) / is_new.sum()
    np.testing.assert_allclose(model.estimate_class_prior(X[is_new]), expected, atol=0.05)
    is_covered = model.predict_set(X[900:])[np.arange(2100), y[900:]]
    assert (np.bincount(y[900:], is_covered) / 700 > 0.85).all()


def test_model_derived_from_a_loaded_one_does_not_reuse_its_predictions(iris):
    loaded = pickle.loads(pickle.dumps(bg.BayesianGaussianClassifier().fit(*iris)))
    assert loaded.with_class_prior([0.2, 0.3, 0.5]).predict_set(iris[0]).any()
    with pytest.raises(ValueError, match="Fit it again"):
        loaded.posterior_mode().predict_set(iris[0])
    assert "Wilks" in str(loaded.posterior_mode().summary())


def test_mixture_uses_the_rows_beyond_its_sample(monkeypatch):
    monkeypatch.setattr(summary, "get_sample_size", lambda *_: 300)
    monkeypatch.setattr(mixture, "split_rows", lambda *_: [slice(0, 1500), slice(1500, None)])
    rng, y = np.random.default_rng(0), np.repeat([0, 1], 2000)
    X = rng.normal(size=(4000, 2)) + np.c_[8 * (np.arange(4000) % 2), 8 * y]
    model = bg.BayesianMixtureClassifier().fit(X, y)
    expected = [X[y == k][index::2].mean(0) for k in (0, 1) for index in (0, 1)]
    order = np.lexsort((model.means_[:, 0], model.component_class_))
    np.testing.assert_allclose(model.means_[order], expected, atol=0.01)


@pytest.mark.slow
def test_prior_is_a_pytree_if_jax_is_imported_after_a_fit():
    script = (
        "import bayesgauss as bg; bg.GaussianClassifier().fit([[0], [1]], [0, 1]); import jax\n"
        "print(jax.jit(lambda prior: prior.kappa)(bg.NIW(0.0, 2.0, 3.0, 1.0)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "2.0"
