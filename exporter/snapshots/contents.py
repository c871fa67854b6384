"""What one manifest holds, opened: its tables and tensors, and which of them a name stands for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kvexport.erasure.hashes import Erasures
from kvexport.erasure.reach import Reach
from kvexport.errors import Missing, NotFoundError, RequestError
from kvexport.format.manifest import Manifest, full_names
from kvexport.lazy import lazy
from kvexport.snapshots.info import TableInfo, TensorInfo, tensor_info
from kvexport.snapshots.tables import Erased, MappedTable, Matrix, OddMatrix, Table
from kvexport.tables.stored import Source, StoredEntry
from kvexport.tables.tensors import has_whole_rows


class Contents:
    """Each part is made when it is first asked for, so a stream's next version is quick to open."""

    def __init__(
        self,
        title: str,
        manifest: Manifest,
        entries: Mapping[str, StoredEntry],
        sources: Mapping[str, Source],
        erasures: Erasures = (),
    ) -> None:
        self.title, self.manifest, self.entries, self.sources, self.erasures = (
            title,
            manifest,
            entries,
            sources,
            erasures,
        )
        self._resolved: dict[str, Table] = {}  # By the names that were asked for.
        self._plain: dict[str, Table] = {}
        self._mapped: dict[str, Table] = {}

    def hiding(self, erasures: Erasures) -> Contents:
        return Contents(self.title, self.manifest, self.entries, self.sources, erasures)

    def has_rows_of(self, other: Contents) -> bool:
        """As after a compaction."""
        ours, theirs = self.manifest.entries, other.manifest.entries
        return self.erasures == other.erasures and all(e.same_content(theirs.get(name)) for name, e in ours.items())

    @lazy
    def tables(self) -> dict[str, TableInfo]:
        listed = [name for name, entry in self.manifest.entries.items() if entry.table and not entry.hidden]
        return {name: self._info(name) for name in [*listed, *self.manifest.key_maps]}

    @lazy
    def tensors(self) -> dict[str, TensorInfo]:
        entries = self.manifest.entries
        return {name: tensor_info(name, entry) for name, entry in entries.items() if not entry.form.key_type}

    def table(self, name: str, by_row: bool = False) -> Table:
        """A matrix that has ids takes those under all its names, unless it is asked `by_row`."""
        if by_row is False and (known := self._resolved.get(name)):
            return known
        full = self._full_name(name, self._table_names, "table")
        entry, key_map = self.manifest.entries.get(full), self.manifest.key_maps.get(full)
        if entry and not key_map and not entry.form.key_type and len(entry.form.shape) != 2:
            raise NotFoundError(f"{name!r} is a tensor of shape {list(entry.form.shape)}, not a table", "table")
        if by_row not in (False, True):
            raise RequestError(f"by_row takes True or False, not {by_row!r:.40}")
        if by_row:
            if not isinstance(matrix := self._entry_table(key_map.matrix if key_map else full), Matrix):
                raise RequestError(f"the rows of {name!r} are stored by key and have no numbers; leave by_row out")
            return matrix
        meant, *others = self._key_maps_over.get(full, [full])
        if others:
            choices = " or ".join(map(repr, [meant, *others]))
            raise RequestError(f"{name!r} has several kinds of ids; ask for {choices}, or for row numbers with by_row")
        if len(self._resolved) < 2 * len(self._table_names):  # A caller may know any number of spellings.
            self._resolved[name] = self._named(meant)
        return self._named(meant)

    def again(self, table: Table) -> Table:
        """The table that takes the place of one from another manifest of the same version."""
        return self._named(table.name) if isinstance(table, MappedTable) else self._entry_table(table.name)

    def table_info(self, name: str, by_row: bool) -> TableInfo:
        table = self.table(name, by_row)
        return table.info if by_row or name == table.name else self._info(self._table_names[name])

    def tensor(self, name: str) -> StoredEntry:
        stored = self.entries[self._full_name(name, self._tensor_names, "tensor")]
        if stored.form.key_type:
            raise NotFoundError(f"{name!r} is a table of keyed rows, not a tensor; look up or scan it", "tensor")
        return stored

    def key_maps_over(self, matrix: str) -> list[str]:
        return self._key_maps_over.get(self._table_names.get(matrix, ""), [])

    def _named(self, full: str) -> Table:
        """A key map under its matrix's name takes the matrix's place."""
        if not (key_map := self.manifest.key_maps.get(full)):
            return self._entry_table(full)
        if full not in self._mapped:
            matrix = self._entry_table(key_map.matrix)
            assert isinstance(matrix, Matrix)
            vocabulary, added = (
                self._entry_table(name) if name else None for name in (key_map.vocabulary, key_map.added)
            )
            self._mapped[full] = MappedTable(full, key_map, matrix, vocabulary, added, self._erased[1].get(full))
        return self._mapped[full]

    def _entry_table(self, name: str) -> Table:
        if name not in self._plain:
            stored = self.entries[name]
            kind = Table if stored.form.key_type else Matrix if has_whole_rows(stored.form) else OddMatrix
            table = kind(stored, self.sources[name], self._erased[0].get(name))
            if stored.entry.short_name in self.manifest.key_maps:  # In a lookup, that name means the key map.
                table.info = replace(table.info, short_name=None)
            self._plain[name] = table
        return self._plain[name]

    def _info(self, full: str) -> TableInfo:
        own, key_maps = self._named(full).info, self._key_maps_over.get(full, [])
        return (
            replace(self._named(key_maps[0]).info, name=full, short_name=own.short_name) if len(key_maps) == 1 else own
        )

    @lazy
    def _erased(self) -> tuple[dict[str, Erased], dict[str, Erased]]:
        """By entry, and by key map."""
        if not self.erasures:
            return {}, {}
        reach = Reach(self.erasures, self.manifest)
        by_entry: dict[str, Erased] = {name: drop.has for name, drop in (reach.keyed | reach.dense).items()}
        return by_entry, {name: drop.has for name, drop in reach.mapped.items()}

    @lazy
    def _table_names(self) -> Mapping[str, str]:
        return self.manifest.table_names()

    @lazy
    def _tensor_names(self) -> Mapping[str, str]:
        return full_names(self.manifest.entries)

    @lazy
    def _key_maps_over(self) -> dict[str, list[str]]:
        return self.manifest.key_maps_over()

    def _full_name(self, name: str, names: Mapping[str, str], kind: Missing) -> str:
        if name not in names:
            known = list(self.tables if kind == "table" else self.tensors)
            hint = ", ".join(map(repr, known[:5])) + (f" and {len(known) - 5} more" if len(known) > 5 else "")
            raise NotFoundError(f"{self.title} has no {kind} {name!r:.200}; it has {hint or 'none'}", kind)
        return names[name]
