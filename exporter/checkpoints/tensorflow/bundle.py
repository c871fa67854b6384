"""A tensor bundle, `PREFIX.index` with `PREFIX.data-*`, as variables whose data is read on demand."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from kvexport.boxes import Box
from kvexport.checkpoints.arrays import Crc, RawArray, SavedArray, check_shape
from kvexport.checkpoints.checkpoint import InFile
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.tensorflow import protos
from kvexport.checkpoints.tensorflow.index import read_index, unmask
from kvexport.checkpoints.tensorflow.locate import suffixed
from kvexport.checkpoints.tensorflow.strings import StringArray
from kvexport.dtypes import STRING, Array, DType, dtype_named
from kvexport.errors import CheckpointError

FORMAT_VERSION = 1
WHOLE_AXIS = -1

# By TensorFlow's DataType number. Its quantised types (11 to 13, 15, 16) are plain integers on disk.
DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "string", 8: "complex64",
    9: "int64", 10: "bool", 11: "int8", 12: "uint8", 13: "int32", 14: "bfloat16", 15: "int16", 16: "uint16",
    17: "uint16", 18: "complex128", 19: "float16", 22: "uint32", 23: "uint64", 24: "float8_e5m2",
    25: "float8_e4m3fn", 26: "float8_e4m3fnuz", 27: "float8_e4m3b11fnuz", 28: "float8_e5m2fnuz", 29: "int4",
    30: "uint4",
}  # fmt: skip
OPAQUE_DTYPES = {20: "a resource", 21: "a variant"}


class Part(NamedTuple):
    start: tuple[int, ...]
    array: SavedArray

    @property
    def box(self) -> Box:
        return Box(self.start, self.array.shape)


@dataclass(frozen=True)
class Variable(SavedArray):
    """An entry of the index, however it was sliced. Its parts are sorted and cover it exactly."""

    name: str
    file: Location
    dtype: DType
    shape: tuple[int, ...]
    parts: Sequence[Part]
    is_hash_table: bool

    @property
    def row_bytes(self) -> int:
        return sum(array.row_bytes * array.rows for _, array in self.parts) // max(1, self.rows)

    def blocks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        if len(self.parts) == 1:
            yield from self.parts[0].array.blocks(start, stop, step)
            return
        if (start, stop) == (0, self.rows):
            self.check()  # Blocks cut across the slices, which the checksums cover.
        for row in range(start, stop, step):
            box = Box((row, *(0 for _ in self.shape[1:])), (min(step, stop - row), *self.shape[1:]))
            block = np.empty(box.shape, self.dtype)
            for part in self.parts:
                if common := box.overlap(part.box):
                    rows = common.within(part.box)[0]
                    [block[common.within(box)]] = part.array.blocks(rows.start, rows.stop, step)
            yield block

    def check(self) -> None:
        for part in self.parts:
            part.array.check()

    def in_file(self, keys: SavedArray) -> InFile | None:
        return self.parts[0].array.in_file(keys) if len(self.parts) == 1 else None

    def load(self) -> Array:
        """All of it at once, for small variables."""
        rows = self.rows
        blocks = list(self.blocks(0, rows, rows)) if rows * self.width else [np.empty(0, self.dtype)]
        return blocks[0].reshape(self.shape)


class _VariableError(CheckpointError):
    """Damage that leaves the bundle's other entries whole."""


@dataclass(frozen=True)
class _Damaged(SavedArray):
    """Stands for a variable's data. Its name and shape still tell whether it is optimizer state."""

    name: str
    file: Location
    dtype: DType
    shape: tuple[int, ...]
    message: str

    def blocks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        raise CheckpointError(self.message)


class Bundle:
    def __init__(self, prefix: Location) -> None:
        self.prefix = prefix
        self.index = suffixed(prefix, ".index")
        if not self.index.is_file():
            raise CheckpointError(f"{self.index} is missing. The checkpoint is incomplete, or still being written")
        self._records = read_index(self.index)
        self._header = protos.parse("Header", self._records.get(b"", b""), f"{self.index}: the header")
        self._shards = self._find_shards()
        self.files = [self.index, *self._shards]
        self.variables: dict[str, Variable] = {}
        self.unreadable: dict[str, str] = {}  # What each is instead of numbers or strings.
        self.damaged: dict[str, CheckpointError] = {}  # These are among the variables, but reading them fails.
        for key in self._records:
            if key[:1] not in (b"", b"\0"):  # The header and the slices.
                self._add(key)

    def _find_shards(self) -> list[Location]:
        count, version = self._header.num_shards, self._header.version.min_consumer
        if version > FORMAT_VERSION:
            raise CheckpointError(f"{self.index} needs a reader of bundle format {version}; this is {FORMAT_VERSION}")
        if count < 1:
            raise CheckpointError(f"{self.index} has no bundle header, so it is not a TensorFlow checkpoint's index")
        shards = []
        for number in range(count):
            shards.append(suffixed(self.prefix, f".data-{number:05}-of-{count:05}"))
            if not shards[-1].is_file():
                raise CheckpointError(f"{shards[-1]} is missing. Copy all {count} data files beside {self.index.name}")
        return shards

    def _add(self, key: bytes) -> None:
        name = protos.text(key)
        entry = self._entry(key, name)
        if entry.dtype not in DTYPES:
            self.unreadable[name] = OPAQUE_DTYPES.get(entry.dtype, f"of the unknown type {entry.dtype}")
            return
        shape = protos.shape_of(entry)
        check_shape(shape, f"{self.index}: {name!r}")
        dtype = dtype_named(DTYPES[entry.dtype])
        try:
            parts = self._parts(key, entry, shape)
        except _VariableError as error:
            self.damaged[name] = error
            parts = [Part((0,) * len(shape), _Damaged(name, self.index, dtype, shape, str(error)))]
        self.variables[name] = Variable(name, self.index, dtype, shape, parts, entry.is_hash_table)

    def _parts(self, key: bytes, entry: Any, shape: tuple[int, ...]) -> list[Part]:
        if not entry.slices:
            return [Part((0,) * len(shape), self._array(protos.text(key), entry, shape))]
        parts = sorted((self._slice(key, entry, piece) for piece in entry.slices), key=lambda part: part.box)
        self._check_cover(protos.text(key), shape, [part.box for part in parts])
        return parts

    def _entry(self, key: bytes, name: str) -> Any:
        return protos.parse("Entry", self._records[key], f"{self.index}: the entry {name!r}")

    def _slice(self, key: bytes, whole: Any, piece: Any) -> Part:
        name, shape = protos.text(key), protos.shape_of(whole)
        extents = [(axis.start, axis.length if axis.HasField("length") else WHOLE_AXIS) for axis in piece.extents]
        if len(extents) != len(shape):
            raise self._damaged(name, f"has {len(shape)} axes, but a slice of it has {len(extents)}")
        sizes = (full if size == WHOLE_AXIS else size for (_, size), full in zip(extents, shape, strict=True))
        box = Box(tuple(start for start, _ in extents), tuple(sizes))
        if not all(0 <= low <= low + size <= full for low, size, full in zip(*box, shape, strict=True)):
            raise self._damaged(name, f"has the slice {box}, outside its shape {list(shape)}")
        slice_key = _slice_key(key, extents)
        if slice_key not in self._records:
            raise self._damaged(name, f"lists the slice {box}, which is missing")
        entry = self._entry(slice_key, name)
        if entry.dtype != whole.dtype:
            raise self._damaged(name, f"has another type than its slice {box}")
        return Part(box.start, self._array(f"{name}{box}", entry, box.shape))

    def _check_cover(self, name: str, shape: tuple[int, ...], boxes: Sequence[Box]) -> None:
        low = np.array([box.start for box in boxes], np.int64)
        high = low + np.array([box.shape for box in boxes], np.int64)
        for at, box in enumerate(boxes):
            meets = (np.maximum(low[:at], low[at]) < np.minimum(high[:at], high[at])).all(axis=1)
            if meets.any():
                raise self._damaged(name, f"has the slices {boxes[meets.argmax()]} and {box}, which overlap")
        if (covered := sum(box.size for box in boxes)) != math.prod(shape):
            raise self._damaged(name, f"has a gap: its slices hold {covered} of its {math.prod(shape)} elements")

    def _array(self, name: str, entry: Any, shape: tuple[int, ...]) -> SavedArray:
        if not 0 <= entry.shard < len(self._shards):
            raise self._damaged(name, f"is in data file {entry.shard} of {len(self._shards)}")
        file, dtype, big = self._shards[entry.shard], dtype_named(DTYPES[entry.dtype]), self._header.big_endian
        if dtype == STRING:
            return StringArray(
                name, file, entry.offset, entry.size, shape, unmask(entry.crc), "big" if big else "little"
            )
        if entry.size != (needed := math.prod(shape) * dtype.itemsize):
            raise self._damaged(name, f"has {entry.size} bytes, but {dtype.name} {list(shape)} takes {needed}")
        # DeepRec records no checksum for an empty HashTable.
        crc = Crc(unmask(entry.crc), google_crc32c.extend) if needed else None
        return RawArray(name, file, entry.offset, dtype.newbyteorder(">") if big else dtype, shape, crc)

    def _damaged(self, name: str, how: str) -> CheckpointError:
        return _VariableError(f"{self.index}: {name!r} {how}. The checkpoint is damaged or incomplete; save it again")


def _slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """The index key of a slice, in TensorFlow's order-preserving code."""
    escaped = b"\xff\0".join(run.replace(b"\0", b"\0\xff") for run in name.split(b"\xff"))
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(_ordered(number) for extent in extents for number in extent)


def _ordered(number: int) -> bytes:
    width = max(number, ~number).bit_length() // 7 + 1
    marker = (1 << width) - 1 << 7 * width
    return (number % (1 << 8 * width) ^ marker).to_bytes(width, "big")
