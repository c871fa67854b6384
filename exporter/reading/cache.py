"""The memory tier: which tables are held whole, and which have room for their hot rows.

It holds the records of immutable entries, so it can never be stale. A table that is being loaded, or that has no
room, is read from the store as it would be without a cache. Meanwhile a delta borrows the rows that it has in
common with a version that is already held.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from weakref import WeakSet

from kvexport.backends.contract import ByteRows
from kvexport.dtypes import Array
from kvexport.errors import StoreError
from kvexport.layout.catalog import Model
from kvexport.layout.codes import find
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
        self.lender = cache.relative_of(entry)
        self.to_load = False
        self.failures = 0
        self.whole_bytes = WholeTable.size(entry.form, entry.totals.records)
        self._cache = cache
        self._admitted = False
        self._own_codes: Array | None = None  # Those that the lender cannot answer for.

    def open(self) -> None:
        super().open()
        self._admit()

    def fetch(self, codes: Array) -> tuple[ByteRows, Array]:
        if not self._admitted:
            self._admit()
        lender, own_codes = self.lender, self._own_codes
        if whole := self.whole:
            (values, found), misses = whole.fetch(codes), 0
        elif lender and own_codes is not None and (lent := lender.whole):
            (values, found), misses = lent.fetch(codes), 0
            own, _ = find(own_codes, codes)
            if own.any():
                values[own], found[own], misses = self._fetch_hot(codes[own])
        else:
            values, found, misses = self._fetch_hot(codes)
        self._cache.hits += len(codes) - misses
        self._cache.misses += misses
        return values, found

    def hold(self, whole: WholeTable) -> None:
        self.whole, self.to_load = whole, False
        self.hot = self.lender = self._own_codes = None

    def assign(self, *, whole: bool, hot_bytes: int) -> None:
        if not whole:
            self.whole = self.lender = self._own_codes = None
        self.to_load = whole and not self.whole
        # Keep warm rows unless the room has shrunk, or has grown by much.
        if self.whole or hot_bytes < HotRows.size(self.form, 1):
            self.hot = None
        elif not self.hot or not self.hot.nbytes <= hot_bytes < 2 * self.hot.nbytes:
            self.hot = HotRows(self.form, hot_bytes)

    def _admit(self) -> None:
        if not self._admitted:
            self._admitted = True
            if lender := self.lender:
                with suppress(StoreError):  # The lender's version may have been pruned.
                    self._own_codes = self.differences(lender)
            self._cache.admit(self)

    def _fetch_hot(self, codes: Array) -> tuple[ByteRows, Array, int]:
        hot = self.hot
        return hot.fetch(codes, super().fetch) if hot else (*super().fetch(codes), len(codes))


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

    def relative_of(self, entry: Entry) -> CachedEntry | None:
        """Another version of the table, with the same first layer, that is held whole."""
        base = entry.form, entry.layers[:1]
        with self._lock:
            relatives = [held for held in self._entries if held.whole and (held.form, held.entry.layers[:1]) == base]
            return max(relatives, key=self._live.__contains__, default=None)

    def admit(self, entry: CachedEntry) -> None:
        with self._lock:
            self._entries.add(entry)
            self._share_out()
        if entry.to_load and entry.whole_bytes <= _LOAD_AT_ONCE_BYTES:
            self._load(entry)
        self._start_loading()

    def favour(self, live: Collection[StoredEntry]) -> None:
        """The tables of live versions come first, then those that they borrow from; others get what is left."""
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
        by_size = sorted(self._entries, key=lambda entry: (entry.whole_bytes, entry.model, entry.name))
        live = [entry for entry in by_size if entry in self._live]
        room = _divide(self._budget, live)
        lenders = {entry.lender for entry in live}
        others = [entry for entry in by_size if entry not in self._live]
        for entry in [entry for entry in others if entry in lenders and entry.whole]:
            if entry.whole_bytes <= room:
                room -= entry.whole_bytes
                others.remove(entry)
        _divide(room, others)

    def _load_all(self) -> None:
        while True:
            with self._lock:
                waiting = (entry for entry in self._entries if entry.to_load)
                entry = min(waiting, key=self._urgency, default=None)
                if entry is None:
                    self._loading = False
                    return
            if not self._load(entry):
                pause = 2 ** min(entry.failures, 8) / 4
                del entry  # Its version may be let go of meanwhile.
                self._changed.wait(pause)
                self._changed.clear()

    def _urgency(self, entry: CachedEntry) -> tuple[int, bool, int]:
        return entry.failures, entry not in self._live, entry.whole_bytes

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
                entry.hold(whole)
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


def _divide(room: int, by_size: list[CachedEntry]) -> int:
    """Give each table its share, and tell what is left."""
    rest = by_size.copy()
    # Smallest first, while a table leaves the larger ones half of what there is for hot rows.
    while rest and _with_interim(rest[0]) <= (room if sum(map(_with_interim, rest)) <= room else room // 2):
        entry = rest.pop(0)
        entry.assign(whole=True, hot_bytes=entry.whole_bytes // _INTERIM_SHARE)
        room -= _with_interim(entry)
    total = sum(entry.whole_bytes for entry in rest)
    for entry in rest:
        entry.assign(whole=False, hot_bytes=room * entry.whole_bytes // total)
    return 0 if rest else room


def _with_interim(entry: CachedEntry) -> int:
    return entry.whole_bytes + entry.whole_bytes // _INTERIM_SHARE
