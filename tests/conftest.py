from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from sklearn.datasets import load_iris, load_wine

import bayesgauss as bg

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    """Load a data set that is kept outside the repository, such as "vowel", or skip."""

    def load_dataset(name):
        path = SHARED_DATA_DIRECTORY / f"{name}.npz"
        if not path.exists():
            pytest.skip(f"needs ../shared/data/{name}.npz, which is not part of the repository")
        with np.load(path) as arrays:
            return dict(arrays)

    return load_dataset


@pytest.fixture
def iris():
    return load_iris(return_X_y=True)


@pytest.fixture
def wine():
    return load_wine(return_X_y=True)


@pytest.fixture(params=["full", "tied", "diag", "spherical"])
def covariance_type(request):
    return request.param


@pytest.fixture(params=["GaussianClassifier", "BayesianGaussianClassifier"])
def create_classifier(request, covariance_type):
    """Create each of the two single-Gaussian classifiers with each covariance type."""
    return lambda **parameters: getattr(bg, request.param)(covariance_type, **parameters)


@pytest.fixture(params=["fit", "partial_fit", "merge"])
def fit_method(request):
    """Each way of fitting that ``oracles.fit_in_parts`` takes."""
    return request.param
