"""Held-out quality of the default Bayesian classifier's decisions, on real data sets.

Measures prediction sets, class frequencies under a planted shift, the false-positive rate of
``atypicality``, semi-supervised fits, ``groups``, the probabilities of subjects, and the
canonical axes.

    python benchmarks/decisions.py --data ../shared/data
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from real_data import load_datasets
from scipy.linalg import subspace_angles
from scipy.special import softmax
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, StratifiedShuffleSplit
from sklearn.neighbors import NearestCentroid

import bayesgauss as bg

MIN_ROW_COUNT = 1000  # fewer test rows would measure mostly their own sampling error
SEMI_SUPERVISED_SETS = ("iris", "wine", "seeds")
CANONICAL_SETS = ("fruit_spectra", "sonar", "vehicle", "wine", "iris")
VOWEL_ROWS_PER_SPEAKER = 66


def split_dataset(X, y, split_count, train_size, seed):
    splitter = StratifiedShuffleSplit(split_count, train_size=train_size, random_state=seed)
    return splitter.split(X, y)


def measure_shift_error(model, X, y, rng):
    """Return the largest error in class frequencies that are scaled by factors from 1 to 4."""
    labels = np.searchsorted(model.classes_, y)
    factors = rng.permutation(np.geomspace(1, 4, len(model.classes_)))
    indices = rng.choice(len(y), 4 * len(y), p=factors[labels] / factors[labels].sum())
    expected = np.bincount(labels[indices], minlength=len(factors)) / len(indices)
    return np.abs(model.estimate_class_prior(X[indices]) - expected).max()


def measure_decisions(X, y, split_count, seed):
    rng, splits = np.random.default_rng(seed), []
    for train, test in split_dataset(X, y, split_count, 0.5, seed):
        model = bg.BayesianGaussianClassifier().fit(X[train], y[train])
        sets = model.predict_set(X[test], 0.9)
        splits.append({
            "coverage": sets[np.arange(len(test)), np.searchsorted(model.classes_, y[test])].mean(),
            "set size": sets.sum(1).mean(),
            "shift error": measure_shift_error(model, X[test], y[test], rng),
            "atypical": np.mean(model.atypicality(X[test]) > 0.99),
        })  # fmt: skip
    return pd.DataFrame(splits).mean()


def measure_semi_supervised(X, y, split_count, seed):
    """Return held-out errors with 10% of the training labels, without and with the other rows."""
    labels, splits = np.unique(y, return_inverse=True)[1], []
    for index, (train, test) in enumerate(split_dataset(X, y, split_count, 0.7, seed)):
        labeled = train[next(split_dataset(X[train], y[train], 1, 0.1, index))[0]]
        partial = np.where(np.isin(train, labeled), labels[train], -1)
        model = bg.BayesianGaussianClassifier(unlabeled_value=-1)
        fits = {"labelled only": (X[labeled], labels[labeled]), "all rows": (X[train], partial)}
        splits.append({
            name: 1 - model.fit(*data).score(X[test], labels[test]) for name, data in fits.items()
        })  # fmt: skip
    return pd.DataFrame(splits).mean()


def measure_groups(model, X, y, groups):
    """Return the log loss on new groups, without and with ``groups`` in ``fit``."""
    splits = []
    for train, test in GroupKFold(3).split(X, y, groups):
        splits.append({})
        for name, given in (("without groups", None), ("with groups", groups[train])):
            model.fit(X[train], y[train], groups=given)
            splits[-1][name] = log_loss(y[test], model.predict_proba(X[test]))
    return pd.DataFrame(splits).mean()


def simulate_subjects(rng, subject_count, correlation, separation, is_skewed):
    """Return rows, labels and subjects: three classes, 8 features, and 1 to 15 rows a subject."""
    subjects = np.repeat(np.arange(subject_count), rng.integers(1, 16, subject_count))
    labels = subjects % 3
    effects = np.sqrt(correlation) * rng.normal(size=(subject_count, 8))
    noise = np.sqrt(1 - correlation) * rng.normal(size=(len(subjects), 8))
    X = separation * np.eye(3, 8)[labels] + effects[subjects] + noise
    return np.exp(0.7 * X) if is_skewed else X, labels, subjects


def measure_subjects(model, scenario, repeat_count, seed):
    """Return the log loss on 600 new subjects, after a fit on 60, for each rule."""
    rng = np.random.default_rng(seed)
    labels = np.arange(600) % 3
    repeats = []
    for _ in range(repeat_count):
        X, y, subjects = simulate_subjects(rng, 60, *scenario)
        X_test, _, test_subjects = simulate_subjects(rng, len(labels), *scenario)
        losses = {}
        for name, groups in (("no groups", None), ("groups", subjects)):
            model.fit(X, y, groups=groups)
            by_subject = pd.DataFrame(model.predict_proba(X_test)).groupby(test_subjects)
            losses[f"{name}: mean"] = log_loss(labels, by_subject.mean())
            proba = model.predict_group_proba(X_test, test_subjects)
            losses[f"{name}: subject"] = log_loss(labels, proba)
        log_ratios = pd.DataFrame(model.predict_log_proba(X_test) - np.log(model.class_prior_))
        logits = log_ratios.groupby(test_subjects).sum() + np.log(model.class_prior_)
        losses["groups: product"] = log_loss(labels, softmax(logits, axis=1))
        repeats.append(losses)
    return pd.DataFrame(repeats).mean()


def print_subject_table(repeat_count, seed):
    models = {
        "ML": bg.GaussianClassifier(),
        "default": bg.BayesianGaussianClassifier(),
        "mixture": bg.BayesianMixtureClassifier(),
        "stack": bg.AutoGaussianClassifier(),
    }
    scenarios = list(itertools.product((0.05, 0.7), (0.0, 1.0), (False, True)))
    print_table(
        "Log loss of subjects, by model, intraclass correlation, class separation and skew",
        {
            (name, *scenario): measure_subjects(model, scenario, repeat_count, seed)
            for name, model in models.items()
            for scenario in scenarios
        },
    )


def measure_axes(model, X, y, split_count, seed):
    """Fit canonical axes to each half of the rows, and return their quality on the other half.

    The error is that of the nearest class mean in the coordinates. The separation is the variance
    between classes over that within, on the first axis. The stability is the mean cosine of the
    principal angles between the halves' standardised scalings.
    """
    splits = []
    for halves in split_dataset(X, y, split_count, 0.5, seed):
        fits = [clone(model).fit(X[half], y[half]) for half in halves]
        angles = subspace_angles(*(fit.scalings_ * X.std(0)[:, None] for fit in fits))
        for fit, (train, test) in zip(fits, (halves, halves[::-1]), strict=True):
            coordinates = fit.transform(X)
            centroids = NearestCentroid().fit(coordinates[train], y[train])
            first = pd.Series(coordinates[test, 0])
            means = first.groupby(y[test]).transform("mean")
            splits.append({
                "error": 1 - centroids.score(coordinates[test], y[test]),
                "separation": means.var() / (first - means).var(),
                "stability": np.cos(angles).mean(),
            })  # fmt: skip
    return pd.DataFrame(splits).mean()


def print_axes_table(sets, split_count, seed):
    models = {"ML": bg.GaussianClassifier(), "default": bg.BayesianGaussianClassifier()}
    print_table(
        "Canonical axes, fitted to half of the rows",
        {
            (name, model_name): measure_axes(model, *sets[name], split_count, seed)
            for name in CANONICAL_SETS
            if name in sets
            for model_name, model in models.items()
        },
    )


def print_table(title, rows):
    print(f"{title}\n{pd.DataFrame(rows).T.round(3).to_string()}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a directory of .npz files with arrays X and y")
    parser.add_argument("--splits", type=int, default=3, help="splits in half of each large set")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sets, seed = load_datasets(arguments.data), arguments.seed
    print_subject_table(arguments.splits, seed)
    print_axes_table(sets, arguments.splits, seed)
    small = [name for name in SEMI_SUPERVISED_SETS if name in sets]
    print_table(
        "Error with 10% of the labels",
        {name: measure_semi_supervised(*sets[name], 30, seed) for name in small},
    )
    if "vowel" in sets:
        X, y = sets["vowel"]
        speakers = np.arange(len(y)) // VOWEL_ROWS_PER_SPEAKER
        models = {
            "default": bg.BayesianGaussianClassifier(),
            "calibrated": bg.BayesianGaussianClassifier(calibrate=True),
            "stack": bg.AutoGaussianClassifier(),
        }
        print_table(
            "Log loss on vowel's new speakers",
            {name: measure_groups(model, X, y, speakers) for name, model in models.items()},
        )
    large = [name for name, (_, y) in sets.items() if len(y) >= MIN_ROW_COUNT]
    print_table(
        "90% prediction sets, class frequencies, and the fraction with atypicality above 0.99",
        {name: measure_decisions(*sets[name], arguments.splits, seed) for name in large},
    )


if __name__ == "__main__":
    main()
