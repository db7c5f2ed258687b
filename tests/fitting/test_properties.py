"""Invariances, on generated data."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_same, assert_valid, create_prior, simulate_gaussian_data

import bayesgauss as bg

seeds = st.integers(0, 2**16)


def create_vectors(low, high):
    return st.lists(st.floats(low, high), min_size=5, max_size=5).map(np.array)


@given(seed=seeds, exponents=create_vectors(-30, 30), offsets=create_vectors(-1e3, 1e3))
def test_units_and_offsets(create_classifier, seed, exponents, offsets):
    X, y = simulate_gaussian_data(seed=seed)
    model = create_classifier()
    expected = model.fit(X, y).predict_proba(X)
    moved = (X + offsets) * 10 ** (
        exponents[0] if model.covariance_type == "spherical" else exponents
    )
    assert_same(model.fit(moved, y).predict_proba(moved), expected, 1e-9)


@given(seed=seeds, rows=st.permutations(range(90)), columns=st.permutations(range(5)))
def test_row_and_column_order(create_classifier, seed, rows, columns):
    X, y = simulate_gaussian_data(seed=seed)
    shuffled = create_classifier().fit(X[rows][:, columns], y[rows])
    assert_same(
        shuffled.predict_proba(X[:, columns]), create_classifier().fit(X, y).predict_proba(X), 1e-9
    )


@st.composite
def draw_hard_problem(draw):
    """Draw rows, labels, weights and a class prior, with any mix of degenerate inputs."""
    rng, class_count = np.random.default_rng(draw(seeds)), draw(st.integers(1, 4))
    shape = draw(st.sampled_from([40, 12, 5, 2, 1])), draw(st.sampled_from([3, 8, 1]))
    y = rng.integers(class_count, size=shape[0])
    X = rng.normal(size=shape) + 2 * rng.normal(size=(class_count, shape[1]))[y]
    if draw(st.booleans()):
        X = X.round()
    if draw(st.booleans()):
        indices = rng.integers(1 + len(y) // 3, size=len(y))
        X, y = X[indices], y[indices]
    for value in draw(st.lists(st.sampled_from([-999, 1e9, 1e20, 9.97e36, -1e38]), max_size=2)):
        X[rng.integers(len(y)), draw(st.sampled_from([0, slice(None)]))] = value
    X[rng.random(shape) < draw(st.sampled_from([0, 0, 0.1, 0.5]))] = np.nan
    weights = [None, rng.integers(3, size=len(y)), 10 ** rng.uniform(-6, 6, len(y)), 1e-9, 1e9]
    prior = rng.random(len(set(y))) * (rng.random(len(set(y))) > 0.2)
    prior[0] += 0.01
    class_prior = prior / prior.sum() if draw(st.booleans()) else None
    return X, y, weights[draw(st.integers(0, 4))], class_prior


def assert_usable_or_rejected(model, X, y, weight, class_prior):
    try:
        model.set_params(class_prior=class_prior).fit(X, y, weight)
    except ValueError as error:
        is_weighted = np.broadcast_to(1 if weight is None else weight, y.shape) > 0
        has_rows = np.isin(np.unique(y), y[is_weighted])
        if not has_rows.any():
            assert "nothing to fit" in str(error)
        else:
            assert class_prior is not None and not class_prior[has_rows].any(), error
            assert "class_prior is 0" in str(error)
        return
    assert_valid(proba := model.predict_proba(X))
    assert_valid(model.loo_proba(X, y, weight))
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.predict_proba(X) == proba).all()
    assert_same(copy.atypicality(X), 0.5, 0.5)
    assert copy.predict_set(X).shape == proba.shape
    assert_valid(copy.estimate_class_prior(X)[None])


@pytest.mark.filterwarnings(
    "ignore:EM was still moving", "ignore:.*needs held-out rows", "ignore:.*isolated_values"
)
@given(problem=draw_hard_problem())
def test_fit_is_usable_or_names_the_cause(create_classifier, problem):
    assert_usable_or_rejected(create_classifier(), *problem)


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore:EM was still moving", "ignore:.*needs held-out rows", "ignore:.*isolated_values"
)
@pytest.mark.parametrize(
    "model",
    [
        bg.GaussianClassifier(),
        bg.BayesianGaussianClassifier(calibrate=True),
        bg.BayesianMixtureClassifier(tail_df=4, feature_transform="asinh", max_em_steps=8),
        bg.AutoGaussianClassifier(),
    ],
    ids=lambda model: type(model).__name__,
)
@settings(max_examples=30)
@given(problem=draw_hard_problem())
def test_every_classifier_is_usable_or_names_the_cause(model, problem):
    assert_usable_or_rejected(model, *problem)


def test_order_does_not_matter_when_the_search_samples_rows():
    X, y = simulate_gaussian_data(7000)
    model = bg.BayesianGaussianClassifier(calibrate=True)
    expected = model.fit(X, y).predict_proba(X)
    assert_same(model.fit(X[::-1, ::-1] * 3, y[::-1]).predict_proba(X[:, ::-1] * 3), expected, 1e-9)


@given(seed=seeds, cuts=st.lists(st.integers(1, 90), max_size=6))
def test_batches(create_classifier, seed, cuts):
    X, y = simulate_gaussian_data(seed=seed)
    prior = {"prior": create_prior(5)} if hasattr(create_classifier(), "prior") else {}
    streamed = create_classifier(**prior)
    for rows in np.split(np.arange(90), sorted(cuts)):
        streamed.partial_fit(X[rows], y[rows], classes=[0, 1, 2])
    assert_same(
        streamed.predict_proba(X), create_classifier(**prior).fit(X, y).predict_proba(X), 1e-9
    )
