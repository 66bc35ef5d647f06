from fastml._typing import Array

def softmax_hessian(grams: Array, k: int) -> Array: ...
def relative_hessian(grams: Array, k: int, l2: Array) -> tuple[Array, Array]: ...
def regularise(
    matrix: Array, l2: Array, damping: float, flat: float, replacement: float
) -> float: ...
def correct(
    vector: Array,
    probes: list[Array],
    directions: list[Array],
    offsets: list[float],
    scales: list[float],
) -> list[float]: ...
