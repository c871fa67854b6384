"""One table from its Parquet files, read with pyarrow a few megabytes at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kvexport.dtypes import Array, DType, KeyType, dtype_named
from kvexport.errors import CheckpointError
from kvexport.readers.checkpoint import BLOCK_BYTES, KeyedRows, Stream, Table
from kvexport.readers.files import Location
from kvexport.readers.options import ReadOptions
from kvexport.readers.vectors.columns import Column, Kind, choose

STREAM_BYTES = 64 << 20  # Small row groups are joined up to this, since each stream parses the footer anew.
MAX_DIM = 1 << 20
_BUFFER_BYTES = 64 << 10  # For each column. Without a buffer pyarrow loads a row group's whole column.
_STRING_TYPES = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "fixed_size_binary")


@dataclass(frozen=True)
class Schema:
    key: str
    key_type: KeyType
    vector: tuple[str, ...]
    listed: bool
    dtype: DType

    def __str__(self) -> str:
        return f"{self.key_type} keys in {self.key!r} and {self.dtype.name} vectors in {self.vector[0]!r}"


def read_table(name: str, parts: Sequence[Location], options: ReadOptions, warnings: list[str]) -> Table:
    schema, dim = None, 0
    runs: list[tuple[Location, list[int], int]] = []
    for part in parts:
        with _open(part) as file:
            if schema is None:
                schema = _schema(file.schema_arrow, options, part, warnings)
            elif (other := _schema(file.schema_arrow, options, part, [])) != schema:
                raise CheckpointError(
                    f"{part} has {other}, but {parts[0].name} has {schema}, or their numbers of columns differ. "
                    "The files of a directory are one table; export different tables one by one"
                )
            dim = dim or _dim(file, schema, part)
            runs += [(part, groups, rows) for groups, rows in _runs(file.metadata, part)]
    if schema is None or not dim:
        raise CheckpointError(f"{parts[0]}: the table {name!r} has no rows")
    streams = [Stream(rows, partial(_blocks, part, groups, rows, schema, dim)) for part, groups, rows in runs]
    return Table(name, schema.dtype, dim, schema.key_type, streams)


@contextmanager
def _open(part: Location) -> Iterator[pq.ParquetFile]:
    with part.open() as data:
        try:
            yield pq.ParquetFile(data, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise CheckpointError(
                f"{part}: cannot read it as Parquet ({ascii(str(error).strip())[1:-1][:300]}). "
                "If it is truncated or damaged, copy or save it again"
            ) from error


def _schema(fields: pa.Schema, options: ReadOptions, part: Location, warnings: list[str]) -> Schema:
    columns = [Column(at, field.name, _kind(field.type)) for at, field in enumerate(fields)]
    key, vector, doubts = choose(columns, options, part)
    warnings += doubts
    if len(set(fields.names)) < len(fields):
        raise CheckpointError(f"{part} has two columns of one name; rename one")
    key_field = _plain(fields[key.position].type)
    if key.kind not in ("integer", "text"):
        raise CheckpointError(
            f"{part}: the keys in {key.name!r} are {key_field}, and ids kept so may have been rounded. "
            "Save them as integers or strings, or pass --key-column"
        )
    types = [_element(fields[column.position].type) for column in vector]
    for column, element in zip(vector, types, strict=True):
        if not _is_number(element):
            raise CheckpointError(f"{part}: {column.name!r} holds {element}, not numbers; pass --vector-column")
    key_type: KeyType = "string" if key.kind == "text" else "uint64" if key_field == pa.uint64() else "int64"
    dtype = np.result_type(*{_numpy_type(element) for element in types})
    return Schema(key.name, key_type, tuple(column.name for column in vector), vector[0].kind == "list", dtype)


def _kind(field: pa.DataType) -> Kind:
    field = _plain(field)
    if pa.types.is_integer(field) or (pa.types.is_decimal(field) and field.scale == 0):
        return "integer"
    if pa.types.is_floating(field):
        return "float"
    if str(field).partition("[")[0] in _STRING_TYPES:
        return "text"
    return "list" if _is_number(_element(field)) else "other"


def _plain(field: pa.DataType) -> pa.DataType:
    return field.value_type if pa.types.is_dictionary(field) else getattr(field, "storage_type", field)


def _element(field: pa.DataType) -> pa.DataType:
    field = _plain(field)
    if _is_spark_vector(field):
        field = field.field("values").type
    return getattr(field, "value_type", field)


def _is_spark_vector(field: pa.DataType) -> bool:
    return pa.types.is_struct(field) and [child.name for child in field] == ["type", "size", "indices", "values"]


def _is_number(field: pa.DataType) -> bool:
    return bool(pa.types.is_integer(field) or pa.types.is_floating(field))


def _numpy_type(field: pa.DataType) -> DType:
    kind = "f" if pa.types.is_floating(field) else "i" if pa.types.is_signed_integer(field) else "u"
    return np.dtype(f"{kind}{field.bit_width // 8}")


def _dim(file: pq.ParquetFile, schema: Schema, part: Location) -> int:
    """The width of the first row; 0 if there is none."""
    if not schema.listed:
        return len(schema.vector)
    for batch in file.iter_batches(1, columns=schema.vector, use_threads=False):
        dim = len(_lists(batch, schema.vector[0], part).flatten())
        if not 0 < dim <= MAX_DIM:
            raise CheckpointError(f"{part}: its first vector has {dim} values; it must have 1 to {MAX_DIM:,}")
        return dim
    return 0


def _runs(metadata: pq.FileMetaData, part: Location) -> list[tuple[list[int], int]]:
    """Consecutive row groups, with their number of rows."""
    runs, groups, rows, size = [], [], 0, 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        groups.append(index)
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if size >= STREAM_BYTES or index == metadata.num_row_groups - 1:
            runs.append((groups, rows))
            groups, rows, size = [], 0, 0
    if sum(rows for _, rows in runs) != metadata.num_rows or any(rows < 0 for _, rows in runs):
        raise CheckpointError(f"{part}: its row groups do not add up to its {metadata.num_rows} rows; copy it again")
    return runs


def _blocks(part: Location, groups: list[int], rows: int, schema: Schema, dim: int) -> Iterator[KeyedRows]:
    step = max(1, BLOCK_BYTES // (dim * (schema.dtype.itemsize + 4) + 128))  # Decoding takes 4 more bytes a value.
    found = 0
    with _open(part) as file:
        for batch in file.iter_batches(step, groups, [schema.key, *schema.vector], use_threads=False):
            batch.validate(full=True)
            keys = _keys(_column(batch, schema.key, part), schema.key_type)
            found += len(keys)
            yield KeyedRows(keys, _vectors(batch, keys, schema, dim, part))
    if found != rows:
        raise CheckpointError(f"{part}: found {found} rows where its footer promises {rows}; copy it again")


def _keys(column: pa.Array, key_type: KeyType) -> Array:
    plain = column.cast(pa.large_binary() if key_type == "string" else key_type)
    return np.asarray(plain.to_numpy(zero_copy_only=False), dtype_named(key_type))


def _vectors(batch: pa.RecordBatch, keys: Array, schema: Schema, dim: int, part: Location) -> Array:
    if not schema.listed:
        columns = [_column(batch, name, part).to_numpy(zero_copy_only=False) for name in schema.vector]
        return np.stack(columns, axis=1).astype(schema.dtype, copy=False)
    lists = _lists(batch, schema.vector[0], part)
    lengths = lists.value_lengths().to_numpy()
    for row in np.flatnonzero(lengths != dim)[:1]:
        raise CheckpointError(
            f"{part}: the vector of key {keys.item(row)!r} has {lengths[row]} values, but the first has {dim}"
        )
    values = _without_nulls(lists.flatten(), schema.vector[0], part)
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(-1, dim)


def _lists(batch: pa.RecordBatch, name: str, part: Location) -> pa.Array:
    column = _column(batch, name, part)
    if not _is_spark_vector(column.type):
        return column
    if column.field("indices").null_count < len(column):
        raise CheckpointError(f"{part}: {name!r} holds sparse vectors; convert them with Spark's vector_to_array")
    return _without_nulls(column.field("values"), name, part)


def _column(batch: pa.RecordBatch, name: str, part: Location) -> pa.Array:
    if name not in batch.schema.names:
        raise CheckpointError(f"{part}: its column {name!r} cannot be read; copy or save it again")
    column = batch.column(name)
    return _without_nulls(getattr(column, "storage", column), name, part)


def _without_nulls(values: pa.Array, name: str, part: Location) -> pa.Array:
    if values.null_count:
        raise CheckpointError(f"{part}: the column {name!r} holds nulls; drop those rows or fill them in")
    return values
