"""Validate scalar arguments."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_random_state


def validate_integer(name: str, value: Any, minimum: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}. Pass a whole number, {minimum} or more.")
    return int(value)


def validate_probability(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise ValueError(f"{name} is {value!r}. Pass a probability between 0 and 1, such as 0.9.")
    return float(value)


def validate_boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} is {value!r}. Pass True or False.")
    return bool(value)


def create_seed(random_state: Any) -> int:
    """Turn None, an integer, a Generator or a RandomState into a seed."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    return int(check_random_state(random_state).randint(2**31 - 1))
