from fastml._typing import Array

def gram_times(
    X: Array, shift: Array, vectors: Array, weights: Array | None = None, of_rows: bool = False
) -> Array: ...
