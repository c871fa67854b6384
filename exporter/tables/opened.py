"""Opening the entries of a version, so that they share their runs with the versions that are open already."""

from __future__ import annotations

from weakref import WeakValueDictionary

from kvexport.backends.contract import Shelf
from kvexport.format.form import Form
from kvexport.format.manifest import Entry, Layer, Manifest
from kvexport.tables.layout import LayerRun
from kvexport.tables.layouts import run_of
from kvexport.tables.log import Log, Logs
from kvexport.tables.stored import StoredEntry


class Opener:
    """For one model. What it opens stays open while someone uses it."""

    def __init__(self) -> None:
        self._entries: WeakValueDictionary[tuple[str, Entry], StoredEntry] = WeakValueDictionary()
        self._runs: WeakValueDictionary[tuple[Form, Layer], LayerRun] = WeakValueDictionary()
        self._logs = Logs()

    def open(self, shelf: Shelf, manifest: Manifest) -> dict[str, StoredEntry]:
        """Its entries, and those of its steps. This does no I/O."""
        if not manifest.log:
            self._logs.latest = []
        log, opened = Log(shelf, manifest.log, self._logs), {}
        for name, entry in manifest.all_entries().items():
            below = self._entry(shelf, name, entry.below_log())
            opened[name] = StoredEntry(shelf, name, entry, below=below, log=log) if entry.log_layer else below
        return opened

    def _entry(self, shelf: Shelf, name: str, entry: Entry) -> StoredEntry:
        if known := self._entries.get((name, entry)):
            return known
        runs = [self._runs.setdefault((entry.form, layer), run_of(shelf, entry.form, layer)) for layer in entry.layers]
        return self._entries.setdefault((name, entry), StoredEntry(shelf, name, entry, layers=runs))
