"""The interior-point method of ``_ext/barrier_path.pyx``, on all rows of a problem."""

from collections.abc import Iterable, Iterator
from itertools import islice

from fastml._ext.barrier_path import Path, follow_side_by_side
from fastml._solvers.linear_svm.design import Design
from fastml._solvers.linear_svm.problem import Problem, Solution

SIDE_BY_SIDE = 32  # problems in memory at once


def interior_point(
    problem: Problem, tol: float, start: Solution | None = None, disposable: bool = False
) -> Solution:
    """The optimum to a relative gap of `tol`, or else the best point reached.

    `disposable` allows the problem's X to be overwritten.
    """
    if flat := problem.flat_solution():
        return flat
    design = Design(problem, disposable=disposable)
    path = _start(problem, design, tol, start)
    path.follow()
    return _solution(path, design)


def interior_points(problems: Iterable[Problem], tol: float) -> Iterator[Solution]:
    """The same for small problems that differ only in their hinges, on a thread each."""
    problems, design = iter(problems), None
    while group := list(islice(problems, SIDE_BY_SIDE)):
        design = design or Design(group[0], side_by_side=True)
        items = [problem.flat_solution() or _start(problem, design, tol) for problem in group]
        follow_side_by_side([item for item in items if isinstance(item, Path)])
        for item in items:
            yield _solution(item, design) if isinstance(item, Path) else item


def _start(problem: Problem, design: Design, tol: float, start: Solution | None = None) -> Path:
    v, intercept = (0.0, 0.0) if start is None else design.coordinates(start.coef, start.intercept)
    return Path(problem, design.system(), design.scale, design.peak, v, intercept, tol)


def _solution(path: Path, design: Design) -> Solution:
    v, intercept, objective, bound, multipliers = path.best()
    return Solution(*design.weights(v, intercept), objective, bound, multipliers)
