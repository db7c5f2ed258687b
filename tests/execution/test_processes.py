"""Imports, threads, forks, memory and the progress bar."""

import io
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from oracles import insert_missing_values, simulate_gaussian_data
from threadpoolctl import threadpool_info, threadpool_limits

import bayesgauss as bg
from bayesgauss.execution import progress, threads
from bayesgauss.inference import memory

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def run_script(script):
    imports = "import os, sys, psutil, numpy as np, bayesgauss as bg\n"
    command = [sys.executable, "-c", imports + textwrap.dedent(script)]
    return subprocess.check_output(command, text=True, timeout=900).split()


def test_small_fits_import_no_heavy_library():
    """Without JAX nothing can be compiled."""
    assert run_script("""
        X, y = np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) % 2
        for name in ("Gaussian", "BayesianGaussian", "BayesianMixture", "AutoGaussian"):
            model = getattr(bg, name + "Classifier")().fit(X, y)
            model.predict_proba(X), model.loo_proba(X, y), model.predict_set(X), model.sample()
        print({"jax", "numpyro", "arviz", "matplotlib", "dask"} & set(sys.modules))
    """) == ["set()"]


def test_discriminant_built_before_importing_jax_is_a_pytree():
    assert run_script("""
        arrays = np.zeros(2), np.zeros((2, 3)), np.ones((2, 3)), np.ones(2)
        discriminant = bg.Discriminant(*arrays, None, np.ones(()), "diag")
        print("jax" in sys.modules)
        import jax
        print(len(jax.tree.leaves(discriminant)))
    """) == ["False", "5"]


@pytest.mark.skipif(sys.version_info < (3, 13), reason="needs PYTHON_CPU_COUNT")
def test_thread_count_follows_python_cpu_count(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "7")
    assert run_script("import bayesgauss.execution.threads as t; print(t.THREAD_COUNT)") == ["7"]


def test_workers_apply_a_per_thread_blas_limit(monkeypatch):
    state = threading.local()

    @contextmanager
    def limit_threads(limits):
        state.limit = limits
        yield
        del state.limit

    controller = SimpleNamespace(limit=limit_threads)
    monkeypatch.setattr(threads, "_get_blas_controller", lambda: controller)
    assert threads.run_tasks(lambda _: vars(state).get("limit"), range(4)) == [1] * 4


def test_default_memory_limit_excludes_what_the_container_uses(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("100000000\n")
    (tmp_path / "memory.current").write_text("90000000\n")
    (tmp_path / "memory.stat").write_text("active_file 10000000\ninactive_file 20000000\n")
    monkeypatch.setattr(memory, "_CGROUP_DIRECTORY", tmp_path)
    memory.validate_memory({("draws", "Use fewer"): 19e6 / 8}, None)
    with pytest.raises(ValueError, match=r"over the limit of 0\.02 GB"):
        memory.validate_memory({("draws", "Use fewer"): 21e6 / 8}, None)


@linux_only
def test_forked_child_compiles_unless_jax_had_started():
    """This fails if JAX changes how it guards ``jax_num_cpu_devices``."""
    assert run_script("""
        import jax, signal
        from bayesgauss.backend.compilation import Kernel, can_compile, run_on_device
        jax.config.update("jax_num_cpu_devices", 2)
        for _ in range(2):
            if not os.fork():
                signal.alarm(120)
                os._exit(int(run_on_device(Kernel(abs), -7)) if can_compile() else 0)
            print(os.waitstatus_to_exitcode(os.wait()[1]), len(jax.devices("cpu")))
    """) == ["7", "2", "0", "2"]


def test_concurrent_fits_leave_blas_limits_intact():
    X, y = simulate_gaussian_data(300, 20)

    def fit_model(_=None):
        return bg.BayesianGaussianClassifier().fit(X, y)

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
        expected = threadpool_info()
        results = pool.map(fit_model, range(6))
        fit_model()
        assert len(list(results)) == 6
        assert threadpool_info() == expected


@linux_only
@pytest.mark.slow
def test_prediction_in_a_forked_worker():
    assert run_script("""
        import signal
        X, y = np.random.default_rng(0).normal(size=(400_000, 4)), np.arange(400_000) % 2
        model = bg.GaussianClassifier().fit(X, y)
        expected = model.predict_proba(X)
        if not os.fork():
            signal.alarm(120)
            os._exit(int(not np.allclose(model.predict_proba(X), expected)))
        print("jax" in sys.modules, os.wait()[1])
    """) == ["True", "0"]


@linux_only
@pytest.mark.slow
def test_many_shapes_leave_memory_and_memory_maps_bounded():
    *usage, compile_count = run_script("""
        from bayesgauss.backend import compilation
        from bayesgauss.execution import executors
        executors.MIN_COMPILED_ROWS, rng = 2000, np.random.default_rng(0)
        for index in range(850):
            is_large = index % 10 == 0
            X = rng.normal(size=(2000 if is_large else 200 + index, 2 + index % 7))
            labels = np.arange(len(X)) % (2 + index // 70)
            bg.GaussianClassifier().fit(X, labels).predict_proba(X)
            if index in (699, 849):  # the cache of programs is full at both
                print(psutil.Process().memory_info().rss, len(open("/proc/self/maps").readlines()))
        print(compilation.compile_kernel.cache_info().misses)
    """)
    memory, map_count, final_memory, final_map_count = map(int, usage)
    assert int(compile_count) == 85
    assert final_memory - memory < 40e6
    assert final_map_count - map_count < 150


@linux_only
@pytest.mark.slow
def test_ten_thousand_classes_fit_in_500_megabytes():
    [peak] = run_script("""
        rng, y = np.random.default_rng(0), np.arange(50_000) % 10_000
        X = 3 * rng.normal(size=(10_000, 10))[y] + rng.normal(size=(50_000, 10))
        bg.BayesianGaussianClassifier().fit(X, y).predict(X[:1000])
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """)
    assert int(peak) * 1024 < 500e6


@pytest.mark.parametrize(
    ("is_terminal", "delay", "is_shown"), [(True, 0, True), (True, 600, False), (False, 0, False)]
)
def test_progress_bar_appears_in_long_fits_on_a_terminal(monkeypatch, is_terminal, delay, is_shown):
    stream, (X, y) = io.StringIO(), simulate_gaussian_data()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    bg.GaussianClassifier().fit(insert_missing_values(X, 0.1), y)
    assert ("EM:" in stream.getvalue()) == is_shown
    assert list(progress.track_progress(range(5), "Items")) == [0, 1, 2, 3, 4]
