"""How a tensor or table is cut into records, and how its rows become bytes."""

from __future__ import annotations

import math

import numpy as np
from msgspec import Struct

from kvexport.backends.contract import ByteRows
from kvexport.core.vectors import Decoder
from kvexport.dtypes import Array, DType, KeyType, dtype_named, is_float, raw_bytes
from kvexport.format.codes import NUMBER_CODE, TEXT_CODE
from kvexport.format.encodings import ENCODINGS, Encoding
from kvexport.lazy import lazy

MAX_ROW_BYTES = 16 << 20
CHUNK_BYTES = 64_000  # Just under 64 KiB, so that neither LMDB's pages nor Redis's allocator waste much.


class Form(Struct, frozen=True, dict=True):
    """Everything is rows of `width` elements, `group` rows to a record.

    A keyed table has one row to a record, under the key's code. A tensor's `length` elements are cut into rows in
    row-major order and padded with zeros to whole records, which are numbered. A dense table is a tensor with
    one of its own rows to a record. A string tensor is stored as the bytes of a msgpack array.
    """

    dtype: str
    stored: str  # A dtype, or the name of an encoding.
    width: int
    key_type: KeyType | None = None  # None for a tensor.
    shape: tuple[int, ...] = ()
    length: int = 0
    group: int = 1

    @staticmethod
    def dense_table(dtype: str, stored: str, shape: tuple[int, ...]) -> Form:
        return Form(dtype, stored, shape[1], None, shape, math.prod(shape))

    @staticmethod
    def tensor(dtype: str, stored: str, shape: tuple[int, ...], length: int) -> Form:
        itemsize = 1 if dtype == "string" else dtype_named(dtype).itemsize
        if dtype != "string" and len(shape) > 1 and 0 < shape[-1] * itemsize <= MAX_ROW_BYTES:
            width = shape[-1]
        else:
            width = _even_share(length, CHUNK_BYTES // itemsize)
        row_bytes = Form(dtype, stored, width).value_bytes
        return Form(
            dtype, stored, width, None, shape, length, _even_share(-(-length // width), CHUNK_BYTES // row_bytes)
        )

    @lazy
    def element(self) -> DType:
        return dtype_named("uint8" if self.dtype == "string" else self.dtype)

    @lazy
    def encoding(self) -> Encoding | None:
        return ENCODINGS.get(self.stored)

    @lazy
    def decoder(self) -> Decoder | None:
        """It gives float32, where the stored type is not the checkpoint's."""
        if self.encoding:
            return self.encoding.decoder(self.width)
        return None if self.exact else Decoder.floats(self.width, dtype_named(self.stored))

    @property
    def stored_dtype(self) -> str:
        """This is the name that users see."""
        return self.encoding.shown if self.encoding else self.dtype if self.exact else self.stored

    @lazy
    def value_bytes(self) -> int:
        if self.encoding:
            return self.group * self.encoding.row_bytes(self.width)
        return self.group * self.width * dtype_named(self.stored).itemsize

    @property
    def code(self) -> DType:
        return TEXT_CODE if self.key_type == "string" else NUMBER_CODE

    @property
    def record_bytes(self) -> int:
        return self.code.itemsize + self.value_bytes

    @property
    def record_length(self) -> int:
        return self.group * self.width

    @property
    def records(self) -> int:
        """A tensor fills this many records."""
        return -(-self.length // self.record_length)

    @lazy
    def exact(self) -> bool:
        return self.stored == self.element.name

    def encode(self, rows: Array) -> ByteRows:
        """Turns [n * group, width] elements into the values of n records."""
        if self.encoding:
            rows = self.encoding.encode(rows)
        elif not self.exact:
            with np.errstate(over="ignore", invalid="ignore"):
                rows = rows.astype(dtype_named(self.stored))
        return raw_bytes(rows).reshape(-1, self.value_bytes)

    def decode(self, values: ByteRows) -> Array:
        if self.decoder:
            return self.from_float32(self.decoder(np.ascontiguousarray(values)))
        return values.view(self.element).reshape(-1, self.width)

    def from_float32(self, rows: Array) -> Array:
        """Turns decoded rows into the checkpoint's type."""
        with np.errstate(over="ignore", invalid="ignore"):
            return (rows if is_float(self.element) else np.rint(rows)).astype(self.element, copy=False)


def _even_share(total: int, most: int) -> int:
    """The share, at most `most`, that cuts `total` into the fewest parts with the least padding."""
    parts = -(-total // max(most, 1))
    return -(-total // parts) if parts else 1
