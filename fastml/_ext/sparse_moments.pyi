from fastml._ext.moments import Table
from fastml._typing import Array

def sum_sparse(
    table: Table, shift: Array, skip_nan: bool = False
) -> tuple[Array, Array, Array]: ...
def sum_sparse_products(table: Table, shift: Array, pooled: bool) -> Array: ...
