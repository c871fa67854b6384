"""Where a slab's parts lie, and how its rows are checked."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from kvexport.dtypes import Array
from kvexport.format.form import Form
from kvexport.format.sums import CODE_WORDS, weights

WINDOW = 8  # A lookup compares so many codes from where the directory points. As many blank ones follow the last.
_NEXT = np.uint64(0x9E3779B97F4A7C15)  # The next code's weights are so many times the code's own.
_TAKE_AWAY = np.uint64((1 << 64) - (1 << 32))


class Parts:
    """Arrays over the bytes of a slab of `count` rows."""

    def __init__(self, form: Form, count: int, data: Array) -> None:
        end = directory_start(form, count)
        self.words = data[: count * row_bytes(form)].view(np.uint32).reshape(count, -1)  # A row's last is its check.
        self.codes = data[end - (count + WINDOW) * form.code.itemsize : end].view(form.code)
        self.directory = data[end:].view(np.uint32)

    def pairs(self, start: int, stop: int) -> Array:
        """Gives each of these codes with the next."""
        return np.stack([self.codes[start:stop], self.codes[start + 1 : stop + 1]], axis=1)


def row_bytes(form: Form) -> int:
    """A row is padded to whole 32-bit words, and followed by its check."""
    return -(-form.value_bytes // 4) * 4 + 4


def directory_start(form: Form, count: int) -> int:
    return -(-count * row_bytes(form) // 8) * 8 + (count + WINDOW) * form.code.itemsize


@lru_cache(maxsize=64)
def row_weights(words: int) -> Array:
    """A check is the upper half of a sum. Its own weight takes it away again, so a sound row's sum is below 2**32."""
    return np.append(weights(CODE_WORDS + words - 1)[CODE_WORDS:], _TAKE_AWAY)


@lru_cache
def pair_weights(code_bytes: int) -> Array:
    return np.concatenate([weights(code_bytes // 4), weights(code_bytes // 4) * _NEXT])


def pair_sums(pairs: Array) -> Array:
    sums: Array = np.einsum("ij,j->i", pairs.view(np.uint32), pair_weights(pairs.itemsize))
    return sums
