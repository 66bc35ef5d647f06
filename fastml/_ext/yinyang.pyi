from fastml._ext.assignment import Assignment
from fastml._typing import Matrix

class Yinyang(Assignment):
    def __init__(self, X: Matrix, order: list[int], max_groups: int, max_bytes: int) -> None: ...
