"""From sums about a shift to moments about the mean."""

from .simd cimport intp

from .gram import mirror


def settle(const double[:] weight, double[:, :] shift, double[:, :] sums, double[:, :] squares):
    """Turn shifts, sums and squares into means, their remainders and centred squares, in place.

    Returns the largest ratio of squares before to squares after, or NaN if any is not finite.
    """
    cdef intp c, j, k = weight.shape[0], d = shift.shape[1]
    cdef double step, mean, taken, centred, worst = 1, poison = 0
    if not (
        shift.shape[0] == sums.shape[0] == squares.shape[0] == k
        and sums.shape[1] == squares.shape[1] == d
    ):
        raise ValueError("The weights, shifts, sums and squares differ in shape.")
    with nogil:
        for c in range(k):
            for j in range(d):
                step = sums[c, j] / weight[c] if weight[c] else 0
                centred = max(squares[c, j] - step * sums[c, j], 0)
                poison += squares[c, j] - squares[c, j]
                if squares[c, j] > worst * centred:
                    worst = squares[c, j] / centred
                mean = shift[c, j] + step
                taken = mean - shift[c, j]
                sums[c, j] = (shift[c, j] - (mean - taken)) + (step - taken)
                shift[c, j], squares[c, j] = mean, centred
    return worst + poison


def centre(double[:, :, :] grams, const double[:, ::1] excess, const double[:, :] diagonals):
    """Turn lower triangles of products into scatters with these diagonals, in place.

    Each loses the outer square of its row of `excess`; a single matrix loses those of all rows.
    """
    cdef intp c, g, i, j, n_grams = grams.shape[0], d = excess.shape[1]
    cdef double* row
    cdef const double* e
    cdef double factor
    if (
        n_grams not in (1, excess.shape[0]) or diagonals.shape[0] != n_grams
        or not grams.shape[1] == grams.shape[2] == diagonals.shape[1] == d
        or (d > 1 and grams.strides[2] != 8)
    ):
        raise ValueError("The products, excess and diagonals differ in shape.")
    with nogil:
        for i in range(d):
            for c in range(excess.shape[0]):
                row, e = &grams[c if n_grams > 1 else 0, i, 0], &excess[c, 0]
                factor = e[i]
                for j in range(i):
                    row[j] -= factor * e[j]
            for g in range(n_grams):
                grams[g, i, i] = diagonals[g, i]
    for g in range(n_grams):
        mirror(grams[g])
