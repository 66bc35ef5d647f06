from typing import Any

from fastml._ext.svm_kernel import Kernel
from fastml._typing import Array, Matrix

class Expansion:
    def __init__(
        self, kernel: Kernel, vectors: Matrix, machine: Any, single: bool = False
    ) -> None: ...
    def decide(self, X: Matrix, output: str) -> Array: ...

def tally(pairs: Array, n_classes: int, output: str) -> Array: ...
