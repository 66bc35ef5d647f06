"""Rules for estimator parameters, cheap enough to check on every fit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastml._typing import Seed


class InvalidParameterError(ValueError, TypeError):
    """A parameter has the wrong type or value."""


@dataclass(frozen=True, slots=True)
class Rule:
    """A test and the words for what passes it. Combine rules with ``|``."""

    accepts: Callable[[Any], Any]
    wording: str

    def __or__(self, other: "Rule") -> "Rule":
        first, second = self.accepts, other.accepts
        return Rule(lambda v: first(v) or second(v), f"{self.wording} or {other.wording}")

    def check(self, name: str, value: Any, owner: str) -> None:
        if not self.accepts(value):
            raise InvalidParameterError(
                f"The {name!r} parameter of {owner} must be {self.wording}. Got {value!r} instead."
            )


def integer(low: float = -math.inf, high: float = math.inf) -> Rule:
    """An integer between the bounds, inclusive, that fits in 64 bits."""

    def accepts(value: Any) -> bool:
        is_integer = type(value) is int or (isinstance(value, Integral) and type(value) is not bool)
        return is_integer and low <= value <= high and abs(value) < 2**63

    left, right = "(" if math.isinf(low) else "[", ")" if math.isinf(high) else "]"
    return Rule(accepts, f"an int in the range {left}{low}, {high}{right}")


def real(low: float = -math.inf, high: float = math.inf, ends: str | None = None) -> Rule:
    """A number in an interval whose `ends` are like "[)"; by default, closed where finite."""
    ends = ends or ("(" if math.isinf(low) else "[") + (")" if math.isinf(high) else "]")
    left, right = ends[0], ends[1]

    def accepts(value: Any) -> bool:
        if type(value) is not float and not issubclass(type(value), Real):
            return False
        return bool(
            low < value < high or (value == low and left == "[") or (value == high and right == "]")
        )

    return Rule(accepts, f"a float in the range {left}{low}, {high}{right}")


def one_of(*options: str) -> Rule:
    return Rule(
        lambda value: isinstance(value, str) and value in options,
        "one of " + ", ".join(map(repr, options)),
    )


def instance_of(*types: type) -> Rule:
    names = " or ".join(kind.__name__ for kind in types)
    return Rule(lambda value: isinstance(value, types), f"an instance of {names}")


def _is_array_like(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping | set)


def _gives_folds(value: Any) -> bool:
    return not isinstance(value, str) and (hasattr(value, "split") or hasattr(value, "__iter__"))


NONE = Rule(lambda value: value is None, "None")
BOOLEAN = Rule(lambda value: isinstance(value, bool | np.bool_), "a boolean")
CALLABLE = Rule(callable, "a callable")
ARRAY_LIKE = Rule(_is_array_like, "an array-like")
POSITIVE = real(0, ends="()")
NON_NEGATIVE = real(0)
VERBOSE = integer(0) | BOOLEAN
N_JOBS = NONE | integer()
RANDOM_STATE = NONE | integer(0) | instance_of(np.random.RandomState, np.random.Generator)
CV = NONE | integer(2) | Rule(_gives_folds, "a splitter or an iterable of (train, test) indices")
CLASS_WEIGHT = NONE | one_of("balanced") | instance_of(dict)


def seed_from(random_state: Seed) -> int:
    """One integer for the kernels' generator, or for ``np.random.default_rng``.

    Like scikit-learn, None draws from NumPy's global state and an instance is advanced.
    """
    RANDOM_STATE.check("random_state", random_state, "this method")
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    source = np.random if random_state is None else random_state
    return int(source.random() * 2**53)
