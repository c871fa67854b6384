"""One version of a model, for reading. Only an erasure changes its answers, whatever else happens to the store."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from kvexport.dtypes import Array
from kvexport.errors import EntryError, Missing, NotFoundError, RequestError
from kvexport.format.envelope import STREAMS
from kvexport.format.erasures import Erasures
from kvexport.format.manifest import KeyMap, Manifest, full_names
from kvexport.keys import Keys, as_keys
from kvexport.snapshots import pooling, queries
from kvexport.snapshots.hidden import hiding_tables
from kvexport.snapshots.info import TableInfo, TensorInfo, tensor_info
from kvexport.snapshots.queries import OnMissing, Query, Rows
from kvexport.snapshots.tables import KeyedTable, MappedTable, Table, tables_of
from kvexport.tables import tensors
from kvexport.tables.opened import Opener
from kvexport.tables.reads import perform
from kvexport.tables.stored import Lookups, StoredEntry
from kvexport.versions.model import Model

_ENTRY_FIELDS = ("table", "keys", "missing", "dtype", "combiner", "weights", "offsets", "dot", "cosine", "by_row")


class Snapshot:
    """Safe to share between threads. Once its version is pruned, it gives right rows or a StoreError."""

    def __init__(
        self,
        model: Model,
        version: int,
        manifest: Manifest,
        entries: Mapping[str, StoredEntry],
        lookups: Mapping[str, Lookups],
    ) -> None:
        self.model = model.name
        self.version = version
        self.has_streamed_rows = STREAMS in manifest.requires()
        self._manifest, self._model = manifest, model
        self._shelf, self._entries = model.shelf, entries
        self._table_names, self._tensor_names = manifest.table_names(), full_names(manifest.entries)
        self._tables = self._whole_tables = tables_of(manifest, entries, lookups)
        self._lookups, self._key_maps_over = lookups, manifest.key_maps_over()
        listed = [name for name, entry in manifest.entries.items() if entry.table]
        self._preloaded = list(lookups.values())
        self.tables: Mapping[str, TableInfo] = {name: self._info(name) for name in [*listed, *manifest.key_maps]}
        self.tensors: Mapping[str, TensorInfo] = {
            name: tensor_info(name, entry) for name, entry in manifest.entries.items() if not entry.form.key_type
        }

    @staticmethod
    def of(model: Model, version: int, manifest: Manifest, opener: Opener | None = None) -> Snapshot:
        entries = (opener or Opener()).open(model.shelf, replace(manifest, steps={}))
        return Snapshot(model, version, manifest, entries, entries)

    def hide(self, erasures: Erasures) -> None:
        """From now on lookups and scans leave these keys out. It is the one way in which a snapshot changes."""
        self._tables = self._whole_tables | hiding_tables(erasures, self._manifest, self._entries, self._lookups)

    def key_maps(self) -> dict[str, KeyMap]:
        return dict(self._manifest.key_maps)

    def key_maps_over(self, matrix: str) -> list[str]:
        return self._key_maps_over.get(self._table_names.get(matrix, ""), [])

    def without_key_maps(self) -> Snapshot:
        """The version as it is stored: matrices by row number, and each vocabulary as a table of row numbers."""
        if not self._manifest.key_maps:
            return self
        entries = {name: replace(e, table=e.table or e.is_vocabulary) for name, e in self._manifest.entries.items()}
        return Snapshot.of(self._model, self.version, replace(self._manifest, entries=entries, key_maps={}))

    def __repr__(self) -> str:
        return f"<Snapshot of {self.model!r}, version {self.version}>"

    def table_info(self, name: str, *, by_row: bool = False) -> TableInfo:
        """Describes anything that answers lookups: a table or a 2-D tensor, by its name or short name."""
        table = self._table(name, by_row)
        return table.info if by_row else self._info(self._table_names[name])

    def tensor_info(self, name: str) -> TensorInfo:
        return self.tensors[self._tensor(name).name]

    def lookup(
        self,
        table: str,
        keys: Keys,
        *,
        missing: OnMissing = "zeros",
        dtype: str | None = None,
        combiner: pooling.Combiner | None = None,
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
        one = queries.query(self._table(table, by_row), keys, missing, dtype, combiner, weights, offsets)
        rows = Rows(*perform(self._shelf, one.table.read(one.keys, default=missing == "default")))
        return queries.answer({table: one}, [rows])[table] if one.bags or dtype or missing == "error" else rows

    def lookup_many(
        self, tables: Mapping[str, Any], *, missing: OnMissing = "zeros", dtype: str | None = None
    ) -> dict[str, Rows]:
        """Several lookups as one, which takes a single round trip to each Redis node, or two with key maps.

        Each entry is a table's keys, or a dict of `keys` and the options of `lookup`. There, `table` lets the entry
        have a name of its own, and `dot` or `cosine`, a vector or another entry's name, asks for scores.
        """
        asked = self.prepare(tables, missing, dtype)
        return queries.answer(asked, self.read(list(asked.values())))

    def prepare(self, tables: Mapping[str, Any], missing: OnMissing, dtype: str | None) -> dict[str, Query]:
        """Checks the entries of `lookup_many` without reading anything."""
        asked = {}
        for name, entry in tables.items():
            if not isinstance(entry, Mapping):
                asked[name] = queries.query(self._table(name), entry, missing, dtype)
                continue
            fields = {field: value for field, value in entry.items() if value is not None}
            if "keys" not in fields or fields.keys() - _ENTRY_FIELDS:
                raise RequestError(f"the entry {name!r:.200} needs keys, and can only have {', '.join(_ENTRY_FIELDS)}")
            table = self._table(fields.pop("table", name), fields.pop("by_row", False))
            asked[name] = queries.query(table, **{"missing": missing, "dtype": dtype, **fields})
        queries.check_scores(asked)
        return asked

    def read(self, asked: Sequence[Query]) -> list[Rows]:
        """Gives a row for each key of each query, which may be those of several requests."""
        return perform(self._shelf, queries.read(asked))

    def row_numbers(self, table: str, ids: Keys) -> Array:
        """The rows of its matrix that a key map gives to these ids. An unknown id is a NotFoundError."""
        mapped = self._table(table)
        assert isinstance(mapped, MappedTable)
        keys = as_keys(ids, mapped.key_type)
        numbers, found = perform(self._shelf, mapped.numbers(keys, default=False))
        queries.require_found(mapped, keys, found)
        return numbers

    def tensor(self, name: str, index: tensors.Index | int | slice = ()) -> Array:
        """A tensor, or the part of it at a NumPy index of integers and slices, such as `np.s_[:10, 3]`."""
        stored = self._tensor(name)
        parts = (index,) if isinstance(index, int | np.integer | slice) else index
        return tensors.read_part(stored, parts) if parts else tensors.read_whole(stored)

    def tensor_blocks(self, name: str) -> Iterator[Array]:
        """A tensor's elements in row-major order, as flat blocks of bounded size. The digest is checked at the end."""
        return tensors.flat_blocks(self._tensor(name))

    def scan(self, table: str, *, by_row: bool = False) -> Iterator[tuple[Array, Array]]:
        """Every key and row, in batches and in no promised order. The digest is checked at the end."""
        return self._table(table, by_row).scan()

    def preload(self, wait: float = 0) -> bool:
        """Open every entry now. False if, after `wait` seconds, the memory tier is still loading some that fit.

        A damaged table raises its error, but only once the others are open.
        """
        damage: list[EntryError] = []

        def is_loading(table: Lookups) -> bool:
            try:
                return not table.preload()
            except EntryError as error:
                damage.append(error)
                return False

        deadline, loading = time.monotonic() + wait, self._preloaded
        while (loading := list(filter(is_loading, loading))) and time.monotonic() < deadline:
            time.sleep(0.005)
        if damage:
            raise damage[0]
        return not loading

    def probe(self) -> None:
        """Read one record from the store itself, which raises if the version is not there."""
        for stored in self._entries.values():
            if stored.entry.layers:
                stored.fetch(np.zeros(1, stored.form.code))
                return

    def _table(self, name: str, by_row: bool = False) -> Table:
        full = self._full_name(name, self._table_names, "table")
        if full not in self._tables:
            raise NotFoundError(f"{name!r} is a tensor of shape {list(self.tensors[full].shape)}, not a table", "table")
        if by_row not in (False, True):
            raise RequestError(f"by_row takes True or False, not {by_row!r:.40}")
        table = self._tables[full]
        if by_row and isinstance(table, KeyedTable):
            raise RequestError(f"the rows of {name!r} are stored by key and have no numbers; leave by_row out")
        if by_row:
            return table.matrix if isinstance(table, MappedTable) else table
        key_map, *others = self._key_maps_over.get(full, [full])
        if others:
            choices = " or ".join(map(repr, [key_map, *others]))
            raise RequestError(f"{name!r} has several kinds of ids; ask for {choices}, or for row numbers with by_row")
        return self._tables[key_map]

    def _info(self, full: str) -> TableInfo:
        own, key_maps = self._tables[full].info, self._key_maps_over.get(full, [])
        if len(key_maps) != 1:
            return own
        return dataclasses.replace(self._tables[key_maps[0]].info, name=full, short_name=own.short_name)

    def _tensor(self, name: str) -> StoredEntry:
        stored = self._entries[self._full_name(name, self._tensor_names, "tensor")]
        if stored.form.key_type:
            raise NotFoundError(f"{name!r} is a table of keyed rows, not a tensor; look up or scan it", "tensor")
        return stored

    def _full_name(self, name: str, names: Mapping[str, str], kind: Missing) -> str:
        if name not in names:
            known = list(self.tables if kind == "table" else self.tensors)
            hint = ", ".join(map(repr, known[:5])) + (f" and {len(known) - 5} more" if len(known) > 5 else "")
            raise NotFoundError(
                f"version {self.version} of {self.model!r} has no {kind} {name!r:.200}; it has {hint or 'none'}", kind
            )
        return names[name]
