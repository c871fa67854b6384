"""Which page a code is in, and the trailer that vouches for a page: a tag and a CRC.

The tag is the page's length plus its place, which is its number plus its layer's seed. A CRC that is fed its own value
always comes to one state, and each page's starts from that state. So any pages can be joined, and checked in one call.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import repeat
from operator import add

import google_crc32c
import numpy as np

from kvexport.backends.records import as_bytes
from kvexport.dtypes import Array, DType
from kvexport.format.codes import leading_bits
from kvexport.format.form import Form
from kvexport.format.manifest import Layer

Body = bytes | memoryview  # A page without its trailer.

WORD = np.dtype("<u4")
WORD_MASK = (1 << 32) - 1
_TRAILER = struct.Struct("<II")
TRAILER_BYTES = _TRAILER.size
COUNT_BYTES = 4  # Where keys are strings, their text and their number follow the records.
_RESIDUE = 0x48674BC7  # The CRC-32C of any bytes that end with their own.


def page_numbers(codes: Array, pages: Array | int) -> Array:
    """`pages` is how many the whole layer has."""
    numbers: Array = np.multiply(leading_bits(codes, 32), pages) >> 32
    return numbers


def pages_in(layer: Layer, span: range) -> range:
    ends = np.array([span.start << 56, (span.stop << 56) - 1], np.uint64)
    first, last = page_numbers(ends, layer.pages << layer.bits).tolist()
    return range(first, last + 1)


def places_of(layer: Layer, pages: range) -> Array:
    return np.arange(pages.start, pages.stop) + (layer.seed & WORD_MASK)


def record_type(form: Form) -> DType:
    return np.dtype([("code", form.code), ("value", f"V{form.value_bytes}")])


def with_trailers(bodies: Sequence[Body], places: Array) -> list[bytes]:
    tagged = list(map(b"".join, zip(bodies, _words(places + _lengths(bodies) + TRAILER_BYTES), strict=True)))
    crcs = np.fromiter(map(google_crc32c.extend, repeat(_RESIDUE), tagged), WORD, len(tagged))
    return list(map(add, tagged, _words(crcs)))


def _lengths(pages: Sequence[Body]) -> Array:
    return np.fromiter(map(len, pages), np.int64, len(pages))


def _words(numbers: Array) -> Sequence[bytes]:
    return as_bytes(numbers.astype(WORD).view(np.uint8).reshape(-1, WORD.itemsize))
