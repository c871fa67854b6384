"""A model's contract: the tables that its live version gives callers, how each is keyed, and its width and types."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kvexport.format.manifest import Manifest
from kvexport.wrappers import unwrapped


class Terms(NamedTuple):
    """What callers get under one name."""

    kind: str  # What its keys are, in words.
    key_type: str | None
    width: int
    dtype: str
    rows: int

    def changes(self, new: Terms) -> Iterator[str]:
        if self.kind != new.kind:
            lost_ids = new.kind == _ROW_NUMBERS and self.kind == _IDS
            yield f"is looked up by {new.kind}, not by {self.kind}" + " (--keys gives it ids)" * lost_ids
        elif self.key_type != new.key_type and self.rows:  # An empty table's key type is only a guess.
            yield f"has {new.key_type} keys, not {self.key_type}"
        if self.width != new.width:
            yield f"has rows of width {new.width}, not {self.width}"
        if self.dtype != new.dtype:
            yield f"holds {new.dtype}, not {self.dtype}"


_ROW_NUMBERS, _IDS = "row numbers", "ids"


class Contract:
    def __init__(self, manifest: Manifest) -> None:
        self.names = manifest.table_names()
        self._manifest, self._key_maps_over = manifest, manifest.key_maps_over()

    def tables(self) -> list[str]:
        """Any other matrix answers lookups too, but is taken for a layer's weight, which may come and go."""
        entries = self._manifest.entries
        listed = (name for name, entry in entries.items() if entry.table and not entry.hidden)
        return list(dict.fromkeys([*listed, *self._manifest.key_maps]))

    def other_names(self, table: str) -> list[str]:
        entry = self._manifest.entries.get(table)
        names = (unwrapped(table), entry.short_name if entry else None)
        return [name for name in names if name and name != table and self.names.get(name) == table]

    def terms(self, name: str) -> Terms | None:
        """None if a lookup under that name would fail."""
        entries, full = self._manifest.entries, self.names.get(name)
        if full is None:
            return None
        key_map = self._manifest.key_maps.get(self._key_maps_over.get(full, [full])[0])
        entry = entries[key_map.matrix if key_map else full]
        form = entry.form
        if form.key_type:
            return Terms("keys", form.key_type, form.width, form.dtype, entry.totals.records)
        if len(form.shape) != 2:
            return None
        rows, width = form.shape
        if key_map is None:
            return Terms(_ROW_NUMBERS, None, width, form.dtype, rows)
        if key_map.vocabulary is None:
            return Terms("hashed ids", key_map.key_type, width, form.dtype, rows)
        ids = sum(entries[keyed].totals.records for keyed in (key_map.vocabulary, key_map.added) if keyed)
        return Terms(_IDS, entries[key_map.vocabulary].form.key_type, width, form.dtype, ids)

    def breaks(self, new: Contract) -> Iterator[str]:
        """What callers of this version would no longer get from the new one."""
        listed = set(self.names)  # A name that now leads to another of these has lost its own table.
        now_tables = [self.names[name] for name in new.tables() if name in self.names]
        for name in dict.fromkeys([*self.tables(), *now_tables]):
            before, after = self.terms(name), new.terms(name)
            if before is None:
                continue
            if after is None or (new.names[name] != name and new.names[name] in listed):
                yield f"the table {name!r} is gone"
            elif changes := list(before.changes(after)):
                yield f"{name!r} {', and '.join(changes)}"
            elif lost := [other for other in self.other_names(name) if new.names.get(other) != new.names[name]]:
                yield f"the table {name!r} no longer answers to {lost[0]!r}"
