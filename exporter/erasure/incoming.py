"""What a version that is about to be written must leave out, and which of its rows are then blank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvexport.backends.contract import Shelf
from kvexport.dtypes import Array
from kvexport.erasure.filters import NO_ROWS, Blank, Filter, rows_in, rows_named
from kvexport.erasure.reach import Reach, rows_for_unknown_ids
from kvexport.findings import Finding, refusal, to_paste
from kvexport.format.codes import key_codes
from kvexport.format.manifest import Entry, KeyMap
from kvexport.format.records import Records, overlaid
from kvexport.tables.stored import StoredEntry
from kvexport.tables.tensors import has_whole_rows


class Given(NamedTuple):
    """What the version is given for one entry."""

    entry: Entry
    is_whole: bool  # Otherwise the records lie over those of the base.
    records: Callable[[], Iterator[Records]]


class Incoming:
    def __init__(
        self,
        shelf: Shelf,
        reach: Reach,
        given: Mapping[str, Given],
        key_maps: Mapping[str, KeyMap],
        base: Mapping[str, Entry],
        formerly_blank: Mapping[str, bytes],
    ) -> None:
        """A trainer may drop an erased id but not its row, which only an earlier version's `blank_rows` then tell."""
        self._formerly_blank = formerly_blank
        self._shelf, self._reach, self._given, self._key_maps, self._base = shelf, reach, given, key_maps, base
        self.filters: dict[str, Filter] = {**reach.drops(key_maps)}
        self.blank: dict[str, bytes] = {}
        for name, (entry, *_) in given.items():
            if len(entry.form.shape) == 2 and has_whole_rows(entry.form):
                self._blank(name)

    def _blank(self, name: str) -> None:
        """A blank row stays so until it is written, and also then if it is still that of an erased key."""
        (entry, is_whole, _), reach = self._given[name], self._reach
        over = reach.key_maps_over(name)
        is_mapped = not reach.mapped.keys().isdisjoint(over)
        before = Blank(self._base[name].blank if name in self._base else b"").rows
        if not (len(before) or is_mapped or name in reach.dense):
            return
        count = entry.form.shape[0]
        written = None if is_whole else self._written(name) if len(before) or name in reach.dense else NO_ROWS
        erased = [NO_ROWS]
        if drop := reach.dense.get(name):
            erased.append(drop.rows_below(count) if written is None else written[drop.has(key_codes(written))])
        if is_mapped:
            tables = reach.recorded_as(over)
            former = Blank.of(before, *(Blank(self._formerly_blank.get(table, b"")).rows for table in tables)).rows
            erased.append(self._without_owners(over, former if written is None else np.intersect1d(former, written)))
        blank = Blank.of(*(rows[rows < count] for rows in erased))
        staying = NO_ROWS if written is None else np.setdiff1d(before, written)
        self.blank[name] = Blank.of(blank.rows, staying, Blank(entry.blank).rows).joined
        if blank.joined:
            self.filters[name] = blank

    def _written(self, name: str) -> Array:
        """A record of several rows comes with those that were not written, and a blank one among them is zeros."""
        form, rows = self._given[name].entry.form, [NO_ROWS]
        for batch in self._given[name].records():
            numbers = rows_in(batch, form)
            rows.append(numbers if form.group == 1 else numbers[batch.values.reshape(len(numbers), -1).any(axis=1)])
        return np.concatenate(rows)

    def _without_owners(self, names: Sequence[str], blank: Array) -> Array:
        """Of the blank rows and those of the erased ids that are given, the ones that no other id gets."""
        maps, named = [(self._key_maps[name], self._reach.mapped.get(name)) for name in names], [blank]
        for key_map, drop in maps:
            if drop and (ids := self._given.get(key_map.vocabulary or "")):
                named += [rows_named(batch[drop.has(batch.codes)]) for batch in ids.records()]
        rows = np.unique(np.concatenate(named))
        for key_map, drop in maps if len(rows) else ():
            rows = np.setdiff1d(rows, rows_for_unknown_ids(key_map, rows))
            for batch in self._vocabulary(key_map.vocabulary or ""):
                sharing = batch[np.isin(batch.values.view(np.int64).ravel(), rows)]
                rows = np.setdiff1d(rows, rows_named(sharing[~drop.has(sharing.codes)] if drop else sharing))
        return rows

    def _vocabulary(self, name: str) -> Iterator[Records]:
        given = self._given.get(name)
        streams = [given.records()] if given else []
        if name in self._base and not (given and given.is_whole):
            streams.append(StoredEntry(self._shelf, name, self._base[name]).scan())
        return overlaid(streams)


def doubts(model: str, reach: Reach, given: Mapping[str, Given]) -> Iterator[Finding]:
    """A version that may hold erased rows is refused, since one that is only held back would keep them."""
    for name, erased in (reach.beside | reach.renamed | reach.missed).items():
        if name not in given or not given[name].is_whole:
            continue
        lift = f"`{to_paste('kvexport', 'lift', model, erased.table, '--all')}`"
        if erased is reach.beside.get(name):
            yield refusal(
                f"keys were erased from {erased.table!r}, and {name!r} is new and named like it, so it may bring those "
                f"people back. If it replaces that table, give {to_paste('--exclude', erased.table)}. To keep both, "
                f"run {lift}, export them, and erase the keys from each table that they belong to"
            )
        elif name not in reach.missed:
            yield refusal(
                f"keys were erased from {erased.table!r}, which this version lacks. If {name!r} is that table, give "
                f"{to_paste('--rename', f'{name}={erased.table}')}; if it is gone for good, run {lift}"
            )
        elif erased.by_row:
            yield refusal(
                f"rows were erased from {name!r} by their numbers, but this version gives it ids, so there is no "
                f"telling whose those were. Run {lift}, export it, and erase those people by their ids"
            )
        else:
            yield refusal(
                f"ids were erased from {name!r}, but this version has no list of its ids, so it would bring their "
                "rows back. Give the ids with --keys"
            )
