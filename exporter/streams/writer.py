"""The DBWriter of a stream. It notes each key's step, and stores a small version's records as one batch."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec.structs import replace as changed

from kvexport.dtypes import Array, key_type_of
from kvexport.format.batch import Batch, Logged
from kvexport.format.codes import EVERYTHING, within
from kvexport.format.manifest import LOG, Entry, Layer, Manifest, StepsOf, steps_name
from kvexport.format.records import Records, batches_of
from kvexport.format.totals import Totals
from kvexport.options import WriteOptions
from kvexport.streams.updates import Call, Update
from kvexport.tables.opened import Opener
from kvexport.tables.stored import fetch_together
from kvexport.versions.admission import Moves
from kvexport.versions.lease import Lease
from kvexport.workers.workspace import Workspace
from kvexport.writer.dbwriter import DBWriter
from kvexport.writer.plan import Plan
from kvexport.writer.publish import Draft, Origin
from kvexport.writer.staging import Declared, Part, Stager
from kvexport.writer.tally import Tally

MAX_BATCH_BYTES = 32 << 20  # A larger version is an ordinary delta, since every reader holds all batches in memory.
_STEPS_OF: dict[Call, StepsOf] = {
    "add_rows": "rows",
    "add_rows_by_number": "numbered rows",
    "add_keys": "ids",
    "delete_rows": "ids",
}


class StreamWriter(DBWriter):
    def __init__(
        self,
        lease: Lease,
        options: WriteOptions,
        origin: Origin,
        opener: Opener,
        *,
        nbytes: int,
        positions: Moves | None = None,
    ) -> None:
        """`nbytes` is about as much as it will be given. The `positions` enter the catalog with the version."""
        self._shared_opener, self._positions, self._is_batched = opener, positions or {}, nbytes <= MAX_BATCH_BYTES
        self._held: dict[str, list[Records]] = {}
        self._new_ids: dict[str, set[int | bytes]] = {}
        self._tensor_steps: dict[str, int] = {}
        super().__init__(lease, replace(options, on_duplicate="last"), origin._replace(streamed=True))
        self._recorded = self._base.options
        self.base = self.manifest = self._base  # Once it has finished, `manifest` is the new version's.

    def apply(self, update: Update) -> None:
        """Its name must be a full one, and no key may come twice."""
        call, name, keys, values = update.call, update.name, update.keys, update.values
        if not len(update.steps):
            return
        if call == "add":
            self.add(name, values)
            self._tensor_steps[name] = int(update.steps[0])
            return
        if call == "delete_rows":
            self.delete_rows(name, keys)
        elif call == "add_keys":
            self.add_keys(name, keys, values)
            self._new_ids.setdefault(name, set()).update(keys.tolist() if self._options.stage is None else ())
        else:
            with self._step(name, self._table_names):
                self._calls.add_rows(name, keys, values, by_row=call == "add_rows_by_number")
        self.note_steps(update)

    def has_rows(self, table: str, ids: Array) -> Array:
        """Which ids of a key map have a row, in the base or from this writer."""
        new = self._new_ids.get(table, set())
        is_new = np.array([key in new for key in ids.tolist()], bool)
        is_new |= self._calls.base_snapshot.lookup(table, ids).found
        return is_new

    def note_steps(self, update: Update) -> None:
        if not len(update.steps):
            return
        is_mapped = update.name in self._base.key_maps or update.name in self._stager.part.key_maps
        name = steps_name(update.name, _STEPS_OF[update.call] if is_mapped else "rows")
        key_type = "string" if update.keys.dtype.hasobject else key_type_of(update.keys.dtype)
        self._stager.part.declare(name, Declared("int64", (1,), key_type, table=False))
        self._stager.add_rows(name, key_type, update.keys, update.steps.astype(np.int64)[:, None])

    def _equipment(self) -> tuple[Stager, Opener]:
        stager = _Holder(self._workspace, self._held) if self._is_batched else Stager(self._workspace)
        return stager, self._shared_opener

    def _write(self) -> Draft:
        draft = super()._write()
        for name, step in self._tensor_steps.items():
            draft.manifest.entries[name] = changed(draft.manifest.entries[name], step=step)
        self.manifest = draft.manifest
        return replace(draft, positions=self._positions)

    def _plan(self, part: Part, base: Manifest) -> list[Plan]:
        plans = []
        for plan in super()._plan(part, base):
            if plan.name in self._held and part.entries[plan.name].slices:
                raise ValueError(f"{plan.name!r} was given whole and then in rows, which takes two versions")
            if plan.partial and plan.base:
                plan = replace(plan, entry=changed(plan.entry, step=plan.base.step))
            if plan.name in self._held:
                plan = replace(plan, feed=HeldFeed(_settled(plan, self._held[plan.name])))
            plans.append(plan)
        return plans

    def _store(self, plans: list[Plan], manifest: Manifest) -> tuple[dict[str, Entry], dict[str, int]]:
        if not self._is_batched:
            return super()._store(plans, manifest)
        workspace, shelf = self._workspace, self._lease.model.shelf
        opened = self._opener.open(shelf, manifest)
        given = {
            plan.name: Records.join(
                [*plan.feed.records(workspace, EVERYTHING, Tally())] or [Records.none(plan.entry.form)]
            )
            for plan in plans
        }
        updated = [plan.name for plan in plans if plan.partial and plan.base]
        replaced = fetch_together([(opened[name], given[name].codes) for name in updated])
        old = {
            name: Records(given[name].codes, values, given[name].texts)[found]
            for name, (values, found) in zip(updated, replaced, strict=True)
        }
        entries = {plan.name: _logged(plan, given[plan.name], old.get(plan.name)) for plan in plans}
        batch = Batch(workspace.new_name("batch"), {})
        for plan in plans:
            if (layer := entries[plan.name].log_layer) and not (plan.base and plan.base.log_layer == layer):
                batch.layers[layer.seed] = Logged.of(given[plan.name])
        if batch.layers:
            self.draft_report.bytes_written = batch.store(shelf)
            manifest.log += (batch.name,)
            manifest.log_bytes += self.draft_report.bytes_written
        return entries, {}


@dataclass(frozen=True)
class HeldFeed:
    """Finished records that are in memory."""

    held: Records

    def size(self) -> Totals:
        return Totals(len(self.held), 0, self.held.text_bytes)

    def clip(self, span: range) -> HeldFeed:
        return HeldFeed(self.held[within(self.held.codes, span)])

    def records(self, workspace: Workspace, span: range, tally: Tally) -> Iterator[Records]:
        return (self.held[some] for some in batches_of(len(self.held), self.held.values.shape[1]))


class _Holder(Stager):
    """Keeps rows in memory, since there are few."""

    def __init__(self, workspace: Workspace, held: dict[str, list[Records]]) -> None:
        super().__init__(workspace)
        self._kept = held

    def add_records(self, name: str, records: Records) -> None:
        self._kept.setdefault(name, []).append(records)


def _settled(plan: Plan, arrived: Sequence[Records]) -> Records:
    """Sorted and encoded, with the last record of each code."""
    form, joined = plan.entry.form, Records.join(arrived)
    last = joined[len(joined) - 1 - np.unique(joined.codes[::-1], return_index=True)[1]]
    return replace(last, values=Tally().encode(plan.name, form, last.values.view(form.element)))


def _logged(plan: Plan, new: Records, replaced: Records | None) -> Entry:
    """The entry with these records in its log layer. Without `replaced`, they are all that it holds."""
    entry, base = plan.entry, plan.base
    totals = Totals.of(new.without_deleted(), entry.form, table=entry.table)
    if base and (not len(new) if replaced is not None else totals.same_content(base.totals)):
        return changed(entry, totals=base.totals, layers=base.layers)
    below, layer = changed(entry, totals=Totals()), None
    if base and replaced is not None:
        totals = base.totals + totals - Totals.of(replaced, entry.form, table=entry.table)
        below, layer = base.below_log(), base.log_layer
    layer = layer or Layer((), 0, 0, 0, layout=LOG, seed=secrets.randbits(63), below=below.totals)
    layers = (*below.layers, changed(layer, records=layer.records + len(new))) if len(new) else ()
    return changed(entry, totals=totals, layers=layers)
