"""Writes TensorFlow checkpoints without TensorFlow, and without the readers' code, so that it can test them.

    write_bundle(tmp / "model.ckpt-7", {"dense/kernel": kernel, **embedding_variable("user", keys, vectors)})

A tensor too large for memory is given as `Blocks`, and one saved in slices as `Sliced`.
"""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numpy as np

DTYPE_CODES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "object": 7, "complex64": 8,
    "int64": 9, "bool": 10, "bfloat16": 14, "uint16": 17, "complex128": 18, "float16": 19, "uint32": 22,
    "uint64": 23, "float8_e5m2": 24, "float8_e4m3fn": 25,
}  # fmt: skip
MAGIC = bytes.fromhex("57fb808b247547db")
BUCKETS = 1000
PIECE = 1 << 20  # Elements written at a time.


class Blocks(NamedTuple):
    """A numeric tensor given as consecutive runs of rows, from any iterable."""

    dtype: str
    shape: tuple
    blocks: Iterable


class Sliced(NamedTuple):
    shape: tuple
    slices: dict  # The lowest corner of each slice, and its values.
    hash_table: bool = False  # DeepRec's mark on the entries of a HashTable.


def write_bundle(prefix, tensors, *, shards=1, big_endian=False, state=True):
    """Write `tensors`, dealt out over `shards` data files, and name them in the `checkpoint` file if `state`.

    Strings are object arrays of bytes. Returns the prefix.
    """
    prefix = Path(prefix)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    paths = [Path(f"{prefix}.data-{shard:05}-of-{shards:05}") for shard in range(shards)]
    for path in paths:
        path.write_bytes(b"")
    records = {b"": field(1, shards) + field(2, int(big_endian)) + field(3, field(1, 1))}

    def store(key, tensor):
        shard = len(records) % shards
        with paths[shard].open("ab") as file:
            offset = file.tell()
            crc = _write_tensor(file, tensor, ">" if big_endian else "<")
            place = field(3, shard) + field(4, offset) + field(5, file.tell() - offset)
        records[key] = _describe(tensor.dtype, tensor.shape) + place + b"\x35" + masked(crc)

    for name, tensor in tensors.items():
        if isinstance(tensor, Sliced):
            entry = _describe(next(iter(tensor.slices.values())).dtype, tensor.shape)
            for corner, values in tensor.slices.items():
                extents = list(zip(corner, values.shape, strict=True))
                entry += field(7, b"".join(field(1, field(1, start) + field(2, size)) for start, size in extents))
                store(_slice_key(name, extents), values)
            records[name.encode()] = entry + field(100, int(tensor.hash_table))
        else:
            store(name.encode(), tensor if isinstance(tensor, Blocks) else np.asarray(tensor))
    write_index(f"{prefix}.index", records)
    if state:
        (prefix.parent / "checkpoint").write_text(f'model_checkpoint_path: "{prefix.name}"\n')
    return prefix


def embedding_variable(name, keys, values, *, versions=(), freqs=(), filtered=()):
    """The nine entries of a DeepRec EmbeddingVariable. Rows stay in the order given; either may be `Blocks`."""
    keys = keys if isinstance(keys, Blocks | np.ndarray) else np.array(keys, np.int64)
    return {
        f"{name}-keys": keys,
        f"{name}-values": values,
        f"{name}-versions": np.array(versions, np.int64),
        f"{name}-freqs": np.array(freqs, np.int64),
        f"{name}-keys_filtered": np.array(filtered, keys.dtype),
        f"{name}-versions_filtered": np.zeros(0, np.int64),
        f"{name}-freqs_filtered": np.zeros(0, np.int64),
        f"{name}-partition_offset": bucket_offsets(keys.shape[0]),
        f"{name}-partition_filter_offset": bucket_offsets(len(filtered)),
    }


def embedding_delta(name, keys, values, *, versions=None, freqs=None):
    """The entries of an EmbeddingVariable in one of DeepRec's incremental checkpoints."""
    zeros = np.zeros(len(keys))
    return {
        f"{name}-sparse_incr_keys": np.array(keys, np.int64),
        f"{name}-sparse_incr_values": values,
        f"{name}-sparse_incr_versions": np.array(zeros if versions is None else versions, np.int64),
        f"{name}-sparse_incr_freqs": np.array(zeros if freqs is None else freqs, np.int64),
        f"{name}-incr_partition_offset": bucket_offsets(len(keys)),
    }


def delta_prefix(directory, step):
    return Path(directory) / ".incremental_checkpoint" / f"incremental_model.ckpt-{step}"


def bucket_offsets(rows):
    """Even buckets. Only the last offset, where the rows of lower storage tiers begin, matters to a reader."""
    return np.linspace(0, rows, BUCKETS + 1).astype(np.int32)


def write_index(path, records):
    """Write a sorted table of one data block, with right checksums whatever the records hold."""
    table = bytearray()

    def add_block(pairs):
        block = b"".join(b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in pairs)
        block += struct.pack("<II", 0, 1)
        handle = varint(len(table)) + varint(len(block))
        table.extend(block + b"\0" + masked(google_crc32c.value(block + b"\0")))
        return handle

    data = add_block(sorted(records.items()))
    handles = add_block([]) + add_block([(max(records) + b"\0", data)])
    Path(path).write_bytes(table + handles.ljust(40, b"\0") + MAGIC)


def field(number, value):
    """A protobuf field that holds an integer or bytes."""
    if isinstance(value, bytes):
        return varint(number << 3 | 2) + varint(len(value)) + value
    return varint(number << 3) + varint(int(value) % 2**64)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def masked(crc):
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _write_tensor(file, tensor, order):
    if np.dtype(tensor.dtype).kind == "O":
        strings = tensor.ravel().tolist()
        lengths = np.array([len(string) for string in strings], f"{order}u4").tobytes()
        seal = masked(google_crc32c.value(lengths))[:: -1 if order == ">" else 1]
        text = b"".join(strings)
        file.write(b"".join(varint(len(string)) for string in strings) + seal + text)
        return google_crc32c.value(lengths + seal + text)
    crc = 0
    for block in tensor.blocks if isinstance(tensor, Blocks) else [tensor]:
        flat = np.asarray(block, tensor.dtype).reshape(-1)
        for start in range(0, flat.size, PIECE):
            piece = flat[start : start + PIECE]
            data = (piece.byteswap() if order == ">" else piece).tobytes()
            crc = google_crc32c.extend(crc, data)
            file.write(data)
    return crc


def _describe(dtype, shape):
    return field(1, DTYPE_CODES[np.dtype(dtype).name]) + field(2, b"".join(field(2, field(1, n)) for n in shape))


def _slice_key(name, extents):
    key = b"\0" + name.encode() + b"\0\1" + bytes([1, len(extents)])
    for number in (number for extent in extents for number in extent):
        width = number.bit_length() // 7 + 1
        key += (number | (2**width - 1) << 7 * width).to_bytes(width, "big")
    return key
