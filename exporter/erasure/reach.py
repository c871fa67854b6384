"""How far a model's erasures reach into one version: to which entries, by which names, and to which rows."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from kvexport.dtypes import Array
from kvexport.erasure.filters import NO_ROWS, Drop
from kvexport.erasure.hashes import ErasedKeys, Erasures
from kvexport.format.fallbacks import FixedRow, HashedRows, RemainderRows, ShardRows
from kvexport.format.manifest import KeyMap, Manifest, steps_name, vocabulary_name
from kvexport.lazy import lazy
from kvexport.wrappers import unwrapped


class Reach:
    def __init__(self, erasures: Erasures, manifest: Manifest, ties: Mapping[str, Hashable] | None = None) -> None:
        """Entries with the same value in `ties` are tied weights. By default those are the ones that share a layer."""
        self.erasures, self._manifest, self.names = erasures, manifest, manifest.table_names()
        self._ties = ties_of(manifest) if ties is None else ties
        self._twins, self._key_maps = defaultdict[Hashable, list[str]](list), defaultdict[Hashable, list[str]](list)
        for name in manifest.entries:
            self._twins[self._tie(name)].append(name)
        for name, key_map in manifest.key_maps.items():
            self._key_maps[self._tie(key_map.matrix)].append(name)
        # Entries that may hold rows of a table's erased keys, though nothing here tells which rows those are.
        self.missed: dict[str, ErasedKeys] = {}
        self.renamed: dict[str, ErasedKeys] = {}  # Entries that may or may not be such a table under a new name.
        self.beside: dict[str, ErasedKeys] = {}  # The same, where the table is there too.
        self._reached = defaultdict[str, list[ErasedKeys]](list)
        self._mapped = defaultdict[str, list[ErasedKeys]](list)
        last_erasure = {unwrapped(keys.table): keys.erasure for keys in erasures}
        for erased in erasures:
            found, candidates = self._find(erased)
            if found:
                self._reach(found, erased)
                candidates = self._named_like(found, erased, last_erasure)
            for candidate in candidates:
                if last_erasure.get(unwrapped(candidate), 0) < erased.erasure:
                    (self.beside if found else self.renamed)[self._manifest.matrix_of(candidate)] = erased
        drops = {name: Drop(tuple(some)) for name, some in self._reached.items()}
        self.keyed = {name: drop for name, drop in drops.items() if manifest.entries[name].form.key_type}
        self.dense = {name: drop for name, drop in drops.items() if name not in self.keyed}
        self.mapped = {name: Drop(tuple(some)) for name, some in self._mapped.items()}

    def twins(self, name: str) -> list[str]:
        return self._twins[self._tie(name)]

    def key_maps_over(self, matrix: str) -> list[str]:
        return self._key_maps[self._tie(matrix)]

    def matrices(self) -> Iterator[tuple[list[str], list[str]]]:
        """Each matrix that may lose rows with its ids: its tied names, and all the key maps over those."""
        for tie in dict.fromkeys(self._tie(self._manifest.matrix_of(name)) for name in self.mapped):
            yield self._twins[tie], self._key_maps[tie]

    def recorded_as(self, key_maps: Iterable[str]) -> list[str]:
        """The names under which the record has the ids that these lose."""
        return [keys.table for name in key_maps if name in self.mapped for keys in self.mapped[name].erased]

    def blank_rows(self) -> dict[str, bytes]:
        """Those of each matrix that has ids, by the record's name for it."""
        entries, matrix_of = self._manifest.entries, self._manifest.matrix_of
        return {table: entries[matrix_of(name)].blank for name in self.mapped for table in self.recorded_as([name])}

    def own_vocabularies(self, key_maps: Mapping[str, KeyMap]) -> dict[str, KeyMap]:
        """The key maps again, such that only those that lose the same ids share a vocabulary."""
        firsts = defaultdict[str | None, dict[Hashable, str]](dict)
        for name, key_map in key_maps.items():
            firsts[key_map.vocabulary].setdefault(self._lost(name), name)
        return {
            name: replace(key_map, vocabulary=vocabulary_name(sharers[self._lost(name)]))
            if len(sharers := firsts[key_map.vocabulary]) > 1
            else key_map
            for name, key_map in key_maps.items()
        }

    def drops(self, key_maps: Mapping[str, KeyMap]) -> dict[str, Drop]:
        """What each keyed entry loses, hidden ones too. Ids that a table shares with one that keeps them stay."""
        drops, losses = dict(self.keyed), defaultdict[str | None, set[Hashable]](set)
        for name, key_map in key_maps.items():
            losses[key_map.vocabulary].add(self._lost(name))
        for name, drop in (self.keyed | self.dense | self.mapped).items():
            drops[steps_name(name, "numbered rows" if name in self.dense and name in key_maps else "rows")] = drop
        for name, drop in self.mapped.items():
            vocabulary = key_maps[name].vocabulary
            ids = [steps_name(name, "ids"), key_maps[name].added, vocabulary if len(losses[vocabulary]) == 1 else None]
            drops |= dict.fromkeys(filter(None, ids), drop)
        return drops

    def _find(self, erased: ErasedKeys) -> tuple[str | None, list[str]]:
        """The table's name in this version or, if that is unsure, the names that it may have.

        A table that is named after a dated file gets other digits each day. Where digits tell the table from its
        neighbours, as in `table1` and `table2`, nothing is taken for granted.
        """
        name = self.names.get(erased.table) or self.names.get(erased.short_name or "")
        if name or not erased.width:
            return name, []
        others, stems, stem = set(erased.others), set(map(_stem, erased.others)), _stem(erased.table)
        unknown = [name for name in tables_in(self._manifest) if unwrapped(name) not in others]
        alike = [name for name in unknown if _stem(name) == stem]
        if len(alike) == 1 and stem not in stems:
            return alike[0], []
        entries, matrix_of = self._manifest.entries, self._manifest.matrix_of
        as_wide = (name for name in unknown if entries[matrix_of(name)].form.width == erased.width)
        return None, alike or [name for name in as_wide if _stem(name) not in stems]

    def _named_like(self, found: str, erased: ErasedKeys, all_erased: Container[str]) -> list[str]:
        """New tables that may be this one of another day. They are not if such a neighbour has kept all its keys."""
        stem, entries, matrix_of = _stem(erased.table), self._manifest.entries, self._manifest.matrix_of
        own, others = self.twins(matrix_of(found)), set(erased.others)
        new = [name for name, plain in self._by_stem[stem] if plain not in others and matrix_of(name) not in own]
        if new and any(_stem(other) == stem and other not in all_erased for other in erased.others):
            return []
        return [name for name in new if entries[matrix_of(name)].form.width == erased.width]

    @lazy
    def _by_stem(self) -> dict[str, list[tuple[str, str]]]:
        """Each table's name, also without a wrapper's words."""
        tables = defaultdict(list)
        for name in tables_in(self._manifest):
            tables[_stem(name)].append((name, unwrapped(name)))
        return tables

    def _reach(self, name: str, erased: ErasedKeys) -> None:
        key_maps, matrix = self._manifest.key_maps, self._manifest.matrix_of(name)
        form, over = self._manifest.entries[matrix].form, self.key_maps_over(matrix)
        listing = [other for other in over if key_maps[other].vocabulary]
        if name in key_maps and not erased.by_row:  # The same ids over the same rows are one table.
            listing = [other for other in listing if key_maps[other].vocabulary == key_maps[name].vocabulary]
        if form.key_type or (erased.by_row and not listing and len(form.shape) == 2):
            for twin in self.twins(matrix):
                self._reached[twin].append(erased)
        elif listing and not erased.by_row:
            for alias in listing:
                self._mapped[alias].append(erased)
        elif len(form.shape) == 2 and (listing or not over):  # A hash gives no id a row of its own.
            self.missed[matrix] = erased

    def _lost(self, key_map: str) -> Hashable:
        return self.mapped[key_map].keys if key_map in self.mapped else None

    def _tie(self, name: str) -> Hashable:
        return self._ties.get(name, name)


def tables_in(manifest: Manifest) -> list[str]:
    """A matrix that has ids goes by the name that takes those."""
    mapped = {key_map.matrix for key_map in manifest.key_maps.values()}
    listed = (name for name, entry in manifest.entries.items() if entry.table and not entry.hidden)
    return [*(name for name in listed if name not in mapped), *manifest.key_maps]


def ties_of(manifest: Manifest) -> dict[str, Hashable]:
    return {name: entry.layers[0] for name, entry in manifest.entries.items() if entry.layers}


def rows_for_unknown_ids(key_map: KeyMap, rows: Array) -> Array:
    """Those of the rows that the fallback gives out. MPZCH has none of its own, since it borrows those of known ids."""
    fallback = key_map.fallback
    if isinstance(fallback, HashedRows | RemainderRows):
        masked = isinstance(fallback, HashedRows) and fallback.mask is not None
        within: Array = rows[(rows >= fallback.first) & (rows < fallback.first + fallback.count) | (rows == 0) & masked]
        return within
    if isinstance(fallback, FixedRow | ShardRows):
        return np.intersect1d(rows, fallback.row if isinstance(fallback, FixedRow) else fallback.last_rows)
    return NO_ROWS


def _stem(name: str) -> str:
    return re.sub(r"[0-9]+", "0", unwrapped(name))
