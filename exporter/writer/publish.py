"""Publishing a version: it is checked, and then entered in the catalog in one change."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from kvexport.errors import ConflictError, StoreError
from kvexport.format.catalog import LIVE, Catalog, Version, export_of
from kvexport.format.manifest import Manifest
from kvexport.format.retention import surplus
from kvexport.options import PublishOptions
from kvexport.snapshots.diff import diff_table
from kvexport.snapshots.info import keying
from kvexport.snapshots.snapshot import Snapshot
from kvexport.versions.admission import BEHIND, Admission, ErasedError, Moves, OvertakenError, admit
from kvexport.versions.cleanup import kept_erased_keys, prune, remove_scratch, sweep
from kvexport.versions.erased import read_erased
from kvexport.versions.lease import Lease
from kvexport.versions.model import Model
from kvexport.versions.presence import check_present
from kvexport.workers.tasks import HERE, Runner
from kvexport.workers.workspace import Workspace
from kvexport.writer.rebase import rebased
from kvexport.writer.report import Report, log
from kvexport.writer.rewrite import Rewriter


class Origin(NamedTuple):
    """What the history says of where a version came from."""

    source: str | None = None
    step: int | None = None
    fingerprint: str | None = None
    lineage: str | None = None
    run: str | None = None
    streamed: bool = False


@dataclass
class Draft:
    """A version whose records are all stored."""

    manifest: Manifest
    base: Manifest
    origin: Origin
    is_update: bool  # Of its base. Otherwise it is a whole checkpoint, with or without a base.
    given: Collection[str]  # The entries that its writer was given.
    erasure: int  # It holds no key of the erasures up to this one.
    positions: Moves = field(default_factory=dict)


def publish(lease: Lease, workspace: Workspace, draft: Draft, options: PublishOptions, report: Report) -> None:
    """Completes the report."""
    begun = lease.pending
    model, base, live, head = lease.model, lease.pending.base, lease.pending.live, lease.pending.head
    limits = [*report.held_back, *_beyond_limits(model, draft.manifest, options)]
    fresh = [segment for segment in draft.manifest.segments if export_of(segment) == lease.export]
    if fresh and live:  # Lookups under load must not wait for the disk when they move over.
        model.shelf.prefetch(fresh)
    if fresh or not draft.origin.streamed:  # This comes late, since readers follow the catalog at once.
        check_present(model, draft.manifest)
    while True:
        try:
            entered, catalog = _enter(lease, workspace.new_name("manifest"), draft, options, limits, report)
            break
        except ErasedError:
            if draft.origin.streamed:
                raise
            _clear(workspace, draft)
        except OvertakenError as error:
            _rebase(lease, draft, error)
    lease.release()

    report.version, report.labels = entered.number, catalog.labels_of(entered.number)
    report.live, report.base = LIVE in report.labels, entered.base
    report.held_back += [reason for reason in entered.held_back if reason not in report.held_back]
    remove_scratch(lease.export, lease.pending)
    if draft.origin.streamed:  # A stream reports and cleans up for itself, and not at each commit.
        return
    _describe(draft.manifest, Snapshot.of(model, 0, draft.manifest), report)
    for reason in () if BEHIND in report.held_back else report.held_back:  # One that is behind is not finished yet.
        log.warning("version %d of %r is stored, but not live: %s", report.version, model.name, reason)
    # A checkpoint's increment has a lineage. It holds all that happened since its base, so any base will do.
    if report.live and base and base.number != live and base != head and not draft.origin.lineage:
        effect = f"it undoes the live {live}" if base.number < (live or 0) else "all of that staged version is live too"
        report.warn(f"this delta lies over version {base.number}, so {effect}")
    if report.live and not entered.over and catalog.previously_live:
        _warn_of_replaced(catalog.find(catalog.previously_live[-1]), entered, report)
    published = {entered.manifest, *draft.manifest.objects()}
    _tidy(lease, published, options, entered, report, sweeping=kept_erased_keys(catalog, begun))


def _enter(
    lease: Lease, name: str, draft: Draft, options: PublishOptions, limits: list[str], report: Report
) -> tuple[Version, Catalog]:
    manifest, origin, base = draft.manifest, draft.origin, lease.pending.base
    updated = base if draft.is_update else None
    report.held_back = [*(() if options.allow_nan else _nan_rows(manifest)), *limits]
    if updated and updated.run and origin.run not in (None, updated.run):
        raise ConflictError(
            f"version {updated.number} of {lease.model} is from the run {updated.run!r}, so it cannot take rows of "
            f"{origin.run!r}; export a whole checkpoint of that run first"
        )
    if updated and updated.run:  # It has its base's rows, so no full export of an earlier step may simply replace it.
        steps = [step for step in (origin.step, updated.step) if step is not None]
        origin = origin._replace(run=updated.run, step=max(steps, default=None))
    version = Version(
        number=0,
        manifest=name,
        created=time.time(),
        rows=manifest.rows(),
        nbytes=manifest.nbytes(),
        erasure=draft.erasure,
        bytes_written=report.bytes_written,
        base=base.number if base else None,
        over=updated.full if updated else None,
        held_back=tuple(report.held_back[:10]),
        requires=manifest.requires(),
        **origin._asdict(),
    )
    lease.model.store_manifest(name, manifest)
    admission = Admission(version, options.label, bool(options.stage), not limits, draft.positions)

    def enter(catalog: Catalog) -> tuple[Version, Catalog]:
        entered = admit(catalog, lease, admission)
        if entered.streamed:
            catalog.forget(surplus(catalog) | options.retention().outdated(catalog))
        return entered, catalog

    return lease.model.update(enter)


def _clear(workspace: Workspace, draft: Draft) -> None:
    """Keys were erased since the export began, so what it has written of them is written again."""
    erased = read_erased(workspace.model, workspace.model.catalog())
    (draft.manifest,) = Rewriter(Runner(workspace, HERE), erased.since(draft.erasure)).rewritten([draft.manifest])
    draft.erasure = erased.erasure
    check_present(workspace.model, draft.manifest)


def _rebase(lease: Lease, draft: Draft, overtaken: OvertakenError) -> None:
    """Only deltas can be rebased over: a full export touches every entry, and a rollback is meant to stop things."""
    if draft.origin.streamed or not (base := lease.pending.base) or not (found := lease.model.head()):
        raise overtaken
    head, newer = found
    if head.full != base.full or head.number < base.number:
        raise overtaken
    manifest = rebased(draft.base, draft.manifest, draft.given, newer)
    if manifest is None and head.number == base.number:  # It was only rewritten, and the lease has kept the old one.
        lease.pending = replace(lease.pending, head=head)
        return
    if manifest is None:
        raise overtaken
    draft.erasure = min(draft.erasure, head.erasure)
    draft.manifest, draft.base, lease.pending = manifest, newer, replace(lease.pending, base=head, head=head)


def _warn_of_replaced(old: Version | None, new: Version, report: Report) -> None:
    if old and old.streamed and old.run != new.run:
        report.warn(f"this export is not of the run {old.run!r} (see --run), so that run's stream can write no more")
    if old and old.run == new.run and old.step is not None and new.step is not None and new.step < old.step:
        report.warn(
            f"this export is of step {new.step}, and replaces version {old.number} of the later step {old.step}"
        )


def _describe(manifest: Manifest, snapshot: Snapshot, report: Report) -> None:
    tables = [entry for entry in manifest.entries.values() if entry.table]
    report.tables, report.rows = len(tables), sum(entry.totals.records for entry in tables)
    report.tensors = sum(not entry.table and not entry.is_vocabulary for entry in manifest.entries.values())
    report.keyed_by = {name: keying(t.keyed_by, t.key_type, t.ids_from) for name, t in snapshot.tables.items()}
    listing = {name: name for name in snapshot.tables} | {n: m.vocabulary for n, m in manifest.key_maps.items()}
    report.sample_keys = {n: report.sample_keys[entry] for n, entry in listing.items() if entry in report.sample_keys}


def _nan_rows(manifest: Manifest) -> Iterator[str]:
    for name, entry in manifest.entries.items():
        if nan_rows := entry.totals.nan_rows:
            yield f"{name!r} has NaN in {nan_rows} of its {entry.totals.records} rows (--allow-nan accepts that)"


def _beyond_limits(model: Model, manifest: Manifest, options: PublishOptions) -> Iterator[str]:
    limited = options.max_row_drop is not None or options.max_drift is not None
    if not (version := model.catalog().find(LIVE) if limited else None):
        return
    live, new = Snapshot.of(model, version.number, model.manifest(version)), Snapshot.of(model, 0, manifest)
    for name, before in live.tables.items():
        after = new.tables.get(name) or new.tensors.get(name)
        rows = after.shape[0] if after and after.shape else 0
        if options.max_row_drop is not None and before.rows - rows > options.max_row_drop * before.rows:
            yield f"{name!r} fell from {before.rows} to {rows} rows, more than --max-row-drop {options.max_row_drop:g}"
        if options.max_drift is not None and (drift := diff_table(live, new, name).drift) > options.max_drift:
            yield f"the rows of {name!r} drifted by {drift:.3g}, more than --max-drift {options.max_drift:g}"


def _tidy(
    lease: Lease, published: set[str], options: PublishOptions, entered: Version, report: Report, *, sweeping: bool
) -> None:
    """The version is out, so a failure here is only worth a warning."""
    shelf, retention = lease.model.shelf, options.retention()
    try:
        shelf.remove({name for name in shelf.names() if export_of(name) == lease.export} - published)
        if sweeping:
            sweep(lease.model)
        if retention and BEHIND not in entered.held_back:
            report.pruned = prune(lease.model, retention)
    except StoreError as error:
        report.warn(f"the version is stored, but cleaning up failed; run prune. The cause: {error}")
