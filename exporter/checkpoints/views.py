"""Streams over arrays with any strides (transposed, column-major, windows, repeats), in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from kvexport.boxes import Box, boxes_of
from kvexport.checkpoints.arrays import STRING_OVERHEAD, check_shape
from kvexport.checkpoints.checkpoint import BLOCK_BYTES, Slice, Stream
from kvexport.checkpoints.spans import ReadAt, Span
from kvexport.dtypes import STRING, Array, DType
from kvexport.errors import CheckpointError

MAX_REPEATED_BYTES = 1 << 30  # Strides of 0 let a few bytes claim to be a tensor of any size.
SEEK_BYTES = 16 << 10  # Reading through a shorter gap is faster than seeking past it.


@dataclass(frozen=True)
class View:
    """Element (i, j, ...) is at byte `offset + i * strides[0] + j * strides[1] + ...` of the span."""

    name: str  # For messages.
    span: Span
    offset: int
    stored_dtype: DType  # May be big-endian, or text of a fixed width.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    transforms: tuple[Callable[[Array], Array], ...] = ()  # Applied to every block.

    def __post_init__(self) -> None:
        where = f"{self.span.file}: {self.name!r}"
        check_shape(self.shape, where)
        if len(self.strides) != len(self.shape) or min((self.offset, *self.strides)) < 0:
            raise CheckpointError(f"{where} has an impossible offset or strides. The file is damaged")
        if self.nbytes and self.end > self.span.size:
            raise CheckpointError(
                f"{where} of shape {list(self.shape)} takes bytes {self.offset} to {self.end} of {self.span.name!r}, "
                f"which has {self.span.size}. The file is truncated or damaged; copy or save it again"
            )
        if self.nbytes > self.span.size + MAX_REPEATED_BYTES:
            raise CheckpointError(
                f"{where} expands {self.span.size} stored bytes to {self.nbytes}; the limit is "
                f"{MAX_REPEATED_BYTES} more. If that is meant, save a contiguous copy of it"
            )

    @property
    def dtype(self) -> DType:
        if self.stored_dtype.kind in "SU":
            return STRING
        return self.stored_dtype if self.stored_dtype.isnative else self.stored_dtype.newbyteorder("=")

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored_dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + _extent(self.shape, self.strides, self.stored_dtype.itemsize)

    @property
    def _needs_copy(self) -> bool:
        in_order = not self.nbytes or _is_row_major(self.shape, self.strides, self.stored_dtype.itemsize)
        return not (in_order or self.span.seeks_cheaply)

    def stream(self) -> Stream[Slice]:
        if self.span.deflated or self._needs_copy:
            return Stream(self.rows, self.read)
        return Stream(self.rows, self.read, self.read_range, None if self.span.crc is None else self.span.check)

    def read(self) -> Iterator[Slice]:
        with self.span.open_checked() as read:
            yield from self._slices(read, 0, self.rows)

    def read_range(self, start: int, stop: int) -> Iterator[Slice]:
        with self.span.open() as read:
            yield from self._slices(read, start, stop)

    def _slices(self, read: ReadAt, start: int, stop: int) -> Iterator[Slice]:
        row = math.prod(self.shape[1:])
        element_bytes = self.stored_dtype.itemsize + (STRING_OVERHEAD if self.dtype == STRING else 0)
        with ExitStack() as stack:
            if self._needs_copy:
                read = stack.enter_context(self.span.local_copy(read, self.offset, self.end))
            for box in boxes_of(self.shape, start * row, stop * row, max(1, BLOCK_BYTES // element_bytes)):
                yield Slice(box.start, self._decode(self._gather(read, box)))

    def _gather(self, read: ReadAt, box: Box) -> Array:
        offset = self.offset + sum(index * stride for index, stride in zip(box.start, self.strides, strict=True))
        if _is_row_major(box.shape, self.strides, self.stored_dtype.itemsize):
            data = read(offset, box.size * self.stored_dtype.itemsize)
            return np.frombuffer(data, self.stored_dtype).reshape(box.shape)
        axes = sorted(range(len(box.shape)), key=lambda axis: -self.strides[axis])  # In the file's own order.
        block = np.empty([box.shape[axis] for axis in axes], self.stored_dtype)
        _fill(block, read, offset, [self.strides[axis] for axis in axes])
        return np.ascontiguousarray(block.transpose(np.argsort(axes)))

    def _decode(self, stored: Array) -> Array:
        values = stored.reshape(-1)  # NumPy's functions would turn a 0-d array into a scalar.
        if values.dtype.kind == "U":
            values = np.char.encode(values, "utf-8")
        values = values.astype(self.dtype, copy=False)
        for transform in self.transforms:
            values = transform(values)
        return values.reshape(stored.shape)


def packed_strides(shape: Sequence[int], itemsize: int, *, column_major: bool = False) -> tuple[int, ...]:
    return tuple(
        itemsize * math.prod(shape[:axis] if column_major else shape[axis + 1 :]) for axis in range(len(shape))
    )


def _is_row_major(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    axes = zip(shape, strides, packed_strides(shape, itemsize), strict=True)
    return all(size == 1 or stride == packed for size, stride, packed in axes)


def _extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    return itemsize + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _fill(block: Array, read: ReadAt, offset: int, strides: Sequence[int]) -> None:
    """Read a block whose strides descend, in as few bounded reads as its gaps allow."""
    slab = _extent(block.shape[1:], strides[1:], block.itemsize)
    if slab > BLOCK_BYTES and block.ndim > 1:
        for index in range(len(block)):
            _fill(block[index], read, offset + index * strides[0], strides[1:])
        return
    step = 1 if strides[0] - slab > SEEK_BYTES else max(1, BLOCK_BYTES // max(1, strides[0]))
    for index in range(0, len(block), step):
        part = block[index : index + step]
        data = read(offset + index * strides[0], slab + (len(part) - 1) * strides[0])
        part[...] = np.ndarray(part.shape, part.dtype, data, strides=strides)
