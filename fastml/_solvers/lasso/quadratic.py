"""A penalised sum of squares that is at hand, as a Gram matrix or as columns.

Coordinate descent finds the signs quickly and the values slowly, so each round ends with a
Newton step on the coordinates that are nonzero. Once descent has proved slow an active-set method
takes over: without an L2 part for the rest of a path, as the Hessian is the same at every alpha.
"""

from abc import ABC, abstractmethod

import numpy as np
import scipy.sparse as sp
from scipy.linalg.lapack import dposv
from scipy.sparse.linalg import LinearOperator, cg

from fastml._ext.active_set import ActiveSet
from fastml._ext.coordinate import ColumnDescent, Descent, GramDescent, Penalty
from fastml._ext.gram import row_gram
from fastml._ext.products import back_project, project
from fastml._solvers.blas import serial_blas
from fastml._typing import Array, Matrix

DAMPING = 1e-13  # of the Hessian's diagonal, so that duplicate columns can be factorised
MAX_DROPS = 4  # Newton steps in a round; each but the last sets a coordinate to zero
MAX_STALLS = 3  # before the active-set method is worth its start
MAX_STALLS_WITH_L2 = 10  # at one alpha, since each alpha then needs a start of its own
CG_STEPS = 40
MAX_FACTORISED = 2000  # columns; sparse ones only once conjugate gradients have stalled


class Quadratic(ABC):
    """Minimises ``|y - X b|² / 2 + alpha * penalty(b)``, a round at a time."""

    descent: Descent
    objective: float
    gap: float
    n_stalls = 0  # rounds that descent alone has failed to finish
    _alpha, _earlier_stalls = 0.0, 0  # the latest alpha, and the stalls before it
    _pivots: ActiveSet | None = None
    _pivoting_failed = False

    @property
    def correlations(self) -> Array:
        """X'r after the last round."""
        return self.descent.correlations

    def improve(self, coef: Array, alpha: float, rtol: float, atol: float = 0.0) -> bool:
        """One round on `coef`, in place. Returns whether ``gap <= rtol * objective + atol``."""
        descent, done = self.descent, False
        if alpha != self._alpha and descent.penalty.l2.any():  # the Hessian has changed
            self._alpha, self._earlier_stalls, self._pivots = alpha, self.n_stalls, None
        if self._should_pivot():
            done = self._pivot(coef, alpha, rtol, atol)
        done = done or descent.descend(coef, alpha, self._epochs_per_round(), rtol, atol)
        if not done:
            self.n_stalls += 1
            with serial_blas:
                self._solve_on_support(coef, alpha)
            done = descent.descend(coef, alpha, 1, rtol, atol)
        self.objective, self.gap = descent.objective, descent.gap
        return done

    def minimise(
        self, coef: Array, alpha: float, rtol: float, atol: float = 0.0, max_rounds: int = 100
    ) -> bool:
        return any(self.improve(coef, alpha, rtol, atol) for _ in range(max_rounds))

    def _should_pivot(self) -> bool:
        penalty = self.descent.penalty
        if penalty.positive or len(penalty.l1) > MAX_FACTORISED or self._pivoting_failed:
            return False
        if penalty.l2.any():
            return self.n_stalls - self._earlier_stalls >= MAX_STALLS_WITH_L2
        return self.n_stalls >= MAX_STALLS

    def _pivot(self, coef: Array, alpha: float, rtol: float, atol: float) -> bool:
        descent = self.descent
        l1, l2 = alpha * descent.penalty.l1, alpha * descent.penalty.l2
        descent.descend(coef, alpha, 0, 0, 0)
        before = descent.objective
        # Dependent columns among the nonzeros can spoil the factor. From zero they never meet.
        for start in coef, np.zeros_like(coef):
            if start is not coef:
                descent.descend(start, alpha, 0, 0, 0)
            if self._pivots is None:
                hessian = self._gram_of(np.arange(len(coef)))
                hessian[np.diag_indices_from(hessian)] += l2
                self._pivots = ActiveSet(hessian)
            found = self._pivots.minimise(start, l2 * start - descent.correlations, l1)
            done = descent.descend(found, alpha, 0, rtol, atol)
            if done or descent.objective <= before:
                coef[:] = found
                return done
            self._pivots = None
        self._pivoting_failed = True
        return False

    @abstractmethod
    def _gram_of(self, chosen: Array) -> Array:
        """X'X among these columns, as a new C-ordered array."""

    def _solve_on_support(self, coef: Array, alpha: float) -> None:
        """With signs fixed the objective is quadratic. Go to its minimum while they hold."""
        descent, penalty = self.descent, self.descent.penalty
        for _ in range(MAX_DROPS):
            support = coef.nonzero()[0]
            if not len(support):
                return
            start, before = coef[support], descent.objective
            l1, l2 = alpha * penalty.l1[support], alpha * penalty.l2[support]
            downhill = descent.correlations[support] - l1 * np.sign(start) - l2 * start
            step = self._newton_step(support, l2, downhill)
            crossing = (np.sign(start + step) != np.sign(start)) & ((l1 > 0) | penalty.positive)
            coef[support] = np.where(crossing, 0.0, start + step)
            if not crossing.any():
                return
            descent.descend(coef, alpha, 0, 0, 0)
            if descent.objective > before:
                reach = np.divide(-start, step, out=np.full(len(start), np.inf), where=crossing)
                coef[support] = np.where(reach == reach.min(), 0.0, start + reach.min() * step)
                descent.descend(coef, alpha, 0, 0, 0)

    @abstractmethod
    def _epochs_per_round(self) -> int:
        """As many as cost what a Newton step does, so that neither method wastes much."""

    def _newton_step(self, support: Array, l2: Array, downhill: Array) -> Array:
        hessian = self._gram_of(support)
        diagonal = hessian.reshape(-1)[:: len(hessian) + 1]
        diagonal += l2 + DAMPING * len(hessian) * diagonal
        _, step, failed = dposv(hessian.T, downhill, lower=True, overwrite_a=True)
        return np.zeros_like(downhill) if failed else step


class GramQuadratic(Quadratic):
    """From X'X, X'y and y'y. A larger y'y than the true one only makes the gap more cautious."""

    def __init__(self, gram: Array, targets: Array, energy: float, penalty: Penalty) -> None:
        self.gram = np.ascontiguousarray(gram)
        self.descent = GramDescent(self.gram, np.ascontiguousarray(targets), energy, penalty)

    def anchor(self, coef: Array, correlations: Array, rss: float) -> None:
        """Agree with the true X'r and |r|² at `coef`, so that errors grow only away from it."""
        targets = correlations + project(self.gram, coef[None])[:, 0]
        energy = rss + float(np.einsum("d,d", coef, targets + correlations))
        self.descent = GramDescent(self.gram, targets, energy, self.descent.penalty)

    def _gram_of(self, chosen: Array) -> Array:
        return self.gram.take(chosen, axis=0).take(chosen, axis=1)

    def _epochs_per_round(self) -> int:
        active = self.descent.n_active + 1
        newton_nanoseconds = 4e4 + 3 * active**2 + active**3 / 100
        return 8 + min(int(newton_nanoseconds / (active * (15 + len(self.gram) / 6))), 400)


class ColumnQuadratic(Quadratic):
    """From the columns themselves, where their Gram matrix would be larger; see ColumnDescent."""

    descent: ColumnDescent

    def __init__(
        self, columns: Matrix, means: Array, norms: Array, y: Array, penalty: Penalty
    ) -> None:
        self.columns, self.means, self.norms = columns, means, norms
        self._factorise = not sp.issparse(columns)
        self.descent = ColumnDescent(columns, means, norms, y, penalty)

    def _gram_of(self, chosen: Array) -> Array:
        columns, means = self.columns[chosen], self.means[chosen]
        if sp.issparse(columns):
            return np.subtract((columns @ columns.T).toarray(), np.outer(means, means), order="C")
        return np.ascontiguousarray(row_gram(columns))

    def _epochs_per_round(self) -> int:
        if self._factorise and not sp.issparse(self.columns):
            return min(40 + len(self.norms) // 12, 3 * CG_STEPS)
        return 3 * CG_STEPS  # a step reads the columns twice, and starts threads each time

    def _newton_step(self, support: Array, l2: Array, downhill: Array) -> Array:
        if self._factorise and len(support) <= MAX_FACTORISED:
            return super()._newton_step(support, l2, downhill)
        columns, means = self.columns[support], self.means[support]
        diagonal = self.norms[support] + l2

        def hessian_times(v: Array) -> Array:
            fit = back_project(columns, v[:, None])
            return project(columns, fit)[:, 0] - means * (means @ v) + (l2 + DAMPING * diagonal) * v

        shape = (len(support), len(support))
        hessian = LinearOperator(shape, hessian_times, dtype=np.float64)
        jacobi = LinearOperator(shape, lambda v: v / diagonal, dtype=np.float64)
        step, unfinished = cg(hessian, downhill, rtol=1e-3, maxiter=CG_STEPS, M=jacobi)
        self._factorise = bool(unfinished)
        return step
