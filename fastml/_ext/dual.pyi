from fastml._typing import Array, Matrix

class DualDescent:
    coef: Array  # (n_problems, n_features)
    intercept: Array  # (n_problems,)
    multipliers: Array  # (n_problems, n_rows)

    def __init__(
        self,
        X: Matrix,
        y: Array,
        costs: Array,
        shift: Array | None,
        positives: Array,
        intercept: Array | None,
        epsilon: float,
        squared: bool,
    ) -> None: ...
    def advance(self, goals: Array, max_epochs: float) -> tuple[Array, Array, Array]: ...
