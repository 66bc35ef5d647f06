from typing import Any

from fastml._typing import Array

class Problems:
    count: int
    largest: int
    # Memory views.
    coef: Any
    intercept: Any
    objective: Any
    violation: Any
    n_updates: Any
    status: Any

    def __init__(
        self,
        rows: Array,
        starts: Array,
        target: Array,
        lower: Array,
        upper: Array,
        magnitude: Array,
        *,
        epsilon: float,
        kernel_size: float,
        tol: float,
        max_updates: int,
        max_effort: float,
        shrinking: bool,
        single: bool,
        hard: bool,
    ) -> None: ...
