from fastml._ext.assignment import Assignment
from fastml._typing import Matrix

class Hamerly(Assignment):
    def __init__(self, X: Matrix, k: int, bounded: bool = True, max_bytes: int = 0) -> None: ...
