from fastml._jit import Compiled
from fastml._typing import Array, Matrix

class Kernel:
    def __init__(
        self,
        name: str,
        X: Matrix,
        gamma: float = 1,
        degree: int = 1,
        coef0: float = 0,
        shift: Array | None = None,
        function: Compiled | None = None,
    ) -> None: ...
