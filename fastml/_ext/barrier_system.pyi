from typing import Any

from fastml._typing import Array

class System:
    def __init__(self, design: Any) -> None: ...

class SmallSystem(System):
    def __init__(self, Z: Array, n_rows: int, n_cols: int, centred: bool) -> None: ...

def padded_rows(Z: Array) -> Array: ...
