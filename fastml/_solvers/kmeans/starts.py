"""Starting centres: random rows, greedy k-means++, and k-means|| for rows that are far away."""

import functools
import math

import numpy as np

from fastml._data.rows import Block, MemoryRows, Rows
from fastml._ext.centers import own_distances
from fastml._ext.seeding import plus_plus
from fastml._solvers.budget import spare_bytes
from fastml._solvers.kmeans.labelling import nearest_labels
from fastml._solvers.kmeans.lloyd import best_lloyd
from fastml._solvers.kmeans.sampling import Ranked, dense_rows, keep_highest, race
from fastml._solvers.progress import Progress
from fastml._typing import Array

MIN_TRIALS = 7  # with the last seed they fill the kernel's tile, so fewer would cost as much
# k-means|| draws this many candidates for each cluster in each of this many passes.
OVERSAMPLING, ROUNDS = 2, 3
RESTARTS = 4  # of k-means on the candidates, which are few


def seed_indices(block: Block, k: int, seed: int, n_trials: int | None = None) -> Array:
    """Greedy k-means++."""
    n_trials = n_trials or max(MIN_TRIALS, 2 + int(math.log(k)))
    return plus_plus(block.X, block.weight, k, n_trials, seed, spare_bytes(block.X))


def seed_centers(rows: Rows, k: int, seed: int) -> Array:
    """Well-spread float64 centres: k-means++, or k-means|| where k passes would be too dear."""
    if not rows.in_memory:
        return _scalable_centers(rows, k, seed)
    block = rows.local("k-means++", "Use k-means||")
    return dense_rows(block.X, seed_indices(block, k, seed))


def random_centers(rows: Rows, k: int, seed: int) -> Array:
    """Different rows, drawn by weight. They repeat only if fewer than k have any."""
    points = _draw(rows, None, k, seed)
    return points[np.arange(k) % len(points)]


def _scalable_centers(rows: Rows, k: int, seed: int) -> Array:
    """Draw many candidates in a few passes, then cluster them, weighted by the rows nearest."""
    seeds = np.random.default_rng(seed).integers(2**63, size=1 + ROUNDS + RESTARTS).tolist()
    candidates = _draw(rows, None, 1, seeds.pop())
    for _ in range(ROUNDS):
        drawn = _draw(rows, candidates, OVERSAMPLING * k, seeds.pop())
        candidates = np.concatenate([candidates, drawn])
    summary = MemoryRows(Block(candidates, weight=rows.reduce(_cluster_weights, candidates)))
    starts = (seed_centers(summary, k, seed) for seed in seeds)
    return best_lloyd(summary, starts, 100, 0.0, False, Progress()).centers


def _draw(rows: Rows, chosen: Array | None, count: int, seed: int) -> Array:
    """Rows drawn by weight, times their squared distance to the nearest of any `chosen`."""
    merge = functools.partial(keep_highest, count)
    return rows.reduce(_draw_from_block, chosen, count, seed, merge=merge)[1]


def _draw_from_block(block: Block, chosen: Array | None, count: int, seed: int) -> Ranked:
    odds = np.ones(block.n_rows) if block.weight is None else block.weight
    if chosen is not None:
        odds = odds * own_distances(block.X, chosen, nearest_labels(block, chosen))
    return race(block, odds, count, seed)


def _cluster_weights(block: Block, centers: Array) -> Array:
    return np.bincount(nearest_labels(block, centers), block.weight, len(centers)).astype(float)
