"""A stream's view of the model: the head that it writes over, and whether that is still of its run."""

from __future__ import annotations

import time
import uuid
from contextlib import suppress

from msgspec.structs import replace

from kvexport.errors import ConflictError, StoreError
from kvexport.findings import to_paste
from kvexport.format.catalog import LIVE, Catalog, Version
from kvexport.format.manifest import Manifest
from kvexport.streams.names import Names
from kvexport.streams.numbering import Listing
from kvexport.streams.updates import NO_STEP
from kvexport.tables.opened import Opener
from kvexport.versions.admission import FencedError
from kvexport.versions.cleanup import is_abandoned
from kvexport.versions.lease import Lease, new_pending
from kvexport.versions.model import Model, Stored

OPEN_SECONDS = 60.0  # A stream on another machine counts as open for this long after a commit.


class Head:
    """A version, ready to be written over. A new model has none yet."""

    def __init__(
        self, model: Model, opener: Opener, version: Version | None, rewinds: int, stored: Stored | None
    ) -> None:
        self._model, self._opener, self.version, self.rewinds, self.stored = model, opener, version, rewinds, stored
        self.manifest = stored.manifest if stored else Manifest({}, {}, {})
        self.names, self.entries = Names(self.manifest), opener.open(model.shelf, self.manifest)
        self.step = NO_STEP if version is None or version.step is None else version.step
        self.full_step = NO_STEP if self.manifest.full_step is None else self.manifest.full_step

    @staticmethod
    def of(model: Model, opener: Opener, catalog: Catalog, version: Version | None) -> Head:
        return Head(model, opener, version, catalog.rewinds, model.stored(version) if version else None)

    def changed(self, manifest: Manifest) -> Head:
        """On its way to becoming another version."""
        return Head(self._model, self._opener, self.version, self.rewinds, Stored(manifest, ()))

    def listing(self, table: str) -> Listing | None:
        if not (self.version and (vocabulary := self.names.vocabulary(table))):
            return None
        matrix, ids = self.manifest.entries[self.manifest.matrix_of(table)], self.entries[vocabulary]
        return Listing(ids, matrix.form.shape[0], matrix.blank, self.version.full, self.full_step, self.rewinds)


class Run:
    """One stream's part in a training run."""

    def __init__(self, model: Model, name: str | None, catalog: Catalog) -> None:
        head = catalog.head() or (model.version(catalog, LIVE) if catalog.versions else None)  # It says to promote one.
        over_full = [version.run for version in catalog.versions if head and version.full == head.full and version.run]
        unnamed = f"version-{head.full if head else catalog.next_version}"
        self.name = name or (head and head.run) or (over_full[-1] if over_full else unnamed)
        self._model, self._stream = model, uuid.uuid4().hex
        # A full version without a run is taken to be of this one, unless the run has versions only elsewhere.
        is_elsewhere = self.name not in over_full and any(version.run == self.name for version in catalog.versions)
        self._first_full = head.full if head and not is_elsewhere else None
        self._last_full = 0  # The newest that it was seen to have.
        self._first_step = head.step if head and not self._has_other_streams(catalog) else None
        self.has(head)

    def has(self, head: Version | None) -> bool:
        """False if the model was taken back to before this run. An export of another ends the stream."""
        if head is None:
            if self._last_full:
                raise FencedError(f"{self._model} was deleted or lost, so this stream has ended")
        elif head.run == self.name or (not head.run and head.full == self._first_full):
            self._last_full = max(self._last_full, head.full)
        elif head.full < self._last_full:
            return False
        else:
            theirs = f"the run {head.run!r}" if head.run else "an export that names no run"
            raise FencedError(
                f"version {head.number} of {self._model} is from {theirs}, so the stream of the run {self.name!r} may "
                "not write to it. If both are of one training run, give the export and the stream the same run"
            )
        return True

    def check_first_step(self, step: int) -> None:
        """A stream that begins behind the model, and is no rank that lags behind others, is a restarted trainer's."""
        if self._first_step is None or step >= self._first_step:
            return
        catalog = self._model.catalog()
        if (head := catalog.head()) and step < (head.step or 0) and not self._has_other_streams(catalog):
            back = to_paste("kvexport", "rollback", self._model.name, "--to-step", step)
            raise ConflictError(
                f"this stream begins at step {step}, but {self._model} has rows of step {head.step}, which would be "
                "mixed with its own. After a restart, first make the store equal to the model, with "
                f"Publisher(resync=True) or stream.restart(); or run `{back}`, or export it under a new run"
            )

    def lease(self, catalog: Catalog) -> Lease | None:
        """The one that its last commit left it, which keeps no base and has no turn."""
        for export, stream in catalog.streams.items():
            if stream.owner == self._stream:
                head = catalog.head()
                return Lease(self._model, export, replace(stream, base=head, head=head, live=catalog.labels.get(LIVE)))
        return None

    def enter(self, catalog: Catalog) -> None:
        self._unlist(catalog)
        pending = replace(new_pending(self._model, Catalog(), None), owner=self._stream, work=self.name)
        catalog.streams[uuid.uuid4().hex] = replace(pending, expires=time.time() + OPEN_SECONDS)

    def leave(self) -> None:
        with suppress(StoreError):  # It runs out anyway.
            self._model.update(self._unlist)

    def _unlist(self, catalog: Catalog) -> None:
        catalog.streams = {export: one for export, one in catalog.streams.items() if one.owner != self._stream}

    def _has_other_streams(self, catalog: Catalog) -> bool:
        others = (stream for stream in catalog.streams.values() if stream.owner != self._stream)
        return any(stream.work == self.name and not is_abandoned(stream) for stream in others)
