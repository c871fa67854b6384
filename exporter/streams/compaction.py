"""Compaction: the head's log becomes layers, while the stream goes on. No row changes, so neither does the number."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from dataclasses import replace as changed

from msgspec.structs import replace

from kvexport.format.catalog import COMPACTION, Catalog, Version
from kvexport.format.manifest import Entry, Layer, Manifest
from kvexport.format.records import Records
from kvexport.format.totals import Totals
from kvexport.streams.steps import counted
from kvexport.tables.layouts import layout_in
from kvexport.tables.opened import Opener
from kvexport.tables.stored import StoredEntry
from kvexport.versions.cleanup import clear_abandoned, is_abandoned
from kvexport.versions.lease import Lease
from kvexport.versions.model import Model
from kvexport.versions.successors import successor, swap_in
from kvexport.workers.tasks import HERE, Runner
from kvexport.workers.workspace import Workspace
from kvexport.writer.build import build
from kvexport.writer.compare import layers_to_keep
from kvexport.writer.feeds.stored import size_from
from kvexport.writer.plan import Plan
from kvexport.writer.report import Report
from kvexport.writer.tally import Tally

# Training writes the same rows again and again. Rewriting a table any sooner would cost more than the stream carries.
_MOST_CHANGED = 1.5


def compact(model: Model, opener: Opener, *, wait: bool = False) -> None:
    """One process compacts at a time. With `wait`, the others return only once it has ended.

    With the stream's own opener, the log is not held in memory twice.
    """
    rivals = [pending for pending in model.catalog().pending.values() if pending.work == COMPACTION]
    if any(map(is_abandoned, rivals)):
        clear_abandoned(model)
    with Lease.begin(model, "live", COMPACTION) as lease:
        if _compacting(model)[:1] == [lease.export]:
            _compact(lease, opener)
    while wait and _compacting(model):
        time.sleep(0.1)


def _compacting(model: Model) -> list[str]:
    pending = model.catalog().pending
    return [export for export, one in pending.items() if one.work == COMPACTION and not is_abandoned(one)]


def _compact(lease: Lease, opener: Opener) -> None:
    model, workspace = lease.model, Workspace(lease.model, lease.export)
    assert lease.pending.base
    start = model.manifest(lease.pending.base)
    if not start.log:
        return
    logged = [stored for stored in opener.open(model.shelf, start).values() if stored.below]
    plans, first_with = [], dict[tuple[Layer, ...], str]()
    for stored in logged:  # Tied weights stay on the same layers.
        twin = first_with.setdefault(stored.entry.layers, stored.name)
        plans.append(
            changed(_plan(stored, is_steps=stored.name in start.steps), same_as=None if twin == stored.name else twin)
        )
    entries, segments = build(Runner(workspace, HERE), plans, layout_in(model.backend), Report(model.name))
    model.shelf.prefetch(list(segments))
    seeds = logged[0].log.seeds()

    def the_head(catalog: Catalog) -> list[Version]:
        return list(filter(None, [catalog.head()]))

    def compacted(head: Version) -> Version:
        """If the head has left the start's log behind, the work is simply dropped."""
        if not (manifest := _compacted(start, seeds, entries, segments, model.manifest(head))):
            return head
        return replace(successor(lease, head, manifest)[0], compacted=True)

    swap_in(lease, the_head, lambda heads: list(map(compacted, heads)))


def _plan(stored: StoredEntry, *, is_steps: bool) -> Plan:
    logged, below = stored.logged(), stored.entry.below_log()
    kept = layers_to_keep(below, len(logged), _MOST_CHANGED)
    size = Totals(len(logged), 0, logged.text_bytes) + size_from(below, kept)
    feed = _OpenFeed(stored, kept, size)
    entry = counted(stored) if is_steps else stored.entry
    return Plan(stored.name, replace(entry, layers=below.layers[:kept]), feed, counted=True)


@dataclass(frozen=True)
class _OpenFeed:
    """An open entry's layers from `oldest` on, with its log."""

    stored: StoredEntry
    oldest: int
    at_most: Totals

    def size(self) -> Totals:
        return self.at_most

    def clip(self, span: range) -> _OpenFeed:
        return self

    def records(self, workspace: Workspace, span: range, tally: Tally) -> Iterator[Records]:
        return self.stored.scan(span, self.oldest)


def _compacted(
    start: Manifest, logged: set[int], entries: Mapping[str, Entry], segments: Mapping[str, int], head: Manifest
) -> Manifest | None:
    """The head, with the compacted entries under what was streamed since the start.

    `logged` has the seeds of all layers that have records in the start's batches.
    """
    if head.log[: len(start.log)] != start.log:
        return None
    entries_now, before = {}, start.all_entries()
    seeds = {layer.seed: name for name, entry in before.items() if (layer := entry.log_layer)}
    for name, entry in head.all_entries().items():
        if (layer := entry.log_layer) and layer.seed in logged:
            if layer.seed not in seeds:  # The start had replaced this layer, and a rollback has brought it back.
                return None
            old, compacted = before[seeds[layer.seed]], entries[seeds[layer.seed]]
            if entry.layers[:-1] != old.layers[:-1]:
                return None
            since = replace(layer, records=layer.records - old.layers[-1].records, below=compacted.totals)
            totals = compacted.totals if name in head.steps else entry.totals
            entries_now[name] = replace(entry, totals=totals, layers=compacted.layers + (since,) * bool(since.records))
    rest = replace(head, log=head.log[len(start.log) :], log_bytes=head.log_bytes - start.log_bytes)
    return rest.with_entries(entries_now, segments)
