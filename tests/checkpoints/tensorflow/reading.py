"""Reads a checkpoint whole, as the writer would, but holding it in memory."""

import shutil
from pathlib import Path

import numpy as np

from kvexport.checkpoints.checkpoint import Table
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.registry import open_checkpoint
from tests.checkpoints.loading import said

CORPUS = Path(__file__).parents[2] / "corpus"
CASES = sorted(case for kind in ("tf*", "deeprec*") for case in CORPUS.glob(kind))


class Read:
    def __init__(self, source, *, ranges=None, **options):
        """With `ranges`, streams that allow it are read that many rows at a time, as workers read them."""
        self.checkpoint = open_checkpoint(source, ReadOptions(**options))
        self.entries = {entry.name: entry for entry in self.checkpoint.entries}
        self.said = said(self.checkpoint)
        self.ranges = ranges

    def __getitem__(self, name):
        return values_of(self.entries[name], self.ranges)

    def everything(self):
        return {name: self[name] for name in self.entries}

    @property
    def optimizer_state(self):
        return {name for name, entry in self.entries.items() if entry.optimizer}


def values_of(entry, ranges=None):
    """A tensor as an array; a table as a dict of rows."""
    return _table(entry, ranges) if isinstance(entry, Table) else _tensor(entry, ranges)


def rows(*firsts, dim=2):
    """A row for each number, filled with it."""
    return np.repeat(np.array(firsts, np.float32), dim).reshape(-1, dim)


def firsts(table):
    return {key: row[0].item() for key, row in table.items()}


def _blocks(stream, ranges):
    if ranges and stream.read_range:
        for start in range(0, stream.rows, ranges):
            yield from stream.read_range(start, min(start + ranges, stream.rows))
        if stream.check:
            stream.check()
    else:
        yield from stream.read()


def _tensor(entry, ranges):
    tensor, written = np.zeros(entry.shape, entry.dtype), np.zeros(entry.shape, np.uint8)
    for stream in entry.streams:
        for start, values in _blocks(stream, ranges):
            assert values.dtype == entry.dtype
            box = (*(slice(low, low + size) for low, size in zip(start, values.shape, strict=True)), ...)
            tensor[box] = values
            written[box] += 1
    assert (written == 1).all()
    return tensor


def _table(entry, ranges):
    table = {}
    for stream in entry.streams:
        own = {}
        for keys, vectors in _blocks(stream, ranges):
            assert keys.dtype.name == entry.key_type.replace("string", "object")
            assert (vectors.dtype, vectors.shape) == (entry.dtype, (len(keys), entry.dim))
            for key, vector in zip(keys.tolist(), vectors, strict=True):
                if key in own and not stream.keep:
                    raise RepeatedKeyError(key)
                if key not in own or stream.keep == "last":
                    own[key] = vector
        if own.keys() & table.keys():
            raise RepeatedKeyError(own.keys() & table.keys())
        table |= own
    return table


class RepeatedKeyError(Exception):
    """What the writer would refuse."""


def copy_of(case, directory):
    return Path(shutil.copytree(CORPUS / case / "model", directory / "model"))


def flip(path, position):
    data = bytearray(Path(path).read_bytes())
    data[position] ^= 1
    Path(path).write_bytes(data)
