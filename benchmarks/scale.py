"""Time and memory on large inputs, through the library, the command line and Dask.

Needs the `dask` extra and 2.5 GB of temporary space.
"""

import argparse
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
import pyarrow as pa
from distributed import Client
from pyarrow import csv
from speed import CLASSIFIERS, assert_close, simulate_data
from timing import print_table, run_sections, sample_peak_memory, time_call, time_calls

import bayesgauss as bg

FIT_SCRIPT = """
import sys, numpy, bayesgauss
data = numpy.load(sys.argv[2])
X, y = data["X"], data["y"]
getattr(bayesgauss, sys.argv[1])().fit(X, y).predict(X[:1])
"""


def measure_command(*command) -> dict[str, float]:
    """Run a command, and return its duration and its peak resident memory."""
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    seconds, peak_mb = time_call(
        partial(sample_peak_memory, process, lambda: process.poll() is None)
    )
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"seconds": seconds, "peak MB": peak_mb}


def measure_fresh_fit(estimator_class, X, y) -> dict[str, float]:
    """Measure a fresh process that loads ``X`` and ``y``, fits, and predicts one row."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(path := Path(directory, "data.npz"), X=X, y=y)
        return measure_command(sys.executable, "-c", FIT_SCRIPT, estimator_class.__name__, path)


def benchmark_embeddings(**_):
    X, y = simulate_data(16 * 1000, 768, 1000)
    rows = {"Bayesian": measure_fresh_fit(bg.BayesianGaussianClassifier, X, y)}
    print_table("A fresh process that fits 768 features, 1,000 classes of 16 rows", rows)


def benchmark_low_rank(**_):
    # Classes with more rows than features get the dense form, whose cost does not depend on rows.
    X = simulate_data(2000, 768, 50, seed=1)[0]
    calls = {}
    for name, rows_per_class in {"low rank": 16, "dense": 800}.items():
        model = bg.BayesianGaussianClassifier().fit(*simulate_data(50 * rows_per_class, 768, 50))
        calls[name] = partial(model.predict_proba, X)
    times = time_calls(calls)["warm"]
    rows = {"Bayesian": times.to_dict() | {"× dense": times["dense"] / times["low rank"]}}
    print_table("predict_proba on 2,000 × 768 in 50 classes of 16 or 800 rows, in ms", rows)


def benchmark_large_models(data, **_):
    datasets = {"100,000 × 32 in 1,000 classes": simulate_data(100_000, 32, 1000)}
    if data:
        with np.load(data / "khan.npz") as arrays:
            datasets["khan"] = arrays["X"], arrays["y"]
    rows = {
        (title, name): measure_fresh_fit(estimator_class, X, y)
        for title, (X, y) in datasets.items()
        for name, estimator_class in CLASSIFIERS.items()
    }
    print_table("A fresh process that fits and predicts one row", rows)


def measure_memory_map(estimator_class, X, y) -> dict[str, float]:
    def fit_and_predict(row_count):
        estimator_class().fit(X[:row_count], y[:row_count]).predict_proba(X[:row_count])

    row_counts = {"all rows": len(X), "a tenth": len(X) // 10}
    calls = {name: partial(fit_and_predict, count) for name, count in row_counts.items()}
    row = time_calls(calls)["warm"].to_dict()
    tracemalloc.start()
    model = estimator_class().fit(X, y)
    row["fit MB"] = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.reset_peak()
    output_bytes = model.predict_proba(X).nbytes
    row["MB beyond the output"] = (tracemalloc.get_traced_memory()[1] - output_bytes) / 1e6
    tracemalloc.stop()
    return row


def benchmark_memory_map(**_):
    block, labels = simulate_data(2**18, 16, 2)
    with tempfile.TemporaryFile() as file:
        X = np.memmap(file, np.float64, "w+", shape=(60 * len(block), 16))
        X.reshape(60, *block.shape)[:] = block
        y = np.tile(labels.astype(np.int8), 60)
        rows = {name: measure_memory_map(create, X, y) for name, create in CLASSIFIERS.items()}
    print_table("fit and predict_proba on a 2 GB memory map, in ms", rows)


def benchmark_command_line(**_):
    measure = partial(measure_command, Path(sys.executable).with_name("bayesgauss"))
    rows = {"--help": measure("--help")}
    with tempfile.TemporaryDirectory() as directory:
        table, model = Path(directory, "table.csv"), Path(directory, "model")
        for row_count in (1000, 1_000_000):
            X, y = simulate_data(row_count, 16, 10)
            columns = {f"x{index}": column.round(5) for index, column in enumerate(X.T)}
            csv.write_csv(pa.table(columns | {"y": y}), table)
            rows[f"fit, {row_count:,} rows"] = measure(
                "fit", table, "--label", "y", "--output", model
            )
            rows[f"predict, {row_count:,} rows"] = measure("predict", model, table)
    print_table("The command line, on a CSV of 16 features and 10 classes", rows)


def time_cluster(X, y, model) -> dict[str, float]:
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:

        def scatter_array(array):
            parts = np.split(array, 16)
            pairs = zip(client.scatter(parts), parts, strict=True)
            return da.concatenate([da.from_delayed(f, part.shape, part.dtype) for f, part in pairs])

        lazy_X, lazy_y = scatter_array(X), scatter_array(y)
        calls = {
            "fit": partial(bg.distributed.fit, bg.GaussianClassifier(), lazy_X, lazy_y),
            "predict_proba": bg.distributed.predict_proba(model, lazy_X).sum().compute,
        }
        timings = time_calls(calls, budget_seconds=5)
    assert_close(timings["result"]["fit"].means_, model.means_)
    return timings["warm"].to_dict()


def benchmark_cluster(**_):
    X, y = simulate_data(4_000_000, 16, 10)
    model = bg.GaussianClassifier().fit(X, y)
    calls = {"fit": partial(model.fit, X, y), "predict_proba": partial(model.predict_proba, X)}
    rows = {"NumPy, one process": time_calls(calls)["warm"].to_dict()}
    rows["two workers"] = time_cluster(X, y, model)
    print_table("Dask on 4,000,000 × 16 in 10 classes and 16 partitions, in ms", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory that contains khan.npz")
    sections = [
        benchmark_embeddings,
        benchmark_low_rank,
        benchmark_large_models,
        benchmark_memory_map,
        benchmark_command_line,
        benchmark_cluster,
    ]
    run_sections(parser, sections)


if __name__ == "__main__":
    main()
