"""Slow, obvious losses and optimality conditions for linear models."""

import numpy as np
import scipy.sparse as sp
from scipy.special import logsumexp

EPSILON = 0.3

# Of scores z and targets y; the first five take y = -1 or +1.
LOSSES = {
    "log_loss": lambda z, y: np.logaddexp(0, -y * z),
    "hinge": lambda z, y: np.maximum(0, 1 - y * z),
    "perceptron": lambda z, y: np.maximum(0, -y * z),
    "squared_hinge": lambda z, y: np.maximum(0, 1 - y * z) ** 2,
    "modified_huber": lambda z, y: np.where(y * z < -1, -4 * y * z, np.maximum(0, 1 - y * z) ** 2),
    "squared_error": lambda z, y: (z - y) ** 2 / 2,
    "huber": lambda z, y: np.where(
        abs(z - y) < EPSILON, (z - y) ** 2 / 2, EPSILON * (abs(z - y) - EPSILON / 2)
    ),
    "epsilon_insensitive": lambda z, y: np.maximum(0, abs(z - y) - EPSILON),
    "squared_epsilon_insensitive": lambda z, y: np.maximum(0, abs(z - y) - EPSILON) ** 2,
}
CLASSIFYING = [*list(LOSSES)[:5], "softmax"]


def row_losses(name, scores, y):
    """Each row's loss, for scores of shape (n, k) and class codes or float targets."""
    n, k = scores.shape
    if name == "softmax":
        return logsumexp(scores, axis=1) - scores[np.arange(n), y]
    if y.dtype.kind == "i":
        y = np.where(y[:, None] == (np.arange(k) if k > 1 else 1), 1.0, -1.0)
    return LOSSES[name](scores, y.reshape(n, k)).sum(axis=1)


def row_slopes(name, scores, y, h=1e-6):
    """By central differences."""
    nudges = h * np.eye(scores.shape[1])
    rises = [row_losses(name, scores + e, y) - row_losses(name, scores - e, y) for e in nudges]
    return np.column_stack(rises) / (2 * h)


def labelled(n, d, n_classes=2, seed=0, density=1.0):
    """Correlated columns, and labels that they predict imperfectly."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d)) + 0.7 * rng.standard_normal((n, 1))
    X *= rng.random((n, d)) < density
    scores = X @ rng.normal(0, 1.5 / np.sqrt(d * density), (d, n_classes))
    return X, np.argmax(scores + rng.gumbel(size=scores.shape), axis=1).astype(np.int32)


def optimality_violation(name, X, y, coef, intercept, l2=0.0, l1=0.0, weight=None):
    """The largest entry of the shortest subgradient of ``sum(loss) + penalty``.

    Columns are centred where there is an intercept, and measured in their own root mean squares;
    the result is per unit of row weight.
    """
    X = X.toarray() if sp.issparse(X) else np.asarray(X, float)
    weight = np.ones(len(X)) if weight is None else weight
    coef = np.asarray(coef, float)
    slopes = weight[:, None] * row_slopes(
        name, X @ coef.T + (0 if intercept is None else intercept), y
    )
    worst = 0.0
    if intercept is not None:
        X, worst = X - X[0] - (X - X[0]).mean(axis=0), abs(slopes.sum(axis=0)).max()
    gradient = slopes.T @ X + l2 * coef
    shortest = np.where(
        coef == 0, np.maximum(abs(gradient) - l1, 0), abs(gradient + l1 * np.sign(coef))
    )
    units = np.sqrt((X**2).mean(axis=0) + l2 / weight.sum())
    return max(worst, (shortest / np.where(units > 0, units, 1)).max()) / weight.sum()
