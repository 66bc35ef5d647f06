"""How a solver reports its iterations, and says that it ran out of them."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from sklearn.exceptions import ConvergenceWarning


class Progress:
    """Keeps the loss curve. Subclasses also draw a bar or run callbacks.

    A solver's loop looks like this::

        for iteration in progress.iterations(max_iter):
            ...
            if progress.report(loss, lambda: solution) or converged:
                break
        else:
            warn_unconverged("Newton's method", max_iter)
    """

    watched = False  # whether anyone is waiting for reports, so that batching them would show

    def __init__(self) -> None:
        self.losses: list[float] = []

    def iterations(self, limit: int) -> Iterable[int]:
        """Count from 1 to `limit`."""
        return range(1, limit + 1)

    def report(self, loss: float, solution: Callable[[], Any] | None = None) -> bool:
        """End an iteration. True asks the solver to stop, without a warning."""
        self.losses.append(loss)
        return False


def warn_unconverged(method: str, max_iter: int, advice: str = "Increase max_iter.") -> None:
    warnings.warn(
        f"{method} did not converge in {max_iter} iterations. {advice}",
        ConvergenceWarning,
        stacklevel=2,
    )
