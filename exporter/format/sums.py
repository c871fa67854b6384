"""A record's sum: its 32-bit words, each times an odd weight. Digests and checks are made from it."""

from functools import lru_cache

import numpy as np

from kvexport.backends.contract import ByteRows
from kvexport.core.packing import weighted_sums
from kvexport.dtypes import Array

CODE_WORDS = 4  # A code takes the first weights, and a value the others.


def weighted(rows: ByteRows, first_weight: int = 0) -> Array:
    """The words have 32 bits because, with 64 under the 64-bit weights, two flipped signs would cancel."""
    words = -(-rows.shape[1] // 4)
    return weighted_sums(np.ascontiguousarray(rows), weights(first_weight + words)[first_weight:])


@lru_cache(maxsize=64)
def weights(count: int) -> Array:
    """Odd numbers that look random, one for each 32-bit word of a record."""
    return mix(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def mix(words: Array) -> Array:
    """One step of SplitMix64."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = words ^ (words >> np.uint64(31))
    return mixed
