"""Categorical features."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from oracles import assert_same, create_prior, normalize, simulate_gaussian_data
from scipy.special import gammaln
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.naive_bayes import CategoricalNB

import bayesgauss as bg

LEVELS = np.array(["blue", "green", "red"])


def create_table(row_count=90):
    """Return a frame of two numeric and two text columns, its level codes and its labels."""
    X, y = simulate_gaussian_data(row_count, 2)
    codes = np.random.default_rng(1).binomial([2, 1], 0.25 + 0.25 * y[:, None])
    columns = {
        "a": X[:, 0],
        "color": LEVELS[codes[:, 0]],
        "b": X[:, 1],
        "tone": LEVELS[codes[:, 1]],
    }
    return pd.DataFrame(columns), codes, y


@pytest.fixture
def model(create_classifier):
    """Each classifier, with a prior that does not depend on the rows."""
    return create_classifier(
        **{"prior": create_prior(4)} if hasattr(create_classifier(), "prior") else {}
    )


def test_categorical_factor_matches_scikit_learn(covariance_type):
    frame, codes, y = create_table()
    for model, alpha in ((bg.BayesianGaussianClassifier, 1), (bg.GaussianClassifier, 1e-10)):
        numeric = model(covariance_type).fit(frame[["a", "b"]], y)
        peer = CategoricalNB(alpha=alpha, class_prior=numeric.class_prior_).fit(codes, y)
        alone = model(covariance_type).fit(frame[["color", "tone"]], y)
        assert_same(alone.predict_proba(frame[["color", "tone"]]), peer.predict_proba(codes), 1e-9)
    expected = numeric.predict_log_proba(frame[["a", "b"]]) + peer.predict_log_proba(codes)
    actual = bg.GaussianClassifier(covariance_type).fit(frame, y).predict_proba(frame)
    assert_same(actual, normalize(expected - np.log(numeric.class_prior_)), 1e-9)


@pytest.mark.parametrize("value", [None, np.nan, "purple"])
def test_missing_or_unseen_level_is_marginalized(value):
    frame, _, y = create_table()
    reduced = frame.drop(columns="color")
    expected = bg.GaussianClassifier().fit(reduced, y).predict_proba(reduced)
    actual = bg.GaussianClassifier().fit(frame, y).predict_proba(frame.assign(color=value))
    assert_same(actual, expected, 1e-12)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.astype({"color": "category", "tone": object}),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).cast({"color": pl.Categorical}),
        lambda frame: pl.from_pandas(frame).cast({"color": pl.Enum(LEVELS[::-1])}),
        pa.Table.from_pandas,
        lambda frame: pa.table(frame).set_column(
            1, "color", pa.array(frame.color).dictionary_encode("encode")
        ),
        lambda frame: pa.table(frame.astype({"color": "category"})).to_pandas(
            types_mapper=pd.ArrowDtype
        ),
        lambda frame: pa.Table.from_pandas(frame.astype({"color": "category"})),
    ],
)
def test_frame_libraries_agree(convert):
    frame, codes, y = create_table()
    frame.loc[::7, "color"] = None
    X = np.c_[frame.a, np.where(frame.color.isna(), np.nan, codes[:, 0]), frame.b, codes[:, 1]]
    expected = bg.GaussianClassifier(categorical_features=[1, 3]).fit(X, y).predict_proba(X)
    model = bg.GaussianClassifier().fit(convert(frame), y)
    assert model.categories_[0].tolist() == LEVELS.tolist()
    assert_same(model.predict_proba(convert(frame)), expected, 1e-12)


def test_typo_and_identifier_columns_raise():
    frame, _, y = create_table()
    with pytest.raises(ValueError, match=r"'a' .* '1,5' in row 4"):
        text = frame.a.astype(str).mask(frame.index == 4, "1,5")
        bg.GaussianClassifier().fit(frame.assign(a=text), y)
    named = frame.assign(name=[f"subject {index}" for index in frame.index])
    with pytest.raises(ValueError, match=r"'name' .* identifier.* 'subject 0'"):
        bg.GaussianClassifier().fit(named, y)
    model = bg.GaussianClassifier(categorical_features=["color", "tone", "name"]).fit(named, y)
    assert model.is_categorical_.tolist() == [False, True, False, True, True]


def test_streams_and_merges_take_new_levels(model):
    frame, _, y = create_table()
    parts = [(frame[frame.color == level], y[frame.color == level]) for level in LEVELS[::-1]]
    first, *others = (clone(model).fit(*part) for part in parts)
    stream, whole = clone(model), model.fit(frame, y)
    for part in parts:
        stream.partial_fit(*part)
    for each in (stream, first.merge(*others)):
        assert_same(each.predict_proba(frame), whole.predict_proba(frame), 1e-10)
        assert_same(each.fit_result_.held_out.log_odds, whole.fit_result_.held_out.log_odds, 1e-8)


def test_leave_one_out_with_levels_equals_refitting(model):
    frame, _, y = create_table()
    frame.loc[::4, "color"] = None
    closed_form = model.fit(frame, y).loo_proba(frame, y)
    for i in range(6):
        refit = model.fit(frame.drop(index=i), np.delete(y, i))
        assert_same(closed_form[[i]], refit.predict_proba(frame.loc[[i]]), 1e-10)


def test_samples_have_the_fitted_levels():
    frame, _, y = create_table()
    rows, labels = bg.GaussianClassifier().fit(frame, y).sample(20_000, 0)
    actual = pd.crosstab(labels, rows[:, 1], normalize="index")
    assert actual.columns.tolist() == LEVELS.tolist()
    assert_same(actual, pd.crosstab(y, frame.color, normalize="index"), 0.025)


def test_evidence_adds_a_dirichlet_factor():
    frame, _, y = create_table()
    model = bg.BayesianGaussianClassifier("diag", bg.NIW(0, 1, 5, 1))
    expected = model.fit(frame[["a", "b"]], y).log_evidence_
    for name in ("color", "tone"):
        count = pd.crosstab(y, frame[name]).to_numpy()
        size = count.shape[1]
        expected += gammaln(count + 1).sum() + (gammaln(size) - gammaln(count.sum(1) + size)).sum()
    assert model.fit(frame, y).log_evidence_ == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        bg.BayesianGaussianClassifier(unlabeled_value=-1),
        bg.BayesianMixtureClassifier(tail_df=5, max_em_steps=4, unlabeled_value=-1),
        bg.AutoGaussianClassifier(unlabeled_value=-1),
    ],
)
@pytest.mark.slow
def test_levels_lower_the_log_loss_beside_missing_values_and_unlabeled_rows(model):
    frame, _, y = create_table(1200)
    frame.loc[::9, "a"], frame.loc[::7, "color"] = np.nan, None
    labels = np.where(np.arange(200) % 4, y[:200], -1)
    mixed, numeric = (
        log_loss(y[200:], model.fit(each[:200], labels).predict_proba(each[200:]))
        for each in (frame, frame[["a", "b"]])
    )
    assert mixed < 0.95 * numeric


def test_stack_marginalizes_the_indicators_of_a_missing_level():
    rng = np.random.default_rng(0)
    first, second = rng.integers(2, size=(2, 800))
    labels = np.where(rng.random(800) < 0.05, 2, first ^ second)  # no factor can describe this
    rows = np.c_[first, second, rng.normal(size=800)]
    model = bg.AutoGaussianClassifier(categorical_features=[0, 1]).fit(rows, labels)
    assert model.score(rows, labels) > 0.9
    for value in (np.nan, 7):
        rows[1:, 0] = value
        proba = model.predict_proba(rows)
        assert proba[1:].max() < 0.75
        with jax.enable_x64(True):
            assert_same(jax.jit(bg.predict_proba)(model.discriminant_, rows), proba, 1e-9)


@pytest.mark.parametrize("dtypes", [("float64", "float32"), ("float32", "float64")])
@pytest.mark.parametrize("convert", [np.asarray, jax.device_put])
def test_fractional_levels_match_in_either_precision(dtypes, convert):
    labels = np.arange(60) % 3
    rows = (1 + labels[:, None]) / 10
    model = bg.GaussianClassifier(categorical_features=[0]).fit(rows.astype(dtypes[0]), labels)
    assert model.score(convert(rows.astype(dtypes[1])), labels) == 1


def test_column_without_any_known_level_warns():
    frame = pd.DataFrame({"site": ["north", "south"] * 10})
    model = bg.GaussianClassifier().fit(frame, [0, 1] * 10)
    with pytest.warns(UserWarning, match="'site'.* none of its training levels.*'North'"):
        model.predict(frame.assign(site=frame["site"].str.title()))


def test_stack_with_missing_values_and_levels_that_its_components_separate():
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    rows = np.c_[labels % 2, rng.integers(2, size=300), rng.normal(labels, 1, (2, 300)).T]
    rows[:2, 2:] = np.nan
    model = bg.AutoGaussianClassifier(categorical_features=[0, 1]).fit(rows, labels)
    assert all(member.is_finite for member in model.fit_result_.model.members)
    assert np.mean(model.loo_proba(rows, labels).argmax(1) == labels) > 0.85


def test_feature_that_is_constant_in_each_component_has_no_scatter_beside_missing_values():
    rng, labels = np.random.default_rng(0), np.arange(240) % 2
    rows = np.c_[rng.integers(2, size=240), rng.normal(labels, 1, (2, 240)).T]
    rows[:, 1] += 30 * rows[:, 0]
    rows[::7, 2] = np.nan
    model = bg.BayesianMixtureClassifier(calibrate=False).fit(rows, labels)
    assert not model.fit_result_.best_member.statistics.scatter[:, 0].any()
