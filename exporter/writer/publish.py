"""Publishing a version: it is checked, and then entered in the catalog in one change."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from kvexport.backends.errors import BadObjectError
from kvexport.erasure.record import read_erased
from kvexport.errors import ConflictError, StoreError
from kvexport.findings import Finding, hold, note
from kvexport.format.catalog import BEHIND, LIVE, Catalog, Pending, Version, export_of
from kvexport.format.manifest import Manifest
from kvexport.format.retention import surplus
from kvexport.options import PublishOptions
from kvexport.snapshots.info import keying
from kvexport.snapshots.snapshot import Snapshot
from kvexport.versions.admission import (
    WAITS,
    Admission,
    ErasedError,
    OvertakenError,
    UncheckedError,
    admit,
    is_behind,
)
from kvexport.versions.cleanup import kept_erased_keys, prune, remove_scratch, sweep
from kvexport.versions.events import STREAM
from kvexport.versions.lease import Lease
from kvexport.versions.model import Stored
from kvexport.versions.presence import check_present
from kvexport.workers.tasks import HERE, Runner
from kvexport.workers.workspace import Workspace
from kvexport.writer.checks import Checks
from kvexport.writer.gate import act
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
    amends: Stored | None = None  # Its manifest is stored as what differs from this one.
    also: Callable[[Catalog, Version], None] | None = None  # What else changes in the catalog with it.
    restarts: bool = False  # It drops streamed steps on purpose, so it is judged by the full version under them.


def publish(
    lease: Lease, workspace: Workspace, draft: Draft, options: PublishOptions, report: Report
) -> tuple[Version, Stored]:
    """Completes the report."""
    begun = lease.pending
    model, live, held_by_source = lease.model, lease.pending.live, report.held_back
    fresh = [segment for segment in draft.manifest.segments if export_of(segment) == lease.export]
    if fresh and live:  # Lookups under load must not wait for the disk when they move over.
        model.shelf.prefetch(fresh)
    if fresh or not draft.origin.streamed:  # This comes late, since readers follow the catalog at once.
        check_present(model, draft.manifest)
    while True:
        try:
            report.held_back = list(held_by_source)
            entered, stored, catalog = _enter(lease, workspace.new_name("manifest"), draft, options, report)
            break
        except UncheckedError:
            continue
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
        return entered, stored
    _describe(draft.manifest, Snapshot.of(model, 0, draft.manifest), report)
    for reason in () if BEHIND in report.held_back else report.held_back:  # One that is behind is not finished yet.
        log.warning("version %d of %r is stored, but not live: %s", report.version, model.name, reason)
    if report.live and not entered.over and catalog.previously_live:
        act(_of_replaced(catalog.find(catalog.previously_live[-1]), entered), report)
    published = {entered.manifest, *draft.manifest.objects()}
    _tidy(lease, published, options, entered, report, sweeping=kept_erased_keys(catalog, begun))
    return entered, stored


def _enter(
    lease: Lease, name: str, draft: Draft, options: PublishOptions, report: Report
) -> tuple[Version, Stored, Catalog]:
    manifest, origin, base = draft.manifest, draft.origin, lease.pending.base
    updated = base if draft.is_update else None
    if updated and updated.run and origin.run not in (None, updated.run):
        raise ConflictError(
            f"version {updated.number} of {lease.model} is from the run {updated.run!r}, so it cannot take rows of "
            f"{origin.run!r}; export a whole checkpoint of that run first"
        )
    # It has its base's rows, so no full export of an earlier step may simply replace it.
    if updated and updated.run and not origin.streamed:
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
        **origin._asdict(),
    )
    live, before = _live(lease, draft, version)
    checks = Checks(lease.model, before, manifest, options)
    act(_of_base(lease.pending, draft, options), report)
    act(checks.of_changes(is_update=draft.is_update, streamed=origin.streamed), report)
    adds_up = not report.held_back
    act(checks.of_values(is_update=draft.is_update), report)
    stored = lease.model.store_manifest(name, manifest, draft.amends)
    version = replace(version, held_back=tuple(report.held_back[:10]), requires=stored.requires())
    admission = Admission(version, options.label, bool(options.stage), adds_up, live)

    def enter(catalog: Catalog) -> tuple[Version, Stored, Catalog]:
        is_new = lease.holds(catalog)  # Otherwise only the reply to an earlier attempt was lost.
        entered = admit(catalog, lease, admission)
        if draft.also and is_new:
            draft.also(catalog, entered)
        if entered.streamed:
            catalog.forget(surplus(catalog) | options.retention().outdated(catalog))
        return entered, stored, catalog

    goes_on = origin.streamed and (live is None or live.full == version.over)  # Otherwise an export is catching up.
    return lease.model.update(enter, STREAM if goes_on else "export")


def _live(lease: Lease, draft: Draft, new: Version) -> tuple[Version | None, Manifest | None]:
    """The live version, and what the new one is to be compared with. A damaged one must not keep out its successor."""
    catalog = lease.model.catalog()
    live = catalog.find(LIVE)
    if live is None or (live == lease.pending.base and not draft.restarts):
        return live, draft.base if live else None
    compared = live
    if is_behind(catalog, new) or draft.restarts:  # It will get what was streamed, or is meant to drop that.
        line = {live.full, live.number, *catalog.previously_live}
        stored = [v for v in catalog.versions if v.number in line and v.full == live.full and not v.streamed]
        compared = stored[-1] if stored else live
    try:
        return live, lease.model.manifest(compared)
    except BadObjectError:
        return (live, None) if compared in lease.model.catalog().versions else _live(lease, draft, new)


def _of_base(pending: Pending, draft: Draft, options: PublishOptions) -> Iterator[Finding]:
    """A delta has all of its base, so its going live would be that base's too."""
    base, current = pending.base, (pending.live, pending.head and pending.head.number)
    if not draft.is_update or draft.origin.streamed or base is None or base.number in current:
        return
    over = f"it lies over version {base.number}"
    if failed := [reason for reason in base.held_back if reason not in WAITS]:
        yield hold(f"{over}, which was held back: {failed[0]}. Promote this version to accept both")
    elif not options.stage:
        effect = f"undo the live version {pending.live}" if base.number < (pending.live or 0) else "publish that too"
        yield hold(f"{over}, which is not live, so it would {effect}. Promote this version to accept that")


def _clear(workspace: Workspace, draft: Draft) -> None:
    """Keys were erased since the export began, so what it has written of them is written again."""
    erased = read_erased(workspace.model, workspace.model.catalog())
    rewriter = Rewriter(Runner(workspace, HERE), erased.since(draft.erasure))
    ((draft.manifest, unreached),) = rewriter.rewritten([draft.manifest], [0])
    if unreached:
        raise ConflictError(
            f"keys were erased from {workspace.model} whose rows {unreached[0]!r} may still have, under another name "
            "or another kind of keys. Nothing was published; export a whole checkpoint, with its ids"
        )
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


def _of_replaced(old: Version | None, new: Version) -> Iterator[Finding]:
    if old and old.streamed and old.run != new.run:
        yield note(f"this export is not of the run {old.run!r} (see --run), so that run's stream can write no more")
    if old and old.run == new.run and old.step is not None and new.step is not None and new.step < old.step:
        yield note(f"this export is of step {new.step}, and replaces version {old.number} of the later step {old.step}")


def _describe(manifest: Manifest, snapshot: Snapshot, report: Report) -> None:
    tables = [entry for entry in manifest.entries.values() if entry.table and not entry.hidden]
    report.tables, report.rows = len(tables), manifest.rows()
    report.tensors = sum(not entry.table and not entry.is_vocabulary for entry in manifest.entries.values())
    report.keyed_by = {name: keying(t.keyed_by, t.key_type, t.ids_from) for name, t in snapshot.tables.items()}
    listing = {name: name for name in snapshot.tables} | {n: m.vocabulary for n, m in manifest.key_maps.items()}
    report.sample_keys = {n: report.sample_keys[entry] for n, entry in listing.items() if entry in report.sample_keys}


def _tidy(
    lease: Lease, published: set[str], options: PublishOptions, entered: Version, report: Report, *, sweeping: bool
) -> None:
    """The version is out, so a failure here is only worth a note."""
    shelf, retention = lease.model.shelf, options.retention()
    try:
        shelf.remove({name for name in shelf.names() if export_of(name) == lease.export} - published)
        if sweeping:
            sweep(lease.model)
        if retention and BEHIND not in entered.held_back:
            report.pruned = prune(lease.model, retention)
    except StoreError as error:
        act([note(f"the version is stored, but cleaning up failed; run prune. The cause: {error}")], report)
