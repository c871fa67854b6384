"""What a head has from after some step, as updates for another version."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, takewhile

import numpy as np
from msgspec.structs import replace

from kvexport.dtypes import Array
from kvexport.errors import CheckpointError
from kvexport.format.codes import key_codes
from kvexport.format.manifest import Entry, Manifest, StepsOf, steps_name
from kvexport.format.records import batches_of
from kvexport.snapshots.snapshot import Snapshot
from kvexport.streams.heads import Head
from kvexport.streams.numbering import NO_ROW, Ids
from kvexport.streams.updates import NOTHING, Update
from kvexport.tables.opened import Opener
from kvexport.tables.tensors import read_whole
from kvexport.versions.model import Model
from kvexport.writer.tally import keys_of

_KINDS: tuple[StepsOf, ...] = ("ids", "rows", "numbered rows")
_Stepped = tuple[Array, Array]  # Keys, and the step of each.


class LaterSteps:
    def __init__(self, model: Model, head: Head, seen: Manifest, step: int, opener: Opener) -> None:
        """Much of what an earlier head, `seen`, had too is left out. Writing a key over again does no harm."""
        manifest = head.manifest
        self.head, self._step, self._snapshot = head, step, Snapshot.of(model, 0, manifest, opener)
        self._unseen: dict[str, dict[StepsOf, int]] = {}  # The first layer of each entry of steps that may have news.
        cut, self.nbytes = {}, 0  # At most.
        for table in dict.fromkeys(manifest.table_names().values()):
            for of in (of for of in _KINDS if steps_name(table, of) in manifest.steps):
                name = steps_name(table, of)
                cut[name], oldest = _since(seen.steps.get(name), manifest.steps[name])
                self._unseen.setdefault(table, {})[of] = oldest
                self.nbytes += sum(layer.records for layer in cut[name].layers[oldest:]) * (self._row_bytes(table) + 32)
        # Only the batches since `seen` are read, if all the logs of steps allow that.
        logs = (entry.log_layer.batches for entry in cut.values() if entry.log_layer)
        log = max(logs, key=len, default=())
        self._steps = opener.open(model.shelf, Manifest({}, {}, {}, log=log, steps=cut).linked())
        self._tensors = {
            name: entry.step or 0
            for name, entry in manifest.entries.items()
            if (entry.step or 0) > step and not _is_seen(entry, seen.entries.get(name))
        }
        self.nbytes += sum(manifest.entries[name].nbytes for name in self._tensors)

    def updates(self, target: Head) -> Iterator[Update]:
        """They are still to be fitted to the target, but their row numbers mean the same there.

        The ids of all tables come before any vector, since tables may share them.
        """
        numbered = {table: list(self._keys(table, "numbered rows")) for table in self._unseen}
        for name, step in self._tensors.items():
            whole = self.head.names.fitted("add", name, (), read_whole(self.head.entries[name]), np.array([step]))
            if whole.call == "add":
                yield Update("add", name, NOTHING, whole.values, whole.steps)
            else:  # Release 0.2 stored a matrix that has ids whole.
                numbered.setdefault(whole.name, []).append((whole.keys, whole.steps))
        tables = [(table, name) for table in numbered for name in self._names_in(target, table)]
        by_id: dict[tuple[str, str], list[_Stepped]] = {}
        for table, name in tables:
            by_id[table, name] = list(self._keys(table, "ids"))
            if self.head.names.vocabulary(table):
                yield from self._of_ids(table, target, name, by_id[table, name], numbered[table])
            else:
                yield from (self._by_number(table, name, *some) for some in numbered[table])
        for table, name in tables:
            is_keyed = _kind(self.head.manifest, table) == "keys" and not self.head.names.vocabulary(table)
            for keys, steps in chain(by_id[table, name], self._keys(table, "rows")):
                vectors, found = self._snapshot.lookup(table, keys)
                yield Update("add_rows", name, keys, vectors, steps)[found]
                if is_keyed and target.manifest.matrix_of(name) in target.entries:
                    yield Update("delete_rows", name, keys, NOTHING, steps)[~found]

    def _names_in(self, target: Head, table: str) -> list[str]:
        """A target that has untied the table's names gets its rows under each."""
        names = list(dict.fromkeys(map(target.names.table, self.head.names.aliases(table))))
        is_new = table in self._tensors and names[0] not in target.entries
        if not is_new and any(_kind(self.head.manifest, table) != _kind(target.manifest, name) for name in names):
            raise CheckpointError(f"{table!r} has another kind of keys than the rows that were streamed to it")
        return names

    def _of_ids(
        self, table: str, target: Head, name: str, changed: list[_Stepped], numbered: list[_Stepped]
    ) -> Iterator[Update]:
        """Ids keep the trainer's rows unless the target has renumbered. `changed` becomes those that need vectors."""
        listing, new_listing = self.head.listing(table), target.listing(name)
        if not (listing and (changed or numbered)):
            return
        old = Ids.read(listing.vocabulary)
        new = Ids.read(new_listing.vocabulary) if new_listing else Ids(old.codes[:0], old.keys[:0], old.rows[:0])
        staying = ~np.isin(new.codes, np.concatenate([new.codes[:0], *(key_codes(ids) for ids, _ in changed)]))
        before, rows = old.rows_of(new.codes), new_listing.rows if new_listing else 0
        is_alike = not (staying & (before != NO_ROW) & (before != new.rows)).any()
        may_place = is_alike and len(target.names.sharers(name)) == len(self.head.names.sharers(table))
        for at, (ids, steps) in enumerate(changed):
            numbers, found = old.rows_of(key_codes(ids)), self._snapshot.lookup(table, ids).found
            is_free = ~np.isin(numbers, new.rows[staying & (before == NO_ROW)])
            placed = (numbers != NO_ROW) & (numbers < rows) & is_free & found & may_place
            # The row that an id had in the checkpoint may be another's by now.
            yield Update("delete_rows", name, ids, NOTHING, steps)[~placed if is_alike else ~found]
            yield Update("add_keys", name, ids, numbers, steps)[placed]
            is_current = placed & new.are_free(numbers)  # A spare row is as the checkpoint has it, or written later.
            changed[at] = ids[~is_current], steps[~is_current]
        for numbers, steps in numbered:
            places, ids = old.owners(numbers)
            unnamed = old.are_free(numbers) & (numbers < rows) & (is_alike | new.are_free(numbers))
            yield self._by_number(table, name, numbers[unnamed], steps[unnamed])
            changed.append((ids, steps[places]))

    def _by_number(self, table: str, name: str, numbers: Array, steps: Array) -> Update:
        vectors, found = self._snapshot.lookup(table, numbers, by_row=True)
        return Update("add_rows_by_number", name, numbers, vectors, steps)[found]

    def _keys(self, table: str, of: StepsOf) -> Iterator[_Stepped]:
        """Some of a table's keys that were last streamed at a later step, and those steps."""
        if (oldest := self._unseen.get(table, {}).get(of)) is None:
            return
        steps = self._steps[steps_name(table, of)]
        for batch in steps.scan(oldest=oldest):
            later = batch[(batch.values.view(np.int64)[:, 0] > self._step) & ~batch.deleted]
            for some in batches_of(len(later), self._row_bytes(table)):
                yield keys_of(later[some], steps.form), later[some].values.view(np.int64)[:, 0]

    def _row_bytes(self, table: str) -> int:
        form = self.head.manifest.entries[self.head.manifest.matrix_of(table)].form
        return form.width * form.element.itemsize


def _kind(manifest: Manifest, table: str) -> object:
    """Keys and ids are alike. A table that a version lacks is made anew, which only a keyed one can be."""
    if key_map := manifest.key_maps.get(table):
        return "keys" if key_map.vocabulary else key_map.fallback
    return "row numbers" if table in manifest.entries and not manifest.entries[table].form.key_type else "keys"


def _is_seen(entry: Entry, seen: Entry | None) -> bool:
    return seen is not None and seen.step == entry.step and seen.same_content(entry)


def _since(seen: Entry | None, steps: Entry) -> tuple[Entry, int]:
    """Gives an entry of steps, cut down, and the first of its layers that can hold anything new."""
    old, new = (seen.layers if seen else ()), steps.layers
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))))
    before, now = seen.log_layer if seen else None, steps.log_layer
    if not (before and now and shared == len(new) - 1 and before.seed == now.seed):
        return steps, shared
    if now.batches[: len(before.batches)] == before.batches:
        now = replace(now, batches=now.batches[len(before.batches) :], records=now.records - before.records)
    return replace(steps, layers=(*new[:-1], now)), shared
