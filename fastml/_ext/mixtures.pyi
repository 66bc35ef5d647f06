from fastml._ext.gaussians import Densities
from fastml._typing import Array, Matrix

def expect(
    X: Matrix,
    weights: Array | None,
    gaussians: Densities,
    centres: Array,
    full: bool,
    soft_weights: Array | None = None,
    drift: float = 0,
) -> tuple[float, Array]: ...
