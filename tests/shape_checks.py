"""A pytest plugin that checks every function's jaxtyping annotations: `pytest -p shape_checks`.

It leaves all other annotations to mypy, so None and Python numbers pass where arrays may stand.
"""

import functools
import inspect
import typing

import jaxtyping


def list_array_types(hint):
    if isinstance(hint, typing.TypeAliasType):
        return list_array_types(hint.__value__)
    if typing.get_origin(hint) is typing.Union and typing.Any not in typing.get_args(hint):
        return [each for option in typing.get_args(hint) for each in list_array_types(option)]
    return [hint] if inspect.isclass(hint) and issubclass(hint, jaxtyping.AbstractArray) else []


def check_shapes(function):
    signature = inspect.signature(function)

    def check_value(name, value):
        options = list_array_types(function.__annotations__.get(name))
        if options and hasattr(value, "dtype") and not isinstance(value, tuple(options)):
            raise TypeError(f"{name} is {value.dtype}{list(value.shape)}, expected {options}.")

    @functools.wraps(function)
    def call_function(*arguments, **keywords):
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            check_value(name, value)
        result = function(*arguments, **keywords)
        check_value("return", result)
        return result

    return call_function


jaxtyping.install_import_hook("bayesgauss", "shape_checks.check_shapes")
