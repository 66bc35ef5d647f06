from fastml._ext.subspace import Subspace
from fastml._typing import Array

class Climb:
    remaining: float
    def __init__(
        self, subspace: Subspace, noise: Array, floor: float, tolerance: float
    ) -> None: ...
    def estimate(self) -> tuple[float, Array, Array]: ...
    def step(self) -> bool: ...
