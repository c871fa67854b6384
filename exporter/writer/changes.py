"""From a set of changes to a manifest. Exports, deltas, commits and catching up differ only in their sink."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kvexport.erasure.hashes import Erasures
from kvexport.format.manifest import Entry, KeyMap, Manifest
from kvexport.tables.layouts import layout_in
from kvexport.workers.tasks import Runner
from kvexport.workers.workspace import Workspace
from kvexport.writer.build import build
from kvexport.writer.compare import compare
from kvexport.writer.key_maps import check_key_maps
from kvexport.writer.leave_out import leave_out
from kvexport.writer.plan import Plan
from kvexport.writer.report import Report
from kvexport.writer.ties import retied


class Changes(NamedTuple):
    base: Manifest  # What stays, unless a plan or a key map takes its place.
    plans: Sequence[Plan]
    key_maps: Mapping[str, KeyMap]


class Written(NamedTuple):
    entries: Mapping[str, Entry]
    segments: Mapping[str, int]  # How many records each new one holds.
    batches: tuple[str, ...] = ()
    batch_bytes: int = 0


Sink = Callable[[Sequence[Plan]], Written]


def write(workspace: Workspace, changes: Changes, erasures: Erasures, sink: Sink) -> Manifest:
    base, staying = changes.base, changes.base.all_entries()
    plans, key_maps = leave_out(workspace, erasures, changes.plans, base.key_maps | dict(changes.key_maps), staying)
    written = sink(plans)
    log, log_bytes = base.log + written.batches, base.log_bytes + written.batch_bytes
    added = {key_map.added for key_map in key_maps.values()}
    entries = {name: entry for name, entry in base.entries.items() if not entry.hidden or name in added}
    manifest = replace(base, entries=entries, key_maps=key_maps, log=log, log_bytes=log_bytes)
    manifest = manifest.with_entries(retied(base, written.entries), written.segments)
    check_key_maps(manifest)
    return manifest


def into_layers(runner: Runner, report: Report, plans: Sequence[Plan], *, repack: bool = False) -> Written:
    """The sink for changes of any size. `batched.py` has the one for small ones."""
    layout = layout_in(runner.workspace.model.backend)
    return Written(*build(runner, compare(runner, plans, report, repack=repack), layout, report))
