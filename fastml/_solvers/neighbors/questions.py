"""The two things that a search can be asked, and the form of their answers."""

from typing import NamedTuple, Protocol

import numpy as np

from fastml._data.rows import stack
from fastml._ext.neighbor_route import Route
from fastml._typing import Array, Matrix

Answer = tuple[Array, ...]


class Nearest(NamedTuple):
    """Answered by distances and rows, each of shape (n_queries, k), the nearest first."""

    k: int

    def put_to(self, route: Route, Q: Matrix, squares: Array | None = None) -> Answer:
        return route.nearest(Q, squares, self.k)

    def share_measured(self, route: Route, Q: Matrix, squares: Array | None) -> float:
        return route.share_measured(Q, squares, self.k)

    def about(self, queries: slice | Array) -> "Nearest":
        return self

    def join(self, answers: list[Answer]) -> Answer:
        return stack(answers)


class Within(NamedTuple):
    """Answered by distances, rows and each query's start in them, as in a CSR matrix."""

    radii: Array  # one for each query
    by_distance: bool  # else each query's neighbours are ordered by row

    def put_to(self, route: Route, Q: Matrix, squares: Array | None = None) -> Answer:
        return route.within(Q, squares, self.radii, self.by_distance)

    def share_measured(self, route: Route, Q: Matrix, squares: Array | None) -> float:
        return route.share_measured(Q, squares, 0, self.radii)

    def about(self, queries: slice | Array) -> "Within":
        return Within(self.radii[queries], self.by_distance)

    def join(self, answers: list[Answer]) -> Answer:
        counts = np.concatenate([[0], *(np.diff(answer[2]) for answer in answers)])
        return *stack([answer[:2] for answer in answers]), np.cumsum(counts)


Question = Nearest | Within


class Search(Protocol):
    """Fixed rows under one metric. Equal distances always go to the lower row."""

    def answer(self, question: Question, Q: Matrix) -> Answer: ...


def keep_where(keep: Array, answer: Answer) -> Answer:
    """The chosen entries of an answer to `Within`."""
    distances, rows, starts = answer
    return distances[keep], rows[keep], starts - np.searchsorted(np.flatnonzero(~keep), starts)
