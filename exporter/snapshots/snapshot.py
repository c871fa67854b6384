"""One version of a model, for reading. Only an erasure changes its answers, whatever else happens to the store."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
from msgspec.structs import replace

from kvexport.backends.warming import warm
from kvexport.dtypes import Array
from kvexport.erasure.hashes import Erasures
from kvexport.errors import EntryError, NotFoundError, RequestError, StoreError
from kvexport.format.envelope import STREAMS
from kvexport.format.manifest import KeyMap, Manifest
from kvexport.keys import Keys, as_keys
from kvexport.memory import LOCK
from kvexport.search.memory import SearchMemory
from kvexport.search.ranking import Best
from kvexport.snapshots import queries, searches
from kvexport.snapshots.contents import Contents
from kvexport.snapshots.info import TableInfo, TensorInfo
from kvexport.snapshots.pooling import Combiner
from kvexport.snapshots.queries import Ask, OnMissing, Query, Rows
from kvexport.snapshots.tables import MappedTable, Matrix
from kvexport.tables.opened import Opener
from kvexport.tables.stored import Source
from kvexport.tables.tensors import Index, flat_blocks, read_part
from kvexport.versions.model import Model

Result = TypeVar("Result")
Reopen = Callable[[], Contents]  # It gives the version's contents, by the manifest that the catalog has for it now.


class Snapshot:
    """Safe to share between threads. Once its version is pruned, it gives right rows or a StoreError."""

    def __init__(
        self,
        model: Model,
        version: int,
        contents: Contents,
        reopen: Reopen | None = None,
        memory: SearchMemory | None = None,
    ) -> None:
        self._memory = memory or SearchMemory()
        self.model, self.version = model.name, version
        self.has_streamed_rows = STREAMS in contents.manifest.requires()
        self._model, self._contents, self._reopen = model, contents, reopen

    @staticmethod
    def of(model: Model, version: int, manifest: Manifest, opener: Opener | None = None) -> Snapshot:
        entries = (opener or Opener()).open(model.shelf, replace(manifest, steps={}))
        return Snapshot(model, version, Contents(f"version {version} of {model.name!r}", manifest, entries, entries))

    def __repr__(self) -> str:
        return f"<Snapshot of {self.model!r}, version {self.version}>"

    @property
    def tables(self) -> Mapping[str, TableInfo]:
        return self._contents.tables

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return self._contents.tensors

    def hide(self, erasures: Erasures) -> None:
        """From now on lookups and scans leave these keys out. It is the one way in which a snapshot changes."""
        self._contents = self._contents.hiding(erasures)

    def key_maps(self) -> dict[str, KeyMap]:
        return dict(self._contents.manifest.key_maps)

    def key_maps_over(self, matrix: str) -> list[str]:
        return self._contents.key_maps_over(matrix)

    def blank_rows(self, entry: str) -> Array:
        """The rows of a matrix that an erasure turned to zeros."""
        return np.frombuffer(self._contents.manifest.entries[entry].blank, np.int64)

    def without_key_maps(self) -> Snapshot:
        """The version as it is stored: matrices by row number, and each hidden entry as a table of its own."""
        if not (manifest := self._contents.manifest).key_maps:
            return self
        entries = {
            name: replace(e, table=e.table or e.is_vocabulary, hidden=False) for name, e in manifest.entries.items()
        }
        return Snapshot.of(self._model, self.version, replace(manifest, entries=entries, key_maps={}))

    def table_info(self, name: str, *, by_row: bool = False) -> TableInfo:
        """Describes anything that answers lookups: a table or a 2-D tensor, by its name or short name."""
        return self._contents.table_info(name, by_row)

    def tensor_info(self, name: str) -> TensorInfo:
        return self.tensors[self._contents.tensor(name).name]

    def lookup(
        self,
        table: str,
        keys: Keys,
        *,
        missing: OnMissing = "zeros",
        dtype: str | None = None,
        combiner: Combiner | None = None,
        weights: Iterable[Any] | None = None,
        offsets: Iterable[int] | None = None,
        by_row: bool = False,
    ) -> Rows:
        """The rows of `keys`, in their order and with their repeats.

        A missing key gives zeros, the table's default vector, or a NotFoundError. With a `combiner`, `keys` and
        `weights` are lists of bags and each bag gives one vector; a missing key is then left out of its bag,
        unless it stands for the default vector. With `offsets`, which say where each bag starts, both are flat.
        A matrix that has ids takes those, unless it is asked `by_row`.
        """
        if missing == "zeros" and combiner is None and weights is None and offsets is None and dtype is None:
            plain = self._contents.table(table, by_row)
            keys = as_keys(keys, plain.key_type)
            try:
                return queries.as_rows(plain.read(keys))
            except EntryError:
                pass  # The way below follows a compaction.
        ask = Ask(keys, None, offsets, combiner, weights, by_row=by_row)
        one = queries.query(self._contents, table, ask, missing, dtype)
        rows = self.read([one])
        return queries.answer({table: one}, rows)[table] if one.bags or dtype or missing == "error" else rows[0]

    def lookup_many(
        self, tables: Mapping[str, Any], *, missing: OnMissing = "zeros", dtype: str | None = None
    ) -> dict[str, Any]:
        """Several lookups as one, which takes a single round trip to each Redis node, or two with key maps.

        Each entry is a table's keys, or a dict of `keys` and the options of `lookup`. There, `table` lets the entry
        have a name of its own, and `dot` or `cosine`, a vector or another entry's name, asks for scores.
        With `top`, an entry gives the table's `Best` keys by those scores, and every other entry gives `Rows`.
        """
        asked = self.prepare(tables, missing, dtype)
        return self.answer(asked, self.read(list(asked.values())))

    def prepare(self, tables: Mapping[str, Any], missing: OnMissing, dtype: str | None) -> dict[str, Query]:
        """Checks the entries of `lookup_many` without reading anything."""
        return queries.prepare(self._contents, tables, missing, dtype)

    def read(self, asked: Sequence[Query]) -> list[Rows]:
        """Gives a row for each key of each query, which may be those of several requests."""
        try:
            return queries.read(asked)
        except EntryError:
            self._follow()
            again = [replace(one, table=self._contents.again(one.table)) for one in asked]
            if all(one.table is other.table for one, other in zip(asked, again, strict=True)):
                raise
        return self.read(again)

    def answer(self, asked: Mapping[str, Query], read: Sequence[Rows]) -> dict[str, Any]:
        """Pools, scores and searches. A search reads the store again, and the first of a table reads all of it."""
        return queries.answer(asked, read, self._best)

    def row_numbers(self, table: str, ids: Keys) -> Array:
        """The rows of its matrix that a key map gives to these ids. An unknown id is a NotFoundError."""
        keys = as_keys(ids, self._contents.table(table).key_type)
        numbers, found = self._following(lambda contents: cast(MappedTable, contents.table(table)).numbers(keys))
        queries.require_found(self._contents.table(table), keys, found)
        return numbers

    def tensor(self, name: str, index: Index | int | slice = ()) -> Array:
        """A tensor, or the part of it at a NumPy index of integers and slices, such as `np.s_[:10, 3]`."""
        parts: Any = (index,) if isinstance(index, int | np.integer | slice) else index
        return self._following(lambda contents: read_part(contents.tensor(name), parts))

    def tensor_blocks(self, name: str) -> Iterator[Array]:
        """A tensor's elements in row-major order, as flat blocks of bounded size. The digest is checked at the end."""
        self._contents.tensor(name)
        return (block for (block,) in self._resuming(lambda contents: zip(flat_blocks(contents.tensor(name)))))

    def scan(self, table: str, *, by_row: bool = False) -> Iterator[tuple[Array, Array]]:
        """Every key and row, in batches and in no promised order. The digest is checked at the end."""
        self._contents.table(table, by_row)
        return ((keys, rows) for keys, rows in self._resuming(lambda contents: contents.table(table, by_row).scan()))

    def preload(self, wait: float = 0) -> bool:
        """Open every entry now. False if, after `wait` seconds, the memory tier is still loading some that fit.

        A damaged table raises its error, but only once the others are open.
        """
        return self._following(lambda contents: _preload(contents, time.monotonic() + wait))

    def preload_searches(self) -> None:
        """Get ready to search the tables that were searched in other versions, as far as they fit the budget."""
        for name, by_row in self._memory.searched.get(self.model, set()).copy():
            with suppress(NotFoundError, RequestError):
                self._following(partial(self._preload_search, name, by_row))

    def probe(self) -> None:
        """Read one record from the store itself, which raises if the version is not there."""
        for stored in self._contents.entries.values():
            if stored.entry.layers:
                stored.fetch(np.zeros(1, stored.form.code))
                return

    def _preload_search(self, name: str, by_row: bool, contents: Contents) -> None:
        searches.sketches_of(contents.table(name, by_row), self._memory, evicting=False)

    def _best(self, one: Query, pooled: Mapping[str, Rows], name: str) -> Best:
        search, rows = one.search, pooled[name]
        assert search
        vectors = (
            searches.queries_of(pooled[search.partner].vectors) if isinstance(search.partner, str) else search.partner
        )
        among = one.keys[rows.found], rows.vectors[rows.found]
        best = self._following(lambda now: searches.best(now.again(one.table), search, vectors, among, self._memory))
        if not search.is_among:
            self._memory.searched.setdefault(self.model, set()).add((one.table.name, isinstance(one.table, Matrix)))
        return best

    def _follow(self) -> None:
        """A compaction or an erasure gives the version a new manifest, and then removes what only the old one used."""
        with suppress(StoreError):
            if self._reopen and (contents := self._reopen()).manifest is not self._contents.manifest:
                with LOCK:
                    self._contents = contents.hiding(self._contents.erasures)

    def _following(self, read: Callable[[Contents], Result]) -> Result:
        while True:
            try:
                return read(contents := self._contents)
            except EntryError:
                self._follow()
                if self._contents is contents:
                    raise

    def _resuming(self, scan: Callable[[Contents], Iterable[tuple[Array, ...]]]) -> Iterator[tuple[Array, ...]]:
        """The same rows come in the same order however their layers lie, so a scan can go on where it was."""
        done = 0
        while True:
            contents, skip = self._contents, done
            try:
                for batch in scan(contents):
                    if (fresh := len(batch[0]) - skip) > 0:
                        done += fresh
                        yield tuple(column[skip:] for column in batch)
                    skip = max(0, -fresh)
                return
            except EntryError:
                self._follow()
                if self._contents is contents or (done and not contents.has_rows_of(self._contents)):
                    raise


def _preload(contents: Contents, deadline: float) -> bool:
    damage: list[EntryError] = []

    def is_loading(source: Source) -> bool:
        try:
            return not source.preload()
        except EntryError as error:
            damage.append(error)
            return False

    loading = list(filter(is_loading, contents.sources.values()))
    _ = contents.tables
    if not damage:
        warm({guard for stored in contents.entries.values() for guard in stored.stack.guards})
    while loading and time.monotonic() < deadline:
        time.sleep(0.005)
        loading = list(filter(is_loading, loading))
    if damage:
        raise damage[0]
    return not loading
