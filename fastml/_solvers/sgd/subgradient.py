"""Two schedules for subgradient descent on the hinge loss."""

from collections.abc import Callable

from fastml._data.rows import Rows
from fastml._solvers.objective import LinearFit, Objective
from fastml._solvers.progress import Progress
from fastml._solvers.sgd.epochs import Descent, Rule
from fastml._solvers.sgd.scaling import Scaling
from fastml._typing import Array

Schedule = Callable[[int], Rule]  # the rule for each epoch, counted from 1


def classic(rate: float) -> Schedule:
    """A fixed rate, under the penalty (‖w‖² + b²) / epoch."""
    return lambda epoch: Rule(rate, "classic", l2=2 / epoch)


def pegasos(eta: float, strength: float, scaling: Scaling, n_steps: int) -> Schedule:
    """Rates that fall as 1 / (strength * t). The later half of the steps is averaged.

    The first step moves a typical row's score by `eta`.
    """
    rate = eta / (scaling.row_norm + scaling.intercept_rate)
    rule = Rule(
        1 / strength,
        offset=1 / (rate * strength) - 1,
        power=1.0,
        l2=strength,
        intercept_rate=scaling.intercept_rate,
        average_from=n_steps // 2 + 1,
    )
    return lambda epoch: rule


def run_schedule(
    descent: Descent, schedule: Schedule, n_epochs: int, progress: Progress, scale: float
) -> tuple[LinearFit, list[int]]:
    """The weights, and for each epoch the number of steps at which a margin fell short.

    Reports `scale` times the mean loss plus the penalty.
    """
    errors = []
    for epoch in progress.iterations(n_epochs):
        rule = schedule(epoch)
        objectives, violations = descent.epoch(rule)
        if rule.step == "classic":
            objectives += rule.l2 / 2 * descent.kernel.intercept**2
        errors.append(int(violations.sum()))
        if progress.report(scale * float(objectives.sum()), lambda: descent.state().fit()):
            break
    return descent.state().fit(), errors


class ClassicObjective(Objective):
    """An objective whose penalty covers the intercept too."""

    def value(self, rows: Rows, coef: Array, intercept: Array) -> float:
        return super().value(rows, coef, intercept) + self.penalty.value(intercept)
