"""Snap ML's linear classifiers, behind scikit-learn's parameters and attributes."""

import os
from typing import Any

import numpy as np

from benchmarks.case import peer


class SnapML:
    """Snap ML's `solver` does the fitting, and scikit-learn's `estimator` holds the answer."""

    def __init__(self, solver: str, estimator: str, options: dict[str, Any], **params: Any) -> None:
        self.model = peer(f"sklearn.{estimator}")(**params)
        self.solver = peer(f"snapml.{solver}")(
            regularizer=1 / self.model.C, fit_intercept=True, n_jobs=os.cpu_count(), **options
        )

    def fit(self, X: Any, y: Any) -> "SnapML":
        self.solver.fit(X, y)
        self.model.coef_ = np.reshape(self.solver.coef_, (1, -1))
        self.model.intercept_ = np.ravel(self.solver.intercept_)
        self.model.classes_ = np.array([0, 1])
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)
