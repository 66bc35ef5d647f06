from collections.abc import Callable

from fastml._ext.svm_kernel import Kernel
from fastml._typing import Array, Matrix

class Gram:
    def magnitudes(self) -> Array: ...

class PanelGram(Gram):
    def __init__(self, kernel: Kernel, X: Matrix) -> None: ...
    def copy(self) -> PanelGram: ...

class CallbackGram(Gram):
    def __init__(self, entries: Callable[[Array, Array], Array], n_rows: int) -> None: ...
