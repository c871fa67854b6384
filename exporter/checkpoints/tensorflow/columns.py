"""Arrays that are read some rows at a time, and streams over several of them side by side."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from kvexport.checkpoints.arrays import RawArray, as_keys
from kvexport.checkpoints.checkpoint import BLOCK_BYTES, InFile, KeyedRows, Stream
from kvexport.checkpoints.files import Location
from kvexport.dtypes import STRING, Array, DType
from kvexport.errors import CheckpointError

STRING_OVERHEAD = 48  # What a `bytes` object in an array takes, beside its text.


class Column(Protocol):
    """What RawArray has in common with arrays that need decoding or assembling."""

    @property
    def name(self) -> str: ...
    @property
    def file(self) -> Location: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def row_bytes(self) -> int:
        """The memory that a row takes, on average."""

    def blocks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        """Rows [start, stop), `step` at a time. Checksums are checked if that is all of them."""

    def check(self) -> None: ...


def rows_of(column: Column) -> int:
    return column.shape[0] if column.shape else 1


def width_of(column: Column) -> int:
    return math.prod(column.shape[1:])


def block_rows(*columns: Column) -> int:
    return max(1, BLOCK_BYTES // max(1, sum(column.row_bytes for column in columns)))


def all_blocks(column: Column) -> Iterator[Array]:
    return column.blocks(0, rows_of(column), block_rows(column))


def side_by_side(columns: Sequence[Column], start: int, stop: int) -> Iterator[tuple[Array, ...]]:
    step = block_rows(*columns)
    return zip(*(column.blocks(start, stop, step) for column in columns), strict=True)


def checker(*columns: Column) -> Callable[[], None]:
    def check() -> None:
        for column in columns:
            column.check()

    return check


def require_same_rows(keys: Column, values: Column) -> None:
    if rows_of(keys) != rows_of(values):
        raise CheckpointError(
            f"{keys.file}: {keys.name!r} has {rows_of(keys)} keys, but {values.name!r} has {rows_of(values)} rows. "
            "The checkpoint is damaged; save it again"
        )


def why_not_a_table(keys: Column, values: Column) -> str | None:
    if keys.dtype.kind not in "iuO" or not keys.shape or width_of(keys) != 1:
        return f"its keys are not single integers or strings (their shape is {list(keys.shape)})"
    if values.dtype == STRING or not values.shape or not width_of(values):
        return "its values are not rows of numbers"
    return None


def in_file(keys: Column, values: Column) -> InFile | None:
    """None unless the values are a plain array, or a variable that is just one."""
    parts = getattr(values, "parts", [])
    array = parts[0].array if len(parts) == 1 else values
    if not isinstance(array, RawArray):
        return None
    return array.in_file(lambda step: map(as_keys, keys.blocks(0, rows_of(keys), step)))


def keyed_stream(keys: Column, values: Column, wanted: Callable[[Array], Array] | None = None) -> Stream[KeyedRows]:
    """Keys beside their rows; `wanted` gives a mask of the keys to keep."""
    require_same_rows(keys, values)

    def read_range(start: int, stop: int) -> Iterator[KeyedRows]:
        for ids, vectors in side_by_side((keys, values), start, stop):
            block = KeyedRows(as_keys(ids), vectors.reshape(len(vectors), -1))
            yield from selected(block, wanted(block.keys)) if wanted else [block]

    rows = rows_of(keys)
    plain = None if wanted else in_file(keys, values)
    return Stream(rows, lambda: read_range(0, rows), read_range, checker(keys, values), in_file=plain)


def selected(block: KeyedRows, mask: Array) -> Iterator[KeyedRows]:
    if mask.all():
        yield block
    elif mask.any():
        yield KeyedRows(block.keys[mask], block.vectors[mask])
