"""Dask against one process, on worker processes that these tests start."""

import itertools
import os
import pickle
import threading
import tracemalloc
from unittest import mock

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster
from sklearn.metrics import log_loss

import bayesgauss as bg
from bayesgauss import distributed

ROW_COUNTS = (0, 1, 130, 0, 7, 62, 100, 0)  # uneven, with empty partitions first and last
FEATURES = ["a", "b", "c"]
KEY_COUNT = 20
PRIOR = bg.NIW(mean=np.full(3, 1e3), kappa=0.5, df=6.0, scale=np.eye(3))
TOLERANCE = {"rtol": 1e-9, "atol": 1e-9}


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard": False}
    with (
        mock.patch.dict(os.environ),  # Dask sets its workers' variables in this process too
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def on_each_scheduler(request):
    if request.param == "cluster":
        request.getfixturevalue("on_cluster")


@pytest.fixture
def on_cluster(client):
    # Dask has no timeout for lost workers; closing the client fails the test.
    watchdog = threading.Timer(120, client.close)
    watchdog.start()
    with client.as_current():
        yield
    watchdog.cancel()


@pytest.fixture
def rows():
    """Rows sorted by class, so that most partitions lack most classes."""
    rng = np.random.default_rng(0)
    y = np.sort(rng.integers(3, size=sum(ROW_COUNTS)))
    X = rng.normal(size=(len(y), 3)) @ rng.normal(size=(3, 3)) + y[:, None] + 1e3
    return X, np.array(["ash", "elm", "oak"])[y]


def create_frames(X, y, row_counts=ROW_COUNTS):
    frame = pd.DataFrame(X, columns=FEATURES).assign(species=y)
    edges = np.cumsum([0, *row_counts])
    parts = [dask.delayed(frame.iloc[a:b]) for a, b in itertools.pairwise(edges)]
    return frame, dd.from_delayed(parts, meta=frame.iloc[:0])


def assert_same_model(model, expected, X):
    assert model.classes_.tolist() == expected.classes_.tolist()
    for name in ("class_prior_", "means_", "covariances_"):
        np.testing.assert_allclose(getattr(model, name), getattr(expected, name), **TOLERANCE)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), **TOLERANCE)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
@pytest.mark.parametrize("bayesian", [False, True], ids=["ml", "explicit prior"])
def test_arrays_equal_one_process(on_each_scheduler, rows, covariance_type, bayesian):
    def create_classifier():
        if bayesian:
            return bg.BayesianGaussianClassifier(covariance_type, prior=PRIOR)
        return bg.GaussianClassifier(covariance_type)

    X, y = rows
    weight = np.random.default_rng(1).integers(3, size=len(y))
    chunked = da.from_array(X, chunks=(ROW_COUNTS, 2))
    model = distributed.fit(create_classifier(), chunked, da.from_array(y, chunks=41), weight)
    assert_same_model(model, create_classifier().fit(X, y, weight), X)


def test_array_probabilities_equal_one_process(on_each_scheduler, rows):
    X, y = rows
    model = bg.GaussianClassifier().fit(X, y)
    X[5, 1] = np.nan
    expected = model.predict_proba(X)
    lazy = distributed.predict_proba(model, da.from_array(X, chunks=(ROW_COUNTS, 2)))
    model.fit(X[10:], y[10:][::-1])
    assert lazy.chunks == (ROW_COUNTS, (3,))
    np.testing.assert_allclose(lazy.compute(), expected, **TOLERANCE)


def test_frames_keep_names_labels_and_index(on_each_scheduler, rows):
    frame, partitioned = create_frames(*rows)
    X, lazy_X = frame[FEATURES], partitioned[FEATURES]
    model = distributed.fit(bg.GaussianClassifier(), lazy_X, partitioned["species"])
    assert_same_model(model, bg.GaussianClassifier().fit(X, frame["species"]), X)
    assert list(model.feature_names_in_) == FEATURES
    probabilities = distributed.predict_proba(model, lazy_X).compute()
    assert list(probabilities) == ["ash", "elm", "oak"]
    assert probabilities.index.equals(frame.index)
    np.testing.assert_allclose(probabilities, model.predict_proba(X), **TOLERANCE)
    with pytest.raises(ValueError, match="same order"):
        distributed.predict_proba(model, lazy_X[list("cba")])


def test_rows_keep_their_labels_through_parquet_and_a_shuffle(on_each_scheduler, rows, tmp_path):
    frame, _ = create_frames(*rows)
    dd.from_pandas(frame, npartitions=6).to_parquet(tmp_path, write_index=False)
    shuffled = dd.read_parquet(tmp_path).shuffle("a", ignore_index=True)
    model = distributed.fit(bg.GaussianClassifier(), shuffled[FEATURES], shuffled["species"])
    X = frame[FEATURES]
    assert_same_model(model, bg.GaussianClassifier().fit(X, frame["species"]), X)


def merge_with_lookup(frame, method, broadcast=False):
    lookup = dd.from_pandas(pd.DataFrame({"key": range(KEY_COUNT)}), npartitions=2)
    return frame.merge(lookup, on="key", broadcast=broadcast, shuffle_method=method)


REORDERINGS = {
    "shuffle": lambda frame, method: frame.shuffle("key", ignore_index=True, shuffle_method=method),
    "sort_values": lambda frame, method: frame.sort_values("key", shuffle_method=method),
    "set_index": lambda frame, method: frame.set_index("key", shuffle_method=method),
    "merge": merge_with_lookup,
}


@pytest.fixture
def table(rows):
    """Rows with weights, and a key with many ties that is independent of the class."""
    rng = np.random.default_rng(3)
    frame, _ = create_frames(*rows)
    key, weight = rng.integers(KEY_COUNT, size=len(frame)), rng.integers(1, 4, size=len(frame))
    return frame.assign(key=key, weight=weight, species=frame["species"].factorize()[0])


@pytest.fixture(
    params=["disk", *(pytest.param(m, marks=pytest.mark.slow) for m in ("tasks", "p2p"))]
)
def shuffle_method(request):
    if request.param == "p2p":
        request.getfixturevalue("on_cluster")
    return request.param


@pytest.fixture(params=REORDERINGS)
def reorder(request, shuffle_method):
    return lambda frame: REORDERINGS[request.param](frame, shuffle_method)


def assert_rows_are_aligned(table, X, y, sample_weight):
    model = distributed.fit(bg.GaussianClassifier(), X, y, sample_weight)
    expected = bg.GaussianClassifier().fit(table[FEATURES], table["species"], table["weight"])
    for name in ("class_count_", "means_", "covariances_"):
        np.testing.assert_allclose(getattr(model, name), getattr(expected, name), **TOLERANCE)


def test_columns_of_one_reordered_frame_are_aligned(table, reorder):
    frame = reorder(dd.from_pandas(table, npartitions=4))
    assert_rows_are_aligned(table, frame[FEATURES], frame["species"], frame["weight"])


def test_columns_of_one_reordered_array_are_aligned(table, reorder):
    values = reorder(dd.from_pandas(table, npartitions=4))[[*FEATURES, "species", "weight"]].values
    assert_rows_are_aligned(table, values[:, :3], values[:, 3], values[:, 4])


def test_values_of_a_persisted_reordered_frame_are_aligned(table, reorder):
    frame = reorder(dd.from_pandas(table, npartitions=4)).persist()
    assert_rows_are_aligned(table, frame[FEATURES].values, frame["species"], frame["weight"].values)


def test_shuffles_are_recognized_by_their_task_names(table, reorder):
    """This fails if Dask renames its shuffle tasks."""
    frame = dd.from_pandas(table, npartitions=4)
    assert not distributed._find_shuffles(frame)
    assert distributed._find_shuffles(reorder(frame))


def test_separately_reordered_inputs_raise(table, reorder):
    source = dd.from_pandas(table, npartitions=4)
    frame = reorder(source)
    X, y, weight = frame[FEATURES], frame["species"], frame["weight"]
    for arguments, name in [
        ((X.values, y), "y"),
        ((X, y.values), "y"),
        ((X.values, y.values), "y"),
        ((X.to_dask_array(lengths=True), y.to_dask_array(lengths=True)), "y"),
        ((X, reorder(source[["key", "species"]])["species"]), "y"),
        ((X, source["species"]), "y"),
        ((source[FEATURES], y), "y"),
        ((X, table["species"]), "y"),
        ((X, table["species"].to_numpy()), "y"),
        ((X, y, weight.values), "sample_weight"),
        ((X, y, table["weight"].to_numpy()), "sample_weight"),
    ]:
        with pytest.raises(ValueError, match=f"X and {name} do not .* same shuffle.*persist"):
            distributed.fit(bg.GaussianClassifier(), *arguments)


def test_values_of_a_broadcast_merge_are_aligned(table):
    frame = merge_with_lookup(dd.from_pandas(table, npartitions=4), "tasks", broadcast=True)
    assert_rows_are_aligned(table, frame[FEATURES].values, frame["species"], frame["weight"].values)


@pytest.mark.slow
def test_permuted_and_rechunked_arrays_are_aligned(on_cluster, table):
    permutation = np.random.default_rng(4).permutation(len(table))
    X = da.from_array(table[FEATURES].to_numpy(), chunks=(70, 1))[permutation]
    y = da.from_array(table["species"].to_numpy(), chunks=41)[permutation]
    weight = table["weight"].to_numpy()[permutation]
    assert_rows_are_aligned(table, X.rechunk((50, 3), method="p2p"), y, weight)


@pytest.mark.parametrize(("name", "column"), [("y", "species"), ("sample_weight", "weight")])
def test_pandas_series_must_have_the_index_of_X(table, name, column):
    X = dd.from_pandas(table[FEATURES], npartitions=4)
    vectors = {"y": table["species"], "sample_weight": table["weight"]}
    assert_rows_are_aligned(table, X, **vectors)
    vectors[name] = table[column].sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match=f"and {name} have different indexes. Select both"):
        distributed.fit(bg.GaussianClassifier(), X, **vectors)


def test_partitions_of_unknown_length(rows):
    X, y = rows
    _, partitioned = create_frames(X, y)
    lazy_X = partitioned[FEATURES].to_dask_array()
    expected = bg.GaussianClassifier().fit(X, y)
    for labels in (list(y), partitioned["species"], partitioned["species"].astype(object).values):
        assert_same_model(distributed.fit(bg.GaussianClassifier(), lazy_X, labels), expected, X)
    probabilities = distributed.predict_proba(expected, lazy_X).compute()
    np.testing.assert_allclose(probabilities, expected.predict_proba(X), **TOLERANCE)


@pytest.mark.slow
def test_the_automatic_prior_is_searched_on_rows_from_every_partition():
    rng = np.random.default_rng(2)
    row_counts = (200, 0, 21_800, 2_000, 6_000)
    y = np.repeat(np.arange(5), row_counts)
    X = rng.normal(size=(len(y), 3)) * (1 + y[:, None] / 4) + y[:, None]
    expected = bg.BayesianGaussianClassifier(calibrate=True).fit(X, y)
    chunked = da.from_array(X, chunks=(row_counts, 3))
    model = distributed.fit(bg.BayesianGaussianClassifier(calibrate=True), chunked, y)

    sample = model.classes_[model.fit_result_.sample.rows.labels]
    # Each class gets its proportion of 6,144 rows, and a rare one up to an eighth of them.
    expected_counts = np.maximum(
        6144 * np.array(row_counts) / len(y), np.minimum(row_counts, 6144 / 8)
    )
    assert len(sample) < len(y) / 4
    assert (np.abs(np.bincount(sample) - expected_counts) <= 4 * np.sqrt(expected_counts)).all()
    assert log_loss(y, model.predict_proba(X)) < 1.005 * log_loss(y, expected.predict_proba(X))
    content = pickle.dumps(model)
    stored = {value for value in X[::10].ravel() if value.tobytes() in content}
    assert stored <= {*X.min(0), *X.max(0)}


@pytest.mark.parametrize("estimator_class", [bg.GaussianClassifier, bg.BayesianGaussianClassifier])
def test_class_prior_and_held_out_scores_equal_one_process(rows, estimator_class):
    X, y = rows
    parameters = {"class_prior": {"ash": 0.7, "elm": 0.2, "oak": 0.1}, "unlabeled_value": "?"}
    chunked = da.from_array(X, chunks=(ROW_COUNTS, 3))
    model = distributed.fit(estimator_class(**parameters), chunked, y)
    expected = estimator_class(**parameters).fit(X, y)
    assert_same_model(model, expected, X)
    assert model.fit_result_.unlabeled_value == "?"
    assert (model.predict_set(X) == expected.predict_set(X)).all()
    np.testing.assert_allclose(model.atypicality(X), expected.atypicality(X), atol=1e-6)
    y[3] = "?"
    with pytest.raises(ValueError, match=r"partition 2: Row 2 is unlabel+ed"):
        distributed.fit(model, chunked, y)


def create_mixed_frames(rows, **columns):
    frame = create_frames(*rows)[0].assign(**columns)
    edges = itertools.pairwise(np.cumsum([0, *ROW_COUNTS]))
    parts = [dask.delayed(frame.iloc[start:stop]) for start, stop in edges]
    partitioned = dd.from_delayed(parts, meta=frame.iloc[:0])
    return frame.drop(columns="species"), partitioned.drop(columns="species")


@pytest.mark.parametrize("dtype", ["str", object, "category"])
def test_partitions_with_different_levels_equal_one_process(on_each_scheduler, rows, dtype):
    # By partition: only a number, few levels, only missing values, an identifier, many levels.
    sites = ["7"] + ["north", "south"] * 65 + [None] * 7 + [f"s{i}" for i in range(62)]
    sites += [f"s{i % 20}" for i in range(100)]
    numbers = pd.Series(np.arange(300) % 7, dtype=object)
    with dask.config.set({"dataframe.convert-string": dtype == "str"}):
        columns = {"site": pd.Series(sites, dtype=dtype)}
        X, lazy_X = create_mixed_frames(
            rows, **columns, **({"n": numbers} if dtype is object else {})
        )
        model = distributed.fit(bg.GaussianClassifier(), lazy_X, rows[1])
        probabilities = distributed.predict_proba(model, lazy_X).compute()
    expected = bg.GaussianClassifier().fit(X, rows[1])
    assert model.is_categorical_.tolist() == expected.is_categorical_.tolist()
    assert model.categories_[0].tolist() == expected.categories_[0].tolist()
    assert_same_model(model, expected, X)
    assert (model.predict_set(X) == expected.predict_set(X)).all()
    np.testing.assert_allclose(probabilities, expected.predict_proba(X), **TOLERANCE)


def test_listed_columns_are_categorical_in_frames_and_arrays(rows):
    X, lazy_X = create_mixed_frames(rows, code=np.arange(300) // 40)
    expected = bg.GaussianClassifier(categorical_features=[3]).fit(X.to_numpy(), rows[1])
    for lazy, listed in [(lazy_X, ["code"]), (lazy_X.values, [3])]:
        model = distributed.fit(bg.GaussianClassifier(categorical_features=listed), lazy, rows[1])
        assert_same_model(model, expected, X if lazy is lazy_X else X.to_numpy())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*map(str, range(298)), "5.O", "1"], r"'note' .* mostly numbers.*'5\.O'"),
        ([f"n{row}" for row in range(300)], r"'note' .* identifier: it has 300 .* in 300 rows"),
    ],
    ids=["typo", "identifier"],
)
def test_text_columns_are_validated_over_all_partitions(rows, values, message):
    with pytest.raises(ValueError, match=message):
        distributed.fit(bg.GaussianClassifier(), create_mixed_frames(rows, note=values)[1], rows[1])


def test_typo_is_named_in_a_column_with_more_values_than_the_level_limit():
    X = pd.DataFrame({"note": [*map(str, range(30_000)), "5.O"]})
    with pytest.raises(ValueError, match=r"mostly numbers.*'5\.O'"):
        distributed.fit(bg.GaussianClassifier(), dd.from_pandas(X, 2), X.index % 2)


@pytest.mark.parametrize(
    ("row", "location"), [(0, "one of the parts"), (50, "row 49 of partition 2")]
)
def test_row_with_an_isolated_value_is_left_out(rows, covariance_type, row, location):
    X, y = rows
    expected = bg.GaussianClassifier(covariance_type).fit(np.delete(X, row, 0), np.delete(y, row))
    X[row, 1] = 999_999_999
    chunked = da.from_array(X, chunks=(ROW_COUNTS, 3))
    with pytest.warns(UserWarning, match=f"Column 1 is 999999999 in {location},"):
        model = distributed.fit(bg.GaussianClassifier(covariance_type), chunked, y)
    np.testing.assert_allclose(model.covariances_, expected.covariances_, **TOLERANCE)


@pytest.mark.parametrize(
    "estimator_class", [bg.BayesianMixtureClassifier, bg.AutoGaussianClassifier]
)
def test_mixture_and_stack_predict_but_do_not_fit(on_each_scheduler, rows, estimator_class):
    X, lazy_X = create_mixed_frames(rows, site=["north", "south", None] * 100)
    with pytest.raises(TypeError, match=r"revisits every row.*Fit it on a sample in memory"):
        distributed.fit(estimator_class(), lazy_X, rows[1])
    model = estimator_class().fit(X, rows[1])
    probabilities = distributed.predict_proba(model, lazy_X).compute()
    np.testing.assert_allclose(probabilities, model.predict_proba(X), **TOLERANCE)


def test_invalid_input_raises_and_leaves_the_model_unchanged(rows):
    X, y = rows
    model = bg.GaussianClassifier().fit(X, y)
    before = pickle.dumps(model)
    _, frame = create_frames(X, y)
    incomplete = X.copy()
    incomplete[3, 1] = np.nan
    chunked, features = da.from_array(X, chunks=(ROW_COUNTS, 3)), frame[FEATURES]
    for lazy_X, labels, error, message in [
        (X, y, TypeError, "not a Dask array"),
        (chunked[:, 0], y, ValueError, "1 dimensions"),
        (chunked, y[1:], ValueError, "300 rows and y has 299"),
        (chunked, None, ValueError, "y is None"),
        (
            da.from_array(incomplete, chunks=(ROW_COUNTS, 3)),
            y,
            ValueError,
            "partition 2: Row 2 .*missing",
        ),
        (features.astype({"b": str}), frame["species"], ValueError, "'b'.* holds text"),
        (features, frame["species"].repartition(npartitions=2), ValueError, "8 partitions"),
        (
            features,
            frame["species"].map_partitions(lambda y: y[::-1]),
            ValueError,
            "different indexes",
        ),
        (chunked[:0], y[:0], ValueError, "nothing to fit"),
    ]:
        with pytest.raises(error, match=message):
            distributed.fit(model, lazy_X, labels)
    assert pickle.dumps(model) == before
    with pytest.raises(TypeError, match="must be a GaussianClassifier"):
        distributed.fit("full", chunked, y)


@pytest.mark.slow
def test_driver_memory_does_not_grow_with_the_rows(on_cluster):
    def measure_peak_bytes(row_count):
        rng = da.random.default_rng(0)
        X = rng.normal(size=(row_count, 3), chunks=(row_count // 8, 3))
        y = rng.integers(3, size=row_count, chunks=row_count // 8)
        tracemalloc.start()  # the scheduler runs in this process, so it is counted too
        try:
            model = distributed.fit(bg.BayesianGaussianClassifier(), X, y)
            total = distributed.predict_proba(model, X).sum().compute()
            assert total == pytest.approx(row_count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    bg.BayesianGaussianClassifier().fit(np.random.rand(9000, 3), np.arange(9000) % 3)  # compile
    small, large = measure_peak_bytes(80_000), measure_peak_bytes(8_000_000)
    assert large - small < 4_000_000  # one byte per row would be twice this


@pytest.mark.slow
def test_a_worker_killed_during_the_fit_changes_nothing(client, on_cluster, rows, tmp_path):
    X, y = rows
    workers = set(client.run(os.getpid).values())
    pid_file = tmp_path / "killed.pid"

    def kill_this_worker_once(block, block_id=None):
        if block_id[0] == 5 and os.getpid() in workers and not pid_file.exists():
            pid_file.write_text(str(os.getpid()))
            psutil.Process().kill()
        return block

    chunked = da.from_array(X, chunks=(ROW_COUNTS, 3)).map_blocks(kill_this_worker_once, meta=X[:0])
    model = distributed.fit(bg.GaussianClassifier(), chunked, y)
    client.wait_for_workers(2, timeout=60)  # its replacement, so that the cluster closes cleanly
    assert int(pid_file.read_text()) in workers - set(client.run(os.getpid).values())
    assert_same_model(model, bg.GaussianClassifier().fit(X, y), X)
