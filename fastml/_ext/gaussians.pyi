from typing import Literal, Protocol, TypeAlias

from fastml._typing import Array, Matrix

Link: TypeAlias = Literal["identity", "argmax", "softmax", "log_softmax", "log_sum_exp"]

class Densities(Protocol):
    @property
    def form(self) -> str: ...
    @property
    def means(self) -> Array: ...
    @property
    def whiteners(self) -> Array: ...
    @property
    def offsets(self) -> Array: ...

def evaluate(
    X: Matrix, gaussians: Densities, link: Link = "identity", single: bool = False
) -> Array: ...
