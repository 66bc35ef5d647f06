"""Public data sets that are too large to ship. ``python -m benchmarks.real_data`` fetches them.

They are kept in the folder named by FASTML_DATA, by default ~/.cache/fastml. A case whose data
is not there is skipped.

- Fashion-MNIST: Zalando's product photos and categories (Xiao, Rasul and Vollgraf, 2017).
- 20 Newsgroups: posts collected by Ken Lang, labelled by the group they were posted to.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import fetch_20newsgroups, fetch_openml
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer


def folder() -> Path:
    return Path(os.environ.get("FASTML_DATA") or Path.home() / ".cache" / "fastml")


def load(name: str, n: int | None = None) -> tuple:
    """The first n rows of X and y, after a fixed shuffle. Word counts become tf-idf."""
    path = folder() / f"{name}.npz"
    if not path.exists():
        pytest.skip(f"{path} is missing; run python -m benchmarks.real_data")
    with np.load(path) as file:
        picks = np.random.default_rng(0).permutation(len(file["y"]))[:n]
        if "indptr" not in file:
            return file["X"][picks].astype(np.float64), file["y"][picks]
        counts = sp.csr_matrix((file["data"], file["indices"], file["indptr"]), file["shape"])
        return TfidfTransformer().fit_transform(counts[picks]), file["y"][picks]


def fashion_mnist(n: int | None = None) -> tuple:
    """Up to 70,000 x 784 float32 pixels from 0 to 255, in 10 classes."""
    X, y = load("fashion_mnist", n)
    return X.astype(np.float32), y


def news20(n: int | None = None) -> tuple:
    """Up to 18,846 sparse rows, in 20 classes."""
    return load("news20", n)


def fetch() -> None:
    folder().mkdir(parents=True, exist_ok=True)
    X, y = fetch_openml("Fashion-MNIST", version=1, return_X_y=True, as_frame=False)
    np.savez_compressed(folder() / "fashion_mnist.npz", X=X.astype(np.uint8), y=y.astype(np.uint8))
    posts, y = fetch_20newsgroups(subset="all", return_X_y=True)
    X = CountVectorizer().fit_transform(posts)
    parts = {name: getattr(X, name) for name in ("data", "indices", "indptr", "shape")}
    np.savez_compressed(folder() / "news20.npz", y=y, **parts)


if __name__ == "__main__":
    fetch()
