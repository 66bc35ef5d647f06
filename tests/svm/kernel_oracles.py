"""Kernel SVMs written the slow and obvious way, and data for them."""

from itertools import combinations

import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import cdist

FORMULAS = ["linear", "poly", "rbf", "sigmoid"]


def wavy(n, d, seed=0):
    """Rows, and a noisy target that is not linear in them."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, np.sin(2 * X[:, 0]) + X[:, d // 2] * X[:, -1] + rng.normal(0, 0.3, n)


def dense(X):
    return np.asarray(X.toarray() if sp.issparse(X) else X, np.float64)


def kernel_matrix(model, A, B):
    """For a model whose gamma is a number."""
    A, B = dense(A), dense(B)
    if model.kernel == "rbf":
        return np.exp(-model.gamma * cdist(A, B, "sqeuclidean"))
    products = np.einsum("ik,jk->ij", A, B)
    if model.kernel == "linear":
        return products
    products = model.gamma * products + model.coef0
    return products**model.degree if model.kernel == "poly" else np.tanh(products)


def pair_coef(model):
    """A classifier's coefficients, with a row for each pair of classes."""
    labels = np.repeat(np.arange(len(model.classes_)), model.n_support_)
    coef = dense(model.dual_coef_)
    pairs = combinations(range(len(model.classes_)), 2)
    return np.array([coef[b - 1] * (labels == a) + coef[a] * (labels == b) for a, b in pairs])
