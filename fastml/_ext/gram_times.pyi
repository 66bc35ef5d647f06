from fastml._typing import Array, Matrix

def gram_times(
    X: Array, shift: Array, vectors: Array, weights: Array | None = None, of_rows: bool = False
) -> Array: ...
def sparse_gram_times(
    X: Matrix, left: Array, right: Array, vectors: Array, weights: Array | None = None
) -> Array: ...
