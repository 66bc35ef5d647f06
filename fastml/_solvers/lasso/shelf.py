"""Copies of the working set's dense columns, kept from one set to the next."""

import numpy as np

from fastml._ext.columns import aligned_empty, take_columns
from fastml._typing import Array

HEADROOM = 4  # memory that is never written costs nothing


class Shelf:
    """Picking columns out of rows is slow, so those that stay in the set stay where they are."""

    def __init__(self, X: Array, mean: Array, root_weights: Array, single: bool) -> None:
        self.X, self.mean, self.root_weights, self.single = X, mean, root_weights, single
        self.held, self.lines = np.zeros(0, np.intp), aligned_empty(0, len(X), single)

    def stock(self, chosen: Array) -> tuple[Array, Array]:
        """`chosen` in a new order, and those columns, centred and weighted, until the next call."""
        size, lines = len(chosen), self.lines
        wanted = np.zeros(self.X.shape[1], bool)
        wanted[chosen] = True
        staying = np.flatnonzero(wanted[self.held])
        wanted[self.held] = False
        in_place = staying[staying < size]
        if size > len(lines):
            self.lines = aligned_empty(min(HEADROOM * size, len(wanted)), len(self.X), self.single)
            in_place = staying[:0]
        moving, arriving = staying[len(in_place) :], np.flatnonzero(wanted)
        free = np.delete(np.arange(size), in_place)

        held = np.empty(size, np.intp)
        held[in_place], held[free] = self.held[in_place], np.r_[self.held[moving], arriving]
        self.lines[free[: len(moving)]] = lines[moving]
        if len(arriving):
            shift, places = self.mean[arriving], free[len(moving) :]
            take_columns(self.X, arriving, shift, self.root_weights, self.lines, places)
        self.held = held
        return held, self.lines[:size]
