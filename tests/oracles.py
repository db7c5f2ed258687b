"""Textbook formulas in NumPy and SciPy, written apart from the library to check it."""

import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax
from sklearn.base import clone

import bayesgauss as bg


def simulate_gaussian_data(n_rows=90, n_features=5, n_classes=3, seed=0):
    """Overlapping classes of unequal size and shape."""
    rng = np.random.default_rng(seed)
    fraction = np.arange(2, n_classes + 2)
    y = rng.choice(n_classes, n_rows, p=fraction / fraction.sum())
    mixing = np.eye(n_features) + 0.3 * rng.normal(size=(n_classes, n_features, n_features)) * min(
        1, 2 / n_features**0.5
    )
    noise = np.einsum("nij,nj->ni", mixing[y], rng.normal(size=(n_rows, n_features)))
    return rng.normal(size=(n_classes, n_features))[y] / n_features**0.5 + noise, y


def create_prior(n_features):
    scale = np.eye(n_features) * np.linspace(1, 2, n_features) + 0.3
    return bg.NIW(mean=np.linspace(-1, 1, n_features), kappa=0.7, df=n_features + 2.5, scale=scale)


def ml_covariances(X, y, covariance_type):
    """Return a dense matrix for each class."""
    classes, counts = np.unique(y, return_counts=True)
    each = np.array([np.atleast_2d(np.cov(X[y == k].T, bias=True)) for k in classes])
    if covariance_type == "tied":
        return np.array([np.average(each, 0, counts)] * len(classes))
    if covariance_type == "spherical":
        return np.array([np.eye(len(c)) * np.trace(c) / len(c) for c in each])
    return each * np.eye(X.shape[1]) if covariance_type == "diag" else each


def ml_log_joint(X, y, X_new, covariance_type):
    return np.column_stack(
        [
            np.log(np.mean(y == k)) + stats.multivariate_normal(X[y == k].mean(0), c).logpdf(X_new)
            for k, c in zip(np.unique(y), ml_covariances(X, y, covariance_type), strict=True)
        ]
    )


def predictive_log_joint(X, y, X_new, covariance_type, prior, n_classes, keep=slice(None)):
    """Return log p(x, k | data) over the columns in ``keep``, updating one row at a time."""
    d = X.shape[1]
    mean = np.tile(np.broadcast_to(prior.mean, d), (n_classes, 1)).astype(float)
    kappa, scatter = np.full(n_classes, float(prior.kappa)), np.zeros((n_classes, d, d))
    for row, k in zip(X, y, strict=True):
        residual = row - mean[k]
        scatter[k] += kappa[k] / (kappa[k] + 1) * np.outer(residual, residual)
        kappa[k] += 1
        mean[k] += residual / kappa[k]
    columns = []
    for k, n in enumerate(np.bincount(y, minlength=n_classes)):
        inflation = (kappa[k] + 1) / kappa[k]
        if covariance_type == "diag":
            scale = np.sqrt(np.diag(prior.scale + scatter[k]) * inflation / (prior.df + n))
            density = stats.t(prior.df + n, mean[k], scale).logpdf(X_new)[:, keep].sum(1)
        else:
            df, psi = {
                "full": (prior.df + n - d + 1, prior.scale + scatter[k]),
                "tied": (prior.df + len(y) - d + 1, prior.scale + scatter.sum(0)),
                "spherical": (prior.df + n * d, np.eye(d) * np.trace(prior.scale / d + scatter[k])),
            }[covariance_type]
            shape = (psi * inflation / df)[keep][:, keep]
            density = stats.multivariate_t(mean[k, keep], shape, df).logpdf(X_new[:, keep])
        columns.append(np.log((n + 1) / (len(y) + n_classes)) + np.atleast_1d(density))
    return np.column_stack(columns)


def compute_component_log_density(discriminant, index, row):
    """Return one component's log-density of one row's observed values."""
    d, observed = discriminant, ~np.isnan(row)
    whitener = d.whitener[index % len(d.whitener)]
    whitener, inner = whitener if whitener.ndim == 2 else np.diag(whitener), np.eye(len(row))
    if d.correction is not None:
        inner = inner - d.correction[index].T @ d.correction[index]
    scale = d.spread[index] * np.linalg.inv(whitener.T @ inner @ whitener)[observed][:, observed]
    residual = (row - d.mean[index])[observed]
    if d.df is None:
        return stats.multivariate_normal.logpdf(residual, cov=scale)
    if d.covariance_type == "diag":
        return stats.t.logpdf(residual, d.df[index], scale=np.sqrt(np.diag(scale))).sum()
    return stats.multivariate_t.logpdf(residual, shape=scale, df=d.df[index])


def compute_class_log_densities(discriminant, row):
    """Return each class's log-density of one numeric row, without the Jacobian of a transform."""
    if (features := discriminant.features) is not None and features.columns is not None:
        row = np.array(
            [*map(np.interp, row[features.columns], features.knots, features.knot_scores)]
        )
    elif features is not None:
        scale = np.where(features.scale > 0, features.scale, 1)
        row = np.where(features.scale > 0, np.arcsinh((row - features.center) / scale), row)
    indices, classes = range(len(discriminant.mean)), discriminant.component_class
    scores = np.array([compute_component_log_density(discriminant, m, row) for m in indices])
    if classes is None:
        return scores
    scores += discriminant.log_weight
    return np.array([logsumexp(scores[classes == k]) for k in np.unique(classes)])


def compute_logits_by_row(discriminant, X):
    """Return the discriminants of a model or a stack, up to a constant in each row."""
    is_stack = isinstance(discriminant, bg.StackedDiscriminant)
    members = discriminant.members if is_stack else [discriminant]
    weights = discriminant.weights if is_stack else [1 / discriminant.temperature]

    def compute_redundancy(member):
        columns = None if member.features is None else member.features.columns
        is_observed = ~np.isnan(X if columns is None else X[:, columns])
        return np.maximum(is_observed.sum(1, keepdims=True) - 1, 0) / (is_observed.shape[1] - 1)

    scores = discriminant.class_offset * compute_redundancy(members[0]) if is_stack else 0
    for weight, member in zip(weights, members, strict=True):
        gain = member.temperature / (1 + (member.temperature - 1) * compute_redundancy(member))
        scores += weight * gain * [compute_class_log_densities(member, row) for row in X]
    if is_stack:
        ratio = np.exp(scores - scores.max(1, keepdims=True))
        scores = np.log(ratio + discriminant.min_likelihood_ratio * (1 - ratio))
    return discriminant.log_prior + scores


def insert_missing_values(X, fraction, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X)


def fit_in_parts(model, method, X, y, weight=None):
    """Fit by "fit", or in three interleaved parts by "partial_fit" or "merge"."""
    if method == "fit":
        return model.fit(X, y, weight)
    parts = [(X[i::3], y[i::3], None if weight is None else weight[i::3]) for i in range(3)]
    if method == "merge":
        first, *others = (clone(model).fit(*part) for part in parts)
        return first.merge(*others)
    for rows, labels, weights in parts:
        model.partial_fit(rows, labels, sample_weight=weights)
    return model


def refit_without_each(model, X, y, rows):
    return np.vstack(
        [model.fit(np.delete(X, i, 0), np.delete(y, i)).predict_proba(X[[i]]) for i in rows]
    )


def normalize(log_joint):
    return softmax(log_joint, axis=1)


def assert_same(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def assert_valid(proba):
    assert np.isfinite(proba).all()
    assert (proba >= 0).all()
    assert_same(proba.sum(1), 1)
