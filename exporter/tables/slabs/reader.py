"""A layer of slabs as a run."""

from collections.abc import Iterator
from typing import cast

import msgpack
import numpy as np

from kvexport.backends.contract import MappedSegment
from kvexport.core import runs
from kvexport.core.buffers import LayerError
from kvexport.dtypes import Array
from kvexport.format.codes import EVERYTHING, key_codes, stride_of, within
from kvexport.format.manifest import Slab
from kvexport.format.records import Records, batches_of
from kvexport.tables.layout import LayerRun


class SlabsRun(LayerRun):
    def open(self) -> runs.Slabs:
        return self._opened(self.layer.slabs)

    def scan(self, span: range = EVERYTHING) -> Iterator[Records]:
        slabs = self.layer.slabs
        for slab, following in zip(slabs, [*(slab.first[0] for slab in slabs[1:]), 256], strict=False):
            if slab.first[0] < span.stop and following >= span.start:
                yield from (batch[within(batch.codes, span)] for batch in self._scan_slab(slab, span))

    def _opened(self, slabs: tuple[Slab, ...]) -> runs.Slabs:
        form, layer, described = self.form, self.layer, []
        for slab in slabs:
            segment = self._segment(slab.index)
            view = segment.view(layer.bucket(slab.index), slab.key.to_bytes(8, "big"))
            described.append((view, segment, slab.first, slab.records, slab.shift))
        stride = stride_of(form.records) if form.key_type is None and layer.records == form.records else 0
        return runs.Slabs(form.code.itemsize, form.value_bytes, layer.seed, stride, described)

    def _segment(self, index: int) -> MappedSegment:
        return cast(MappedSegment, self.bucket(index)[0])

    def _scan_slab(self, slab: Slab, span: range) -> Iterator[Records]:
        """The rows on either side of the span are checked too, since only they prove where it begins and ends."""
        run, segment = self._opened((slab,)), self._segment(slab.index)
        with segment.whole:
            first = run.place(0, span.start << 56)
        for some, texts in self._batches(slab, segment, first):
            codes = np.empty(some.stop - some.start, self.form.code)
            values = np.empty((len(codes), self.form.value_bytes), np.uint8)
            with segment.whole:
                run.copy(0, some.start, codes, values)
            if texts is not None and key_codes(texts).tobytes() != codes.tobytes():
                raise LayerError("a row's key does not fit its code")
            yield Records(codes, values, texts)
            if within(codes, span).stop < len(codes):
                return

    def _batches(self, slab: Slab, segment: MappedSegment, first: int) -> Iterator[tuple[slice, Array | None]]:
        """The places of the records from about `first` on, with their keys if those are strings."""
        if self.form.key_type != "string":
            yield from ((some, None) for some in batches_of(slab.records, self.form.value_bytes) if some.stop > first)
            return
        lists, done = msgpack.Unpacker(max_buffer_size=0, max_array_len=slab.records), 0
        (stored,) = self.shelf.fetch([(segment, self.layer.bucket(slab.index), [(slab.key + 1).to_bytes(8, "big")])])
        lists.feed(stored or b"")
        try:
            for texts in lists:
                start, done = done, done + len(texts)
                if done > slab.records or set(map(type, texts)) != {bytes}:
                    raise ValueError
                if done > first:
                    yield slice(start, done), np.fromiter(texts, object, len(texts))
        except (ValueError, TypeError):
            done = -1
        if done != slab.records:
            raise LayerError("the text of its keys is unreadable")
