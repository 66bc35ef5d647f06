"""Running one contender on one case."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from benchmarks.case import Case, peer

SETTLE_SECONDS = 0.15  # another library's idle threads spin for about this long
LONG_CALL = 20  # budgets; a first call, which touches fresh memory, may take three times that
FEWEST_CALLS = 4  # so that one slow call, which touched fresh memory, does not decide


def contenders(case: Case) -> dict[str, Callable[..., Any]]:
    libraries = ("fastml", "sklearn", "sklearnex")
    return {library: peer(f"{library}.{case.estimator}") for library in libraries} | case.peers


def prepare(case: Case, make: Callable[..., Any], data: tuple) -> tuple[Any, Callable[[], Any]]:
    """The model, and the call to time."""
    model = make(**(case.params(*data) if callable(case.params) else case.params))
    if "fit" in case.method:
        return model, lambda: getattr(model, case.method)(*data)
    method, queries = getattr(model.fit(*data), case.method), data[0][: case.n_queries]
    return model, lambda: method(queries)


def median_seconds(call: Callable[[], Any], budget: float) -> tuple[float, Any]:
    """Median time of the calls after the first, which may compile. A very long one stands alone."""
    times: list[float] = []
    while len(times) < FEWEST_CALLS or (len(times) < 200 and sum(times[1:]) < budget):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        if sum(times) > LONG_CALL * budget * (3 if len(times) == 1 else 1):
            break
    return statistics.median(times[1:] or times), result


def difference(result: Any, reference: Any) -> float:
    """Share of labels that differ, or the largest error in numbers relative to the largest."""
    if isinstance(result, tuple):
        return max(map(difference, result, reference))
    if sp.issparse(result):
        return abs(result - reference).max() / abs(reference).max()
    result, reference = np.asarray(result), np.asarray(reference)
    if result.dtype.kind != "f":
        return float(np.mean(result != reference))
    return float(np.abs(result - reference).max() / (np.abs(reference).max() or 1))
