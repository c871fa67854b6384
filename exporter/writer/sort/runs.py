"""Runs: records that wait in scratch space, grouped into partitions by a byte of their codes.

Reading a span of a few partitions from every run gives few enough records to sort in memory. A partition that is
still too large is set aside again by its next byte.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise

import msgpack
import numpy as np
from msgspec import Struct, structs

from kvexport.core.packing import copy_rows
from kvexport.dtypes import Array, DType
from kvexport.format.codes import EVERYTHING, PARTITIONS, positions
from kvexport.format.records import Records, batches_of
from kvexport.format.totals import Totals
from kvexport.workers.workspace import Workspace
from kvexport.writer.sort.in_file import ROW_NUMBER, RowsInFile
from kvexport.writer.sort.spool import Spool, Spooled

RUN_BYTES = 15 << 20
SORT_BYTES = 8 << 20
MAX_SORT_BYTES = 36 << 20
_BATCH_BYTES = 3 << 19
_SORT_OVERHEAD = 32  # Bytes a record, for the sort's own arrays.
_TEXT_OVERHEAD = 100  # And for a string key's objects.


class Run(Struct, frozen=True):
    code: str
    value_bytes: int
    marked: bool
    rows: Spooled  # It has a chunk for each partition.
    texts: Spooled | None = None
    in_file: RowsInFile | None = None  # If there is one, the values that were set aside are the numbers of its rows.

    @property
    def row(self) -> DType:
        return _row_dtype(self.code, self.value_bytes, self.marked)

    @property
    def row_bytes(self) -> int:
        return self.in_file.row_bytes if self.in_file else self.value_bytes

    def counts(self) -> Array:
        return self.rows.sizes() // self.row.itemsize

    def memory(self) -> Array:
        """What each partition takes while it is sorted."""
        held: Array = self.counts() * (self.row.itemsize - self.value_bytes + self.row_bytes + _SORT_OVERHEAD)
        if self.texts:
            held += self.texts.sizes() + self.counts() * _TEXT_OVERHEAD
        return held

    def clip(self, span: range) -> Run:
        return structs.replace(self, rows=self.rows.clip(span), texts=self.texts and self.texts.clip(span))

    def read(self, workspace: Workspace) -> Records:
        """The values are a view, which skips the codes and marks between them."""
        rows, texts = np.frombuffer(self.rows.read(workspace), self.row), None
        if self.texts:
            lists = msgpack.Unpacker(max_buffer_size=0)
            lists.feed(self.texts.read(workspace))
            texts = np.array([text for texts in lists for text in texts], object)
        return Records(rows["code"].copy(), rows["value"], texts, rows["mark"] if self.marked else None)


class RunWriter:
    """Keeps the order in which records of one code arrive."""

    def __init__(self, spool: Spool, byte: int = 0) -> None:
        self.runs: list[Run] = []
        self.held_bytes = 0
        self._spool = spool
        self._shift = np.uint64(56 - 8 * byte)
        self._held: list[Records] = []

    def add(self, batch: Records) -> None:
        if len(batch):
            self._held.append(batch)
            self.held_bytes += batch.nbytes + len(batch) * _SORT_OVERHEAD
        if len(self._held) >= 1024:  # Rows that arrive one at a time cost far more than their bytes.
            self._held = [Records.join(self._held)]
        if self.held_bytes >= RUN_BYTES:
            self.flush()

    def flush(self) -> None:
        held, self._held, self.held_bytes = self._held, [], 0
        if held:
            self.write(held)

    def write(self, held: Sequence[Records], in_file: RowsInFile | None = None) -> None:
        """Makes one run of the batches."""
        keys = _without_values(held)
        partitions = (positions(keys.codes) >> self._shift).astype(np.uint8)
        order = partitions.argsort(kind="stable")
        edges = np.concatenate([[0], np.bincount(partitions, minlength=PARTITIONS).cumsum()])
        keys, kind = keys[order], (keys.codes.dtype.str, held[0].values.shape[1], keys.marks is not None)

        rows = np.empty(len(keys), _row_dtype(*kind))
        rows["code"] = keys.codes
        for batch, places in zip(held, _destinations(order, held), strict=True):
            copy_rows(batch.values, np.arange(len(batch)), rows["value"], places)
        if keys.marks is not None:
            rows["mark"] = keys.marks
        spooled = self._spool.add(rows.view(np.uint8).data, (edges * rows.itemsize).tolist())

        texts = None
        if keys.texts is not None:
            ordered = keys.texts.tolist()
            packed = [msgpack.packb(ordered[start:stop]) for start, stop in pairwise(edges.tolist())]
            texts = self._spool.add(memoryview(b"".join(packed)), [0, *accumulate(map(len, packed))])
        self.runs.append(Run(*kind, spooled, texts, in_file))


def size_of(runs: Sequence[Run]) -> Totals:
    text_bytes = sum(int(run.texts.sizes().sum()) for run in runs if run.texts)
    return Totals(sum(int(run.counts().sum()) for run in runs), 0, text_bytes)


def sorted_records(workspace: Workspace, runs: Sequence[Run], span: range, byte: int = 0) -> Iterator[Records]:
    """The records of runs that were clipped to `span`, by code, then by arrival. No code spans two batches."""
    memory = sum((run.memory() for run in runs), np.zeros(len(span), np.int64)).tolist()
    most = SORT_BYTES
    if any(run.in_file for run in runs):  # Each span takes a pass over the file. Pages need more memory than slabs.
        most = MAX_SORT_BYTES if workspace.model.backend.in_place else MAX_SORT_BYTES // 2
    small_spans = list(_small_spans(span, memory, most))
    room = np.empty(min(max((size for _, size in small_spans), default=0), MAX_SORT_BYTES), np.uint8)
    for small, size in small_spans:
        clipped = [run.clip(small) for run in runs]
        if size > MAX_SORT_BYTES and byte < 7:
            yield from _sorted_by_next_byte(workspace, clipped, byte + 1)
        else:
            yield from _sorted(workspace, clipped, room)


def _small_spans(span: range, memory: list[int], most: int) -> Iterator[tuple[range, int]]:
    """Each is as many partitions as fit in `most` bytes, or a single larger one."""
    start, held = span.start, 0
    for partition, size in zip(span, memory, strict=True):
        if held and held + size > most:
            yield range(start, partition), held
            start, held = partition, 0
        held += size
    if held:
        yield range(start, span.stop), held


def _sorted_by_next_byte(workspace: Workspace, runs: Sequence[Run], byte: int) -> Iterator[Records]:
    spool = Spool(workspace)
    writer = RunWriter(spool, byte)
    for run in runs:
        for batch in _sorted(workspace, [run]):
            writer.add(batch)
    writer.flush()
    spool.flush()
    yield from sorted_records(workspace, writer.runs, EVERYTHING, byte)
    workspace.scratch.remove({kept.blob for run in writer.runs for kept in (run.rows, run.texts) if kept})


def _sorted(workspace: Workspace, runs: Sequence[Run], room: Array | None = None) -> Iterator[Records]:
    """The values are put in order in `room` if they fit. Each batch is a copy, so it can be used again."""
    arrived = [run.read(workspace) for run in runs]
    keys = _without_values(arrived)
    order = keys.codes.argsort()
    codes = keys.codes[order]
    if (codes[1:] == codes[:-1]).any():  # A stable sort is several times slower, and only repeats need it.
        order = keys.codes.argsort(kind="stable")
    nbytes = len(order) * runs[0].row_bytes
    values = np.empty(nbytes, np.uint8) if room is None or len(room) < nbytes else room[:nbytes]
    values = values.reshape(len(order), runs[0].row_bytes)
    for run, batch, places in zip(runs, arrived, _destinations(order, arrived), strict=True):
        if run.in_file:
            numbers = batch.values.copy().view(ROW_NUMBER).ravel()
            copy_rows(run.in_file.read(mapped=workspace.in_worker), numbers, values, places)
        else:
            copy_rows(batch.values, np.arange(len(batch)), values, places)
    keys = keys[order]
    cuts = codes.searchsorted(codes[[batch.start for batch in batches_of(len(codes), values.shape[1], _BATCH_BYTES)]])
    batches = (slice(*edges) for edges in pairwise([*dict.fromkeys(cuts.tolist()), len(codes)]))
    return (replace(keys[batch], values=values[batch].copy()) for batch in batches)


def _destinations(order: Array, batches: Sequence[Records]) -> list[Array]:
    """Where each batch's rows go. Scattering them there spares the copy that joining them would be."""
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return [ranks[start:stop] for start, stop in pairwise([0, *accumulate(map(len, batches))])]


def _without_values(batches: Sequence[Records]) -> Records:
    return Records.join([replace(batch, values=batch.values[:, :0]) for batch in batches])


@lru_cache
def _row_dtype(code: str, value_bytes: int, marked: bool) -> DType:
    return np.dtype([("code", code), ("value", "u1", (value_bytes,)), *[("mark", "i4")] * marked])
