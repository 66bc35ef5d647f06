"""The shapes and types in which a regressor keeps its weights."""

from typing import Any, ClassVar

import numpy as np

from fastml._data.rows import Block, Rows
from fastml._linear import LinearRegressor
from fastml._typing import Array
from fastml.linear_model._objective import ObjectiveMixin


class SquaredLossRegressor(ObjectiveMixin, LinearRegressor):
    """The base of least squares, ridge regression and the lasso."""

    _flattens_one_target: ClassVar[bool] = True  # whether a y of one column gives a 1-d coef_
    fit_intercept: bool

    def _weights(
        self, coef: Array, intercept: Array, shape: tuple[int, ...], dtype: Any
    ) -> dict[str, Any]:
        """``coef_`` and ``intercept_`` from a row for each target, where y's rows have `shape`."""
        largest = np.abs(coef).max() + np.abs(intercept).max()
        if not largest < np.inf:
            raise ValueError("The coefficients are too large for float64. Rescale X or y.")
        if largest > np.finfo(dtype).max:
            dtype = np.float64
        coef, intercept = np.ascontiguousarray(coef, dtype), intercept.astype(dtype)
        if not shape or (shape == (1,) and self._flattens_one_target):
            coef = coef[0]
        intercept = intercept if shape else intercept[0]
        return {"coef_": coef, "intercept_": intercept if self.fit_intercept else 0.0}


def target_shape(rows: Rows) -> tuple[int, ...]:
    """The shape of one row's y."""
    return rows.reduce(_target_shape, merge=max)


def _target_shape(block: Block) -> tuple[int, ...]:
    return block.y.shape[1:]
