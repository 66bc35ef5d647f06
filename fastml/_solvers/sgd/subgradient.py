"""Two schedules for subgradient descent on the hinge loss."""

from fastml._data.rows import Rows
from fastml._solvers.objective import Objective
from fastml._solvers.sgd.epochs import Rule
from fastml._solvers.sgd.scaling import Scaling
from fastml._typing import Array


def classic(rate: float) -> Rule:
    """A fixed rate, under the penalty (‖w‖² + b²) / epoch."""
    return Rule(rate, "classic", l2=2.0)


def pegasos(eta: float, strength: float, scaling: Scaling, n_steps: int) -> Rule:
    """Rates that fall as 1 / (strength * t). The later half of the steps is averaged.

    The first step moves a typical row's score by `eta`.
    """
    rate = eta / (scaling.row_norm + scaling.intercept_rate)
    return Rule(
        1 / strength,
        offset=1 / (rate * strength) - 1,
        power=1.0,
        l2=strength,
        intercept_rate=scaling.intercept_rate,
        average_from=n_steps // 2 + 1,
    )


class ClassicObjective(Objective):
    """An objective whose penalty covers the intercept too."""

    def value(self, rows: Rows, coef: Array, intercept: Array) -> float:
        return super().value(rows, coef, intercept) + self.penalty.value(intercept)
