"""Who owns each row of a table in training, and so under which keys the row is streamed and found."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kvexport.dtypes import Array
from kvexport.format.fallbacks import FixedRow
from kvexport.keys import as_keys, show_key
from kvexport.snapshots.info import TableInfo, TensorInfo
from kvexport.snapshots.snapshot import Snapshot
from kvexport.torch.arrays import is_stored_as
from kvexport.torch.entries import takes_ids
from kvexport.torch.weights import Weight

if TYPE_CHECKING:
    from kvexport.streams.stream import Stream

Change = partial[None]  # A call on the stream, which lacks only its step.
IdsOfRows = Callable[[Array], Any]

NO_ROWS = np.arange(0)


class Owners:
    """Rows go by number. If the matrix has ids, the stream knows them: they are those that it was exported with."""

    def __init__(self, stream: Stream, weight: Weight, infos: Sequence[TensorInfo]) -> None:
        self.stream, self.weight, self.info, self.names = stream, weight, infos[0], [info.name for info in infos]
        self.has_fixed_ids = takes_ids(self.info)
        self.sharers: list[Owners] = []  # An id that this table deletes leaves those too, as they have one list of ids.
        self._lost: set[Any] = set()

    def begin(self, rows: int, snapshot: Snapshot) -> tuple[list[Change], Array]:
        """Give what makes the store's ids the trainer's, and the rows that this gives new owners."""
        stored = snapshot.tensors.get(self.info.name)
        has_more_ids = any(one.added for one in snapshot.key_maps().values() if one.matrix == self.info.name)
        if self.has_fixed_ids and (not stored or stored.shape[0] != rows or has_more_ids):
            raise ValueError(
                f"the ids of {self.info.name!r} are no longer those of its rows; give the trainer's as ids="
            )
        return [], NO_ROWS

    def follow(self, numbers: Array, rows: int) -> tuple[list[Change], Array]:
        """The same for what has changed since the last call, at least among these rows."""
        return [], NO_ROWS

    def take_lost(self) -> Array:
        """Give the rows whose ids other tables have deleted, though they are still this one's."""
        return NO_ROWS

    def are_served(self, numbers: Array) -> Array:
        return np.ones(len(numbers), bool)

    def differ(self, numbers: Array, values: Array, snapshot: Snapshot) -> tuple[Array, Array]:
        """Give which of these rows are otherwise in the store, and how they are there. An erased one is not found."""
        stored, found = snapshot.lookup(self.info.name, numbers, by_row=True)
        differ = found & ~is_stored_as(values, stored, self.info)
        if not (found.all() or takes_ids(self.info)):  # A row stays blank after its erasure is lifted.
            differ[~found] = ~self.stream.erased(self.info.name, numbers[~found])
        return differ, stored

    def add_rows(self, numbers: Array, values: Array) -> Iterator[Change]:
        if len(numbers):
            yield from (partial(self.stream.add_rows, name, numbers, values, by_row=True) for name in self.names)

    def delete_rows(self, ids: Any) -> list[Change]:
        for other in self.sharers:
            other._lost.update(ids)
        return [partial(self.stream.delete_rows, name, ids) for name in self.names if len(ids)]


class TrainersIds(Owners):
    """Rows go by the ids that the trainer gives them. Only the fallback's and the padding row go by number."""

    def __init__(self, stream: Stream, weight: Weight, infos: Sequence[TensorInfo], ids_of_rows: IdsOfRows) -> None:
        super().__init__(stream, weight, infos)
        if not (isinstance(self.info, TableInfo) and takes_ids(self.info)) or weight.zero_collision:
            raise ValueError(f"ids has {weight.name!r}, which was not exported with keys=")
        self.has_fixed_ids, self._ids_of_rows, self._key_type = False, ids_of_rows, self.info.key_type

    def begin(self, rows: int, snapshot: Snapshot) -> tuple[list[Change], Array]:
        fallbacks = [one.fallback for one in snapshot.key_maps().values() if one.matrix == self.info.name]
        spare = [self.weight.padding_row, *(one.row for one in fallbacks if isinstance(one, FixedRow))]
        self._spare_rows = [row for row in spare if row is not None and fallbacks]
        self._ids = np.full(rows, None)
        self._row_of: dict[Any, int] = {}
        self.follow(np.arange(rows), rows)
        stored = (key for keys, _ in snapshot.scan(self.info.name) for key in keys.tolist())
        gone, parted = [key for key in stored if key not in self._row_of], self._leaving_shared_rows(snapshot)
        return self.delete_rows(gone + parted), np.array([self._row_of[key] for key in parted], np.int64)

    def follow(self, numbers: Array, rows: int) -> tuple[list[Change], Array]:
        left = self._ids[rows:].tolist()
        if rows != len(self._ids):
            self._ids = np.concatenate([self._ids[:rows], np.full(max(0, rows - len(self._ids)), None)])
        now = self._ask(numbers)
        changed = now != self._ids[numbers]
        if len(numbers) < rows and self._were_renumbered(now[changed], numbers):
            return self.follow(np.arange(rows), rows)
        numbers, now = numbers[changed], now[changed]
        left = [key for key in (*left, *self._ids[numbers]) if key is not None]
        for key in left:
            del self._row_of[key]
        self._ids[numbers] = now
        for key, row in zip(now.tolist(), numbers.tolist(), strict=True):
            if key is not None:
                self._give(key, row)
        return self.delete_rows([key for key in left if key not in self._row_of]), numbers

    def take_lost(self) -> Array:
        rows = np.array(sorted(self._row_of[key] for key in self._lost if key in self._row_of), np.int64)
        self._lost.clear()
        return rows[self._ask(rows) == self._ids[rows]] if len(rows) else rows

    def are_served(self, numbers: Array) -> Array:
        served: Array = self._are_owned(numbers) | np.isin(numbers, self._spare_rows)
        return served

    def differ(self, numbers: Array, values: Array, snapshot: Snapshot) -> tuple[Array, Array]:
        owned, differ, stored = self._are_owned(numbers), np.zeros(len(numbers), bool), np.zeros_like(values)
        keys = self._keys(numbers[owned])
        stored[owned], found = snapshot.lookup(self.info.name, keys)
        is_alike = found & is_stored_as(values[owned], stored[owned], self.info)
        differ[owned] = ~is_alike & ~self.stream.erased(self.info.name, keys)
        if not owned.all():
            differ[~owned], stored[~owned] = super().differ(numbers[~owned], values[~owned], snapshot)
        return differ, stored

    def add_rows(self, numbers: Array, values: Array) -> Iterator[Change]:
        owned = self._are_owned(numbers)
        for name in self.names if owned.any() else ():
            yield partial(self.stream.add_rows, name, self._keys(numbers[owned]), values[owned])
        yield from super().add_rows(numbers[~owned], values[~owned])

    def _leaving_shared_rows(self, snapshot: Snapshot) -> list[Any]:
        """Ids that now have a row of their own, but in the store one that they would write for others too."""
        names = [one.vocabulary for one in snapshot.key_maps().values() if one.matrix == self.info.name]
        batches = [batch for name in names if name for batch in snapshot.without_key_maps().scan(name)]
        used, users = np.unique(np.concatenate([NO_ROWS, *(rows[:, 0] for _, rows in batches)]), return_counts=True)
        shared, leaving = [*used[users > 1], *self._spare_rows], []
        for keys, rows in batches:
            some = np.isin(rows[:, 0], shared)
            pairs = zip(keys[some].tolist(), rows[some, 0].tolist(), strict=True)
            leaving += [key for key, row in pairs if self._row_of.get(key, row) != row]
        return leaving

    def _were_renumbered(self, ids: Array, looked_at: Array) -> bool:
        """Whether one of these came from another row that has a new id too. Then ids that seem gone may have moved."""
        former = np.array([self._row_of[key] for key in ids.tolist() if key in self._row_of], np.int64)
        former = former[~np.isin(former, looked_at)]
        return bool(len(former)) and any(key is not None for key in self._ask(former))

    def _are_owned(self, numbers: Array) -> Array:
        return np.asarray(self._ids[numbers] != np.array(None))

    def _keys(self, numbers: Array) -> Array:
        return as_keys(self._ids[numbers].tolist(), self._key_type)

    def _ask(self, numbers: Array) -> Array:
        given = self._ids_of_rows(numbers.copy())
        ids = np.array(given.tolist() if hasattr(given, "tolist") else list(given), object)
        if ids.shape != numbers.shape:
            raise ValueError(
                f"the ids of {self.weight.name!r} must be one for each of the {len(numbers)} rows asked for"
            )
        owned = ids != np.array(None)
        ids[owned] = as_keys(ids[owned].tolist(), self._key_type)
        return ids

    def _give(self, key: Any, row: int) -> None:
        """An id may have left a row that was not asked about yet."""
        if (former := self._row_of.get(key)) is not None:
            if self._ask(np.array([former]))[0] == key:
                raise ValueError(
                    f"the rows {former} and {row} of {self.weight.name!r} both have the id {show_key(key)}; "
                    "give None for a free row"
                )
            self._ids[former] = None
        self._row_of[key] = row


class ManagedIds(Owners):
    """Rows go by number, and the ids that a managed-collision module deals them to go into the key map."""

    def __init__(self, stream: Stream, weight: Weight, infos: Sequence[TensorInfo]) -> None:
        super().__init__(stream, weight, infos)
        assert weight.zero_collision
        self.has_fixed_ids, self._table = False, weight.zero_collision

    def begin(self, rows: int, snapshot: Snapshot) -> tuple[list[Change], Array]:
        name, (self._ids, self._empty) = self.info.name, self._table.ids_of_rows()
        keys = np.concatenate([NO_ROWS, *(keys for keys, _ in snapshot.scan(name))])
        stored = np.full(rows, self._empty)
        stored[snapshot.row_numbers(name, keys)] = keys
        return self._changes(np.where(self.stream.erased(name, self._ids) & (stored == self._empty), self._ids, stored))

    def follow(self, numbers: Array, rows: int) -> tuple[list[Change], Array]:
        before, (self._ids, _) = self._ids, self._table.ids_of_rows()
        return self._changes(before)

    def _changes(self, before: Array) -> tuple[list[Change], Array]:
        numbers = np.flatnonzero(before != self._ids)
        old, owned = before[numbers], numbers[self._ids[numbers] != self._empty]
        added = [partial(self.stream.add_keys, name, self._ids[owned], owned) for name in self.names if len(owned)]
        return self.delete_rows(old[old != self._empty]) + added, numbers
