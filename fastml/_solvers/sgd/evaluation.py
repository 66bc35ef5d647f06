"""Judging weights: by a user's loss, and on held-out rows."""

from dataclasses import dataclass

import numpy as np

from fastml._data.rows import Block, Rows
from fastml._ext.epochs import sum_user_loss
from fastml._ext.products import project
from fastml._jit import JitLoss
from fastml._solvers.objective import LinearFit, Loss, Objective
from fastml._typing import Array


@dataclass(frozen=True, slots=True)
class DescentObjective(Objective):
    """Its loss may be a `JitLoss`. Unless `mean`, the weighted sum is divided by the row count."""

    def loss_factor(self, rows: Rows) -> float:
        return 1 / (rows.total_weight if self.mean else rows.count_weighted())

    def value(self, rows: Rows, coef: Array, intercept: Array) -> float:
        if isinstance(self.loss, Loss):
            return Objective.value(self, rows, coef, intercept)
        total = rows.reduce(_user_loss, self.loss, coef, intercept)
        return self.loss_factor(rows) * total + self.penalty.value(coef)


def hold_out(block: Block, picks: Array, fraction: float, seed: int) -> tuple[Array, Block]:
    """Split `picks` at random, and class by class, into rows to learn from and a held-out block."""
    n_held = int(np.ceil(fraction * len(picks)))
    if n_held >= len(picks):
        raise ValueError(
            f"validation_fraction={fraction} leaves none of the {len(picks)} samples to learn "
            "from. Lower it, or turn early_stopping off."
        )
    picks = np.random.default_rng(seed).permutation(picks)
    if _has_classes(block):
        picks = picks[np.argsort(block.y[picks], kind="stable")]
    held = (2 * np.arange(n_held) + 1) * len(picks) // (2 * n_held)
    return np.sort(np.delete(picks, held)), block.select(np.sort(picks[held]))


def held_out_error(block: Block, fit: LinearFit) -> Array:
    """One minus each score's accuracy against the other classes, or one minus R²."""
    scores, y = project(block.X, fit.coef, fit.intercept), _targets(block, len(fit.coef))
    if _has_classes(block):
        return np.average((scores > 0) != (y > 0), 0, block.weight)
    variance = np.average((y - np.average(y, 0, block.weight)) ** 2, 0, block.weight)
    return np.average((y - scores) ** 2, 0, block.weight) / (variance[0] or 1)


def _user_loss(block: Block, loss: JitLoss, coef: Array, intercept: Array) -> float:
    scores = project(block.X, coef, intercept)
    weight = np.ones(block.n_rows) if block.weight is None else block.weight
    with loss.running() as compiled:
        total = sum_user_loss(compiled, scores, _targets(block, len(coef)), weight)
    return total


def _has_classes(block: Block) -> bool:
    return bool(block.y.dtype.kind == "i")


def _targets(block: Block, n_scores: int) -> Array:
    """What each score aims at, of shape (n_rows, n_scores)."""
    if not _has_classes(block):
        return block.y.reshape(block.n_rows, -1)
    return np.where(block.y[:, None] == (np.arange(n_scores) if n_scores > 1 else 1), 1.0, -1.0)
