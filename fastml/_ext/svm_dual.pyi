from enum import IntEnum

from fastml._ext.svm_gram import Gram
from fastml._ext.svm_state import Problems

class Status(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    OUT_OF_UPDATES = 2
    UNBOUNDED = 3
    OVERFLOWED = 4

class Solver:
    kernel_bytes: int
    def __init__(
        self, problems: Problems, gram: Gram, cache_bytes: float, max_set: int
    ) -> None: ...
    def start(self, pair: int) -> None: ...
    def step(self) -> bool: ...
    def store(self) -> None: ...

class Team:
    def __init__(self, first: Solver) -> None: ...
    def solve(self, start: int, stop: int) -> None: ...
