"""Streams in the low-rank form, models derived from loaded ones, and what a pickle discloses."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import bayesgauss as bg
from bayesgauss.fitting import mixture, summary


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


def test_stack_has_no_component_of_one_or_two_rows():
    X, y = np.random.default_rng(0).normal(size=(300, 2)), np.arange(300) % 2
    X[y == 1] += np.sign(X[y == 1])
    members = bg.AutoGaussianClassifier().fit(X, y).fit_result_.model.members
    assert max(len(member.statistics.count) for member in members) > 20
    assert min(member.statistics.count.min() for member in members if not member.tail_df) >= 3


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
