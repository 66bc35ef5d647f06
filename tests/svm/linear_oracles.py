"""The objectives of a linear support vector machine, written out."""

import numpy as np


def primal_and_dual(
    X, y, cost, w, b, beta, epsilon=None, squared=False, l1=False, free=True, balance=1e-9
):
    """Both objectives, having checked that β is feasible. Without `epsilon`, y is -1 or 1."""
    residual = y - X @ w - b
    excess = np.maximum(y * residual if epsilon is None else abs(residual) - epsilon, 0)
    primal = (abs(w).sum() if l1 else w @ w / 2) + cost @ excess ** (1 + squared)
    assert squared or (abs(beta) <= cost * (1 + 1e-9)).all()
    assert epsilon is not None or (y * beta >= 0).all()
    assert not free or abs(beta.sum()) <= balance * abs(beta).sum()
    pull = beta @ (X - X.mean(axis=0) * free)
    dual = beta @ y - (epsilon or 0) * abs(beta).sum() - squared * (beta**2 / cost).sum() / 4
    return primal, dual / max(abs(pull).max(), 1) if l1 else dual - pull @ pull / 2
