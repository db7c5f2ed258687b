"""Held-out log loss on tables with categorical columns, against scikit-learn's classifiers.

Usage: python benchmarks/mixed.py DIRECTORY [--seeds 11 12 13]
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import bayesgauss as bg


def create_classifiers() -> dict:
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
        remainder=make_pipeline(SimpleImputer(), StandardScaler()),
    )
    return {
        "calibrated": bg.BayesianGaussianClassifier(calibrate=True),
        "auto": bg.AutoGaussianClassifier(),
        "logistic": make_pipeline(encoder, LogisticRegression(max_iter=2000)),
        "boosting": HistGradientBoostingClassifier(random_state=0),
    }


def evaluate_table(path: Path, seeds: list[int]) -> dict[str, float]:
    """Return each classifier's mean log loss over three stratified 70/30 splits a seed."""
    X = pd.read_csv(path)
    y = X.pop("label")
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    splitters = [StratifiedShuffleSplit(3, test_size=0.3, random_state=seed) for seed in seeds]
    splits = [split for splitter in splitters for split in splitter.split(X, y)]
    options = {"cv": splits, "scoring": "neg_log_loss", "error_score": "raise"}
    return {
        name: -np.mean(cross_val_score(classifier, X, y, **options))
        for name, classifier in create_classifiers().items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="CSV files with a column named label")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13], help="of the splits")
    arguments = parser.parse_args()
    paths = sorted(arguments.directory.glob("*.csv"))
    table = pd.DataFrame({path.stem: evaluate_table(path, arguments.seeds) for path in paths}).T
    table["auto / logistic"] = table["auto"] / table["logistic"]
    print(table.to_string(float_format="{:.4f}".format))
    print(f"auto / boosting: {gmean(table['auto'] / table['boosting']):.3f}")


if __name__ == "__main__":
    main()
