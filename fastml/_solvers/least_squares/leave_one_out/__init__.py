"""Each row's error when ridge regression is fitted without it, for many penalties at once.

The error is the row's residual over one minus its leverage. A few penalties get an inverse each.
Many share one eigendecomposition, which also takes over where an inverse would lose digits.
Rows whose leverage is too near 1 for either are held out of one more fit.
"""
