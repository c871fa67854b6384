"""Streams over arrays that lie in a file as plain row-major bytes, which is how most formats keep them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kvexport.boxes import boxes_of
from kvexport.checkpoints.checkpoint import BLOCK_BYTES, InFile, KeyedRows, Slice, Stream
from kvexport.checkpoints.files import Location
from kvexport.dtypes import STRING, Array, DType, key_type_of
from kvexport.errors import CheckpointError

MAX_RANK = 32


@dataclass(frozen=True)
class Crc:
    expected: int
    extend: Callable[[int, bytes], int]  # From the checksum so far (0 at first) and the next bytes.


@dataclass(frozen=True)
class RawArray:
    """An array in a file. Making one checks that the file is long enough for it."""

    name: str  # For messages.
    file: Location
    offset: int
    stored_dtype: DType  # May be big-endian; blocks are always native.
    shape: tuple[int, ...]
    crc: Crc | None = None

    def __post_init__(self) -> None:
        check_shape(self.shape, f"{self.file}: {self.name!r}")
        self.file.require(self.offset, self.nbytes, repr(self.name))

    @property
    def dtype(self) -> DType:
        return self.stored_dtype if self.stored_dtype.isnative else self.stored_dtype.newbyteorder("=")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored_dtype.itemsize

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.stored_dtype.itemsize

    def blocks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        """Rows [start, stop), `step` at a time. The checksum is checked if that is all of them."""
        sizes = (min(step, stop - row) for row in range(start, stop, step))
        shapes = ((size, *self.shape[1:]) for size in sizes)
        return self._read(start * self.row_bytes, shapes, whole=(start, stop) == (0, self.rows))

    def slices(self, origin: tuple[int, ...], start: int, stop: int) -> Iterator[Slice]:
        """Rows [start, stop) in boxes of bounded size, however wide a row is."""
        row = math.prod(self.shape[1:])
        boxes = list(boxes_of(self.shape, start * row, stop * row, BLOCK_BYTES // self.dtype.itemsize))
        whole = (start, stop) == (0, self.rows)
        blocks = self._read(start * self.row_bytes, (shape for _, shape in boxes), whole=whole)
        for values, (corner, _) in zip(blocks, boxes, strict=True):
            yield Slice(tuple(a + b for a, b in zip(origin, corner, strict=True)), values)

    def in_file(self, keys: Callable[[int], Iterator[Array]]) -> InFile | None:
        """Its rows as the vectors of these keys, unless their bytes must be swapped."""
        return InFile(keys, self.file, self.offset) if self.stored_dtype.isnative else None

    def check(self) -> None:
        if self.crc:
            for _ in self.slices((0,) * len(self.shape), 0, self.rows):
                pass

    def _read(self, skip: int, shapes: Iterator[tuple[int, ...]], *, whole: bool) -> Iterator[Array]:
        offset, found = self.offset + skip, 0
        crc = self.crc if whole else None
        for shape in shapes:
            data = self.file.read(offset, math.prod(shape) * self.stored_dtype.itemsize)
            offset += len(data)
            found = crc.extend(found, data) if crc else 0
            yield np.frombuffer(data, self.stored_dtype).reshape(shape).astype(self.dtype, copy=False)
        if crc and found != crc.expected:
            raise CheckpointError(
                f"{self.file}: {self.name!r} has checksum {found:#010x}, not the recorded "
                f"{crc.expected:#010x}. The file is damaged; copy or save it again"
            )


def check_shape(shape: tuple[Any, ...], where: str) -> None:
    """Refuse a shape that NumPy could not hold, even where a zero makes it empty."""
    sane = len(shape) <= MAX_RANK and all(type(size) is int and size >= 0 for size in shape)
    if not sane or math.prod(max(size, 1) for size in shape) >= 1 << 58:
        raise CheckpointError(f"{where} claims the impossible shape {str(list(shape))[:200]}")


def tensor_stream(array: RawArray, origin: tuple[int, ...] | None = None) -> Stream[Slice]:
    """A whole tensor, or the slice of one that starts at `origin`."""
    corner = origin or (0,) * len(array.shape)
    return Stream(
        rows=array.rows,
        read=lambda: array.slices(corner, 0, array.rows),
        read_range=lambda start, stop: array.slices(corner, start, stop),
        check=array.check if array.crc else None,
    )


def shifted(stream: Stream[Slice], origin: tuple[int, ...]) -> Stream[Slice]:
    """The stream of a part, placed in the tensor where it starts at `origin`."""

    def placed(read: Callable[..., Iterator[Slice]], *rows: int) -> Iterator[Slice]:
        for start, values in read(*rows):
            yield Slice(tuple(a + b for a, b in zip(origin, start, strict=True)), values)

    ranged = stream.read_range and partial(placed, stream.read_range)
    return replace(stream, read=partial(placed, stream.read), read_range=ranged)


def as_keys(block: Array) -> Array:
    keys = block.reshape(-1)
    return keys if keys.dtype == STRING else keys.astype(key_type_of(keys.dtype), copy=False)


def table_stream(keys: RawArray, vectors: RawArray) -> Stream[KeyedRows]:
    """Integer keys [n] beside their vectors [n] or [n, ...]."""
    if keys.rows != vectors.rows:
        raise CheckpointError(
            f"{keys.file}: {keys.name!r} has {keys.rows} keys, but {vectors.name!r} has {vectors.rows} rows"
        )
    step = max(1, BLOCK_BYTES // (vectors.row_bytes + 8))

    def read_range(start: int, stop: int) -> Iterator[KeyedRows]:
        for ids, rows in zip(keys.blocks(start, stop, step), vectors.blocks(start, stop, step), strict=True):
            yield KeyedRows(as_keys(ids), rows.reshape(len(rows), -1))

    def check() -> None:
        keys.check()
        vectors.check()

    return Stream(
        rows=keys.rows,
        read=lambda: read_range(0, keys.rows),
        read_range=read_range,
        check=check if keys.crc or vectors.crc else None,
        in_file=vectors.in_file(lambda step: map(as_keys, keys.blocks(0, keys.rows, step))),
    )
