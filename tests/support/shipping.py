"""A feeder that treats passes as a cluster does, without starting one."""

import functools
import itertools
import operator
import pickle
from contextlib import contextmanager
from unittest import mock

import numpy as np

from fastml._data.rows import Rows, stack


def shipped(value):
    return pickle.loads(pickle.dumps(value))


class ShippingRows(Rows):
    """Uneven blocks. Functions, arguments, blocks and summaries are pickled; scratch is lost."""

    def __init__(self, blocks):
        self.blocks = blocks
        self._describe(blocks[0])
        self.n_rows = sum(block.n_rows for block in blocks)

    @classmethod
    def split(cls, block):
        cuts = np.unique([0, 1, block.n_rows // 3, block.n_rows // 2, block.n_rows]).tolist()
        return cls([block.select(slice(a, b), start=a) for a, b in itertools.pairwise(cuts)])

    def _each(self, function, args):
        return [shipped(shipped(function)(shipped(b), *shipped(args))) for b in self.blocks]

    def reduce(self, summarise, *args, merge=operator.add):
        return functools.reduce(shipped(merge), self._each(summarise, args))

    def map(self, compute, *args):
        return stack(self._each(compute, args))

    def derive(self, change, *args):
        return ShippingRows(self._each(change, args))


@contextmanager
def shipping():
    """Inside this, every fit gets its data through ShippingRows."""
    with mock.patch("fastml._data.ingest.MemoryRows", ShippingRows.split):
        yield
