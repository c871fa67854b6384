"""Keyed tables and strings in safetensors, which has neither: each is kept as several plain tensors."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvexport.checkpoints.arrays import RawArray, table_stream
from kvexport.checkpoints.checkpoint import BLOCK_BYTES, KeyedRows, SavedEntry, Stream
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.restored.description import Described, changed, slices_of
from kvexport.checkpoints.safetensors_header import DTYPES
from kvexport.dtypes import STRING, Array, dtype_named

STRINGS_PER_BLOCK = 1 << 16


class Part(NamedTuple):
    dtype: str
    shape: tuple[int, ...] | None  # None for the bytes of strings, whose number is known only once they are written.


def parts_of(entry: Described) -> dict[str, Part]:
    """The tensors that hold an entry, by their roles. String i is `bytes[offsets[i]:offsets[i + 1]]`."""

    def strings(count: int) -> dict[str, Part]:
        return {"offsets": Part("int64", (count + 1,)), "bytes": Part("uint8", None)}

    if entry.dtype == "string":
        return strings(math.prod(entry.shape))
    values = Part(entry.dtype, entry.shape)
    if entry.dtype not in DTYPES.values():  # Such as complex128: its bytes, along one more axis.
        values = Part("uint8", (*entry.shape, dtype_named(entry.dtype).itemsize))
    if entry.key_type is None:
        return {"values": values}
    keys = strings(entry.shape[0]) if entry.key_type == "string" else {"keys": Part(entry.key_type, entry.shape[:1])}
    return {**keys, "values": values}


def restored_entry(file: Location, entry: Described, arrays: Mapping[str, object]) -> SavedEntry:
    parts: dict[str, RawArray] = {}
    for role, part in parts_of(entry).items():
        array = arrays.get(entry.parts.get(role, ""))
        if not isinstance(array, RawArray) or part not in ((array.dtype.name, array.shape), (array.dtype.name, None)):
            raise changed(file, entry)
        parts[role] = array

    if entry.dtype == "string":
        rows = entry.shape[0] if entry.shape else 1
        return entry.as_tensor([Stream(rows, lambda: slices_of(entry.shape, _strings(entry, parts)))])
    values = replace(parts["values"], stored_dtype=dtype_named(entry.dtype), shape=entry.shape)
    if entry.key_type is None:
        return entry.as_tensor([values.stream()])
    if entry.key_type != "string":
        return entry.as_table([table_stream(parts["keys"], values)])

    def read_range(start: int, stop: int) -> Iterator[KeyedRows]:
        step = min(STRINGS_PER_BLOCK, max(1, BLOCK_BYTES // max(1, values.row_bytes)))
        for keys in _strings(entry, parts, start, stop, step):
            for vectors in values.blocks(start, start + len(keys), step):
                yield KeyedRows(keys, vectors)
            start += len(keys)

    return entry.as_table([Stream(values.rows, lambda: read_range(0, values.rows), read_range)])


def _strings(
    entry: Described, parts: dict[str, RawArray], start: int = 0, stop: int | None = None, step: int = STRINGS_PER_BLOCK
) -> Iterator[Array]:
    """Strings [start, stop), in blocks that are bounded in number and in bytes."""
    offsets, text = parts["offsets"], parts["bytes"]
    stop = offsets.rows - 1 if stop is None else stop
    while start < stop:
        [bounds] = offsets.blocks(start, min(start + step, stop) + 1, step + 1)
        if bounds[0] < 0 or bounds[-1] > text.nbytes or (bounds[1:] < bounds[:-1]).any():
            raise changed(text.file, entry)
        bounds = bounds[: max(2, int(np.searchsorted(bounds, bounds[0] + BLOCK_BYTES)))]
        data = text.file.read(text.offset + int(bounds[0]), int(bounds[-1] - bounds[0]))
        cuts = (bounds - bounds[0]).tolist()
        yield np.array(list(map(data.__getitem__, map(slice, cuts, cuts[1:]))), STRING)
        start += len(cuts) - 1
