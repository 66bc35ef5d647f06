from fastml._typing import Array, Matrix

def plus_plus(
    X: Matrix, weight: Array | None, k: int, n_trials: int, seed: int, max_bytes: int = 0
) -> Array: ...
