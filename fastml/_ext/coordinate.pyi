from fastml._typing import Array, Matrix

class Penalty:
    l1: Array
    l2: Array
    positive: bool
    def __init__(self, l1: Array, l2: Array, positive: bool = False) -> None: ...
    def select(self, columns: Array) -> Penalty: ...
    def certify(
        self, alpha: float, coef: Array, correlations: Array, norms: Array, rss: float
    ) -> tuple[float, float]: ...

class Descent:
    penalty: Penalty
    correlations: Array
    objective: float
    gap: float
    n_active: int
    def descend(
        self, coef: Array, alpha: float, n_epochs: int, rtol: float, atol: float
    ) -> bool: ...

class GramDescent(Descent):
    def __init__(self, gram: Array, targets: Array, energy: float, penalty: Penalty) -> None: ...

class ColumnDescent(Descent):
    residual: Array
    def __init__(
        self, columns: Matrix, means: Array, norms: Array, y: Array, penalty: Penalty
    ) -> None: ...
