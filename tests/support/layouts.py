"""The same values in every storage that kernels read."""

import numpy as np
import scipy.sparse as sp


def _read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


DENSE_LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "read-only": _read_only,
}
LAYOUTS = DENSE_LAYOUTS | {"CSR": sp.csr_array}
