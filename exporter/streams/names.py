"""What the names in a stream's calls stand for in one version, and whether a call fits that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from kvexport.dtypes import Array, dtype_named, is_float, name_of
from kvexport.format.manifest import Entry, Manifest, full_names
from kvexport.keys import Keys, as_keys, as_sequence, guess_key_type
from kvexport.streams.updates import NOTHING, Call, Update, joined
from kvexport.tables.tensors import has_whole_rows
from kvexport.writer.arrays import as_array
from kvexport.writer.calls import full_name
from kvexport.writer.staging import MAX_KEY_BYTES, Declared


class Names:
    """What does not fit is a ValueError that leaves the name out."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self._tables, self._tensors = manifest, manifest.table_names(), full_names(manifest.entries)
        self._key_maps_over = manifest.key_maps_over()
        self._aliases, self._sharers = defaultdict[Hashable, list[str]](list), defaultdict[str, list[str]](list)
        for name in manifest.entries:
            self._aliases[manifest.tie_of(name)].append(name)
        for name, key_map in manifest.key_maps.items():
            (aliases := self._aliases[self._identity(name)]).append(name)
            if key_map.vocabulary and len(aliases) == 1:
                self._sharers[key_map.vocabulary].append(name)

    def aliases(self, table: str) -> list[str]:
        """All the names of one table. What is written under any of them goes to the first."""
        return self._aliases.get(self._identity(table), [table])

    def entry_of(self, table: str) -> str:
        """The first of the tied entries that have a table's rows."""
        matrix = self.manifest.matrix_of(table)
        return self._aliases[self.manifest.tie_of(matrix)][0] if matrix in self.manifest.entries else matrix

    def vocabulary(self, table: str) -> str | None:
        return self.manifest.key_maps[table].vocabulary if table in self.manifest.key_maps else None

    def sharers(self, table: str) -> list[str]:
        """The tables that have one list of ids with this one, itself included."""
        return self._sharers.get(self.vocabulary(table) or "", [table])

    def table(self, name: str, *, by_row: bool = False) -> str:
        """A matrix whose ids lie under another name stands for that key map."""
        full = full_name(self._tables, name)
        key_map, *others = self._key_maps_over.get(full, [full])
        if others and not by_row:
            raise ValueError(f"it has several kinds of ids; write to {' or '.join(map(repr, [key_map, *others]))}")
        return self.aliases(key_map)[0]

    def fitted(self, call: Call, name: str, keys: Keys, values: Any, steps: Array) -> Update:
        """A call under its full name, with keys of the table's type. Row numbers are left to `rows_in`."""
        if call == "add":
            return self._whole(full_name(self._tensors, name), as_array(values), steps)
        name = self.table(name, by_row=call == "add_rows_by_number")
        entry = self.manifest.entries.get(self.manifest.matrix_of(name))
        given = self._keys(call, name, entry, as_sequence(keys))
        if call == "delete_rows":
            values = NOTHING
        elif len(values := as_keys(values, "int64") if call == "add_keys" else _rows(entry, values)) != len(given):
            raise ValueError(f"{len(given)} keys need as many rows, not {len(values)}")
        if call == "add_keys" and values.min(initial=0) < 0:
            raise ValueError(f"the row {values.min()} is out of range")
        call = "add_rows" if call == "add_rows_by_number" and name not in self.manifest.key_maps else call
        return Update(call, name, given, values, steps if len(steps) == len(given) else steps.repeat(len(given)))

    def refitted(self, update: Update) -> Update:
        return self.fitted(update.call, update.name, update.keys, update.values, update.steps)

    def rows_in(self, update: Update) -> int | None:
        """How many rows its matrix has, if its keys are row numbers."""
        entry = self.manifest.entries.get(self.manifest.matrix_of(update.name))
        takes_numbers = update.call == "add_rows" and update.name not in self.manifest.key_maps
        is_numbered = entry and not entry.form.key_type and (takes_numbers or update.call == "add_rows_by_number")
        return entry.form.shape[0] if entry and is_numbered else None

    def by_table(self, updates: Iterable[Update]) -> dict[str, list[Update]]:
        """Fitted updates in their order. Tables that share their ids all get the changes to those."""
        tables = defaultdict[str, list[Update]](list)
        for update in filter(len, updates):
            for name in self.sharers(update.name) if update.call in ("add_keys", "delete_rows") else [update.name]:
                tables[name].append(update if name == update.name else replace(update, name=name))
        return {name: list(joined(ours)) for name, ours in tables.items()}

    def _identity(self, table: str) -> Hashable:
        if key_map := self.manifest.key_maps.get(table):
            return "key map", self.manifest.tie_of(key_map.matrix), key_map.vocabulary or key_map.fallback
        return self.manifest.tie_of(table) if table in self.manifest.entries else table

    def _whole(self, name: str, tensor: Array, steps: Array) -> Update:
        """A matrix may grow. One that has ids is taken row by row, since its rows belong to those."""
        if entry := self.manifest.entries.get(name):
            form, given = entry.form, Declared(name_of(tensor.dtype), tensor.shape)
            grows = len(form.shape) == 2 and tensor.shape[1:] == form.shape[1:] and len(tensor) > form.shape[0]
            if form.key_type or form.dtype != given.dtype or not (grows or form.shape == given.shape):
                raise ValueError(f"it is {Declared.of(entry)}, not {given}")
            if self.vocabulary(table := self.table(name, by_row=True)):
                return Update("add_rows_by_number", table, np.arange(len(tensor)), tensor, steps.repeat(len(tensor)))
            name = table
        return Update("add", name, NOTHING, tensor, steps)

    def _keys(self, call: Call, name: str, entry: Entry | None, keys: Array | list[Any]) -> Array:
        key_map = self.manifest.key_maps.get(name)
        if entry and not entry.form.key_type and not (len(entry.form.shape) == 2 and has_whole_rows(entry.form)):
            raise ValueError(f"it is {Declared.of(entry)}, which is written whole, with add")
        if call == "add_rows_by_number" and (entry is None or entry.form.key_type):
            raise ValueError("it is no matrix, so its rows have no numbers")
        if key_map and not key_map.vocabulary and call in ("add_keys", "delete_rows"):
            raise ValueError("it hashes its ids, so it has no list of them")
        if key_map and call != "add_rows_by_number":
            listed = self.manifest.entries.get(key_map.vocabulary or "")
            given = as_keys(keys, (listed and listed.form.key_type) or key_map.key_type)
        elif call == "add_keys":
            raise ValueError("it has no key map to add ids to; export it with --keys")
        elif entry is None:
            given = as_keys(keys, guess_key_type(keys))
        elif call == "delete_rows" and len(keys) and not entry.form.key_type:
            raise ValueError("it is a dense tensor, whose rows can be overwritten but not deleted")
        else:
            given = as_keys(keys, entry.form.key_type or "int64")
        if given.dtype.hasobject and max(map(len, given), default=0) > MAX_KEY_BYTES:
            raise ValueError(f"a key is longer than the limit of {MAX_KEY_BYTES} bytes")
        return given


def _rows(entry: Entry | None, vectors: Any) -> Array:
    rows = as_array(vectors)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim != 2 or rows.dtype.hasobject:
        raise ValueError(f"vectors are rows of numbers, not of the shape {list(rows.shape)}")
    if entry and len(rows):
        if not hasattr(vectors, "dtype") and is_float(dtype_named(entry.form.dtype)):
            with np.errstate(over="raise"):
                rows = rows.astype(dtype_named(entry.form.dtype))  # Python's own numbers have no dtype to keep.
        require_like(entry, rows)
    return rows


def require_like(entry: Entry, rows: Array) -> None:
    if (entry.form.element, entry.form.width) != (rows.dtype, rows.shape[1]):
        raise ValueError(
            f"it is {Declared.of(entry)}, so it cannot take {name_of(rows.dtype)} rows of width {rows.shape[1]}"
        )
