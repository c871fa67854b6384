"""The core without a store: runs from arrays, and entries from runs."""

import numpy as np

from kvexport.core.buffers import LayerError
from kvexport.core.lookup import look_up
from kvexport.core.runs import Memory
from kvexport.core.stacks import Stack
from kvexport.dtypes import raw_bytes


class Entry:
    def __init__(self, code_bytes, value_bytes, base, overlays=()):
        self.stack = Stack(code_bytes, value_bytes, base, list(overlays))

    def damaged(self, how):
        return LayerError(how)


def memory_run(codes, rows):
    order, width = codes.argsort(), rows.shape[1] * rows.itemsize
    return Memory(codes[order], raw_bytes(rows[order]), width)


def memory_entry(codes, rows):
    return Entry(codes.itemsize, rows.shape[1] * rows.itemsize, memory_run(codes, rows))


def rows_of(table, keys, default=False, fetch=None):
    return look_up([(table, np.asarray(keys), default)], fetch)[0]
