"""Parquet from `restore`: a file for each table (`key`, `vector`) or tensor (`value`, in row-major order)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kvexport.checkpoints.checkpoint import BLOCK_BYTES, Checkpoint, KeyedRows, SavedEntry, Slice, Stream
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.restored.description import (
    METADATA_KEY,
    PARQUET_INDEX,
    Described,
    Description,
    changed,
    slices_of,
)
from kvexport.checkpoints.shards import MAX_INDEX_BYTES, shard_of
from kvexport.dtypes import STRING, Array, DType, dtype_named, is_float

FOOTER_BYTES = 1 << 17  # The metadata comes last in the footer, but for the schema.
MAX_BATCH_ROWS = 1 << 16


def recognise(source: Location) -> bool:
    if source.is_dir():
        return (source / PARQUET_INDEX).is_file()
    if source.head(4) != b"PAR1":
        return False
    size = min(source.size, FOOTER_BYTES)
    tail = source.read(source.size - size, size)
    return METADATA_KEY.encode() in tail and b'"entries":[{"name":' in tail


def read(source: Location, options: ReadOptions) -> Checkpoint:
    if source.is_dir():
        index = source / PARQUET_INDEX
        description = Description.decode(index.read_all(MAX_INDEX_BYTES), index)
        files = [_File.open(shard_of(index, entry.parts["file"]), entry) for entry in description.entries]
        locations = [index, *(file.location for file in files)]
    else:
        files, locations = [_File.open(source, None)], [source]
        description = files[0].description
    return description.with_key_maps(Checkpoint("Parquet from kvexport", [file.entry() for file in files], locations))


def has_rows(entry: Described) -> bool:
    """Whether it is written as keys and vectors."""
    return entry.key_type is not None or (entry.table and entry.dtype != "string" and entry.shape[1] > 0)


def column_dtype(dtype: DType) -> DType:
    """The type that Spark and pandas can read and that holds every value. A complex number is two of them."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    if is_float(dtype) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return np.dtype(np.int8) if dtype.kind == "V" else dtype  # int4 and its like


@dataclass(frozen=True)
class _File:
    location: Location
    description: Description
    described: Described
    footer: Any

    @classmethod
    def open(cls, location: Location, listed: Described | None) -> _File:
        import pyarrow.parquet as pq

        with location.open() as file:
            footer = pq.read_metadata(file)
        text = (footer.metadata or {}).get(METADATA_KEY.encode(), b"")
        description = Description.decode(text, location)
        [described] = description.entries
        if listed and listed != described:
            raise changed(location, listed)
        return cls(location, description, described, footer)

    def entry(self) -> SavedEntry:
        entry, groups = self.described, range(self.footer.num_row_groups)
        sizes = [self.footer.row_group(group).num_rows for group in groups]
        if entry.key_type:
            return entry.as_table([Stream(sizes[group], partial(self._rows, group)) for group in groups])
        if sum(sizes) != (entry.shape[0] if has_rows(entry) else math.prod(entry.shape) * self._numbers_each):
            raise changed(self.location, entry)
        if has_rows(entry):
            return entry.as_tensor([Stream(sizes[group], partial(self._numbered_rows, group)) for group in groups])
        blocks = partial(self._flat_blocks, groups)
        return entry.as_tensor([Stream(entry.shape[0] if entry.shape else 1, lambda: slices_of(entry.shape, blocks()))])

    @property
    def _numbers_each(self) -> int:
        return 2 if self.described.dtype.startswith("complex") else 1

    def _rows(self, group: int) -> Iterator[KeyedRows]:
        entry = self.described
        for batch in self._batches(group):
            keys, vectors = batch.column("key"), batch.column("vector")
            if keys.null_count or vectors.null_count or vectors.type.list_size != entry.shape[1] * self._numbers_each:
                raise changed(self.location, entry)
            ids = self._array(keys, dtype_named(entry.key_type or "int64"))
            yield KeyedRows(ids, self._array(vectors.flatten(), dtype_named(entry.dtype)).reshape(len(ids), -1))

    def _numbered_rows(self, group: int) -> Iterator[Slice]:
        for keys, vectors in self._rows(group):
            if (np.diff(keys) != 1).any():
                raise changed(self.location, self.described)
            yield Slice((int(keys[0]), 0), vectors)

    def _flat_blocks(self, groups: range) -> Iterator[Array]:
        for group in groups:
            for batch in self._batches(group):
                yield self._array(batch.column("value"), dtype_named(self.described.dtype))

    def _batches(self, group: int) -> Iterator[Any]:
        import pyarrow.parquet as pq

        about = self.footer.row_group(group)
        fitting = BLOCK_BYTES * about.num_rows // max(1, about.total_byte_size)
        size = min(MAX_BATCH_ROWS, max(2, fitting - fitting % 2))  # Even, so that no complex number is cut in two.
        with self.location.open() as file:
            reader = pq.ParquetFile(
                file, metadata=self.footer, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            yield from reader.iter_batches(size, row_groups=[group], use_threads=False)

    def _array(self, column: Any, dtype: DType) -> Array:
        values: Array = (column.cast("large_binary") if dtype == STRING else column).to_numpy(zero_copy_only=False)
        if column.null_count or values.dtype != column_dtype(dtype):
            raise changed(self.location, self.described)
        return values.view(dtype) if dtype.kind == "c" else values.astype(dtype, copy=False)
