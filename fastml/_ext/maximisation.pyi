from fastml._typing import Array

class Tally:
    arrays: tuple[Array, Array, Array, Array]
    def __init__(self, means: Array, full: bool) -> None: ...
    def settle(self, sums: Array) -> float: ...

class Maximisation:
    arrays: tuple[Array, Array, Array, Array, Array, Array]
    moved: bool
    def __init__(
        self,
        counts: Array,
        means: Array,
        scatters: Array,
        least_floor: Array,
        floor_share: float,
        spherical: bool,
        rounding: float,
    ) -> None: ...
    def step(self) -> bool: ...

def covariance_floor(
    scatters: Array, total: float, least: Array, share: float, spherical: bool
) -> Array: ...
def log_offsets(weights: Array, whiteners: Array, d: int) -> Array | None: ...
