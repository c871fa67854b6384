"""What a layout does. A layout decides how one layer's rows lie in a store's records, in both directions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Protocol

from kvexport.backends.contract import Backend, Load, Segment, SegmentWriter, Shelf
from kvexport.backends.errors import GoneError, StoreError
from kvexport.core import runs
from kvexport.core.buffers import LayerError
from kvexport.dtypes import Array
from kvexport.format import envelope
from kvexport.format.codes import EVERYTHING, codes_from
from kvexport.format.form import Form
from kvexport.format.manifest import Changes, Layer
from kvexport.format.records import Records
from kvexport.format.totals import Totals
from kvexport.lazy import lazy


class Layout(Protocol):
    """Each module that writes a layout has these."""

    def load(self, backend: Backend, form: Form, size: Totals) -> Load:
        """What the store will have to hold, for a layer of that size at most."""

    def write(
        self, writer: SegmentWriter, form: Form, layer: Layer, span: range, load: Load, batches: Iterable[Records]
    ) -> tuple[Layer, int]:
        """Write one span of a layer from batches that are sorted by code, and not empty.

        It gives the layer with what its reader must know of this span, and how many records the store got.
        """


class LayerRun(ABC):
    """A layer as a run, shared by the open versions that have it. Making one does no I/O."""

    def __init__(self, shelf: Shelf, form: Form, layer: Layer) -> None:
        self.shelf, self.form, self.layer = shelf, form, layer
        self._segments: dict[str, Segment] = {}

    @abstractmethod
    def open(self) -> runs.Run: ...

    @abstractmethod
    def scan(self, span: range = EVERYTHING) -> Iterator[Records]:
        """The checked records that it wrote in a span, sorted by code."""

    @lazy
    def compiled(self) -> runs.Run:
        return self.open()

    @lazy
    def changes(self) -> tuple[Array, Array]:
        """The sorted codes that it wrote and that it deleted. A base lists none."""
        return self.changes_in(EVERYTHING)

    def changes_in(self, span: range) -> tuple[Array, Array]:
        """Those in the segments that reach into the span."""
        names = self.layer.changes
        names = names[span.start * len(names) >> 8 : -(-span.stop * len(names) >> 8)]
        lists = list(map(self._listed, names))
        return (
            codes_from((changes.written for changes in lists), self.form.code),
            codes_from((changes.deleted for changes in lists), self.form.code),
        )

    def bucket(self, index: int) -> tuple[Segment, int]:
        """Its segment stays open from now on."""
        name = self.layer.segment(index)
        if name not in self._segments:
            self._segments[name] = self.shelf.open_segment(name)
        return self._segments[name], self.layer.bucket(index)

    def buckets(self) -> list[tuple[Segment, int]]:
        return list(map(self.bucket, range(1 << self.layer.bits)))

    def _listed(self, name: str) -> Changes:
        if (data := self.shelf.get(name)) is None:
            raise GoneError("a list of changed keys is gone from the store: it was pruned, evicted or deleted")
        try:
            return envelope.unpack(data, Changes, "a list of changed keys")
        except StoreError as error:  # Its manifest could be read, so even a later format number is damage.
            raise LayerError("a list of changed keys is unreadable") from error
