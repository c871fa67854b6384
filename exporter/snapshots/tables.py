"""The three ways from a key to a row: the key is stored with it, is its number, or is mapped to its number."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvexport.backends.errors import BadObjectError
from kvexport.core import lookup
from kvexport.dtypes import Array, KeyType
from kvexport.errors import EntryError, RequestError
from kvexport.format.codes import find, integer_keys, key_codes
from kvexport.format.manifest import KeyMap
from kvexport.format.records import batches_of
from kvexport.lazy import lazy
from kvexport.snapshots.info import TableInfo, mapped_info, table_info
from kvexport.tables import tensors
from kvexport.tables.stored import Source, StoredEntry

Scan = Iterator[tuple[Array, Array]]  # Batches of keys and their rows.
Erased = Callable[[Array], Array]  # It tells which codes are those of erased keys.


class Table:
    """A keyed table, and what the other kinds have in common with it. `stored` is the entry that has the rows."""

    is_compiled = True

    def __init__(self, stored: StoredEntry, source: Source, erased: Erased | None = None) -> None:
        self.name, self.stored, self.source, self._erased = stored.name, stored, source, erased
        self.key_type: KeyType = stored.form.key_type or "int64"
        # Whether the core's rows are the answer as they are.
        self.is_direct = stored.form.exact or stored.form.dtype == "float32"

    @lazy
    def info(self) -> TableInfo:
        return table_info(self.name, self.stored.entry)

    @lazy
    def compiled(self) -> lookup.Table:
        form, hidden = self.stored.form, self.hidden if self._erased else None
        return lookup.Table(form.element, form.width, form.decoder, hidden=hidden, **self._way())

    def hidden(self, keys: Array) -> Array:
        """Which keys are erased, although this version may still hold them."""
        return self._erased(key_codes(keys)) if self._erased else np.zeros(len(keys), bool)

    def read(self, keys: Array, *, default: bool = False) -> tuple[Array, Array]:
        """Alone. With `default`, an unknown key gets the fallback's row or the default vector."""
        try:
            vectors, found = lookup.look_up([(self.compiled, keys, default)], self.stored.shelf.fetch)[0]
        except BadObjectError as error:
            raise self._own(self.stored.named(error)) from error
        except EntryError as error:
            raise self._own(error) from error.__cause__
        return (vectors if self.is_direct and not default else self.finish(vectors, found, default=default)), found

    def finish(self, vectors: Array, found: Array, *, default: bool) -> Array:
        """The core's rows in the table's own type, with the default vector for the keys that were not found."""
        vectors = vectors if self.is_direct else self.stored.form.from_float32(vectors)
        if default:
            if self.stored.entry.default is None:
                raise RequestError(
                    f"the table {self.stored.name!r} has no default vector; export it with --default-vector, "
                    "or with --unknown-row if it has a key map"
                )
            vectors[~found] = np.frombuffer(self.stored.entry.default, vectors.dtype)
        return vectors

    def scan(self) -> Scan:
        for batch in filter(len, self.stored.checked_scan()):
            batch = batch[~self._erased(batch.codes)] if self._erased else batch
            keys = integer_keys(batch.codes, self.key_type) if batch.texts is None else batch.texts
            yield keys, self.stored.form.decode(batch.values)

    def _shown(self, keys: Array, rows: Array, found: Array) -> tuple[Array, Array]:
        shown = found & ~self.hidden(keys)
        return (keys, rows) if shown.all() else (keys[shown], rows[shown])

    def _way(self) -> dict[str, Any]:
        return {"keyed": self.source}

    def _own(self, error: EntryError) -> EntryError:
        if error.table == self.name:
            return error
        return type(error)(f"the table {self.name!r} cannot be read, since {error}", self.name)


class Matrix(Table):
    def scan(self) -> Scan:
        dim, done, blank = self.stored.form.shape[1], 0, np.frombuffer(self.stored.entry.blank, np.int64)
        for block in tensors.flat_blocks(self.stored):
            numbers, rows = np.arange(done, done := done + len(block) // dim), block.reshape(-1, dim)
            yield self._shown(numbers, rows, ~find(blank, numbers)[0])

    def _way(self) -> dict[str, Any]:
        form = self.stored.form
        return {"matrix": self.source, "rows": form.shape[0], "group": form.group, "blank": self.stored.entry.blank}


class OddMatrix(Matrix):
    """A matrix of strings, or with rows that are empty or larger than a record. NumPy cuts its rows from the tensor."""

    is_compiled = False

    def read(self, keys: Array, *, default: bool = False) -> tuple[Array, Array]:
        found = (keys.view(np.uint64) < self.stored.form.shape[0]) & ~self.hidden(keys)
        rows = tensors.read_odd_rows(self.stored, keys[found])
        vectors = np.full((len(keys), rows.shape[1]), b"" if rows.dtype.hasobject else 0, rows.dtype)
        vectors[found] = rows
        return self.finish(vectors, found, default=True) if default else vectors, found

    def scan(self) -> Scan:
        rows, dim = self.stored.form.shape
        for batch in batches_of(rows, dim * self.stored.form.element.itemsize):
            numbers = np.arange(batch.start, batch.stop)
            yield self._shown(numbers, *self.read(numbers))


class MappedTable(Table):
    """`added` has the rows of the ids that have none in the matrix."""

    def __init__(
        self,
        name: str,
        key_map: KeyMap,
        matrix: Matrix,
        vocabulary: Table | None,
        added: Table | None,
        erased: Erased | None,
    ) -> None:
        super().__init__(matrix.stored, matrix.source, erased)
        self.name, self.key_type = name, vocabulary.key_type if vocabulary else key_map.key_type
        self.key_map, self.matrix, self.vocabulary, self.added = key_map, matrix, vocabulary, added

    @lazy
    def info(self) -> TableInfo:
        vocabulary, added = (table.info if table else None for table in (self.vocabulary, self.added))
        return mapped_info(self.name, self.key_map, self.matrix.info, vocabulary, added)

    def finish(self, vectors: Array, found: Array, *, default: bool) -> Array:
        return super().finish(vectors, found, default=default and not self.key_map.fallback)

    def numbers(self, keys: Array) -> tuple[Array, Array]:
        """Each id's row of the matrix, and which ids have one."""
        if self.vocabulary:
            listed, found = self.vocabulary.read(keys)
            return listed[:, 0], found & ~self.hidden(keys)
        assert self.key_map.fallback
        return self.key_map.fallback.rows(keys), ~self.hidden(keys)

    def scan(self) -> Scan:
        """The matrix is read whole first, since only that can be checked against its digest."""
        if not self.vocabulary:
            raise RequestError(f"{self.name!r} hashes its ids, so they cannot be listed; scan {self.matrix.name!r}")
        for _ in self.stored.checked_scan():
            pass
        for ids, listed in self.vocabulary.scan():
            if (listed.view(np.uint64) >= self.stored.form.shape[0]).any():
                raise self.stored.damaged("its key map names a row that it does not have")
            for batch in batches_of(len(ids), self.stored.form.value_bytes):
                rows, found = self.matrix.read(listed[batch, 0])
                yield self._shown(ids[batch], rows, found)
        for ids, rows in self.added.scan() if self.added else ():
            yield self._shown(ids, rows, np.ones(len(ids), bool))

    def _way(self) -> dict[str, Any]:
        vocabulary, added = (table.source if table else None for table in (self.vocabulary, self.added))
        fallback = self.key_map.fallback.rows if self.key_map.fallback else None
        return {**self.matrix._way(), "vocabulary": vocabulary, "keyed": added, "fallback": fallback}
