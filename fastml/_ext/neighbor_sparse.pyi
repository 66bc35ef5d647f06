from fastml._ext.neighbor_route import Norm, Route
from fastml._typing import Matrix

class Postings(Route):
    def __init__(self, X: Matrix, norm: Norm, invert: bool = True) -> None: ...
