from fastml._typing import Array, Matrix

def rescale(
    X: Array,
    shift: Array | float | None = None,
    divisor: Array | float | None = None,
    factor: Array | float | None = None,
    offset: Array | float | None = None,
    bounds: tuple[float, float] | None = None,
    in_place: bool = False,
) -> Array: ...
def scaled_values(X: Matrix, factors: Array) -> Array: ...
def select_columns(X: Matrix, mask: Array, in_place: bool = False) -> Matrix: ...
