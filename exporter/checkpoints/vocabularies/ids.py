"""Ids with their rows, and the vocabulary that they make."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvexport.checkpoints.checkpoint import KeyedRows, Stream, Table
from kvexport.dtypes import Array, KeyType
from kvexport.errors import CheckpointError


class IdRows(NamedTuple):
    ids: Array  # Integers, or objects that are `bytes`.
    rows: Array  # int64

    @classmethod
    def of(cls, ids: Sequence[bytes], rows: Sequence[int] | Array) -> "IdRows":
        return cls(np.fromiter(ids, object, len(ids)), np.asarray(rows, np.int64))


@dataclass(frozen=True)
class Ids:
    """A source of ids, which can be read again and again, a block at a time."""

    origin: str  # For messages.
    read: Callable[[], Iterator[IdRows]]


class Vocabulary(NamedTuple):
    """Ids that were read through once, to learn what must be known before they are stored."""

    ids: Ids
    key_type: KeyType
    size: int
    length: int  # The rows that a matrix needs for these ids.

    @classmethod
    def of(cls, ids: Ids, key_type: KeyType) -> "Vocabulary":
        size = length = 0
        for _, rows in ids.read():
            if rows.min(initial=0) < 0:
                raise CheckpointError(f"{ids.origin} gives an id the row {rows.min()}, but rows count from 0")
            size, length = size + len(rows), max(length, int(rows.max(initial=-1)) + 1)
        return cls(ids, key_type, size, length)

    def table(self, name: str) -> Table:
        """The name only tells it from the checkpoint's other vocabularies."""

        def read() -> Iterator[KeyedRows]:
            for keys, rows in self.ids.read():
                if len(keys):
                    typed = keys if self.key_type == "string" else keys.astype(self.key_type)
                    yield KeyedRows(typed, rows.reshape(-1, 1))

        return Table(name, np.dtype(np.int64), 1, self.key_type, [Stream(self.size, read)])
