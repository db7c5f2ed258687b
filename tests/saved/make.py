"""Write each missing fixture of the current format version, with its predictions."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_iris

import bayesgauss as bg
from bayesgauss.io.storage import FORMAT_VERSION

iris = load_iris(as_frame=True)
numeric, y = iris.data, iris.target_names[iris.target]
mixed = numeric.assign(site=["north", "south", None] * 50)
prior = bg.NIW([6, 3, 4, 1], 0.1, 3, np.eye(4))
fits = {
    "ml": (bg.GaussianClassifier("tied", class_prior=[0.5, 0.3, 0.2]).fit, numeric),
    "automatic": (bg.BayesianGaussianClassifier(calibrate=True).fit, numeric),
    "explicit": (bg.BayesianGaussianClassifier("diag", prior).fit, numeric),
    "stream": (bg.BayesianGaussianClassifier().partial_fit, mixed),
    "mixture": (bg.BayesianMixtureClassifier(tail_df=5, feature_transform="asinh").fit, mixed),
    "stack": (bg.AutoGaussianClassifier().fit, mixed),
}
sentinel = numeric.mask(np.eye(150, 4, dtype=bool) & (np.arange(4) == 0), 1e30)
fits["sentinel"] = lambda _, y: bg.GaussianClassifier().fit(sentinel, y), numeric
for name, (fit, X) in fits.items():
    path = Path(__file__).with_name(f"format{FORMAT_VERSION}-{name}.bg")
    if not path.exists():
        bg.save(model := fit(X, y), path)
        np.save(path.with_suffix(".npy"), model.predict_proba(X))
