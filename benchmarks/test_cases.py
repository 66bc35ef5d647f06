"""Time each case beside its peers. With timing off, run it once on tiny data."""

import importlib
import pkgutil
import time

import pytest
from threadpoolctl import threadpool_limits

from benchmarks import cases
from benchmarks.timing import SETTLE_SECONDS, contenders, difference, median_seconds, prepare

CASES = [
    case
    for module in pkgutil.iter_modules(cases.__path__)
    for case in importlib.import_module(f"{cases.__name__}.{module.name}").CASES
]
PEER_BUDGET_SECONDS = 1.0


def run_peers(case, makers, data, budget):
    """Each installed peer's (seconds, result, model)."""
    runs = {}
    for name, make in makers.items():
        try:
            model, call = prepare(case, make, data)
        except (ImportError, AttributeError):
            if name == "sklearn":
                raise
            continue
        time.sleep(SETTLE_SECONDS if budget else 0)
        with threadpool_limits(None):  # Snap ML leaves OpenMP on one thread
            runs[name] = (*median_seconds(call, budget), model)
    return runs


def shortfalls(case, runs, data):
    """How far each answer is from the best, or from scikit-learn's where there is no loss."""
    if case.loss is None:
        return {name: difference(run[1], runs["sklearn"][1]) for name, run in runs.items()}
    losses = {name: float(case.loss(*run[1:], *data)) for name, run in runs.items()}
    best = min(losses.values())
    return {name: (loss - best) / (abs(best) or 1) for name, loss in losses.items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(benchmark, case, request):
    timed = not benchmark.disabled
    data = case.data(lambda n: n if timed else min(n, 200 + n // 2000))
    makers = contenders(case)
    model, call = prepare(case, makers.pop("fastml"), data)
    time.sleep(SETTLE_SECONDS if timed else 0)
    result = benchmark(call)
    if request.config.getoption("--without-peers"):
        return

    if not timed:
        makers = {"sklearn": makers["sklearn"]}
    runs = run_peers(case, makers, data, PEER_BUDGET_SECONDS if timed else 0)
    gaps = shortfalls(case, runs | {"fastml": (None, result, model)}, data)
    if timed:
        equals = [name for name in runs if gaps[name] <= case.slack]
        rival = min(equals or runs, key=lambda name: runs[name][0])
        request.node.user_properties.append(
            (
                "race",
                {
                    "case": case.name,
                    "seconds": benchmark.stats["median"],
                    "sklearn": runs["sklearn"][0],
                    "rival": rival if equals else f"{rival} (worse answer)",
                    "rival_seconds": runs[rival][0],
                    "gap": gaps["fastml"],
                },
            )
        )
    assert gaps["fastml"] <= case.slack, f"fastml's answer is worse than a peer's: {gaps}"
