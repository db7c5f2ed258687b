"""Validate the priors that users give, and convert them to the core's form."""

from typing import Any

import numpy as np

from bayesgauss.core.conjugate import NIW, expand_prior
from bayesgauss.core.structure import Structure


def validate_class_prior(
    class_prior: Any, classes: np.ndarray, count: np.ndarray
) -> np.ndarray | None:
    """Return probabilities in the order of ``classes``, from a sequence, a mapping or "uniform"."""
    if class_prior is None:
        return None
    names = classes.tolist()
    if hasattr(class_prior, "keys"):
        if set(class_prior.keys()) != set(names):
            raise ValueError(
                f"class_prior names the classes {list(class_prior.keys())}, but the model has "
                f"{names}. Give one probability for each."
            )
        class_prior = [class_prior[name] for name in names]
    if isinstance(class_prior, str):
        if class_prior != "uniform":
            raise ValueError(
                f"class_prior is {class_prior!r}. Give one probability for each class, or "
                "'uniform'."
            )
        class_prior = np.full(len(names), 1 / len(names))
    prior = np.array(class_prior, np.float64)
    if prior.shape != classes.shape:
        raise ValueError(
            f"class_prior has {prior.size} entries for {len(names)} classes. Give one probability "
            "for each, in sorted order; with partial_fit, declare them all with classes=."
        )
    if not ((prior >= 0).all() and abs(prior.sum() - 1) < 1e-5):
        raise ValueError(
            f"class_prior is {prior.tolist()}. Give non-negative probabilities that sum to 1."
        )
    if not prior[count > 0].any():
        raise ValueError(
            "class_prior is 0 for every class that has rows. Make one of them positive."
        )
    return prior / prior.sum()


def validate_prior_columns(prior: Any, columns: tuple[Any, ...] | None) -> None:
    """Raise ``ValueError`` for a prior labelled by the fitted columns in another order."""
    for name, value in vars(prior).items() if isinstance(prior, NIW) and columns else ():
        for axis in getattr(value, "axes", ()):
            if tuple(axis) != columns and set(axis) == set(columns or ()):
                raise ValueError(
                    f"The prior's {name} has the columns of X in another order. Reorder it with "
                    ".reindex."
                )


def validate_niw(prior: NIW, feature_count: int, structure: Structure) -> NIW:
    """Return the prior with a (D,) mean, and a (D, D) scale if dense or else a (D,) one."""
    given = NIW(*(np.array(value, np.float64) for value in vars(prior).values()))
    expanded = expand_prior(given, feature_count, structure)
    for name, value in vars(given).items():
        if not np.isfinite(value).all():
            raise ValueError(f"The prior's {name} holds NaN or an infinity. Make it finite.")
    if given.kappa < 0:
        raise ValueError(f"The prior's kappa is {given.kappa}. It counts rows: make it 0 or more.")
    scale = given.scale
    variances = np.diag(scale) if scale.ndim == 2 else scale
    valid = bool((variances >= 0).all())
    if valid and scale.ndim == 2:
        unit = np.sqrt(np.where(variances > 0, variances, 1))
        standard = scale / unit / unit[:, None]
        valid = np.allclose(standard, standard.T) and np.linalg.eigvalsh(standard)[0] > -1e-9
    if not valid:
        raise ValueError(
            "The prior's scale is not symmetric and positive semi-definite. Use a covariance "
            "matrix, or positive variances."
        )
    return expanded
