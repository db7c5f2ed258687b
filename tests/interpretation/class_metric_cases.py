"""Simulations that compare ``summary().class_metrics`` with a large test set."""

import numpy as np
from sklearn.metrics import confusion_matrix, roc_auc_score

import bayesgauss as bg

METRICS = ["sensitivity", "specificity", "ppv", "npv", "auc"]
# ``sizes`` counts each class's subjects, and ``icc`` is the fraction of variance between subjects.
CASES = {
    "balanced": {"sizes": [100, 100, 100]},
    "small": {"sizes": [10, 10]},
    "rare class": {"sizes": [300, 8], "separation": 2.5},
    "other priors": {"sizes": [100, 60, 10], "class_prior": [0.1, 0.3, 0.6]},
    "noise": {"sizes": [40, 40], "separation": 0},
    "groups": {"sizes": [10, 10], "group_size": 15, "icc": 0.8},
    "few groups": {"sizes": [12, 4], "group_size": 15, "icc": 0.8, "separation": 2.5},
    "weak groups": {"sizes": [15, 15], "group_size": 10, "icc": 0.1},
    "crossed groups": {"sizes": [12, 12, 12], "group_size": 8, "icc": 0.8, "is_crossed": True},
}


def simulate_subjects(rng, sizes, separation=1.8, group_size=1, icc=0, is_crossed=False):
    labels = np.arange(len(sizes)).repeat(sizes).repeat(group_size)
    groups = np.arange(sum(sizes)).repeat(group_size)
    if is_crossed:
        groups %= sizes[0]
    rows = np.sqrt(icc) * rng.normal(size=(sum(sizes), 4))[groups]
    rows += np.sqrt(1 - icc) * rng.normal(size=rows.shape)
    rows += separation / np.sqrt(2) * np.eye(4)[labels]
    return rows, labels, groups if group_size > 1 else None


def compute_expected_metrics(labels, predicted, proba, class_weight, prior):
    """Return a (class, metric) array by the textbook definitions."""
    rates = confusion_matrix(labels, predicted, normalize="true")
    weight = (class_weight / np.bincount(labels))[labels]
    joint = prior[:, None] * rates
    expected = []
    for k in range(len(prior)):
        is_other = np.arange(len(prior)) != k
        specificity = 1 - np.average(rates[is_other, k], weights=class_weight[is_other])
        with np.errstate(invalid="ignore"):
            ppv = joint[k, k] / joint[:, k].sum()
            npv = joint[is_other][:, is_other].sum() / joint[:, is_other].sum()
        auc = roc_auc_score(labels == k, proba[:, k], sample_weight=weight)
        expected.append([rates[k, k], specificity, ppv, npv, auc])
    return np.array(expected)


def measure_coverage(repeat_count, sizes, class_prior=None, separation=1.8, **design):
    """Return the coverage and the mean width of the intervals, by class and metric."""
    rng = np.random.default_rng(0)
    test_rows, test_labels, _ = simulate_subjects(rng, [3000] * len(sizes), separation)
    is_covered = []
    widths = []
    for _ in range(repeat_count):
        rows, labels, groups = simulate_subjects(rng, sizes, separation, **design)
        model = bg.BayesianGaussianClassifier(class_prior=class_prior)
        table = model.fit(rows, labels, groups=groups).summary().class_metrics
        _, lower, upper = table.to_numpy().T.reshape(3, len(sizes), -1)
        expected = compute_expected_metrics(
            test_labels,
            model.predict(test_rows),
            model.with_class_prior(None).predict_proba(test_rows),
            np.array(sizes),
            model.class_prior_,
        )
        # A model that never predicts a class has no predictive value to cover.
        is_inside = (lower <= expected + 1e-12) & (expected <= upper + 1e-12)
        is_covered.append(np.where(np.isnan(expected), np.nan, is_inside))
        widths.append(upper - lower)
    return np.nanmean(is_covered, 0), np.mean(widths, 0)
