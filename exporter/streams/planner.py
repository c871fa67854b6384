"""Laying updates over a version: each row is given its place there, and the writer stores the changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from kvexport.dtypes import Array, KeyType, key_type_of, name_of
from kvexport.erasure.hashes import Erasures
from kvexport.errors import CheckpointError, NotFoundError
from kvexport.format.codes import find, key_codes, numbered_codes
from kvexport.format.form import Form
from kvexport.format.manifest import Entry, KeyMap, Manifest, StepsOf, steps_name
from kvexport.format.records import Records
from kvexport.format.totals import Totals
from kvexport.keys import as_keys
from kvexport.options import ContentOptions
from kvexport.streams.heads import Head
from kvexport.streams.names import Names, require_like
from kvexport.streams.steps import counted
from kvexport.streams.updates import Call, Update
from kvexport.tables.stored import StoredEntry
from kvexport.workers.tasks import HERE, Runner
from kvexport.workers.workspace import Workspace
from kvexport.writer.batched import into_batch
from kvexport.writer.changes import Changes, into_layers, write
from kvexport.writer.feeds.held import HeldFeed, records_of
from kvexport.writer.forms import choose
from kvexport.writer.gate import act
from kvexport.writer.plan import Plan, new_entries
from kvexport.writer.report import Report
from kvexport.writer.staging import Declared, row_values
from kvexport.writer.tally import Tally

MAX_BATCH_BYTES = 32 << 20  # More is written as layers, since every reader holds all batches in memory.
_STEPS_OF: dict[Call, StepsOf] = {
    "add_rows": "rows",
    "add_rows_by_number": "numbered rows",
    "add_keys": "ids",
    "delete_rows": "ids",
}


def lay_over(
    workspace: Workspace, head: Head, updates: Sequence[Update], nbytes: int, erasures: Erasures, report: Report
) -> Manifest:
    """The updates must be fitted to the head, and their row numbers mean the same there as to the trainer.

    `nbytes` is the size of all that is to be written, of which they may be a part.
    """
    is_batched = nbytes <= MAX_BATCH_BYTES
    changes = _Planner(head.names, head.entries, is_batched).changes(updates)
    act(new_entries(changes.plans, head.manifest.entries) if head.manifest.entries else (), report)
    if is_batched:
        return write(workspace, changes, erasures, partial(into_batch, workspace, head.entries, report))
    for plan in changes.plans:  # Small entries share a segment, which each would otherwise open anew.
        if plan.base:
            head.entries[plan.name].preload()
    return write(workspace, changes, erasures, partial(into_layers, Runner(workspace, HERE), report))


class _Planner:
    def __init__(self, names: Names, stored: Mapping[str, StoredEntry], is_batched: bool) -> None:
        self._names, self._base, self._stored, self._is_batched = names, names.manifest, stored, is_batched
        self._entries = self._base.all_entries()  # With those that are new, or have a new form or step.
        self._given = defaultdict[str, list[Records]](list)  # Of several records of a code, the last counts.
        self._whole: set[str] = set()  # These keep nothing of the base.
        self._key_maps: dict[str, KeyMap] = {}

    def changes(self, updates: Iterable[Update]) -> Changes:
        by_id = defaultdict[str, list[Update]](list)
        for update in filter(len, updates):
            if self._names.vocabulary(update.name) and update.call != "add_rows_by_number":
                by_id[update.name].append(update)
            else:
                self._apply(update)
            if update.call != "add":
                self._note_steps(update)
        for table, ours in by_id.items():
            self._apply_by_id(table, ours)
        return Changes(self._base, list(map(self._plan, self._given)), self._key_maps)

    def _apply(self, update: Update) -> None:
        name, key_map = self._names.entry_of(update.name), self._base.key_maps.get(update.name)
        try:
            if update.call == "add":
                self._add(name, update.values, int(update.steps[0]))
            elif name not in self._entries or self._entries[name].form.key_type:
                self._change_keyed(name, update)
            elif key_map and key_map.fallback and update.call == "add_rows":
                self._put_rows(name, key_map.fallback.rows(update.keys), update.values)
            else:
                self._put_rows(name, update.keys, update.values)
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(f"{update.name!r}: {error}") from None

    def _add(self, name: str, tensor: Array, step: int) -> None:
        entry = self._entries.get(name)
        if entry is None or entry.form.shape != tensor.shape:
            declared = Declared(name_of(tensor.dtype), tensor.shape)
            entry = choose(name, declared, ContentOptions(), entry)
        form, records = records_of(name, entry.form, tensor)
        self._entries[name], self._given[name] = replace(entry, form=form, step=step), [records]
        self._whole.add(name)

    def _change_keyed(self, name: str, update: Update) -> None:
        if name not in self._entries:
            if update.call == "delete_rows":
                raise NotFoundError(f"the model has no table {name!r} to delete rows from", "table")
            row_values(name, update.values[:0])  # It refuses rows of no or too many bytes.
            declared = Declared(name_of(update.values.dtype), update.values.shape[1:], _key_type(update.keys))
            self._entries[name] = choose(name, declared, ContentOptions(), None)
        entry = self._entries[name]
        keys = update.keys if name in self._base.entries else as_keys(update.keys, entry.form.key_type or "int64")
        self._given[name].append(_records(name, entry, keys, None if update.call == "delete_rows" else update.values))

    def _apply_by_id(self, table: str, updates: Sequence[Update]) -> None:
        """An id that the vocabulary has keeps its vector in its row of the matrix, and any other among the added."""
        key_map, matrix = self._base.key_maps[table], self._names.entry_of(table)
        vocabulary, added = str(key_map.vocabulary), self._added(table)
        ids, vectors = [], [Records.none(added.form)]
        for update in updates:
            given = None if update.call == "delete_rows" else update.values
            if update.call != "add_rows":
                rows = None if given is None else given[:, None]
                ids.append(_records(vocabulary, self._entries[vocabulary], update.keys, rows))
            if update.call != "add_keys":
                vectors.append(_records(table, added, update.keys, given))
            elif key_map.added:  # An id that gets a row takes its vector along.
                values, found = self._stored[key_map.added].fetch(ids[-1].codes)
                vectors.insert(0, Records.of(update.keys, values)[found])
        if ids:
            self._given[vocabulary] = ids  # Tables that share it are given the same.
        last = Records.join(vectors)
        last = last[np.sort(_last_of(last.codes))]  # They keep their order, since two ids may share a row.
        numbers, has_row = self._read(vocabulary, last.codes)
        if (in_matrix := has_row & ~last.deleted).any():
            self._put_values(matrix, numbers.view(np.int64)[in_matrix, 0], last.values[in_matrix])
        elsewhere, gone = last[~has_row & ~last.deleted], last.codes[last.deleted]
        if key_map.added:
            gone = np.concatenate([gone, *(some.without_deleted().codes for some in ids)])
        elif len(elsewhere):
            key_map = replace(key_map, added=f"added rows of {table}")
            self._entries[str(key_map.added)] = added
            for alias in self._names.aliases(table):
                self._key_maps[alias] = replace(self._base.key_maps[alias], added=key_map.added)
        if key_map.added and (len(gone) or len(elsewhere)):
            self._given[key_map.added] += [Records.tombstones(gone, added.form.value_bytes), elsewhere]

    def _added(self, table: str) -> Entry:
        key_map = self._base.key_maps[table]
        form, ids = self._entries[key_map.matrix].form, self._entries[str(key_map.vocabulary)].form
        return Entry(Form(form.dtype, form.stored, form.width, ids.key_type), table=True, hidden=True)

    def _put_rows(self, matrix: str, numbers: Array, vectors: Array) -> None:
        entry = self._entries[matrix]
        require_like(entry, vectors)
        if len(outside := numbers[numbers.view(np.uint64) >= entry.form.shape[0]]):
            raise ValueError(f"it is {Declared.of(entry)}, which has no row {outside[0]}")
        one_row = Form(entry.form.dtype, entry.form.stored, entry.form.width)
        self._put_values(matrix, numbers, Tally().encode(matrix, one_row, vectors))

    def _put_values(self, matrix: str, numbers: Array, values: Array) -> None:
        form = self._entries[matrix].form
        if form.group == 1:
            self._given[matrix].append(Records(numbered_codes(numbers, form.records), values))
            return
        records, which = np.unique(numbers // form.group, return_inverse=True)
        codes = numbered_codes(records, form.records)
        whole = self._read(matrix, codes)[0]
        whole.reshape(len(codes), form.group, -1)[which, numbers % form.group] = values
        self._given[matrix].append(Records(codes, whole))

    def _note_steps(self, update: Update) -> None:
        name = steps_name(update.name, _STEPS_OF[update.call] if update.name in self._base.key_maps else "rows")
        entry = self._entries.setdefault(name, Entry(Form("int64", "int64", 1, _key_type(update.keys)), False))
        key_type = entry.form.key_type or "int64"
        keys = update.keys if _key_type(update.keys) == key_type else as_keys(update.keys, key_type)
        self._given[name].append(Records.of(keys, update.steps.astype(np.int64)[:, None].view(np.uint8)))

    def _read(self, name: str, codes: Array) -> tuple[Array, Array]:
        """An entry's values as the updates so far have left them, and which codes it has."""
        if name in self._whole:
            values, found = np.zeros((len(codes), self._entries[name].form.value_bytes), np.uint8), codes != codes
        else:
            values, found = self._stored[name].fetch(codes)
        if name in self._given:
            given = self._settled(name)
            is_given, places = find(given.codes, codes)
            values[is_given], found[is_given] = given.values[places], ~given.deleted[places]
        return values, found

    def _settled(self, name: str) -> Records:
        """Sorted, with the last record of each code."""
        records = Records.join(self._given[name])
        self._given[name] = [records := records[_last_of(records.codes)]]
        return records

    def _plan(self, name: str) -> Plan:
        entry, records = self._entries[name], self._settled(name)
        base = self._stored[name].entry if name in self._stored else None
        base = base if base and base.form == entry.form else None
        feed = HeldFeed(records if base else records.without_deleted())
        is_steps = name in self._base.steps
        if is_steps and not self._is_batched:
            base = counted(self._stored[name])
        entry = replace(entry, totals=Totals(), layers=(), blank=b"")
        return Plan(name, entry, feed, base, name not in self._whole, counted=is_steps and self._is_batched)


def _records(name: str, entry: Entry, keys: Array, vectors: Array | None) -> Records:
    """Without vectors, the keys are deleted."""
    if vectors is None:
        return Records.tombstones(key_codes(keys), entry.form.value_bytes, keys if keys.dtype.hasobject else None)
    require_like(entry, vectors)
    return Records.of(keys, Tally().encode(name, entry.form, vectors))


def _last_of(codes: Array) -> Array:
    """The place at which each code comes last, in the order of the codes."""
    order = codes.argsort()
    ascending = codes[order]
    if (differs := ascending[:-1] != ascending[1:]).all():
        return order
    last: Array = np.maximum.reduceat(order, np.flatnonzero(np.append(True, differs)))
    return last


def _key_type(keys: Array) -> KeyType:
    return "string" if keys.dtype.hasobject else key_type_of(keys.dtype)
