"""The memory for search: one store's sketches, within a budget. A sketch goes with its run, or to make room."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from kvexport.errors import RequestError
from kvexport.memory import LOCK
from kvexport.search.sketches import Run, Sketch, sketch_bytes, sketch_of
from kvexport.tables.stored import StoredEntry

DEFAULT_SEARCH_MB = 4096


@dataclass
class _Held:
    nbytes: int
    used: float = 0
    sketch: Sketch | None = None
    locks: dict[int, threading.Lock] = field(default_factory=dict)  # By process, since a fork may inherit a taken one.


class SearchMemory:
    def __init__(self, mebibytes: float = DEFAULT_SEARCH_MB) -> None:
        self._budget = int(mebibytes * (1 << 20))
        self._held: WeakKeyDictionary[Run, _Held] = WeakKeyDictionary()
        self.searched: dict[str, set[tuple[str, bool]]] = {}  # Each model's tables, and whether they went by row.

    @property
    def nbytes(self) -> int:
        with LOCK:
            return sum(held.nbytes for held in self._held.values())

    def sketches(self, table: str, entries: Sequence[StoredEntry], *, evicting: bool = True) -> list[list[Any]]:
        """Those of each entry's runs, made if need be. Without `evicting`, they must fit beside the rest."""
        runs = [[(stored, run) for run in stored.runs] for stored in entries]
        with LOCK:
            wanted = {run: self._held.get(run) or _Held(sketch_bytes(one, run)) for some in runs for one, run in some}
            if not all(run in self._held for run in wanted):
                self._make_room(table, wanted, evicting)
        now = time.monotonic()
        return [[_made(wanted[run], stored, run, now) for stored, run in some] for some in runs]

    def _make_room(self, table: str, wanted: dict[Run, _Held], evicting: bool) -> None:
        others = sorted(
            ((run, held) for run, held in self._held.items() if run not in wanted), key=lambda one: one[1].used
        )
        needed, kept = sum(held.nbytes for held in wanted.values()), sum(held.nbytes for _, held in others)
        if needed + (0 if evicting else kept) > self._budget:
            raise RequestError(
                f"a search of {table!r} needs {needed / 2**20:,.2f} MiB of memory, and the budget is "
                f"{self._budget / 2**20:,.2f} MiB; raise --search-mb, or search among given keys"
            )
        for run, held in others:
            if needed + kept > self._budget:
                kept -= held.nbytes
                del self._held[run]
        self._held.update(wanted)


def _made(held: _Held, stored: StoredEntry, run: Run, now: float) -> Sketch:
    held.used = now
    if held.sketch is None:
        with held.locks.setdefault(os.getpid(), threading.Lock()):
            held.sketch = held.sketch or sketch_of(stored, run)
    return held.sketch
