"""One stored entry: its layers, laid over each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from kvexport.backends.contract import Shelf
from kvexport.backends.errors import BadObjectError, GoneError
from kvexport.dtypes import Array
from kvexport.errors import DamageError, EntryError
from kvexport.format import envelope
from kvexport.format.codes import EVERYTHING, codes_from, find, within
from kvexport.format.form import Form
from kvexport.format.manifest import Changes, Entry, Layer
from kvexport.format.records import BATCH_BYTES, DELETED, Records, batches_of, overlaid
from kvexport.format.totals import Totals
from kvexport.lazy import lazy
from kvexport.tables.layout import Found, LayerError, LayerReader
from kvexport.tables.layouts import READERS
from kvexport.tables.log import Log
from kvexport.tables.overlay import Overlay
from kvexport.tables.reads import Read, perform, together
from kvexport.tables.routing import over_layers, over_log


class Lookups(Protocol):
    """What answers lookups for an entry: the store itself, or the memory tier in front of it."""

    @property
    def form(self) -> Form: ...

    def read(self, codes: Array) -> Read[Found]: ...

    def preload(self) -> bool:
        """Do now what the first read would otherwise have to. False while some of that goes on in the background."""


class StoredEntry:
    def __init__(
        self, shelf: Shelf, name: str, entry: Entry, below: StoredEntry | None = None, log: Log | None = None
    ) -> None:
        """An entry with a log layer can share its log, and the entry that lies below it, with others."""
        self.shelf = shelf
        self.name = name
        self.entry = entry
        self.form = entry.form
        self.below: StoredEntry | None = None
        self.layers: list[LayerReader] = []
        if entry.log_layer:
            self.below = below or StoredEntry(shelf, name, entry.below_log())
            self.log = log or Log(shelf, [entry])
        else:
            self.layers = [READERS[layer.layout](shelf, entry.form, layer) for layer in entry.layers]
        self._batch = max(1, BATCH_BYTES // (entry.form.value_bytes + 64))

    def fetch(self, codes: Array) -> Found:
        return perform(self.shelf, self.read(codes))

    def read(self, codes: Array) -> Read[Found]:
        return self.read_over(self.below, codes) if self.below else self._read_stored(codes)

    def read_over(self, below: Lookups, codes: Array, note_hits: Callable[[int], None] | None = None) -> Read[Found]:
        """The log answers for the codes that it has, and what is below it for the others."""
        return over_log(self.overlay, self.entry.layers[-1].seed, codes, below.read, note_hits)

    @lazy
    def overlay(self) -> Overlay:
        try:
            return self.log.overlay(self.entry.layers[-1].seed)
        except BadObjectError as error:
            raise self._named(error) from error

    def logged(self, span: range = EVERYTHING) -> Records:
        """What its log layer holds, sorted and with tombstones."""
        return self.overlay.records(self.entry.layers[-1].seed, span)

    def _read_stored(self, codes: Array) -> Read[Found]:
        try:
            if self.layers and 0 < len(codes) <= self._batch:
                values, found = yield from self._read_batch(codes)
            else:
                values, found = np.zeros((len(codes), self.form.value_bytes), np.uint8), np.zeros(len(codes), bool)
                for start in range(0, len(codes) if self.layers else 0, self._batch):
                    batch = slice(start, start + self._batch)
                    values[batch], found[batch] = yield from self._read_batch(codes[batch])
            if self.form.key_type is None and not found.all():
                raise LayerError("a record that was written is missing")
        except BadObjectError as error:
            raise self._named(error) from error
        return values, found

    def _read_batch(self, codes: Array) -> Read[Found]:
        if len(self.layers) == 1 or not len(self.changed[0]):
            return self.layers[0].read(codes)
        if len(codes) == 1 and not len(find(self.changed[0], codes)[1]):  # One key is common, and seldom a changed one.
            return self.layers[0].read(codes)
        return over_layers(self.form, self.layers, self.changed, codes)

    def preload(self) -> bool:
        if self.below:
            _ = self.overlay
            return self.below.preload()
        try:
            for layer in self.layers:
                layer.open()
            _ = self.changed
        except BadObjectError as error:
            raise self._named(error) from error
        return True

    def scan(self, span: range = EVERYTHING, oldest: int = 0) -> Iterator[Records]:
        """The records in a span, sorted. Where layers below `oldest` are left out, deletions are among them."""
        if self.below:
            logged = self.logged(span) if oldest < len(self.entry.layers) else Records.none(self.form)
            batches = (logged[some] for some in batches_of(len(logged), self.form.value_bytes))
            merged = overlaid([batches, self.below.scan(span, oldest)])
            yield from merged if oldest else map(Records.without_deleted, merged)
            return
        streams = []
        for layer, reader in zip(self.entry.layers[oldest:], self.layers[oldest:], strict=True):
            streams += [reader.scan(span), self._deletions(layer, span)]
        merged = overlaid(streams[::-1])
        try:
            yield from merged if oldest else map(Records.without_deleted, merged)
        except LayerError as error:
            raise self.damaged(str(error)) from error

    def checked_scan(self) -> Iterator[Records]:
        """Gives every record, and raises at the end unless they are exactly those that were written."""
        seen, expected = Totals(), self.entry.totals
        try:
            for batch in self.scan():
                seen += Totals.content_of(batch)
                yield batch
        except BadObjectError as error:
            raise self._named(error) from error
        if seen.records != expected.records:
            raise self.damaged(f"it has {seen.records} records, not {expected.records}")
        if seen.digest != expected.digest:
            raise self.damaged(f"its digest is {seen.digest:016x}, not {expected.digest:016x}")

    def damaged(self, how: str) -> DamageError:
        kind = "table" if self.entry.table else "tensor"
        message = f"the {kind} {self.name!r} is damaged in the store: {how}. Roll back or export it again"
        return DamageError(message, self.name)

    def _named(self, error: BadObjectError) -> EntryError:
        if isinstance(error, GoneError):
            return EntryError(f"{self.name!r} cannot be read: {error}", self.name)
        return self.damaged(str(error))

    @lazy
    def changed(self) -> tuple[Array, Array]:
        """The sorted codes that deltas touched, and the number of the layer that now holds each, or -1."""
        codes, holders = [np.zeros(0, self.form.code)], [np.zeros(0, np.int8)]
        for number, layer in enumerate(self.entry.layers[1:], 1):
            for listed, holder in zip(self.changes(layer), (number, DELETED), strict=True):
                codes.append(listed)
                holders.append(np.full(len(listed), holder, np.int8))
        unique, newest = np.unique(np.concatenate(codes[::-1]), return_index=True)
        return unique, np.concatenate(holders[::-1])[newest]

    def changes(self, layer: Layer, span: range = EVERYTHING) -> tuple[Array, Array]:
        """The codes that a layer wrote and deleted, in those of its segments that reach into the span."""
        names = layer.changes[span.start * len(layer.changes) >> 8 : -(-span.stop * len(layer.changes) >> 8)]
        what = f"the list of changed keys of {self.name!r}"
        lists = [envelope.load(self.shelf, name, Changes, what) for name in names]
        return (
            codes_from((changes.written for changes in lists), self.form.code),
            codes_from((changes.deleted for changes in lists), self.form.code),
        )

    def _deletions(self, layer: Layer, span: range) -> Iterator[Records]:
        deleted = self.changes(layer, span)[1]
        codes = deleted[within(deleted, span)]
        for batch in batches_of(len(codes), self.form.value_bytes):
            yield Records.tombstones(codes[batch], self.form.value_bytes)


def fetch_together(wanted: Sequence[tuple[StoredEntry, Array]]) -> list[Found]:
    """What `fetch` gives for each entry of one model and its codes, in one call to the store."""
    return perform(wanted[0][0].shelf, together([stored.read(codes) for stored, codes in wanted])) if wanted else []


class UnderLog:
    """Lookups of an entry with a log layer, where something else answers for the layers below it."""

    def __init__(self, stored: StoredEntry, below: Lookups, note_hits: Callable[[int], None]) -> None:
        self.form, self._stored, self._below, self._note_hits = stored.form, stored, below, note_hits

    def read(self, codes: Array) -> Read[Found]:
        return self._stored.read_over(self._below, codes, self._note_hits)

    def preload(self) -> bool:
        _ = self._stored.overlay
        return self._below.preload()
