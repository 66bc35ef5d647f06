"""Exact neighbour search."""

from fastml._solvers.neighbors.metrics import METRICS, search_for
from fastml._solvers.neighbors.questions import Nearest, Search, Within, keep_where

__all__ = ["METRICS", "Nearest", "Search", "Within", "keep_where", "search_for"]
