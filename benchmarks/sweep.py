"""Time every public method beside the fastest peer, on cells drawn at random from a grid.

A new seed gives inputs that nothing was tuned to. The worst ratios are printed first. A peer that
is far behind is stopped, so that the largest cells end too; ">" then marks the ratio as a floor.
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import signal
import sys
import warnings
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.grid import STORAGE, SUBJECTS, draw_cell
from benchmarks.timing import median_seconds

METHODS = [
    "fit",
    "predict",
    "predict_proba",
    "decision_function",
    "transform",
    "score_samples",
    "kneighbors",
    "score",
]
BUDGET_SECONDS = 0.05
# A peer's call is stopped once it has taken both this long and this many times ours.
PATIENCE_SECONDS, PATIENCE_RATIO = 2, 3


class Time(NamedTuple):
    seconds: float
    stopped: bool = False


class Ratio(NamedTuple):
    value: float
    floor: bool

    def __str__(self):
        return f"{'>' if self.floor else ''}{self.value:.1f}x".rjust(8)


def time_methods(model, cell, limits, pipe):
    """Sends each method's limit before its calls, and its time after them."""
    X = STORAGE[cell.storage](cell.X)

    def call(name):
        signal.setitimer(signal.ITIMER_REAL, limits[name])  # the signal ends this process
        getattr(model, name)(*((X, cell.y) if name in ("fit", "score") else (X,)))

    with (
        threadpool_limits(cell.threads),
        warnings.catch_warnings(action="ignore"),
        contextlib.suppress(ValueError, TypeError),  # the library refuses this input
    ):
        for name in filter(lambda name: hasattr(model, name), limits):
            pipe.send((name, Time(limits[name], stopped=True)))
            seconds, _ = median_seconds(lambda name=name: call(name), BUDGET_SECONDS)
            pipe.send((name, Time(seconds)))


def time_apart(model, cell, limits):
    """Times by method, from a process of their own.

    This one is safe to fork, since it never starts OpenMP's or polars' threads.
    """
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=time_methods, args=(model, cell, limits, writer)
    )
    child.start()
    writer.close()
    times = {}
    with contextlib.suppress(EOFError):
        while True:
            times.update([reader.recv()])
    child.join()
    if child.exitcode == -signal.SIGALRM:
        return times
    return {name: time for name, time in times.items() if not time.stopped}


def run_cell(subject, cell, options):
    """Rows of (fastest peer's time over ours, scikit-learn's over ours, our seconds, words)."""
    limits = dict.fromkeys(METHODS, max(options.seconds, PATIENCE_SECONDS))
    ours = time_apart(subject.make("fastml", cell.k), cell, limits)
    if "fit" not in ours or any(time.stopped for time in ours.values()):
        print(f"  fastml failed, or took over {limits['fit']:g} s: {ours}", file=sys.stderr)
    limits = {
        name: max(PATIENCE_SECONDS, PATIENCE_RATIO * time.seconds)
        for name, time in ours.items()
        if not time.stopped
    }
    peers = {}
    for library in options.peers:
        with contextlib.suppress(ImportError, AttributeError):  # it lacks the estimator
            peers[library] = time_apart(subject.make(library, cell.k), cell, limits)
    for name, reference in peers.get("sklearn", {}).items():
        fastest = min(times.get(name, Time(math.inf)) for times in peers.values())
        ratios = (Ratio(t.seconds / ours[name].seconds, t.stopped) for t in (fastest, reference))
        yield *ratios, ours[name].seconds, f"{subject.name}.{name} {cell}"


def describe(fastest, reference, seconds, words):
    return f"{fastest} {reference} {1e3 * seconds:10.3f}  {words}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="parts of estimators' paths")
    parser.add_argument("--cells", type=int, default=12, help="for each estimator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=300, help="rough limit on a peer's fit")
    parser.add_argument("--least-seconds", type=float, default=0, help="leaves out small cells")
    parser.add_argument("--real-share", type=float, default=0.25, help="of cells on FASTML_DATA")
    parser.add_argument("--peers", nargs="+", default=["sklearn", "sklearnex"])
    options = parser.parse_args()

    results = []
    costs = options.least_seconds, options.seconds
    for index, subject in enumerate(SUBJECTS):
        if not any(name in subject.path for name in options.names):
            continue
        rng = np.random.default_rng([options.seed, index])
        draws = (draw_cell(subject, rng, options.real_share, costs) for _ in range(1000))
        for cell in itertools.islice(filter(None, draws), options.cells):
            print(subject.name, cell, file=sys.stderr, flush=True)
            for row in run_cell(subject, cell, options):
                print(describe(*row), file=sys.stderr, flush=True)
                results.append(row)

    if not results:
        parser.error("No estimator matches those names, or no cell fits the time limits.")
    print(f"{'fastest':>8} {'sklearn':>8} {'fastml ms':>10}")
    print("\n".join(describe(*row) for row in sorted(results)))
    fastest, reference = np.array([(row[0].value, row[1].value) for row in results]).T
    print(
        f"{len(results)} timings: {np.mean(fastest >= 2):.0%} at 2x the fastest peer or more, "
        f"{np.sum(reference < 1)} slower than scikit-learn, median {np.median(fastest):.1f}x"
    )


if __name__ == "__main__":
    main()
