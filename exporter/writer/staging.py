"""Staging: setting rows aside until all have come. What one writer or task has staged is a part."""

from __future__ import annotations

from typing import Any

import msgpack
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvexport.boxes import Box, boxes_of, reach
from kvexport.dtypes import Array, DType, KeyType, name_of, raw_bytes
from kvexport.errors import CheckpointError
from kvexport.format import envelope
from kvexport.format.catalog import Pending
from kvexport.format.form import MAX_ROW_BYTES
from kvexport.format.manifest import Entry, KeyMap
from kvexport.format.records import Records, batches_of
from kvexport.workers.workspace import Workspace
from kvexport.writer.sort.in_file import ROW_NUMBER, RowsInFile
from kvexport.writer.sort.runs import RUN_BYTES, Run, RunWriter
from kvexport.writer.sort.spool import Spool, Spooled

MAX_KEY_BYTES = 1 << 20
CHUNK_BYTES = 1 << 16  # This much of a slice can be read and checked alone.
_SLICE_BYTES = 16 << 20


class Declared(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]  # Of a tensor, or of one row of a keyed table.
    key_type: KeyType | None = None
    table: bool | None = None  # None leaves it to the name and shape. A vocabulary has keys, but is no table.
    short_name: str | None = None
    same_as: str | None = None
    keyless: bool = False  # Only an empty list of keys came, so the key type is a guess.
    every_row: bool = False  # A vocabulary that has an id for each row of its matrix replaces the base's.
    quantised: tuple[str, int] | None = None  # The encoding and width of a matrix that comes as its stored bytes.
    blank: tuple[int, ...] = ()  # Rows that were erased.

    @staticmethod
    def of(entry: Entry) -> Declared:
        form, table = entry.form, False if entry.is_vocabulary else None
        return Declared(form.dtype, (form.width,) if form.key_type else form.shape, form.key_type, table)

    def __str__(self) -> str:
        if self.key_type:
            return f"a table of {self.dtype} rows of width {self.shape[0]} under {self.key_type} keys"
        return f"a {self.dtype} tensor of shape {list(self.shape)}"


class StagedSlice(Struct, frozen=True):
    box: Box
    data: Spooled

    def read(self, workspace: Workspace, wanted: Box, dtype: DType) -> Array:
        if dtype.hasobject:
            return np.array(msgpack.unpackb(self.data.read(workspace)), object).reshape(wanted.shape)
        inner = Box(tuple(a - b for a, b in zip(wanted.start, self.box.start, strict=True)), wanted.shape)
        start, stop = (edge * dtype.itemsize for edge in reach(inner, self.box.shape))
        data = self.data.clip(range(start // CHUNK_BYTES, -(-stop // CHUNK_BYTES))).read(workspace)
        return np.frombuffer(data, dtype, wanted.size, start % CHUNK_BYTES).reshape(wanted.shape)


class Staged(Struct):
    declared: Declared
    runs: list[Run] = []
    slices: list[StagedSlice] = []
    unstaged: list[Any] = []  # These slices are read when they are written. A part that is stored has none.


class Part(Struct):
    entries: dict[str, Staged] = {}
    key_maps: dict[str, KeyMap] = {}
    dropped_rows: dict[str, int] = {}

    def declare(self, name: str, declared: Declared) -> Staged:
        if declared.every_row and name in self.entries and self.entries[name].declared.every_row:
            raise CheckpointError(f"the {name} came in several lists that each start at row 0; give them their rows")
        staged = self.entries.setdefault(name, Staged(declared))
        first = staged.declared
        if first.keyless and declared.key_type:
            first = replace(first, key_type=declared.key_type, keyless=declared.keyless)
        elif declared.keyless and first.key_type:
            declared = replace(declared, key_type=first.key_type)
        if (first.dtype, first.shape, first.key_type) != (declared.dtype, declared.shape, declared.key_type):
            raise CheckpointError(f"{name!r} is {first}, so it cannot also be {declared}")
        table = declared.table if first.table is None else first.table
        staged.declared = replace(first, table=table, every_row=first.every_row or declared.every_row)
        return staged

    def extend(self, other: Part) -> None:
        for name, more in other.entries.items():
            staged = self.declare(name, more.declared)
            staged.runs += more.runs
            staged.slices += more.slices
            staged.unstaged += more.unstaged
        self.key_maps |= other.key_maps
        for name, rows in other.dropped_rows.items():
            self.dropped_rows[name] = self.dropped_rows.get(name, 0) + rows


class Stager:
    """Checks what it is given against what each entry was before, and copies it to scratch space."""

    def __init__(self, workspace: Workspace) -> None:
        self.part = Part()
        self._spool = Spool(workspace)
        self._tables: dict[str, RunWriter] = {}
        self._held_bytes = 0

    def add_slice(
        self, name: str, shape: tuple[int, ...], start: tuple[int, ...], values: Array, table: bool | None = None
    ) -> None:
        declared = Declared(name_of(values.dtype), shape, table=table)
        staged = self.part.declare(name, declared)
        given, whole = Box(start, values.shape), Box((0,) * len(shape), shape)
        if not len(start) == values.ndim == len(shape) or (values.size and given.overlap(whole) != given):
            raise CheckpointError(
                f"{name!r}: a slice of shape {list(values.shape)} at {list(start)} does not lie within {declared}"
            )
        for box in boxes_of(values.shape, 0, values.size, _SLICE_BYTES // values.itemsize):
            block = values[box.within(Box(whole.start, values.shape))]
            data = memoryview(msgpack.packb(block.ravel().tolist())) if block.dtype.hasobject else raw_bytes(block).data
            corner = tuple(a + b for a, b in zip(start, box.start, strict=True))
            spooled = self._spool.add(data, [*range(0, len(data), CHUNK_BYTES), len(data)])
            staged.slices.append(StagedSlice(Box(corner, box.shape), spooled))

    def add_rows(self, name: str, key_type: KeyType, keys: Array, vectors: Array, mark: int = 0) -> None:
        """It holds on to the arrays, so they must not change. `mark` is a rule for repeated keys."""
        self.part.declare(name, Declared(name_of(vectors.dtype), vectors.shape[1:], key_type, keyless=not len(keys)))
        if len(vectors) != len(keys):
            raise CheckpointError(f"{name!r} has {len(keys)} keys for {len(vectors)} rows")
        self.add_records(name, Records.of(keys, row_values(name, vectors), _marks(keys, mark)))

    def add_rows_in_file(self, name: str, keys: Array, in_file: RowsInFile, mark: int = 0) -> None:
        """Only the keys are copied. All rows of the entry must come this way, to keep their order."""
        numbers = np.arange(len(keys), dtype=ROW_NUMBER).view(np.uint8).reshape(-1, ROW_NUMBER.itemsize)
        self.add_records(name, Records.of(keys, numbers, _marks(keys, mark)), in_file)

    def add_records(self, name: str, records: Records, in_file: RowsInFile | None = None) -> None:
        """The entry must have been declared. With `in_file`, the values are the numbers of the rows there."""
        if records.texts is not None and max(map(len, records.texts), default=0) > MAX_KEY_BYTES:
            raise CheckpointError(f"{name!r} has a key longer than the limit of {MAX_KEY_BYTES} bytes")
        if name not in self._tables:
            self._tables[name] = RunWriter(self._spool)
        table = self._tables[name]
        if in_file:
            table.write([records], in_file)
            return
        for batch in batches_of(len(records), records.values.shape[1], 2 * RUN_BYTES // 3):
            self._held_bytes -= table.held_bytes
            table.add(records[batch])
            self._held_bytes += table.held_bytes
        while self._held_bytes > 4 * RUN_BYTES:
            largest = max(self._tables.values(), key=lambda table: table.held_bytes)
            self._held_bytes -= largest.held_bytes
            largest.flush()

    def close(self) -> Part:
        for name, table in self._tables.items():
            table.flush()
            self.part.entries[name].runs += table.runs
        self._spool.flush()
        return self.part


def _marks(keys: Array, mark: int) -> Array | None:
    return np.full(len(keys), mark, np.int32) if mark else None


def row_values(name: str, vectors: Array) -> Array:
    """Rows [n, dim] as the values of records."""
    row_bytes = vectors.shape[1] * vectors.itemsize
    if not 0 < row_bytes <= MAX_ROW_BYTES:
        raise CheckpointError(f"{name!r} has rows of {row_bytes} bytes; they must have 1 to {MAX_ROW_BYTES}")
    return np.reshape(raw_bytes(vectors), (len(vectors), row_bytes))


def store_part(workspace: Workspace, name: str, part: Part) -> None:
    """The last attempt at a part replaces earlier ones whole, so a retried part counts once."""
    workspace.scratch.put(workspace.name(f"part-{name}"), [envelope.pack(part)], durable=False)


def load_part(workspace: Workspace, name: str) -> Part | None:
    data = workspace.scratch.get(workspace.name(f"part-{name}"))
    return None if data is None else envelope.unpack(data, Part, f"part {name} of an export to {workspace.model}")


def job_parts(workspace: Workspace, pending: Pending) -> list[Part]:
    """Gives the parts that a job's writers handed in, each under its number."""
    parts = [load_part(workspace, str(number)) for number in range(pending.parts)]
    if missing := [str(number) for number, part in enumerate(parts) if part is None]:
        raise CheckpointError(
            f"the job {pending.work!r} lacks {len(missing)} of its {pending.parts} parts: "
            f"part {', '.join(missing[:50])}. Write what is missing, then commit again"
        )
    return list(filter(None, parts))
