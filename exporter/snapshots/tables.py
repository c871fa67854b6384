"""The three ways from a key to a row: the key is stored with it, is its number, or is mapped to its number."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from kvexport.dtypes import Array, KeyType
from kvexport.errors import EntryError, RequestError
from kvexport.format.codes import integer_keys, key_codes
from kvexport.format.manifest import KeyMap, Manifest
from kvexport.format.records import batches_of
from kvexport.lazy import lazy
from kvexport.snapshots.info import TableInfo, mapped_info, table_info
from kvexport.tables import tensors
from kvexport.tables.reads import Read, perform
from kvexport.tables.stored import Lookups, StoredEntry

Scan = Iterator[tuple[Array, Array]]  # Batches of keys and their rows.


class _OneEntry:
    def __init__(self, stored: StoredEntry, lookups: Lookups) -> None:
        self.stored = stored
        self.key_type: KeyType = stored.form.key_type or "int64"
        self._lookups = lookups

    @lazy
    def info(self) -> TableInfo:
        return table_info(self.stored.name, self.stored.entry)

    def fill(self, vectors: Array, found: Array) -> None:
        """Put the default vector where a key was not found."""
        if self.stored.entry.default is None:
            raise RequestError(
                f"the table {self.stored.name!r} has no default vector; export it with --default-vector, "
                "or with --unknown-row if it has a key map"
            )
        vectors[~found] = np.frombuffer(self.stored.entry.default, vectors.dtype)


class KeyedTable(_OneEntry):
    def read(self, keys: Array, *, default: bool = False) -> Read[tuple[Array, Array]]:
        values, found = yield from self._lookups.read(key_codes(keys))
        vectors = self.stored.form.decode(values)
        if default:
            self.fill(vectors, found)
        return vectors, found

    def scan(self) -> Scan:
        for batch in filter(len, self.stored.checked_scan()):
            keys = integer_keys(batch.codes, self.key_type) if batch.texts is None else batch.texts
            yield keys, self.stored.form.decode(batch.values)


class Matrix(_OneEntry):
    def read(self, keys: Array, *, default: bool = False) -> Read[tuple[Array, Array]]:
        form = self.stored.form
        found = keys.view(np.uint64) < form.shape[0]  # A negative key wraps to a huge one.
        if tensors.has_whole_rows(form):
            vectors = yield from tensors.read_rows(self._lookups, keys[found])
        else:
            vectors = tensors.read_odd_rows(self.stored, keys[found])
        if len(vectors) < len(keys):
            rows, nothing = vectors, b"" if vectors.dtype.hasobject else 0
            vectors = np.full((len(keys), rows.shape[1]), nothing, rows.dtype)
            vectors[found] = rows
        if default:
            self.fill(vectors, found)
        return vectors, found

    def scan(self) -> Scan:
        rows, dim = self.stored.form.shape
        if not tensors.has_whole_rows(self.stored.form):
            for batch in batches_of(rows, dim * self.stored.form.element.itemsize):
                numbers = np.arange(batch.start, batch.stop)
                yield numbers, tensors.read_odd_rows(self.stored, numbers)
            return
        done = 0
        for block in tensors.flat_blocks(self.stored):
            yield np.arange(done, done + len(block) // dim), block.reshape(-1, dim)
            done += len(block) // dim


class MappedTable:
    def __init__(self, name: str, key_map: KeyMap, matrix: Matrix, vocabulary: KeyedTable | None) -> None:
        self.key_type = vocabulary.key_type if vocabulary else key_map.key_type
        self.info = mapped_info(name, key_map, matrix.info, vocabulary.info if vocabulary else None)
        self._fallback, self.matrix, self._vocabulary = key_map.fallback, matrix, vocabulary

    def read(self, keys: Array, *, default: bool = False) -> Read[tuple[Array, Array]]:
        try:
            numbers, found = yield from self.numbers(keys, default=default)
            vectors = yield from self._rows(numbers, found | (default and self._fallback is not None))
        except EntryError as error:
            if error.table == (name := self.info.name):
                raise
            raise type(error)(f"the table {name!r} cannot be read, since {error}", name) from error
        if default and not self._fallback:
            self.matrix.fill(vectors, found)
        return vectors, found

    def numbers(self, keys: Array, *, default: bool) -> Read[tuple[Array, Array]]:
        """Gives each id's row number or -1, and which ids are known. With `default`, the others get the fallback."""
        if not self._vocabulary:
            assert self._fallback
            return self._fallback.rows(keys), np.ones(len(keys), bool)
        listed, found = yield from self._vocabulary.read(keys)
        numbers = listed[:, 0]
        if not found.all():
            numbers[~found] = self._fallback.rows(keys[~found]) if default and self._fallback else -1
        return numbers, found

    def scan(self) -> Scan:
        """The matrix is read whole first, since only that can be checked against its digest."""
        if not self._vocabulary:
            raise RequestError(
                f"{self.info.name!r} hashes its ids, so they cannot be listed; scan {self.info.matrix!r}"
            )
        stored = self.matrix.stored
        for _ in stored.checked_scan():
            pass
        for keys, listed in self._vocabulary.scan():
            for batch in batches_of(len(keys), stored.form.value_bytes):
                numbers = listed[batch, 0]
                yield keys[batch], perform(stored.shelf, self._rows(numbers, np.ones(len(numbers), bool)))

    def _rows(self, numbers: Array, named: Array) -> Read[Array]:
        vectors, present = yield from self.matrix.read(numbers)
        if (present != named).any():
            raise self.matrix.stored.damaged("its key map names a row that it does not have")
        return vectors


Table = KeyedTable | Matrix | MappedTable


def tables_of(
    manifest: Manifest, entries: Mapping[str, StoredEntry], lookups: Mapping[str, Lookups]
) -> dict[str, Table]:
    """Gives all that answers lookups, by full name. A key map under its matrix's name takes the matrix's place."""
    keyed = {name: KeyedTable(stored, lookups[name]) for name, stored in entries.items() if stored.form.key_type}
    matrices = {name: Matrix(stored, lookups[name]) for name, stored in entries.items() if len(stored.form.shape) == 2}
    for matrix in (matrices[key_map.matrix] for key_map in manifest.key_maps.values()):
        if matrix.info.short_name in manifest.key_maps:  # In a lookup, that name means the key map.
            matrix.info = replace(matrix.info, short_name=None)
    mapped = {
        name: MappedTable(name, key_map, matrices[key_map.matrix], keyed.get(key_map.vocabulary or ""))
        for name, key_map in manifest.key_maps.items()
    }
    return {**keyed, **matrices, **mapped}
