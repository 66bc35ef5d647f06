from fastml._ext.gaussians import Densities
from fastml._typing import Array, Matrix

def expect(
    X: Matrix, weights: Array | None, gaussians: Densities, centres: Array, full: bool
) -> tuple[float, Array, Array, Array]: ...
