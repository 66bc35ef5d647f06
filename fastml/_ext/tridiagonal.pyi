from fastml._typing import Array

class Reduction:
    diagonal: Array
    subdiagonal: Array
    def __init__(self, matrix: Array, order: Array, scale: float) -> None: ...
    def restore(self, vectors: Array) -> Array: ...
