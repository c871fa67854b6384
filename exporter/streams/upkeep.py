"""What runs beside a stream: compacting its batches, and freeing what is no longer kept."""

from __future__ import annotations

import threading
from contextlib import suppress

from kvexport.errors import StoreError
from kvexport.format.manifest import Manifest
from kvexport.format.retention import MAX_STREAMED, Retention
from kvexport.snapshots.snapshot import Snapshot
from kvexport.streams.compaction import compact
from kvexport.tables.opened import Opener
from kvexport.versions.cleanup import clear_abandoned
from kvexport.versions.model import Model

COMPACT_BYTES = 128 << 20  # Each reader holds a log in memory, and reads all its batches when it starts.
COMPACT_BATCHES = 256
_WARM_BYTES = 16 << 20  # A smaller model is mapped by its first few commits.
_BEHIND = 3  # If the log grows to this many times that, commits wait for compaction.
_SWEEP_FULLNESS = 0.25  # A sweep reads every manifest, and frees little until the versions of a whole log have gone.


class Upkeep:
    def __init__(self, model: Model, opener: Opener, retention: Retention) -> None:
        self._model, self._opener, self._retention = model, opener, retention
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._warmed: dict[str, int] = {}  # The segments of the version that was last brought into memory.
        self._unswept = 0.0  # How much was committed since, as a share of a full log.

    def after_commit(self, manifest: Manifest, nbytes: int) -> None:
        self._unswept += max(nbytes / COMPACT_BYTES, 1 / COMPACT_BATCHES)
        if not (self._thread and self._thread.is_alive()):
            compacts, sweeps = _fullness(manifest) >= 1, self._is_sweep_due()
            is_cold = manifest.segments != self._warmed and manifest.nbytes() > _WARM_BYTES
            if compacts or sweeps or is_cold:
                self._unswept *= not sweeps
                self._thread = threading.Thread(
                    target=self._work, args=(compacts, sweeps, manifest if is_cold else None), name="kvexport-upkeep"
                )
                self._thread.daemon = True
                self._thread.start()

    def make_room(self, manifest: Manifest) -> None:
        if _fullness(manifest) >= _BEHIND:
            self.stop()
            if (head := self._model.head()) and _fullness(head[1]) >= _BEHIND:
                compact(self._model, self._opener, wait=True)

    def take_failure(self) -> Exception | None:
        failure, self._failure = self._failure, None
        return failure

    def finish(self) -> None:
        self.stop()
        if self._unswept and self._retention:
            clear_abandoned(self._model)
        if failure := self.take_failure():
            raise failure

    def stop(self) -> None:
        if self._thread:
            self._thread.join()

    def _is_sweep_due(self) -> bool:
        if self._unswept < _SWEEP_FULLNESS:
            return False
        return bool(self._retention) or (self._unswept >= 1 and len(self._model.catalog().versions) >= MAX_STREAMED)

    def _work(self, compacts: bool, sweeps: bool, cold: Manifest | None) -> None:
        if cold:  # Each commit reads the rows that it replaces, which is slow from pages that are not mapped yet.
            self._warmed = cold.segments
            with suppress(StoreError):
                Snapshot.of(self._model, 0, cold, self._opener).preload()
        try:
            if sweeps:  # It comes first, so that readers have time to leave what a compaction replaces.
                clear_abandoned(self._model)
            if compacts:
                compact(self._model, self._opener)
        except Exception as error:
            self._failure = StoreError(f"the stream is published, but compacting or pruning it failed: {error}")
            self._failure.__cause__ = error


def _fullness(manifest: Manifest) -> float:
    return max(manifest.log_bytes / COMPACT_BYTES, len(manifest.log) / COMPACT_BATCHES)
