from fastml._typing import Array, Matrix

class Table:
    n_columns: int
    is_sparse: bool
    is_fortran: bool
    def __init__(
        self,
        X: Matrix,
        targets: Array | None = None,
        weights: Array | None = None,
        labels: Array | None = None,
        n_classes: int = 1,
    ) -> None: ...
    def typical_rows(self) -> Array: ...
    def sum_squares(self, shift: Array) -> tuple[Array, Array, Array]: ...
    def sum_products(
        self, shift: Array, pooled: bool, single: bool
    ) -> tuple[Array, Array, Array, Array]: ...
