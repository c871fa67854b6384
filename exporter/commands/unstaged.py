"""Rows that go from a checkpoint's files to the store without passing through scratch space.

A matrix's rows are in order already. Of a keyed table that fits the page cache, only the keys are set aside and sorted.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kvexport.backends.room import fits_in_memory
from kvexport.boxes import Box
from kvexport.checkpoints.checkpoint import SavedEntry, Slice, Stream, Table, Tensor
from kvexport.checkpoints.files import Location
from kvexport.commands.source import Source
from kvexport.dtypes import Array, DType
from kvexport.errors import CheckpointError
from kvexport.format.form import MAX_ROW_BYTES
from kvexport.workers.workspace import Workspace
from kvexport.writer.sort.in_file import RowsInFile

LARGE_BYTES = 1 << 20  # Smaller ones are quicker to stage than to find the rows of.
_MOST_TABLE_BYTES = 1 << 30  # Each sorted stretch takes a pass over the file, so beyond this, staging is quicker.
_LEAST_ROW_BYTES = 64
_MAPPED_BYTES = 12 << 20  # This much of a file is mapped at a time, and counts as a worker's memory.


@dataclass(frozen=True)
class SourceSlice:
    """One stream of a matrix. A task reads the rows that it needs when it writes them."""

    source: Source
    name: str
    stream: int
    box: Box

    def read(self, workspace: Workspace, wanted: Box, dtype: DType) -> Array:
        stream = self.source.entries[self.name].streams[self.stream]
        assert stream.read_range
        first = wanted.start[0] - self.box.start[0]
        blocks = [block[1] for block in stream.read_range(first, first + wanted.shape[0])]
        rows: Array = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        if (rows.shape, rows.dtype) != ((wanted.shape[0], self.box.shape[1]), dtype):
            raise CheckpointError(f"{self.name!r} has {rows.dtype} of shape {list(rows.shape)} at {wanted}")
        left = wanted.start[1] - self.box.start[1]
        return rows[:, left : left + wanted.shape[1]]


def unstaged_slices(source: Source, entry: SavedEntry) -> list[SourceSlice]:
    """Gives none unless the entry is a large matrix, and each of its streams is a box that can be read in any order."""
    if not isinstance(entry, Tensor) or len(entry.shape) != 2 or entry.dtype.hasobject or entry.nbytes < LARGE_BYTES:
        return []
    # A stream's checksum takes a reading of its own, which is too dear over a network.
    if not all(stream.read_range and (source.location.is_local or not stream.check) for stream in entry.streams):
        return []
    boxes = {number: _box(stream) for number, stream in enumerate(entry.streams) if stream.rows}
    whole = Box((0, 0), entry.shape)
    slices = [SourceSlice(source, entry.name, n, box) for n, box in boxes.items() if box and box.overlap(whole) == box]
    return slices if len(slices) == len(boxes) else []


def stays_in_file(entry: SavedEntry) -> bool:
    """Whether a keyed table's vectors are best read a second time, in the order of their codes."""
    if not isinstance(entry, Table) or entry.key_type == "string":  # Those cost far more than their vectors.
        return False
    if not _LEAST_ROW_BYTES <= entry.dim * entry.dtype.itemsize <= MAX_ROW_BYTES:
        return False
    on_disk = all(stream.in_file and _is_on_own_disk(stream.in_file.file) for stream in entry.streams)
    return on_disk and LARGE_BYTES <= entry.nbytes <= _MOST_TABLE_BYTES and fits_in_memory(entry.nbytes)


def keys_in_file(table: Table, stream: Stream[Any]) -> Iterator[tuple[Array, RowsInFile]]:
    """The stream's keys, a stretch at a time, and where their vectors are."""
    assert stream.in_file
    read_keys, file, offset = stream.in_file
    row_bytes = table.dim * table.dtype.itemsize
    for keys in read_keys(max(1, _MAPPED_BYTES // row_bytes)):
        yield keys, RowsInFile(file.path, offset, len(keys), row_bytes)
        offset += len(keys) * row_bytes


def _is_on_own_disk(file: Location) -> bool:
    """A network or FUSE mount, which has no device, may fetch a file anew for each pass."""
    return file.is_local and os.major(Path(file.path).stat().st_dev) != 0


def _box(stream: Stream[Slice]) -> Box | None:
    """A stream does not say where its rows go, but its first and last show it."""

    def row(number: int) -> Iterator[Box]:
        assert stream.read_range
        return (Box(block.start, block.values.shape) for block in stream.read_range(number, number + 1))

    first, last = list(row(0)), list(row(stream.rows - 1))
    if len(first) != 1 or last != [Box((first[0].start[0] + stream.rows - 1, first[0].start[1]), first[0].shape)]:
        return None
    return Box(first[0].start, (stream.rows, first[0].shape[1]))
