"""Reads tensors that are cut by rows only: in order, several side by side, as a sample or as a new table."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from kvexport.checkpoints.checkpoint import BLOCK_BYTES, Block, Slice, Stream, Tensor
from kvexport.dtypes import Array, DType
from kvexport.errors import CheckpointError


def blocks(tensor: Tensor, start: int, stop: int) -> Iterator[Array]:
    """Rows [start, stop) in order. A stream that is read whole has its checksum checked."""
    if sum(stream.rows for stream in tensor.streams) != tensor.shape[0]:
        raise _not_by_rows(tensor)
    first = 0
    for stream in tensor.streams:
        low, high = max(start - first, 0), min(stop - first, stream.rows)
        if low < high:
            ranged = stream.read_range if high - low < stream.rows else None
            row = first + (low if ranged else 0)
            for corner, values in ranged(low, high) if ranged else stream.read():
                if corner[0] != row or values.shape[1:] != tensor.shape[1:]:
                    raise _not_by_rows(tensor)
                if row >= stop:
                    return
                if row + len(values) > start:
                    yield values[max(start - row, 0) : stop - row]
                row += len(values)
        first += stream.rows


def read_rows(tensor: Tensor, start: int, stop: int) -> Array:
    return np.concatenate([np.empty((0, *tensor.shape[1:]), tensor.dtype), *blocks(tensor, start, stop)])


def sample(tensor: Tensor, runs: int, run_rows: int, starts: Sequence[int] = ()) -> tuple[Array, Array]:
    """Ascending row numbers and their rows: runs that are spread from end to end, and one at each of `starts`."""
    rows = tensor.shape[0]
    if not all(stream.read_range for stream in tensor.streams):  # Each run would read a whole stream.
        runs, run_rows, starts = 1, runs * run_rows, ()
    spread = np.linspace(0, max(rows - run_rows, 0), runs, dtype=np.int64).tolist()
    numbers, values, stop = [], [], 0
    for wanted in sorted({*spread, *starts}):
        start, stop = max(wanted, stop), min(wanted + run_rows, rows)
        numbers.append(np.arange(start, stop))
        values.append(read_rows(tensor, start, stop))
    return np.concatenate(numbers), np.concatenate(values)


def side_by_side(tensors: Sequence[Tensor], start: int, stop: int) -> Iterator[tuple[int, list[Array]]]:
    """The same rows of each tensor, after the number of the first."""
    sources = [blocks(tensor, start, stop) for tensor in tensors]
    held: list[Array] = [np.empty(0)] * len(tensors)
    while start < stop:
        held = [rows if len(rows) else next(source) for rows, source in zip(held, sources, strict=True)]
        count = min(map(len, held))
        yield start, [rows[:count] for rows in held]
        held, start = [rows[count:] for rows in held], start + count
    for source in sources:
        next(source, None)  # A checksum is checked after the last block.


def joint_stream(
    tensors: Sequence[Tensor], combine: Callable[..., Iterable[Block]], check: Callable[[], None] = lambda: None
) -> Stream[Block]:
    """`combine(first_row, *rows_of_each_tensor)` gives its blocks. `check` is for what only all rows show."""
    rows = tensors[0].shape[0]
    streams = [stream for tensor in tensors for stream in tensor.streams]

    def read_range(start: int, stop: int) -> Iterator[Block]:
        for first, parts in side_by_side(tensors, start, stop):
            yield from combine(first, *parts)

    def read() -> Iterator[Block]:
        yield from read_range(0, rows)
        check()

    def check_all() -> None:
        for stream in streams:
            if stream.check:
                stream.check()
        check()

    return Stream(rows, read, read_range if all(stream.read_range for stream in streams) else None, check_all)


def computed(matrix: Tensor, dtype: DType, inputs: Sequence[Tensor], rows: Callable[..., Array]) -> Tensor:
    """A table of the matrix's name and width, whose rows are `rows(row_numbers, *rows_of_each_input)`."""
    step = max(1, BLOCK_BYTES // (8 * max(1, matrix.shape[1])))

    def slices(first: int, *parts: Array) -> Iterator[Slice]:
        for low in range(0, len(parts[0]), step):  # The inputs may be far narrower than the table.
            own = [part[low : low + step] for part in parts]
            yield Slice((first + low, 0), rows(slice(first + low, first + low + len(own[0])), *own).astype(dtype))

    shape = (inputs[0].shape[0], matrix.shape[1])
    return replace(matrix, dtype=dtype, shape=shape, streams=[joint_stream(inputs, slices)], embedding=True)


def whole(tensor: Tensor) -> Callable[[], Array]:
    """Reads all of a tensor when it is first needed. A large one is kept in a temporary file."""

    @cache
    def read() -> Array:
        values: Array = np.empty(tensor.shape if tensor.nbytes <= BLOCK_BYTES else 0, tensor.dtype)
        if tensor.nbytes > BLOCK_BYTES:
            with tempfile.TemporaryFile() as file:
                values = np.memmap(file, tensor.dtype, "w+", shape=tensor.shape)
        for start, block in (block for stream in tensor.streams for block in stream.read()):
            values[tuple(slice(low, low + size) for low, size in zip(start, block.shape, strict=True))] = block
        return values

    return read


def _not_by_rows(tensor: Tensor) -> CheckpointError:
    return CheckpointError(f"{tensor.name!r} lacks some rows, or is cut by columns; save it whole, or sharded by rows")
