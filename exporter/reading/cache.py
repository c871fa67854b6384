"""The memory tier: which tables are held whole, and which have room for their hot rows.

It holds the records of immutable entries, so it can never be stale. A table that is being loaded, or that has no
room, is read from the store as it would be without a cache.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from weakref import WeakSet

from kvexport.backends.contract import ByteRows
from kvexport.dtypes import Array
from kvexport.layout.catalog import Model
from kvexport.layout.manifest import Entry
from kvexport.reading.loader import scan_elsewhere
from kvexport.reading.stored import StoredEntry
from kvexport.reading.tiers import HotRows, WholeTable

_LOAD_AT_ONCE_BYTES = 1 << 20  # Too little to start a loader for.
_INTERIM_SHARE = 32  # While a table loads, this fraction of it is kept as hot rows.

log = logging.getLogger("kvexport")


@dataclass(frozen=True)
class CacheStats:
    hits: int  # Keys.
    misses: int
    nbytes: int
    budget: int

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class CachedEntry(StoredEntry):
    def __init__(self, model: Model, name: str, entry: Entry, cache: Cache) -> None:
        super().__init__(model.shelf, name, entry)
        self.model = model.name
        self.whole: WholeTable | None = None
        self.hot: HotRows | None = None
        self.to_load = False
        self.failures = 0
        self.whole_bytes = WholeTable.size(entry.form, entry.totals.records)
        self._cache = cache
        self._admitted = False

    def open(self) -> None:
        super().open()
        self._admit()

    def fetch(self, codes: Array) -> tuple[ByteRows, Array]:
        if not self._admitted:
            self._admit()
        if whole := self.whole:
            self._cache.hits += len(codes)
            return whole.fetch(codes)
        if hot := self.hot:
            values, found, misses = hot.fetch(codes, super().fetch)
        else:
            (values, found), misses = super().fetch(codes), len(codes)
        self._cache.hits += len(codes) - misses
        self._cache.misses += misses
        return values, found

    def assign(self, *, whole: bool, hot_bytes: int) -> None:
        if not whole:
            self.whole = None
        self.to_load = whole and not self.whole
        # Keep warm rows unless the room has shrunk, or has grown by much.
        if self.whole or hot_bytes < HotRows.size(self.form, 1):
            self.hot = None
        elif not self.hot or not self.hot.nbytes <= hot_bytes < 2 * self.hot.nbytes:
            self.hot = HotRows(self.form, hot_bytes)

    def _admit(self) -> None:
        if not self._admitted:
            self._admitted = True
            self._cache.admit(self)


class Cache:
    def __init__(self, url: str, budget: int) -> None:
        self.hits = self.misses = 0
        self._url, self._budget = url, budget
        self._entries: WeakSet[CachedEntry] = WeakSet()
        self._live: WeakSet[StoredEntry] = WeakSet()
        self._lock = threading.RLock()
        self._loading = False
        self._changed = threading.Event()

    def stats(self) -> CacheStats:
        with self._lock:
            tiers = [tier for entry in self._entries for tier in (entry.whole, entry.hot) if tier]
        return CacheStats(self.hits, self.misses, sum(tier.nbytes for tier in tiers), self._budget)

    def admit(self, entry: CachedEntry) -> None:
        with self._lock:
            self._entries.add(entry)
            self._share_out()
        if entry.to_load and entry.whole_bytes <= _LOAD_AT_ONCE_BYTES:
            self._load(entry)
        self._start_loading()

    def favour(self, live: Collection[StoredEntry]) -> None:
        """The tables of live versions come first; others get what is left."""
        with self._lock:
            self._live = WeakSet(live)
            self._share_out()
        self._start_loading()

    def close(self) -> None:
        with self._lock:
            for entry in self._entries:
                entry.assign(whole=False, hot_bytes=0)
            self._entries.clear()

    def _share_out(self) -> None:
        room = self._budget
        by_size = sorted(self._entries, key=lambda entry: (entry.whole_bytes, entry.model, entry.name))
        for is_live in (True, False):
            rest = [entry for entry in by_size if (entry in self._live) == is_live]
            # Smallest first, while a table leaves the larger ones half of what there is for hot rows.
            while rest and _with_interim(rest[0]) <= (room if sum(map(_with_interim, rest)) <= room else room // 2):
                entry = rest.pop(0)
                entry.assign(whole=True, hot_bytes=entry.whole_bytes // _INTERIM_SHARE)
                room -= _with_interim(entry)
            total = sum(entry.whole_bytes for entry in rest)
            for entry in rest:
                entry.assign(whole=False, hot_bytes=room * entry.whole_bytes // total)
            room = 0 if rest else room

    def _load_all(self) -> None:
        while True:
            with self._lock:
                waiting = (entry for entry in self._entries if entry.to_load)
                entry = min(waiting, key=lambda entry: (entry.failures, entry.whole_bytes), default=None)
                if entry is None:
                    self._loading = False
                    return
            if not self._load(entry):
                pause = 2 ** min(entry.failures, 8) / 4
                del entry  # Its version may be let go of meanwhile.
                self._changed.wait(pause)
                self._changed.clear()

    def _start_loading(self) -> None:
        with self._lock:
            self._changed.set()
            if not self._loading and any(entry.to_load for entry in self._entries):
                self._loading = True
                threading.Thread(target=self._load_all, name="kvexport-cache", daemon=True).start()

    def _load(self, entry: CachedEntry) -> bool:
        """False if it failed, and is to be tried again."""
        try:
            whole = WholeTable(entry.form, entry.entry.totals.records, self._batches(entry))
        except _CancelledError:
            return True
        except Exception as error:
            entry.failures += 1
            if entry.failures == 2:  # Once may only mean that its version was replaced and pruned.
                log.warning("%r is read from the store until it can be loaded into memory: %s", entry.name, error)
            return False
        with self._lock:
            if entry.to_load:
                entry.whole, entry.hot, entry.to_load = whole, None, False
        return True

    def _batches(self, entry: CachedEntry) -> Iterator[tuple[Array, ByteRows]]:
        if entry.whole_bytes <= _LOAD_AT_ONCE_BYTES:
            yield from ((batch.codes, batch.values) for batch in entry.checked_scan())
            return
        with closing(scan_elsewhere(self._url, entry.model, entry)) as batches:
            for batch in batches:
                if not entry.to_load:
                    raise _CancelledError
                yield batch


class _CancelledError(Exception):
    """The table lost its room while it was being loaded."""


def _with_interim(entry: CachedEntry) -> int:
    return entry.whole_bytes + entry.whole_bytes // _INTERIM_SHARE
