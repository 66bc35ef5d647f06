"""An L1 penalty on many columns: solve on a few, and add those that the multipliers pull at.

Multipliers that pull at no column by more than 1 prove their bound for all columns, and any others
can be scaled down until they do.
"""

from collections.abc import Iterator

import numpy as np

from fastml._ext.products import back_project
from fastml._solvers.linear_svm.problem import Problem, Solution
from fastml._solvers.linear_svm.working_set import SLACK_SHARE, improve

FEWEST_ADDED = 150
MAX_TAKEN_WHOLE = 1000  # columns of tall data, most of which will have a weight
ROUGH_TOL = 0.01  # will do while the gap is wide
SPARE = 0.15  # of the weights' number is added beyond the columns that must be
LAST_SHARE = 0.1  # of the columns are added in a round that may be the last
IDLE_PULL = 0.8  # a column without weight that is pulled by less may leave


def takes_all_columns(n_rows: int, n_features: int) -> bool:
    return n_features <= max(2 * FEWEST_ADDED, min(n_rows / 2, MAX_TAKEN_WHOLE))


def improve_by_columns(problem: Problem, tol: float) -> Iterator[Solution]:
    """Like `improve`, for classification."""
    X, shift = problem.X, problem.shift
    if takes_all_columns(*X.shape):
        yield from improve(problem, tol)
        return

    coef, chosen = np.zeros(X.shape[1]), np.zeros(X.shape[1], bool)
    labels = problem.sign[0]
    if problem.fit_intercept:
        labels = labels - np.average(labels, weights=problem.cost)
    pull = np.abs(back_project(X, (labels * problem.cost)[:, None], shift)[0])
    added = np.argsort(-pull)[:FEWEST_ADDED]
    accuracy, bound, lowest = max(ROUGH_TOL, SLACK_SHARE * tol), 0.0, np.inf
    while True:
        chosen[added] = True
        columns = np.flatnonzero(chosen)
        narrow = problem._replace(X=X[:, columns], shift=None if shift is None else shift[columns])
        *_, found = improve(narrow, accuracy)
        coef = np.zeros_like(coef)
        coef[columns] = found.coef
        pull = np.abs(back_project(X, found.multipliers[:, None], shift)[0])
        outside = np.flatnonzero(~chosen & (pull > 1))
        bound = max(bound, found.bound / pull[outside].max(initial=1))
        yield (solution := found._replace(coef=coef, bound=bound))
        if solution.is_within(tol) or (not len(outside) and accuracy <= SLACK_SHARE * tol):
            return
        count = max(FEWEST_ADDED, int(np.count_nonzero(coef)))
        near = np.flatnonzero(~chosen & (pull > IDLE_PULL))  # the next round may push them over
        added = near[np.argsort(-pull[near])[: min(count, len(outside) + int(SPARE * count))]]
        if found.objective < (1 - accuracy) * lowest:  # or columns could come and go for ever
            chosen &= (coef != 0) | (pull >= min(IDLE_PULL, float(pull[columns].max())))
            lowest = found.objective
        if len(outside) <= LAST_SHARE * count:
            accuracy = SLACK_SHARE * tol
