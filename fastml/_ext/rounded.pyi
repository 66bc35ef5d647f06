from typing import Any

from fastml._typing import Array

class RoundedNewton:
    coef: Array
    multipliers: Array
    intercept: float
    width: float
    objective: float
    bound: float
    n_steps: int
    def __init__(self, problem: Any, coef: Array, intercept: float, width: float) -> None: ...
    def solve(self, tol: float) -> bool: ...
