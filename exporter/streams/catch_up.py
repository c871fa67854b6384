"""Laying a run's later steps over its new full version, so that both go live in one swap.

The head knows at which step each key was last streamed. The keys that came after the full version's step are looked
up in the head and written over it. The stream goes on meanwhile, so this takes rounds, each with what is new since
the one before. Only the last, which is small, makes the stream wait.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from kvexport.erasure.record import read_erased
from kvexport.errors import CheckpointError, ConflictError, NotFoundError
from kvexport.format.catalog import BEHIND, CATCH_UP, LIVE, Catalog, Version
from kvexport.format.manifest import Manifest
from kvexport.options import PublishOptions
from kvexport.streams.heads import Head
from kvexport.streams.later import LaterSteps
from kvexport.streams.planner import lay_over
from kvexport.streams.updates import Update
from kvexport.tables.opened import Opener
from kvexport.versions.admission import ON_HOLD, PAUSED, RESTARTED, ErasedError, patiently
from kvexport.versions.cleanup import prune
from kvexport.versions.lease import Lease
from kvexport.versions.model import Model
from kvexport.workers.workspace import Workspace
from kvexport.writer.publish import Draft, Origin, publish
from kvexport.writer.report import Report, log

LAST_ROUND_BYTES = 4 << 20
CHUNK_BYTES = 128 << 20  # So much is held in memory, and then laid over.


def finish_export(model: Model, options: PublishOptions, report: Report) -> None:
    """If only its run's later steps keep a full version from going live, lays them over it and mends the report."""
    if BEHIND not in report.held_back:
        return
    if set(report.held_back) <= {BEHIND, ON_HOLD, PAUSED}:
        try:
            caught_up = catch_up(model, report.version, options)
        except (CheckpointError, NotFoundError, ConflictError) as error:
            report.held_back[report.held_back.index(BEHIND)] = str(error)
            model.update(partial(_note_reasons, report.version, tuple(report.held_back)))
        else:
            report.version, report.base, report.held_back = caught_up.version, report.version, caught_up.held_back
            report.live, report.labels = caught_up.live, caught_up.labels
            if report.live and options.retention():
                report.pruned = prune(model, options.retention())
    for reason in report.held_back:
        log.warning("version %d of %r is stored, but not live: %s", report.version, model.name, reason)


def _note_reasons(number: int, reasons: tuple[str, ...], catalog: Catalog) -> None:
    if version := catalog.find(number):
        catalog.replace_version(replace(version, held_back=reasons))


def catch_up(model: Model, full: int | str, options: PublishOptions) -> Report:
    """Gives the report of the version that has both. It goes live unless the model is on hold, paused or has NaN."""
    # What it changes was judged when the full version was stored.
    chosen = PublishOptions(label=options.label, allow_nan=options.allow_nan, allow_changes=True, max_row_drop=1)

    while True:
        with Lease.begin(model, full, CATCH_UP, Path(tempfile.gettempdir())) as lease, suppress(_StartOverError):
            return _Rounds(lease, chosen).run()


class _StartOverError(Exception):
    """Rows that were laid over the export may have been rolled back or erased since."""


class _Rounds:
    def __init__(self, lease: Lease, options: PublishOptions) -> None:
        assert lease.pending.base
        self._lease, self._model, self._options, self._full = lease, lease.model, options, lease.pending.base
        self._workspace = Workspace(lease.model, lease.export, lease.pending.scratch)
        self._report, self._heads = Report(lease.model.name), Opener()
        catalog = self._model.catalog()
        self._first = self._draft = Head.of(self._model, Opener(), catalog, self._full)
        self._erased = read_erased(self._model, catalog)
        self._laid: LaterSteps | None = None  # The last round's, which also keeps its batches in memory.

    def run(self) -> Report:
        """Rounds go on for as long as each is much smaller than the one before."""
        most = 1 << 62
        while True:
            with Lease.begin(self._model, LIVE) as pin:  # It keeps clean-up away from the head that is being read.
                later = self._later(pin.pending.base)
                if not LAST_ROUND_BYTES < later.nbytes <= most:
                    break
                self._lay_over(later)
                most = later.nbytes // 2
        return patiently(self._last_round)

    def _last_round(self, seconds: float) -> Report:
        self._lease.take_turn(seconds)
        with Lease.begin(self._model, LIVE) as pin:
            self._lay_over(self._later(head := pin.pending.base))
        assert head
        self._lease.pending, self._report.held_back = replace(self._lease.pending, head=head), []
        origin, erasure = Origin(step=head.step, run=head.run, streamed=True), self._erased.erasure
        draft = Draft(self._draft.manifest, self._first.manifest, origin, True, (), min(erasure, self._full.erasure))
        try:
            publish(self._lease, self._workspace, draft, self._options, self._report)
        except ErasedError as error:
            raise _StartOverError from error
        return self._report

    def _lay_over(self, later: LaterSteps) -> None:
        for chunk in _chunks(later.updates(self._draft)):
            names = self._draft.names
            try:
                fitted = [update for ours in names.by_table(map(names.refitted, chunk)).values() for update in ours]
            except ValueError as error:
                raise CheckpointError(f"the rows that its run has streamed since do not fit it: {error}") from None
            manifest = lay_over(self._workspace, self._draft, fitted, later.nbytes, self._erased.tables, self._report)
            self._draft = self._draft.changed(manifest)
        self._laid = later

    def _later(self, version: Version | None) -> LaterSteps:
        catalog, full, step = self._model.catalog(), self._full, self._full.step or 0
        if not version or version.run != full.run or version.full > full.number:
            raise ConflictError(f"another export replaced the one that version {full.number} was to follow")
        if catalog.restarted > full.number:
            raise ConflictError(RESTARTED)
        if catalog.rewinds != self._first.rewinds:
            raise _StartOverError
        head = Head.of(self._model, self._heads, catalog, version)
        if (other := max(head.full_step, head.manifest.delta_step or 0)) > step:
            raise CheckpointError(
                f"it is of step {step}, and the live version has rows of step {other} that did not come from a "
                "stream, so they cannot be laid over it. Export a later checkpoint, or give this one another --run"
            )
        seen = self._laid.head.manifest if self._laid else Manifest({}, {}, {})
        return LaterSteps(self._model, head, seen, step, self._heads)


def _chunks(updates: Iterable[Update]) -> Iterator[list[Update]]:
    chunk, nbytes = [], 0
    for update in filter(len, updates):
        chunk.append(update)
        if (nbytes := nbytes + update.nbytes) > CHUNK_BYTES:
            yield chunk
            chunk, nbytes = [], 0
    yield from filter(None, [chunk])
