"""Containers, labels, parameters and limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from oracles import assert_same, assert_valid, fit_in_parts, simulate_gaussian_data

import bayesgauss as bg
from bayesgauss.data.tables import read_training_table

NAMES = ["a", "b", "mass", "d"]


def copy_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


CONTAINERS = {
    "list": np.ndarray.tolist,
    "int16": lambda X: X.astype(np.int16),
    "uint8": lambda X: X.astype(np.uint8),
    "big-endian": lambda X: X.astype(">f8"),
    "longdouble": lambda X: X.astype(np.longdouble),
    "object": lambda X: X.astype(object),
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "read-only": copy_read_only,
    "masked": np.ma.masked_array,
    "jax": jnp.asarray,
    "bfloat16": lambda X: jnp.asarray(X, jnp.bfloat16),
    "pandas": lambda X: pd.DataFrame(X, columns=NAMES),
    "nullable": lambda X: pd.DataFrame(X, columns=NAMES).convert_dtypes(),
    "arrow": lambda X: pd.DataFrame(X, columns=NAMES).convert_dtypes(dtype_backend="pyarrow"),
    "pyarrow": lambda X: pa.table(list(X.T), NAMES),
    "polars": lambda X: pl.DataFrame(X, schema=NAMES).cast({"a": pl.Int8}),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_agree(iris, container):
    X, y = np.round(iris[0] * 10), iris[1]
    given = CONTAINERS[container](X)
    expected = bg.GaussianClassifier().fit(X, y).predict_proba(X)
    with jax.enable_x64(True):  # JAX arrays come back in the caller's precision
        proba = np.asarray(bg.GaussianClassifier().fit(given, y).predict_proba(given))
    assert_same(proba, expected, 1e-12)


def test_every_way_to_mark_a_missing_value(create_classifier, iris):
    X, y = iris
    X[::7, 1] = np.nan
    expected = create_classifier().fit(X, y).predict_proba(X)
    masked = np.ma.masked_equal(np.nan_to_num(X, nan=-999), -999)
    nullable = pd.DataFrame(X).astype("Float64")
    for given in (masked, nullable, nullable.astype(object), pl.DataFrame(X, nan_to_null=True)):
        assert_same(create_classifier().fit(given, y).predict_proba(given), expected, 1e-12)


@pytest.mark.parametrize("columns", [NAMES, [0, 1, 2, 3]])
def test_reordered_columns_raise(create_classifier, iris, columns):
    frame = pd.DataFrame(iris[0], columns=columns)
    model = create_classifier().fit(frame, iris[1])
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[columns[::-1]])
    with pytest.raises(ValueError, match="same order"):
        model.partial_fit(frame[columns[::-1]], iris[1])


@pytest.mark.parametrize("library", [pd, pl])
def test_bad_columns_are_named(iris, library):
    X, y = iris
    columns = dict(zip(NAMES, X.T, strict=True))
    with pytest.raises(ValueError, match=r"'mass' \(column 2\) holds text: 'heavy' in row 5"):
        text = ["heavy" if row == 5 else "1.5" for row in range(150)]
        bg.GaussianClassifier().fit(library.DataFrame(columns | {"mass": text}), y)
    with pytest.raises(ValueError, match=r"'mass' \(column 2\)"):
        dates = np.arange(150).astype("datetime64[ms]")
        bg.GaussianClassifier().fit(library.DataFrame(columns | {"mass": dates}), y)
    X[17, 2] = -np.inf
    with pytest.raises(ValueError, match=r"'mass' \(column 2\) is infinite in row 17"):
        bg.GaussianClassifier().fit(library.DataFrame(columns), y)


def test_a_shuffled_label_index_pairs_by_position_and_warns(create_classifier, iris):
    X, y = pd.DataFrame(iris[0]), pd.Series(iris[1], index=np.arange(150)[::-1])
    with pytest.warns(UserWarning, match="paired by position"):
        model = create_classifier().fit(X, y)
    assert_same(model.predict_proba(X), create_classifier().fit(*iris).predict_proba(iris[0]))


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([1, "1"], "mix int and str"),
        ([True, 2], "mix bool and int"),
        (["a", np.nan], "row 1 is missing"),
        ([0, None], "row 1 is missing"),
        ([0.5, 1], "continuous"),
    ],
)
def test_bad_labels_raise(create_classifier, iris, labels, cause):
    with pytest.raises(ValueError, match=cause):
        create_classifier().fit(iris[0], labels * 75)


@pytest.mark.parametrize("labels", [["b", "01"], [-3, 2**62], [False, True], [1.0, 2.0]])
@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, pd.Categorical, pl.Series])
def test_labels_keep_value_and_type(iris, labels, wrap):
    y = [labels[0]] * 50 + [labels[1]] * 100
    predicted = bg.GaussianClassifier().fit(iris[0], wrap(y)).predict(iris[0]).tolist()
    assert predicted == y
    assert type(predicted[0]) is type(labels[0])


@pytest.mark.parametrize("class_prior", [[1], [-0.2, 0.6, 0.6], [1, 1, 1], {0: 0.5, 1: 0.5}])
def test_bad_class_priors_raise(create_classifier, iris, class_prior):
    with pytest.raises(ValueError, match="class_prior"):
        create_classifier(class_prior=class_prior).fit(*iris)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"covariance_type": "diagonal"}, "Choose from"),
        ({"dtype": "int8"}, "float64"),
        ({"prior": "flat"}, "'auto'"),
        ({"calibrate": "no"}, "True or False"),
        ({"prior": bg.NIW([0, 0], 1, 6, 1)}, "mean has shape"),
        ({"prior": bg.NIW(0, -1, 6, 1)}, "kappa"),
        ({"prior": bg.NIW(0, 1, np.nan, 1)}, "df"),
        ({"prior": bg.NIW(0, 1, 6, np.eye(4) - 0.5)}, "positive semi-definite"),
        ({"prior": bg.NIW(0, 1, -60, 1)}, "improper"),
    ],
)
def test_bad_parameters_raise(iris, parameters, cause):
    with pytest.raises(ValueError, match=cause):
        bg.BayesianGaussianClassifier(**parameters).fit(*iris)


def test_leave_one_out_rejects_other_rows(iris):
    X, y = iris
    model = bg.GaussianClassifier().fit(X[::2], y[::2])
    for rows in (slice(1, None, 2), slice(None)):
        with pytest.raises(ValueError, match="not the rows"):
            model.loo_proba(X[rows], y[rows])
    with pytest.raises(ValueError, match="class means differ"):
        model.loo_proba(X[::2], y[::-2])
    assert_same(model.loo_proba(X[:20:2], y[:20:2]), model.loo_proba(X[::2], y[::2])[:10], 1e-12)


def test_leave_one_out_rejects_rows_that_contradict_the_statistics(create_classifier, fit_method):
    X, y = simulate_gaussian_data(2400)
    weight, model = 1.0 + np.arange(2400) % 2, create_classifier()
    model = fit_in_parts(model, fit_method, X, y, weight)
    means = np.array([np.average(X[y == k], 0, weight[y == k]) for k in range(3)])[y]
    for cause, arguments in {
        "sample_weight sums to 2400, expected 3600": (X, y),
        "class means differ": (X[::-1], y, weight),
        "vary less": (means + 0.9 * (X - means), y, weight),
        "outside the training range": (X[:100] + 10, y[:100]),
        "vary more": (np.tile(X[X[:, 0].argmax()], (600, 1)), np.zeros(600, int)),
    }.items():
        with pytest.raises(ValueError, match=cause):
            model.loo_proba(*arguments)


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_column_names_are_checked_for_every_frame_type(iris, create_frame):
    columns, y = dict(zip(NAMES, iris[0].T, strict=True)), iris[1]
    reordered = create_frame(dict(reversed(columns.items())))
    model = bg.GaussianClassifier().fit(create_frame(columns), y)
    for call in (
        lambda: model.predict(reordered),
        lambda: model.partial_fit(reordered, y),
        lambda: model.merge(bg.GaussianClassifier().fit(reordered, y)),
    ):
        with pytest.raises(ValueError, match="same order"):
            call()


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, lambda X: X.astype(object)])
def test_complex_values_are_rejected(iris, convert):
    with pytest.raises(ValueError, match=r"[Cc]omplex"):
        bg.GaussianClassifier().fit(convert(iris[0] + 1j), iris[1])


def test_labels_beyond_int64_stay_distinct(iris):
    y = [2**63] * 50 + [2**63 + 1] * 50 + [-1] * 50
    model = bg.GaussianClassifier().fit(iris[0], y)
    assert model.predict(iris[0][[0, 50, 100]]).tolist() == y[::50]


def test_sizes_past_the_limits_raise():
    with pytest.raises(ValueError, match="Use covariance_type='diag'"):
        bg.BayesianGaussianClassifier().fit(np.zeros((4, 50_000)), [0, 0, 1, 1])
    with pytest.raises(ValueError, match="10,000 classes"):
        bg.GaussianClassifier().fit(np.zeros((20_000, 2)), np.arange(20_000))


@pytest.mark.slow
def test_wide_data(shared_data):
    khan = shared_data("khan")
    X, y, test = khan["X"], khan["y"], khan["test"]
    assert bg.BayesianGaussianClassifier().fit(X[~test], y[~test]).score(X[test], y[test]) >= 0.9


@pytest.mark.slow
def test_a_thousand_classes():
    rng = np.random.default_rng(0)
    y = np.arange(8000) % 1000
    X = 2 * rng.normal(size=(1000, 32))[y] + rng.normal(size=(8000, 32))
    proba = bg.BayesianGaussianClassifier().fit(X[:7000], y[:7000]).predict_proba(X[7000:])
    assert_valid(proba)
    assert np.mean(proba.argmax(1) == y[7000:]) > 0.99


@pytest.mark.parametrize(
    ("unlabeled_value", "create_labels", "expected"),
    [
        (-1, lambda y: np.where(y < 0, "-1", np.array(["a", "b", "c"])[y]), ["a", "b", "c"]),
        (np.nan, lambda y: pd.Series(y, dtype="Int64").where(y >= 0), [0, 1, 2]),
        (-1, np.asarray, [0, 1, 2]),
    ],
)
def test_unlabeled_rows_are_neither_a_class_nor_errors(
    iris, unlabeled_value, create_labels, expected
):
    X, y = iris
    labels = create_labels(np.where(np.arange(150) % 2, -1, y))
    model = bg.GaussianClassifier(unlabeled_value=unlabeled_value).fit(X, labels)
    assert repr(model.classes_.tolist()) == repr(expected)
    assert model.score(X, labels) == np.mean(model.predict_proba(X).argmax(1)[::2] == y[::2])


@pytest.mark.parametrize("dtype", [pa.int64(), pa.uint64()], ids=str)
@pytest.mark.parametrize("last_value", [2**60, None])
@pytest.mark.parametrize(
    "convert", [pa.table, pl.from_arrow, lambda table: table.to_pandas(types_mapper=pd.ArrowDtype)]
)
def test_integers_above_2_to_the_53_are_rounded_to_float64(dtype, last_value, convert):
    values = [2**60 + row * 10**9 + 1 for row in range(39)] + [last_value]
    table = pa.table({"a": np.sin(np.arange(40)), "b": pa.array(values, dtype)})
    expected = np.column_stack([table["a"], np.array(values, float)])
    np.testing.assert_array_equal(read_training_table(convert(table)).values, expected)
