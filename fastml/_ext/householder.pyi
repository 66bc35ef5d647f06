from fastml._typing import Array, Matrix

def triangle(
    X: Matrix,
    Y: Array | None = None,  # (n, n_targets)
    weight: Array | None = None,  # float64 (n,)
    shift: Array | None = None,  # float64 (n_features + n_targets,)
) -> Array: ...
