"""Weight, mean and scatter of rows, in one pass, and in a form that merges.

Sums are taken about a shift near the mean, so that an offset in a column costs no digits. The
shift is guessed from a few rows; where the sums show that it was poor, the block is read again.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from fastml._data.rows import Block, Rows
from fastml._ext.checks import require_finite
from fastml._ext.moments import Table, centre
from fastml._typing import Array

Scatter: TypeAlias = Literal["diagonal", "full", "pooled"]

MAX_CANCELLATION = 16  # squares about the shift over squares about the mean: four bits lost
MAX_READS = 4  # each read gains about 16 digits of the mean
SINGLE_RANGE = 1e-24, 1e24  # sums of squares whose products are safe in float32


@dataclass(frozen=True, slots=True)
class Moments:
    """Moments of d columns, in float64. With k classes, each array gains a first axis."""

    weight: Any  # a float, or (k,)
    mean: Array  # (d,)
    remainder: Array  # (d,): what rounding took from the mean
    scatter: Array  # Σ w (x - mean)(x - mean)ᵀ, or its diagonal; no class axis if "pooled"
    kind: Scatter

    def __add__(self, other: "Moments") -> "Moments":
        weight = self.weight + other.weight
        own, share = (_ratio(part.weight, weight)[..., None] for part in (self, other))
        gap = other.mean_from(self.mean) - self.remainder
        # Stepping from the heavier side keeps the step, and so its rounding error, small.
        mean, remainder = _two_sum(
            np.where(own >= share, self.mean, other.mean),
            np.where(own >= share, self.remainder + share * gap, other.remainder - own * gap),
        )
        with np.errstate(over="ignore", invalid="ignore"):
            between = gap * np.sqrt(np.asarray(self.weight)[..., None] * share)
            scatter = _outer_squares(between, self.kind) + self.scatter
            scatter += other.scatter
        merged = Moments(weight, mean, remainder, scatter, self.kind)
        _require_in_range(merged.squares)
        return merged

    @property
    def squares(self) -> Array:
        """The scatter's diagonal."""
        return self.scatter if self.kind == "diagonal" else self.scatter.diagonal(0, -2, -1)

    def mean_from(self, point: Array) -> Array:
        """``mean - point``, to full precision however close the two are."""
        return (self.mean - point) + self.remainder

    def total(self) -> "Moments":
        """The moments of all classes together."""
        weight, origin = self.weight.sum(), self.mean[self.weight.argmax()]
        gaps = self.mean_from(origin)
        step = np.einsum("k,kd->d", self.weight / weight, gaps)
        between = (gaps - step) * np.sqrt(self.weight)[:, None]
        within = self.scatter if self.kind == "pooled" else self.scatter.sum(axis=0)
        if self.kind == "diagonal":
            scatter = within + _outer_squares(between, "diagonal").sum(axis=0)
            return Moments(weight, *_two_sum(origin, step), scatter, "diagonal")
        scatter = within + _outer_squares(between, "pooled")
        return Moments(weight, *_two_sum(origin, step), scatter, "full")

    def about_origin(self) -> Array:
        """Σ w x xᵀ, in the scatter's shape."""
        root = np.sqrt(self.weight)[..., None]
        return self.scatter + _outer_squares(root * self.mean, self.kind)

    def to_arrays(self) -> dict[str, Any]:
        """Plain data for an estimator to keep; ``Moments(**data)`` restores it."""
        return {name: getattr(self, name) for name in self.__slots__}


def moments(
    rows: Rows,
    scatter: Scatter = "full",
    *,
    n_classes: int | None = None,
    targets: bool = False,
    single: bool = False,
) -> Moments:
    """The moments of X, or of each class, or of X with the `targets` as its last columns.

    "pooled" keeps only the sum of the classes' scatters. `single` multiplies in float32, for
    callers that refine the result; the mean and the diagonal lose nothing by it. A constant
    column has a scatter of exactly zero. Raises if X is not finite or its squares overflow.
    """
    return rows.reduce(block_moments, scatter, n_classes, targets, single)


def block_moments(
    block: Block,
    scatter: Scatter = "full",
    n_classes: int | None = None,
    targets: bool = False,
    single: bool = False,
) -> Moments:
    """`moments` of one block."""
    labels = block.y if n_classes else None
    table = Table(block.X, block.y if targets else None, block.weight, labels, n_classes or 1)
    pooled = scatter == "pooled"
    mean = table.typical_rows()
    for _ in range(MAX_READS):
        if scatter == "diagonal":
            weight, sums, squares = table.sum_squares(mean)
        else:
            weight, sums, squares, products = table.sum_products(mean, pooled, single)
        if not np.isfinite(squares).all():
            require_finite(block.X)
            _require_in_range(squares)
        step = _ratio(sums, weight[:, None])
        centred = np.maximum(squares - step * sums, 0)
        mean, remainder = _two_sum(mean, step)
        if single and not _fits_single(squares):
            single = False
        elif (squares / MAX_CANCELLATION <= centred).all():
            break

    if scatter == "diagonal":
        products = centred
    else:
        diagonals = centred.sum(axis=0, keepdims=True) if pooled else centred
        centre(products, step * np.sqrt(weight)[:, None], diagonals)
    if n_classes:
        return Moments(weight, mean, remainder, products[0] if pooled else products, scatter)
    kind: Scatter = "full" if pooled else scatter
    return Moments(float(weight[0]), mean[0], remainder[0], products[0], kind)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b as rounded, and the exact error of that."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _ratio(part: Any, whole: Any) -> Array:
    """part / whole, where an empty whole has an empty part."""
    return np.asarray(part / np.where(whole > 0, whole, 1))


def _outer_squares(vectors: Array, kind: Scatter) -> Array:
    if kind == "diagonal":
        return vectors * vectors
    if kind == "pooled":
        return np.einsum("ki,kj->ij", vectors, vectors)
    return vectors[..., :, None] * vectors[..., None, :]


def _fits_single(squares: Array) -> bool:
    low, high = SINGLE_RANGE
    return bool(((squares == 0) | ((low < squares) & (squares < high))).all())


def _require_in_range(squares: Array) -> None:
    if not np.isfinite(squares).all():
        raise ValueError("The data holds values too large to square in float64. Rescale it.")
