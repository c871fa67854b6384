"""One stored entry: a stack of runs. Its layers are the lower ones, and the batches of its log lie over them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from kvexport.backends.contract import ByteRows, Shelf
from kvexport.backends.errors import BadObjectError, GoneError
from kvexport.core.buffers import LayerError
from kvexport.core.lookup import Table, look_up
from kvexport.core.runs import Run
from kvexport.core.stacks import Index, Stack
from kvexport.dtypes import Array
from kvexport.errors import DamageError, EntryError
from kvexport.format.codes import EVERYTHING, within
from kvexport.format.manifest import Entry
from kvexport.format.records import Records, batches_of, overlaid
from kvexport.format.totals import Totals
from kvexport.lazy import lazy
from kvexport.tables.layout import LayerRun
from kvexport.tables.layouts import run_of
from kvexport.tables.log import BatchRun, Log, Overlay

Found = tuple[ByteRows, Array]  # Each code's value, zeros where there is none, and which codes were found.


class Source(Protocol):
    """What the core reads an entry from: the stored entry itself, or the memory tier in front of it."""

    @property
    def stack(self) -> Stack: ...

    def damaged(self, how: str) -> DamageError: ...

    def preload(self) -> bool:
        """Do now what the first read would otherwise have to. False while some of that goes on in the background."""


class StoredEntry:
    def __init__(
        self,
        shelf: Shelf,
        name: str,
        entry: Entry,
        *,
        layers: list[LayerRun] | None = None,
        below: StoredEntry | None = None,
        log: Log | None = None,
    ) -> None:
        """It can share its layers or, if it has a log layer, the log and the entry below that. This does no I/O."""
        self.shelf, self.name, self.entry, self.form = shelf, name, entry, entry.form
        self.below: StoredEntry | None = None
        if log_layer := entry.log_layer:
            self.below = below or StoredEntry(shelf, name, entry.below_log())
            self.log, self._seed = log or Log(shelf, log_layer.batches), log_layer.seed
            layers = self.below.layers
        self.layers: list[LayerRun] = (
            [run_of(shelf, self.form, one) for one in entry.layers] if layers is None else layers
        )

    @property
    def runs(self) -> list[LayerRun | BatchRun]:
        """Newest first. The first whose `changes` list a code decides, and else the base, which comes last."""
        with self.named_errors():
            return [*self.layers, *(self.log.runs(self._seed, self.form) if self.below else ())][::-1]

    @lazy
    def stack(self) -> Stack:
        with self.named_errors():
            return self.stack_over([layer.compiled for layer in self.layers])

    def stack_over(self, layers: list[Run], on_read: Callable[[int, int], None] | None = None) -> Stack:
        """With these runs in place of its layers' own."""
        overlays = [((self.below or self)._deltas, layers[1:])] if len(layers) > 1 else []
        base = layers[0] if layers else None
        return Stack(self.form.code.itemsize, self.form.value_bytes, base, overlays + self._logged, on_read)

    def preload(self) -> bool:
        _ = self.stack
        return True

    def fetch(self, codes: Array) -> Found:
        with self.named_errors():
            return self._complete(look_up([(self._by_code(), codes, False)], self.shelf.fetch)[0])

    def logged(self, span: range = EVERYTHING) -> Records:
        """What its log layer holds, sorted and with tombstones."""
        with self.named_errors():
            return self.log.records(self._seed, self.form, span)

    def scan(self, span: range = EVERYTHING, oldest: int = 0) -> Iterator[Records]:
        """The records in a span, sorted. Where layers below `oldest` are left out, deletions are among them."""
        streams = [stream for run in self.layers[oldest:] for stream in (run.scan(span), _deletions(run, span))]
        if self.below and oldest < len(self.entry.layers):
            logged = self.logged(span)
            streams.append(logged[some] for some in batches_of(len(logged), self.form.value_bytes))
        merged = overlaid(streams[::-1])
        try:
            yield from merged if oldest else map(Records.without_deleted, merged)
        except LayerError as error:
            raise self.damaged(str(error)) from error

    def checked_scan(self) -> Iterator[Records]:
        """Gives every record, and raises at the end unless they are exactly those that were written."""
        seen, expected = Totals(), self.entry.totals
        with self.named_errors():
            for batch in self.scan():
                seen += Totals.content_of(batch)
                yield batch
        if seen.records != expected.records:
            raise self.damaged(f"it has {seen.records} records, not {expected.records}")
        if seen.digest != expected.digest:
            raise self.damaged(f"its digest is {seen.digest:016x}, not {expected.digest:016x}")

    def damaged(self, how: str) -> DamageError:
        kind = "table" if self.entry.table else "tensor"
        message = f"the {kind} {self.name!r} is damaged in the store: {how}. Roll back or export it again"
        return DamageError(message, self.name)

    def named(self, error: BadObjectError | LayerError) -> EntryError:
        if isinstance(error, GoneError):
            return EntryError(f"{self.name!r} cannot be read: {error}", self.name)
        return self.damaged(str(error))

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Objects and runs do not know whose they are."""
        try:
            yield
        except (BadObjectError, LayerError) as error:
            raise self.named(error) from error

    @lazy
    def _deltas(self) -> Index:
        return Index(self.form.code.itemsize, [layer.changes for layer in self.layers[1:]])

    @lazy
    def _logged(self) -> list[Overlay]:
        return self.log.overlays(self._seed, self.form) if self.below else []

    def _by_code(self) -> Table:
        return Table(np.uint8, self.form.value_bytes, keyed=self, by_code=True)

    def _complete(self, found: Found) -> Found:
        if self.form.key_type is None and not found[1].all():
            raise self.damaged("a record that was written is missing")
        return found


def fetch_together(wanted: Sequence[tuple[StoredEntry, Array]]) -> list[Found]:
    """What `fetch` gives for each entry of one model and its codes, in one call to the store."""
    if not wanted:
        return []
    try:
        found = look_up([(stored._by_code(), codes, False) for stored, codes in wanted], wanted[0][0].shelf.fetch)
    except BadObjectError:  # Each is asked again alone, to find the one that is to blame.
        return [stored.fetch(codes) for stored, codes in wanted]
    return [stored._complete(some) for (stored, _), some in zip(wanted, found, strict=True)]


def _deletions(run: LayerRun, span: range) -> Iterator[Records]:
    deleted = run.changes_in(span)[1]
    codes = deleted[within(deleted, span)]
    for batch in batches_of(len(codes), run.form.value_bytes):
        yield Records.tombstones(codes[batch], run.form.value_bytes)
