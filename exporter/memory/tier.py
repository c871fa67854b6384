"""The memory tier of one open store: which versions are open, and when their layers get room and are loaded."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from weakref import WeakValueDictionary, finalize

from kvexport.core.buffers import LayerError
from kvexport.core.stacks import Stack
from kvexport.errors import DamageError
from kvexport.format.manifest import ROWS, Layer
from kvexport.memory import LOCK
from kvexport.memory.budget import share_out
from kvexport.memory.held import HeldLayer
from kvexport.tables.layout import LayerRun
from kvexport.tables.stored import Source, StoredEntry

_QUICK_BYTES = 1 << 20  # A layer of this size is loaded by whoever preloads it.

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


@dataclass(eq=False)
class _Table:
    model: str
    stored: StoredEntry
    layers: list[HeldLayer]  # The base comes first. The log is in memory already.
    failures: int = 0
    retry_at: float = 0

    def unproven(self) -> HeldLayer | None:
        """Rows of format 1 have no checks, so a table that has any is compared with its digest when it is loaded."""
        unchecked = [layer for layer in self.layers if layer.run.layer.layout == ROWS]
        return unchecked[-1] if unchecked and self.layers[0].has_room and not unchecked[-1].proven else None


class _Version(list[_Table]):
    """Lives as long as a snapshot of it does. A plain list cannot be referred to weakly."""


class MemoryTier:
    def __init__(self, budget: int) -> None:
        self._budget, self._hits, self._misses = budget, 0, 0
        self._layers: WeakValueDictionary[LayerRun, HeldLayer] = WeakValueDictionary()
        self._damage: dict[Layer, str] = {}  # It is not forgotten when the layer's versions are closed.
        self._versions: WeakValueDictionary[str, _Version] = WeakValueDictionary()  # By manifest.
        self._live: Collection[str] = ()
        self._in_use: list[_Table] = []  # As of the last sharing, and in the order to load them in.
        self._outdated = False  # Whether the room has to be shared out again.
        self._thread: threading.Thread | None = None

    def open(self, model: str, manifest: str, entries: Mapping[str, StoredEntry]) -> dict[str, Source]:
        """What answers the lookups of these entries of a version. Does no I/O, and takes no room yet."""
        with LOCK:
            tables = _Version(self._table(model, stored) for stored in entries.values() if stored.layers)
            version = self._versions.setdefault(manifest, tables)
            finalize(version, setattr, self, "_outdated", True)
            self._outdated = True
        return {table.stored.name: _HeldSource(self, version, table) for table in version}

    def favour(self, manifests: Collection[str]) -> None:
        """These versions are live, and get room first."""
        self._live, self._outdated = manifests, True

    def settle(self) -> None:
        """Share the room out again, if the versions or the tables in use have changed."""
        with LOCK:
            if self._outdated:
                self._outdated, live = False, self._tables(self._live)
                self._in_use = list(dict.fromkeys(live + self._tables(self._versions)))
                wanted, favoured = _layers_of(self._in_use), _layers_of(live)
                for layer in set(self._layers.values()).difference(wanted):
                    layer.assign(whole=False, hot_bytes=0)
                share_out(self._budget, favoured, wanted[len(favoured) :])
                if any(map(self._is_due, self._in_use)):
                    self._start_loading()

    def stats(self) -> CacheStats:
        with LOCK:
            self.settle()
            nbytes = sum(layer.nbytes for layer in self._layers.values())
            return CacheStats(self._hits, self._misses, nbytes, self._budget)

    def close(self) -> None:
        with LOCK:
            self._versions.clear()
            self._outdated = True
        self.settle()

    def stack(self, table: _Table) -> Stack:
        """The table as it is held just now."""
        if damage := self._damage_of(table):
            raise table.stored.damaged(damage)
        self._touch(table)
        if self._outdated or (table.layers[0].is_due and self._is_due(table)):  # A forked child needs its own thread.
            self._start_loading()
        _ = table.stored.stack  # This opens all that the next line needs, and names the table if that fails.
        return table.stored.stack_over([layer.compiled() for layer in table.layers], self._count)

    def preload(self, version: _Version, table: _Table) -> bool:
        # At a table's first use the others are about to follow, and one sharing does for all.
        for each in [table] if table.layers[0].last_use else version:
            self._touch(each)
        self.settle()
        table.stored.preload()
        if _is_quick(table):
            self._load(table)
        if loading := self._is_due(table):
            self._start_loading()
        return not loading

    def _touch(self, table: _Table) -> None:
        before, table.layers[0].last_use = table.layers[0].last_use, time.monotonic()
        if not before:
            self._outdated = True

    def _count(self, keys: int, misses: int) -> None:
        with LOCK:
            self._hits, self._misses = self._hits + keys - misses, self._misses + misses

    def _table(self, model: str, stored: StoredEntry) -> _Table:
        held: list[HeldLayer] = []
        for run in stored.layers:
            held.append(self._layers.setdefault(run, HeldLayer(run, held[0] if held else None)))
        return _Table(model, stored, held)

    def _tables(self, manifests: Iterable[str]) -> list[_Table]:
        """Those that are in use. Bases load before deltas, which may never stop coming, and small ones first."""
        used = [table for name in list(manifests) for table in self._versions.get(name, ()) if table.layers[0].last_use]
        return sorted(used, key=lambda table: (bool(table.layers[0].whole), table.layers[0].size))

    def _damage_of(self, table: _Table) -> str | None:
        return next(filter(None, map(self._damage.get, table.stored.entry.layers)), None) if self._damage else None

    def _is_due(self, table: _Table) -> bool:
        return bool(any(layer.is_due for layer in table.layers) or table.unproven()) and not self._damage_of(table)

    def _start_loading(self) -> None:
        with LOCK:
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._load_all, name="kvexport-cache", daemon=True)
                self._thread.start()

    def _load_all(self) -> None:
        while True:
            # Changes gather meanwhile, so sharing takes a small part of the time however many tables there are.
            time.sleep(0.01 + 1e-4 * len(self._in_use))
            with LOCK:
                self.settle()
                if not any(map(self._is_due, self._in_use)):
                    self._thread = None
                    return
            for table in (shared := self._in_use):
                quick = _is_quick(table)
                self._load(table)
                if not quick and self._in_use is not shared:  # Something more urgent may have come meanwhile.
                    break

    def _load(self, table: _Table) -> None:
        if not self._is_due(table) or time.monotonic() < table.retry_at:
            return
        try:
            if layer := table.unproven():
                for _ in (table.stored.below or table.stored).checked_scan():
                    self.settle()
                layer.proven = True
            for layer in reversed(table.layers):  # The newest are the first to be pruned.
                if layer.is_due:
                    layer.load(self.settle)
        except (LayerError, DamageError) as error:
            assert layer
            how = str(error) if isinstance(error, LayerError) else "its rows are not those that were written"
            self._damage[layer.run.layer] = how
            log.error("In model %r, %s", table.model, table.stored.damaged(how))
        except Exception as error:  # The store may only be unreachable, or the version pruned.
            table.failures += 1
            table.retry_at = time.monotonic() + 2 ** min(table.failures, 8) / 4
            if table.failures == 2:
                log.warning("%r is read from the store until it can be loaded: %r", table.stored.name, error)


class _HeldSource:
    def __init__(self, tier: MemoryTier, version: _Version, table: _Table) -> None:
        self._tier, self._version, self._table = tier, version, table

    @property
    def stack(self) -> Stack:
        return self._tier.stack(self._table)

    def damaged(self, how: str) -> DamageError:
        return self._table.stored.damaged(how)

    def preload(self) -> bool:
        return self._tier.preload(self._version, self._table)


def _is_quick(table: _Table) -> bool:
    return all(layer.size <= _QUICK_BYTES for layer in table.layers if layer.is_due or table.unproven())


def _layers_of(tables: list[_Table]) -> list[HeldLayer]:
    return list(dict.fromkeys(layer for table in tables for layer in table.layers))
