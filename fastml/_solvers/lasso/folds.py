"""Cross-validation folds for the lasso, sharing one pass over the data where they can."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import numpy as np

from fastml._data.rows import Block, MemoryRows
from fastml._ext.products import project
from fastml._solvers.lasso.problem import Path, Problem, from_moments, pose, prefers_gram
from fastml._solvers.moments import Moments, block_moments
from fastml._typing import Array

SHARED_VALUES = 1 << 26  # the folds' Gram matrices together take 512 MB at most

# A fold's training problem, and what gives a path's mean squared errors on its test rows.
Fold = tuple[Problem, Callable[[Path], Array]]


def pose_folds(
    block: Block, splits: list[tuple[Array, Array]], fit_intercept: bool
) -> tuple[Problem, Iterator[Fold]]:
    """The problem on all rows, and the folds one at a time."""
    for train, test in splits:
        for part in train, test:
            if not len(part) or (block.weight is not None and not block.weight[part].any()):
                raise ValueError("A cross-validation fold has no rows of positive weight.")
    rows = MemoryRows(block)
    small = 3 * len(splits) * rows.n_features**2 <= SHARED_VALUES
    if small and prefers_gram(rows, for_path=True) and _is_partition(splits, block.n_rows):
        return _folds_from_moments(block, splits, fit_intercept)
    folds = (
        (
            pose(MemoryRows(_subset(block, train)), fit_intercept, for_path=True),
            partial(_errors_on_rows, _subset(block, test)),
        )
        for train, test in splits
    )
    return pose(rows, fit_intercept), folds


def _folds_from_moments(
    block: Block, splits: list[tuple[Array, Array]], fit_intercept: bool
) -> tuple[Problem, Iterator[Fold]]:
    """A fold trains on the sum of the other folds' moments; subtracting would lose digits."""
    own = [block_moments(_subset(block, test), targets=True) for _, test in splits]
    up_to, onward = list(accumulate(own)), list(accumulate(own[:0:-1]))[::-1]

    def others(i: int) -> Moments:
        if i == 0:
            return onward[0]
        return up_to[i - 1] + onward[i] if i < len(onward) else up_to[i - 1]

    folds = (
        (from_moments(others(i), fit_intercept), partial(_errors_from_moments, own[i]))
        for i in range(len(own))
    )
    return from_moments(up_to[-1], fit_intercept), folds


def _is_partition(splits: list[tuple[Array, Array]], n_rows: int) -> bool:
    """Whether each row is tested once, and trained on in every other fold."""

    def covers_once(parts: list[Array]) -> bool:
        return bool((np.bincount(np.concatenate(parts), minlength=n_rows) == 1).all())

    return covers_once([test for _, test in splits]) and all(covers_once([*s]) for s in splits)


def _subset(block: Block, picks: Array) -> Block:
    consecutive = (np.diff(picks) == 1).all()
    return block.select(slice(picks[0], picks[-1] + 1) if consecutive else picks)


def _errors_on_rows(test: Block, path: Path) -> Array:
    residuals = project(test.X, path.coefs, path.intercepts)
    residuals -= test.y[:, None]
    return np.average(np.square(residuals, out=residuals), axis=0, weights=test.weight)


def _errors_from_moments(test: Moments, path: Path) -> Array:
    contrast = np.column_stack([path.coefs, -np.ones(len(path.coefs))])  # residual = row @ contrast
    spread = np.einsum("ad,ad->a", project(contrast, test.scatter), contrast) / test.weight
    bias = np.einsum("ad,d->a", contrast, test.mean) + path.intercepts
    return np.maximum(spread, 0) + bias**2
