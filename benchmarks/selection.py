"""Accuracy, honesty and speed of FeatureSelector.

Usage: OPENBLAS_NUM_THREADS=1 python benchmarks/selection.py DIRECTORY

DIRECTORY holds fruit_spectra.npz and khan.npz, each with the arrays X and y.
"""

import argparse
from pathlib import Path
from time import process_time

import numpy as np
from scipy.stats import sem
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score

import bayesgauss as bg


def load_dataset(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(path) as arrays:
        return arrays["X"], arrays["y"]


def print_means(title: str, records: list[dict[str, float]]) -> None:
    print(title)
    for name in records[0]:
        values = [record[name] for record in records]
        print(f"  {name}: {np.mean(values):.3f} ± {sem(values):.3f}")


def measure_accuracy(X: np.ndarray, y: np.ndarray) -> None:
    """Select on the training rows of ten stratified 70/30 splits, and score the other rows."""
    records = []
    for train, test in StratifiedShuffleSplit(10, test_size=0.3, random_state=0).split(X, y):
        selector = bg.FeatureSelector(10).fit(X[train], y[train])
        panel = selector.transform(X)
        record = {"path": selector.path_.loc[10, "error"]}
        for name, model, values in (
            ("LDA, 10 features", bg.GaussianClassifier("tied"), panel),
            ("Bayesian, 10 features", bg.BayesianGaussianClassifier(), panel),
            ("Bayesian, all features", bg.BayesianGaussianClassifier(), X),
        ):
            record[name] = 1 - model.fit(values[train], y[train]).score(values[test], y[test])
        records.append(record)
    print_means("Error on fruit_spectra", records)


def simulate_rows(
    rng: np.random.Generator, subject_count: int, repeat_count: int, shift: float, missing: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return X, y and groups. The classes differ by ``shift`` in five of 500 features."""
    groups = np.repeat(np.arange(subject_count), repeat_count)
    y = groups % 2
    X = rng.normal(size=(subject_count, 500))[groups] + 0.3 * rng.normal(size=(len(y), 500))
    X[:, :5] += shift * y[:, None]
    X[rng.random(X.shape) < missing] = np.nan
    return X, y, groups


def measure_honesty(title: str, repeat_count: int, shift: float, missing: float = 0) -> None:
    """Compare estimates of the error of ten features from 60 subjects with that on new rows."""
    rng = np.random.default_rng(0)
    X_new, y_new, _ = simulate_rows(rng, 4000, 1, shift, missing)
    records = []
    for _ in range(40):
        X, y, groups = simulate_rows(rng, 60, repeat_count, shift, missing)
        selector = bg.FeatureSelector(10).fit(X, y, groups if repeat_count > 1 else None)
        panel = selector.transform(X)
        model = bg.GaussianClassifier("tied").fit(panel, y)
        records.append(
            {
                "path": selector.path_.loc[10, "error"],
                "new rows": 1 - model.score(selector.transform(X_new), y_new),
                "selected once, then 5 folds": 1 - cross_val_score(model, panel, y).mean(),
            }
        )
    print_means(title, records)


def measure_speed(X: np.ndarray, y: np.ndarray) -> None:
    """Time 20 steps with the path, and extrapolate scikit-learn's first step on 200 columns."""
    selector = bg.FeatureSelector(20)
    start = process_time()
    selector.fit(X, y)
    seconds = process_time() - start
    peer = SequentialFeatureSelector(LinearDiscriminantAnalysis(), n_features_to_select=1)
    start = process_time()
    peer.fit(X[:, :200], y)
    step_seconds = process_time() - start
    candidate_count = sum(X.shape[1] - step for step in range(20))
    print(f"CPU seconds on khan\n  FeatureSelector: {seconds:.2f}")
    print(f"  SequentialFeatureSelector, one step on 200 columns: {step_seconds:.2f}")
    print(f"  extrapolated to 20 steps on all: {step_seconds * candidate_count / 200:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    measure_accuracy(*load_dataset(directory / "fruit_spectra.npz"))
    measure_honesty("Noise", 1, 0)
    measure_honesty("Signal", 1, 1.2)
    measure_honesty("Signal, 5 rows a subject", 5, 1.2)
    measure_honesty("Signal, 10% missing", 1, 1.2, 0.1)
    measure_speed(*load_dataset(directory / "khan.npz"))


if __name__ == "__main__":
    main()
