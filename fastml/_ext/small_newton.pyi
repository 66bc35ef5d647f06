from fastml._ext.margins import _LossPass
from fastml._typing import Array

def whole_steps(
    loss_pass: _LossPass, start: Array, l2: float, fit_intercept: bool, rtol: float, max_steps: int
) -> tuple[Array, list[float]] | None: ...
