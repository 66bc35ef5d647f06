from fastml._typing import Array, Matrix

class Assignment:
    labels: Array
    def update(self, centers: Array) -> int: ...

def nearest_directly(X: Matrix, centers: Array) -> Array: ...
