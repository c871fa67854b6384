"""Sheets of Parquet and Arrow files, read a few megabytes at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kvexport.checkpoints.checkpoint import BLOCK_BYTES
from kvexport.checkpoints.columns.sheet import Block, Column, Sheet, cell_text
from kvexport.checkpoints.columns.syntax import Kind
from kvexport.checkpoints.files import Location
from kvexport.dtypes import DType
from kvexport.errors import CheckpointError

PIECE_BYTES = 64 << 20  # Small row groups are joined up to this, since each piece parses the footer anew.
_BUFFER = 1 << 20  # Without a buffer pyarrow loads a row group's whole column.
_SAMPLE_ROWS = 50
_SAMPLED_COLUMNS = 8  # At either end. Those between are values, unless their names say otherwise.
_INDEX = "__index_level_0__"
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
    def rows(self) -> int:  # type: ignore[override]
        if self.count is not None:
            return self.count
        if self.is_parquet:
            return sum(piece.rows for piece in self.pieces())
        return sum(map(len, self.batches(self.fields.names[:1], 1 << 62)))  # Arrow does not record the total.

    @cached_property
    def columns(self) -> Sequence[Column]:  # type: ignore[override]
        columns = []
        for at, field in enumerate(self.fields):
            kind, dtype = _kind(field.type), _dtype(field.type)
            is_sampled = kind not in ("list", "other") and min(at, len(self.fields) - 1 - at) < _SAMPLED_COLUMNS
            batches = islice(self.batches([field.name], _SAMPLE_ROWS), is_sampled)
            cells = [cell_text(cell) for batch in batches for cell in batch.column(0).drop_null().to_pylist()]
            columns.append(Column(at, field.name, kind, cells, False, "string" if kind == "text" else "loose", dtype))
        name, ids = self._range
        if 0 < len(ids) == self.rows and name not in self.fields.names and (name != _INDEX or ids != range(len(ids))):
            columns.append(Column(None, name, "integer", [*map(str, ids[:_SAMPLE_ROWS])], dtype=np.dtype(np.int64)))
        return columns

    @cached_property
    def _range(self) -> tuple[str, range]:
        """pandas saves evenly spaced ids as a note rather than a column. Tools that filter a table keep it."""
        for index in (self.fields.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, dict) and index.get("kind") == "range":
                return str(index.get("name") or _INDEX), range(index["start"], index["stop"], index["step"])
        return "", range(0)

    def like(self, file: Location) -> Sheet:
        part = Arrow(file, self.is_parquet)
        numbers = [sum(_kind(kind) in ("integer", "float") for kind in one.fields.types) for one in (self, part)]
        if numbers[1] > numbers[0] and not any(column.kind == "list" for column in self.columns):
            raise part._unlike("more columns of numbers")
        return part

    def pieces(self) -> Sequence["Arrow"]:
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
            raise CheckpointError(f"{self.file}: its row groups do not add up to its rows; copy it again")
        return pieces

    def blocks(self, keys: Sequence[Column], values: Sequence[Column] = ()) -> Iterator[Block]:
        for column in (*keys, *values):
            self._require(column, as_key=column in keys)
        # pyarrow holds megabytes for each open column, so those of a wide table are read one by one and set aside.
        wide = values if self.is_parquet and len(values) > 1 else ()
        names = [column.name for column in (*keys, *(() if wide else values)) if column.position is not None]
        dtype = np.result_type(np.bool_, *(column.dtype for column in wide))
        row, step = 0, BLOCK_BYTES // (12 * self._width(values) + 128) + 1
        with SpooledTemporaryFile(BLOCK_BYTES) as aside:
            for column in wide:
                for batch in self.batches([column.name], BLOCK_BYTES // 8):
                    aside.write(np.from_dlpack(self._values(batch, column.name)).astype(dtype).tobytes())
            for batch in self.batches(names or self.fields.names[:1], step):
                rows = range(self.start + row, self.start + row + len(batch))
                cells = [self._keys(batch, column, rows) for column in keys]
                cells += [self._values(batch, column.name) for column in values if not wide]
                for at in range(len(wide)):
                    aside.seek((at * self.rows + row) * dtype.itemsize)
                    cells.append(pa.array(np.frombuffer(aside.read(len(batch) * dtype.itemsize), dtype)))
                yield Block(cells, f"{self.file}, row", range(rows.start + 1, rows.stop + 1))
                row += len(batch)
        pa.default_memory_pool().release_unused()  # It would keep tens of megabytes while the rows are written.

    def _require(self, column: Column, *, as_key: bool) -> None:
        """That this part has a column of the largest, and that it can be used."""
        own = self.fields[at].type if (at := self.fields.get_field_index(column.name)) >= 0 else None
        if own is None and (column.position is not None or column.name != self._range[0]):
            raise self._unlike(f"no column {column.name!r}")
        if own is not None and (_kind(own) != column.kind or (_dtype(own) != column.dtype and not as_key)):
            raise self._unlike(f"{own} in {column.name!r}")
        if column.kind in ("other", "list" if as_key else "text"):
            raise CheckpointError(f"{self.file}: {column.name!r} holds {own}; choose another column")

    def _keys(self, batch: pa.RecordBatch, column: Column, rows: range) -> pa.Array:
        if column.position is None:
            return pa.array(self._range[1][rows.start : rows.stop], pa.int64())
        cells = _plain_cells(batch.column(column.name))
        is_decimal = pa.types.is_decimal(cells.type)
        return cells.cast(pa.large_binary() if column.kind == "text" else pa.int64() if is_decimal else cells.type)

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
        cells = _plain_cells(batch.column(name))
        if _is_spark_vector(cells.type):
            if cells.field("indices").null_count < len(cells):
                raise CheckpointError(f"{self.file}: {name!r} is sparse; convert it with Spark's vector_to_array")
            cells = cells.flatten()[-1]
        if cells.null_count or (pa.types.is_nested(cells.type) and cells.flatten().null_count):
            raise CheckpointError(f"{self.file}: the column {name!r} holds nulls; drop those rows or fill them in")
        return cells

    def _unlike(self, difference: str) -> CheckpointError:
        return CheckpointError(f"{self.file} has {difference}, unlike the largest part; export each table by itself")

    @contextmanager
    def _open(self, names: Sequence[str] | None = None) -> Iterator[Any]:
        fields = None if names is None else [at for at, name in enumerate(self.fields.names) if name in names]
        open_ipc = pa.ipc.open_file if self.file.head(6) == b"ARROW1" else pa.ipc.open_stream
        with self.file.open() as data:
            try:
                if self.is_parquet:
                    yield pq.ParquetFile(data, buffer_size=_BUFFER, pre_buffer=False, page_checksum_verification=True)
                else:
                    yield open_ipc(data, options=pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields))
            except (pa.ArrowException, OSError, UnicodeError) as error:
                raise CheckpointError(
                    f"{self.file}: cannot read it as {'Parquet' if self.is_parquet else 'Arrow'} "
                    f"({ascii(str(error).strip())[1:-1][:300]}). If it is truncated or damaged, copy or save it again"
                ) from error


def _plain_cells(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else getattr(cells, "storage", cells)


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
