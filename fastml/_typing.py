"""Type names shared across the package."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# What the input layer returns for X: a 2-d float array or a canonical 32-bit CSR matrix.
Matrix: TypeAlias = Any
# What users pass: arrays, lists, data frames, sparse matrices or Dask collections.
Data: TypeAlias = Any
Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None
