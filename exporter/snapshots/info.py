"""Descriptions of what a version holds."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec
from xxhash import xxh3_64_hexdigest

from kvexport.dtypes import KeyType
from kvexport.format.manifest import Entry, KeyMap

KeyedBy = Literal["key", "row number", "key map", "hash"]
Bin = tuple[float, float]  # The lowest norm and the highest.


@dataclass(frozen=True)
class TensorInfo:
    name: str
    short_name: str | None
    dtype: str
    stored_dtype: str
    shape: tuple[int, ...]
    nbytes: int  # Of its keys and values as stored, without the store's own overhead.
    digest: str


@dataclass(frozen=True)
class TableInfo(TensorInfo):
    rows: int
    dim: int
    key_type: KeyType
    dense: bool  # Its keys are the row numbers, and it is a tensor too.
    has_default: bool
    nan_rows: int
    norms: list[tuple[float, float, int]] = field(repr=False)  # Lowest norm, highest norm, rows.
    # A client reads these from a server's reply, and one of release 0.1 lacks them.
    keyed_by: KeyedBy = "key"
    infinite_rows: int = 0  # Like those with NaN, they are not in `norms`.
    matrix: str | None = None  # With a key map: the matrix that holds the rows.
    ids_from: str | None = None  # With a key map: a file, or the kind of layer that the checkpoint recorded.
    added_ids: int = 0  # With a key map: how many ids have no row in the matrix.

    def __post_init__(self) -> None:
        if self.dense:
            object.__setattr__(self, "keyed_by", "row number")


def tensor_info(name: str, entry: Entry) -> TensorInfo:
    form = entry.form
    stored = form.stored_dtype
    shape = (entry.totals.records, form.width) if form.key_type else form.shape
    return TensorInfo(name, entry.short_name, form.dtype, stored, shape, entry.nbytes, f"{entry.totals.digest:016x}")


def table_info(name: str, entry: Entry) -> TableInfo:
    tensor, norms = tensor_info(name, entry), entry.totals.histogram()
    return TableInfo(
        **vars(tensor),
        rows=tensor.shape[0],
        dim=tensor.shape[1],
        key_type=entry.form.key_type or "int64",
        dense=entry.form.key_type is None,
        has_default=entry.default is not None,
        nan_rows=entry.totals.nan_rows,
        norms=norms,
        infinite_rows=sum(rows for _, rows in entry.totals.norms) - sum(rows for *_, rows in norms),
    )


def keying(keyed_by: KeyedBy, key_type: KeyType = "int64", ids_from: str | None = None) -> str:
    """How a table is keyed, in words."""
    if keyed_by == "row number":
        return "row numbers"
    kind = {"key": "keys", "key map": "ids", "hash": "ids, hashed"}[keyed_by]
    return f"{key_type} {kind}" + (f" ({ids_from})" if ids_from else "")


def mapped_info(
    name: str, key_map: KeyMap, matrix: TableInfo, vocabulary: TableInfo | None, added: TableInfo | None
) -> TableInfo:
    """It has a row for each id. A hash takes any id, so then the matrix's rows are counted."""
    holders = [matrix, added] if added and added.rows else [matrix]
    rows = (vocabulary or matrix).rows + (added.rows if added else 0)
    content = (matrix.digest, vocabulary and vocabulary.digest, key_map.fallback, *(one.digest for one in holders[1:]))
    norms = sum((Counter({(low, high): count for low, high, count in one.norms}) for one in holders), Counter[Bin]())
    return replace(
        matrix,
        name=name,
        short_name=matrix.short_name if name == matrix.name else None,
        shape=(rows, matrix.dim),
        nbytes=sum(one.nbytes for one in holders) + (vocabulary.nbytes if vocabulary else 0),
        digest=xxh3_64_hexdigest(msgspec.msgpack.encode(content)),
        rows=rows,
        key_type=vocabulary.key_type if vocabulary else key_map.key_type,
        dense=False,
        has_default=matrix.has_default or key_map.fallback is not None,
        nan_rows=sum(one.nan_rows for one in holders),
        norms=[(*edges, count) for edges, count in sorted(norms.items())],
        keyed_by="key map" if vocabulary else "hash",
        infinite_rows=sum(one.infinite_rows for one in holders),
        matrix=matrix.name,
        ids_from=key_map.origin or None,
        added_ids=added.rows if added else 0,
    )
