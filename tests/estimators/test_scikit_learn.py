"""The scikit-learn contract."""

import pickle

import numpy as np
import pytest
from oracles import assert_same, assert_valid, create_prior, simulate_gaussian_data
from sklearn import config_context
from sklearn.base import clone
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import bayesgauss as bg

CONJUGATE = [bg.GaussianClassifier(), bg.BayesianGaussianClassifier()]
FLEXIBLE = [bg.BayesianMixtureClassifier(), bg.AutoGaussianClassifier()]
CLASSIFIERS = [*CONJUGATE, *(pytest.param(each, marks=pytest.mark.slow) for each in FLEXIBLE)]

X, y = simulate_gaussian_data()
GROUPS = np.arange(len(X)) // 6


@estimator_checks.parametrize_with_checks(CONJUGATE)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@estimator_checks.parametrize_with_checks(FLEXIBLE)
def test_estimator_checks_of_flexible_classifiers(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", CLASSIFIERS)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
        estimator_checks.check_global_output_transform_pandas,
    ],
)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_column_name_checks(estimator, check):
    check(type(estimator).__name__, estimator)


def test_pickle_and_clone(create_classifier, iris):
    X, y = iris[0] + 1e6, iris[1]
    model = create_classifier(
        **{"prior": create_prior(4)} if hasattr(create_classifier(), "prior") else {}
    ).fit(X, y)
    expected = model.predict_proba(X)
    assert (pickle.loads(pickle.dumps(model)).predict_proba(X) == expected).all()
    assert (clone(model).fit(X, y).predict_proba(X) == expected).all()


@pytest.mark.parametrize("is_requested", [False, True])
@pytest.mark.parametrize(
    "estimator", [bg.BayesianGaussianClassifier(calibrate=True), *CLASSIFIERS[2:]]
)
def test_routed_groups_reach_fit_only_on_request(estimator, is_requested):
    def assert_fitted_on(model, indices):
        groups = GROUPS[indices] if is_requested else None
        expected = clone(estimator).fit(X[indices], y[indices], groups=groups)
        assert_same(model.predict_proba(X), expected.predict_proba(X), 1e-12)

    with config_context(enable_metadata_routing=True):
        model = clone(estimator)
        model = model.set_fit_request(groups=True) if is_requested else model
        pipeline, cv = make_pipeline(FunctionTransformer(), model), GroupKFold(2)
        options = {"return_estimator": True, "return_indices": True, "error_score": "raise"}
        results = cross_validate(pipeline, X, y, cv=cv, params={"groups": GROUPS}, **options)
        search = GridSearchCV(model, {"dtype": ["float64"]}, cv=cv, error_score="raise")
        search.fit(X, y, groups=GROUPS)
    assert_fitted_on(results["estimator"][0], results["indices"]["train"][0])
    assert_fitted_on(search, slice(None))


def test_groups_without_routing():
    model = bg.BayesianGaussianClassifier(calibrate=True)
    plain, grouped = (clone(model).fit(X, y, groups=each).temperature_ for each in (None, GROUPS))
    assert plain != grouped
    search = GridSearchCV(model, {"dtype": ["float64"]}, cv=GroupKFold(2))
    assert search.fit(X, y, groups=GROUPS).best_estimator_.temperature_ == plain
    pipeline = make_pipeline(model).fit(X, y, bayesiangaussianclassifier__groups=GROUPS)
    assert pipeline[-1].temperature_ == grouped


@pytest.mark.parametrize("estimator", CLASSIFIERS)
def test_bagging_with_missing_values(estimator, iris):
    rows, labels = iris[0].copy(), iris[1]
    rows[::20, 1] = np.nan
    bagging = BaggingClassifier(estimator, 3, random_state=0).fit(rows[::2], labels[::2])
    assert_valid(bagging.predict_proba(rows))
    assert bagging.score(rows[1::2], labels[1::2]) > 0.85
