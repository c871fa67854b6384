"""A layer of pages as a run."""

from collections.abc import Iterator

import msgpack
import numpy as np

from kvexport.core import runs
from kvexport.core.buffers import LayerError
from kvexport.format.codes import EVERYTHING, within
from kvexport.format.records import Records
from kvexport.tables.layout import LayerRun
from kvexport.tables.pages.parts import COUNT_BYTES, TRAILER_BYTES, pages_in

_AFTER_TEXTS = COUNT_BYTES + TRAILER_BYTES


class PagesRun(LayerRun):
    def open(self) -> runs.Pages:
        form, layer = self.form, self.layer
        return runs.Pages(form.code.itemsize, form.value_bytes, layer.seed, layer.pages, self.buckets())

    def scan(self, span: range = EVERYTHING) -> Iterator[Records]:
        run, ours = self.open(), pages_in(self.layer, span)
        done = ours.start
        for segment, bucket in map(self.bucket, self.layer.indexes(span)):
            # A page's tag covers its number, so one that follows a gap fails the check.
            for _, pages in segment.scan(bucket, done.to_bytes(8, "big")):
                batch = self._records(pages, list(map(run.records_end, pages, range(done, done + len(pages)))))
                yield batch[within(batch.codes, span)]
                if (done := done + len(pages)) >= ours.stop:
                    return
        raise LayerError("a page is missing")

    def _records(self, pages: list[bytes], ends: list[int]) -> Records:
        cut, code, texts = list(zip(pages, ends, strict=True)), self.form.code, None
        records = np.frombuffer(b"".join([page[:end] for page, end in cut]), np.uint8)
        records = records.reshape(-1, self.form.record_bytes)
        if self.form.key_type == "string":
            texts = np.array([text for page, end in cut for text in msgpack.unpackb(page[end:-_AFTER_TEXTS])], object)
        return Records(records[:, : code.itemsize].copy().view(code)[:, 0], records[:, code.itemsize :].copy(), texts)
