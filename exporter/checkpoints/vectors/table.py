"""A sheet's chosen columns as an entry: a Table, or a matrix where the rows have no keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kvexport.checkpoints.checkpoint import KeyedRows, SavedEntry, Slice, Stream, Table, Tensor
from kvexport.checkpoints.columns.keys import Survey, Where, as_keys, stated_key_type
from kvexport.checkpoints.columns.parts import Joined
from kvexport.checkpoints.columns.sheet import Column, Sheet
from kvexport.checkpoints.columns.syntax import NUMBER, SEPARATOR, list_items
from kvexport.checkpoints.columns.text import quoted
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.vectors.choice import NO_KEY, Choice, choose
from kvexport.dtypes import Array, DType, KeyType, dtype_named, key_type_of
from kvexport.errors import CheckpointError
from kvexport.findings import Finding
from kvexport.rules import stated

MAX_DIM = 1 << 20


def read_table(
    name: str, sheet: Joined, options: ReadOptions, findings: list[Finding], choice: Choice | None = None
) -> SavedEntry:
    """Reads every key now, if that is needed to count the rows or to settle the keys' type."""
    key, vector, notes = choice or choose(sheet.columns, options, sheet.model.origin)
    key_type, pieces = stated_key_type(options, name), sheet.pieces()
    if key and key_type == "string":
        key = replace(key, spelling="string" if key.spelling != "loose" else "exact")
    key_type = (key_type or _own_type(key)) if key else None
    survey = Survey(key) if key and not key_type else None
    counts = [_count(piece, key, vector, survey) for piece in pieces]
    filled = [(piece, rows) for piece, rows in zip(pieces, counts, strict=True) if rows]
    if not filled:
        raise CheckpointError(f"{sheet.origin} has no rows")
    findings += [*notes, *sheet.doubts()]
    key_type = survey.key_type(findings) if survey else key_type
    vectors = _Vectors(vector, _dtype(name, vector, options), _dim(filled[0][0], key, vector))
    if key and key_type:
        streams = [Stream(rows, partial(vectors.keyed, piece, key, key_type)) for piece, rows in filled]
        return Table(name, vectors.dtype, vectors.dim, key_type, streams)
    if len(sheet.sheets) > 1 and len(filled) > 1 and options.key_column != NO_KEY:
        raise CheckpointError(
            f"{sheet.origin} has no column of keys, and its parts need not be in the order of the ids. Save the ids "
            f"with the vectors or, if the parts' numbers give the order, pass --key-column {NO_KEY}"
        )
    *starts, total = accumulate((rows for _, rows in filled), initial=0)
    slices = [Stream(n, partial(vectors.numbered, piece, at)) for (piece, n), at in zip(filled, starts, strict=True)]
    return Tensor(name, vectors.dtype, (total, vectors.dim), slices, embedding=True)


@dataclass(frozen=True)
class _Vectors:
    columns: Sequence[Column]
    dtype: DType
    dim: int

    def keyed(self, piece: Sheet, key: Column, key_type: KeyType) -> Iterator[KeyedRows]:
        for block in piece.blocks([key], self.columns):
            keys = as_keys(block.cells[0], block.where, key_type, trim=key.spelling == "loose")
            yield KeyedRows(keys, self._of(block.cells[1:], block.where))

    def numbered(self, piece: Sheet, row: int) -> Iterator[Slice]:
        for block in (block for block in piece.blocks((), self.columns) if block.numbers):
            yield Slice((row, 0), self._of(block.cells, block.where))
            row += len(block.numbers)

    def _of(self, cells: Sequence[Any], where: Where) -> Array:
        if self.columns[0].kind == "list":
            lists = _lists(cells[0])
            exact = _numbers(lists.flatten(), lambda at: where(pc.list_parent_indices(lists)[at].as_py()))
            lengths = np.from_dlpack(lists.value_lengths())
            for row in np.flatnonzero(lengths != self.dim)[:1]:
                cause = f"the vector has {lengths[row]} values, but the table's rows have {self.dim}"
                raise CheckpointError(f"{where(row)}: {cause}; mend or remove it")
        else:
            exact = np.stack([_numbers(column, where) for column in cells]).T
        exact = exact.reshape(-1, self.dim)
        with np.errstate(over="ignore"):
            vectors = exact.astype(self.dtype, order="C")
        if exact.dtype != self.dtype and np.isinf(vectors).any():
            for row, column in np.argwhere(np.isinf(vectors) & np.isfinite(exact))[:1]:
                cause = f"{exact[row, column]} is too large for {self.dtype.name}"
                raise CheckpointError(f"{where(row)}: {cause}; pass --value-dtype float64")
        return vectors


def _own_type(key: Column) -> KeyType | None:
    if key.dtype is not None:
        return key_type_of(key.dtype) if key.kind == "integer" else "int64"
    return "string" if key.spelling == "string" else None


def _count(piece: Sheet, key: Column | None, vector: Sequence[Column], survey: Survey | None) -> int:
    if piece.rows is not None and not survey:
        return piece.rows
    rows = 0
    for block in piece.blocks([key]) if key else piece.blocks((), vector[:1]):
        rows += len(block.numbers)
        if survey:
            survey.see(block.cells[0], block.where)
    return rows


def _dtype(name: str, vector: Sequence[Column], options: ReadOptions) -> DType:
    if own := {column.dtype for column in vector if column.dtype is not None}:
        return np.result_type(*own)
    choices = ("float16", "bfloat16", "float32", "float64")
    return dtype_named(stated(options.value_dtype, "--value-dtype", name, choices=choices) or "float32")


def _dim(piece: Sheet, key: Column | None, vector: Sequence[Column]) -> int:
    """The usual length of the first lists, so that a damaged one is blamed rather than followed."""
    if vector[0].kind != "list":
        return len(vector)
    firsts = (b.cells[-1][:50] for b in piece.blocks([key] if key else [], vector) if b.numbers)
    dim: int = mode(_lists(next(firsts)).value_lengths().to_pylist())
    if not 0 < dim <= MAX_DIM:
        raise CheckpointError(f"{vector[0].name!r} has lists of {dim} values; a vector has 1 to {MAX_DIM:,}")
    return dim


def _lists(cells: Any) -> Any:
    if not pa.types.is_string(cells.type):
        return cells
    return pc.split_pattern(pa.array(map(list_items, cells.to_pylist()), pa.string()), SEPARATOR)


def _numbers(cells: Any, where: Where) -> Array:
    if pa.types.is_string(cells.type):
        cells = pc.ascii_ltrim(pc.ascii_trim_whitespace(cells), "+")
        try:
            cells = cells.cast(pa.float64())
        except pa.ArrowInvalid:
            at, wrong = next((at, cell) for at, cell in enumerate(cells.to_pylist()) if not NUMBER.fullmatch(cell))
            if wrong in ("...", "…"):
                cause = "was printed with '...' in place of most values; save it again in full, as with tolist()"
            else:
                cause = f"has {quoted(wrong) if wrong else 'nothing'} where a number belongs; mend or remove it"
            raise CheckpointError(f"{where(at)}: the vector {cause}") from None
    return np.from_dlpack(cells)  # Unlike to_numpy, this does not import pandas.
