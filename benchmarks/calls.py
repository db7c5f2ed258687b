"""Time every public call on a small and a large table, to show any that stands out. In ms."""

import argparse
import io
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.naive_bayes import GaussianNB
from speed import CLASSIFIERS, simulate_data
from timing import print_table, run_sections, time_calls

import bayesgauss as bg

FEATURE_COUNT, CLASS_COUNT = 16, 5
ALL_CLASSIFIERS = CLASSIFIERS | {
    "mixture": bg.BayesianMixtureClassifier,
    "stack": bg.AutoGaussianClassifier,
}
METHODS = [
    "predict_proba",
    "predict_set",
    "atypicality",
    "estimate_class_prior",
    "score_samples",
    "transform",
]


def insert_missing_values(X):
    return np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)


def print_times(title: str, row_counts: list[int], create_calls) -> None:
    """Time ``create_calls(estimator_class, X, y)`` for each classifier and row count."""
    for row_count in row_counts:
        X, y = simulate_data(row_count, FEATURE_COUNT, CLASS_COUNT)
        rows = {}
        for name, estimator_class in ALL_CLASSIFIERS.items():
            timings = time_calls(create_calls(estimator_class, X, y), budget_seconds=0)
            for call, (first, warm, _) in timings.iterrows():
                rows.setdefault(call, {}).update({f"{name}, first": first, name: warm})
        print_table(f"{title}: {row_count:,} × {FEATURE_COUNT}, {CLASS_COUNT} classes", rows)


def benchmark_fit(row_counts):
    def create_calls(estimator_class, X, y):
        frame, index = pd.DataFrame(X).add_prefix("x"), np.arange(len(X))
        levels = {f"x{j}": pd.cut(X[:, j], 5).rename_categories(str) for j in range(4)}
        unlabeled = np.where(index % 5, -1, y)
        return {
            "array": partial(estimator_class().fit, X, y),
            "data frame": partial(estimator_class().fit, frame, y),
            "weights": partial(estimator_class().fit, X, y, 1 + index % 3),
            "groups": partial(estimator_class().fit, X, y, groups=index % 20),
            "4 categorical": partial(estimator_class().fit, frame.assign(**levels), y),
            "10% missing": partial(estimator_class().fit, insert_missing_values(X), y),
            "80% unlabelled": partial(estimator_class(unlabeled_value=-1).fit, X, unlabeled),
        }

    print_times("fit", row_counts, create_calls)


def benchmark_fitted(row_counts):
    test_set = simulate_data(500, FEATURE_COUNT, CLASS_COUNT, seed=1)

    def save_and_load(model):
        with tempfile.TemporaryDirectory() as directory:
            bg.save(model, path := Path(directory, "model"))
            bg.load(path)

    def create_calls(estimator_class, X, y):
        model = estimator_class().fit(X, y)
        return {name: partial(getattr(model, name), X) for name in METHODS} | {
            "predict_proba, 10% missing": partial(model.predict_proba, insert_missing_values(X)),
            "loo_proba": partial(model.loo_proba, X, y),
            "loo": partial(bg.loo, model, X, y),
            "uncertainty, up to 2,000 rows": partial(bg.uncertainty, model, X[:2000]),
            "feature_importance, 500 new rows": partial(bg.feature_importance, model, *test_set),
            "summary": lambda: str(getattr(model, "best_estimator_", model).summary()),
            "sample": partial(model.sample, len(X)),
            "save and load": partial(save_and_load, model),
        }

    print_times("Fitted classifiers", row_counts, create_calls)


def benchmark_streams(row_counts):
    def fit_batches(estimator_class, X, y):
        model = estimator_class()
        for start in range(0, len(X), 100):
            model.partial_fit(X[start : start + 100], y[start : start + 100], range(CLASS_COUNT))

    rows = {}
    for row_count in row_counts:
        X, y = simulate_data(row_count, FEATURE_COUNT, CLASS_COUNT)
        classes = CLASSIFIERS | {"GaussianNB": GaussianNB}
        calls = {name: partial(fit_batches, each, X, y) for name, each in classes.items()}
        rows["partial_fit, 100 rows at a time", row_count] = time_calls(calls)["warm"].to_dict()
        for name, estimator_class in CLASSIFIERS.items():
            first, *others = (estimator_class().fit(X[j::4], y[j::4]) for j in range(4))
            calls[name] = partial(first.merge, *others)
        del calls["GaussianNB"]
        rows["merge of 4 parts", row_count] = time_calls(calls)["warm"].to_dict()
    print_table("Streams", rows)


def benchmark_analysis(row_counts):
    def draw_plot(function, *arguments, **keywords):
        figure = getattr(bg.plot, function)(*arguments, **keywords).figure
        figure.savefig(io.BytesIO())
        plt.close(figure)

    rows = {}
    for row_count in row_counts:
        X, y = simulate_data(row_count, FEATURE_COUNT, CLASS_COUNT)
        model, subset = bg.BayesianGaussianClassifier().fit(X, y), X[:2000]
        posterior = model.sample_posterior(random_state=0)
        result = bg.uncertainty(posterior, subset)
        calls = {
            "compare": partial(bg.compare, X, y),
            "sample_posterior": model.sample_posterior,
            "uncertainty, up to 2,000 rows": partial(bg.uncertainty, posterior, subset),
            "the same, 10% missing": partial(
                bg.uncertainty, posterior, insert_missing_values(subset)
            ),
            "probability_intervals": partial(draw_plot, "probability_intervals", result),
            "uncertainty_map": partial(draw_plot, "uncertainty_map", model, posterior=posterior),
        }
        for name in ("canonical", "mahalanobis_qq", "decision_regions"):
            calls[name] = partial(draw_plot, name, model, X, y)
        for call, (first, warm, _) in time_calls(calls, budget_seconds=0).iterrows():
            times = {f"{row_count:,} rows, first": first, f"{row_count:,} rows": warm}
            rows.setdefault(call, {}).update(times)
    print_table("The Bayesian classifier's posterior, comparisons and plots", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row-counts", type=int, nargs="+", default=[500, 100_000])
    run_sections(parser, [benchmark_fit, benchmark_fitted, benchmark_streams, benchmark_analysis])


if __name__ == "__main__":
    main()
