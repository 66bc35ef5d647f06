"""Metrics that are Euclidean or cosine distances after a change of coordinates."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from fastml._data.targets import as_floats
from fastml._ext.checks import require_finite
from fastml._ext.products import project
from fastml._solvers.blas import serial_blas
from fastml._solvers.neighbors.norms import Norm, NormSearch, cosine_search
from fastml._solvers.neighbors.questions import Answer, Nearest, Question, Within, keep_where
from fastml._typing import Array, Matrix


class MahalanobisSearch:
    """Euclidean between whitened rows. `params` holds the covariance V or its inverse VI."""

    def __init__(self, X: Matrix, params: dict[str, Any]) -> None:
        name = "V" if params.get("VI") is None else "VI"
        if params.get(name) is None:
            raise ValueError("The 'mahalanobis' metric needs 'V' or 'VI' in metric_params.")
        matrix = as_floats(params[name], name)
        if matrix.shape != (X.shape[1],) * 2:
            raise ValueError(f"{name} must have shape {(X.shape[1],) * 2}, not {matrix.shape}.")
        self._basis = _whitening(matrix, name)
        self._origin = _dense(X[:1])[0]
        self._search = NormSearch(self._embed(X), Norm())

    def _embed(self, X: Matrix) -> Array:
        return project(_dense(X) if sp.issparse(X) else X, self._basis, shift=self._origin)

    def answer(self, question: Question, Q: Matrix) -> Answer:
        return self._search.answer(question, self._embed(Q))


class CorrelationSearch:
    """The cosine distance between rows less their own means."""

    def __init__(self, X: Matrix) -> None:
        self._search = cosine_search(self._embed(X))

    def _embed(self, X: Matrix) -> Array:
        X = _dense(X)
        X -= X[:, :1].copy()  # makes a constant row exactly zero
        X -= X.mean(axis=1, keepdims=True)
        return X

    def answer(self, question: Question, Q: Matrix) -> Answer:
        return self._search.answer(question, self._embed(Q))


class HaversineSearch:
    """The arc between (latitude, longitude) pairs, which grows with the chord between them."""

    def __init__(self, X: Matrix) -> None:
        if X.shape[1] != 2:
            raise ValueError("The 'haversine' metric needs 2 columns: latitude and longitude.")
        self._search = NormSearch(self._embed(X), Norm())

    def _embed(self, X: Matrix) -> Array:
        latitude, longitude = _dense(X).T
        ring = np.cos(latitude)
        return np.stack([ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)]).T

    def answer(self, question: Question, Q: Matrix) -> Answer:
        if isinstance(question, Nearest):
            chords, rows = self._search.answer(question, self._embed(Q))
            return _arcs(chords), rows
        reach = 2 * np.sin(np.minimum(question.radii, np.pi) / 2) * (1 + 1e-9)
        wider = Within(reach, question.by_distance)
        chords, rows, starts = self._search.answer(wider, self._embed(Q))
        arcs = _arcs(chords)
        return keep_where(arcs <= np.repeat(question.radii, np.diff(starts)), (arcs, rows, starts))


def _arcs(chords: Array) -> Array:
    return 2 * np.arcsin(np.minimum(chords / 2, 1))


def _dense(X: Matrix) -> Array:
    """A finite, C-ordered float64 copy."""
    require_finite(X)
    return np.array(X.toarray() if sp.issparse(X) else X, np.float64, order="C")


def _whitening(matrix: Array, name: str) -> Array:
    """W such that W.T @ W is VI, or the inverse of V."""
    units = np.sqrt(np.abs(matrix.diagonal()))
    units[units == 0] = 1
    with serial_blas:
        values, vectors = scipy.linalg.eigh((matrix + matrix.T) / 2 / units / units[:, None])
    noise = len(values) * np.finfo(np.float64).eps * abs(values[-1])
    if name == "VI" and values[0] >= -noise:
        return np.sqrt(values.clip(0))[:, None] * vectors.T * units
    if values[0] > noise:
        return vectors.T / np.sqrt(values)[:, None] / units
    raise ValueError(f"{name} must be positive definite.")
