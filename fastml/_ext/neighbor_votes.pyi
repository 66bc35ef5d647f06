from fastml._typing import Array

def vote(
    rows: Array,  # (n_queries, k)
    weights: Array | None,  # (n_queries, k)
    codes: Array,  # (n_rows,), int32
    n_classes: int,
    shares: bool,
) -> Array: ...
def average(rows: Array, weights: Array | None, targets: Array) -> Array: ...
