"""Weights, batches, merging, memory maps and threads."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracles import (
    assert_same,
    create_prior,
    fit_in_parts,
    normalize,
    predictive_log_joint,
    simulate_gaussian_data,
)
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.ensemble import BaggingClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import bayesgauss as bg
from bayesgauss.data.rows import LabeledRows
from bayesgauss.fitting.summaries.repeats import hash_rows
from bayesgauss.fitting.summaries.reservoir import Reservoir
from bayesgauss.fitting.tuning.search import PriorSearch


def copy_by_pickle(model):
    return pickle.loads(pickle.dumps(model))


def clone_with_fixed_prior(model):
    """Return an unfitted copy of a fitted model, with any automatic prior held."""
    return clone(model).set_params(**{"prior": model.prior_} if hasattr(model, "prior_") else {})


def test_a_row_of_weight_zero_is_absent(create_classifier, iris):
    X, y = iris
    X = np.column_stack([X, np.ones(150)])
    for label in (0, 9):
        model = create_classifier().fit(np.vstack([X, [1e9] * 5]), [*y, label], [1] * 150 + [0])
        assert model.classes_.tolist() == sorted({0, 1, 2, label})
        # A class without weight stays, as a declared one does.
        expected = create_classifier().partial_fit(X, y, classes=model.classes_)
        assert_same(model.predict_proba(X), expected.predict_proba(X), 1e-12)
        assert_same(model.covariances_, expected.covariances_, 1e-12)
        assert model.ignored_features_.tolist() == [4]
        if label == 0:
            assert_same(
                model.predict_proba(X), create_classifier().fit(X, y).predict_proba(X), 1e-12
            )


def test_maximum_likelihood_ignores_the_scale_of_weights(covariance_type, iris):
    X, y = iris
    model = bg.GaussianClassifier(covariance_type)
    expected = model.fit(X, y).predict_proba(X)
    for weight in (1e-12, 2):
        assert_same(model.fit(X, y, np.full(150, weight)).predict_proba(X), expected, 1e-12)


def test_a_weight_is_a_repeated_row(create_classifier, iris):
    X, y = iris
    for weight in (np.full(150, 2), np.arange(150) % 3 + 1):
        repeated = X.repeat(weight, 0), y.repeat(weight)
        a, b = create_classifier().fit(X, y, weight), create_classifier().fit(*repeated)
        assert_same(a.predict_proba(X), b.predict_proba(X), 1e-9)
        assert_same(a.loo_proba(X, y, weight).repeat(weight, 0), b.loo_proba(*repeated), 1e-9)


@pytest.mark.parametrize("method", ["weight", "copies"])
def test_leave_one_out_removes_all_copies_of_a_row(create_classifier, fit_method, method):
    X, y = simulate_gaussian_data()
    weight = np.arange(90) % 3 + 1
    model = clone_with_fixed_prior(create_classifier().fit(X, y))
    data = (X, y, weight) if method == "weight" else (X.repeat(weight, 0), y.repeat(weight))
    closed_form = fit_in_parts(clone(model), fit_method, *data).loo_proba(*data)
    closed_form = closed_form if method == "weight" else closed_form[weight.cumsum() - 1]
    for i in (0, 1, 2):
        refit = model.fit(X, y, weight * (np.arange(90) != i))
        assert_same(closed_form[i], refit.predict_proba(X)[i], 1e-9)


@pytest.mark.parametrize("method", ["weight", "oversampling"])
def test_balancing_classes_is_as_good_as_equal_class_priors(covariance_type, fit_method, method):
    rng, y = np.random.default_rng(0), np.repeat([0, 1, 0, 1], [100, 15, 500, 500])
    X = rng.normal(size=(len(y), 30)) + y[:, None] * (np.arange(30) < 5)
    model = bg.BayesianGaussianClassifier(covariance_type)
    equal = clone(model).set_params(class_prior=[0.5, 0.5]).fit(X[:115], y[:115])
    indices = np.r_[:115, rng.integers(100, 115, size=85 * (method == "oversampling"))]
    weight = np.where(y[:115], 115 / 30, 115 / 200) if method == "weight" else None
    model = fit_in_parts(model, fit_method, X[indices], y[indices], weight)
    assert model.score(X[115:], y[115:]) > equal.score(X[115:], y[115:]) - 0.08


def test_equal_rows_of_few_binary_features_are_independent(create_classifier, fit_method):
    rng, y = np.random.default_rng(0), np.arange(3000) % 2
    X = 1.0 * (rng.random((3000, 3)) < 0.25 + 0.5 * y[:, None])
    model = fit_in_parts(create_classifier(), fit_method, X, y)
    assert_same(model.loo_proba(X, y), model.predict_proba(X), 0.01)
    assert model.score(X, y) > 0.82  # the Bayes rule's accuracy is 0.84


def test_leave_one_out_removes_a_fractional_weight_whole(covariance_type):
    X, y = simulate_gaussian_data()
    weight = np.linspace(0.2, 1.8, len(y))
    model = bg.BayesianGaussianClassifier(covariance_type, create_prior(5))
    closed_form = model.fit(X, y, weight).loo_proba(X, y, weight)
    for i in (0, 20, 89):
        lowered = np.where(np.arange(len(y)) == i, 0, weight)
        assert_same(closed_form[i], model.fit(X, y, lowered).predict_proba(X)[i], 1e-10)


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
def test_bad_weights_raise(create_classifier, bad):
    with pytest.raises(ValueError, match=r"sample_weight is .* in row 2"):
        create_classifier().fit([[0], [1], [2]], [0, 0, 0], [1, 1, bad])


@pytest.mark.slow
def test_one_row_at_a_time(create_classifier):
    X, y = load_digits(return_X_y=True)
    whole = create_classifier().fit(X, y)
    streamed = clone_with_fixed_prior(whole)
    order = np.random.default_rng(0).permutation(len(y))
    for rows in [*order[:100, None], order[100:]]:
        streamed.partial_fit(X[rows], y[rows], classes=range(10))
    assert_same(streamed.predict_proba(X), whole.predict_proba(X))


def test_a_declared_class_without_rows(covariance_type):
    X, y = simulate_gaussian_data()
    X, y, zeros = X[y < 2] + 5, y[y < 2], np.zeros((1, 5))
    ml = bg.GaussianClassifier(covariance_type, [1 / 3] * 3).partial_fit(X, y, [0, 1, 2])
    assert ml.predict_proba(zeros)[0, 2] == 0
    assert not ml.floor_.any()
    bayes = bg.BayesianGaussianClassifier(covariance_type, create_prior(5)).partial_fit(
        X, y, [0, 1, 2]
    )
    expected = predictive_log_joint(X, y, zeros, covariance_type, create_prior(5), 3)
    assert_same(bayes.predict_proba(zeros), normalize(expected), 1e-10)


def test_a_rejected_call_changes_nothing(create_classifier, iris):
    X, y = iris
    for model in (
        create_classifier().fit(X, y),
        create_classifier().partial_fit(X, y, classes=[0, 1, 2]),
    ):
        before = pickle.dumps(model)
        with pytest.raises(ValueError, match="label 7 is unknown"):
            model.partial_fit([[1] * 4, [1e6] * 4], [0, 7])
        with pytest.raises(ValueError, match="Use fit"):
            model.partial_fit([[1, 1, np.nan, 1]], [0])
        with pytest.raises(ValueError, match="too large"):
            model.partial_fit([[1e200] * 4], [0])
        with pytest.raises(ValueError, match="infinite"):
            model.fit([[1, 2], [np.inf, 3]], ["new", "labels"])
        assert pickle.dumps(model) == before


def test_classes_may_arrive_late_and_parts_may_merge(create_classifier, iris):
    X, y = iris
    whole = create_classifier().fit(X, y)
    pieces = [slice(100, 150), slice(0, 100)]
    streamed = clone_with_fixed_prior(whole)
    for rows in pieces:
        streamed.partial_fit(X[rows], y[rows])
    first, second = (clone_with_fixed_prior(whole).fit(X[rows], y[rows]) for rows in pieces)
    for model in (streamed, first.merge(second)):
        assert_same(model.predict_proba(X), whole.predict_proba(X), 1e-9)
    assert first.classes_.tolist() == [2]
    assert first.partial_fit(X[:100], y[:100], classes=[0, 1]).classes_.tolist() == [0, 1, 2]


def test_a_late_class_is_tuned_for(iris):
    X, y = iris[0][50:140], iris[1][50:140]
    model = bg.BayesianGaussianClassifier(calibrate=True)
    streamed = clone(model).partial_fit(X[:50], y[:50]).partial_fit(X[50:], y[50:])
    assert_same(streamed.predict_proba(X), model.fit(X, y).predict_proba(X))


def test_merging_streams_searches_again(iris):
    X, y = iris
    parts = [bg.BayesianGaussianClassifier().partial_fit(X[i::3], y[i::3]) for i in range(3)]
    whole = bg.BayesianGaussianClassifier().fit(X, y)
    assert_same(parts[0].merge(*parts[1:]).predict_proba(X), whole.predict_proba(X), 1e-9)
    with pytest.raises(ValueError, match="covariance_type"):
        whole.merge(bg.BayesianGaussianClassifier("diag").fit(X, y))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["shuffled", "sorted"])
def test_streaming_finds_as_good_a_prior(shared_data, order):
    letter = shared_data("letter")
    X, y, test = letter["X"], letter["y"], letter["test"]
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~test))
    rows = rows[np.argsort(y[rows], kind="stable")] if order == "sorted" else rows
    streamed = bg.BayesianGaussianClassifier()
    for batch in rows.reshape(-1, 100):
        streamed.partial_fit(X[batch], y[batch])
    whole = bg.BayesianGaussianClassifier().fit(X[~test], y[~test])
    ours, reference = (log_loss(y[test], m.predict_proba(X[test])) for m in (streamed, whole))
    assert ours == pytest.approx(reference, rel=0.02)


@pytest.fixture(scope="module")
def digits_split():
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.5, stratify=y, random_state=0)
    return X, y, X_test, y_test


@pytest.mark.slow
def test_merge_of_many_parts_is_tuned_for_all_rows(covariance_type, digits_split):
    X, y, X_test, _ = digits_split
    model = bg.BayesianGaussianClassifier(covariance_type)
    parts = [clone(model).fit(X[start::18], y[start::18]) for start in range(18)]
    expected = model.fit(X, y).predict_proba(X_test)
    assert_same(parts[0].merge(*parts[1:]).predict_proba(X_test), expected)


def test_merge_of_unpickled_parts_needs_rows(covariance_type):
    X, y = simulate_gaussian_data()
    model = bg.BayesianGaussianClassifier(covariance_type, calibrate=True)
    first, *others = (copy_by_pickle(model.fit(X[i::3], y[i::3])) for i in range(3))
    with pytest.raises(ValueError, match="Pass them as X and y"):
        first.merge(*others)
    with pytest.raises(ValueError, match="not the rows"):
        first.merge(*others, X=X, y=y[::-1])
    assert_same(first.merge(*others, X=X, y=y).predict_proba(X), model.fit(X, y).predict_proba(X))


@pytest.mark.slow
def test_stream_resumed_after_each_batch_keeps_tuning(covariance_type, digits_split):
    X, y, X_test, y_test = digits_split
    model = bg.BayesianGaussianClassifier(covariance_type)
    expected = log_loss(y_test, clone(model).fit(X, y).predict_proba(X_test))
    for batch in np.array_split(np.arange(len(y)), 18):
        model = copy_by_pickle(model.partial_fit(X[batch], y[batch], range(10)))
    assert log_loss(y_test, model.predict_proba(X_test)) < 2 * expected


def test_resumed_stream_calibrates_on_all_of_its_batches():
    X, y = simulate_gaussian_data(3600)
    model = bg.GaussianClassifier()
    for batch in np.split(np.arange(600), [*range(100, 600, 100), 597, 598, 599]):
        model = copy_by_pickle(model.partial_fit(X[batch], y[batch]))
    assert model.predict_set(X[600:])[np.arange(3000), y[600:]].mean() == pytest.approx(
        0.9, abs=0.03
    )
    assert 0.05 < np.mean(model.atypicality(X[600:]) > 0.9) < 0.13
    assert_same(model.estimate_class_prior(X[600:]), np.bincount(y[600:]) / 3000, 0.08)


def test_equal_batches_keep_their_distinct_rows_in_the_sample():
    X, y = simulate_gaussian_data(30)
    model = bg.GaussianClassifier()
    for index in range(30):
        model.partial_fit(X[[index]], y[[index]])
    assert sorted(model.fit_result_.sample.rows.values[:, 0]) == sorted(X[:, 0])


def test_pickle_holds_no_training_row(create_classifier, fit_method):
    X, y = simulate_gaussian_data()
    model = fit_in_parts(create_classifier(), fit_method, X, y)
    data = pickle.dumps(model)
    is_inner = (X.min(0) < X) & (X.max(0) > X)  # the extremes are statistics
    assert not any(value.tobytes() in data for value in X[is_inner])
    for name in ("predict_proba", "atypicality", "predict_set"):
        assert (getattr(pickle.loads(data), name)(X) == getattr(model, name)(X)).all()


def test_calibration_can_start_in_mid_stream(covariance_type):
    X, y = simulate_gaussian_data()
    model = bg.BayesianGaussianClassifier(covariance_type).partial_fit(X[:80], y[:80])
    model.set_params(calibrate=True).partial_fit(X[80:], y[80:])
    assert model.temperature_ == clone(model).fit(X, y).temperature_ != 1


@pytest.mark.slow
def test_bagging_with_a_class_absent_from_a_bootstrap_sample(create_classifier, iris):
    X, y = iris[0][:102], iris[1][:102]
    bagging = BaggingClassifier(create_classifier(), 12, random_state=0).fit(X, y)
    assert any(each.class_count_[2] == 0 for each in bagging.estimators_)
    assert bagging.score(X, y) > 0.9


@pytest.mark.slow
def test_a_memory_map_is_never_copied(tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, (400_000, 64))
    X[:] = np.random.default_rng(0).random(X.shape, np.float32)
    y = np.arange(len(X)) % 2
    model = bg.GaussianClassifier().fit(X[:5000], y[:5000])
    tracemalloc.start()
    proba = model.fit(X, y).predict_proba(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - proba.nbytes < X.nbytes / 4
    assert_same(model.means_[1], X[1::2].mean(0, dtype=float), 1e-12)


def test_sample_of_many_rows_has_the_lowest_hashes_with_all_their_copies():
    rng = np.random.default_rng(0)
    values = rng.integers(100_000, size=(300_000, 1))
    rows = LabeledRows(values.astype(float), (values[:, 0] < 300).astype(np.uint16))
    keys, first, counts = np.unique(hash_rows(rows), return_index=True, return_counts=True)
    is_kept = np.arange(len(keys)) < 400
    is_kept[np.flatnonzero(rows.labels[first])[:100]] = True  # the quota of the rare class
    sample = Reservoir.draw(rows, 400, exact=True).rows
    assert_same(sample.values, rows.values[first[is_kept]], 0)
    assert_same(sample.weight, counts[is_kept], 0)


def test_threads_share_a_model(create_classifier, iris):
    X, y = iris
    batches = [X[start:] for start in range(0, 64, 2)]
    alone, shared = create_classifier().partial_fit(X, y), create_classifier().partial_fit(X, y)
    with ThreadPoolExecutor(8) as pool:
        for batch, proba in zip(batches, pool.map(shared.predict_proba, batches), strict=True):
            assert (proba == alone.predict_proba(batch)).all()


def test_long_stream_searches_every_setting_again_only_for_a_new_class(monkeypatch):
    row_counts = []
    choose_setting = PriorSearch.choose_setting

    def record_search(search):
        row_counts.append(search.class_weight.sum())
        return choose_setting(search)

    monkeypatch.setattr(PriorSearch, "choose_setting", record_search)
    rng = np.random.default_rng(0)
    model = bg.BayesianGaussianClassifier()
    for labels in [np.arange(1000) % 2] * 4 + [np.full(1000, 2)]:
        model.partial_fit(rng.normal(labels[:, None], size=(1000, 3)), labels)
    assert row_counts == [1000, 2000, 5000]
