"""Save and load fitted classifiers, without pickle."""

from __future__ import annotations

import copy
import dataclasses
import os
from typing import Any

import numpy as np

from bayesgauss.core.conjugate import NIW
from bayesgauss.core.shrinkage import Shrinkage
from bayesgauss.core.statistics import ClassStatistics
from bayesgauss.data.arguments import create_seed
from bayesgauss.estimators.automatic import AutoGaussianClassifier
from bayesgauss.estimators.base import BaseClassifier
from bayesgauss.estimators.bayesian import BayesianGaussianClassifier
from bayesgauss.estimators.maximum_likelihood import GaussianClassifier
from bayesgauss.estimators.mixture import BayesianMixtureClassifier
from bayesgauss.fitting.result import FitResult, get_fit_result
from bayesgauss.io.archive import Arrays, read_archive, write_archive
from bayesgauss.io.migration import MIGRATIONS
from bayesgauss.io.schema import decode_value, encode_value
from bayesgauss.model.model import Model

FORMAT_VERSION = 3
_CLASSIFIERS: dict[str, type[BaseClassifier]] = {
    "GaussianClassifier": GaussianClassifier,
    "BayesianGaussianClassifier": BayesianGaussianClassifier,
    "BayesianMixtureClassifier": BayesianMixtureClassifier,
    "AutoGaussianClassifier": AutoGaussianClassifier,
}


def save(classifier: BaseClassifier, path: str | os.PathLike[str]) -> None:
    """Write a fitted classifier to a file, atomically.

    Parameters
    ----------
    classifier : classifier
        Any fitted bayesgauss classifier. A ``random_state`` that is a Generator or a RandomState
        is saved as an integer seed.
    path : str or path
        Used exactly, with no suffix added. If writing fails, an existing file is kept.

    Returns
    -------
    None

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import bayesgauss as bg
    >>> model = bg.GaussianClassifier().fit([[0], [1], [4], [5]], ["a", "a", "b", "b"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     bg.save(model, path := pathlib.Path(directory, "model.bg"))
    ...     path.exists()
    True
    """
    if type(classifier) not in _CLASSIFIERS.values():
        raise ValueError(
            f"Cannot save a {type(classifier).__name__}. Call save(classifier, path) with a fitted "
            f"{' or '.join(_CLASSIFIERS)}."
        )
    result = get_fit_result(classifier).without_rows
    parameters = classifier.get_params(deep=False)
    content = {
        "classifier": type(classifier).__name__,
        "parameters": {name: _simplify_parameter(value) for name, value in parameters.items()},
        "result": dataclasses.replace(result, model=_attach_derived_priors(result.model)),
    }
    arrays: Arrays = {}
    header = {key: encode_value(value, arrays) for key, value in content.items()}
    write_archive(path, {"bayesgauss_format": FORMAT_VERSION} | header, arrays)


def load(path: str | os.PathLike[str]) -> Any:
    """Read a classifier that ``save`` wrote, in this release or an earlier one.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    classifier
        It predicts as it did when saved, and a stream continues with ``partial_fit``.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model, or has a newer format.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import bayesgauss as bg
    >>> model = bg.GaussianClassifier().fit([[0], [1], [4], [5]], [0, 0, 1, 1])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     bg.save(model, path := pathlib.Path(directory, "model.bg"))
    ...     bg.load(path).predict([[4.5]])
    array([1])
    """
    with open(path, "rb") as file:
        try:
            header, arrays = read_archive(file)
            if (version := header["bayesgauss_format"]) <= FORMAT_VERSION:
                for earlier in range(version, FORMAT_VERSION):
                    header = MIGRATIONS[earlier](header, arrays)
                return _restore_classifier(header, arrays)
        except MemoryError:
            raise
        except Exception as error:  # damage raises any of a dozen exception types
            raise ValueError(
                f"{os.fspath(path)} is damaged, or is not a bayesgauss model ({error}). Restore it "
                "from a copy, or fit and save the model again."
            ) from error
    raise ValueError(
        f"{os.fspath(path)} has format version {version}, but this bayesgauss reads versions up to "
        f"{FORMAT_VERSION}. Upgrade bayesgauss."
    )


def _simplify_parameter(value: Any) -> Any:
    if isinstance(value, NIW):  # its fields may be data frames
        fields = value.mean, value.kappa, value.df, value.scale
        return NIW(*(np.asarray(field, np.float64)[()] for field in fields))
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return create_seed(copy.deepcopy(value))
    return np.dtype(value).name if isinstance(value, np.dtype | type) else value


def _attach_derived_priors(model: Model) -> Model:
    """Store each automatic prior in full, so that a later release need not derive it alike."""
    members = (
        each.copy_with(saved_prior=each.niw) if isinstance(each.prior, Shrinkage) else each
        for each in model.members
    )
    return model.copy_with(members=tuple(members))


def _restore_classifier(header: dict[str, Any], arrays: Arrays) -> BaseClassifier:
    classifier = _CLASSIFIERS[header["classifier"]](**decode_value(header["parameters"], arrays))
    classifier.fit_result_ = decode_value(header["result"], arrays)
    _validate_shapes(classifier.fit_result_)
    return classifier


def _validate_shapes(result: FitResult) -> None:
    """Raise ``ValueError`` unless the sizes in the header are those of the arrays."""
    class_count = len(result.classes)
    schema = result.schema
    is_valid = _has_shape(result.summary.statistics, class_count, schema.feature_count)
    is_valid &= schema.columns is None or len(schema.columns) == schema.feature_count
    is_valid &= result.model.class_weight.shape == (class_count,)
    is_valid &= len(result.model.weights) == len(result.model.members)
    for member in result.model.members if is_valid else ():
        features = member.features
        classes = member.component_classes
        level_counts = schema.features.level_counts if schema.features else None
        feature_count = schema.feature_count
        if features is not None:
            is_valid &= features.level_counts == (level_counts or (0,) * feature_count)
            if features.level_frequency is not None:
                feature_count += len(features.level_frequency)
            if features.columns is not None:
                is_valid &= set(features.columns.tolist()) <= set(range(feature_count))
                feature_count = len(features.columns)
        is_valid &= np.array_equal(np.unique(classes), np.arange(class_count))
        is_valid &= _has_shape(member.statistics, len(classes), feature_count)
    if not is_valid:
        raise ValueError("its arrays do not match its classes and columns")


def _has_shape(statistics: ClassStatistics, component_count: int, feature_count: int) -> bool:
    shape = (component_count, feature_count)
    factor = statistics.factor
    return (
        min(shape) > 0
        and statistics.count.shape + statistics.minimum.shape == statistics.mean.shape == shape
        and statistics.scatter.shape
        == (statistics.structure.get_stack_shape(*shape) if factor is None else shape)
        and (factor is None or factor.shape[::2] == shape)
    )
