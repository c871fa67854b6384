"""What the store lacks of a table in training."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np
import torch

from kvexport.dtypes import Array
from kvexport.snapshots.snapshot import Snapshot
from kvexport.torch.arrays import as_array
from kvexport.torch.entries import takes_ids
from kvexport.torch.gradients import TouchedRows
from kvexport.torch.owners import NO_ROWS, Change, Owners
from kvexport.torch.weights import Weight

SWEPT_ROWS = 4096
MAX_WHOLE_TABLE_BYTES = 64 << 20
_BLOCK_BYTES = 4 << 20


class TableChanges:
    """It keeps a hash of each row as it was last handed over.

    A step looks at the rows that it or the last one touched, and at the next few in turn. A **stray** is a row that
    changed without a gradient or a new owner. One shows that there may be more, and then every row is looked at.
    """

    def __init__(self, weight: Weight, owners: Owners) -> None:
        self._weight, self.owners, self._touched = weight, owners, TouchedRows(weight)
        self._hashes = np.zeros(0, np.uint64)
        self._last_touched, self._next_swept = NO_ROWS, 0
        self._strays = 0  # Since the last look at every row began.
        self._steps_with_strays = 0  # In a row, among those that looked at every row because of them.
        self.is_all_seen = True  # The last look was at every row.

    def against(self, snapshot: Snapshot, weight: Weight) -> Iterator[Change]:
        """Give all that differs from a version."""
        self._follow_replacement(weight)
        rows, info = len(weight.tensor), self.owners.info
        changes, renamed = self.owners.begin(rows, snapshot)
        yield from changes
        self._hashes, self._strays, self.is_all_seen = np.zeros(rows, np.uint64), 0, True
        if not takes_ids(info) and (stored_rows := snapshot.tensors[info.name].shape[0]) != rows:
            yield from self._grown(stored_rows)
            return
        old, new = [], []
        for numbers in self._blocks(np.arange(rows)):
            numbers = numbers[self.owners.are_served(numbers)]
            values = self._values(numbers)
            self._hashes[numbers] = _hashes(values)
            differ, stored = self.owners.differ(numbers, values, snapshot)
            old.append(_hashes(stored[differ]))
            new.append(self._hashes[numbers[differ]])
            differ |= np.isin(numbers, renamed)
            yield from self.owners.add_rows(numbers[differ], values[differ])
        self._check_numbering(old, new)

    def since_last(self, weight: Weight, *, whole: bool, chase_strays: bool) -> Iterator[Change]:
        """Give what has changed since the last call. With `whole`, every row is looked at."""
        rows, before = len(weight.tensor), len(self._hashes)
        is_new = self._follow_replacement(weight) or rows != before
        touched, last = self._touched.take(), self._last_touched
        self._last_touched = touched
        if rows != before and not takes_ids(self.owners.info):
            yield from self._grown(before)
            return
        if rows != before:
            self._hashes = np.concatenate([self._hashes[:rows], np.zeros(max(0, rows - before), np.uint64)])
        self.is_all_seen = whole or is_new or rows <= SWEPT_ROWS
        if self.is_all_seen:
            yield from self._look(np.arange(rows), touched)
            self._strays = 0
            return
        swept = np.arange(self._next_swept, self._next_swept + SWEPT_ROWS) % rows
        self._next_swept = int(swept[-1]) + 1
        recent = np.union1d(touched, last)
        yield from self._look(np.concatenate([recent, swept[~np.isin(swept, recent)]]), touched)
        if chase_strays and (self._strays or self._steps_with_strays):
            self._check_size()
            yield from self._look(np.arange(rows), touched)
            self._steps_with_strays = self._steps_with_strays + 1 if self._strays else 0
            self._strays, self.is_all_seen = 0, True

    def lost(self) -> Iterator[Change]:
        """Give again the rows whose ids went with another table's."""
        if len(numbers := self.owners.take_lost()):
            yield from self.owners.add_rows(numbers, self._values(numbers))

    def close(self) -> None:
        self._touched.close()

    def _look(self, looked_at: Array, touched: Array) -> Iterator[Change]:
        changes, renamed = self.owners.follow(looked_at, len(self._hashes))
        yield from changes
        old, new = [], []
        for numbers in self._blocks(np.union1d(looked_at, renamed) if len(renamed) else looked_at):
            numbers = numbers[self.owners.are_served(numbers)]
            values, before = self._values(numbers), self._hashes[numbers]
            self._hashes[numbers] = now = _hashes(values)
            has_moved, is_renamed = now != before, np.isin(numbers, renamed)
            self._strays += int(np.isin(numbers[has_moved & ~is_renamed], touched, invert=True).sum())
            old.append(before[has_moved])
            new.append(now[has_moved])
            yield from self.owners.add_rows(numbers[has_moved | is_renamed], values[has_moved | is_renamed])
        self._check_numbering(old, new)

    def _follow_replacement(self, weight: Weight) -> bool:
        if weight.tensor is self._weight.tensor and weight.layers == self._weight.layers:
            return False
        self._touched.close()
        self._weight, self._touched = weight, TouchedRows(weight)
        return True

    def _grown(self, stored_rows: int) -> Iterator[Change]:
        """A matrix without ids grows by being written whole."""
        if (rows := len(self._weight.tensor)) < stored_rows:
            raise ValueError(f"{self._weight.name!r} has {rows} rows, but {stored_rows} in the store; export the model")
        values = self._values(np.arange(rows))
        self._hashes, self.is_all_seen = (
            np.concatenate([_hashes(values[some]) for some in self._blocks(np.arange(rows))]),
            True,
        )
        yield from (partial(self.owners.stream.add, name, values) for name in self.owners.names)

    def _values(self, numbers: Array) -> Array:
        table = self._weight.tensor.detach()
        return as_array(table.index_select(0, torch.from_numpy(numbers).to(table.device)), self.owners.info.dtype)

    def _blocks(self, numbers: Array) -> list[Array]:
        row_bytes = self._weight.tensor.shape[1] * self._weight.tensor.itemsize
        return np.array_split(numbers, 1 + len(numbers) * row_bytes // _BLOCK_BYTES)

    def _check_numbering(self, old: list[Array], new: list[Array]) -> None:
        """A row that holds just what another held was renumbered. Vectors that repeat, as zeros do, say nothing."""
        if self.owners.has_fixed_ids and np.isin(_single(old), _single(new)).any():
            raise ValueError(
                f"rows of {self._weight.name!r} have changed places, so they no longer belong to the ids that the "
                "store has for them; give the trainer's as ids=, with resync=True"
            )

    def _check_size(self) -> None:
        if self._strays and self._steps_with_strays and self._weight.tensor.nbytes > MAX_WHOLE_TABLE_BYTES:
            raise ValueError(
                f"training keeps moving rows of {self._weight.name!r} that had no gradient, as Adam, momentum and "
                f"weight decay do, and a table of over {MAX_WHOLE_TABLE_BYTES >> 20} MiB is too large to stream at "
                "each step. Pass resync_every=N to send them every N steps, or give it plain SGD, Adagrad or SparseAdam"
            )


def _hashes(values: Array) -> Array:
    """Two rows that differ have the same one with a chance of 1 in 2**32 at worst."""
    words = np.ascontiguousarray(values).view(f"u{min(values.itemsize, 4)}")
    hashes: Array = np.einsum("ij,j->i", words, _factors(words.shape[1]))
    return hashes


@lru_cache
def _factors(count: int) -> Array:
    return np.random.default_rng(0).integers(1 << 64, size=count, dtype=np.uint64)


def _single(blocks: list[Array]) -> Array:
    hashes, counts = np.unique(np.concatenate(blocks), return_counts=True)
    single: Array = hashes[(counts == 1) & (hashes != 0)]
    return single
