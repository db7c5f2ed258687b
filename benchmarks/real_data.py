"""The real data sets and the scikit-learn peers that the benchmarks share."""

from pathlib import Path

import numpy as np
from sklearn import datasets
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

SHRINKAGES = [0.001, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9]


def load_datasets(directory: Path | None) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return scikit-learn's four sets, and those in a directory's .npz files (arrays X and y).

    Sets with missing values or more columns than rows are omitted: the peers cannot fit them.
    """
    names = ("iris", "wine", "breast_cancer", "digits")
    sets = {name: getattr(datasets, f"load_{name}")(return_X_y=True) for name in names}
    for path in sorted(directory.glob("*.npz")) if directory else ():
        with np.load(path) as arrays:
            X, y = arrays["X"], arrays["y"]
        if len(X) > X.shape[1] and not np.isnan(X).any():
            sets[path.stem] = X, y
    return sets


def create_shrunk_qda(shrinkage=None):
    qda = QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=shrinkage)
    return make_pipeline(StandardScaler(), qda)


def create_grid_searched_qda():
    grid = {"quadraticdiscriminantanalysis__shrinkage": SHRINKAGES}
    return GridSearchCV(create_shrunk_qda(), grid, cv=5)


class TunedSVM(BaseEstimator):
    """An RBF SVM with C and gamma from a 3-fold search, then temperature-scaled."""

    def fit(self, X, y):
        grid = {"C": [1, 10, 100], "gamma": [factor / X.shape[1] for factor in (0.2, 1, 3)]}
        search = GridSearchCV(SVC(), grid, cv=3, refit=False).fit(X, y)
        self.calibrated_ = CalibratedClassifierCV(
            SVC(**search.best_params_), method="temperature", cv=3, ensemble=False
        ).fit(X, y)
        self.classes_ = self.calibrated_.classes_
        return self

    def predict_proba(self, X):
        return self.calibrated_.predict_proba(X)


def create_gaussian_peers():
    return {
        "QDA": QuadraticDiscriminantAnalysis(),
        "QDA auto": create_shrunk_qda("auto"),
        "QDA grid": create_grid_searched_qda(),
        "LDA auto": LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"),
        "GaussianNB": GaussianNB(),
    }


def create_general_peers():
    return {
        "logistic": make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)),
        "SVM": make_pipeline(StandardScaler(), TunedSVM()),
        "forest": RandomForestClassifier(300, random_state=0),
        "boosting": HistGradientBoostingClassifier(random_state=0),
    }
