from enum import IntEnum
from typing import Any

from fastml._typing import Array, Matrix

class Order(IntEnum):
    VALUE = 0
    GRADIENT = 1
    DIAGONAL = 2
    BLOCKS = 3
    PAIRS = 4

class _LossPass:
    def at(self, theta: Array) -> tuple[float, Any, Any]: ...

def prepare_pass(
    X: Matrix,
    y: Array,
    weight: Array | None,
    loss: Any,
    k: int,
    order: Order,
    shift: Array | None = None,
    constant: bool = True,
    leverage: Array | None = None,
    least_share: float = ...,
    row_terms: Array | None = None,
) -> _LossPass: ...
def loss_pass(
    X: Matrix,
    y: Array,
    weight: Array | None,
    loss: Any,
    theta: Array,
    order: Order,
    shift: Array | None = None,
    constant: bool = True,
    leverage: Array | None = None,
    least_share: float = ...,
    row_terms: Array | None = None,
) -> tuple[float, Any, Any]: ...
