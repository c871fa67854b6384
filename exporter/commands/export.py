"""From a checkpoint to a published version."""

from __future__ import annotations

from kvexport.backends.contract import Load
from kvexport.commands.inherited import inherited, inherited_note, recorded
from kvexport.commands.read import read_source
from kvexport.commands.source import Source, digest_text
from kvexport.commands.unstaged import unstaged_slices
from kvexport.errors import CheckpointError, StoreError
from kvexport.findings import note
from kvexport.format.catalog import LIVE
from kvexport.options import ExportOptions
from kvexport.versions.cleanup import clear_abandoned
from kvexport.versions.lease import Lease
from kvexport.versions.model import Model
from kvexport.versions.presence import check_present
from kvexport.workers.engines import uses_ray
from kvexport.workers.tasks import Progress
from kvexport.workers.workspace import scratch_root
from kvexport.writer.build import check_room
from kvexport.writer.dbwriter import DBWriter
from kvexport.writer.gate import act, refuse
from kvexport.writer.publish import Origin
from kvexport.writer.report import Report
from kvexport.writer.sort.runs import RUN_BYTES


def export(model: Model, path: str, options: ExportOptions, progress: Progress | None) -> Report:
    notes, given = [], options
    catalog = model.catalog()
    live = catalog.find(LIVE) if options.delta else None
    if live:
        options = inherited(given, model.manifest(live).options, path)
        notes += inherited_note(given, options, live.number)
    elif options.delta:
        notes.append(f"{model.name!r} has no live version to compare with, so this is a full export")

    source = Source(path, options)
    _require_something(source)
    refuse(findings := list(source.findings(given)))
    full = _stored_full_checkpoint(model, source)
    source.changes_only = full is not None
    nbytes = sum(entry.nbytes for entry in source.to_read())
    step = source.checkpoint.step if options.step is None else options.step
    origin = Origin(str(source.location), step, source.fingerprint, source.lineage(), options.run)
    content = recorded(source)
    lease = _lease(model, source, full or (live.number if live else None), notes)
    writer = DBWriter(
        lease, options, origin, partial=source.changes_only, recorded=content, expected_bytes=nbytes, progress=progress
    )
    with writer:
        report = writer.draft_report
        act([*map(note, notes), *findings], report)
        state = [entry for entry in source.checkpoint.entries if source.left_out(entry) == "optimizer state"]
        report.optimizer_entries_left_out = len(state)
        report.optimizer_bytes_left_out = sum(entry.nbytes for entry in state)
        if not lease.pending.base and not lease.resumed:
            staged = sum(entry.nbytes for entry in source.to_read() if not unstaged_slices(source, entry))
            waiting = [] if lease.pending.scratch else [Load(staged // RUN_BYTES, 8, RUN_BYTES)]
            check_room(model, [*source.loads(model.backend, writer.layout), *waiting], report)
        writer.add_part(read_source(writer.runner, source))
        try:
            return writer.publish(source.check_unchanged)
        except CheckpointError as error:
            if str(source.location) in str(error):  # It is a reader's.
                raise
            raise type(error)(f"{source.location}: {error}") from None


def _require_something(source: Source) -> None:
    if not source.chosen():
        reasons = sorted({str(source.left_out(entry)) for entry in source.checkpoint.entries})
        count = len(source.checkpoint.entries)
        why = f"all its {count} entries are {' or '.join(reasons)}" if count else "it holds no tensor or table"
        raise CheckpointError(f"{source.location}: there is nothing to export: {why}. `kvexport inspect` lists them")


def _stored_full_checkpoint(model: Model, source: Source) -> int | None:
    """A version that an incremental checkpoint can be laid over. Increments add up, so an earlier one serves too."""
    if source.checkpoint.increment is None or source.key_maps():  # Laid over a version, ids could not be dropped.
        return None
    lineage, step = source.lineage(), source.checkpoint.step or 0
    fitting = [v for v in model.catalog().versions if v.lineage == lineage and (v.step or 0) <= step]
    for version in sorted(fitting, key=lambda version: (version.step or 0, -version.number))[:1]:
        try:
            check_present(model, model.manifest(version))
        except StoreError:
            return None
        return version.number
    return None


def _lease(model: Model, source: Source, base: int | str | None, notes: list[str]) -> Lease:
    options = source.options
    catalog = model.catalog()
    base_version = None if base is None else model.version(catalog, base)
    work = digest_text(source.identity(), base_version and base_version.manifest)
    if options.resume:
        if lease := Lease.take_over(model, work):
            return lease
        if any(not pending.parts for pending in catalog.pending.values()):
            notes.append(
                "the source, the options or the live version changed since the unfinished export; starting afresh"
            )
            clear_abandoned(model)
    return Lease.begin(model, base, work, scratch_root(model, options.scratch_dir, shared=uses_ray(options)))
