"""String tensors: every length as a varint, a checksum of the lengths, then the strings joined."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal

import google_crc32c
import numpy as np

from kvexport.checkpoints.arrays import STRING_OVERHEAD, SavedArray
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.tensorflow.index import unmask
from kvexport.dtypes import STRING, Array
from kvexport.errors import CheckpointError

CHUNK_BYTES = 1 << 18  # Of lengths, decoded at a time.
MAX_LENGTH_BYTES = 5  # A string must be shorter than 4 GiB.
SEAL_BYTES = 4


@dataclass(frozen=True)
class StringArray(SavedArray):
    name: str
    file: Location
    offset: int
    size: int
    shape: tuple[int, ...]
    crc: int
    byte_order: Literal["little", "big"]

    dtype = STRING

    def __post_init__(self) -> None:
        self.file.require(self.offset, self.size, repr(self.name))
        if math.prod(self.shape) > self.size:
            raise self._damaged(f"claims {math.prod(self.shape)} strings in {self.size} bytes")

    @property
    def row_bytes(self) -> int:
        return self.size // max(1, self.rows) + STRING_OVERHEAD * self.width

    def blocks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        if not math.prod(self.shape):
            return
        position, crc = self._text_start
        width, lengths = self.width, _Queue(lengths for lengths, _ in self._lengths())
        for skipped in range(0, start * width, CHUNK_BYTES):
            position += int(lengths.take(min(CHUNK_BYTES, start * width - skipped)).sum())
        for row in range(start, stop, step):
            ends = np.cumsum(lengths.take(min(step, stop - row) * width)).tolist()
            text = self.file.read(position, ends[-1])
            position += len(text)
            crc = google_crc32c.extend(crc, text)
            yield np.array([text[low:high] for low, high in pairwise([0, *ends])], STRING).reshape(-1, *self.shape[1:])
        if (start, stop) == (0, self.rows) and crc != self.crc:
            raise self._damaged(f"has checksum {crc:#010x}, not the recorded {self.crc:#010x}")

    @cached_property
    def _text_start(self) -> tuple[int, int]:
        """Where the strings begin and the checksum up to there, once their lengths have proved right."""
        crc, total, position = 0, 0, self.offset
        for lengths, size in self._lengths():
            crc = google_crc32c.extend(crc, lengths.astype(np.dtype("u4").newbyteorder(self.byte_order)).tobytes())
            total += int(lengths.sum())
            position += size
        if (needed := position + SEAL_BYTES + total - self.offset) != self.size:
            raise self._damaged(f"has strings that take {needed} bytes, not the recorded {self.size}")
        seal = self.file.read(position, SEAL_BYTES)
        if unmask(int.from_bytes(seal, self.byte_order)) != crc:
            raise self._damaged("has a wrong checksum of its strings' lengths")
        return position + SEAL_BYTES, google_crc32c.extend(crc, seal)

    def _lengths(self) -> Iterator[tuple[Array, int]]:
        """Runs of lengths, each with the number of bytes that held it."""
        position, left = self.offset, math.prod(self.shape)
        while left:
            size = min(CHUNK_BYTES, left * MAX_LENGTH_BYTES, self.offset + self.size - position)
            chunk = np.frombuffer(self.file.read(position, size), np.uint8)
            ends = np.flatnonzero(chunk < 0x80)[:left] + 1
            widths = np.diff(ends, prepend=0)
            if not len(ends) or widths.max() > MAX_LENGTH_BYTES:
                raise self._damaged(f"has an impossible string length after byte {position}")
            used, starts = int(ends[-1]), ends - widths
            shifts = 7 * (np.arange(used) - np.repeat(starts, widths))
            yield np.add.reduceat((chunk[:used] & 0x7F).astype(np.int64) << shifts, starts), used
            position += used
            left -= len(ends)

    def _damaged(self, how: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {self.name!r} {how}. The file is damaged; copy or save it again")


class _Queue:
    """Hands out numbers in other amounts than they arrive in."""

    def __init__(self, runs: Iterator[Array]) -> None:
        self._runs = runs
        self._held: Array = np.zeros(0, np.int64)

    def take(self, count: int) -> Array:
        while len(self._held) < count:
            self._held = np.concatenate([self._held, next(self._runs)])
        taken, self._held = self._held[:count], self._held[count:]
        return taken
