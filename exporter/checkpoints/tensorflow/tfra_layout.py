"""The types and width of a table in TFRA's files, which hold nothing but packed keys and packed rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvexport.checkpoints.arrays import RawArray, SavedArray
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.tensorflow.tfra_files import ShardFiles
from kvexport.dtypes import STRING, Array, DType, dtype_named, name_of
from kvexport.errors import CheckpointError
from kvexport.findings import Finding, refusal, to_paste
from kvexport.rules import stated

KEY_BYTES = {"int64": 8, "int32": 4, "string": 24}
VALUE_DTYPES = ("float32", "float16", "bfloat16", "float64", "int8", "int32", "int64", "bool")

# A string key is a copy of TensorFlow's string object. The low bits of its first byte tell whether the text
# is in the object, after a length; otherwise the object holds a length, a capacity and an address.
STRING_KIND, INLINE, ON_HEAP = 3, 0, 1
MAX_INLINE = 22
SAMPLE_KEYS = 256


class Layout(NamedTuple):
    """As much as is known."""

    key_dtype: str | None = None
    value_dtype: str | None = None
    dim: int | None = None

    def otherwise(self, other: Layout) -> Layout:
        return Layout(self.key_dtype or other.key_dtype, self.value_dtype or other.value_dtype, self.dim or other.dim)


def open_shards(
    table: str, shards: Sequence[ShardFiles], recorded: Layout, options: ReadOptions, findings: list[Finding]
) -> list[tuple[SavedArray, SavedArray]]:
    """Keys and values, by what is recorded, else by the options, else by the sizes. What is left open is asked."""
    flags = Layout(
        stated(options.key_dtype, "--key-dtype", table, choices=KEY_BYTES),
        stated(options.value_dtype, "--value-dtype", table, choices=VALUE_DTYPES),
        options.dim_of(table),
    )
    known = recorded.otherwise(flags)
    largest = max(shards, key=lambda shard: shard.keys.size)
    value_dtype = known.value_dtype or "float32"
    told = known.key_dtype or _key_dtype_by_size(largest, known)
    key_dtype, *others = [told] if told else _key_dtypes_by_look(largest)
    if key_dtype not in KEY_BYTES or value_dtype not in VALUE_DTYPES:
        raise CheckpointError(
            f"{largest.values}: table {table!r} has {key_dtype} keys and {value_dtype} values, which TFRA does not "
            "write to files in full. Save it without FileSystemSaver"
        )
    dtype, rows = dtype_named(value_dtype), largest.keys.size // KEY_BYTES[key_dtype]
    dim = known.dim or max(1, largest.values.size // max(1, rows * dtype.itemsize))
    pairs = [_open(shard, key_dtype, dtype, dim) for shard in shards]
    unknown = f"{largest.values}: TFRA's files of table {table!r} do not record the type of its"
    if not known.value_dtype:
        choices = " or ".join(
            f"{to_paste('--value-dtype', f'{table}={name}')} for rows of {width}"
            for name, width in (("float32", dim), ("float16", 2 * dim), ("bfloat16", 2 * dim))
        )
        findings.append(refusal(f"{unknown} values. Pass {choices}, or another type", table))
    if others:
        choices = " or ".join(to_paste("--key-dtype", f"{table}={name}") for name in (key_dtype, *others))
        findings.append(refusal(f"{unknown} keys, and they fit two. Pass {choices}", table))
    return pairs


def _key_dtype_by_size(shard: ShardFiles, known: Layout) -> str | None:
    if not known.dim or known.value_dtype not in VALUE_DTYPES:
        return None
    rows = shard.values.size // (known.dim * dtype_named(known.value_dtype).itemsize)
    return next((name for name, size in KEY_BYTES.items() if rows * size == shard.keys.size), None)


def _key_dtypes_by_look(shard: ShardFiles) -> list[str]:
    """Keys do not repeat, so where every other 32-bit word often does, it is the upper half of a 64-bit key."""
    file = shard.keys
    if _look_like_strings(file):
        return ["string"]
    if file.size % KEY_BYTES["int64"] or not file.size or shard.values.size % (file.size // KEY_BYTES["int32"]):
        return ["int64"]
    keys = np.unique(np.frombuffer(file.head(SAMPLE_KEYS * KEY_BYTES["int64"]), "<i8"))
    repeats = np.unique(keys >> 32, return_counts=True)[1].max()
    return ["int64"] if repeats >= max(2, len(keys) // 16) else ["int64", "int32"]


def _look_like_strings(file: Location) -> bool:
    """Whether the first keys all have a string object's form, which integers hardly have."""
    size = KEY_BYTES["string"]
    if file.size % size:
        return False
    records = np.frombuffer(file.head(SAMPLE_KEYS * size), np.uint8).reshape(-1, size)
    kind, length = records[:, 0] & STRING_KIND, records[:, 0] >> 2
    inline = (kind == INLINE) & (length <= MAX_INLINE) & ((records[:, 1:] == 0).argmax(axis=1) == length)
    tagged_size, capacity, address = records.view(np.uint64).T
    on_heap = (kind == ON_HEAP) & (tagged_size >> 2 <= capacity) & (capacity % 16 == 15) & (address >> 32 > 0)
    return bool((inline | on_heap).all() and records[:, 0].any())


def _open(shard: ShardFiles, key_dtype: str, dtype: DType, dim: int) -> tuple[SavedArray, SavedArray]:
    keys, values = shard
    rows, spare = divmod(keys.size, KEY_BYTES[key_dtype])
    if spare or values.size != rows * dim * dtype.itemsize:
        raise CheckpointError(
            f"{values} has {values.size} bytes and {keys.name} has {keys.size}, which is not one row of {dim} "
            f"{name_of(dtype)} for each {key_dtype} key. A file is truncated, or the table needs --key-dtype, "
            "--value-dtype or --dim"
        )
    vectors = RawArray(values.name, values, 0, dtype, (rows, dim))
    if key_dtype == "string":
        return _StringKeys(keys.name, keys, (rows,)), vectors
    return RawArray(keys.name, keys, 0, np.dtype(key_dtype), (rows,)), vectors


@dataclass(frozen=True)
class _StringKeys(SavedArray):
    name: str
    file: Location
    shape: tuple[int, ...]

    dtype = STRING

    def blocks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        size = KEY_BYTES["string"]
        for row in range(start, stop, step):
            data = self.file.read(row * size, min(step, stop - row) * size)
            tags = np.frombuffer(data, np.uint8)[::size]
            if (lost := (tags & STRING_KIND != INLINE) | (tags >> 2 > MAX_INLINE)).any():
                raise CheckpointError(
                    f"{self.file}: key number {row + lost.argmax()} is lost, because TFRA writes a pointer in place "
                    f"of a string of more than {MAX_INLINE} bytes. Save the table without FileSystemSaver"
                )
            spans = zip(range(1, len(data), size), (tags >> 2).tolist(), strict=True)
            yield np.array([data[at : at + length] for at, length in spans], STRING)
