"""Which page a code is in, and what follows a page's records."""

import numpy as np

from kvexport.dtypes import Array
from kvexport.format.codes import leading_bits
from kvexport.format.manifest import Layer

TRAILER_BYTES = 8  # A tag and a CRC.
COUNT_BYTES = 4  # Where keys are strings, their text and their number come before the trailer.


def page_numbers(codes: Array, pages: Array | int) -> Array:
    """`pages` is how many the whole layer has."""
    numbers: Array = np.multiply(leading_bits(codes, 32), pages) >> 32
    return numbers


def pages_in(layer: Layer, span: range) -> range:
    ends = np.array([span.start << 56, (span.stop << 56) - 1], np.uint64)
    first, last = page_numbers(ends, layer.pages << layer.bits).tolist()
    return range(first, last + 1)
