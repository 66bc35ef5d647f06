from fastml._typing import Array

def advance(
    state: Array, product: Array, scales: Array, alpha: float, energy: float
) -> tuple[float, float, float]: ...
