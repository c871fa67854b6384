"""Stored tensors: whole, in part, or row by row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import msgpack
import numpy as np

from kvexport.boxes import boxes_of
from kvexport.dtypes import Array, dtype_named
from kvexport.errors import RequestError
from kvexport.format.codes import numbered_codes, record_numbers
from kvexport.format.form import Form
from kvexport.format.records import BATCH_BYTES
from kvexport.tables.stored import StoredEntry

Index = Sequence[int | slice]


def flat_blocks(stored: StoredEntry) -> Iterator[Array]:
    """The elements in row-major order, checked against the digest by the end."""
    form = stored.form
    if form.dtype == "string":
        yield np.array(msgpack.unpackb(b"".join(block.tobytes() for block in _elements(stored))), object)
    else:
        yield from _elements(stored)


def _elements(stored: StoredEntry) -> Iterator[Array]:
    form, done = stored.form, 0
    for batch in stored.checked_scan():
        if not np.array_equal(record_numbers(batch.codes, form.records), np.arange(done, done + len(batch))):
            raise stored.damaged("a record that was written is missing")
        yield form.decode(batch.values).reshape(-1)[: form.length - done * form.record_length]
        done += len(batch)


def read_whole(stored: StoredEntry) -> Array:
    tensor = np.empty(stored.form.shape, dtype_named(stored.form.dtype))
    flat, done = tensor.reshape(-1), 0
    for block in flat_blocks(stored):
        flat[done : done + len(block)] = block
        done += len(block)
    return tensor


def read_elements(stored: StoredEntry, start: int, stop: int) -> Array:
    form = stored.form
    first = start // form.record_length
    numbers = np.arange(first, -(-stop // form.record_length))
    skip = first * form.record_length
    return form.decode(stored.fetch(numbered_codes(numbers, form.records))[0]).reshape(-1)[start - skip : stop - skip]


def selection(shape: tuple[int, ...], index: Index) -> tuple[list[range], tuple[int, ...]]:
    """What a NumPy index of integers and slices picks along each axis, and the shape of the result."""
    if len(index) > len(shape):
        raise RequestError(f"the slice has {len(index)} parts, but the tensor's shape is {list(shape)}")
    picks, result = [], []
    for size, part in zip(shape, [*index, *[slice(None)] * (len(shape) - len(index))], strict=True):
        if isinstance(part, slice):
            if part.step == 0:
                raise RequestError("a slice's step cannot be zero")
            picks.append(range(size)[part])
            result.append(len(picks[-1]))
        elif -size <= part < size:
            picks.append(range(part % size, part % size + 1))
        else:
            raise RequestError(f"the index {part} is outside the tensor's shape {list(shape)}")
    return picks, tuple(result)


def read_part(stored: StoredEntry, index: Index) -> Array:
    """Reads only the records near the part."""
    if not index:
        return read_whole(stored)
    form = stored.form
    picks, shape = selection(form.shape, index)
    if form.dtype == "string":
        return read_whole(stored)[np.ix_(*picks)].reshape(shape)
    part = np.empty([len(pick) for pick in picks], form.element)
    if part.size:
        axes = [np.array(pick) for pick in picks]
        first, last = (int(np.ravel_multi_index([end(axis) for axis in axes], form.shape)) for end in (np.min, np.max))
        for box in boxes_of(form.shape, first, last + 1, BATCH_BYTES // form.element.itemsize):
            offsets = [axis - low for axis, low in zip(axes, box.start, strict=True)]
            inside = [np.flatnonzero((at >= 0) & (at < size)) for at, size in zip(offsets, box.shape, strict=True)]
            if all(map(len, inside)):
                start = int(np.ravel_multi_index(box.start, form.shape))
                block = read_elements(stored, start, start + box.size).reshape(box.shape)
                part[np.ix_(*inside)] = block[np.ix_(*(at[ours] for at, ours in zip(offsets, inside, strict=True)))]
    return part.reshape(shape)


def has_whole_rows(form: Form) -> bool:
    """Whether each row of a matrix lies within one record."""
    return form.dtype != "string" and form.width == form.shape[1]


def read_odd_rows(stored: StoredEntry, numbers: Array) -> Array:
    """Rows of any other matrix: one of strings, or with rows that are empty or larger than a record."""
    if stored.form.dtype == "string":
        return read_whole(stored)[numbers]
    dim = stored.form.shape[1]
    rows = [read_elements(stored, number * dim, (number + 1) * dim) for number in numbers.tolist()]
    return np.array(rows, stored.form.element).reshape(len(numbers), dim)
