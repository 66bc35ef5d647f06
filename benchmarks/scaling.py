"""What ten times the rows costs each fit, in time and in memory beyond X."""

import argparse
import tracemalloc
import warnings

from benchmarks.grid import SUBJECTS, generate
from benchmarks.timing import median_seconds

N_COLUMNS, N_GROUPS = 50, 4
KERNEL_MACHINES, KERNEL_SHARE = ("svm.SVC", "svm.SVR"), 1 / 20  # their work is quadratic


def measure(subject, n_rows):
    """Seconds, and peak bytes over X's."""
    X, y = generate(subject, n_rows, N_COLUMNS, N_GROUPS, sparse=False)
    model = subject.make("fastml", N_GROUPS)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return median_seconds(lambda: model.fit(X, y), 0.2)[0], peak / X.nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000, help="of the smaller input")
    rows = parser.parse_args().rows
    print(f"{'':32}{'ms':>9}{'ms at 10x':>11}{'growth':>8}{'memory / X':>12}{'at 10x':>8}")
    for subject in SUBJECTS:
        n_rows = int(rows * KERNEL_SHARE) if subject.path in KERNEL_MACHINES else rows
        with warnings.catch_warnings(action="ignore"):
            (time, memory), (more_time, more_memory) = (
                measure(subject, n * n_rows) for n in (1, 10)
            )
        print(
            f"{subject.name:32}{1e3 * time:9.1f}{1e3 * more_time:11.1f}{more_time / time:7.1f}x"
            f"{memory:12.2f}{more_memory:8.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
