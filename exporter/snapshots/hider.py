"""Telling a store's open snapshots of each erasure, as soon as any reading of the catalog shows it."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from kvexport.erasure.record import Erased, read_erased
from kvexport.format.catalog import Catalog
from kvexport.memory import LOCK
from kvexport.snapshots.snapshot import Snapshot
from kvexport.versions.model import Model

_NONE = None, Erased()


class Hider:
    def __init__(self) -> None:
        self._records: dict[str, tuple[str | None, Erased]] = {}  # By model, with the name of the record's blob.
        self._cleared: WeakKeyDictionary[Snapshot, int] = WeakKeyDictionary()  # The last erasure that each is clear of.

    def follow(self, model: Model, catalog: Catalog) -> None:
        while catalog.erased != (known := self._records.get(model.name, _NONE))[0]:
            catalog = model.catalog()  # The given one may be older than what another thread has seen.
            record = catalog.erased, read_erased(model, catalog)
            with LOCK:
                if self._records.get(model.name, _NONE) is known:
                    for snapshot, erasure in list(self._cleared.items()):
                        if snapshot.model == model.name:
                            _hide(snapshot, erasure, record[1])
                    self._records[model.name] = record

    def watch(self, snapshot: Snapshot, erasure: int) -> None:
        if self._cleared.get(snapshot) != erasure:
            with LOCK:
                if snapshot.model in self._records:
                    _hide(snapshot, erasure, self._records[snapshot.model][1])
                self._cleared[snapshot] = erasure


def _hide(snapshot: Snapshot, erasure: int, erased: Erased) -> None:
    """Blank rows are hidden for as long as they are erased."""
    snapshot.hide([keys for keys in erased.tables if keys.by_row or keys.erasure > erasure])
