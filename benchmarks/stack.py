"""Time the stack's ``predict_proba`` beside tree ensembles, with missing values, and under jit.

python benchmarks/stack.py --data DATA [--jit]
"""

import argparse
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from real_data import load_datasets
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from timing import print_table, time_calls

import bayesgauss as bg

MIN_FEATURE_COUNT = 8
MAX_FEATURE_COUNT = 57
MAX_TRAINING_ROW_COUNT = 3000
SCORED_ROW_COUNT = 30_000
MISSING_FRACTION = 0.1
BUDGET_SECONDS = 0.1


def time_predictions(X: np.ndarray, y: np.ndarray, with_jit: bool) -> dict[str, float]:
    """Return the warm times in ms of one data set, and their ratios."""
    rng = np.random.default_rng(0)
    training = rng.permutation(len(X))[:MAX_TRAINING_ROW_COUNT]
    stack, bayesian, likelihood, boosting, forest = (
        estimator.fit(X[training], y[training])
        for estimator in (
            bg.AutoGaussianClassifier(),
            bg.BayesianGaussianClassifier(),
            bg.GaussianClassifier(),
            HistGradientBoostingClassifier(random_state=0),
            RandomForestClassifier(300, n_jobs=-1, random_state=0),
        )
    )
    complete = rng.choice(X, SCORED_ROW_COUNT).astype(float)
    incomplete = np.where(rng.random(complete.shape) < MISSING_FRACTION, np.nan, complete)
    calls = {
        "boosting": partial(boosting.predict_proba, complete),
        "forest": partial(forest.predict_proba, complete),
    }
    models = {"stack": stack, "Bayesian": bayesian, "ML": likelihood}
    for name, model in models.items():
        calls[name] = partial(model.predict_proba, complete)
        calls[f"{name} NaN"] = partial(model.predict_proba, incomplete)
    calls["one row"] = partial(stack.predict_proba, pd.DataFrame(complete[:1]))
    if with_jit:
        arguments = jax.device_put((stack.discriminant_, complete))
        compiled = jax.jit(bg.predict_proba)
        calls["jit"] = lambda: np.asarray(compiled(*arguments))
    table = time_calls(calls, BUDGET_SECONDS)
    warm = table.warm
    row = {
        **warm,
        "× faster peer / stack": min(warm["boosting"], warm["forest"]) / warm["stack"],
        **{f"× {name} NaN": warm[f"{name} NaN"] / warm[name] for name in models},
    }
    if with_jit:
        np.testing.assert_allclose(table.result["jit"], table.result["stack"], rtol=0, atol=1e-9)
        row |= {"jit first": table["first"]["jit"], "× jit / stack": warm["jit"] / warm["stack"]}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of .npz files with arrays X and y")
    parser.add_argument("--jit", action="store_true", help="also time jax.jit(bg.predict_proba)")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    rows = {
        name: time_predictions(X, y, options.jit)
        for name, (X, y) in load_datasets(options.data).items()
        if MIN_FEATURE_COUNT <= X.shape[1] <= MAX_FEATURE_COUNT
    }
    print_table(f"predict_proba on {SCORED_ROW_COUNT:,} rows, in ms", rows)


if __name__ == "__main__":
    main()
