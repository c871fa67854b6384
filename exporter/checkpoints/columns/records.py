"""Sheets of Python values: the records of a JSON file, ids that are held in memory, or a tensor."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any

import orjson
import pyarrow as pa

from kvexport.checkpoints.checkpoint import Tensor
from kvexport.checkpoints.columns.sheet import (
    KEYS,
    SAMPLE_ROWS,
    VALUES,
    Block,
    Column,
    Sheet,
    batched,
    cell_text,
    letters,
)
from kvexport.checkpoints.columns.syntax import PLAIN_INTEGER, Kind, cell_kind, is_fraction, usual_kind
from kvexport.checkpoints.columns.text import BLOCK_CHARACTERS, MAX_COLUMNS, quoted
from kvexport.dtypes import name_of
from kvexport.errors import CheckpointError, UnreachableError

SAMPLE_RECORDS = 50
_KINDS: dict[type, Kind] = {int: "integer", float: "float", Decimal: "float", str: "text", bytes: "text"}

Numbered = Iterator[tuple[int, Any]]


@dataclass
class Records(Sheet):
    """A record is a dict of fields, a list of them, or one value."""

    origin: str
    read: Callable[[], Numbered]
    unit: str = "record"  # What the records' numbers count.
    has_text_keys: bool = False  # JSON can only write an object's keys as strings, so there "7" may be a number.

    @classmethod
    def of(cls, origin: str, values: Iterable[Any]) -> "Records":
        if isinstance(values, Mapping):
            return cls(origin, lambda: enumerate(({KEYS: k, VALUES: v} for k, v in values.items()), 1), "item")
        return cls(origin, lambda: enumerate(values, 1), "item")

    @cached_property
    def columns(self) -> Sequence[Column]:  # type: ignore[override]
        sample: list[Any] = []
        try:
            sample.extend(record for _, record in islice(self.read(), SAMPLE_RECORDS))
        except UnreachableError:
            raise
        except CheckpointError:
            if not sample:  # Otherwise reading the rows will report it.
                raise
        if sample and isinstance(sample[0], dict):
            fields = [record for record in sample if isinstance(record, dict)]
            names = islice(dict.fromkeys(name for record in fields for name in record), MAX_COLUMNS)
            return [self._column(at, n, [row[n] for row in fields if n in row]) for at, n in enumerate(names)]
        rows = [record if isinstance(record, list | tuple) else [record] for record in sample] or [[]]
        width = len(rows[0]) if len(rows[0]) <= MAX_COLUMNS else 0
        found = (self._column(at, letters(at), [row[at] for row in rows if at < len(row)]) for at in range(width))
        return [replace(column, lettered=True) for column in found]

    def _column(self, position: int, name: str, values: Sequence[Any]) -> Column:
        cells = [cell_text(_cell(value)) for value in values]
        if name == KEYS and self.has_text_keys:
            are_integers = all(map(PLAIN_INTEGER.fullmatch, cells))
            return Column(position, name, "integer" if are_integers else "text", cells, spelling="exact")
        is_marked = any(isinstance(value, str | bytes) for value in values)
        kind = usual_kind(map(_kind, values))
        return Column(position, name, kind, cells, spelling="string" if is_marked else "loose")

    def blocks(self, keys: Sequence[Column], values: Sequence[Column] = ()) -> Iterator[Block]:
        size = 64 + sum(len(column.cells[0]) + 16 for column in self.columns)
        for batch in batched(self.read(), BLOCK_CHARACTERS // (4 * size) + 1):
            cells = [self._cells(batch, column, is_key=True) for column in keys]
            cells += [self._cells(batch, column, is_key=False) for column in values]
            yield Block(cells, f"{self.origin}, {self.unit}", [number for number, _ in batch])

    def _cells(self, batch: Sequence[tuple[int, Any]], column: Column, *, is_key: bool) -> Any:
        if column.lettered and len(self.columns) == 1:
            found = [record[0] if type(record) in (list, tuple) and len(record) == 1 else record for _, record in batch]
        elif column.lettered:
            width, at = len(self.columns), column.position or 0
            found = [one[at] if type(one) in (list, tuple) and len(one) == width else ... for _, one in batch]
        else:
            found = [record.get(column.name, ...) if type(record) is dict else ... for _, record in batch]
        if set(map(type, found)) <= {str, int}:
            return pa.array(map(str, found), pa.string())
        for (number, _), value in zip(batch, found, strict=True):
            if value is ...:
                lack = f"the {len(self.columns)} items of the others" if column.lettered else quoted(column.name)
                raise CheckpointError(f"{self._at(number)} lacks {lack}; mend or remove it")
            if is_key and type(value) not in _KINDS:
                raise CheckpointError(f"{self._at(number)} has no key, but {quoted(_cell(value))}; mend or remove it")
        return pa.array(list(map(_cell, found)))

    def _at(self, number: int) -> str:
        return f"{self.origin}, {self.unit} {number}"


@dataclass
class TensorSheet(Sheet):
    origin: str
    tensor: Tensor

    @cached_property
    def columns(self) -> Sequence[Column]:  # type: ignore[override]
        dtype, shape = self.tensor.dtype, self.tensor.shape
        are_pairs = shape[1:] == (2,) and dtype.kind != "f"
        if self.tensor.refusal or dtype.kind not in "iufO" or not shape or not (are_pairs or shape[1:] in ((), (1,))):
            cause = self.tensor.refusal or f"it is {name_of(dtype)} of shape {list(shape)}"
            raise CheckpointError(f"{self.origin} is no list of integers or strings: {cause}")
        kind: Kind = "text" if dtype.hasobject else "float" if dtype.kind == "f" else "integer"
        columns = [
            Column(at, letters(at), kind, (), True, *(("string", None) if dtype.hasobject else ("loose", dtype)))
            for at in range(math.prod(shape[1:]))
        ]
        first = next((block.cells for block in self.blocks(columns)), [pa.array([])] * len(columns))
        samples = ([*map(cell_text, cells[:SAMPLE_ROWS].to_pylist())] for cells in first)
        return [replace(column, cells=cells) for column, cells in zip(columns, samples, strict=True)]

    def blocks(self, keys: Sequence[Column], values: Sequence[Column] = ()) -> Iterator[Block]:
        for (row, *_), ids in (block for stream in self.tensor.streams for block in stream.read()):
            if ids.shape[1:] != self.tensor.shape[1:]:
                raise CheckpointError(f"{self.origin} is saved in parts of its columns; save it whole")
            kind = pa.large_binary() if ids.dtype.hasobject else None
            cells = [pa.array(ids[:, key.position] if ids.ndim == 2 else ids, kind) for key in keys]
            yield Block(cells, f"{self.origin}, item", range(row + 1, row + 1 + len(ids)))


def is_vector(value: Any) -> bool:
    value = _dense(value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # A batch of one.
        value = value[0]
    items = value[:8] if isinstance(value, list) else []
    # json.dump refuses NumPy's floats, so scripts often turn them into strings.
    return any(type(item) in (int, float, Decimal) or (isinstance(item, str) and is_fraction(item)) for item in items)


def _kind(value: Any) -> Kind:
    is_printed_list = isinstance(value, str) and value.startswith("[") and cell_kind(value) == "list"
    return "list" if is_printed_list or is_vector(value) else _KINDS.get(type(value), "other")


def _dense(value: Any) -> Any:
    """Spark writes a dense vector as {"type": 1, "values": [...]}."""
    return value.get("values") if isinstance(value, dict) and value.get("type") == 1 else value


def _cell(value: Any) -> Any:
    if type(value) in _KINDS:
        return value if isinstance(value, bytes) else str(value)
    return orjson.dumps(_dense(value), str).decode().replace('"', "")
