"""Time ``bg.explain`` with its defaults, and report the size of its standard errors.

python benchmarks/explanations.py [--data DATA] [NAME ...]
"""

import argparse
import time
from pathlib import Path

import numpy as np
from sklearn import datasets
from timing import print_table

import bayesgauss as bg

EXPLAINED_ROW_COUNT = 100


def load_dataset(name: str, directory: Path) -> tuple[np.ndarray, np.ndarray]:
    if hasattr(datasets, f"load_{name}"):
        return getattr(datasets, f"load_{name}")(return_X_y=True)
    with np.load(directory / f"{name}.npz") as arrays:
        return arrays["X"], arrays["y"]


def time_explanation(model, X: np.ndarray) -> dict[str, float]:
    """Return the CPU seconds, and the predicted class's standard errors over its contributions."""
    explain = bg.explain  # imports the module
    start = time.process_time()
    result = explain(model, X)
    seconds = time.process_time() - start
    predicted = result.isel({"class": result.row.copy(data=model.predict_proba(X).argmax(1))})
    error = np.linalg.norm(predicted.standard_error) / np.linalg.norm(predicted.contribution)
    return {"rows": len(X), "features": X.shape[1], "seconds": seconds, "relative error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(), help="a directory of .npz files")
    parser.add_argument("names", nargs="*", default=["wine", "digits"], help="the data sets")
    options = parser.parse_args()
    for name in options.names:
        X, y = load_dataset(name, options.data)
        explained = np.random.default_rng(0).permutation(X)[:EXPLAINED_ROW_COUNT]
        models = {"Bayesian": bg.BayesianGaussianClassifier(), "stack": bg.AutoGaussianClassifier()}
        rows = {key: time_explanation(model.fit(X, y), explained) for key, model in models.items()}
        print_table(name, rows)


if __name__ == "__main__":
    main()
