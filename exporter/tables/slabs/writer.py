"""Writing a layer as slabs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgpack
import numpy as np
from msgspec.structs import replace

from kvexport.backends.contract import MAX_VALUE_BYTES, Backend, Load, SegmentWriter
from kvexport.core.packing import write_checks, write_directory
from kvexport.format.codes import code_bytes, positions
from kvexport.format.form import Form
from kvexport.format.manifest import Layer, Slab
from kvexport.format.records import Records
from kvexport.format.sums import weighted
from kvexport.format.totals import Totals

SLAB_BYTES = MAX_VALUE_BYTES - (1 << 16)  # At most.
_USUAL_SLAB_BYTES = 8 << 20  # So much stays in the processor's cache. Only a layer with many slabs gets larger ones.
_MANY_SLABS = 256
_BLANK_CODES = 8  # They follow the last code.
_SLOTS_PER_ROW = 2  # The directory has this many at most, and more than half as many.


def load(backend: Backend, form: Form, size: Totals) -> Load:
    nbytes = size.records * _bytes_per_row(form) + size.text_bytes
    slabs = max(1, -(-nbytes // _slab_bytes(nbytes)))
    return Load(slabs, 8, nbytes // slabs + _BLANK_CODES * form.code.itemsize)


def write(
    writer: SegmentWriter, form: Form, layer: Layer, span: range, load: Load, batches: Iterable[Records]
) -> tuple[Layer, int]:
    builder = _Builder(writer, form, layer, layer.indexes(span).start, _slab_bytes(load.records * load.value_bytes))
    for batch in batches:
        builder.add(batch)
    builder.flush()
    return replace(layer, slabs=tuple(builder.slabs)), len(builder.slabs) * (2 if form.key_type == "string" else 1)


class _Builder:
    """Fills one buffer again and again. The text of string keys goes into a record of its own after the slab."""

    def __init__(self, writer: SegmentWriter, form: Form, layer: Layer, index: int, slab_bytes: int) -> None:
        self.slabs: list[Slab] = []
        self._writer, self._form, self._layer, self._index = writer, form, layer, index
        self._capacity = max(1, slab_bytes // _bytes_per_row(form))
        self._buffer = np.empty(self._capacity * _bytes_per_row(form) + 1024, np.uint8)
        self._rows = self._buffer[: self._capacity * _row_bytes(form)].reshape(self._capacity, -1)
        self._codes, self._sums = np.empty(self._capacity, form.code), np.empty(self._capacity, np.uint64)
        self._texts, self._count = bytearray(), 0

    def add(self, batch: Records) -> None:
        width = self._form.value_bytes
        while len(batch):
            room = self._capacity - self._count
            some, batch = batch if len(batch) <= room else batch[:room], batch[room:]
            place = slice(self._count, self._count + len(some))
            self._rows[place, :width], self._rows[place, width:-4] = some.values, 0
            self._codes[place], self._sums[place], self._count = some.codes, some.value_sums, place.stop
            if some.texts is not None:
                self._texts += msgpack.packb(some.texts.tolist())
            if self._count == self._capacity or len(self._texts) > SLAB_BYTES // 2:
                self.flush()

    def flush(self) -> None:
        if not (count := self._count):
            return
        codes, rows = self._codes[:count], self._rows[:count]
        first, last = positions(codes[[0, -1]]).tolist()
        shift = ((last - first) // (_SLOTS_PER_ROW * count)).bit_length()
        slab = Slab(self._index, 2 * len(self.slabs), code_bytes(codes[:1]).tobytes(), count, shift)
        codes_start = -(-rows.nbytes // 8) * 8
        directory_start = codes_start + (count + _BLANK_CODES) * codes.itemsize
        data = self._buffer[: directory_start + 4 * (((last - first) >> shift) + 1)]
        data[rows.nbytes : codes_start] = 0
        stored_codes = data[codes_start:directory_start].reshape(-1, codes.itemsize)
        stored_codes[:count], stored_codes[count:] = codes.view(np.uint8).reshape(count, -1), 0xFF
        write_checks(rows, self._sums[:count], weighted(stored_codes[: count + 1]), self._layer.seed)
        write_directory(data[directory_start:].view(np.uint32), positions(codes), shift)
        values: list[Any] = [data.data, self._texts] if self._texts else [data.data]
        keys = code_bytes(np.arange(slab.key, slab.key + len(values), dtype=np.uint64))
        self._writer.write(self._layer.bucket(self._index), keys, values)
        self.slabs.append(slab)
        self._texts, self._count = bytearray(), 0


def _slab_bytes(layer_bytes: int) -> int:
    return min(max(_USUAL_SLAB_BYTES, layer_bytes // _MANY_SLABS), SLAB_BYTES)


def _row_bytes(form: Form) -> int:
    """A row is padded to whole 32-bit words, and followed by its check."""
    return -(-form.value_bytes // 4) * 4 + 4


def _bytes_per_row(form: Form) -> int:
    """A row takes this much at most, with its code and its part of the directory."""
    return _row_bytes(form) + form.code.itemsize + 4 * _SLOTS_PER_ROW
