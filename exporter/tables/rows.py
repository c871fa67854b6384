"""The rows layout: a record of the store for each row, under the row's code. Lookups are not checked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import cast

import numpy as np

from kvexport.backends.contract import ByteRows, Segment, Shelf
from kvexport.dtypes import Array
from kvexport.format.codes import code_bytes, codes_from, key_codes, leading_bits, within
from kvexport.format.form import Form
from kvexport.format.manifest import Layer
from kvexport.format.records import Records
from kvexport.lazy import lazy
from kvexport.tables.layout import Found, LayerError, buckets_of, probes_of
from kvexport.tables.reads import Read, Replies, ask, fetch


class Reader:
    def __init__(self, shelf: Shelf, form: Form, layer: Layer) -> None:
        self._shelf, self._form, self._layer = shelf, form, layer

    def read(self, codes: Array) -> Read[Found]:
        replies = yield from self._ask(codes)
        if all(replies):
            return self._split(cast("list[bytes]", replies), codes)[0], ~np.zeros(len(codes), bool)
        found = np.fromiter(map(bool, replies), bool, len(codes))
        values = np.zeros((len(codes), self._form.value_bytes), np.uint8)
        values[found] = self._split(list(filter(None, replies)), codes[found])[0]
        return values, found

    def scan(self, span: range) -> Iterator[Records]:
        layer = self._layer
        for index in layer.indexes(span):
            segment = self._shelf.open_segment(layer.segment(index))
            for keys, replies in segment.scan(layer.bucket(index), bytes([span.start])):
                if set(map(len, keys)) - {self._form.code.itemsize}:
                    raise LayerError("a record's key has the wrong length")
                codes = codes_from(keys, self._form.code)
                if (leading_bits(codes, layer.bits) != index).any() or (codes[1:] <= codes[:-1]).any():
                    raise LayerError("a record is out of place")
                batch = Records(codes, *self._split(replies, codes))
                inside = batch[within(codes, span)]
                yield inside
                if len(inside) < len(batch):
                    return

    def open(self) -> None:
        _ = self._buckets

    @lazy
    def _buckets(self) -> list[tuple[Segment, int]]:
        return buckets_of(self._shelf, self._layer)

    def _ask(self, codes: Array) -> Read[Replies]:
        """The store is asked for each code once, grouped by bucket. The replies are in the codes' order again."""
        if len(codes) == 1:
            index: int = leading_bits(codes, self._layer.bits).item()
            return (yield from ask(fetch, [(*self._buckets[index], [code_bytes(codes).tobytes()])]))
        wanted, places = np.unique(codes, return_inverse=True)
        replies = yield from ask(
            fetch, probes_of(self._buckets, leading_bits(wanted, self._layer.bits), code_bytes(wanted))
        )
        return list(map(replies.__getitem__, places.tolist()))

    def _split(self, replies: Sequence[bytes], codes: Array) -> tuple[ByteRows, Array | None]:
        """Gives the rows, and for string keys the key that follows each row."""
        width, texts = self._form.value_bytes, None
        if self._form.key_type == "string":
            texts = np.fromiter(map(itemgetter(slice(width, None)), replies), object, len(replies))
            replies = list(map(itemgetter(slice(width)), replies))
            if key_codes(texts).tobytes() != codes.tobytes():
                raise LayerError("a record holds another key than it is stored under")
        joined = bytearray().join(replies)
        if len(joined) != len(replies) * width:
            raise LayerError(f"a record does not have the {width} bytes of a row")
        return np.frombuffer(joined, np.uint8).reshape(-1, width), texts
