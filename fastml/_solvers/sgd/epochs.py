"""Epochs of per-sample updates, and when to stop them."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from fastml._data.rows import Block
from fastml._data.sparse import narrowed
from fastml._ext.epochs import Epochs
from fastml._solvers.objective import LinearFit
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._solvers.sgd.scaling import Scaling
from fastml._typing import Array, Matrix

MAX_BATCH = 1024  # epochs in one call of the kernel, which records each
STORED_PER_COLUMN = 8  # with more values than this, the rows cost far more than the weights

Step = Literal["gradient", "capped", "classic", "pa1", "pa2"]


class Rule(NamedTuple):
    """Step t = 1, 2, ... shrinks the weights by the penalties, and adds a multiple of a row.

    Its learning rate is ``rate / (t + offset) ** power``. The kinds of `step` are:

    - "gradient": down the loss's slope. The L2 penalty takes a weight to zero at most.
    - "capped": the same, but never so far that the row's score passes its target.
    - "classic": `l2` is divided by the epoch's number. It shrinks the intercept too, and may flip
      the weights. There is no step at the hinge's corner.
    - "pa1", "pa2": passive-aggressive, with the learning rate as aggressiveness.
    """

    rate: float
    step: Step = "gradient"
    offset: float = 0.0
    power: float = 0.0
    l2: float = 0.0
    l1: float = 0.0
    intercept_rate: float = 1.0  # relative to the weights'
    average_from: float = math.inf  # the first step whose result is averaged


class State(NamedTuple):
    """Where descent stands, in the units of X."""

    coef: Any  # (n_scores, n_features); a start may have None for zeros
    intercept: Array  # (n_scores,)
    next_step: float = 1.0
    average: tuple[Array, Array, Array] | None = None  # coef, intercept, and steps in each

    def fit(self) -> LinearFit:
        """The averaged weights once there are any, or else the latest."""
        coef, intercept = (self.average or self)[:2]
        return LinearFit(coef, intercept)


class Stopping(NamedTuple):
    """A score is done after `patience` epochs in a row that miss its best by less than `tol`.

    It is judged by its objective, or by `held_out_error`, which gives a value for each score.
    """

    max_iter: int
    tol: float | None = None
    patience: int = 5
    adaptive: bool = False  # first go on at lower and lower rates
    held_out_error: Callable[[LinearFit], Array] | None = None


class Descent:
    """Descent on the rows `picks` of a block, whose weights multiply the steps.

    `loss` is a `Loss`, or a user's function that is running. Without a seed, rows go in order.
    """

    def __init__(
        self,
        block: Block,
        picks: Array,
        scaling: Scaling,
        loss: Any,
        rule: Rule,
        stopping: Stopping,
        start: State,
        seed: int | None,
    ) -> None:
        self.stopping, self.average_from = stopping, rule.average_from
        self.errors: list[int] = []  # for each epoch, how many of the losses met were positive
        X, y, weight = scaling.rows(block.X), block.y, block.weight
        self.n_features = X.shape[1]
        self.used = _used_columns(X) if start.coef is None and stopping.max_iter > 1 else None
        if self.used is not None:
            X, scaling = narrowed(X, self.used), scaling.select(self.used)
        self.kernel = Epochs(X, y, weight, picks, scaling, loss, rule, stopping, start, seed)

    def run(
        self,
        progress: Progress,
        after_epoch: Callable[[LinearFit], None] | None = None,
        factor: float = 1.0,
    ) -> State:
        """Run epochs until every score is done. Reports `factor` times their summed objectives."""
        kernel, stopping = self.kernel, self.stopping
        one_by_one = progress.watched or after_epoch or stopping.held_out_error
        batch = 1 if one_by_one else MAX_BATCH
        unreported: list[tuple[float, int]] = []
        for epoch in progress.iterations(stopping.max_iter):
            if not unreported:
                n_epochs = min(batch, stopping.max_iter - epoch + 1)
                unreported = [*zip(*kernel.advance(n_epochs))][::-1]
            objective, errors = unreported.pop()
            if not math.isfinite(objective):
                raise diverged()
            self.errors.append(errors)
            if after_epoch:
                after_epoch(self._fit())
            if stopping.held_out_error:
                kernel.judge(stopping.held_out_error(self._fit()))
            is_done = not unreported and kernel.is_done
            if progress.report(factor * objective, self._fit) or is_done:
                break
        else:
            if stopping.tol is not None:
                warn_unconverged("Stochastic gradient descent", stopping.max_iter)
        average = self._weights(True) if kernel.next_step > self.average_from else None
        return State(*self._weights(False)[:2], kernel.next_step, average)

    def _fit(self) -> LinearFit:
        return LinearFit(*self._weights(True)[:2])

    def _weights(self, averaged: bool) -> tuple[Array, Array, Array]:
        coef, intercept, n_averaged = self.kernel.weights_now(averaged)
        if self.used is None:
            return coef, intercept, n_averaged
        whole = np.zeros((len(coef), self.n_features))
        for line, values in zip(whole, coef):
            line[self.used] = values
        return whole, intercept, n_averaged


def _used_columns(X: Matrix) -> Array | None:
    """Those of a wide sparse X that hold a value, in order of their first one.

    Each epoch would go over the others' zero weights. In this order the common columns share
    cache lines, and so do each row's rare ones.
    """
    if isinstance(X, np.ndarray) or not 0 < X.nnz < STORED_PER_COLUMN * X.shape[1]:
        return None
    positions = np.arange(X.nnz, dtype=np.int32)
    firsts = np.full(X.shape[1], X.nnz, np.int32)
    np.minimum.at(firsts, X.indices, positions)
    return X.indices[firsts.take(X.indices) == positions]


def weighted_picks(block: Block) -> Array:
    """The rows that count."""
    picks = np.arange(block.n_rows) if block.weight is None else np.flatnonzero(block.weight)
    if not len(picks):
        raise ValueError("No sample has a positive weight, once class_weight is applied.")
    return picks


def in_weight_units(block: Block, unit: float) -> Block:
    """The block, in which a row whose weight was `unit` takes a step of the usual size."""
    return block if block.weight is None else Block(block.X, block.y, block.weight / unit)


def diverged() -> ValueError:
    return ValueError(
        "Stochastic gradient descent diverged: its loss grew out of all bounds. Lower the "
        "learning rate, or standardise the data."
    )
