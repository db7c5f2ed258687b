"""Each executor against the plain one-row formula."""

import os

import jax
import numpy as np
import pytest
from oracles import assert_same, compute_logits_by_row, normalize, simulate_gaussian_data

import bayesgauss as bg
from bayesgauss.backend.compilation import Kernel, compile_kernel, get_signature
from bayesgauss.execution import executors
from bayesgauss.fitting.summaries import accumulate
from bayesgauss.model import prediction

X, y = simulate_gaussian_data()


@pytest.fixture(params=["eager", "chunked", "device"])
def predict_on_executor(request, monkeypatch):
    """Return a function that calls a prediction method on one executor, however few the rows."""

    def predict(method, rows):
        used, estimate_cost = [], prediction.estimate_cost

        def select_executor(X, row_count, cost):
            # The fallback path has no tiles, and is never chunked.
            used.append(request.param if cost.tile_rows or request.param == "device" else "eager")
            return used[-1]

        with monkeypatch.context() as patch, jax.enable_x64(True):
            patch.setattr(executors, "select_executor", select_executor)
            patch.setattr(
                prediction,
                "estimate_cost",
                lambda model: estimate_cost(model)._replace(tile_rows=32),
            )
            result = np.asarray(method(jax.device_put(rows) if request.param == "device" else rows))
        assert used[0] == request.param
        return result

    return predict


def assert_matches_formula(predict_on_executor, model, rows):
    expected = normalize(compute_logits_by_row(model.discriminant_, rows))
    assert_same(predict_on_executor(model.predict_proba, rows), expected, 1e-12)


def test_single_gaussians(predict_on_executor, create_classifier):
    assert_matches_formula(predict_on_executor, create_classifier().fit(X, y), X[:40])


def test_low_rank_form(predict_on_executor, monkeypatch):
    monkeypatch.setattr(accumulate, "MIN_LOW_RANK_ENTRIES", 1)
    rows = np.random.default_rng(0).normal(size=(60, 24))
    model = bg.BayesianGaussianClassifier().fit(rows[:20], np.arange(20) % 4)
    assert model.discriminant_.correction is not None
    assert_matches_formula(predict_on_executor, model, rows[20:])


@pytest.fixture(scope="module", params=["mixture", "stack"])
def flexible_model(request):
    rows, labels = simulate_gaussian_data(200)
    model = bg.BayesianMixtureClassifier(2, 5, "asinh", max_em_steps=4)
    return (model if request.param == "mixture" else bg.AutoGaussianClassifier()).fit(
        np.exp(rows / 2), labels
    )


@pytest.mark.slow
def test_mixture_and_stack(predict_on_executor, flexible_model):
    assert_matches_formula(predict_on_executor, flexible_model, np.exp(X[:40] / 2))


@pytest.mark.slow
def test_missing_values(predict_on_executor, create_classifier):
    rows = np.where(np.eye(40, 5), np.nan, X[:40])
    assert_matches_formula(predict_on_executor, create_classifier().fit(X, y), rows)


def test_compiled_chunks_run_inside_a_trace_without_rank_promotion():
    model = bg.GaussianClassifier().fit(X, y)
    rows = np.resize(X, (executors.MIN_COMPILED_ROWS, X.shape[1]))
    expected = normalize(compute_logits_by_row(model.discriminant_, X))
    with jax.numpy_rank_promotion("raise"):
        traced = jax.jit(lambda scale: scale * model.predict_proba(rows))(1.0)
    assert_same(np.asarray(traced)[: len(X)], expected, 1e-6)
    assert_same(model.predict_proba(rows)[: len(X)], expected, 1e-12)  # no tracer was cached


@pytest.mark.skipif(
    getattr(os, "process_cpu_count", os.cpu_count)() < 2, reason="XLA divides loops among cores"
)
def test_xla_does_not_divide_the_loops_of_a_chunk():
    """XLA ignores an unknown pass name, so this fails if it renames the pass."""
    rows = np.ones((4096, 1024), np.float32)
    default = jax.jit(jax.numpy.sin).lower(rows).compile()
    chunked = compile_kernel(Kernel(jax.numpy.sin), get_signature(rows), chunked=True)
    marker = '"outer_dimension_partitions":["'
    assert marker in default.as_text()
    assert marker not in chunked.as_text()


def test_executor_is_chosen_by_type_and_shape():
    cost, row_count = executors.RowCost(1, tile_rows=128), executors.MIN_COMPILED_ROWS
    assert executors.select_executor(X, 90, cost) == "eager"
    assert executors.select_executor(X, 100 * row_count, cost) == "chunked"
    assert executors.select_executor(jax.device_put(X), 90, cost) == "device"


@pytest.mark.slow
def test_batch_sizes_share_compilations(caplog, monkeypatch):
    monkeypatch.setattr(executors, "MIN_COMPILED_ROWS", 1)
    rows = np.random.default_rng(0).normal(size=(4096, 23))
    model = bg.GaussianClassifier().fit(rows, np.arange(4096) % 7)
    with jax.log_compiles():
        for size in [*range(1, 21), *range(21, 4096, 97)]:
            model.predict_proba(rows[:size])
    assert 1 <= sum("Compiling" in message for message in caplog.messages) <= 6
