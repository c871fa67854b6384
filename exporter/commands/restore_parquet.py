"""Writes a version as Parquet, in the layout that checkpoints/restored/parquet.py reads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from kvexport.checkpoints.restored.description import METADATA_KEY, PARQUET_INDEX, Described, Description
from kvexport.checkpoints.restored.parquet import column_dtype, has_rows
from kvexport.commands.restore_entries import Entries
from kvexport.dtypes import Array, dtype_named

ROW_GROUP_BYTES = 16 << 20


def write_parquet(source: Entries, description: Description, path: Path) -> None:
    if len(description.entries) == 1 and path.suffix == ".parquet":
        _write_file(source, description, path)
        return
    path.mkdir()
    description = replace(description, entries=list(_with_file_names(description.entries)))
    for entry in description.entries:
        _write_file(source, description.of_only(entry), path / entry.parts["file"])
    (path / PARQUET_INDEX).write_text(description.encode(), "utf-8")


def _with_file_names(entries: list[Described]) -> Iterator[Described]:
    taken: set[str] = set()
    for position, entry in enumerate(entries):
        # Lower case, as some file systems ignore case; no leading dot or underscore, as Spark skips those.
        stem = re.sub(r"[^a-z0-9._-]+", "_", entry.name.lower())[-120:].lstrip("._") or "unnamed"
        yield replace(entry, parts={"file": f"{stem}+{position}.parquet" if stem in taken else f"{stem}.parquet"})
        taken.add(stem)


def _write_file(source: Entries, description: Description, path: Path) -> None:
    try:
        _write_columns(source, description, path, pa.string())
    except _NotText:
        _write_columns(source, description, path, pa.binary())


class _NotText(Exception):
    """Some string is not UTF-8, which only reading them all can tell."""


def _write_columns(source: Entries, description: Description, path: Path, text_type: Any) -> None:
    [entry] = description.entries

    def column(values: Array) -> Any:
        if values.dtype.hasobject:
            try:
                return pa.array(values, pa.binary()).cast(text_type)
            except pa.ArrowInvalid as error:
                raise _NotText from error
        flat, plain = np.ascontiguousarray(values).reshape(-1), column_dtype(values.dtype)
        return pa.array(flat.view(plain) if flat.dtype.kind == "c" else flat.astype(plain, copy=False))

    def rows(keys: Array, vectors: Array) -> Any:
        width = entry.shape[1] * (2 if vectors.dtype.kind == "c" else 1)
        return pa.table({"key": column(keys), "vector": pa.FixedSizeListArray.from_arrays(column(vectors), width)})

    nothing = np.empty(0, dtype_named(entry.dtype))
    if has_rows(entry):
        schema = rows(np.empty(0, dtype_named(entry.key_type or "int64")), nothing).schema
        tables = (rows(keys, vectors) for keys, vectors in source.scan(entry.name))
    else:
        schema = pa.table({"value": column(nothing)}).schema
        tables = (pa.table({"value": column(block)}) for block in source.tensor_blocks(entry.name))

    schema = schema.with_metadata({METADATA_KEY: description.encode()})
    with pq.ParquetWriter(path, schema, use_dictionary=False, write_page_checksum=True) as writer:
        for group in _row_groups(tables):
            writer.write_table(group, row_group_size=max(1, len(group)))


def _row_groups(tables: Iterator[Any]) -> Iterator[Any]:
    pending, size = [], 0
    for table in tables:
        pending.append(table)
        size += table.nbytes
        if size >= ROW_GROUP_BYTES:
            yield pa.concat_tables(pending)
            pending, size = [], 0
    if pending:
        yield pa.concat_tables(pending)
