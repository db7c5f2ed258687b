"""What each classifier says about itself, beside what a test split shows.

Usage: python benchmarks/honesty.py [DIRECTORY] [--conditions plain missing] [--classifiers stack]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from real_data import load_datasets
from sklearn.model_selection import train_test_split

import bayesgauss as bg

CLASSIFIERS = {
    "ML": bg.GaussianClassifier,
    "Bayesian": bg.BayesianGaussianClassifier,
    "mixture": bg.BayesianMixtureClassifier,
    "stack": bg.AutoGaussianClassifier,
}
CONDITIONS = ("plain", "missing", "groups", "weights", "unlabeled")
REPLICATE_COUNT = 3
MAX_LOG_LOSS = 36  # as in `compare`


def apply_condition(condition, X, X_test, y, rng):
    """Return the arguments of `fit`, and the test rows."""
    arguments, source = {"X": X, "y": y}, np.arange(len(y))
    if condition == "missing":
        X, X_test = (np.where(rng.random(each.shape) < 0.1, np.nan, each) for each in (X, X_test))
        arguments["X"] = X
    elif condition == "groups":  # each row is a subject, measured again with a little noise
        source, deviation = source.repeat(REPLICATE_COUNT), 0.05 * X.std(0)
        X, X_test = (each + deviation * rng.normal(size=each.shape) for each in (X[source], X_test))
        arguments = {"X": X, "y": y[source], "groups": source}
    elif condition == "weights":
        arguments["sample_weight"] = rng.uniform(0.5, 3, len(y))
    elif condition == "unlabeled":
        arguments["y"] = np.where(rng.random(len(y)) < 0.5, -1, y)
    return arguments, X_test


def compute_log_loss(proba, classes, y, weight=None):
    true_class = (proba * (classes == y[:, None])).sum(1)
    return np.average(-np.log(np.maximum(true_class, np.exp(-MAX_LOG_LOSS))), weights=weight)


def evaluate_classifier(create_classifier, arguments, X_test, y_test, training_count):
    model = create_classifier(unlabeled_value=-1).fit(**arguments)
    y, weight = arguments["y"], arguments.get("sample_weight", np.ones(len(arguments["y"])))
    is_labeled = y >= 0
    held_out = model.loo_proba(arguments["X"], y, arguments.get("sample_weight"))[is_labeled]
    reported, error = (
        model.summary().model.loc["held_out_error", "value"],
        1 - model.score(X_test, y_test),
    )
    counts = np.array([training_count * is_labeled.mean(), len(y_test)])
    pooled = (counts @ [reported, error] + 1) / (counts.sum() + 2)
    is_covered = model.predict_set(X_test, 0.9) & (model.classes_ == y_test[:, None])
    return {
        "reported_error": reported,
        "test_error": error,
        "optimism_z": (error - reported) / np.sqrt(pooled * (1 - pooled) * (1 / counts).sum()),
        "reported_log_loss": compute_log_loss(
            held_out, model.classes_, y[is_labeled], weight[is_labeled]
        ),
        "test_log_loss": compute_log_loss(model.predict_proba(X_test), model.classes_, y_test),
        "coverage": is_covered.any(1).mean(),
    }


def collect_scores(datasets, arguments):
    records = {}
    for index, (dataset, (X, y)) in enumerate(datasets.items()):
        rng, y = (
            np.random.default_rng([arguments.seed, index]),
            np.unique(y, return_inverse=True)[1],
        )
        rows = rng.permutation(len(y))[: arguments.max_rows]
        rows = rows[np.bincount(y[rows])[y[rows]] > 1]  # a stratified split needs two of a class
        X, y = X[rows][:, rng.permutation(X.shape[1])[: arguments.max_features]], y[rows]
        for labels, y_given in (("real", y), ("shuffled", rng.permutation(y))):
            split = train_test_split(
                X, y_given, test_size=0.3, stratify=y_given, random_state=rng.integers(2**31)
            )
            X_train, X_test, y_train, y_test = split
            for condition in arguments.conditions:
                generator = np.random.default_rng(
                    [arguments.seed, index, CONDITIONS.index(condition)]
                )
                fit_arguments, test_rows = apply_condition(
                    condition, X_train, X_test, y_train, generator
                )
                for name in arguments.classifiers:
                    records[condition, labels, name, dataset] = evaluate_classifier(
                        CLASSIFIERS[name], fit_arguments, test_rows, y_test, len(y_train)
                    )
    index = pd.MultiIndex.from_tuples(records, names=["condition", "labels", "classifier", "set"])
    return pd.DataFrame(records.values(), index)


def summarize_scores(scores):
    optimism = scores["test_error"] - scores["reported_error"]
    return pd.Series(
        {
            "optimism": optimism.mean(),
            "optimism_se": optimism.sem(),
            "max_z": scores["optimism_z"].max(),
            "reported_log_loss": scores["reported_log_loss"].mean(),
            "test_log_loss": scores["test_log_loss"].mean(),
            "coverage": scores["coverage"].mean(),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, help="further .npz files with X and y")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    parser.add_argument("--classifiers", nargs="+", choices=CLASSIFIERS, default=CLASSIFIERS)
    parser.add_argument("--max-rows", type=int, help="take this many random rows of each set")
    parser.add_argument("--max-features", type=int, help="take this many random features")
    parser.add_argument("--seed", type=int, default=0, help="of the splits and the conditions")
    parser.add_argument("--output", type=Path, help="save every set's scores as CSV")
    arguments = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        scores = collect_scores(load_datasets(arguments.directory), arguments)
    if arguments.output:
        scores.to_csv(arguments.output)
    print(scores.groupby(level=[0, 1, 2]).apply(summarize_scores).round(3).to_string())
    print("\nOptimistic by three standard errors:")
    print(scores[scores["optimism_z"] > 3].round(3).to_string())


if __name__ == "__main__":
    main()
