"""Time `fit` and `predict_proba` on a GPU beside batched PyTorch, and check them against the CPU.

Usage: python benchmarks/gpu.py [single] [stack] [--seed N] [--shape-count N] [--timeout SECONDS]
Needs CUDA builds of JAX and PyTorch. All timed calls take arrays that are already on the device.
Times are in ms, and "ratio" is PyTorch's warm time over ours. The exit status is 1 if a result
differs from the CPU's float64 result by more than the tolerance. The stack has no PyTorch peer: it
is timed beside the same model on NumPy rows.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import torch
from scipy.stats import gmean
from timing import run_sections, time_calls

import bayesgauss as bg

ESTIMATOR_CLASSES = {"ML": bg.GaussianClassifier, "Bayesian": bg.BayesianGaussianClassifier}
TOLERANCES = {"float32": 2e-3, "float64": 1e-6}
ERROR_COLUMNS = ["proba error", "mean error", "covariance error"]
CHECKED_ROW_COUNT = 2000
MAX_TORCH_ELEMENTS = 2**30  # whitened values in memory at once
TORCH_DEVICE = "cuda"
STACK_SHAPES = [(1_000_000, 8, 3), (200_000, 32, 10)]
STACK_TRAINING_ROW_COUNT = 4000


def draw_shapes(seed: int, shape_count: int) -> list[tuple[int, int, int]]:
    """Return log-uniform (rows, features, classes), stratified by features, in random order."""
    rng, shapes = np.random.default_rng(seed), []
    edges = np.geomspace(2, 768, shape_count + 1)
    for index in rng.permutation(shape_count):
        low, high = np.log([[1e4, edges[index], 2], [4e6, edges[index + 1], 100]])
        while True:
            N, D, K = np.exp(rng.uniform(low, high)).round().astype(int).tolist()
            # The limits bound the time of the CPU reference.
            if N * D <= 6e7 and N * K <= 2e8 and D**3 * K <= 1e10:
                shapes.append((N, D, K))
                break
    return shapes


def simulate_data(row_count: int, feature_count: int, class_count: int, seed: int):
    """Return overlapping, correlated classes of equal size, exactly representable in float32."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(class_count, feature_count)) / feature_count**0.5
    y = rng.permutation(row_count) % class_count
    X = rng.standard_normal((row_count, feature_count), np.float32)
    X += 0.5 * rng.standard_normal((row_count, 1), np.float32)
    X += means.astype(np.float32)[y]
    return X, y


def simulate_skewed_mixtures(row_count: int, feature_count: int, class_count: int, seed: int):
    """Return skewed classes of three clusters each, for which a stack has several members."""
    X, cluster = simulate_data(row_count, feature_count, 3 * class_count, seed)
    shifts = np.random.default_rng(seed + 1).normal(size=(3 * class_count, feature_count))
    X += (2 * shifts / feature_count**0.5).astype(np.float32)[cluster]
    X[:, ::2] = np.exp(X[:, ::2] / 2)
    return X, cluster % class_count


def fit_torch(X, y, class_count: int) -> dict:
    """Fit by maximum likelihood, and arrange the parameters for one matrix product."""
    counts = torch.bincount(y, minlength=class_count)
    groups = X[torch.argsort(y)].split(counts.tolist())
    means = torch.stack([group.mean(0) for group in groups])
    residuals = [group - mean for group, mean in zip(groups, means, strict=True)]
    covariances = torch.stack([residual.T @ residual / len(residual) for residual in residuals])
    identity = torch.eye(X.shape[1], dtype=X.dtype, device=X.device)
    cholesky = torch.linalg.cholesky(covariances)
    whitener = torch.linalg.solve_triangular(cholesky, identity, upper=False)
    center, counts = means.mean(0), counts.to(X.dtype)
    offset = whitener @ (means - center)[:, :, None]
    padding = X.new_zeros(class_count, X.shape[1], -(X.shape[1] + 1) % 4)  # aligned for cuBLAS
    return {
        "center": center,
        "whitener": whitener.flatten(0, 1).contiguous(),
        "bias": -offset.flatten(),
        "affine": torch.cat([whitener, -offset, padding], 2).flatten(0, 1),
        "constant": counts.log() + whitener.diagonal(dim1=1, dim2=2).log().sum(1),
        "degrees_of_freedom": counts,
    }


def predict_torch(model: dict, X, *, is_student_t: bool, is_row_major: bool):
    """Return probabilities from one matrix product for all classes and one fused reduction."""
    class_count, feature_count = len(model["constant"]), X.shape[1]
    results = []
    for rows in X.split(MAX_TORCH_ELEMENTS // (class_count * feature_count)):
        rows = rows - model["center"]
        if is_row_major:
            whitened = torch.addmm(model["bias"], rows, model["whitener"].T)
            norms = torch.linalg.vector_norm(whitened.view(len(rows), class_count, -1), dim=2)
        else:
            padding = (0, model["affine"].shape[1] - feature_count)
            whitened = model["affine"] @ torch.nn.functional.pad(rows, padding, value=1.0).T
            norms = torch.linalg.vector_norm(whitened.view(class_count, -1, len(rows)), dim=1).T
        distances = norms.square_()
        if is_student_t:
            degrees = model["degrees_of_freedom"]
            distances.div_(degrees).log1p_().mul_(degrees + feature_count)
        results.append(torch.add(model["constant"], distances, alpha=-0.5).softmax(1))
    return results[0] if len(results) == 1 else torch.cat(results)


def measure_times(call: Callable) -> tuple[float, float]:
    """Return the first call's time and the least warm time of a blocking call, in ms."""
    return tuple(time_calls({"call": call}).loc["call", ["first", "warm"]])


def measure_torch_time(call: Callable) -> float:
    """Return the least warm time of an asynchronous PyTorch call, in ms."""
    return measure_times(lambda: (call(), torch.cuda.synchronize()))[1]


def compute_error(actual, expected) -> float:
    """Return the largest absolute difference over the largest absolute expected value."""
    expected = np.asarray(expected)
    return float(np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max())


def is_on_gpu(array) -> bool:
    return isinstance(array, jax.Array) and array.devices() == {jax.devices()[0]}


def benchmark_bayesgauss(reference, X: np.ndarray, y: np.ndarray, row_count: int) -> dict:
    """Time the class of the CPU model `reference` on the device, and compare their results."""
    model = type(reference)(dtype=X.dtype.name)
    checked = np.linspace(0, row_count - 1, CHECKED_ROW_COUNT, dtype=int)  # from every tile
    with jax.default_device(jax.devices("cpu")[0]):
        expected = reference.predict_proba(X[checked].astype(np.float64))
    with jax.enable_x64(X.dtype == np.float64):
        X_train, y_train, X_test = jax.block_until_ready(
            [jnp.asarray(array) for array in (X, y, X[:row_count])]
        )
        first_fit, fit = measure_times(
            lambda: jax.block_until_ready(model.fit(X_train, y_train).covariances_)
        )
        first_predict, predict = measure_times(
            lambda: jax.block_until_ready(model.predict_proba(X_test))
        )
        probabilities = model.predict_proba(X_test)
        return {
            "first fit": first_fit,
            "fit": fit,
            "first predict": first_predict,
            "predict": predict,
            "is on device": is_on_gpu(probabilities),
            "proba error": compute_error(np.asarray(probabilities)[checked], expected),
            "mean error": compute_error(model.means_, reference.means_),
            "covariance error": compute_error(model.covariances_, reference.covariances_),
        }


def benchmark_torch(X: np.ndarray, y: np.ndarray, row_count: int, *, is_student_t: bool) -> dict:
    """Time PyTorch in its faster layout, and compare its result with its float64 result.

    The Student-t density has the cost of the Bayesian posterior predictive, not its parameters.
    """
    class_count = int(y.max()) + 1
    rows, labels = (torch.from_numpy(array).to(TORCH_DEVICE) for array in (X, y))
    model = fit_torch(rows, labels, class_count)
    predict = partial(predict_torch, is_student_t=is_student_t)
    subset = rows[:CHECKED_ROW_COUNT]
    float64_model = fit_torch(rows.double(), labels, class_count)
    result = {
        "torch fit": measure_torch_time(lambda: fit_torch(rows, labels, class_count)),
        "torch predict": min(
            measure_torch_time(partial(predict, model, rows[:row_count], is_row_major=is_row_major))
            for is_row_major in (True, False)
        ),
        "torch error": compute_error(
            predict(model, subset, is_row_major=False).cpu(),
            predict(float64_model, subset.double(), is_row_major=True).cpu(),
        ),
    }
    torch.cuda.empty_cache()
    return result


def benchmark_shape(shape: tuple[int, int, int], seed: int) -> list[dict]:
    """Return one record for each estimator and dtype."""
    N, D, K = shape
    X, y = simulate_data(max(N, K * (2 * D + 20)), D, K, seed)  # enough rows for full rank
    records = []
    for name, estimator_class in ESTIMATOR_CLASSES.items():
        with jax.default_device(jax.devices("cpu")[0]):
            reference = estimator_class(dtype="float64").fit(X.astype(np.float64), y)
        for dtype in TOLERANCES:
            rows = X.astype(dtype)
            records.append(
                {"estimator": name, "dtype": dtype, "N": N, "D": D, "K": K}
                | benchmark_bayesgauss(reference, rows, y, N)
                | benchmark_torch(rows, y, N, is_student_t=name == "Bayesian")
            )
    return records


def print_report(table: pd.DataFrame) -> None:
    """Print the times, the errors and the geometric means of the ratios."""
    table = table.set_index(["estimator", "dtype", "D", "K", "N"]).sort_index()
    for method in ("predict", "fit"):
        times = table[[f"first {method}", method, f"torch {method}"]]
        times = times.assign(ratio=times[f"torch {method}"] / times[method])
        if method == "fit":  # PyTorch fits by maximum likelihood, without a prior search
            times.loc["Bayesian", ["torch fit", "ratio"]] = np.nan
        summary = times["ratio"].dropna().groupby(["estimator", "dtype"]).agg([gmean, "min", "max"])
        print(f"\n## {method}\n{times.to_string(float_format='{:.3f}'.format, na_rep='')}")
        print(summary.to_string(float_format="{:.2f}".format))
    errors = table[["torch error", *ERROR_COLUMNS, "is on device"]]
    print(f"\n## errors against float64\n{errors.to_string(float_format='{:.1e}'.format)}")


def start_gpu() -> None:
    """Configure JAX and PyTorch and print their versions, or exit if either has no GPU."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        sys.exit("JAX or PyTorch found no GPU. Install the CUDA builds of both.")
    torch.set_float32_matmul_precision("highest")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, PyTorch {torch.__version__}")


def check_results(table: pd.DataFrame) -> None:
    """Exit with status 1 if a result is not on the device or exceeds its tolerance."""
    errors = table.filter(ERROR_COLUMNS)
    is_accurate = errors.le(table["dtype"].map(TOLERANCES), axis=0).all(axis=1)
    if failure_count := int((~(is_accurate & table["is on device"])).sum()):
        sys.exit(f"{failure_count} results are not on the device or exceed {TOLERANCES}.")


def benchmark_single(seed: int, shape_count: int, timeout: float) -> None:
    """Time the classifiers that have one Gaussian in each class."""
    start_gpu()
    start, max_duration, records = time.perf_counter(), 0.0, []
    for shape in draw_shapes(seed, shape_count):
        shape_start = time.perf_counter()
        if records and shape_start - start + max_duration > timeout:
            print(f"(N, D, K) = {shape}: skipped, --timeout is {timeout:g} s")
            continue
        records += benchmark_shape(shape, seed)
        duration = time.perf_counter() - shape_start
        max_duration = max(max_duration, duration)
        print(f"(N, D, K) = {shape}: {duration:.0f} s", flush=True)
    table = pd.DataFrame(records)
    print_report(table)
    check_results(table)


def time_stack(model, reference, X: np.ndarray) -> dict:
    """Time `model` on the device, and compare every row with the float64 `reference` on the CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        cpu = time_calls({"cpu": partial(reference.predict_proba, X)}).loc["cpu"]
    with jax.enable_x64(model.dtype == "float64"):
        rows = jnp.asarray(X.astype(model.dtype)).block_until_ready()
        first, warm = measure_times(lambda: model.predict_proba(rows).block_until_ready())
        probabilities = model.predict_proba(rows)
        return {
            "first predict": first,
            "predict": warm,
            "CPU float64": cpu["warm"],
            "is on device": is_on_gpu(probabilities),
            "proba error": compute_error(probabilities, cpu["result"]),
        }


def benchmark_stack(seed: int, **_) -> None:
    """Time `AutoGaussianClassifier.predict_proba` on complete rows, and with 10% missing values."""
    start_gpu()
    records = []
    for N, D, K in STACK_SHAPES:
        X, y = simulate_skewed_mixtures(STACK_TRAINING_ROW_COUNT + N, D, K, seed)
        X_train, X_test = np.split(X.astype(np.float64), [STACK_TRAINING_ROW_COUNT])
        with jax.default_device(jax.devices("cpu")[0]):
            models = {
                dtype: bg.AutoGaussianClassifier(dtype=dtype).fit(X_train, y[: len(X_train)])
                for dtype in TOLERANCES
            }
        uniform = np.random.default_rng(seed + 2).random(X_test.shape)
        for missing_fraction in (0, 0.1):
            rows = np.where(uniform < missing_fraction, np.nan, X_test)
            for dtype, model in models.items():
                member_count = len(model.discriminant_.members)
                records.append(
                    {"N": N, "D": D, "K": K, "members": member_count}
                    | {"missing": missing_fraction, "dtype": dtype}
                    | time_stack(model, models["float64"], rows)
                )
    table = pd.DataFrame(records)
    print(f"\n## stack\n{table.to_string(float_format='{:.4g}'.format, index=False)}")
    check_results(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="seed of the shapes and the data")
    parser.add_argument("--shape-count", type=int, default=8)
    parser.add_argument(
        "--timeout", type=float, default=300, help="skip shapes expected to end after this time (s)"
    )
    run_sections(parser, [benchmark_single, benchmark_stack])


if __name__ == "__main__":
    main()
