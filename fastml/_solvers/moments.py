"""Weight, mean and scatter of rows, in one pass, and in a form that merges.

Sums are taken about a shift near the mean, so that an offset in a column costs no digits. The
shift is guessed from a few rows; where the sums show that it was poor, the block is read again.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np

from fastml._data.rows import Block, Rows
from fastml._ext.centring import centre, settle
from fastml._ext.checks import require_finite
from fastml._ext.column_moments import sum_column_products, sum_columns
from fastml._ext.moments import Table
from fastml._ext.sparse_moments import sum_sparse, sum_sparse_products
from fastml._typing import Array

Scatter: TypeAlias = Literal["diagonal", "full", "pooled"]

MAX_CANCELLATION = 16  # squares about the shift over squares about the mean: four bits lost
MAX_READS = 4  # each read gains about 16 digits of the mean
MAX_SPARSE_DENSITY = 0.15  # above it, dense tiles beat products of the stored values
FEW_COLUMNS = 12  # up to this many, a row in each lane is faster than register tiles
FEW_FORTRAN_COLUMNS = 256, 128  # the same in Fortran order: against float64 tiles, and float32
SINGLE_RANGE = 1e-24, 1e24  # sums of squares whose products are safe in float32
SMALLEST_SQUARE = 1e-312  # a subnormal number that still has eleven digits
TOO_SMALL = "The data holds values too small to square in float64. Rescale it."
TOO_LARGE = "The data holds values too large to square in float64. Rescale it."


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
        if not np.isfinite(merged.squares).all():
            raise ValueError(TOO_LARGE)
        return merged

    @property
    def squares(self) -> Array:
        """The scatter's diagonal."""
        return self.scatter if self.kind == "diagonal" else self.scatter.diagonal(0, -2, -1)

    def mean_from(self, point: Array) -> Array:
        """``mean - point``, to full precision however close the two are."""
        gap = self.mean - point
        gap += self.remainder
        return gap

    def between(self) -> "Moments":
        """The moments of the classes' means, each with its class's weight."""
        weight, origin = self.weight.sum(), self.mean[self.weight.argmax()]
        gaps = self.mean_from(origin)
        step = np.einsum("k,kd->d", self.weight / weight, gaps)
        gaps -= step
        gaps *= np.sqrt(self.weight)[:, None]
        mean, remainder = _two_sum(origin, step)
        if self.kind == "diagonal":
            return Moments(weight, mean, remainder, np.einsum("kd,kd->d", gaps, gaps), "diagonal")
        return Moments(weight, mean, remainder, _outer_squares(gaps, "pooled"), "full")

    def total(self) -> "Moments":
        """The moments of all classes together."""
        between = self.between()
        within = self.scatter if self.kind == "pooled" else self.scatter.sum(axis=0)
        return replace(between, scatter=between.scatter + within)

    def require_no_underflow(self) -> None:
        """Raise for a column that seems constant only because its squares underflow.

        With classes, ask their `total`: a column may well be tiny in one class alone.
        """
        if self.squares.min() >= SMALLEST_SQUARE:
            return
        level = np.abs(self.mean)
        tiny = (self.remainder != 0) | ((level > 0) & (level < SMALLEST_SQUARE**0.5))
        if (tiny & (self.squares < SMALLEST_SQUARE)).any():
            raise ValueError(TOO_SMALL)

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
    X, k = block.X, n_classes or 1
    table = Table(X, block.y if targets else None, block.weight, block.y if n_classes else None, k)
    pooled, dense = scatter == "pooled", not table.is_sparse
    tiled = scatter != "diagonal" and (dense or X.nnz > MAX_SPARSE_DENSITY * prod(X.shape))
    mean = table.typical_rows() if dense or tiled else np.zeros((k, table.n_columns))
    for _ in range(MAX_READS):
        if tiled:
            shift = mean.copy()
            weight, remainder, squares, products = _sum_products(table, shift, pooled, single)
        else:
            weight, remainder, squares = _sum_squares(table, mean)
        cancellation = settle(weight, mean, remainder, squares)
        if np.isnan(cancellation):
            require_finite(X)
            raise ValueError(TOO_LARGE)
        if cancellation <= MAX_CANCELLATION:
            break

    if scatter == "diagonal":
        products = squares
    else:
        roots = np.sqrt(weight)[:, None]
        if not tiled:  # only a column that is mostly full can have a mean beyond its spread
            shift = np.where(roots * abs(mean) > np.sqrt(squares), mean, 0)
            products = sum_sparse_products(table, shift, pooled)
        diagonals = squares.sum(axis=0, keepdims=True) if pooled else squares
        centre(products, ((mean - shift) + remainder) * roots, diagonals)
    if n_classes:
        return Moments(weight, mean, remainder, products[0] if pooled else products, scatter)
    kind: Scatter = "full" if pooled else scatter
    return Moments(float(weight[0]), mean[0], remainder[0], products[0], kind)


def present_moments(rows: Rows) -> Moments:
    """Each column's moments over its values that are not NaN.

    The columns then differ in weight, so each is a class of its own: shapes are (d,) and (d, 1).
    """
    return rows.reduce(_present_moments)


def present_mean_and_variance(found: Moments) -> tuple[Array, Array]:
    """From `present_moments`, in shape (d,). Both are NaN for a column without values."""
    weight = np.where(found.weight > 0, found.weight, np.nan)
    return np.where(found.weight > 0, found.mean[:, 0], np.nan), found.scatter[:, 0] / weight


def _present_moments(block: Block) -> Moments:
    X, table = block.X, Table(block.X, None, block.weight)
    dense = not table.is_sparse
    mean = table.typical_rows() if dense else np.zeros((1, X.shape[1]))
    mean[~np.isfinite(mean)] = 0
    skip_nan = False  # skipping is slower, and most data has none
    for _ in range(MAX_READS + 1):
        if skip_nan:
            weight, remainder, squares = (sum_columns if dense else sum_sparse)(table, mean, True)
        else:
            weight, remainder, squares = _sum_squares(table, mean)
            weight = weight.repeat(X.shape[1])
            if not np.isfinite(squares).all():
                skip_nan = True
                continue
        found = weight.ravel(), mean.T, remainder.reshape(-1, 1), squares.reshape(-1, 1)
        cancellation = settle(*found)
        if np.isnan(cancellation):
            require_finite(X, allow_nan=True)
            raise ValueError(TOO_LARGE)
        if cancellation <= MAX_CANCELLATION:
            break
    return Moments(*found, "diagonal")


def _sum_squares(table: Table, shift: Array) -> tuple[Array, Array, Array]:
    """Each class's weight, sums and squares, by the kernel that suits the storage."""
    if table.is_sparse:
        return sum_sparse(table, shift)
    if len(shift) == 1 and (table.n_columns < FEW_COLUMNS or table.is_fortran):
        sums = sum_columns(table, shift)
        return sums[0, :1], sums[1:2], sums[2:3]
    return table.sum_squares(shift)


def _sum_products(
    table: Table, shift: Array, pooled: bool, single: bool
) -> tuple[Array, Array, Array, Array]:
    """`_sum_squares` and the products, by dense tiles."""
    widest = FEW_FORTRAN_COLUMNS[single] if table.is_fortran else FEW_COLUMNS
    if len(shift) == 1 and table.n_columns <= widest and not table.is_sparse:
        sums = sum_column_products(table, shift)
        return sums[0, :1], sums[1:2], sums[2:3], sums[None, 3:]
    found = table.sum_products(shift, pooled, single)
    if single and not fits_single(found[2]):
        return table.sum_products(shift, pooled, False)
    return found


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


def fits_single(squares: Array) -> bool:
    """Whether columns with these sums of squares can be multiplied in float32."""
    low, high = SINGLE_RANGE
    return bool(((squares == 0) | ((low < squares) & (squares < high))).all())
