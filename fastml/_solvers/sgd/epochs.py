"""Epochs of per-sample updates, and when to stop them."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from fastml._data.rows import Block
from fastml._ext.epochs import Epochs
from fastml._solvers.objective import LinearFit
from fastml._solvers.progress import Progress, warn_unconverged
from fastml._solvers.sgd.scaling import Scaling
from fastml._typing import Array

RATE_CUT = 5  # the adaptive schedule divides the rate by this,
MIN_RATE = 1e-6  # until it is down to this

Step = Literal["gradient", "capped", "classic", "pa1", "pa2"]


class Rule(NamedTuple):
    """Step t = 1, 2, ... shrinks the weights by the penalties, and adds a multiple of a row.

    Its learning rate is ``rate / (t + offset) ** power``. The kinds of `step` are:

    - "gradient": down the loss's slope. The L2 penalty takes a weight to zero at most.
    - "capped": the same, but never so far that the row's score passes its target.
    - "classic": no step at the hinge's corner; the intercept shrinks too; weights may flip.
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

    coef: Array  # (n_scores, n_features)
    intercept: Array  # (n_scores,)
    next_step: float = 1.0
    average: tuple[Array, Array, Array] | None = None  # coef, intercept, and steps in each

    def fit(self) -> LinearFit:
        """The averaged weights once there are any, or else the latest."""
        coef, intercept = (self.average or self)[:2]
        return LinearFit(coef, intercept)


class Descent:
    """Descent on the rows `picks` of a block.

    `loss` is a `Loss`, or a user's function that is running. Without a seed, rows go in order.
    A row whose weight is `unit_weight`, by default the mean, takes a step of the usual size.
    """

    def __init__(
        self,
        block: Block,
        picks: Array,
        loss: Any,
        scaling: Scaling,
        start: State,
        seed: int | None,
        averaged: bool,
        unit_weight: float | None = None,
    ) -> None:
        X, shift = scaling.rows(block.X)
        self.n_scores, self.n_rows = len(start.coef), len(picks)
        weight, self.total_weight = block.weight, float(len(picks))
        if weight is not None:
            weight = weight / (unit_weight or weight[picks].mean())
            self.total_weight = weight[picks].sum()
        self.scaling, self.shuffled, self.next_step = scaling, seed is not None, start.next_step
        self.n_averaged = np.zeros(self.n_scores)
        self.kernel = kernel = Epochs(
            X, block.y, weight, picks, shift, scaling.scale, self.n_scores, loss, seed or 0
        )
        kernel.coef[:], kernel.intercept[:] = scaling.to_scaled(start.coef, start.intercept)
        if averaged:
            kernel.keep_totals()
            if start.average is not None:
                coef, intercept = scaling.to_scaled(*start.average[:2])
                self.n_averaged += start.average[2]
                kernel.coef_total[:] = coef * self.n_averaged[:, None]
                kernel.intercept_total[:] = intercept * self.n_averaged

    def epoch(self, rule: Rule, rates: Array | None = None) -> tuple[Array, Array]:
        """Visit every row. `rates` replace the rule's for each score; 0 leaves that score alone.

        Returns, for each score, the mean of the losses that it met plus its final penalty, and
        how many of those losses were positive.
        """
        rates = np.full(self.n_scores, rule.rate) if rates is None else rates
        losses, errors, penalties = self.kernel.advance(rule, rates, self.next_step, self.shuffled)
        self.next_step += self.n_rows
        if self.next_step > rule.average_from:
            self.n_averaged[rates > 0] += min(self.n_rows, self.next_step - rule.average_from)
        objectives = losses / self.total_weight + penalties
        if not math.isfinite(objectives.sum() + self.kernel.intercept.sum()):
            raise diverged()
        return objectives, errors

    def state(self) -> State:
        kernel, count, average = self.kernel, self.n_averaged.copy(), None
        coef, intercept = self.scaling.from_scaled(kernel.coef, kernel.intercept)
        if count.any():
            begun, divisor = count > 0, np.maximum(count, 1)
            average = self.scaling.from_scaled(
                np.where(begun[:, None], kernel.coef_total / divisor[:, None], kernel.coef),
                np.where(begun, kernel.intercept_total / divisor, kernel.intercept),
            )
        return State(coef, intercept, self.next_step, average and (*average, count))


class Stopping(NamedTuple):
    """A score is done after `patience` epochs in a row that miss its best by less than `tol`.

    It is judged by its objective, or by `held_out_error`, which gives a value for each score.
    """

    max_iter: int
    tol: float | None = None
    patience: int = 5
    adaptive: bool = False  # first go on at lower and lower rates
    held_out_error: Callable[[LinearFit], Array] | None = None


def descend(
    descent: Descent,
    rule: Rule,
    stopping: Stopping,
    progress: Progress,
    after_epoch: Callable[[LinearFit], None] | None = None,
) -> None:
    """Run epochs until every score is done. Reports the sum of their objectives."""
    k = descent.n_scores
    rates, objectives = np.full(k, rule.rate), np.zeros(k)
    best, stalls = np.full(k, np.inf), np.zeros(k, int)
    for _ in progress.iterations(stopping.max_iter):
        objectives = np.where(rates > 0, descent.epoch(rule, rates)[0], objectives)
        if after_epoch is not None:
            after_epoch(descent.state().fit())
        if progress.report(float(objectives.sum()), lambda: descent.state().fit()):
            return
        if stopping.tol is None:
            continue
        error = objectives
        if stopping.held_out_error is not None:
            error = stopping.held_out_error(descent.state().fit())
        stalls = np.where(error > best - stopping.tol, stalls + 1, 0)
        best = np.minimum(best, error)
        for score in np.flatnonzero(stalls >= stopping.patience):
            go_on = stopping.adaptive and rates[score] > MIN_RATE
            rates[score], stalls[score] = rates[score] / RATE_CUT if go_on else 0, 0
        if not rates.any():
            return
    if stopping.tol is not None:
        warn_unconverged("Stochastic gradient descent", stopping.max_iter)


def weighted_picks(block: Block) -> Array:
    """The rows that count."""
    picks = np.arange(block.n_rows) if block.weight is None else np.flatnonzero(block.weight)
    if not len(picks):
        raise ValueError("No sample has a positive weight, once class_weight is applied.")
    return picks


def diverged() -> ValueError:
    return ValueError(
        "Stochastic gradient descent diverged: its loss grew out of all bounds. Lower the "
        "learning rate, or standardise the data."
    )
