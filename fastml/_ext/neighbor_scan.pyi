from fastml._ext.neighbor_route import Route
from fastml._jit import Compiled
from fastml._typing import Matrix

class Scan(Route): ...

class CompiledScan(Route):
    def __init__(self, X: Matrix, compiled: Compiled) -> None: ...

class Precomputed(Route):
    def __init__(self, n_rows: int) -> None: ...
