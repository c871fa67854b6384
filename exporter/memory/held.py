"""A layer in the memory tier: all its rows, its hot ones, or none."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvexport.core.buffers import LayerError
from kvexport.core.runs import Cached, HotRows, Memory, Run
from kvexport.memory import LOCK
from kvexport.tables.layout import LayerRun

_INDEX_BYTES = 4  # For each row.


@dataclass(eq=False)
class HeldLayer:
    """Shared by all versions that use the layer."""

    run: LayerRun
    base: HeldLayer | None  # None for a base itself.
    has_room: bool = False  # For all its rows.
    whole: Memory | None = None
    hot: HotRows | None = None
    proven: bool = False  # Of a layer without checks: a table that has it as its newest such layer fits its digest.
    last_use: float = 0  # Of a base.

    @property
    def size(self) -> int:
        """Of all its rows, in bytes."""
        return max(1, self.run.layer.records) * (self.run.form.record_bytes + _INDEX_BYTES)

    @property
    def nbytes(self) -> int:
        return self.size if self.whole else self.hot.nbytes if self.hot else 0

    @property
    def is_due(self) -> bool:
        return self.has_room and not self.whole

    def compiled(self) -> Run:
        if whole := self.whole:
            return whole
        return Cached(self.run.compiled, hot) if (hot := self.hot) else self.run.compiled

    def assign(self, *, whole: bool, hot_bytes: int) -> None:
        self.has_room, self.whole = whole, self.whole if whole else None
        if self.whole or not hot_bytes:
            self.hot = None
        elif self.hot and hot_bytes < 2 * self.hot.nbytes:  # Growing by much would keep few of the rows.
            self.hot.resize(hot_bytes)
        else:
            self.hot = HotRows(self.run.form.value_bytes, hot_bytes)

    def load(self, between_batches: Callable[[], None]) -> None:
        """Read it whole, unless it loses its room meanwhile."""
        form, most, done = self.run.form, self.run.layer.records, 0
        codes, values = np.empty(most, form.code), np.empty((most, form.value_bytes), np.uint8)
        for batch in self.run.scan():
            between_batches()
            if not self.is_due:
                return
            start, done = done, done + len(batch)
            if done > most:
                raise LayerError("it has more records than were written")
            codes[start:done], values[start:done] = batch.codes, batch.values
        whole = Memory(codes[:done], values[:done], form.value_bytes)
        with LOCK:
            if self.is_due:
                self.whole, self.hot = whole, None
