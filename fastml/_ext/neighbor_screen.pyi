from fastml._ext.neighbor_route import Norm, Route
from fastml._typing import Array, Matrix

class Screen(Route):
    def __init__(self, X: Matrix, norm: Norm, center: Array, spread: float) -> None: ...
