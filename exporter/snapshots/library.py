"""The snapshots of one open store. A manifest never changes, so each version is opened once and shared."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from kvexport.backends.errors import GoneError
from kvexport.errors import StoreError
from kvexport.format.catalog import LIVE, Catalog, Version
from kvexport.memory import LOCK
from kvexport.memory.tier import MemoryTier
from kvexport.search.memory import SearchMemory
from kvexport.snapshots.contents import Contents
from kvexport.snapshots.hider import Hider
from kvexport.snapshots.snapshot import Snapshot
from kvexport.tables.opened import Opener
from kvexport.tables.stored import Source
from kvexport.versions.model import Model


class _Live(NamedTuple):
    manifest: str
    snapshot: Snapshot


class Library:
    def __init__(self, tier: MemoryTier | None, search_memory: SearchMemory) -> None:
        self.tier, self.search_memory = tier, search_memory
        # By manifest, not by number: a store that was flushed or restored may give a number again.
        self._snapshots: WeakValueDictionary[str, Snapshot] = WeakValueDictionary()
        self._openers: dict[str, Opener] = {}
        self._live: dict[str, _Live] = {}
        self._hider = Hider()
        self.models_seen: set[str] = set()

    def catalog(self, model: Model) -> Catalog:
        """Tells a model that never was, or was deleted, from one that the store has lost."""
        catalog = model.catalog()
        if catalog.next_version > 1:
            self.models_seen.add(model.name)
        elif model.name in self.models_seen:
            raise StoreError(f"the store has lost {model}: it was flushed, evicted or removed. Export it again")
        self._hider.follow(model, catalog)
        if LIVE not in catalog.labels and model.name in self._live:
            self._set_live(model.name, None)
        return catalog

    def snapshot(self, model: Model, wanted: int | str) -> Snapshot:
        catalog = self.catalog(model)
        version = model.version(catalog, wanted)
        try:
            snapshot = self._snapshots.get(version.manifest) or self._open(model, version)
        except GoneError:
            if model.catalog().find(wanted) == version:
                raise
            return self.snapshot(model, wanted)  # It was pruned or compacted just now.
        self._hider.watch(snapshot, version.erasure)
        live = _Live(version.manifest, snapshot)
        if version.number == catalog.labels.get(LIVE) and self._live.get(model.name) != live:
            self._set_live(model.name, live)
        if self.tier:
            self.tier.settle()
        return snapshot

    def refresh(self, model: Model) -> None:
        """The open snapshots learn of an erasure, and the live one lets go of what that replaced."""
        self.catalog(model)
        if model.name in self._live:
            self.snapshot(model, LIVE)

    def close(self) -> None:
        self._live, self._openers = {}, {}
        if self.tier:
            self.tier.close()

    def _set_live(self, model: str, live: _Live | None) -> None:
        """Live versions stay open, for callers that ask for a snapshot at each request."""
        with LOCK:
            lives = {name: held for name, held in {**self._live, model: live}.items() if held}
            if self.tier:
                self.tier.favour([held.manifest for held in lives.values()])
            self._live = lives

    def _open(self, model: Model, version: Version) -> Snapshot:
        opening = _Opening(model, version, self._openers.setdefault(model.name, Opener()), self.tier)
        snapshot = Snapshot(model, version.number, opening.latest[1], opening.current, self.search_memory)
        return self._snapshots.setdefault(version.manifest, snapshot)


class _Opening:
    """How one version is opened, now and again when it has a new manifest."""

    def __init__(self, model: Model, version: Version, opener: Opener, tier: MemoryTier | None) -> None:
        self._model, self._opener, self._tier = model, opener, tier
        self.latest = version, self._contents(version)

    def current(self) -> Contents:
        """A store that was flushed or restored may give the number to another version, which is not followed."""
        known, contents = self.latest
        now = self._model.catalog().find(known.number)
        if now and now.created == known.created and now.manifest != known.manifest:
            self.latest = now, (contents := self._contents(now))
        return contents

    def _contents(self, version: Version) -> Contents:
        manifest = self._model.manifest(version)
        entries = self._opener.open(self._model.shelf, replace(manifest, steps={}))
        sources: dict[str, Source] = dict(entries)
        if self._tier:
            tables = {name: stored for name, stored in entries.items() if stored.entry.table or stored.form.key_type}
            sources |= self._tier.open(self._model.name, version.manifest, tables)
        return Contents(f"version {version.number} of {self._model.name!r}", manifest, entries, sources)
