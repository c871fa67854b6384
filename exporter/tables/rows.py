"""The layout of format 1: a record of the store for each row, under the row's code. Rows have no checks."""

from collections.abc import Iterator

import numpy as np

from kvexport.core import runs
from kvexport.core.buffers import LayerError
from kvexport.format.codes import EVERYTHING, codes_from, key_codes, leading_bits, within
from kvexport.format.records import Records
from kvexport.tables.layout import LayerRun


class RowsRun(LayerRun):
    def open(self) -> runs.Rows:
        return runs.Rows(self.form.code.itemsize, self.form.value_bytes, self.buckets())

    def scan(self, span: range = EVERYTHING) -> Iterator[Records]:
        for index in self.layer.indexes(span):
            segment, bucket = self.bucket(index)
            for keys, values in segment.scan(bucket, bytes([span.start])):
                batch = self._records(index, keys, values)
                yield (inside := batch[within(batch.codes, span)])
                if len(inside) < len(batch):
                    return

    def _records(self, index: int, keys: list[bytes], values: list[bytes]) -> Records:
        if set(map(len, keys)) - {self.form.code.itemsize}:
            raise LayerError("a record's key has the wrong length")
        codes, width, texts = codes_from(keys, self.form.code), self.form.value_bytes, None
        if (leading_bits(codes, self.layer.bits) != index).any() or (codes[1:] <= codes[:-1]).any():
            raise LayerError("a record is out of place")
        if self.form.key_type == "string":  # The key follows the row.
            texts, values = np.array([value[width:] for value in values], object), [value[:width] for value in values]
            if key_codes(texts).tobytes() != codes.tobytes():
                raise LayerError("a record holds another key than it is stored under")
        if set(map(len, values)) - {width}:
            raise LayerError(f"a record does not have the {width} bytes of a row")
        return Records(codes, np.frombuffer(bytearray().join(values), np.uint8).reshape(-1, width), texts)
