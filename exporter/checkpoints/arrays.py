"""Arrays that are read some rows at a time, and streams over them. Most formats keep them as row-major bytes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from kvexport.boxes import boxes_of
from kvexport.checkpoints.checkpoint import BLOCK_BYTES, InFile, KeyedRows, Slice, Stream
from kvexport.checkpoints.files import Location
from kvexport.dtypes import STRING, Array, DType, key_type_of
from kvexport.errors import CheckpointError

MAX_RANK = 32
STRING_OVERHEAD = 64  # About what a `bytes` object in an array takes, beside its text.


class SavedArray(ABC):
    name: str  # For messages.
    file: Location
    dtype: DType
    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        """The memory that a row takes, on average."""
        return self.width * (STRING_OVERHEAD if self.dtype == STRING else self.dtype.itemsize)

    @abstractmethod
    def blocks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        """Rows [start, stop), `step` at a time. Checksums are checked if that is all of them."""

    def all_blocks(self) -> Iterator[Array]:
        return self.blocks(0, self.rows, block_rows(self))

    def slices(self, start: int, stop: int) -> Iterator[Slice]:
        for block in self.blocks(start, stop, block_rows(self)):
            yield Slice((start, *(0 for _ in self.shape[1:])), block) if self.shape else Slice((), block.reshape(()))
            start += len(block)

    def check(self) -> None:
        for _ in self.slices(0, self.rows):
            pass

    def in_file(self, keys: SavedArray) -> InFile | None:
        """Its rows as the vectors of these keys, if they lie in the file just as they are read."""
        return None

    def stream(self) -> Stream[Slice]:
        return Stream(self.rows, partial(self.slices, 0, self.rows), self.slices, checker(self))


@dataclass(frozen=True)
class Crc:
    expected: int
    extend: Callable[[int, bytes], int]  # From the checksum so far (0 at first) and the next bytes.


@dataclass(frozen=True)
class RawArray(SavedArray):
    """An array in a file. Making one checks that the file is long enough for it."""

    name: str
    file: Location
    offset: int
    stored_dtype: DType  # May be big-endian; blocks are always native.
    shape: tuple[int, ...]
    crc: Crc | None = None

    def __post_init__(self) -> None:
        check_shape(self.shape, f"{self.file}: {self.name!r}")
        self.file.require(self.offset, self.nbytes, repr(self.name))

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.stored_dtype if self.stored_dtype.isnative else self.stored_dtype.newbyteorder("=")

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def blocks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        return self._read(start, stop, ((min(step, stop - row), *self.shape[1:]) for row in range(start, stop, step)))

    def slices(self, start: int, stop: int) -> Iterator[Slice]:
        """In boxes of bounded size, however wide a row is."""
        boxes = list(boxes_of(self.shape, start * self.width, stop * self.width, BLOCK_BYTES // self.dtype.itemsize))
        for values, box in zip(self._read(start, stop, (box.shape for box in boxes)), boxes, strict=True):
            yield Slice(box.start, values)

    def in_file(self, keys: SavedArray) -> InFile | None:
        plain = InFile(lambda step: map(as_keys, keys.blocks(0, keys.rows, step)), self.file, self.offset)
        return plain if self.stored_dtype.isnative else None

    def _read(self, start: int, stop: int, shapes: Iterator[tuple[int, ...]]) -> Iterator[Array]:
        offset, found = self.offset + start * self.row_bytes, 0
        crc = self.crc if (start, stop) == (0, self.rows) else None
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


def shifted(stream: Stream[Slice], origin: tuple[int, ...]) -> Stream[Slice]:
    """The stream of a part, placed in the tensor where it starts at `origin`."""

    def placed(read: Callable[..., Iterator[Slice]], *rows: int) -> Iterator[Slice]:
        for start, values in read(*rows):
            yield Slice(tuple(a + b for a, b in zip(origin, start, strict=True)), values)

    ranged = stream.read_range and partial(placed, stream.read_range)
    return replace(stream, read=partial(placed, stream.read), read_range=ranged)


def block_rows(*arrays: SavedArray) -> int:
    return max(1, BLOCK_BYTES // max(1, sum(array.row_bytes for array in arrays)))


def side_by_side(arrays: Sequence[SavedArray], start: int, stop: int) -> Iterator[tuple[Array, ...]]:
    return zip(*(array.blocks(start, stop, block_rows(*arrays)) for array in arrays), strict=True)


def checker(*arrays: SavedArray) -> Callable[[], None] | None:
    """None if there is no checksum, so that nothing is read for one."""
    summed = [array for array in arrays if not isinstance(array, RawArray) or array.crc]

    def check() -> None:
        for array in summed:
            array.check()

    return check if summed else None


def require_same_rows(keys: SavedArray, values: SavedArray) -> None:
    if keys.rows != values.rows:
        raise CheckpointError(
            f"{keys.file}: {keys.name!r} has {keys.rows} keys, but {values.name!r} has {values.rows} rows. "
            "The checkpoint is damaged; save it again"
        )


def as_keys(block: Array) -> Array:
    keys = block.reshape(-1)
    return keys if keys.dtype == STRING else keys.astype(key_type_of(keys.dtype), copy=False)


def table_stream(
    keys: SavedArray, values: SavedArray, wanted: Callable[[Array], Array] | None = None
) -> Stream[KeyedRows]:
    """Keys [n] beside their rows [n, ...]. `wanted` gives a mask of the keys to keep."""
    require_same_rows(keys, values)

    def read_range(start: int, stop: int) -> Iterator[KeyedRows]:
        for ids, vectors in side_by_side((keys, values), start, stop):
            block = KeyedRows(as_keys(ids), vectors.reshape(len(vectors), -1))
            yield from selected(block, wanted(block.keys)) if wanted else [block]

    in_file = None if wanted else values.in_file(keys)
    return Stream(keys.rows, partial(read_range, 0, keys.rows), read_range, checker(keys, values), in_file=in_file)


def selected(block: KeyedRows, mask: Array) -> Iterator[KeyedRows]:
    if mask.any():
        yield block if mask.all() else KeyedRows(block.keys[mask], block.vectors[mask])
