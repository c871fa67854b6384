"""Finding what stored versions hold of erased keys. Versions share layers and batches, so each is read once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from kvexport.backends.contract import Shelf
from kvexport.dtypes import Array
from kvexport.erasure.filters import NO_ROWS, Blank, Drop, Filter, loss_of, rows_named
from kvexport.erasure.hashes import Erasures
from kvexport.erasure.id_tensors import id_tensors
from kvexport.erasure.reach import Reach, rows_for_unknown_ids
from kvexport.format.batch import Batch
from kvexport.format.codes import numbered_codes
from kvexport.format.form import Form
from kvexport.format.manifest import Entry, Layer, Manifest
from kvexport.format.records import Records
from kvexport.format.totals import Totals
from kvexport.tables.stored import StoredEntry
from kvexport.tables.tensors import has_whole_rows

_MOST_BATCHES = 256  # A whole log stays loaded, since each table with erased keys is looked for in it.


class InBatch(NamedTuple):
    """One entry's part of a batch."""

    batch: str
    seed: int


Holder = Layer | InBatch  # An entry's records lie in these.


@dataclass(frozen=True)
class _Naming:
    """Picks the ids of a vocabulary that name certain rows."""

    rows: Blank

    def pick(self, records: Records, form: Form) -> Array:
        return np.isin(records.values.view(np.int64).ravel(), self.rows.rows) & ~records.deleted


@dataclass(frozen=True)
class _Among:
    """Picks the records of certain codes."""

    joined: bytes

    def pick(self, records: Records, form: Form) -> Array:
        return np.isin(records.codes, np.frombuffer(self.joined, form.code))


Picker = Filter | _Naming | _Among


@dataclass
class Clearing:
    """How one version is cleared. The manifest has the totals that it will then have, but its old layers."""

    manifest: Manifest
    filters: dict[str, dict[Holder, Filter]] = field(default_factory=dict)  # By entry.
    unreached: list[str] = field(default_factory=list)  # These entries may keep rows of erased keys.


class Traces:
    def __init__(self, shelf: Shelf, erasures: Erasures) -> None:
        self.shared: set[str] = set()  # Matrices that keep a row of an erased id, since it is not that id's alone.
        self.id_tensors: dict[str, Drop] = {}
        self.copied_seeds: dict[int, int] = {}  # A log layer that two entries can no longer share, and its original.
        self._shelf, self._erasures = shelf, erasures
        self._batch = lru_cache(_MOST_BATCHES)(partial(Batch.load, shelf))
        self._picked: dict[tuple[Holder, Picker], Records] = {}
        self._named: dict[Hashable, Array] = {}  # The rows that erased ids have named, by what tells their matrix.
        self._numbered: dict[tuple[Drop, int], Array] = {}

    def clearings(self, manifests: Sequence[Manifest], fulls: Sequence[int]) -> list[Clearing]:
        """They come together, since one may be all that still tells whose a row of another is.

        `fulls` has the number of the full version that each descends from.
        """
        versions = [(one, Reach(self._erasures, one), full) for one, full in zip(manifests, fulls, strict=True)]
        for manifest, reach, full in versions:
            self.id_tensors |= id_tensors(manifest, reach)
            self._note_named_rows(manifest, reach, full)
        return [self._clearing(*version) for version in versions]

    def _note_named_rows(self, manifest: Manifest, reach: Reach, full: int) -> None:
        """Replaced and deleted ids count too, since their rows stay behind."""
        for name, drop in reach.mapped.items():
            key_map = manifest.key_maps[name]
            found = self._found(str(key_map.vocabulary), manifest.entries[str(key_map.vocabulary)], drop)
            rows, matrix = list(map(rows_named, found.values())), manifest.entries[key_map.matrix]
            for mark in (*matrix.layers[:1], (full, key_map.matrix), _content(matrix), *reach.recorded_as([name])):
                self._named[mark] = Blank.of(self._named.get(mark, NO_ROWS), *rows).rows

    def _clearing(self, manifest: Manifest, reach: Reach, full: int) -> Clearing:
        clearing = Clearing(self._with_own_vocabularies(manifest, reach), unreached=[*reach.renamed, *reach.beside])
        stored = clearing.manifest.all_entries()
        for name, drop in reach.drops(clearing.manifest.key_maps).items():
            if name in stored and (found := self._found(name, stored[name], drop)):
                _enter(clearing, name, dict.fromkeys(found, drop), found)
        for name, drop in reach.dense.items():
            self._blank(clearing, name, self._rows_numbered(drop, stored[name]), NO_ROWS)
        for twins, names in reach.matrices():
            matrix = stored[twins[0]]
            named = self._rows_named(matrix, [*matrix.layers[:1], *((full, twin) for twin in twins)])
            # The row that an id had in another export stays its own until another id gets it.
            ever = np.union1d(named, self._rows_named(matrix, reach.recorded_as(names)))
            used = self._used(manifest, reach, names, ever)
            if len(spared := np.intersect1d(used, named)):
                self.shared.add(manifest.key_maps[names[0]].matrix)
            for name in twins:
                self._blank(clearing, name, np.union1d(spared, np.setdiff1d(ever, used)), spared)
        for name, erased in reach.missed.items():  # Another version may have the very same matrix with its ids.
            if erased.by_row or (rows := self._named.get(_content(stored[name]))) is None:
                clearing.unreached.append(name)
                continue
            for twin in reach.twins(name):
                self._blank(clearing, twin, rows, NO_ROWS)
        return clearing

    def _with_own_vocabularies(self, manifest: Manifest, reach: Reach) -> Manifest:
        key_maps, entries = reach.own_vocabularies(manifest.key_maps), dict(manifest.entries)
        for name, old in manifest.key_maps.items():
            if (own := str(key_maps[name].vocabulary)) != str(old.vocabulary):
                entries[own] = entry = manifest.entries[str(old.vocabulary)]
                if log := entry.log_layer:
                    seed = xxh3_64_intdigest(own.encode(), log.seed)
                    entries[own] = replace(entry, layers=(*entry.layers[:-1], replace(log, seed=seed)))
                    self.copied_seeds[seed] = log.seed
        unused = {m.vocabulary for m in manifest.key_maps.values()} - {m.vocabulary for m in key_maps.values()}
        entries = {name: entry for name, entry in entries.items() if name not in unused}
        return replace(manifest, entries=entries, steps=dict(manifest.steps), key_maps=key_maps)

    def _blank(self, clearing: Clearing, name: str, rows: Array, spared: Array) -> None:
        """A spared row stays where lookups find it. What it held earlier may be an erased id's, and goes."""
        entry = clearing.manifest.entries[name]
        if not len(rows) or not has_whole_rows(entry.form):
            return
        blank = Blank.of(Blank(entry.blank).rows, np.setdiff1d(rows, spared))
        clearing.manifest.entries[name] = replace(entry, blank=blank.joined)
        form, found, filters = entry.form, self._found(name, entry, Blank.of(rows)), dict[Holder, Filter]()
        for holder, records in reversed(found.items()):
            newest_here = np.isin(numbered_codes(spared // form.group, form.records), records.codes)
            filter, spared = Blank.of(np.setdiff1d(rows, spared[newest_here])), spared[~newest_here]
            if not np.array_equal(filter.apply(records, form).values, records.values):
                filters[holder] = filter
        if filters:
            _enter(clearing, name, filters, found)

    def _used(self, manifest: Manifest, reach: Reach, names: list[str], rows: Array) -> Array:
        """Those of the rows that other ids, known or not, get from these key maps."""
        used = [NO_ROWS]
        for name in names if len(rows) else ():
            key_map, drop = manifest.key_maps[name], reach.mapped.get(name)
            used.append(rows_for_unknown_ids(key_map, rows))
            if vocabulary := key_map.vocabulary:
                entry = manifest.entries[vocabulary]
                ids = _newest(self._found(vocabulary, entry, _Naming(Blank.of(rows))), entry.form)
                ids = drop.apply(ids, entry.form) if drop else ids
                if len(ids):  # They may have moved to other rows since.
                    now = _newest(self._found(vocabulary, entry, _Among(ids.codes.tobytes())), entry.form)
                    used.append(np.intersect1d(rows_named(now), rows))
        return np.unique(np.concatenate(used))

    def _rows_named(self, matrix: Entry, marks: Sequence[Hashable]) -> Array:
        rows = Blank.of(*(self._named.get(mark, NO_ROWS) for mark in marks)).rows
        return rows[: np.searchsorted(rows, matrix.form.shape[0])]

    def _rows_numbered(self, drop: Drop, matrix: Entry) -> Array:
        if (key := (drop, matrix.form.shape[0])) not in self._numbered:
            self._numbered[key] = drop.rows_below(matrix.form.shape[0])
        return self._numbered[key]

    def _found(self, name: str, entry: Entry, picker: Picker) -> dict[Holder, Records]:
        """The picked records and deletions of each holder that has some, oldest first."""
        found = {}
        for holder in _holders(entry):
            if (picked := self._picked.get((holder, picker))) is None:
                some = (batch[picker.pick(batch, entry.form)] for batch in self._scan(name, entry, holder))
                picked = self._picked[holder, picker] = Records.join([Records.none(entry.form), *filter(len, some)])
            if len(picked):
                found[holder] = picked
        return found

    def _scan(self, name: str, entry: Entry, holder: Holder) -> Iterator[Records]:
        if isinstance(holder, Layer):
            below = entry.layers.index(holder)
            yield from StoredEntry(self._shelf, name, replace(entry, layers=entry.layers[: below + 1])).scan(
                oldest=below
            )
        elif logged := self._batch(holder.batch).layers.get(self.copied_seeds.get(holder.seed, holder.seed)):
            yield logged.records(entry.form)


def _content(matrix: Entry) -> Hashable:
    return matrix.form, matrix.totals.digest


def _holders(entry: Entry) -> list[Holder]:
    log = entry.log_layer
    return [*entry.layers[:-1], *(InBatch(batch, log.seed) for batch in log.batches)] if log else [*entry.layers]


def _enter(clearing: Clearing, name: str, filters: dict[Holder, Filter], found: dict[Holder, Records]) -> None:
    manifest = clearing.manifest
    entries = manifest.steps if name in manifest.steps else manifest.entries
    entry = replace(entries[name], totals=entries[name].totals - _loss(entries[name], filters, found))
    if log := entry.log_layer:
        layered = dict[Holder, Records](item for item in found.items() if isinstance(item[0], Layer))
        below = (log.below or Totals()) - _loss(entry, filters, layered)
        entry = replace(entry, layers=(*entry.layers[:-1], replace(log, below=below)))
    entries[name], clearing.filters[name] = entry, filters


def _loss(entry: Entry, filters: dict[Holder, Filter], found: dict[Holder, Records]) -> Totals:
    """Totals count only the newest record of each code."""
    holders, codes = list(found)[::-1], [records.codes for records in found.values()][::-1]
    if not holders:
        return Totals()
    newest = np.zeros(sum(map(len, codes)), bool)
    newest[np.unique(np.concatenate(codes), return_index=True)[1]] = True
    starts, lost = np.cumsum([0, *map(len, codes)]), Totals()
    for number in np.flatnonzero(np.add.reduceat(newest, starts[:-1])).tolist():
        if filter := filters.get(holders[number]):
            lost += loss_of(filter, found[holders[number]][newest[starts[number] : starts[number + 1]]], entry)
    return lost


def _newest(found: dict[Holder, Records], form: Form) -> Records:
    records = Records.join([*reversed(found.values()), Records.none(form)])
    return records[np.unique(records.codes, return_index=True)[1]]
