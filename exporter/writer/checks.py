"""The checks of a new version. Each gives findings, and leaves it to the gate to act on them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from kvexport.errors import EntryError
from kvexport.findings import Finding, hold
from kvexport.format.manifest import Manifest
from kvexport.format.totals import Totals
from kvexport.options import PublishOptions
from kvexport.snapshots.diff import diff_table
from kvexport.snapshots.snapshot import Snapshot
from kvexport.versions.model import Model
from kvexport.writer.contract import Contract
from kvexport.writer.ties import parted, resized

MAX_ROW_DROP = 0.5
_ALLOW_NAN = "(--allow-nan accepts that)"
_ALLOW_CHANGES = "(--allow-changes accepts that)"


class Checks:
    def __init__(self, model: Model, live: Manifest | None, new: Manifest, options: PublishOptions) -> None:
        self._model, self._live, self._new, self._options = model, live or Manifest({}, {}, {}), new, options

    def of_values(self, *, is_update: bool) -> Iterator[Finding]:
        """A later delta can put these right. One that adds none is not held for those that were let through."""
        owners = {key_map.added: name for name, key_map in self._new.key_maps.items()}
        for name, entry in () if self._options.allow_nan else self._new.entries.items():
            totals, shown = entry.totals, owners.get(name, name)
            if not (totals.nan_rows or totals.infinite_rows or totals.nan_chunks or totals.infinite_chunks):
                continue
            live = self._live.entries[name].totals if is_update and name in self._live.entries else Totals()
            counts = (totals.nan_rows, live.nan_rows, "NaN"), (totals.infinite_rows, live.infinite_rows, "infinity")
            for rows, accepted, kind in counts:
                if rows > accepted:
                    yield hold(f"{shown!r} has {kind} in {rows} of its {totals.records} rows {_ALLOW_NAN}")
            if totals.nan_chunks > max(live.nan_chunks, 0):
                yield hold(f"{name!r} has NaN {_ALLOW_NAN}")
            elif totals.infinite_chunks > 0 and self._was_finite(name):
                yield hold(f"{name!r} has infinity, and had none in the live version {_ALLOW_NAN}")

    def of_changes(self, *, is_update: bool, streamed: bool) -> Iterator[Finding]:
        before, after = Contract(self._live), Contract(self._new)
        if not self._options.allow_changes:
            changes = [*before.breaks(after), *(parted(self._live, self._new) if is_update else ())]
            changes += resized(self._live, self._new) if is_update and not streamed else ()  # A stream goes by id.
            yield from (hold(f"{change} {_ALLOW_CHANGES}") for change in changes)
        for name in before.tables():
            yield from self._of_rows(name, before, after)
            if self._options.max_drift is not None:
                yield from self._of_drift(name, self._options.max_drift)

    def _of_rows(self, name: str, before: Contract, after: Contract) -> Iterator[Finding]:
        """Without a stated limit, a table that is gone or keyed anew is the contract's to judge."""
        old, new, stated = before.terms(name), after.terms(name), self._options.max_row_drop
        if old is None or (stated is None and (new is None or new.kind != old.kind)):
            return
        rows, most = new.rows if new else 0, MAX_ROW_DROP if stated is None else stated
        if old.rows - rows > most * old.rows:
            limit = "half (--max-row-drop 1 accepts that)" if stated is None else f"--max-row-drop {stated:g}"
            yield hold(f"{name!r} fell from {old.rows} to {rows} rows, more than {limit}")

    def _of_drift(self, name: str, most: float) -> Iterator[Finding]:
        if (drift := diff_table(self._live_snapshot, self._new_snapshot, name).drift) > most:
            yield hold(f"the rows of {name!r} drifted by {drift:.3g}, more than --max-drift {most:g}")

    def _was_finite(self, name: str) -> bool:
        """A mask has infinities from the start. Format 2 did not count them, so the live tensor may have to be read."""
        full = self._live.table_names().get(name, "")
        old = self._live.entries.get(full)
        if old is None or old.form.key_type or old.totals.infinite_chunks > 0:
            return False
        with suppress(EntryError):
            blocks = self._live_snapshot.tensor_blocks(full)
            return not any(block.dtype.kind != "O" and np.isinf(block).any() for block in blocks)
        return True

    @cached_property
    def _live_snapshot(self) -> Snapshot:
        return Snapshot.of(self._model, 0, self._live)

    @cached_property
    def _new_snapshot(self) -> Snapshot:
        return Snapshot.of(self._model, 0, self._new)
