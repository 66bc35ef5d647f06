"""First mixtures for EM to improve."""

import functools
import operator
from dataclasses import replace

import numpy as np

from fastml._data.rows import Block, MemoryRows, Rows
from fastml._ext.gaussians import evaluate
from fastml._solvers.gaussians import Gaussians
from fastml._solvers.kmeans import lloyd, random_centers, seed_centers
from fastml._solvers.mixture.model import SCATTERS, Family, Mixture
from fastml._solvers.moments import Moments, Scatter, block_moments
from fastml._typing import Array

# k-means on standardised columns needs a copy of its rows, so it gets a sample of this many,
# or of ROWS_PER_COMPONENT for each component.
SAMPLE_ROWS = 8192
ROWS_PER_COMPONENT = 128
# Partitions are compared with this share of each column's variance added to every group's, so
# that splitting on a column with a few distinct values does not win by default.
BLUR = 1e-2
TIE = 1e-2  # in log volume; within it, the start that ignores units is preferred
CHUNK_VALUES = 1 << 20  # random responsibilities held at a time


def start(rows: Rows, family: Family, method: str, k: int, seed: int) -> Mixture:
    """A mixture by one of scikit-learn's ``init_params``. Call it under `serial_blas`."""
    kind = SCATTERS[family.form]
    if method == "kmeans":
        return family.maximise(_kmeans_moments(rows, family, k, seed))
    if method == "random":
        return family.maximise(rows.reduce(_random_moments, kind, k, seed))
    centres = (seed_centers if method == "k-means++" else random_centers)(rows, k, seed)
    return _points(family, centres)


def given_mixture(form: str, weights: Array, means: Array, precisions: Array) -> Mixture:
    """Raises unless the precisions are symmetric and positive definite."""
    error = ValueError(f"'{form} precision' should be symmetric, positive-definite.")
    if SCATTERS[form] == "diagonal":
        if precisions.min() <= 0:
            raise error
        covariances, whiteners = 1 / precisions, np.sqrt(precisions)
    else:
        try:  # with the columns reversed, the lower factor is the upper one that is needed
            upper = np.linalg.cholesky(precisions[..., ::-1, ::-1])[..., ::-1, ::-1]
        except np.linalg.LinAlgError:
            raise error from None
        scales = np.sqrt(precisions.diagonal(0, -2, -1))
        if (
            abs(precisions - precisions.mT) > 1e-5 * scales[..., None] * scales[..., None, :]
        ).any():
            raise error
        roots, whiteners = np.linalg.inv(upper), upper.mT
        covariances = roots.mT @ roots
    return Mixture(form, weights, means, covariances, whiteners, np.zeros(means.shape[1]))


def _points(family: Family, centres: Array) -> Mixture:
    """Components so narrow that the first E-step gives each row to the nearest."""
    k, d = centres.shape
    floor = replace(family, reg_covar=None).floor(family.variances[None], 1)
    if SCATTERS[family.form] == "diagonal":
        covariances = np.tile(floor, (k, 1)) if family.form == "diag" else np.full(k, floor[0])
    else:
        covariances = np.diag(floor) * np.ones((k, d, d) if family.form == "full" else (d, d))
    whiteners = family.whiten(covariances)
    return Mixture(family.form, np.full(k, 1 / k), centres, covariances, whiteners, floor)


def _kmeans_moments(rows: Rows, family: Family, k: int, seed: int) -> Moments:
    """The tighter of two k-means partitions: in the columns' units, and in standard units.

    The first suits columns that share a unit, where standardising would magnify noise. The second
    sees groups in a column whose unit is small.
    """
    kind = SCATTERS[family.form]
    deviations = np.sqrt(family.variances)
    deviations[deviations == 0] = deviations.max() or 1

    def partition(centres: Array, units: Array) -> Moments:
        nearest = Gaussians("diag", centres, np.tile(1 / units, (k, 1)), np.zeros(k))
        summary = rows.reduce(_partition_moments, nearest, kind)
        return replace(summary, mean=np.where(summary.weight[:, None] > 0, summary.mean, centres))

    if k == 1:
        return partition(rows.take(np.zeros(1)).X, deviations)
    own_units = np.full_like(deviations, deviations.max())
    plain = partition(lloyd(rows, seed_centers(rows, k, seed)).centers, own_units)
    if family.form == "spherical" or rows.n_features == 1:
        return plain

    sample, origin = _sample(rows, k, seed), plain.mean[plain.weight.argmax()]
    if sample.n_rows < k:
        return plain
    standard_rows = MemoryRows(Block((sample.X - origin) / deviations, None, sample.weight))
    centres = lloyd(standard_rows, seed_centers(standard_rows, k, seed)).centers
    standard = partition(origin + centres * deviations, deviations)
    tighter = _log_volume(plain, deviations) < _log_volume(standard, deviations) - TIE
    return plain if tighter else standard


def _sample(rows: Rows, k: int, seed: int) -> Block:
    size = max(SAMPLE_ROWS, ROWS_PER_COMPONENT * k)
    if rows.n_rows <= size:
        sample = rows.take(np.arange(rows.n_rows))
    else:
        picks = np.random.default_rng(seed).choice(rows.n_rows, size, replace=False, shuffle=False)
        sample = rows.take(np.sort(picks))
    return sample if sample.weight is None else sample.select(sample.weight > 0)


def _log_volume(summary: Moments, deviations: Array) -> float:
    """The groups' mean log determinant, in standard units."""
    shares = summary.weight / summary.weight.sum()
    counts = np.where(shares > 0, summary.weight, 1)
    if summary.kind == "diagonal":
        return shares @ np.log(summary.scatter / counts[:, None] / deviations**2 + BLUR).sum(axis=1)
    counts = summary.weight.sum() if summary.kind == "pooled" else counts[:, None, None]
    standard = summary.scatter / counts / deviations / deviations[:, None]
    return (shares * np.linalg.slogdet(standard + BLUR * np.eye(len(deviations)))[1]).sum()


def _partition_moments(block: Block, nearest: Gaussians, kind: Scatter) -> Moments:
    labels = evaluate(block.X, nearest, "argmax").astype(np.int32)
    return block_moments(Block(block.X, labels, block.weight), kind, len(nearest.means))


def _random_moments(block: Block, kind: Scatter, k: int, seed: int) -> Moments:
    """Moments under uniform random responsibilities, which depend on a row's index alone."""
    rng = np.random.Generator(np.random.PCG64(seed).advance(block.start * k))
    step = max(CHUNK_VALUES // k, 1)

    def chunk_moments(chunk: Block) -> Moments:
        shares = rng.random((chunk.n_rows, k)).T.copy()
        shares *= (1 if chunk.weight is None else chunk.weight) / shares.sum(axis=0)
        each = [
            block_moments(Block(chunk.X, None, share), "full" if kind == "pooled" else kind)
            for share in shares
        ]
        weight, mean, remainder, scatter = (
            np.array([getattr(one, name) for one in each])
            for name in ("weight", "mean", "remainder", "scatter")
        )
        return Moments(
            weight, mean, remainder, scatter.sum(0) if kind == "pooled" else scatter, kind
        )

    return functools.reduce(operator.add, map(chunk_moments, block.chunks(step)))
