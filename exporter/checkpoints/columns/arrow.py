"""Sheets of Parquet and Arrow files, read a few megabytes at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kvexport.checkpoints.checkpoint import BLOCK_BYTES
from kvexport.checkpoints.columns.sheet import Block, Column, Sheet
from kvexport.checkpoints.columns.syntax import Kind
from kvexport.checkpoints.files import Location
from kvexport.dtypes import DType
from kvexport.errors import CheckpointError

PIECE_BYTES = 64 << 20  # Small row groups are joined up to this, since each piece parses the footer anew.
_BUFFER_BYTES = 1 << 20  # Without a buffer pyarrow loads a row group's whole column.
_SAMPLE_ROWS = 50
_SAMPLED_COLUMNS = 8  # At either end. Those between are values, unless their names say otherwise.
_STRING_TYPES = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "fixed_size_binary")


@dataclass
class Arrow(Sheet):
    file: Location
    is_parquet: bool
    groups: range | None = None  # Some of a Parquet file's row groups.
    start: int = 0  # The row at which they begin,
    count: int | None = None  # and how many they have.

    def __post_init__(self) -> None:
        self.origin = str(self.file)

    @cached_property
    def fields(self) -> pa.Schema:
        with self._open() as file:
            fields = file.schema_arrow if self.is_parquet else file.schema
        if len(set(fields.names)) < len(fields):
            raise CheckpointError(f"{self.file} has two columns of one name; rename one")
        return fields

    @cached_property
    def rows(self) -> int:
        if self.count is not None:
            return self.count
        if self.is_parquet:
            return sum(piece.rows for piece in self.pieces())
        return sum(map(len, self.batches(self.fields.names[:1], 1 << 62)))  # Arrow does not record the total.

    @cached_property
    def columns(self) -> Sequence[Column]:
        columns = []
        for at, field in enumerate(self.fields):
            kind, dtype = _kind(field.type), _dtype(field.type)
            is_sampled = kind not in ("list", "other") and min(at, len(self.fields) - 1 - at) < _SAMPLED_COLUMNS
            batches = islice(self.batches([field.name], _SAMPLE_ROWS), is_sampled)
            first = [cell for batch in batches for cell in batch.column(0).drop_null().to_pylist()]
            cells = [cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell) for cell in first]
            columns.append(Column(at, field.name, kind, cells, False, "string" if kind == "text" else "loose", dtype))
        name, ids = self._range
        if len(ids) == self.rows and name not in self.fields.names and (name or ids != range(len(ids))):
            cells = list(map(str, ids[:_SAMPLE_ROWS]))
            columns.append(Column(None, name or "__index_level_0__", "integer", cells, dtype=np.dtype(np.int64)))
        return columns

    @cached_property
    def _range(self) -> tuple[str, range]:
        """pandas saves evenly spaced ids as a note rather than a column. Tools that filter a table keep it."""
        for index in (self.fields.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, dict) and index.get("kind") == "range":
                return str(index.get("name") or ""), range(index["start"], index["stop"], index["step"])
        return "", range(0)

    def like(self, file: Location) -> Sheet:
        part = Arrow(file, self.is_parquet)
        numbers = [sum(_kind(kind) in ("integer", "float") for kind in one.fields.types) for one in (self, part)]
        if numbers[1] > numbers[0] and not any(column.kind == "list" for column in self.columns):
            raise part._unlike("more columns of numbers")
        return part

    def pieces(self) -> Sequence[Arrow]:
        if not self.is_parquet or self.groups is not None:
            return [self]
        with self._open() as file:
            metadata, pieces, first, start, rows, size = file.metadata, [], 0, 0, 0, 0
        for index in range(metadata.num_row_groups):
            rows, size = rows + metadata.row_group(index).num_rows, size + metadata.row_group(index).total_byte_size
            if size >= PIECE_BYTES or index == metadata.num_row_groups - 1:
                pieces.append(Arrow(self.file, True, range(first, index + 1), start, rows))
                first, start, rows, size = index + 1, start + rows, 0, 0
        if start != metadata.num_rows or any(piece.rows < 0 for piece in pieces):
            raise CheckpointError(
                f"{self.file}: its row groups do not add up to {metadata.num_rows} rows; copy it again"
            )
        return pieces

    def blocks(self, keys: Sequence[Column], values: Sequence[Column] = ()) -> Iterator[Block]:
        types = dict(zip(self.fields.names, self.fields.types, strict=True))
        for column in (*keys, *values):
            if column.position is None:
                if (self._range[0] or "__index_level_0__") != column.name:
                    raise CheckpointError(f"{self.file} lacks pandas' index {column.name!r}; save the ids in a column")
            elif column.name not in types:
                raise self._unlike(f"no column {column.name!r}")
            elif _kind(own := types[column.name]) != column.kind or (_dtype(own) != column.dtype and column in values):
                raise self._unlike(f"{own} in {column.name!r}")
            elif column.kind == "other" or (column.kind == "list" and column in keys):
                raise CheckpointError(f"{self.file}: {column.name!r} holds {own}; choose another column")
        # pyarrow holds megabytes for each open column, so those of a wide table are read one by one and set aside.
        wide = values if self.is_parquet and len(values) > 1 else ()
        names = [column.name for column in (*keys, *(() if wide else values)) if column.position is not None]
        with SpooledTemporaryFile(BLOCK_BYTES) as aside:
            for column in wide:
                for batch in self.batches([column.name], BLOCK_BYTES // 8):
                    aside.write(np.asarray(self._values(batch, column.name)).astype(np.dtype(column.dtype)).tobytes())
            row = 0
            for batch in self.batches(
                names or self.fields.names[:1], BLOCK_BYTES // (12 * self._width(values) + 128) + 1
            ):
                first = self.start + row
                index = pa.array(self._range[1][first : first + len(batch)], pa.int64())
                cells = [index if column.position is None else _keys(batch.column(column.name)) for column in keys]
                cells += [self._values(batch, column.name) for column in values if not wide]
                before = 0
                for dtype in (np.dtype(column.dtype) for column in wide):
                    aside.seek(before + row * dtype.itemsize)
                    cells.append(pa.array(np.frombuffer(aside.read(len(batch) * dtype.itemsize), dtype)))
                    before += self.rows * dtype.itemsize
                yield Block(cells, partial(self._at, first))
                row += len(batch)
        pa.default_memory_pool().release_unused()  # It would keep tens of megabytes while the rows are written.

    def batches(self, names: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        found = 0
        with self._open(names) as file:
            if self.is_parquet:
                whole = file.iter_batches(size, self.groups, names, use_threads=False)
            else:
                is_stream = isinstance(file, pa.RecordBatchReader)
                whole = file if is_stream else map(file.get_batch, range(file.num_record_batches))
            for batch in whole:
                batch.validate(full=True)
                found += len(batch)
                yield from (batch.slice(start, size) for start in range(0, len(batch), size))
        if self.is_parquet and found != self.rows:
            raise CheckpointError(f"{self.file}: found {found} rows where its footer says {self.rows}; copy it again")

    def _width(self, values: Sequence[Column]) -> int:
        if len(values) != 1 or values[0].kind != "list":
            return len(values)
        firsts = islice(self.batches([values[0].name], 1), 1)
        return sum(len(self._values(batch, values[0].name).flatten()) for batch in firsts)

    def _values(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        cells = getattr(batch.column(name), "storage", batch.column(name))
        if _is_spark_vector(cells.type):
            if cells.field("indices").null_count < len(cells):
                raise CheckpointError(f"{self.file}: {name!r} is sparse; convert it with Spark's vector_to_array")
            cells = cells.flatten()[-1]
        if cells.null_count or (pa.types.is_nested(cells.type) and cells.flatten().null_count):
            raise CheckpointError(f"{self.file}: the column {name!r} holds nulls; drop those rows or fill them in")
        return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells

    def _at(self, first: int, row: int) -> str:
        return f"{self.file}, row {first + row + 1}"

    def _unlike(self, difference: str) -> CheckpointError:
        return CheckpointError(
            f"{self.file} has {difference}, unlike the largest part beside it. Export different tables one by one"
        )

    @contextmanager
    def _open(self, names: Sequence[str] | None = None) -> Iterator[Any]:
        fields = None if names is None else [at for at, name in enumerate(self.fields.names) if name in names]
        open_ipc = pa.ipc.open_file if self.file.head(6) == b"ARROW1" else pa.ipc.open_stream
        with self.file.open() as data:
            try:
                if self.is_parquet:
                    yield pq.ParquetFile(
                        data, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
                    )
                else:
                    yield open_ipc(data, options=pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields))
            except (pa.ArrowException, OSError, UnicodeError) as error:
                raise CheckpointError(
                    f"{self.file}: cannot read it as {'Parquet' if self.is_parquet else 'Arrow'} "
                    f"({ascii(str(error).strip())[1:-1][:300]}). If it is truncated or damaged, copy or save it again"
                ) from error


def _keys(cells: pa.Array) -> pa.Array:
    cells = getattr(cells, "storage", cells)
    if _kind(cells.type) == "text":
        return (cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells).cast(pa.large_binary())
    return cells.cast(pa.int64() if pa.types.is_decimal(cells.type) else _plain(cells.type))


def _kind(field: pa.DataType) -> Kind:
    field = _plain(field)
    if pa.types.is_integer(field) or (pa.types.is_decimal(field) and field.scale == 0):
        return "integer"
    if pa.types.is_floating(field):
        return "float"
    if str(field).partition("[")[0] in _STRING_TYPES:
        return "text"
    return "other" if _dtype(field) is None or pa.types.is_decimal(field) else "list"


def _plain(field: pa.DataType) -> pa.DataType:
    return field.value_type if pa.types.is_dictionary(field) else getattr(field, "storage_type", field)


def _dtype(field: pa.DataType) -> DType | None:
    """Of a column's numbers, or of those in its lists."""
    field = _plain(field)
    field = field.field("values").type if _is_spark_vector(field) else field
    field = pa.int64() if pa.types.is_decimal(field) else getattr(field, "value_type", field)
    if not (pa.types.is_integer(field) or pa.types.is_floating(field)):
        return None
    kind = "f" if pa.types.is_floating(field) else "i" if pa.types.is_signed_integer(field) else "u"
    return np.dtype(f"{kind}{field.bit_width // 8}")


def _is_spark_vector(field: pa.DataType) -> bool:
    return pa.types.is_struct(field) and [child.name for child in field] == ["type", "size", "indices", "values"]
