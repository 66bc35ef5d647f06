"""Time every public method beside the fastest peer, on cells drawn at random from a grid.

A new seed gives inputs that nothing was tuned to. The worst ratios are printed first.
"""

import argparse
import contextlib
import math
import sys
import time
import warnings
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse as sp
from sklearn.base import is_classifier
from threadpoolctl import threadpool_limits

from benchmarks import real_data
from benchmarks.case import classification, clusters, documents, peer, regression
from benchmarks.timing import SETTLE_SECONDS, median_seconds

ROWS = [50, 300, 2000, 15_000, 100_000, 700_000, 5_000_000]
COLUMNS = [2, 5, 13, 40, 130, 600, 5000]
GROUPS = [2, 3, 7, 30, 200, 1000]
STORAGE = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "pandas": lambda X: pd.DataFrame(X).add_prefix("x"),
    "polars": pl.DataFrame,
    "sparse": sp.csr_matrix,
}
METHODS = [
    "predict",
    "predict_proba",
    "decision_function",
    "transform",
    "score_samples",
    "kneighbors",
    "score",
]
BUDGET_SECONDS = 0.05


@dataclass
class Subject:
    """`cost(n, d, k)` is roughly the slowest peer's nanoseconds, which keeps a cell finite."""

    path: str
    cost: object
    groups: str | None = None  # the parameter that takes k
    counts: bool = False  # needs non-negative whole numbers
    sparse: bool = True
    params: dict = field(default_factory=dict)

    @property
    def name(self):
        return self.path.partition(".")[2]


def one_pass(n, d, k):
    return 10 * n * (d + k)


def gram(n, d, k):
    return n * d * (20 + min(n, d) / 5 + k / 10)


def iterative(n, d, k):
    return n * (d + 10) * (300 + 100 * k)


def pairwise(n, d, k):
    return n * n * (10 + d / 2)


SUBJECTS = [
    Subject("linear_model.LinearRegression", gram),
    Subject("linear_model.Ridge", gram),
    Subject("linear_model.RidgeCV", lambda n, d, k: 3 * gram(n, d, 1), sparse=False),
    Subject("linear_model.Lasso", lambda n, d, k: iterative(n, d, 0), params={"alpha": 0.03}),
    Subject("linear_model.ElasticNetCV", lambda n, d, k: 100 * gram(n, d, 1), params={"eps": 0.01}),
    Subject("linear_model.ElasticNet", lambda n, d, k: iterative(n, d, 0), params={"alpha": 0.03}),
    Subject("linear_model.LassoCV", lambda n, d, k: 100 * gram(n, d, 1), params={"eps": 0.01}),
    Subject("linear_model.LogisticRegression", iterative),
    Subject("linear_model.LogisticRegressionCV", lambda n, d, k: 30 * iterative(n, d, k)),
    Subject("linear_model.SGDClassifier", iterative),
    Subject("linear_model.SGDRegressor", lambda n, d, k: iterative(n, d, 0)),
    Subject("svm.LinearSVC", iterative),
    Subject("svm.LinearSVR", lambda n, d, k: iterative(n, d, 50)),
    Subject("svm.SVC", lambda n, d, k: 3 * pairwise(n, d, k) + 1e4 * k * k),
    Subject("svm.SVR", lambda n, d, k: 3 * pairwise(n, d, k)),
    Subject("neighbors.KNeighborsClassifier", lambda n, d, k: pairwise(n, d, k) / 10),
    Subject("neighbors.KNeighborsRegressor", lambda n, d, k: pairwise(n, d, k) / 10),
    Subject("neighbors.NearestNeighbors", lambda n, d, k: pairwise(n, d, k) / 10),
    Subject("cluster.KMeans", lambda n, d, k: iterative(n, d, k / 10), "n_clusters"),
    Subject("cluster.MiniBatchKMeans", lambda n, d, k: iterative(n, d, k / 10), "n_clusters"),
    Subject(
        "mixture.GaussianMixture",
        lambda n, d, k: 10 * k * gram(n + d, d, 1),
        "n_components",
        sparse=False,
    ),
    Subject("decomposition.PCA", gram, "n_components"),
    Subject(
        "decomposition.FactorAnalysis",
        lambda n, d, k: 10 * iterative(n, d, k / 10),
        "n_components",
        sparse=False,
    ),
    Subject("discriminant_analysis.LinearDiscriminantAnalysis", gram, sparse=False),
    Subject(
        "discriminant_analysis.QuadraticDiscriminantAnalysis",
        lambda n, d, k: k * gram(n, d, 1),
        sparse=False,
        params={"reg_param": 0.01},
    ),
    Subject("naive_bayes.GaussianNB", lambda n, d, k: 10 * n * d * k, sparse=False),
    Subject("naive_bayes.BernoulliNB", one_pass),
    Subject("naive_bayes.MultinomialNB", one_pass, counts=True),
    Subject("naive_bayes.ComplementNB", one_pass, counts=True),
    Subject("naive_bayes.CategoricalNB", lambda n, d, k: 20 * n * d * k, counts=True, sparse=False),
    Subject("preprocessing.StandardScaler", one_pass, sparse=False),
    Subject("preprocessing.MinMaxScaler", one_pass, sparse=False),
    Subject("preprocessing.PolynomialFeatures", lambda n, d, k: 40 * n * d * d),
    Subject("feature_selection.VarianceThreshold", one_pass),
]


def as_counts(X):
    return abs(X) if sp.issparse(X) else np.minimum(np.floor(abs(X * 3)), 9)


def generate(subject, n, d, k, sparse):
    classifies = is_classifier(peer(f"fastml.{subject.path}")())
    if sparse:
        X, y = documents(n, d, min(d // 10 + 1, 50), k)
    elif subject.groups:
        X, y = clusters(n, d, k)
    else:
        X, y = classification(n, d, k) if classifies else regression(n, d, informative=20)
    return as_counts(X) if subject.counts else X, y


def draw_cell(subject, rng, options):
    """A description, X, y and k, or None where the draw is too costly or makes no sense."""
    storage = rng.choice([name for name in STORAGE if subject.sparse or name != "sparse"])
    dtype = rng.choice(["float32", "float64"])
    real_sets = sorted(path.stem for path in real_data.folder().glob("*.npz"))
    n, d, k = (int(rng.choice(values)) for values in (ROWS, COLUMNS, GROUPS))
    name = rng.choice(real_sets) if real_sets and rng.random() < options.real_share else ""
    if name:
        X, y = real_data.load(name, n)
        X, (n, d) = as_counts(X) if subject.counts else X, X.shape
        y = y if y.dtype.kind != "f" else (y > np.median(y)).astype(int)
        k = k if subject.groups else len(np.unique(y))
    too_many = 5 * k > n or (subject.path.startswith("decomposition") and k >= d)
    if too_many or 8 * n * max(d, k) > 2e9 or subject.cost(n, d, k) > 1e9 * options.seconds:
        return None
    if not name:
        X, y = generate(subject, n, d, k, storage == "sparse")
    if sp.issparse(X) and storage != "sparse":
        return None
    about = f"{name} {n}x{d} k={k} {dtype} {storage}".strip()
    return about, STORAGE[storage](X.astype(dtype)), y, k


def make(library, subject, k):
    params = subject.params | ({subject.groups: k} if subject.groups else {})
    model = peer(f"{library}.{subject.path}")(**params)
    return model.set_params(random_state=0) if "random_state" in model.get_params() else model


def time_methods(library, subject, X, y, k):
    model = make(library, subject, k)
    time.sleep(SETTLE_SECONDS)
    seconds = {"fit": median_seconds(lambda: model.fit(X, y), BUDGET_SECONDS)[0]}
    for name in METHODS:
        if method := getattr(model, name, None):
            args = (X, y) if name == "score" else (X,)
            seconds[name] = median_seconds(lambda m=method, a=args: m(*a), BUDGET_SECONDS)[0]
    return seconds


def run_cell(subject, about, X, y, k, libraries):
    """Rows of (fastest peer's time over ours, scikit-learn's over ours, our seconds, words)."""
    peers = {}
    for library in libraries:
        # A peer may lack the estimator, or refuse this input.
        with contextlib.suppress(ImportError, AttributeError, ValueError, TypeError):
            peers[library] = time_methods(library, subject, X, y, k)
    if "sklearn" not in peers:
        return []
    return [
        (
            min(times.get(method, math.inf) for times in peers.values()) / seconds,
            peers["sklearn"][method] / seconds,
            seconds,
            f"{subject.name}.{method} {about}",
        )
        for method, seconds in time_methods("fastml", subject, X, y, k).items()
        if method in peers["sklearn"]
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="parts of estimators' paths")
    parser.add_argument("--cells", type=int, default=12, help="for each estimator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=20, help="rough limit on a peer's fit")
    parser.add_argument("--real-share", type=float, default=0.25, help="of cells on FASTML_DATA")
    parser.add_argument("--peers", nargs="+", default=["sklearn", "sklearnex"])
    options = parser.parse_args(arguments)

    results = []
    for index, subject in enumerate(SUBJECTS):
        if not any(name in subject.path for name in options.names):
            continue
        rng = np.random.default_rng([options.seed, index])
        draws = filter(None, (draw_cell(subject, rng, options) for _ in range(1000)))
        for _, (about, *data) in zip(range(options.cells), draws):
            threads = rng.choice([1, None])
            with threadpool_limits(threads), warnings.catch_warnings(action="ignore"):
                about += " 1 thread" if threads else ""
                print(subject.name, about, file=sys.stderr, flush=True)
                results += run_cell(subject, about, *data, options.peers)

    if not results:
        parser.error("No estimator matches those names, or no cell fits the time limit.")
    print(f"{'fastest':>8} {'sklearn':>8} {'fastml ms':>10}")
    for fastest, reference, seconds, words in sorted(results):
        print(f"{fastest:7.1f}x {reference:7.1f}x {1e3 * seconds:10.3f}  {words}")
    fastest, reference = np.array([row[:2] for row in results]).T
    print(
        f"{len(results)} timings: {np.mean(fastest >= 2):.0%} at 2x the fastest peer or more, "
        f"{np.sum(reference < 1)} slower than scikit-learn, median {np.median(fastest):.1f}x"
    )


if __name__ == "__main__":
    main()
