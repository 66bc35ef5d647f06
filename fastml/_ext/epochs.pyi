from typing import Any

from fastml._typing import Array, Matrix

class Epochs:
    coef: Array  # (n_scores, n_features); write into these four to set where training starts
    intercept: Array  # (n_scores,)
    coef_total: Array
    intercept_total: Array

    def __init__(
        self,
        X: Matrix,
        y: Array,
        weights: Array | None,
        picks: Array,
        shift: Array | None,
        scale: Array | None,
        n_scores: int,
        loss: Any,  # a Loss, or a compiled function
        seed: int,
    ) -> None: ...
    def keep_totals(self) -> None: ...
    def advance(self, rule: Any, rates: Array, first_step: float, shuffled: bool) -> Array: ...

def sum_user_loss(compiled: Any, scores: Array, y: Array, weights: Array) -> float: ...
