"""The C functions of ``_ext/user.pxd``, built around a user's function. Imports Numba.

A C function cannot raise, so each one catches what goes wrong, records its arguments in
`failure`, and returns 0.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import carray, cfunc, njit, types

FLOAT, POINTER = types.float64, types.CPointer(types.float64)
ROW = types.Array(FLOAT, 1, "C", readonly=True)


def pair_callback(function: Callable[..., Any]) -> Any:
    compiled = njit(FLOAT(ROW, ROW), boundscheck=True)(function)

    @cfunc(FLOAT(POINTER, POINTER, types.intp, POINTER))
    def callback(a: Any, b: Any, n: int, failure: Any) -> float:
        try:
            value = compiled(carray(a, n), carray(b, n))
        except Exception:
            value = math.nan
        if math.isfinite(value):
            return value
        if not failure[0]:
            failure[0] = 1
            for j in range(n):
                failure[1 + j], failure[1 + n + j] = a[j], b[j]
        return 0.0

    return callback


def loss_callback(function: Callable[..., Any]) -> Any:
    compiled = njit(types.UniTuple(FLOAT, 2)(FLOAT, FLOAT), boundscheck=True)(function)

    @cfunc(FLOAT(FLOAT, FLOAT, POINTER, POINTER))
    def callback(y: float, score: float, derivative: Any, failure: Any) -> float:
        try:
            loss, derivative[0] = compiled(y, score)
        except Exception:
            loss = math.nan
        if math.isfinite(loss) and math.isfinite(derivative[0]):
            return loss
        if not failure[0]:
            failure[0], failure[1], failure[2] = 1, y, score
        derivative[0] = 0
        return 0.0

    return callback
