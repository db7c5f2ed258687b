"""Time bayesgauss beside its peers on the same rows, and check that the results agree.

Needs the `benchmark` extra, and `pip install --no-deps pomegranate`. Times are in ms unless
labelled. A column "× name" is that peer's time over ours, so higher is better.
"""

import argparse
import copy
import itertools
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from real_data import create_general_peers, create_grid_searched_qda, load_datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from timing import BUDGET_SECONDS, print_ratios, print_table, run_sections, time_call, time_calls

import bayesgauss as bg

type Shape = tuple[int, int, int]  # rows, features, classes

CLASSIFIERS = {"ML": bg.GaussianClassifier, "Bayesian": bg.BayesianGaussianClassifier}
LARGE_ROW_COUNT = 10_000
WIDE_FEATURE_COUNT = 256
# The lower and upper bounds of each stratum of shapes.
SMALL_SHAPES = (1, 2, 2), (LARGE_ROW_COUNT, 784, 100)
NARROW_SHAPES = (LARGE_ROW_COUNT, 2, 2), (1_000_000, 24, 100)
MEDIUM_SHAPES = (LARGE_ROW_COUNT, 24, 2), (1_000_000, WIDE_FEATURE_COUNT, 100)
WIDE_SHAPES = (LARGE_ROW_COUNT, WIDE_FEATURE_COUNT, 2), (1_000_000, 784, 100)
STRATA = (SMALL_SHAPES, NARROW_SHAPES, WIDE_SHAPES, SMALL_SHAPES, MEDIUM_SHAPES)
TOLERANCES = {"float64": 1e-9, "float32": 2e-3}


def draw_shapes(seed: int, shape_count: int, shapes: list[Shape] | None, **_) -> list[Shape]:
    """Return the given ``shapes``, or else log-uniform draws from each of ``STRATA`` in turn."""
    if shapes:
        return list(map(tuple, shapes))
    rng, shapes = np.random.default_rng(seed), []
    while len(shapes) < shape_count:
        bounds = np.log(STRATA[len(shapes) % len(STRATA)])
        N, D, K = np.exp(rng.uniform(*bounds)).round().astype(int).tolist()
        # These limits keep the slowest peer's call to a few seconds.
        if N * D**2 * K < 3e10 and N * D * K < 2e8 and N * K < 1e7 and D**3 * K < 2e9:
            shapes.append((N, D, K))
    return sorted(shapes)


def simulate_data(row_count: int, feature_count: int, class_count: int, seed: int = 0):
    """Return overlapping, correlated classes of equal size. ``seed`` changes only the rows."""
    rng = np.random.default_rng(0)
    means = rng.normal(size=(class_count, feature_count)) * 2 / feature_count**0.5
    scales = rng.uniform(0.9, 1.1, (class_count, feature_count))
    rng = np.random.default_rng(seed + 1)
    y = rng.permutation(row_count) % class_count
    noise = rng.normal(size=(row_count, feature_count)) + 0.5 * rng.normal(size=(row_count, 1))
    return means[y] + noise * scales[y], y


def simulate_training_data(feature_count: int, class_count: int, min_row_count: int = 0):
    """Return enough rows for full-rank class covariances, which the peers require."""
    row_count = max(min_row_count, class_count * (3 * feature_count + 20))
    return simulate_data(row_count, feature_count, class_count, seed=1)


def assert_close(actual, expected, tolerance: float = TOLERANCES["float64"]) -> None:
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def create_onnx_predictor(qda, X):
    """Return a function that scores ``X`` with ``qda`` in ONNX Runtime."""
    import onnxruntime
    from sklearn import linear_model

    # skl2onnx 1.20 imports two classes that scikit-learn 1.10 does not have.
    for name in ("PassiveAggressiveClassifier", "PassiveAggressiveRegressor"):
        vars(linear_model).setdefault(name, type(name, (), {}))
    from skl2onnx import to_onnx

    graph = to_onnx(qda, X[:1], options={"zipmap": False}).SerializeToString()
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    return lambda: session.run(["probabilities"], {"X": X})[0]


def fit_pomegranate(X, y, class_count: int):
    """Return a classifier that computes in float32, whatever the dtype of ``X``."""
    # pomegranate imports apricot for k-means initialisation alone. That needs Numba, which does
    # not support NumPy 2.6.
    if "apricot" not in sys.modules:
        sys.modules["apricot"] = mock.Mock()
    import torch
    from pomegranate.bayes_classifier import BayesClassifier
    from pomegranate.distributions import Normal

    classifier = BayesClassifier([Normal() for _ in range(class_count)])
    return classifier.fit(torch.from_numpy(X), torch.from_numpy(y))


def create_peer_predictors(X_train, y_train, class_count: int, X):
    import torch

    qda = QuadraticDiscriminantAnalysis().fit(X_train, y_train)
    pomegranate = fit_pomegranate(X_train, y_train, class_count)
    peers = {
        "sklearn": partial(qda.predict_proba, X),
        "onnx": create_onnx_predictor(qda, X),
        "pomegranate": lambda: pomegranate.predict_proba(torch.from_numpy(X)).numpy(),
    }
    if X.dtype == np.float64:
        double = copy.deepcopy(pomegranate).double()
        peers["pomegranate, float64"] = lambda: double.predict_proba(torch.from_numpy(X)).numpy()
    return peers


def measure_peak_flops(dtype: str) -> float:
    """Return the FLOP/s of a large matrix product, in the faster of NumPy and JAX."""
    size = 2048
    matrix, multiply = np.ones((size, size), dtype), jax.jit(lambda a, b: a @ b)
    with jax.enable_x64(True):
        device_matrix = jax.device_put(matrix)
        calls = {
            "jax": lambda: multiply(device_matrix, device_matrix).block_until_ready(),
            "numpy": lambda: matrix @ matrix,
        }
        return 2 * size**3 / (time_calls(calls)["warm"].min() / 1e3)


def benchmark_startup(**_):
    def create_command(import_statement, statement):
        script = (
            f"{import_statement}\nfrom sklearn.datasets import load_wine\n"
            f"X, y = load_wine(return_X_y=True)\n{statement}"
        )
        return partial(subprocess.run, [sys.executable, "-c", script], check=True)

    statements = {
        name: f"bg.{estimator_class.__name__}().fit(X, y).predict_proba(X)"
        for name, estimator_class in CLASSIFIERS.items()
    } | {"compare": "bg.compare(X, y)"}
    calls = {name: create_command("import bayesgauss as bg", s) for name, s in statements.items()}
    calls["sklearn"] = create_command(
        "from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis",
        "QuadraticDiscriminantAnalysis().fit(X, y).predict_proba(X)",
    )
    times = time_calls(calls, budget_seconds=4)["warm"]
    rows = {name: {"ms": ms, "over sklearn": ms / times["sklearn"]} for name, ms in times.items()}
    print_table("A fresh process that imports, fits wine and predicts (lower is better)", rows)


def benchmark_fit_bayesian(data, **_):
    rows = {}
    for name, (X, y) in load_datasets(data).items():
        ours = time_calls({"fit": partial(bg.BayesianGaussianClassifier().fit, X, y)}).loc["fit"]
        with warnings.catch_warnings(action="ignore"):
            search = partial(create_grid_searched_qda().fit, X, y)
            grid_seconds = time_call(search)[0]
            if grid_seconds < BUDGET_SECONDS:  # warm-up is negligible in a longer search
                grid_seconds = min(grid_seconds, time_call(search)[0])
        rows[name] = {
            "first": ours["first"],
            "later": ours["warm"],
            "grid": 1e3 * grid_seconds,
            "× grid, first": 1e3 * grid_seconds / ours["first"],
            "× grid, later": 1e3 * grid_seconds / ours["warm"],
        }
    print_table("Bayesian fit, against a grid search over QDA's shrinkage", rows)


def time_predict_full(shape: Shape, dtype: str, peak_flops: float) -> dict[str, float]:
    N, D, K = shape
    X_train, y_train = simulate_training_data(D, K)
    X_train, X = X_train.astype(dtype), simulate_data(*shape)[0].astype(dtype)
    calls = {
        name: partial(estimator_class(dtype=dtype).fit(X_train, y_train).predict_proba, X)
        for name, estimator_class in CLASSIFIERS.items()
    }
    peers = create_peer_predictors(X_train, y_train, K, X)
    timings = time_calls(calls | peers)
    for name in peers:
        # pomegranate estimates its parameters in float32, whatever the dtype of X.
        tolerance = TOLERANCES["float32" if name.startswith("pomegranate") else dtype]
        assert_close(timings["result"]["ML"], timings["result"][name], tolerance)
    times = timings["warm"]
    limit_ms = 1e3 * N * D**2 * K / peak_flops  # a triangular product takes D² FLOPs per row
    equal_peers = [name for name in peers if name != "pomegranate" or dtype == "float32"]
    return (
        times.to_dict()
        | {f"first, {name}": timings["first"][name] for name in calls}
        | {f"× fastest, {name}": times[list(peers)].min() / times[name] for name in calls}
        | {f"× same dtype, {name}": times[equal_peers].min() / times[name] for name in calls}
        | {f"limit fraction, {name}": limit_ms / times[name] for name in calls}
    )


def benchmark_predict_full(**options):
    shapes = draw_shapes(**options)
    is_large, is_wide = (np.array(shapes)[:, :2] >= (LARGE_ROW_COUNT, WIDE_FEATURE_COUNT)).T
    for dtype in TOLERANCES:
        peak_flops = measure_peak_flops(dtype)
        table = print_table(
            f"Full predict_proba, {dtype} (matrix-product peak {peak_flops / 1e9:.0f} GFLOP/s)",
            {shape: time_predict_full(shape, dtype, peak_flops) for shape in shapes},
        )
        subset_name = f"from {LARGE_ROW_COUNT:,} rows"
        print_ratios(table[is_large].filter(like="×"), subset_name)
        print_ratios(
            table[is_large & is_wide].filter(like="limit fraction"),
            f"{subset_name} and {WIDE_FEATURE_COUNT} features",
        )


def benchmark_fit_ml(**options):
    rows = {}
    for N, D, K in draw_shapes(**options):
        X, y = simulate_training_data(D, K, N)
        models = {"ours": bg.GaussianClassifier()} | {
            solver: QuadraticDiscriminantAnalysis(solver=solver) for solver in ("svd", "eigen")
        }
        calls = {name: partial(model.fit, X, y) for name, model in models.items()}
        calls["pomegranate"] = partial(fit_pomegranate, X.astype(np.float32), y, K)
        timings = time_calls(calls)
        assert_close(*(models[name].predict_proba(X[:1000]) for name in ("ours", "eigen")), 1e-8)
        times = timings["warm"]
        rows[len(X), D, K] = times.to_dict() | {
            "first": timings["first"]["ours"],
            "× sklearn": times[["svd", "eigen"]].min() / times["ours"],
            "× pomegranate": times["pomegranate"] / times["ours"],
        }
    print_table("Maximum-likelihood fit (pomegranate in float32)", rows)


def measure_fit_cpu_seconds(estimator, X, y) -> float:
    """Return the CPU time of one ``fit``, summed over all threads."""
    return time_call(partial(estimator.fit, X, y), time.process_time)[0]


def benchmark_fit_auto(data, **_):
    rows = {}
    for name, (X, y) in load_datasets(data).items():
        ours = measure_fit_cpu_seconds(bg.AutoGaussianClassifier(), X, y)
        forest = measure_fit_cpu_seconds(create_general_peers()["forest"], X, y)
        rows[name] = {"ours": ours, "forest": forest, "× forest": forest / ours}
    print_table("First AutoGaussianClassifier fit, against 300 trees, in CPU seconds", rows)


def benchmark_fit_auto_growth(max_row_count, **_):
    rows = {}
    for row_count in (max_row_count // 100, max_row_count // 10, max_row_count):
        X, component = simulate_data(row_count, 16, 8)
        seconds = measure_fit_cpu_seconds(bg.AutoGaussianClassifier(), X, component % 4)
        rows[row_count] = {"CPU seconds": seconds, "µs per row": 1e6 * seconds / row_count}
    for smaller, larger in itertools.pairwise(rows):
        growth = rows[larger]["CPU seconds"] / rows[smaller]["CPU seconds"]
        rows[larger]["exponent (1 is linear)"] = np.log(growth) / np.log(larger / smaller)
    print_table("AutoGaussianClassifier fit by rows: 16 features, 4 classes of 2 clusters", rows)


def benchmark_predict_structured(**options):
    peers = {
        "diag": partial(GaussianNB, var_smoothing=0),
        "tied": partial(LinearDiscriminantAnalysis, "lsqr"),
    }
    for covariance_type, create_peer in peers.items():
        rows = {}
        for N, D, K in draw_shapes(**options):
            training_data, X = simulate_training_data(D, K), simulate_data(N, D, K)[0]
            models = {name: create(covariance_type) for name, create in CLASSIFIERS.items()}
            timings = time_calls(
                {
                    name: partial(model.fit(*training_data).predict_proba, X)
                    for name, model in (models | {"sklearn": create_peer()}).items()
                }
            )
            assert_close(*timings["result"][["ML", "sklearn"]])
            times = timings["warm"]
            rows[N, D, K] = times.to_dict() | {
                f"× sklearn, {name}": times["sklearn"] / times[name] for name in models
            }
        print_table(f"{covariance_type} predict_proba, against {create_peer.func.__name__}", rows)


def benchmark_leave_one_out(**options):
    rows = {}
    for N, D, K in draw_shapes(**options):
        X, y = simulate_training_data(D, K, N)
        rows[len(X), D, K] = row = {}
        for name, estimator_class in CLASSIFIERS.items():
            model = estimator_class().fit(X, y)
            calls = {
                "loo": partial(model.loo_proba, X, y),
                "predict": partial(model.predict_proba, X),
            }
            loo_ms, predict_ms = time_calls(calls)["warm"]
            row |= {name: loo_ms, f"× predict_proba, {name}": predict_ms / loo_ms}
    print_table("loo_proba", rows)


def benchmark_one_row(**options):
    rows, predict_proba = {}, jax.jit(bg.predict_proba)
    for _, D, K in draw_shapes(**options):
        training_data, X = simulate_training_data(D, K), simulate_data(1, D, K)[0]
        model = bg.GaussianClassifier().fit(*training_data)
        qda = QuadraticDiscriminantAnalysis().fit(*training_data)
        with jax.enable_x64(True):
            predict = partial(predict_proba, jax.device_put(model.discriminant_), X)
            calls = {
                "estimator": partial(model.predict_proba, X),
                "jitted": lambda predict=predict: np.asarray(predict()),
            }
            timings = time_calls(calls | {"sklearn": partial(qda.predict_proba, X)})
        assert_close(*timings["result"][["jitted", "sklearn"]])
        times = timings["warm"]
        rows[D, K] = times.to_dict() | {
            f"× sklearn, {name}": times["sklearn"] / times[name] for name in calls
        }
    print_table("One row", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of .npz files with X and y")
    parser.add_argument("--seed", type=int, default=106, help="of the random shapes")
    parser.add_argument("--shape-count", type=int, default=12, help="the number of random shapes")
    parser.add_argument(
        "--shape",
        dest="shapes",
        action="append",
        type=int,
        nargs=3,
        metavar=("ROWS", "FEATURES", "CLASSES"),
        help="replaces the random shapes; may be repeated",
    )
    parser.add_argument(
        "--max-row-count",
        type=int,
        default=1_000_000,
        help="of fit_auto_growth",
    )
    run_sections(
        parser,
        default_sections=[
            benchmark_startup,
            benchmark_fit_bayesian,
            benchmark_predict_full,
            benchmark_fit_ml,
            benchmark_fit_auto,
            benchmark_fit_auto_growth,
        ],
        optional_sections=[
            benchmark_predict_structured,
            benchmark_leave_one_out,
            benchmark_one_row,
        ],
    )


if __name__ == "__main__":
    main()
