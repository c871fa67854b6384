"""What a user's calls on a DBWriter mean, given its base and its earlier calls. They end up in its stager."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from kvexport.dtypes import Array, KeyType, dtype_named, is_float, name_of
from kvexport.erasure.hashes import Erasures
from kvexport.erasure.reach import Reach
from kvexport.errors import NotFoundError
from kvexport.format.codes import key_codes, numbered_codes
from kvexport.format.manifest import KeyMap, Manifest, vocabulary_name
from kvexport.format.records import Records, batches_of
from kvexport.keys import Keys, as_keys, as_sequence, guess_key_type
from kvexport.options import checked
from kvexport.snapshots.snapshot import Snapshot
from kvexport.tables.stored import StoredEntry
from kvexport.versions.model import Model
from kvexport.wrappers import Names
from kvexport.writer.arrays import as_array
from kvexport.writer.key_maps import ChangedIds
from kvexport.writer.staging import Declared, Stager, row_values


def full_name(names: Names, name: str) -> str:
    """One that the base lacks is new, unless it only lacks the wrapper's words that tell several of its names apart."""
    if name not in names and (meant := names.meanings(name)):
        raise ValueError(f"it could mean {' or '.join(map(repr, sorted(meant)))}; give the whole name")
    return names.get(name, name)


class Calls:
    """Each method takes an entry's full name, and raises a ValueError that leaves the name out."""

    def __init__(self, model: Model, stager: Stager, base: Manifest, erasures: Erasures, *, is_delta: bool) -> None:
        self._model, self._stager, self._base, self._is_delta = model, stager, base, is_delta
        self._changed_ids, self._erased_ids = ChangedIds(), Reach(erasures, base).mapped
        self._key_maps_over = base.key_maps_over()

    def add_slice(
        self, name: str, shape: Sequence[int], start: Sequence[int], values: Array, table: bool | None
    ) -> None:
        shape, start = tuple(map(operator.index, shape)), tuple(map(operator.index, start))
        if name in self._base.entries and not self._is_delta:
            raise ValueError("it was given whole, so this slice overlaps another; give each element once")
        if (known := self.known(name)) and known.key_type:
            raise ValueError(f"it is {known}, so it takes add_rows")
        if min(shape, default=0) < 0:
            raise ValueError(f"{list(shape)} is not a shape")
        self._stager.add_slice(name, shape, start, values, checked("table", table, bool))

    def add_rows(self, name: str, keys: Keys, vectors: Any, *, by_row: bool = False) -> None:
        """With `by_row`, the keys are row numbers even where the name takes ids."""
        keys, rows = as_sequence(keys), as_array(vectors)
        if (key_map := self._key_map(name)) and by_row:
            name = key_map.matrix
        elif key_map:
            if (drop := self._erased_ids.get(name)) and len(keys) == len(rows):  # Erased ids have no rows to write.
                keys = as_keys(keys, self.base_snapshot.table_info(name).key_type)
                kept = ~drop.has(key_codes(keys))
                keys, rows = keys[kept], rows[kept]
            if key_map.added and len(keys) == len(rows):
                keys, rows = self._after_added(name, key_map.added, keys, rows, typed=hasattr(vectors, "dtype"))
            name, keys = key_map.matrix, self._row_numbers(name, key_map, keys)
        known = self.known(name)
        if by_row and (known is None or known.key_type):
            raise ValueError("it is no matrix, so its rows have no numbers")
        if not len(keys) and rows.ndim < 2:
            return
        rows = rows[:, None] if rows.ndim == 1 else rows
        if rows.ndim != 2 or len(rows) != len(keys) or rows.dtype.hasobject:
            raise ValueError(f"{len(keys)} keys need as many rows of numbers, not the shape {list(rows.shape)}")
        if known and not hasattr(vectors, "dtype") and is_float(dtype_named(known.dtype)):
            with np.errstate(over="raise"):
                rows = rows.astype(dtype_named(known.dtype))  # Python's own numbers have no dtype to keep.
        if known and not known.key_type:
            self._add_matrix_rows(name, known, as_keys(keys, "int64"), rows)
            return
        key_type = known.key_type if known and known.key_type and not known.keyless else guess_key_type(keys)
        if known:
            self._stager.part.declare(name, known)
        for batch in list(batches_of(len(rows), rows.shape[1] * rows.itemsize)) or [slice(0)]:
            self._stager.add_rows(name, key_type, as_keys(keys[batch], key_type), rows[batch].copy())

    def add_keys(self, name: str, ids: Keys, rows: Keys | None) -> None:
        ids, part = as_sequence(ids), self._stager.part
        numbers = np.arange(len(ids)) if rows is None else as_keys(rows, "int64").copy()
        if len(numbers) != len(ids):
            raise ValueError(f"{len(ids)} ids need as many rows, not {len(numbers)}")
        if numbers.min(initial=0) < 0:
            raise ValueError(f"the row {numbers.min()} is out of range")
        vocabulary, earlier = self._own_vocabulary(name)
        key_type = guess_key_type(ids) if rows is None or not earlier else earlier
        if rows is None:  # A fallback is a rule for ids of one type.
            fallback = part.key_maps[name].fallback if key_type == earlier else None
            part.key_maps[name] = replace(part.key_maps[name], fallback=fallback, origin="", added=None)
        keyless = not len(ids) and not earlier
        part.declare(vocabulary, Declared("int64", (1,), key_type, False, keyless=keyless, every_row=rows is None))
        for batch in batches_of(len(ids), numbers.itemsize):
            keys = as_keys(ids[batch], key_type).copy()
            self._stager.add_rows(vocabulary, key_type, keys, numbers[batch, None])
            if self._is_delta:
                self._changed_ids.note(name, keys, numbers[batch])
            if added := part.key_maps[name].added:
                self.delete_rows(added, keys)

    def delete_rows(self, name: str, keys: Keys) -> None:
        if not self._is_delta:
            raise ValueError("rows can be deleted only in a delta, such as store.writer(model, base='live')")
        if self._key_map(name):  # The ids go, and their rows stay.
            table, (name, key_type) = name, self._own_vocabulary(name)
            keys = as_keys(keys, key_type or "int64")
            self._stager.part.declare(name, Declared("int64", (1,), key_type or "int64", table=False))
            self._changed_ids.note(table, keys, None)
            if added := self._stager.part.key_maps[table].added:
                self.delete_rows(added, keys)
        known = self.known(name)
        if known is None:
            raise NotFoundError(f"the base version has no table {name!r} to delete rows from", "table")
        if known.key_type is None:
            raise ValueError("it is a dense tensor, whose rows can be overwritten but not deleted")
        gone = as_keys(keys, known.key_type)
        row_bytes = known.shape[0] * dtype_named(known.dtype).itemsize
        self._stager.part.declare(name, known)
        for batch in batches_of(len(gone), row_bytes):
            texts = gone[batch] if known.key_type == "string" else None
            self._stager.add_records(name, Records.tombstones(key_codes(gone[batch]), row_bytes, texts))

    def taking_ids(self, name: str) -> str:
        """A matrix whose ids lie under another name stands for that key map."""
        key_map, *others = self._key_maps_over.get(name, [name])
        if others:
            raise ValueError(f"it has several kinds of ids; write to {' or '.join(map(repr, [key_map, *others]))}")
        return key_map

    def known(self, name: str) -> Declared | None:
        """What the entry is so far, from this writer or else from its base."""
        if name in self._stager.part.entries:
            return self._stager.part.entries[name].declared
        entry = self._base.entries.get(name)
        return Declared.of(entry) if entry else None

    def _key_map(self, name: str) -> KeyMap | None:
        return self._stager.part.key_maps.get(name) or self._base.key_maps.get(name)

    def _own_vocabulary(self, name: str) -> tuple[str, KeyType | None]:
        """Readies a table's ids for a change. Gives their entry's name, and their type if they have one yet."""
        own = vocabulary_name(name)
        key_map = self._key_map(name) or KeyMap(name, own)
        if key_map.vocabulary is None:
            raise ValueError("it hashes its ids, so it has no list of them")
        self._stager.part.key_maps[name] = replace(key_map, vocabulary=own)
        if staged := self._stager.part.entries.get(own):
            return own, None if staged.declared.keyless else staged.declared.key_type
        stored = self._base.entries.get(key_map.vocabulary)
        return own, stored.form.key_type if stored else None

    def _after_added(self, name: str, added: str, ids: Keys, rows: Array, *, typed: bool) -> tuple[Array, Array]:
        """Writes the ids that a stream added without a row of the matrix, and gives the others with their vectors."""
        entry = self._base.entries[added]
        ids = as_keys(ids, entry.form.key_type or "int64")
        rows = rows if typed or not is_float(entry.form.element) else rows.astype(entry.form.element)
        is_added = StoredEntry(self._model.shelf, added, entry).fetch(key_codes(ids))[1]
        is_added &= ~self._changed_ids.has(name, ids)
        if is_added.any():
            self.add_rows(added, ids[is_added], rows[is_added])
        return ids[~is_added], rows[~is_added]

    def _row_numbers(self, name: str, key_map: KeyMap, ids: Keys) -> Array:
        """The rows that these ids have by now."""
        if key_map.matrix not in self._base.entries:
            raise ValueError("rows go by id only in a delta; give a new matrix with add or add_slice")
        if name not in self._stager.part.key_maps:
            return self.base_snapshot.row_numbers(name, ids)
        declared = self._stager.part.entries[vocabulary_name(name)].declared
        joined = name in self._base.key_maps and not declared.every_row
        in_base = (lambda others: self.base_snapshot.row_numbers(name, others)) if joined else None
        return self._changed_ids.row_numbers(name, as_keys(ids, declared.key_type or "int64"), in_base)

    @cached_property
    def base_snapshot(self) -> Snapshot:
        return Snapshot.of(self._model, 0, self._base)

    def _add_matrix_rows(self, name: str, known: Declared, numbers: Array, rows: Array) -> None:
        base = self._base.entries.get(name) if self._is_delta else None
        if (
            base is None
            or len(known.shape) != 2
            or (name_of(rows.dtype), rows.shape[1]) != (known.dtype, known.shape[1])
        ):
            raise ValueError(f"it is {known}, so it cannot take {name_of(rows.dtype)} rows of width {rows.shape[1]}")
        if len(outside := numbers[numbers.view(np.uint64) >= known.shape[0]]):
            raise ValueError(f"it is {known}, which has no row {outside[0]}")
        if base.table:
            codes = numbered_codes(numbers, base.form.records)
            self._stager.part.declare(name, known)
            self._stager.add_records(name, Records(codes, row_values(name, rows.copy())))
        else:
            for number, row in zip(numbers.tolist(), rows, strict=True):
                self._stager.add_slice(name, known.shape, (number, 0), row[None])
