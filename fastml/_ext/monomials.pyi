from fastml._typing import Array, Matrix

def expand_dense(
    X: Array, low: int, high: int, distinct: bool, bias: bool, order: str
) -> Array: ...
def expand_sparse(
    X: Matrix, low: int, high: int, distinct: bool, bias: bool
) -> tuple[Array, Array, Array]: ...
