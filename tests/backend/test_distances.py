"""Each of NumPy's distance kernels against the one-row formula."""

import numpy as np
import pytest

from bayesgauss.backend import NUMPY


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("row_count", "feature_count", "class_count"),
    [
        pytest.param(0, 5, 3, id="no rows"),
        pytest.param(3, 50, 4, id="matrix-vector products"),
        pytest.param(20, 9, 3, id="one matrix product"),
        pytest.param(700, 1, 2, id="one band"),
        pytest.param(900, 67, 11, id="bands of several sets of classes"),
        pytest.param(40, 401, 2, id="triangular products"),
    ],
)
def test_distances_match_the_one_row_formula(row_count, feature_count, class_count, dtype):
    rng = np.random.default_rng(0)
    whitener = np.tril(rng.normal(size=(class_count, feature_count, feature_count))).astype(dtype)
    offset = rng.normal(size=(class_count, feature_count)).astype(dtype)
    X = rng.normal(size=(row_count, feature_count)).astype(dtype)
    expected = [
        [np.square(matrix @ row - vector).sum() for row in X.astype(float)]
        for matrix, vector in zip(whitener, offset, strict=True)
    ]
    actual, tolerance = (
        NUMPY.compute_triangular_distances(whitener, offset, X),
        50 * np.finfo(dtype).eps,
    )
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)


@pytest.mark.parametrize("shape", [(1, 1), (3, 700), (1001, 3), (50, 20)])
def test_extremes_match_numpy(shape):
    X = np.random.default_rng(0).normal(size=shape)
    X[-1, 0] = 99  # in the rows after the last whole run
    np.testing.assert_array_equal(NUMPY.find_extremes(X), (X.min(0), X.max(0)))
