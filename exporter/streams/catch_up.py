"""Laying a run's later steps over its new full version, so that both go live in one swap.

The head knows at which step each key was last streamed. The keys that came after the full version's step are looked
up in the head and written over it. The stream goes on meanwhile, so this takes rounds, each with what is new since
the one before. Only the last, which is small, makes the stream wait.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec.structs import replace as changed

from kvexport.errors import CheckpointError, ConflictError, NotFoundError, StoreError
from kvexport.format.catalog import LIVE, Catalog, Version
from kvexport.format.manifest import Manifest
from kvexport.options import PublishOptions, WriteOptions
from kvexport.streams.later import LaterSteps
from kvexport.streams.writer import StreamWriter
from kvexport.tables.opened import Opener
from kvexport.versions.admission import BEHIND, ON_HOLD, PAUSED, OvertakenError
from kvexport.versions.cleanup import prune
from kvexport.versions.lease import TURN_SECONDS, Lease
from kvexport.versions.model import Model
from kvexport.writer.publish import Origin
from kvexport.writer.report import Report, log

LAST_ROUND_BYTES = 4 << 20


def finish_export(model: Model, options: PublishOptions, report: Report) -> None:
    """If only its run's later steps keep a full version from going live, lays them over it and mends the report."""
    if BEHIND not in report.held_back:
        return
    full = model.version(model.catalog(), report.version)
    if set(full.held_back) <= {BEHIND, ON_HOLD, PAUSED}:
        try:
            caught_up = catch_up(model, full, options)
        except (CheckpointError, NotFoundError, ConflictError) as error:
            report.held_back[report.held_back.index(BEHIND)] = str(error)
            model.update(partial(_note_reasons, full.number, tuple(report.held_back)))
        else:
            report.version, report.base, report.held_back = caught_up.version, full.number, caught_up.held_back
            report.live, report.labels = caught_up.live, caught_up.labels
            if report.live and options.retention():
                report.pruned = prune(model, options.retention())
    for reason in report.held_back:
        log.warning("version %d of %r is stored, but not live: %s", report.version, model.name, reason)


def _note_reasons(number: int, reasons: tuple[str, ...], catalog: Catalog) -> None:
    if version := catalog.find(number):
        catalog.replace_version(changed(version, held_back=reasons))


def catch_up(model: Model, full: Version, options: PublishOptions) -> Report:
    """Gives the report of the version that has both. It goes live unless the model is on hold, paused or has NaN."""
    # What it changes was judged when the full version was stored.
    chosen = WriteOptions(label=options.label, allow_nan=options.allow_nan, allow_changes=True, max_row_drop=1)
    rounds = _Rounds(model, full, chosen)
    try:
        return rounds.run()
    finally:
        with suppress(StoreError):
            model.update(lambda catalog: catalog.forget(rounds.staged - set(catalog.labels.values())))


class _Rounds:
    def __init__(self, model: Model, full: Version, options: WriteOptions) -> None:
        self.staged: set[int] = set()
        self._model, self._full, self._options = model, full, options
        self._step, self._opener, self._scratch = full.step or 0, Opener(), Path(tempfile.gettempdir())
        self._start_over()

    def _start_over(self) -> None:
        self._base, self._rewinds = self._full.number, self._model.catalog().rewinds
        self._seen = Manifest({}, {}, {})  # The head, as far as it has been laid over the base.

    def run(self) -> Report:
        before, seconds = 1 << 62, TURN_SECONDS
        while True:
            pin = Lease.begin(self._model, LIVE)  # It keeps clean-up away from the head that is being read.
            try:
                pin.keep()
                head, later = self._later(pin.pending.base)
                if later.nbytes <= LAST_ROUND_BYTES or later.nbytes > before // 2:
                    return self._last_round(seconds)
                if later.has_ids:  # Rows go by id, so their ids must be in place first.
                    self._staged_round(head, later.nbytes, later.write_ids)
                self._staged_round(head, later.nbytes, later.write_rows)
                self._seen, before = later.head, later.nbytes
            except OvertakenError:
                seconds = min(2 * seconds, 300)
            finally:
                pin.give_up()

    def _staged_round(self, head: Version, nbytes: int, write: Callable[[StreamWriter], object]) -> None:
        lease = Lease.in_turn(self._model, self._scratch, self._base, seconds=0)
        with self._writer(lease, replace(self._options, stage=True, label=None), head, nbytes) as writer:
            write(writer)
            self._base = writer.publish().version
        self.staged.add(self._base)

    def _last_round(self, seconds: float) -> Report:
        lease = Lease.in_turn(self._model, self._scratch, self._base, seconds)
        try:
            head, later = self._later(lease.pending.head)
        except BaseException:
            lease.give_up()
            raise
        with self._writer(lease, self._options, head, later.nbytes) as writer:
            later.write_ids(writer)
            later.write_rows(writer)
            return writer.publish()

    def _writer(self, lease: Lease, options: WriteOptions, head: Version, nbytes: int) -> StreamWriter:
        return StreamWriter(lease, options, Origin(step=head.step, run=head.run), Opener(), nbytes=nbytes)

    def _later(self, head: Version | None) -> tuple[Version, LaterSteps]:
        if not head or head.run != self._full.run or head.full > self._full.number:
            raise ConflictError(f"another export replaced the one that version {self._full.number} was to follow")
        if self._model.catalog().rewinds != self._rewinds:
            self._start_over()
            raise OvertakenError("rows that were laid over this export may have been rolled back since")
        manifest = self._model.manifest(head)
        if (step := max(manifest.full_step or 0, manifest.delta_step or 0)) > self._step:
            raise CheckpointError(
                f"it is of step {self._step}, and the live version has rows of step {step} that did not come from a "
                "stream, so they cannot be laid over it. Export a later checkpoint, or give this one another --run"
            )
        return head, LaterSteps(self._model, manifest, self._seen, self._step, self._opener)
