"""The coverage, width and speed of `uncertainty`.

Usage: python benchmarks/intervals.py [coverage] [real] [speed] [--data DIRECTORY]
"""

import argparse
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from real_data import load_datasets
from scipy import special, stats
from sklearn.base import clone
from sklearn.model_selection import train_test_split
from timing import print_table, run_sections, time_call

import bayesgauss as bg

CLASSIFIERS = {
    "ML": bg.GaussianClassifier(),
    "Bayesian": bg.BayesianGaussianClassifier(),
    "calibrated": bg.BayesianGaussianClassifier(calibrate=True),
    "mixture": bg.BayesianMixtureClassifier(),
    "stack": bg.AutoGaussianClassifier(),
}
# Features, rows a class, and what differs from one Gaussian in each class.
SIMULATIONS = [
    (5, 15, "Gaussian"),
    (5, 150, "Gaussian"),
    (20, 60, "Gaussian"),
    (50, 40, "Gaussian"),
    (4, 150, "three clusters"),
    (5, 200, "log-normal"),
    (8, 60, "20% missing"),
    (5, 200, "10 subjects"),
]
TOLERANCE = 0.01
REPEAT_COUNT = 12


def create_classes(feature_count, cluster_count, rng):
    """Return each of two classes' Gaussians, which overlap and differ in their correlations."""
    lag = np.abs(np.subtract.outer(np.arange(feature_count), np.arange(feature_count)))
    scale = (1.3 if cluster_count == 1 else 3) / np.sqrt(feature_count)
    return [
        [
            stats.multivariate_normal(rng.normal(0, scale, feature_count), correlation**lag)
            for _ in range(cluster_count)
        ]
        for correlation in (0.5, rng.uniform(0.2, 0.7))
    ]


def sample_rows(classes, count, rng):
    size = count // len(classes[0])
    X = np.concatenate([each.rvs(size, rng) for clusters in classes for each in clusters])
    return X, np.repeat([0, 1], len(X) // 2)


def compute_truth(classes, row):
    kept = ~np.isnan(row)

    def score_cluster(each):
        return stats.multivariate_normal.logpdf(row[kept], each.mean[kept], each.cov[kept][:, kept])

    return special.softmax([special.logsumexp([*map(score_cluster, each)]) for each in classes])[1]


def simulate_study(feature_count, row_count, kind, rng):
    """Return the arguments of `fit`, new rows, and their true probabilities of class 1."""
    classes = create_classes(feature_count, 3 if kind == "three clusters" else 1, rng)
    X, y = sample_rows(classes, row_count, rng)
    X_new = sample_rows(classes, 60, rng)[0]
    groups = None
    if kind == "10 subjects":  # 70% of the variance is between subjects
        groups = np.arange(20).repeat(row_count // 10)
        mean = np.array([each[0].mean for each in classes])[y]
        subjects = sample_rows(classes, 10, rng)[0][groups]
        X = mean + np.sqrt(0.7) * (subjects - mean) + np.sqrt(0.3) * (X - mean)
    if kind == "20% missing":
        X, X_new = (np.where(rng.random(each.shape) < 0.2, np.nan, each) for each in (X, X_new))
    truth = np.array([compute_truth(classes, row) for row in X_new])
    if kind == "log-normal":
        X, X_new = np.exp(X), np.exp(X_new)
    return {"X": X, "y": y, "groups": groups}, X_new, truth


def benchmark_coverage(data, seed):
    records = []
    for index, simulation in enumerate(SIMULATIONS):
        for repeat in range(REPEAT_COUNT):
            rng = np.random.default_rng([seed, index, repeat])
            arguments, X_new, truth = simulate_study(*simulation, rng)
            for name, classifier in CLASSIFIERS.items():
                result = bg.uncertainty(clone(classifier).fit(**arguments), X_new)
                lower, upper = result["lower"].values[:, 1], result["upper"].values[:, 1]
                is_covered = (lower - TOLERANCE <= truth) & (truth <= upper + TOLERANCE)
                records.append((str(simulation), name, is_covered.mean(), np.mean(upper - lower)))
    table = pd.DataFrame(records, columns=["simulation", "classifier", "coverage", "width"])
    print(
        table.pivot_table(["coverage", "width"], "simulation", "classifier", sort=False)
        .round(2)
        .to_string()
    )


def benchmark_real(data, seed):
    rows = {}
    for dataset, (X, y) in load_datasets(data).items():
        rng = np.random.default_rng(seed)
        X, X_new, y, _ = train_test_split(X, y, test_size=0.3, stratify=y, random_state=seed)
        X, y, X_new = X[:600, :60], y[:600], X_new[:200, :60]
        rows[dataset] = {}
        for name in ("Bayesian", "stack"):
            model = clone(CLASSIFIERS[name]).fit(X, y)
            result = bg.uncertainty(model, X_new, per_draw=True)
            proba = model.predict_proba(X_new)
            lower, upper = (
                result["draw_probability"].quantile([0.05, 0.95], ["chain", "draw"]).values
            )
            is_inside = (lower - TOLERANCE <= proba) & (proba <= upper + TOLERANCE)
            rows[dataset][f"{name}: inside the quantiles"] = is_inside.all(1).mean()
            weights = rng.multinomial(len(y), np.full(len(y), 1 / len(y)), 10)
            refits = [clone(model).fit(X, y, each).predict_proba(X_new) for each in weights]
            # The ends of n draws hold (n − 1) / (n + 1) of their distribution.
            narrower = bg.uncertainty(model, X_new, (len(refits) - 1) / (len(refits) + 1))
            width = (narrower["upper"] - narrower["lower"]).mean().item()
            rows[dataset][f"{name}: width over the refits'"] = width / np.ptp(refits, axis=0).mean()
    print_table("Real sets, cut to 600 rows and 60 features", rows)
    print(pd.DataFrame(rows).T.describe().round(2).to_string())


def benchmark_speed(data, seed):
    rng = np.random.default_rng(seed)
    rows = {}
    for feature_count in (10, 60, 120):
        X, y = sample_rows(create_classes(feature_count, 1, rng), 250, rng)
        model = bg.BayesianGaussianClassifier().fit(X, y)
        sample = partial(model.sample_posterior, chains=1, random_state=seed)
        scalar = min(time_call(partial(bg.uncertainty, model, X))[0] for _ in range(3))
        matrices = time_call(lambda: bg.uncertainty(sample(), X))[0]  # noqa: B023
        rows[feature_count] = {"seconds": scalar, "× drawing matrices": matrices / scalar}
    print_table("500 rows under 1,000 draws, by the number of features", rows)
    if data is None:
        return
    with np.load(data / "khan.npz") as arrays:
        X, y = arrays["X"], arrays["y"]
    rows = {}
    for name in ("Bayesian", "stack"):
        model = clone(CLASSIFIERS[name]).fit(X, y)
        tracemalloc.start()
        seconds = time_call(partial(bg.uncertainty, model, X))[0]
        rows[name] = {"seconds": seconds, "peak MB": tracemalloc.get_traced_memory()[1] / 1e6}
        tracemalloc.stop()
    print_table("All rows of khan, first call", rows)


def main() -> None:
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of .npz files with X and y")
    parser.add_argument("--seed", type=int, default=0)
    run_sections(parser, [benchmark_coverage, benchmark_real, benchmark_speed])


if __name__ == "__main__":
    main()
