from typing import Literal

from fastml._typing import Array, Matrix

def project(
    X: Matrix,
    weights: Array,  # (k, n_features), float32 or float64, any layout
    bias: Array | None = None,  # (k,)
    shift: Array | None = None,  # (n_features,)
    link: Literal["identity", "argmax", "softmax", "log_softmax"] = "identity",
    single: bool = False,
    threshold: float | None = None,
) -> Array: ...
def back_project(X: Matrix, R: Array, shift: Array | None = None) -> Array: ...
