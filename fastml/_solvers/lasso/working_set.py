"""The lasso on many columns: solve on the few that matter, then check all in one pass.

The few are rounded to float32 for as long as that leads on. The pass is always exact.
"""

import numpy as np

from fastml._ext.coordinate import Penalty
from fastml._solvers.lasso.columns import GATHER_COST, MAX_GRAM_WIDTH, Columns, Scan
from fastml._solvers.lasso.quadratic import GramQuadratic, Quadratic
from fastml._typing import Array

FIRST_SIZE = 200
CHEAP_SIZE = 1000  # a set may start this large, if that costs less than the scan it may save
GROWTH = 3  # new columns for each nonzero one
MOST_CHOSEN = 0.6  # of the columns; to pick out more saves nothing over taking all
INNER_ROUNDS = 20
LOOSE = 0.1  # relative gap that will do while the set is still changing fast


class WorkingSet:
    """Offers a `Quadratic`'s rounds. The set carries over from one alpha to the next."""

    def __init__(self, columns: Columns, penalty: Penalty) -> None:
        self.columns, self.penalty = columns, penalty
        self.objective = self.gap = np.inf
        self._last = np.zeros(len(columns.norms)), columns.at_zero  # coefficients, and their scan
        self._chosen = np.zeros(0, np.intp)
        self._restricted: Quadratic | None = None
        self._single, self._fell_short = columns.suits_single, False

    @property
    def correlations(self) -> Array:
        return self._last[1].correlations

    def improve(self, coef: Array, alpha: float, rtol: float) -> bool:
        """One round on `coef`, in place. Returns whether ``gap <= rtol * objective``."""
        if self._restricted is None and (coef != self._last[0]).any():  # a warm start
            self._last = coef.copy(), self.columns.scan(coef)
            self.objective, self.gap = self._certify(alpha, *self._last)
            if self.gap <= rtol * self.objective:
                return True
        unsettled = np.count_nonzero(self._left_out(alpha)) > 0.2 * len(self._chosen) + 20
        restricted, chosen = self._choose(coef, alpha), self._chosen
        part = coef[chosen]
        inner_rtol = max(rtol / 2, LOOSE if unsettled else 0)
        solved = restricted.minimise(part, alpha, inner_rtol, max_rounds=INNER_ROUNDS)
        coef[chosen] = part
        scan = self.columns.scan(coef, restricted)
        objective, gap = self._certify(alpha, coef, scan)
        if self._single and not objective <= (1 + LOOSE) * self._certify(alpha, *self._last)[0]:
            # Nearly dependent columns need more digits, and the last point is the better start.
            self._give_up_single()
            coef[:] = self._last[0]
            return self.improve(coef, alpha, rtol)

        self._last, self.objective, self.gap = (coef.copy(), scan), objective, gap
        is_complete = not self._left_out(alpha).any()
        if self._single:
            should_be_done = is_complete and not unsettled
            self._watch_rounding(gap > rtol * objective and (should_be_done or not solved))
        elif is_complete and restricted.gap <= rtol * restricted.objective:
            # The restricted certificate then holds for all columns, and has less rounding.
            self.gap = min(gap, restricted.gap)
        return self.gap <= rtol * objective

    def _certify(self, alpha: float, coef: Array, scan: Scan) -> tuple[float, float]:
        return self.penalty.certify(alpha, coef, scan.correlations, self.columns.norms, scan.rss)

    def _watch_rounding(self, fell_short: bool) -> None:
        """A Gram matrix that is corrected by the scan gets a second try."""
        is_again, self._fell_short = fell_short and self._fell_short, fell_short
        if isinstance(self._restricted, GramQuadratic) and not is_again:
            (coef, (correlations, rss)), chosen = self._last, self._chosen
            self._restricted.anchor(coef[chosen], correlations[chosen], rss)
        elif fell_short:
            self._give_up_single()

    def _give_up_single(self) -> None:
        self._single, self._restricted = False, None

    def _excess(self, alpha: float) -> Array:
        """By how much each column's pull exceeds its L1 penalty."""
        pull = self.correlations if self.penalty.positive else np.abs(self.correlations)
        return pull - alpha * self.penalty.l1

    def _left_out(self, alpha: float) -> Array:
        wanted = self._excess(alpha) > 0
        wanted[self._chosen] = False
        return wanted

    def _choose(self, coef: Array, alpha: float) -> Quadratic:
        """Keep the nonzero columns, and add those that would gain most by joining."""
        if self._restricted is None or self._left_out(alpha).any():
            norms = self.columns.norms
            gain = np.divide(
                self._excess(alpha),
                np.sqrt(norms),
                out=np.full(len(coef), -np.inf),
                where=norms > 0,
            )
            gain[coef != 0] = np.inf
            n_active = int(np.count_nonzero(coef))
            n_wanted = int(np.count_nonzero(gain > 0)) - n_active
            room = max(
                FIRST_SIZE, min(len(coef) // (2 * GATHER_COST), CHEAP_SIZE), GROWTH * n_active
            )
            n_added = min(room, 2 * n_wanted + n_active // 3 + 50)
            size = n_active + n_added
            if size > MOST_CHOSEN * len(coef):
                size = len(coef)
            if not self.columns.rows.in_memory:
                size = min(size, max(MAX_GRAM_WIDTH, 2 * n_active))
            chosen = np.sort(np.argpartition(gain, -size)[-size:])
            n_stalls = self._restricted.n_stalls if self._restricted else 0
            self._chosen, self._restricted = self.columns.restrict(
                chosen, self.penalty, self._single
            )
            self._restricted.n_stalls = n_stalls
        return self._restricted
