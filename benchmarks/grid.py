"""The estimators that the sweep times, and the grid of inputs that it draws from."""

import importlib
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.base import is_classifier

from benchmarks import real_data
from benchmarks.case import classification, clusters, documents, peer, regression

ROWS = [50, 300, 2000, 15_000, 100_000, 700_000, 5_000_000]
COLUMNS = [2, 5, 13, 40, 130, 600, 5000]
GROUPS = [2, 3, 7, 30, 200, 1000]
STORAGE = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "pandas": lambda X: pd.DataFrame(X).add_prefix("x"),
    # If imported before the sweep forks, its allocator would never reuse memory.
    "polars": lambda X: importlib.import_module("polars").DataFrame(X),
    "sparse": sp.csr_matrix,
}
MOST_BYTES = 2e9


@dataclass
class Subject:
    """`cost(n, d, k)` is roughly the slowest peer's nanoseconds, by which cells are chosen."""

    path: str
    cost: object
    groups: str | None = None  # the parameter that takes k
    counts: bool = False  # needs non-negative whole numbers
    sparse: bool = True
    params: dict = field(default_factory=dict)

    @property
    def name(self):
        return self.path.partition(".")[2]

    def make(self, library, k):
        params = self.params | ({self.groups: k} if self.groups else {})
        model = peer(f"{library}.{self.path}")(**params)
        return model.set_params(random_state=0) if "random_state" in model.get_params() else model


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


@dataclass
class Cell:
    X: np.ndarray | sp.csr_matrix
    y: np.ndarray
    k: int
    source: str  # a real set's name, or empty
    storage: str  # what X is to be turned into
    threads: int | None

    def __str__(self):
        n, d = self.X.shape
        about = f"{self.source} {n}x{d} k={self.k} {self.X.dtype} {self.storage}".strip()
        return f"{about} 1 thread" if self.threads else about


def draw_cell(subject, rng, real_share, costs):
    """None where the draw makes no sense, or its cost is not within `costs`, in seconds."""
    storage = rng.choice([name for name in STORAGE if subject.sparse or name != "sparse"])
    dtype = rng.choice(["float32", "float64"])
    real_sets = sorted(path.stem for path in real_data.folder().glob("*.npz"))
    n, d, k = (int(rng.choice(values)) for values in (ROWS, COLUMNS, GROUPS))
    source = rng.choice(real_sets) if real_sets and rng.random() < real_share else ""
    if source:
        X, y = real_data.load(source, n)
        if sp.issparse(X) and storage != "sparse":
            return None
        X, (n, d) = as_counts(X) if subject.counts else X, X.shape
        y = y if y.dtype.kind != "f" else (y > np.median(y)).astype(int)
        k = k if subject.groups else len(np.unique(y))
    too_many = 5 * k > n or (subject.path.startswith("decomposition") and k >= d)
    too_large = 8 * n * max(d, k) > MOST_BYTES
    if too_many or too_large or not costs[0] <= subject.cost(n, d, k) / 1e9 <= costs[1]:
        return None
    if not source:
        X, y = generate(subject, n, d, k, storage == "sparse")
    return Cell(X.astype(dtype, copy=False), y, k, source, storage, rng.choice([1, None]))
