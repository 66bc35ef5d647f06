from fastml._typing import Array

def aligned_empty(n_lines: int, length: int, single: bool = False) -> Array: ...
def take_columns(
    X: Array,
    chosen: Array,
    shift: Array | None = None,
    row_scale: Array | None = None,
    out: Array | None = None,
    places: Array | None = None,
) -> Array: ...
