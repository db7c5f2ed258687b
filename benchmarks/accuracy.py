"""Held-out error and log loss against the best scikit-learn peer on each data set.

Usage: python benchmarks/accuracy.py [DIRECTORY] [--seeds 11 12 13] [--cache DIRECTORY]
"""

import argparse
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from real_data import create_gaussian_peers, create_general_peers, load_datasets
from scipy.stats import gmean
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedShuffleSplit

import bayesgauss as bg

OFFSET = 0.005  # keeps a ratio of two near-perfect scores from dominating
SINGLE_SPLIT_ROW_COUNT = 4000  # from here, one test set a seed is precise enough
METRICS = ["error", "log loss"]
PEER_GROUPS = {"Gaussian": create_gaussian_peers(), "general": create_general_peers()}


def evaluate_classifier(classifier, X, y, seed) -> tuple[float, float]:
    """Return the mean error and log loss over stratified 70/30 splits; NaN if fit raises."""
    split_count = 3 if len(y) < SINGLE_SPLIT_ROW_COUNT else 1
    splitter, scores = StratifiedShuffleSplit(split_count, test_size=0.3, random_state=seed), []
    for train, test in splitter.split(X, y):
        try:
            proba = classifier.fit(X[train], y[train]).predict_proba(X[test])
        except np.linalg.LinAlgError:
            return np.nan, np.nan
        error = np.mean(classifier.classes_[proba.argmax(1)] != y[test])
        scores.append((error, log_loss(y[test], proba, labels=classifier.classes_)))
    return tuple(np.mean(scores, axis=0))


def evaluate_peer(group, name, X, y, seed) -> tuple[float, float]:
    with warnings.catch_warnings(action="ignore"):
        return evaluate_classifier(PEER_GROUPS[group][name], X, y, seed)


def collect_scores(datasets, seeds, cache_directory) -> pd.DataFrame:
    """Return the scores by (data set, group, classifier), averaged over ``seeds``."""
    evaluate_cached_peer = joblib.Memory(cache_directory, verbose=0).cache(evaluate_peer)
    classifiers = {
        "Bayesian": bg.BayesianGaussianClassifier(),
        "calibrated": bg.BayesianGaussianClassifier(calibrate=True),
        "auto": bg.AutoGaussianClassifier(),
    }
    scores = {}
    for dataset, (X, y) in datasets.items():
        for name, classifier in classifiers.items():
            by_seed = [evaluate_classifier(classifier, X, y, seed) for seed in seeds]
            scores[dataset, "bayesgauss", name] = np.mean(by_seed, axis=0)
        for group, peers in PEER_GROUPS.items():
            for name in peers:
                by_seed = [evaluate_cached_peer(group, name, X, y, seed) for seed in seeds]
                scores[dataset, group, name] = np.mean(by_seed, axis=0)
    index = pd.MultiIndex.from_tuples(scores, names=["dataset", "group", "classifier"])
    return pd.DataFrame(scores.values(), index, METRICS)


def print_report(scores: pd.Series) -> None:
    """Print one metric by data set, and its geometric-mean ratios to the best peers."""
    table = scores.xs("bayesgauss", level="group").unstack(sort=False)
    names = list(table)
    for group in PEER_GROUPS:
        peers = scores.xs(group, level="group").unstack(sort=False)
        table[group], table[f"best {group}"] = peers.min(axis=1), peers.idxmin(axis=1)
    print(f"\n{scores.name}\n{table.to_string(float_format='{:.4f}'.format)}")
    for group in PEER_GROUPS:
        for name in names:
            ratio = (table[name] + OFFSET) / (table[group] + OFFSET)
            losses = ", ".join(ratio.index[ratio > 1 + 1e-9]) or "none"
            mean = f"{gmean(ratio):.3f} (median {ratio.median():.3f})"
            print(f"{name}: {mean} of the best {group} peer; worse on {losses}")
    regressions = table.index[table["auto"] > 1.1 * table["calibrated"] + 0.01]
    print(f"auto is over 10% + 0.01 above calibrated on: {', '.join(regressions) or 'none'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, help="further .npz files with X and y")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13], help="of the splits")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the peers' scores")
    arguments = parser.parse_args()
    scores = collect_scores(load_datasets(arguments.directory), arguments.seeds, arguments.cache)
    for metric in METRICS:
        print_report(scores[metric])


if __name__ == "__main__":
    main()
