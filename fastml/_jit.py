"""Users' own kernels, metrics and losses, compiled by Numba for our kernels to call."""

import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastml._typing import Array


class Compiled(NamedTuple):
    """What ``as_user_function`` in ``_ext/user.pxd`` takes."""

    address: int
    failure: Array  # zero, or after a failed call 1 and then that call's arguments


class JitFunction:
    """A plain Python function, which is compiled when an estimator first needs it."""

    decorator: ClassVar[str]
    form: ClassVar[str]

    def __init__(self, function: Callable[..., Any]) -> None:
        function = getattr(function, "py_func", function)  # already decorated, by us or Numba
        if not inspect.isfunction(function) or function.__code__.co_argcount != 2:
            raise TypeError(
                f"{self.decorator} needs a Python function of the form {self.form}; "
                f"got {function!r}."
            )
        functools.update_wrapper(self, function)
        self.py_func = function

    def __call__(self, first: Any, second: Any) -> Any:
        return self.py_func(first, second)

    def __repr__(self) -> str:
        return f"{self.decorator}({self.py_func.__name__})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "JitFunction":
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        module, name = self.py_func.__module__, self.py_func.__qualname__
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is self:
            return name  # unlike bytecode, a name loads in any version of Python
        import cloudpickle

        return _restore, (type(self), cloudpickle.dumps(self.py_func))

    @contextmanager
    def running(self, n_features: int = 1) -> Iterator[Compiled]:
        """Lend the function to a pass over rows of this length; raise after it if a call failed."""
        compiled = Compiled(self._callback.address, np.zeros(1 + 2 * n_features))
        try:
            yield compiled
        except Exception:
            if not compiled.failure[0]:  # otherwise this error is only a consequence
                raise
        if compiled.failure[0]:
            self._explain(*self._arguments(compiled.failure[1:]))

    @functools.cached_property
    def _callback(self) -> Any:
        try:
            return self._compile()
        except Exception as error:
            raise TypeError(
                f"Numba could not compile {self!r}. It must have the form {self.form}, leave its "
                "arguments unchanged, and use only numbers, NumPy arrays, `math`, the NumPy "
                "functions that Numba supports, and helpers decorated with `numba.njit`. "
                f"Numba says:\n\n{error}"
            ) from None

    def _compile(self) -> Any:
        raise NotImplementedError

    def _arguments(self, recorded: Array) -> list[Any]:
        raise NotImplementedError

    def _explain(self, first: Any, second: Any) -> None:
        """Compiled code loses the exception, so repeat the failed call in Python to see it."""
        where = f"for the arguments {first} and {second}"
        try:
            with np.errstate(divide="raise", over="ignore", invalid="ignore"):
                result = self.py_func(first, second)
        except Exception as error:
            raise ValueError(f"{self!r} raised {error!r} {where}.") from error
        if np.isfinite(result).all():
            raise ValueError(f"{self!r} raised an exception or returned NaN or infinity {where}.")
        raise ValueError(f"{self!r} returned NaN or infinity, {result}, {where}.")


class PairFunction(JitFunction):
    form = "f(a, b) -> float, on two 1-d float64 arrays"

    def _compile(self) -> Any:
        from fastml._cfuncs import pair_callback

        return pair_callback(self.py_func)

    def _arguments(self, recorded: Array) -> list[Any]:
        return list(recorded.reshape(2, -1))


class JitKernel(PairFunction):
    decorator = "jit_kernel"


class JitMetric(PairFunction):
    decorator = "jit_metric"


class JitLoss(JitFunction):
    decorator = "jit_loss"
    form = "f(y, score) -> (loss, derivative), on two floats"

    def _compile(self) -> Any:
        from fastml._cfuncs import loss_callback

        return loss_callback(self.py_func)

    def _arguments(self, recorded: Array) -> list[Any]:
        return list(recorded.tolist())


@functools.lru_cache(maxsize=32)
def _restore(kind: type[JitFunction], payload: bytes) -> JitFunction:
    """Cached, so that a worker which receives the function with every task compiles it once."""
    return kind(pickle.loads(payload))


def jit_kernel(function: Callable[[Array, Array], float]) -> JitKernel:
    """Compile a kernel for `SVC` and `SVR`, which then call it on all threads.

    Parameters
    ----------
    function : callable
        ``function(a, b) -> float`` on two rows, which are read-only 1-d float64 arrays. It must
        be symmetric, and should be positive semi-definite. Numba compiles it on first use.

    Returns
    -------
    callable
        The function, to pass as ``kernel``. It can still be called, and it pickles.

    Examples
    --------
    >>> from fastml import SVC, jit_kernel
    >>> @jit_kernel
    ... def quadratic(a, b):
    ...     return (1 + (a * b).sum()) ** 2
    >>> X = [[-1, -1], [-1, 1], [1, -1], [1, 1]]
    >>> SVC(kernel=quadratic).fit(X, [0, 1, 1, 0]).predict(X)
    array([0, 1, 1, 0])
    """
    return JitKernel(function)


def jit_metric(function: Callable[[Array, Array], float]) -> JitMetric:
    """Compile a distance for the neighbour estimators, which then call it on all threads.

    Parameters
    ----------
    function : callable
        ``function(a, b) -> float`` on two rows, which are read-only 1-d float64 arrays. Numba
        compiles it on first use. A loop over the values is faster than array expressions.

    Returns
    -------
    callable
        The function, to pass as ``metric``. It can still be called, and it pickles.

    Examples
    --------
    >>> from fastml import NearestNeighbors, jit_metric
    >>> @jit_metric
    ... def mismatches(a, b):
    ...     count = 0
    ...     for j in range(len(a)):
    ...         count += a[j] != b[j]
    ...     return count
    >>> index = NearestNeighbors(n_neighbors=1, metric=mismatches).fit([[0, 0, 0], [1, 2, 9]])
    >>> index.kneighbors([[1, 2, 0]], return_distance=False)
    array([[1]])
    """
    return JitMetric(function)


def jit_loss(function: Callable[[float, float], tuple[float, float]]) -> JitLoss:
    """Compile a loss for `SGDClassifier` and `SGDRegressor`.

    Parameters
    ----------
    function : callable
        ``function(y, score) -> (loss, derivative)``, where the derivative is with respect to
        ``score``. A classifier passes -1.0 or 1.0 as ``y``. Numba compiles it on first use.

    Returns
    -------
    callable
        The function, to pass as ``loss``. It can still be called, and it pickles.

    Examples
    --------
    >>> import math
    >>> from fastml import SGDClassifier, jit_loss
    >>> @jit_loss
    ... def soft_hinge(y, score):
    ...     root = math.hypot(1 - y * score, 0.1)
    ...     return (1 - y * score + root) / 2, -y * (1 + (1 - y * score) / root) / 2
    >>> X = [[-2.0], [-1.0], [1.0], [2.0]]
    >>> SGDClassifier(loss=soft_hinge, random_state=0).fit(X, [0, 0, 1, 1]).predict(X)
    array([0, 0, 1, 1])
    """
    return JitLoss(function)
