"""Keeping BLAS and LAPACK on one thread.

After a threaded call, OpenBLAS's idle threads spin for tens of milliseconds and take cores from
the kernels that follow. One thread also makes the result independent of the thread count.
"""

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

# Sizes of matrix beyond which LAPACK gains more from threads than their spinning costs.
SERIAL_EIGEN_SIZE, SERIAL_FACTOR_SIZE = 600, 1500


@cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _SerialBlas:
    """The limit is process-wide, so the first thread in sets it and the last one out lifts it."""

    def __init__(self) -> None:
        self._saved: list[int] = []
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._saved = [library.get_num_threads() for library in _libraries()]
                for library in _libraries():
                    library.set_num_threads(1)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users = max(self._users - 1, 0)
            if not self._users:
                self._restore()

    def _restore(self) -> None:
        for library, n_threads in zip(_libraries() if self._saved else [], self._saved):
            library.set_num_threads(n_threads)
        self._saved = []

    def _reset(self) -> None:
        self._restore()
        self._lock, self._users = threading.Lock(), 0


serial_blas = _SerialBlas()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=serial_blas._reset)


def eigen_threads(size: int) -> AbstractContextManager[None]:
    """The setting under which to decompose a matrix of this size."""
    return serial_blas if size <= SERIAL_EIGEN_SIZE else nullcontext()


def factor_threads(size: int) -> AbstractContextManager[None]:
    """The same for a Cholesky or QR factorisation, which is less work."""
    return serial_blas if size <= SERIAL_FACTOR_SIZE else nullcontext()
