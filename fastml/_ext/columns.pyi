from fastml._typing import Array

def take_columns(
    X: Array, chosen: Array, shift: Array | None = None, row_scale: Array | None = None
) -> Array: ...
