"""Classifiers exported with ``jax.export``, and run where bayesgauss cannot be imported."""

import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

import bayesgauss as bg

SERVER = """
import pathlib, sys
sys.modules["bayesgauss"] = None  # makes every import of it raise
import jax, numpy as np

jax.config.update("jax_enable_x64", True)
for path in pathlib.Path().glob("*.jax"):
    exported, X = jax.export.deserialize(path.read_bytes()), np.load(path.with_suffix(".X.npy"))
    batches = [exported.call(batch) for batch in (X[:1], X[1:])]
    np.save(path.with_suffix(".npy"), np.concatenate(batches))
"""
COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")


def export_classifier(model, max_missing=0, dtype="float64", **options):
    function = jax.jit(partial(bg.predict_proba, model.discriminant_, max_missing=max_missing))
    shape = jax.export.symbolic_shape(f"rows, {model.n_features_in_}")
    with jax.enable_x64(dtype == "float64"):
        return jax.export.export(function, **options)(jax.ShapeDtypeStruct(shape, dtype))


def create_numeric_case(model, max_missing=0):
    X, y = load_iris(return_X_y=True)
    model.fit(X, y)
    X[5] = 1e6
    X[::3, 1 : 1 + max_missing] = np.nan
    return export_classifier(model, max_missing), X, model.predict_proba(X)


def create_mixed_case(model):
    X, y = load_iris(return_X_y=True, as_frame=True)
    X = X.assign(skewed=np.exp(3 * X.iloc[:, 1]), site=["north", "south", None] * 50)
    model.fit(X, y)
    X.iloc[::4, 0], X.loc[1, "site"] = np.nan, "unseen"
    codes = X.assign(site=pd.Index(model.categories_[0]).get_indexer(X["site"]))
    return export_classifier(model, 1), codes.to_numpy(float), model.predict_proba(X)


def create_low_rank_case(max_missing):
    rng, y = np.random.default_rng(0), np.arange(520) % 128
    X = rng.normal(size=(520, 128)) + 0.3 * rng.normal(size=(128, 128))[y]
    model = bg.BayesianGaussianClassifier().fit(X[:512], y[:512])
    assert model.discriminant_.correction is not None
    X[::3, :max_missing] = np.nan
    return export_classifier(model, max_missing), X[512:], model.predict_proba(X[512:])


def assert_server_agrees(cases, directory):
    for name, (exported, X, _) in cases.items():
        (directory / f"{name}.jax").write_bytes(exported.serialize())
        np.save(directory / f"{name}.X.npy", X)
    subprocess.run([sys.executable, "-c", SERVER], cwd=directory, check=True)
    for name, (_, _, expected) in cases.items():
        actual = np.load(directory / f"{name}.npy")
        np.testing.assert_allclose(actual, expected, 0, 1e-10, equal_nan=False, err_msg=name)


@pytest.mark.slow
def test_mixture_runs_without_bayesgauss(tmp_path):
    model = bg.BayesianMixtureClassifier(tail_df=5, feature_transform="asinh", max_em_steps=3)
    assert_server_agrees({"mixture": create_mixed_case(model)}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("max_missing", [0, 2])
def test_every_covariance_form_runs_without_bayesgauss(tmp_path, max_missing):
    cases = {"low-rank": create_low_rank_case(max_missing)}
    for name in COVARIANCE_TYPES:
        bayesian = bg.BayesianGaussianClassifier(name, calibrate=True)
        cases[f"ml-{name}"] = create_numeric_case(bg.GaussianClassifier(name), max_missing)
        cases[f"bayesian-{name}"] = create_numeric_case(bayesian, max_missing)
    assert_server_agrees(cases, tmp_path)


@pytest.mark.slow
def test_stack_and_categorical_codes_run_without_bayesgauss(tmp_path):
    cases = {
        "stack": create_numeric_case(bg.AutoGaussianClassifier()),
        "mixed-stack": create_mixed_case(bg.AutoGaussianClassifier()),
        "mixed-tied": create_mixed_case(bg.GaussianClassifier("tied")),
    }
    assert_server_agrees(cases, tmp_path)


def test_float32_export_for_several_platforms():
    X, y = load_iris(return_X_y=True)
    model = bg.BayesianGaussianClassifier().fit(X, y)
    exported = export_classifier(model, dtype="float32", platforms=("cpu", "cuda", "tpu"))
    actual = jax.export.deserialize(exported.serialize()).call(X.astype("float32"))
    np.testing.assert_allclose(actual, model.predict_proba(X), rtol=0, atol=1e-5)
