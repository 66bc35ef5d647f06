from fastml._typing import Array, Matrix

def squared_distances(
    X: Matrix,
    shift: Array,  # (d,)
    scale: Array,  # (d,)
    axes: Array,  # (k, d)
    inverse_spreads: Array,  # (k,)
    inverse_rest: float,
) -> Array: ...
