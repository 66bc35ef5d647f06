"""A block's part of an E-step, without reading the rows whose responsibilities cannot change.

A hard row belongs to one component alone, and goes on doing so until the parameters have drifted
by some amount. Until then, the hard rows' sums stand, and their likelihood follows from those sums.
This is done for axis-aligned Gaussians, whose passes are limited by the rate of memory.
"""

import math
from typing import NamedTuple

import numpy as np

from fastml._data.rows import Block, add_each
from fastml._ext.mixtures import expect
from fastml._solvers.budget import spare_bytes
from fastml._solvers.gaussians import Gaussians
from fastml._typing import Array

MIN_WORK = 2e6  # rows x columns x components; less does not repay the bookkeeping
# A split allows for several times the last iteration's drift. More would leave fewer rows hard.
DRIFTS_ALLOWED = 10
MIN_REACH, MAX_REACH = 1e-3, 0.05
SAMPLE_ROWS = 256
MAX_SOFT_SHARE = 0.5  # of the rows; the soft ones are copied


class Split(NamedTuple):
    reach: float  # the drift that it stands
    sums: Array  # of the hard rows, about the means that they were found under
    soft: Block


def component_sums(
    block: Block, gaussians: Gaussians, centres: Array, full: bool
) -> tuple[float, Array]:
    """What `expect` returns for the whole block."""
    small = block.X.size * len(centres) < MIN_WORK
    if small or gaussians.form in ("full", "tied") or (centres != gaussians.means).any():
        return expect(block.X, block.weight, gaussians, centres, full)

    now = _diagonal_copy(gaussians)
    anchor, split = block.scratch.pop("hard rows", (None, None))
    drift = math.inf if anchor is None else drift_between(anchor, now)
    if split is None or not drift <= split.reach:
        anchor, split = now, _split(block, gaussians, drift)
    block.scratch["hard rows"] = anchor, split
    if split is None:
        return expect(block.X, block.weight, gaussians, centres, full)

    sums = _shifted(split.sums, now.means - anchor.means)
    squares = sums[:, 2] * now.whiteners * now.whiteners
    log_likelihood = float(sums[:, 0, 0] @ now.offsets - squares.sum() / 2)
    soft = expect(split.soft.X, split.soft.weight, gaussians, centres, full)
    return add_each((log_likelihood, sums), soft)


def _split(block: Block, gaussians: Gaussians, drift: float) -> Split | None:
    """None if it would not last, or if too many rows are soft."""
    if not drift <= MAX_REACH / 2:
        return None
    reach = min(max(DRIFTS_ALLOWED * drift, MIN_REACH), MAX_REACH)
    max_share = min(MAX_SOFT_SHARE, spare_bytes(block.X) / block.X.nbytes)
    sample = block.select(np.random.default_rng(0).integers(block.n_rows, size=SAMPLE_ROWS))
    # The sample must pass by a margin, since a split that fails afterwards wastes a pass.
    for part, margin in (sample, 0.8), (block, 1):
        weights = np.empty(part.n_rows)
        sums = expect(part.X, part.weight, gaussians, gaussians.means, False, weights, reach)[1]
        picks = np.flatnonzero(weights > 0)
        if len(picks) > margin * max_share * part.n_rows:
            return None
    picks = picks if len(picks) else np.zeros(1, np.intp)  # a block has rows
    return Split(reach, sums, Block(block.X[picks], None, weights[picks]))


def _diagonal_copy(gaussians: Gaussians) -> Gaussians:
    means = np.array(gaussians.means, np.float64)
    whiteners = gaussians.whiteners.reshape(len(means), -1) * np.ones_like(means)
    return Gaussians("diag", means, whiteners, gaussians.offsets.copy())


def drift_between(old: Gaussians, new: Gaussians) -> float:
    """No log density has moved by more than this times (‖z‖² + d) / 2, for the old whitened row z.

    The new one is ratios * z + steps. In its square, 2 ‖z‖ is at most (‖z‖² + d) / √d.
    """
    if old.means.shape != new.means.shape:
        return math.inf
    d = old.means.shape[1]
    with np.errstate(over="ignore", invalid="ignore"):
        ratios, steps = new.whiteners / old.whiteners, new.whiteners * (old.means - new.means)
        stretch = abs(ratios * ratios - 1).max(axis=1)
        level = (2 * abs(new.offsets - old.offsets) + np.square(steps).sum(axis=1)) / d
        cross = np.sqrt(np.square(ratios * steps).sum(axis=1) / d)
        return float((np.maximum(stretch, level) + cross).max())


def _shifted(sums: Array, steps: Array) -> Array:
    """The same sums, about centres that have moved by `steps`."""
    shifted = sums.copy()
    shifted[:, 1] -= sums[:, 0] * steps
    shifted[:, 2] -= steps * (sums[:, 1] + shifted[:, 1])
    return shifted
