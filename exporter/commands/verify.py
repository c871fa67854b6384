"""Proof that a version is as it was written, and that it is what a checkpoint holds."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from kvexport.commands.inherited import inherited
from kvexport.commands.read import read_source
from kvexport.commands.source import Source
from kvexport.erasure.record import read_erased, require_cleared
from kvexport.errors import StoreError
from kvexport.format.catalog import Version
from kvexport.format.manifest import Entry, KeyMap, Manifest
from kvexport.format.records import Records
from kvexport.format.totals import Totals
from kvexport.options import ExportOptions
from kvexport.tables.opened import Opener
from kvexport.tables.stored import StoredEntry
from kvexport.versions.model import Model
from kvexport.workers.tasks import HERE, Progress, Runner
from kvexport.workers.workspace import Workspace
from kvexport.writer.leave_out import leave_out
from kvexport.writer.plan import Plan, plan_all


@dataclass
class Verdict:
    model: str
    version: int
    entries: int
    records: int
    problems: dict[str, str] = field(default_factory=dict)  # By table or tensor.

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(
    model: Model, version: Version, against: str | None, options: ExportOptions, progress: Progress | None = None
) -> Verdict:
    manifest = model.manifest(version)
    records = sum(entry.totals.records for entry in manifest.entries.values())
    verdict = Verdict(model.name, version.number, len(manifest.entries), records)
    done, total = 0, sum(entry.nbytes for entry in manifest.entries.values())
    opened = Opener().open(model.shelf, manifest)
    for name, entry in manifest.entries.items():
        try:
            for batch in reread(opened.pop(name)):
                done += len(batch) * entry.nbytes // max(1, entry.totals.records)
                if progress:
                    progress("verifying", min(done, total), total)
        except StoreError as error:
            verdict.problems[name] = str(error)
    if against is not None:
        require_cleared(model, version)
        source = Source(against, inherited(options, manifest.options, against))
        verdict.problems = {**dict(_differences(model, manifest, source, progress)), **verdict.problems}
    return verdict


def reread(stored: StoredEntry, oldest: int = 0) -> Iterator[Records]:
    """Lookups take another way to a record than scans do, so try both. Layers below `oldest` are left out."""
    for batch in map(Records.without_deleted, stored.scan(oldest=oldest)) if oldest else stored.checked_scan():
        values, found = stored.fetch(batch.codes)
        if not found.all() or values.tobytes() != batch.values.tobytes():
            raise stored.damaged("a lookup does not find what a scan does")
        yield batch


def _differences(
    model: Model, manifest: Manifest, source: Source, progress: Progress | None
) -> Iterator[tuple[str, str]]:
    """Runs the export again, up to the point where it would write."""
    with tempfile.TemporaryDirectory(prefix="kvexport-", dir=source.options.scratch_dir) as scratch:
        workspace = Workspace(model, "verify", scratch)
        part = read_source(Runner(workspace, HERE, progress), source)
        whole = plan_all(workspace, part, source.options, {}, partial=False)
        erasures = read_erased(model, model.catalog()).tables
        left, part.key_maps = leave_out(workspace, erasures, whole, part.key_maps, {}, manifest)
        plans = {plan.name: plan for plan in left}
        for name, entry in manifest.entries.items():
            if name not in plans and not entry.is_vocabulary:
                yield name, f"it is stored, but is not in {source.location}"

        @cache
        def difference(read: str, stored: str) -> str | None:
            return _difference(workspace, plans[read], manifest.entries[stored])

        for name in manifest.key_maps.keys() | part.key_maps.keys():
            old, new = manifest.key_maps.get(name), part.key_maps.get(name)
            if not (old and new and _rule(old) == _rule(new)):
                yield name, f"its key map is not the one that {source.location} would be given"
            elif old.vocabulary and new.vocabulary and difference(new.vocabulary, old.vocabulary):
                yield name, f"its ids are not those that {source.location} would be given, or they name other rows"
        for name in (name for name, plan in plans.items() if not plan.entry.is_vocabulary):
            if name not in manifest.entries:
                yield name, f"it is in {source.location}, but is not stored"
            elif problem := difference(name, name):
                yield name, f"it differs from {source.location}: {problem}"


def _rule(key_map: KeyMap) -> object:
    """All of a key map that bears on its answers, apart from the ids in its vocabulary."""
    return key_map.matrix, key_map.fallback, None if key_map.vocabulary else key_map.key_type


def _difference(workspace: Workspace, plan: Plan, stored: Entry) -> str | None:
    form = plan.entry.form
    if form != stored.form:
        ours, theirs = (f"{f.dtype} {list(f.shape or [f.width])} stored as {f.stored}" for f in (stored.form, form))
        return f"it is {ours}, and an export would now make it {theirs} ({'a' if plan.entry.table else 'no'} table)"
    totals = sum(map(Totals.content_of, plan.records(workspace)), Totals())
    if totals.records != stored.totals.records:
        return f"it has {stored.totals.records} rows, and the source {totals.records}"
    return None if totals.same_content(stored.totals) else "some keys or values are not the same"
