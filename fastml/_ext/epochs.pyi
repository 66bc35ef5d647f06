from typing import Any

from fastml._typing import Array, Matrix

class Epochs:
    next_step: float
    is_done: bool

    def __init__(
        self,
        X: Matrix,
        y: Array,
        weights: Array | None,
        picks: Array,
        scaling: Any,  # these are the classes of the same names in fastml._solvers.sgd
        loss: Any,  # a Loss, or a compiled function
        rule: Any,
        stopping: Any,
        start: Any,  # a State
        seed: int | None,
    ) -> None: ...
    def advance(self, n_epochs: int) -> tuple[list[float], list[int]]: ...
    def judge(self, errors: Array) -> None: ...
    def weights_now(self, averaged: bool) -> tuple[Array, Array, Array]: ...

def sum_user_loss(compiled: Any, scores: Array, y: Array, weights: Array) -> float: ...
