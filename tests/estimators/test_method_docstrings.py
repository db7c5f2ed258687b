"""The docstrings of the API reference are complete, and their examples run."""

import doctest
import inspect

import pytest

import bayesgauss as bg
from bayesgauss import functional

CLASSES = [getattr(bg, name) for name in bg.__all__ if name.endswith("Classifier")]
# A method is documented where it is first declared.
METHODS = {
    name: function
    for estimator_class in CLASSES
    for base in estimator_class.__mro__
    for name, function in vars(base).items()
    if inspect.isfunction(function) and function.__module__.startswith("bayesgauss")
}
FUNCTIONS = [
    function
    for function in (*METHODS.values(), *vars(functional).values())
    if inspect.isfunction(function)
    and function.__module__.startswith(("bayesgauss.estimators", "bayesgauss.functional"))
    and function.__module__ != "bayesgauss.estimators.posterior"
    and not function.__name__.startswith("_")
] + [bg.compare, bg.feature_importance, bg.prior_sensitivity]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__qualname__)
def test_docstring_describes_every_parameter(function):
    docstring = inspect.getdoc(function)
    assert "Returns\n" in docstring
    assert ">>> " in docstring
    parameters = docstring.partition("Parameters\n")[2].partition("Returns\n")[0]
    for name in inspect.signature(function).parameters.keys() - {"self"}:
        assert name in parameters


@pytest.mark.slow
@pytest.mark.parametrize("item", FUNCTIONS + CLASSES, ids=lambda item: item.__qualname__)
def test_docstring_example_runs(item):
    example = doctest.DocTestParser().get_doctest(item.__doc__, {}, item.__qualname__, None, 0)
    assert not doctest.DocTestRunner().run(example).failed
