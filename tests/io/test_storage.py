"""Saved models."""

import dataclasses
import datetime
import io
import json
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import gmean
from sklearn.datasets import load_digits, load_iris
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import bayesgauss as bg
from bayesgauss.io.schema import RECORDS
from bayesgauss.io.storage import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "saved"
OUTPUTS = ("predict", "predict_proba", "score_samples", "atypicality", "predict_set")
PRIOR = bg.NIW(np.linspace(-1, 1, 4), 0.7, 6.5, np.diag(np.linspace(1, 2, 4)) + 0.3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.bg"


@pytest.fixture
def round_trip(path):
    def round_trip(model):
        bg.save(model, path)
        return bg.load(path)

    return round_trip


def assert_identical_outputs(model, expected, X):
    for name in OUTPUTS:
        actual = getattr(model, name)(X)
        np.testing.assert_array_equal(actual, getattr(expected, name)(X), name, strict=True)
        assert not np.isnan(actual).any()
    np.testing.assert_array_equal(model.estimate_class_prior(X), expected.estimate_class_prior(X))


def read_header(path):
    with np.load(path) as archive:
        return json.loads(archive["header"].item(), parse_constant=pytest.fail)


def replace_member(path, name, content, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist() if each != name}
    with zipfile.ZipFile(path, "w") as archive:
        for each, data in members.items():
            archive.writestr(each, data)
        archive.writestr(name, content, compression)


def replace_header(path, header):
    np.save(content := io.BytesIO(), np.bytes_(json.dumps(header)))
    replace_member(path, "header.npy", content.getvalue())


@pytest.mark.parametrize("estimator_class", [bg.GaussianClassifier, bg.BayesianGaussianClassifier])
def test_round_trip_and_resume(estimator_class, covariance_type, iris, round_trip, path):
    X, y = iris
    model = estimator_class(covariance_type, dtype="float32").partial_fit(X[::2], y[::2])
    loaded = round_trip(model)
    assert list(path.parent.iterdir()) == [path]
    assert loaded.get_params() == model.get_params()
    assert_identical_outputs(loaded, model, X)
    assert_identical_outputs(round_trip(loaded), model, X)
    a, b = (each.partial_fit(X[1::4], y[1::4]).predict_proba(X) for each in (model, loaded))
    assert (a == b).all()


@pytest.mark.parametrize(
    "model",
    [
        bg.GaussianClassifier("tied"),
        bg.BayesianGaussianClassifier(calibrate=True, class_prior={0: 0.5, 1: 0.3, 2: 0.2}),
        bg.BayesianGaussianClassifier(point_estimate=True),
        bg.BayesianMixtureClassifier(tail_df=5, feature_transform="asinh", max_em_steps=5),
        pytest.param(
            bg.AutoGaussianClassifier(class_prior=[0.5, 0.3, 0.2]), marks=pytest.mark.slow
        ),
    ],
    ids=["ml", "calibrated", "mode", "mixture", "stack"],
)
def test_mixed_table_with_missing_values_and_unlabeled_rows(model, round_trip):
    X, y = load_iris(return_X_y=True, as_frame=True)
    X = X.assign(site=["north", "south", None] * 50, skewed=np.exp(3 * X.iloc[:, 1]))
    X.iloc[::11, 0] = np.nan
    model.set_params(unlabeled_value=np.nan).fit(X, y.mask(y.index % 7 == 0))
    loaded = round_trip(model)
    assert repr(loaded) == repr(model)
    assert loaded.categories_[0].tolist() == ["north", "south"]
    assert_identical_outputs(loaded, model, X)
    for actual, expected in zip(loaded.sample(5, 0), model.sample(5, 0), strict=True):
        np.testing.assert_array_equal(actual, expected)
    if isinstance(model, bg.AutoGaussianClassifier):
        pd.testing.assert_frame_equal(loaded.candidates_, model.candidates_, check_exact=True)
        best = model.best_estimator_
        assert_identical_outputs(round_trip(best), best, X)
        derived = round_trip(loaded.best_estimator_)
        np.testing.assert_array_equal(derived.predict_proba(X), best.predict_proba(X))
        with pytest.raises(ValueError, match="Fit it again"):  # the saved scores are the stack's
            derived.predict_set(X)


def test_low_rank_form_is_saved_and_resumes(round_trip, path):
    rng, y = np.random.default_rng(0), np.arange(640) % 128
    X = rng.normal(size=(640, 128)) + rng.normal(size=(128, 128))[y]
    model = bg.BayesianGaussianClassifier().fit(X[:512], y[:512])
    loaded = round_trip(model)
    assert path.stat().st_size < 128**3 * 8 / 10
    assert_identical_outputs(loaded, model, X[512:])
    a, b = (each.partial_fit(X[512:], y[512:]).predict_proba(X[:9]) for each in (model, loaded))
    assert (a == b).all()


def test_saved_prior_is_used_by_the_loaded_model_and_its_copies(iris, path):
    bg.save(model := bg.BayesianGaussianClassifier().fit(*iris), path)
    header = read_header(path)
    header["result"]["FitResult"]["model"]["Model"]["members"]["tuple"][0]["Member"]["prior"][
        "Shrinkage"
    ]["strength"] = 1e3
    replace_header(path, header)
    loaded = bg.load(path)
    for each in (loaded, pickle.loads(pickle.dumps(loaded)), loaded.with_class_prior(None)):
        assert (each.predict_proba(iris[0]) == model.predict_proba(iris[0])).all()


@pytest.mark.parametrize("create_rng", [np.random.default_rng, np.random.RandomState])
def test_random_generator_is_saved_as_a_seed_without_advancing(iris, round_trip, create_rng):
    model = bg.BayesianMixtureClassifier(random_state=create_rng(0), max_em_steps=0).fit(*iris)
    first, second = round_trip(model), round_trip(model)
    assert type(first.random_state) is int and first.random_state == second.random_state


@pytest.mark.slow
def test_fresh_process_predicts_identically(iris, tmp_path):
    X, y = iris[0] + 1e6, iris[1]
    prior = {0: 0.2, 1: 0.3, 2: 0.5}
    model = bg.BayesianGaussianClassifier("full", PRIOR, prior, calibrate=True).fit(X, y)
    bg.save(model, tmp_path / "m.bg")
    np.save(tmp_path / "X.npy", X)
    script = (
        "import numpy as np, bayesgauss as bg; m, X = bg.load('m.bg'), np.load('X.npy')\n"
        "np.save('p.npy', [m.predict_proba(X), m.partial_fit(X[:9], [1] * 9).predict_proba(X)])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = [model.predict_proba(X), model.partial_fit(X[:9], [1] * 9).predict_proba(X)]
    assert (np.load(tmp_path / "p.npy") == expected).all()


@pytest.mark.parametrize("labels", [["01", "é\n"], [2**62, -1], [2**63 + 1, -1], [True, False]])
@pytest.mark.parametrize("columns", [[3, 2, 1, 0], list("abcd"), [("a", i) for i in range(4)]])
def test_labels_and_columns_keep_value_and_type(iris, round_trip, labels, columns):
    X, y = pd.DataFrame(iris[0], columns=columns), [labels[0]] * 50 + [labels[1]] * 100
    loaded = round_trip(bg.GaussianClassifier().fit(X, np.array(y, object)))
    assert repr(loaded.predict(X).tolist()) == repr(y)
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(X[columns[::-1]])


@pytest.mark.parametrize(
    "levels",
    [
        [1, 2],
        [False, True],
        [0.5, np.inf],
        [b"a", b"b"],
        [Decimal("0.1"), Decimal("0.2")],
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
        pd.to_datetime(["2020", "2021"], utc=True).tolist(),
        pd.interval_range(0.0, 2.0).tolist(),
    ],
    ids=lambda levels: type(levels[0]).__name__,
)
def test_levels_keep_value_and_type(round_trip, levels):
    X = pd.DataFrame({"x": [0.0, 1, 2, 3], "level": pd.Categorical(levels * 2)})
    model = bg.GaussianClassifier().fit(X, [0, 1, 0, 1])
    loaded = round_trip(model)
    assert [(type(each), each) for each in loaded.categories_[0]] == [
        (type(each), each) for each in model.categories_[0]
    ]
    assert (loaded.predict_proba(X) == model.predict_proba(X)).all()


@pytest.mark.parametrize(
    "parameters",
    [
        {"categorical_features": {"b"}, "unlabeled_value": pd.NA, "dtype": np.float32},
        {"categorical_features": pd.Index(["b"]), "class_prior": pd.Series({1: 0.9, 0: 0.1})},
        {"categorical_features": pd.Series({"a": False, "b": True}), "class_prior": (0.9, 0.1)},
        {"categorical_features": range(1, 2), "unlabeled_value": np.int8(-1)},
    ],
)
def test_loaded_parameters_refit_the_same_model(round_trip, parameters):
    X, y = pd.DataFrame({"a": [0.0, 1, 3, 5], "b": [1, 2, 1, 1]}), [0, 1, 0, 1]
    model = bg.GaussianClassifier(**parameters).fit(X, y)
    assert (round_trip(model).fit(X, y).predict_proba(X) == model.predict_proba(X)).all()


def test_prior_made_of_data_frames(round_trip):
    X, y = load_iris(return_X_y=True, as_frame=True)
    model = bg.BayesianGaussianClassifier(prior=bg.NIW(X.mean(), 1, 6, X.cov())).fit(X, y)
    resumed = round_trip(model).partial_fit(X, y)
    assert (resumed.predict_proba(X) == model.partial_fit(X, y).predict_proba(X)).all()
    with pytest.raises(ValueError, match="another order"):
        model.fit(X.iloc[:, ::-1], y)


def test_resumed_stream_adds_levels_and_classes(round_trip):
    X, y = load_iris(return_X_y=True, as_frame=True)
    X = X.assign(site=["south"] * 75 + ["north"] * 75)
    resumed = round_trip(bg.GaussianClassifier().partial_fit(X[:70], y[:70]))
    actual = resumed.partial_fit(X[70:], y[70:]).predict_proba(X)
    np.testing.assert_allclose(actual, bg.GaussianClassifier().fit(X, y).predict_proba(X), 1e-9)


@pytest.mark.parametrize("batch_count", [4, pytest.param(18, marks=pytest.mark.slow)])
def test_stream_resumed_after_every_batch_keeps_tuning(round_trip, batch_count):
    def compute_log_loss_ratio(seed):
        X, y = load_digits(return_X_y=True)
        X, X_test, y, y_test = train_test_split(
            X, y, train_size=50 * batch_count, stratify=y, random_state=seed
        )
        resumed, expected = bg.BayesianGaussianClassifier(), bg.BayesianGaussianClassifier()
        for indices in np.array_split(np.arange(len(y)), batch_count):
            resumed = round_trip(resumed.partial_fit(X[indices], y[indices]))
        losses = [log_loss(y_test, m.predict_proba(X_test)) for m in (resumed, expected.fit(X, y))]
        return losses[0] / losses[1]

    # A few confident errors dominate the log loss of one split.
    assert gmean([compute_log_loss_ratio(seed) for seed in range(3)]) < 1.5


@pytest.mark.parametrize(
    ("estimator_class", "method"),
    [
        (bg.GaussianClassifier, "partial_fit"),
        (bg.BayesianGaussianClassifier, "partial_fit"),
        (bg.BayesianMixtureClassifier, "fit"),
        pytest.param(bg.AutoGaussianClassifier, "fit", marks=pytest.mark.slow),
    ],
)
def test_file_and_pickle_hold_no_rows(path, estimator_class, method):
    X = np.random.default_rng(0).normal(size=(500, 4))
    bg.save(model := getattr(estimator_class(), method)(X, np.arange(500) % 3), path)
    extremes, allowed = {*X.min(0), *X.max(0)}, set()
    for member in model.fit_result_.model.members:
        # The mean of a one-row component is that row, and a transform may be centered on a median.
        allowed.update(member.statistics.mean[member.statistics.count == 1].ravel())
        allowed.update(() if member.features is None else member.features.center)
    for content in (path.read_bytes(), pickle.dumps(model)):
        stored = {value for value in X.ravel() if value.tobytes() in content}
        assert extremes <= stored <= extremes | allowed
    assert_identical_outputs(pickle.loads(pickle.dumps(model)), bg.load(path), X)


def test_damaged_and_newer_files_raise(iris, path):
    bg.save(model := bg.GaussianClassifier().fit(*iris), path)
    content = path.read_bytes()
    flipped = content.replace(model.means_[1].tobytes(), model.means_[2].tobytes())
    for damaged in (content[: len(content) // 2], b"", b"a,b\n1,2\n", flipped):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            bg.load(path)
    path.write_bytes(content)
    replace_header(path, read_header(path) | {"bayesgauss_format": FORMAT_VERSION + 1})
    with pytest.raises(ValueError, match=rf"version {FORMAT_VERSION + 1}.*Upgrade"):
        bg.load(path)


@pytest.mark.parametrize("damage", ["shape", "compression", "feature_count", "bytes"])
def test_declared_size_beyond_the_file_raises_without_allocating(iris, path, damage):
    bg.save(bg.GaussianClassifier().fit(*iris), path)
    header, member = read_header(path), io.BytesIO()
    schema = header["result"]["FitResult"]["summary"]["Summary"]["schema"]["Schema"]
    if damage == "shape":
        description = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(member, description)
        replace_member(path, "array1.npy", member.getvalue())
    elif damage == "compression":
        np.save(member, np.zeros(2**21))
        replace_member(path, "unused.npy", member.getvalue(), zipfile.ZIP_DEFLATED)
    else:
        schema |= {"feature_count": 2**24} if damage != "bytes" else {"columns": {"bytes": 2**24}}
        replace_header(path, header)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"m\.bg is damaged"):
            bg.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_failed_save_keeps_the_old_file(iris, path, monkeypatch):
    def write_to_full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(np, "savez", write_to_full_disk)
    with pytest.raises(OSError, match="No space"):
        bg.save(bg.GaussianClassifier().fit(*iris), path)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


@pytest.mark.parametrize("name", RECORDS)
def test_schema_lists_every_attribute(name):
    record_type, attributes = RECORDS[name]
    is_tuple = issubclass(record_type, tuple)
    fields = record_type._fields if is_tuple else [f.name for f in dataclasses.fields(record_type)]
    assert set(attributes.values()) == set(fields) - {"reservoir"}


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("*.bg")), ids=lambda path: path.stem)
def test_released_files_predict_as_saved_and_resume(fixture, round_trip):
    """The files were written by saved/make.py in the release of their format. Never rewrite one."""
    X, model = load_iris(as_frame=True).data, bg.load(fixture)
    if model.is_categorical_.any():
        X = X.assign(site=["north", "south", None] * 50)
    assert model.classes_.tolist() == ["setosa", "versicolor", "virginica"]
    expected = np.load(fixture.with_suffix(".npy"))
    for each in (model, round_trip(model)):
        np.testing.assert_allclose(each.predict_proba(X), expected, rtol=0, atol=1e-10)
    if hasattr(model, "partial_fit"):
        assert model.partial_fit(X[:1], ["setosa"]).class_count_.tolist() == [51, 50, 50]


def test_format_1_has_no_held_out_scores():
    X, model = load_iris(as_frame=True).data, bg.load(FIXTURES / "format1-automatic.bg")
    assert np.isfinite(model.atypicality(X)).all()
    with pytest.raises(ValueError, match=r"format 1.*Fit it again"):
        model.predict_set(X)
