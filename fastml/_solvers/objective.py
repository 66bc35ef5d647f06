"""What a linear model minimises: a loss summed over rows, plus a penalty on the weights."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastml._data.rows import Block, Rows
from fastml._ext.margins import Order, loss_pass
from fastml._typing import Array


class Loss(NamedTuple):
    """A name from ``fastml/_ext/losses.pxd``, and the width of those losses that have one.

    With class codes as targets, a single score stands for class 1. Several scores are set
    one against the rest, unless the loss is "softmax". In `loss_pass`, a `class_weight` for each
    code multiplies the rows' own weights.
    """

    name: str
    epsilon: float = 0.0
    class_weight: tuple[float, ...] = ()


class Penalty(NamedTuple):
    """``sum(l2 / 2 * w**2 + l1 * abs(w))``. Each strength broadcasts against the weights."""

    l2: Any = 0.0
    l1: Any = 0.0

    @classmethod
    def mixed(cls, strength: Any, l1_ratio: float) -> "Penalty":
        return cls(strength * (1 - l1_ratio), strength * l1_ratio)

    def value(self, coef: Array) -> float:
        size = np.abs(coef)
        return float(((self.l2 / 2 * size + self.l1) * size).sum())


NO_PENALTY = Penalty()


class LinearFit(NamedTuple):
    coef: Array  # (n_scores, n_features)
    intercept: Array  # (n_scores,)
    n_iter: int = 0
    validation_losses: list[float] | None = None


@dataclass(frozen=True, slots=True)
class Objective:
    """`scale` times the weighted sum, or `mean`, of the rows' losses, plus the penalty."""

    loss: Loss
    penalty: Penalty = NO_PENALTY
    scale: float = 1.0
    mean: bool = False

    def loss_factor(self, rows: Rows) -> float:
        """What multiplies the weighted sum of the losses."""
        return self.scale / rows.total_weight if self.mean else self.scale

    def with_class_weight(self, factors: Array, totals: Array) -> "Objective":
        """The same sum on rows weighted by class, without a weight for each row.

        Solvers size things by the rows' total weight, so the factors are scaled to keep it.
        """
        usual = float(np.average(factors, weights=totals))
        loss = self.loss._replace(class_weight=tuple(factors / usual))
        return replace(self, loss=loss, scale=self.scale * usual)

    def value(self, rows: Rows, coef: Array, intercept: Array) -> float:
        total = summed_loss(rows, self.loss, coef, intercept)
        return self.loss_factor(rows) * total + self.penalty.value(coef)


def relative_accuracy(tol: float) -> float:
    """How far above the optimum a smooth fit may stop: 1e-6 at the usual ``tol`` of 1e-4.

    Below that it falls as the square, so that the error of the weights falls in proportion.
    """
    return min(tol / 100, 100 * tol * tol)


def summed_loss(rows: Rows, loss: Loss, coef: Array, intercept: Array) -> float:
    """The weighted sum of the rows' losses, for coef of shape (n_scores, n_features)."""
    return rows.reduce(_block_loss, loss, np.vstack([coef.T, intercept]))


def _block_loss(block: Block, loss: Loss, theta: Array) -> float:
    return loss_pass(block.X, block.y, block.weight, loss, theta, Order.VALUE)[0]
