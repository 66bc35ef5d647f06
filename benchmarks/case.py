"""What a benchmark case is, and the data that cases share."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse as sp


@dataclass(frozen=True)
class Case:
    """One method of one estimator on one input.

    ``data(size)`` returns the arguments of ``fit``. It passes each large dimension through
    ``size``, which shrinks it in the untimed run of the test suite. A method other than a
    fitting one is called, after an untimed fit, on the first `n_queries` rows of X.
    ``loss(result, model, *data)`` is the answer's quality, lower being better; where it is
    None, the result must equal scikit-learn's to within `slack`.
    """

    name: str
    estimator: str  # path below the package, as in "cluster.KMeans"
    data: Callable[[Callable[[int], int]], tuple[Any, ...]]
    method: str = "fit"
    params: dict[str, Any] | Callable[..., dict[str, Any]] = field(default_factory=dict)
    loss: Callable[..., float] | None = None
    slack: float = 1e-4  # relative to the best loss
    n_queries: int | None = None
    # More contenders, or replacements: name -> make(**params), returning an estimator.
    # One that raises ImportError is left out.
    peers: dict[str, Callable[..., Any]] = field(default_factory=dict)


def peer(path: str, **overrides: Any) -> Callable[..., Any]:
    """A contender for `Case.peers`, such as ``peer("sklearn.svm.SVC", tol=0.1)``."""
    module, _, name = path.rpartition(".")
    return lambda **params: getattr(importlib.import_module(module), name)(**params | overrides)


def features(n: int, d: int, dtype: type = np.float64, seed: int = 0) -> np.ndarray:
    """Columns that each share a third of their variance with the next."""
    noise = np.random.default_rng(seed).standard_normal((n, d + 1), dtype=np.float32)
    return (0.8 * noise[:, 1:] + 0.6 * noise[:, :-1]).astype(dtype)


def regression(n: int, d: int, dtype: type = np.float64, informative: int | None = None) -> tuple:
    rng, X = np.random.default_rng(1), features(n, d, dtype)
    coef = rng.permutation(rng.standard_normal(d) * (np.arange(d) < (informative or d)))
    signal = X @ coef
    return X, signal + rng.normal(2, signal.std() / 3, n)


def classification(n: int, d: int, n_classes: int = 2, dtype: type = np.float64) -> tuple:
    rng, X = np.random.default_rng(1), features(n, d, dtype)
    scores = X @ rng.normal(0, 3 / d**0.5, (d, n_classes))
    return X, np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)


def clusters(n: int, d: int, k: int, dtype: type = np.float64) -> tuple:
    """Overlapping groups, stretched unevenly, and each row's group."""
    rng = np.random.default_rng(2)
    groups = rng.integers(k, size=n)
    stretch = rng.standard_normal((d, d)) / np.sqrt(d * np.arange(1, d + 1))[:, None]
    X = (rng.standard_normal((k, d))[groups] + rng.standard_normal((n, d))) @ stretch
    return X.astype(dtype), groups


def documents(n: int, d: int, words: int, n_classes: int = 2) -> tuple:
    """Unit-length CSR rows whose column frequencies follow Zipf's law, and labels."""
    rng = np.random.default_rng(3)
    columns = np.exp(rng.uniform(0, np.log(d), n * words)).astype(np.int32) - 1
    starts = np.arange(n + 1, dtype=np.int32) * words
    X = sp.csr_matrix((np.ones(n * words), columns, starts), shape=(n, d))
    X.sum_duplicates()
    X.data = np.log1p(X.data)
    X.data /= np.repeat(sp.linalg.norm(X, axis=1), np.diff(X.indptr))
    scores = X @ rng.normal(0, 4, (d, n_classes))
    return X, np.argmax(scores - scores.mean(0) + rng.gumbel(size=scores.shape), axis=1)
