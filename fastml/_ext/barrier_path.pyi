from typing import Any

from fastml._ext.barrier_system import System
from fastml._typing import Array

class Path:
    def __init__(
        self,
        problem: Any,
        system: System,
        scale: Array,
        peak: Array,
        v: Array | float,
        intercept: float,
        tol: float,
    ) -> None: ...
    def best(self) -> tuple[Array, float, float, float, Array]: ...
    def follow(self) -> None: ...

def follow_side_by_side(paths: list[Path]) -> None: ...
