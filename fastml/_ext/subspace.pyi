from collections.abc import Callable

from fastml._typing import Array

class Subspace:
    def __init__(
        self, root: Array, start: Array, solve: Callable[[Array], Array] | None = None
    ) -> None: ...
